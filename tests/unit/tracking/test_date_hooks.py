"""Which reads of the date in a library count, as observed while it runs or found in its code."""

import _thread
import datetime
import queue
import sys
import weakref
from contextlib import closing
from types import ModuleType

import pytest

from nbcheckpoint.serialization import date_flow
from nbcheckpoint.serialization.bytecode import NameReference, analyze_code
from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.tracking.date_hooks import DATE_EVENT
from nbcheckpoint.tracking.dispatcher import subscribe
from nbcheckpoint.tracking.library_dates import find_library_clock_use

LIBRARY_SOURCE = """
import logging, time
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from time import localtime
import pydantic

IMPORT_DAY = date.today()
def _read_clock(): return datetime.now()
def get_age(birthday): return (date.today() - birthday).days // 365
def get_day_count(start): return (_read_clock() - start).days
def get_year(): return time.localtime().tm_year
def get_bound_year(): return localtime().tm_year
def get_import_year(): return IMPORT_DAY.year
def format_day(): return time.strftime("%F")
def get_utc_day(): return datetime.now(UTC).date()
def count_days(timestamp): return (time.time() - timestamp) / 86400
def convert_time():
    seconds = time.time()
    return datetime.fromtimestamp(seconds)
def is_overdue(day):
    if day < date.today(): return "yes"
    return "no"
def list_days(): return [date.today() for _ in "a"]
def iter_days(): yield date.today()
def _fill(row, day): row["day"] = date.today() if day is None else day
def fill_row(row): _fill(row, None)
def append_day(rows):
    days = rows["days"]
    days.append(date.today())
def get_default(day=None): return day or datetime.now()

@dataclass
class Record:
    day: date = field(default_factory=date.today)
def make_record(): return Record()
class Model(pydantic.BaseModel):
    created: datetime = pydantic.Field(default_factory=lambda: datetime.now())

def make_predictor(model): return lambda: model
def measure():
    start = datetime.now()
    return (datetime.now() - start).total_seconds()
def train():
    logging.getLogger("calendars").debug("started on %s", date.today())
    return 1
def get_zone(): return datetime.now().astimezone().tzinfo
def format_time(): return datetime.now().strftime("%H:%M")
def convert_old_time(seconds): return datetime.fromtimestamp(seconds), time.localtime(seconds)
def _add_auth(request): request["date"] = date.today()
def send(request):
    _add_auth(request)
    return request
def save(): return {"date": datetime.now().isoformat()}
class Trial:
    def run(self):
        self.start_time = datetime.now()
        self.expires_at = datetime.now() + timedelta(hours=1)
"""
SETUP = """
import arrow, babel.dates, dateutil.parser, humanize
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
day, moment = date(2000, 1, 1), datetime(2000, 1, 1)
"""


@pytest.fixture(scope="module")
def namespace():
    """Return the variables of a notebook that has imported `LIBRARY_SOURCE` as `library`."""
    library = sys.modules["calendars"] = ModuleType("calendars")
    exec(LIBRARY_SOURCE, vars(library))
    variables = {"__name__": "__main__", "library": library}
    exec(SETUP, variables)
    yield variables
    del sys.modules["calendars"]


def list_date_events(source, namespace):
    events = []
    with closing(subscribe([], {DATE_EVENT: lambda arguments, _: events.append(arguments)})):
        exec(source, namespace)
    return events


def depends_on_date(source, namespace):
    paths = analyze_code(compile(source, "", "exec"), is_top_level=True).reads
    references = [NameReference("__main__", path) for path in paths]
    namespace["library"].IMPORT_DAY = datetime.date.today()  # Midnight may have passed.
    use = find_library_clock_use(references, Scopes(namespace))
    return bool(use or list_date_events(source, namespace))


@pytest.mark.parametrize(
    "source",
    [
        "x = library.get_age(day)",
        "print(library.get_age(day))",
        "x = library.get_day_count(moment)",
        "x = library.get_year()",
        "x = library.get_bound_year()",
        "x = library.get_import_year()",
        "x = library.format_day()",
        "x = library.count_days(0)",
        "x = library.convert_time()",
        "x = library.is_overdue(day)",
        "x = library.list_days()",
        "for x in library.iter_days(): pass",
        "library.fill_row({})",
        "library.append_day({'days': []})",
        "x = library.get_default()",
        "x = library.Record()",
        "x = library.make_record()",
        "x = library.Model()",
        "with ThreadPoolExecutor() as pool: x = pool.submit(library.get_age, day).result()",
        "x = dateutil.parser.parse('March 5')",
        "x = arrow.get(moment).humanize()",
        "x = arrow.get()",
        "x = humanize.naturalday(day)",
        "x = babel.dates.format_date(locale='en_US')",
    ],
)
def test_date_reaches_a_result(source, namespace):
    assert depends_on_date(source, namespace)


@pytest.mark.parametrize(
    "source",
    [
        "library.get_age(day)",
        "x = library.get_default(day)",
        "print(library.get_default())",
        "x = library.measure()",
        "x = library.train()",
        "x = library.get_zone()",
        "x = library.format_time()",
        "x = library.convert_old_time(100000)",
        "x = library.send({})",
        "x = library.save()",
        "library.Trial().run()",
        "x = dateutil.parser.parse('5 March 2020')",
        "x = dateutil.parser.parse('March 5', default=moment)",
        "x = babel.dates.format_date(day, locale='en_US')",
    ],
)
def test_date_reaches_no_result(source, namespace):
    assert not depends_on_date(source, namespace)


def test_event_says_whether_the_read_has_a_zone(namespace):
    source = "x = library.get_utc_day(), library.get_age(day)"
    assert list_date_events(source, namespace) == [(True,), (False,)]


@pytest.mark.parametrize("name", ["get_age(day)", "format_day()"])
def test_read_that_cannot_be_analyzed_counts_and_succeeds(name, namespace, monkeypatch):
    monkeypatch.setattr(date_flow, "trace_date", lambda *_: 1 / 0)
    assert list_date_events(f"x = library.{name}", namespace)


def test_thread_without_a_python_frame_gets_the_method():
    methods = queue.SimpleQueue()
    lookups = map(methods.put, map(getattr, [datetime.datetime], ["now"], strict=True))
    with closing(subscribe([], {DATE_EVENT: lambda *_: None})):
        _thread.start_new_thread(list, (lookups,))
        assert methods.get(timeout=60) == datetime.datetime.now


def test_analysis_keeps_no_closure_alive(namespace):
    model = set()
    reference = weakref.ref(model)
    namespace["predict"] = namespace["library"].make_predictor(model)
    assert not depends_on_date("x = len(predict())", namespace)
    del model, namespace["predict"]
    assert reference() is None


def test_hot_code_is_observed_and_gets_the_original_methods(namespace):
    methods = vars(datetime.date).copy()
    original = datetime.date.today
    exec("for _ in range(500): x = library.get_age(day)", namespace)
    assert list_date_events("x = library.get_age(day); method = date.today", namespace)
    assert namespace["method"] == original
    assert vars(datetime.date) == methods
