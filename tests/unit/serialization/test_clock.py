import ast

import pytest

from nbcheckpoint.serialization.clock import ClockUse, analyze_clock_use


def analyze(source):
    """Analyze each statement of `source` as a separate code object, as for a cell."""
    modules = (ast.Module([statement], []) for statement in ast.parse(source).body)
    return analyze_clock_use(frozenset(compile(module, "", "exec") for module in modules))


@pytest.mark.parametrize(
    "source",
    [
        "day = str(datetime.date.today())",
        "today = date.today(); print(today)",
        "recent = df[df.day > pd.Timestamp.now() - pd.Timedelta(days=7)]",
        "age = (datetime.now() - birthday).days",
        "print((date.today() - birthday).days)",
        "print(df[df.day == date.today()])",
        "log.append({'day': date.today()})",
        "df.to_csv(f'report-{datetime.now():%Y%m%d}.csv')",
        "x = pd.to_datetime('today')",
        "x = pd.date_range(start, end='today')",
        "x = time.strftime('%Y-%m-%d')",
        "x = time.localtime().tm_year",
        "x = datetime.fromtimestamp(time.time())",
        "x = pendulum.yesterday()",
        "x = date.fromtimestamp(int(time.time()) - 7 * 86400)",
        "x = int(time.time() // 86400)",
        "cutoff = time.time() - days * 24 * 60 * 60",
        "now = time.time(); old = [t for t in times if now - t > 7 * SECONDS_PER_DAY]",
        "ages = (time.time() - df.created) / 86400.0",
        "x = np.datetime64('today')",
        "x = parser.parse('09:30')",
        "x = dateparser.parse('2 days ago')",
        "x = given if given else date.today()",
        "x = date.today() if flag else given",
        "x = given or date.today()",
        "x = [date.today() for _ in items]",
        "a = b = date.today()",
        "row['day'] = date.today()",
        "f(*arguments, day=date.today())",
        "datetime.now()",
        "if date.today().weekday() == 0: x = 1",
        "created = field(default_factory=datetime.now)",
        "def f():\n now = datetime.now()\n print(now)\n return now.year",
        "def f():\n now = datetime.now()\n return lambda: now",
        "start = datetime.now(); elapsed = datetime.now() - start; name = f'run-{start}'",
        "rows = query('select * from t where day = current_date')",
    ],
)
def test_date_in_a_result(source):
    assert ClockUse.DATE in analyze(source)


@pytest.mark.parametrize(
    "source",
    [
        "start = datetime.now(); fit(); elapsed = datetime.now() - start",
        "a = datetime.now(); print('started', a); b = datetime.now(); x = (b - a).total_seconds()",
        "start = time.time(); fit(); elapsed = time.time() - start",
        "start = time.time(); fit(); days = (time.time() - start) / 86400",
        "deadline = time.time() + 60 * 60; x = time.time() - 0",
        "x = time.strftime('%H:%M:%S', time.gmtime(time.time() - start))",
        "print(datetime.now(), 'a' if flag else 'b', flush=True)",
        "print('a' if flag else 'b', datetime.now())",
        "for i in items:\n if i: print(f'[{datetime.now():%Y-%m-%d %H:%M}] item {i}')",
        "logger.info('%s: done' % datetime.now().isoformat()[:19])",
        "print('{} done'.format(str(pd.Timestamp.now())))",
        "log_file.write(time.strftime('%c') + '\\n')",
        "def log(text):\n stamp = datetime.now().strftime('%c')\n print(f'{stamp} {text}')",
        "def get_time(): return datetime.now().strftime('%H:%M:%S')",
        "def f():\n try:\n  with lock: print(datetime.now())\n except E: print(datetime.now())",
        "class T:\n def a(s): s.start = datetime.now()\n def b(s): return datetime.now() - s.start",
    ],
)
def test_timing_and_log_lines(source):
    assert analyze(source) & ~ClockUse.DURATION == ClockUse.READ


@pytest.mark.parametrize(
    "source",
    [
        "x = format_date(day, locale='en_US'), format_date(date=day), arrow.get(text)",
        "x = parser.parse('2024-05-01 09:30')",
        "time.sleep(1); x = time.perf_counter()",
        "x = row.day.strftime('%Y'), row.day.time(), options.today",
        "x = time.strftime('%Y', time.localtime(stamp))",
        "x = words.count('today')",
    ],
)
def test_similar_names_are_no_reads(source):
    assert not analyze(source)


@pytest.mark.parametrize(
    ("source", "expected"),
    [("x = datetime.now(UTC)", True), ("x = arrow.utcnow()", True), ("x = datetime.now()", False)],
)
def test_other_time_zone(source, expected):
    assert (ClockUse.UTC in analyze(source)) is expected
