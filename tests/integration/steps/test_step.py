"""`@step` in scripts: inputs of a call, effects of a hit, options and errors."""

import struct
import subprocess
import sys
from pathlib import Path

from live_files import read_files

CLASSIFY_STEP = """
    @step
    def classify(frame, model="small"):
        work(frame)
        return None if frame == 0 else frame * 2
"""


def test_calls_are_keyed_by_their_bound_arguments(script):
    assert (
        script.try_script(CLASSIFY_STEP, "[classify(f) for f in range(4)]", kill_at=2).returncode
        == -9
    )
    result = script(CLASSIFY_STEP, "y = [classify(frame=f, model='small') for f in range(4)]")
    assert (result.work, result.y) == (["2", "3"], [None, 2, 4, 6])
    result = script(
        CLASSIFY_STEP, "y = [classify(1, 'large'), classify(1.0), classify(True), classify(1)]"
    )
    assert (result.work, repr(result.y)) == (["1", "1.0", "True"], "[2, 2.0, 2, 2]")
    assert script(CLASSIFY_STEP.replace("* 2", "* 3"), "y = classify(1)").y == 3
    assert script(CLASSIFY_STEP, "y = classify(1)").work == []


# Each case defines `f`, and has a statement that changes the result of `f()`.
INPUT_CHANGES = {
    "global": ("k = 1\ndef f(): return k", "k = 2"),
    "global changed in place": ("k = {'a': [1]}\ndef f(): return k['a'][0]", "k['a'][0] = 2"),
    "helper": ("def g(): return 1\ndef f(): return g()", "def g(): return 2"),
    "helper's default": ("def g(a=1): return a\ndef f(): return g()", "g.__defaults__ = (2,)"),
    "helper's keyword": ("def g(*, a=1): return a\ndef f(): return g()", "g.__kwdefaults__['a'] = 2"),
    "helper's code": ("def g(): return 1\ndef f(): return g()", "g.__code__ = (lambda: 2).__code__"),
    "closure": ("def m():\n    k = 1\n    return lambda: k\ng = m()\ndef f(): return g()", "g.__closure__[0].cell_contents = 2"),
    "class attribute": ("class C: k = 1\ndef f(): return C.k", "C.k = 2"),
    "instance": ("class C: k = 1\nc = C()\ndef f(): return c.k", "c.k = 2"),
    "array": ("import numpy as np\na = np.ones(9)\ndef f(): return float(a.sum())", "a[4] = 2"),
    "shadowed builtin": ("def f(): return abs(-1)", "abs = str"),
    "file": ("def f(): return open('a.txt').read()", "open('a.txt', 'w').write('2')"),
    "file in a thread": ("from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)\npool.submit(int)\ndef f(): return pool.submit(lambda: open('a' + '.txt'[:]).read()).result()", "open('a.txt', 'w').write('2')"),
    "existence check": ("def f(): return os.path.exists('b' + '.txt'[:])", "open('b.txt', 'w').close()"),
    "listing": ("def f(): return len(os.listdir())", "os.mkdir('new')"),
    "environment": ("def f(): return os.environ.get('K')", "os.environ['K'] = '2'"),
    "local module": ("import helpers\ndef f(): return helpers.g()", "helpers.K = 2"),
    "lazy import": ("def f():\n    import helpers\n    return helpers.g()", "__import__('helpers').K = 2"),
    "eval": ("k = 1\ndef f(): return eval('k')", "k = 2"),
    "seed": ("import random\nrandom.seed(1)\ndef f(): return random.random()", "random.seed(2)"),
    "inner step": ("k = 1\n@step\ndef g(): return open('a.txt').read()\ng()\ndef f(): return g()", "open('a.txt', 'w').write('2')"),
}  # fmt: skip


def test_changed_input_causes_a_miss(script):
    files = {"a.txt": "1", "helpers.py": "K = 1\ndef g(): return K"}
    step = "@step\ndef s(): return work() or f()\ny = [s()]"
    first_results = script.run_forked([(setup, step) for setup, _ in INPUT_CHANGES.values()], files)
    second_results = script.run_forked(
        (setup, step, change, "y.append(s())") for setup, change in INPUT_CHANGES.values()
    )
    for case, first, second in zip(INPUT_CHANGES, first_results, second_results, strict=True):
        assert (first.work, second.work) == (["ran"], ["ran"]), case
        assert second.y[0] == first.y[0] != second.y[1], case


def test_argument_is_keyed_by_its_class_definition(script):
    code = """
        import helpers
        k = 1
        class Base:
            def get(self): return self.n * k
        class C(Base): n = 1
        @step
        def f(instance): return work() or instance.get()
        c, h = C(), helpers.H()
        y = [f(c), f(h)]
        k = 2; y += [f(c)]
        C.n = 2; y += [f(c)]
        Base.get = lambda self: self.n + k + 1; y += [f(c)]
        helpers.H.n = 6; y += [f(h)]
        class C(Base): n = 4
        y += [f(c), f(C()), f(c)]
    """
    files = {"helpers.py": "class H:\n    n = 0\n    def get(self): return self.n"}
    (first,), (second,) = script.run_forked([(code,)], files), script.run_forked([(code,)])
    assert first.y == second.y == [1, 0, 2, 4, 5, 6, 5, 7, 5]
    assert second.work == []


EFFECTS_SCRIPT = """
    import random, sys, numpy as np
    from dataclasses import dataclass
    random.seed(0); np.random.seed(0)
    log, total, table = [], 0, {"row": [1]}
    @dataclass
    class Point:
        x: int
    class Model:
        def __init__(self): self.w = np.zeros(100_000)
        @step
        def fit(self, n):
            work("fit"); self.w += n
            return self
    @step
    def act(record, other):
        global total
        work("act"); print("acting"); print("careful", file=sys.stderr)
        record["seen"] = other is record; log.append(len(log)); total += 1
        os.environ["MODE"] = "set"
        return Point(random.randrange(99)), table["row"], np.random.rand(), np.arange(100_000)
    model, record = Model(), {}
    view = model.w[:2]
    a, b = act(record, {}), act(record, record)
    y = (
        model.fit(2) is model, view.tolist(), record, log, total, os.environ["MODE"],
        type(a[0]) is Point, a[0].x, b[0].x, a[1] is table["row"], b[2], int(b[3].sum()),
        random.random(), np.random.rand(),
    )
"""


def test_hit_reproduces_the_side_effects_of_the_call(script):
    plain = script("step = lambda f: f", EFFECTS_SCRIPT)
    first, second = script(EFFECTS_SCRIPT), script(EFFECTS_SCRIPT)
    assert (first.work, second.work) == (plain.work, [])
    assert (
        (first.stdout, first.stderr)
        == (second.stdout, second.stderr)
        == (plain.stdout, plain.stderr)
    )


def test_results_and_arguments_are_not_shared_between_calls(script):
    result = script("""
        @step
        def make(n): return work() or {"items": [n]}
        @step
        def same(a, b): return work("same") or a is b
        make(1)["items"].append(2); make(1)["items"].append(3)
        one, shared = [], [0]
        y = make(1), same(one, []), same(one, one), same([shared, shared], 0), same([[0], [0]], 0)
    """)
    assert result.y[:3] == ({"items": [1]}, False, True)
    assert result.work == ["ran"] + ["same"] * 4


def test_consecutive_seeded_draws_are_all_cached(script):
    code = "import random\nrandom.seed(3)\n@step\ndef draw(): return work() or random.random()\ny = [draw() for _ in range(30)]"
    first, second = script(code), script(code)
    assert (len(set(first.y)), second.work, second.y) == (30, [], first.y)


def test_call_that_raises_or_catches_an_interrupt_is_not_cached(script):
    code = """
        import signal
        @step
        def fail(): work("fail"); raise ValueError
        @step
        def train():
            try: work("train"); signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt: return "partial"
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for _ in range(2):
            try: fail()
            except ValueError: train()
    """
    assert script(code).work == ["fail", "train"] * 2


def test_appending_calls_hit_until_their_data_is_removed(script):
    code = """
        @step
        def append_line(n):
            with open("log.txt", "a") as file: print(n, work(n), file=file)
        [append_line(n) for n in range(3)]
    """
    assert (len(script(code).work), script(code).work) == (3, [])
    script.write_file("log.txt", "0 None\n")
    assert script(code).work == ["1", "2"]


def test_ignore_depends_and_expires_options(script):
    code = """
        calls = []
        @step(ignore=["client", "calls"], depends="*.cfg", expires={!r})
        def ask(question, client=None):
            calls.append(question)
            return work(question)
        ask("a", (n for n in "x")); ask("b"); ask("a", client=object()); y = calls
    """
    assert script(code.format("7 days")).y == ["a", "b"]
    assert script(code.format("7 days")).work == []
    script.write_file("new.cfg", "")
    advance_clock = "import time; now = time.time; time.time = lambda: now() + 60"
    assert script(code.format("7 days"), advance_clock, code.format("1s")).work == ["a", "b"] * 2
    step_without_options = "@step\ndef ask(question, client=None):\n    calls.append(question)\n    return work(question)"
    assert script("calls = []", step_without_options, "ask('a')").work == ["a"]
    script("@step(ignore='clint')\ndef f(client): pass\nf(1)", warns="Did you mean 'client'")


def test_force_and_disable(script):
    script.env["NBCHECKPOINT_DISABLE"] = "1"
    assert (
        script(CLASSIFY_STEP, "classify(1), classify(1), nbcheckpoint.map(classify, [1])").work
        == ["1"] * 3
    )
    assert not (script.directory / ".nbcheckpoint").exists()
    del script.env["NBCHECKPOINT_DISABLE"]
    script(CLASSIFY_STEP, "classify(1)")
    script.env["NBCHECKPOINT_FORCE"] = "1"
    assert script(CLASSIFY_STEP, "classify(1)").work == ["1"]


def test_file_read_by_a_library_function_step_is_an_input(script):
    code = "import pathlib\ny = step(pathlib.Path.read_text)(pathlib.Path('note'))"
    for text in "ab":
        script.write_file("note", text)
        assert script(code).y == text


def test_secrets_are_not_stored(script):
    script.env["SERVICE_API_KEY"] = "sk-first-0123456789"
    code = """
        @step
        def ask(password):
            print("using", os.environ["SERVICE_API_KEY"])
            return work() or {"sent": password, "key": os.environ["SERVICE_API_KEY"]}
        y = ask("hunter2-" + "hunter2")
    """
    first, second = script(code), script(code)
    assert (second.work, second.stdout) == ([], first.stdout)
    stored = b"".join(read_files(script.directory).values())
    assert b"sk-first" not in stored
    assert b"hunter2-hunter2" not in stored


def test_list_show_check_invalidate_and_clean_commands(script):
    paid_step = "@step\ndef ask(n):\n    nbcheckpoint.spend(0.25)\n    return work(n, 0.05) or bytes(300_000 * n)"
    script(paid_step, "ask(0), ask(1), ask(2), ask(2)")
    (row,) = script.list_rows().values()
    assert (row["name"], row["calls"], row["dollars"], row["status"]) == (
        "ask",
        3,
        0.75,
        "complete",
    )
    assert row["seconds"] >= 0.15
    assert row["bytes"] > 900_000
    assert "$0.75" in script.run_cli("list").stdout
    assert "def ask(n)" in script.run_cli("show", "ask").stdout
    assert not script.run_cli("check").returncode

    executable = Path(sys.executable).with_name("nbcheckpoint")
    cli_call = (
        f"import subprocess\nsubprocess.run([{str(executable)!r}, {{!r}}, 'ask'], check=True)"
    )
    script_parts = [
        paid_step,
        "ask(1)",
        cli_call.format("invalidate"),
        "ask(1)",
        cli_call.format("clean"),
        "ask(1), ask(1)",
    ]
    assert script(*script_parts).work == ["1", "1"]
    next(script.directory.rglob("calls/*/values.joblib")).write_bytes(b"corrupt")
    assert "1 of its calls" in script.run_cli("check").stdout
    assert script(paid_step, "ask(1), ask(1)").work == ["1"]
    assert not script.run_cli("check").returncode


def test_calls_of_an_untrusted_signer_require_trust(script):
    code = "@step\ndef f(n): return work(n) or bytes(300_000 * n)\nf(0), f(1)"
    script.env["NBCHECKPOINT_SECRET"] = "other-0123456789"
    script(code)
    del script.env["NBCHECKPOINT_SECRET"]
    result = script.try_script(code)
    assert (result.work, "nbcheckpoint trust" in result.stderr) == ([], True)
    assert "trusted" in script.run_cli("trust").stdout
    assert script(code).work == []


def test_truncated_or_corrupt_pack_loses_one_record(script):
    calls = "[classify(f) for f in range(5)]"
    script(CLASSIFY_STEP, calls)
    (pack,) = script.directory.rglob("*.pack")
    pack.write_bytes(pack.read_bytes()[:-3])
    assert script(CLASSIFY_STEP, calls).work == ["4"]
    pack.write_bytes(pack.read_bytes().replace(b'{"<result>": 4}', b'{"<result>": 5}'))
    result = script(CLASSIFY_STEP, f"y = {calls}")
    assert (result.work, result.y) == (["2"], [None, 2, 4, 6, 8])
    assert script(CLASSIFY_STEP, calls).work == []


def test_record_with_a_corrupt_timestamp_does_not_hide_its_replacement(script):
    code = "@step\ndef f(n): return work(n) or 'x' * 999\nf(0), f(1)"
    script(code)
    (pack,) = script.directory.rglob("*.pack")
    data = bytearray(pack.read_bytes())
    offset = data.rindex(b"\xf0NB1", 0, data.index(b"xxx")) + 40
    data[offset : offset + 8] = struct.pack("<d", 1e12)
    pack.write_bytes(data)
    assert (script(code).work, script(code).work) == (["0"], [])


INVALID_USES = {
    "@step\ndef f(): yield": "f is a generator function",
    "@step\nasync def f(): yield": "f is a generator function",
    "step('name')": "@step takes a function, not a str",
    "class C:\n    @step\n    @classmethod\n    def f(cls): pass": "not a classmethod",
    "step(version='2')": "version must be a positive integer, got '2'",
    "step(expires=7)": "Specify a unit",
    "nbcheckpoint.map([1], abs)": "map takes functions, not a list",
    "nbcheckpoint.map(abs, [1], n_jobs=0)": "n_jobs is 0",
    "async def f(x): pass\nnbcheckpoint.map(f, [1])": "cannot await",
    "nbcheckpoint.Pipeline('p', [abs, abs])": "two steps are named abs",
    "nbcheckpoint.Pipeline([abs], 'p')": "A list cannot name a checkpoint",
    "nbcheckpoint.migration(abs)": "needs the name",
}


def test_invalid_uses_raise_checkpoint_error(script):
    error_collector = "def get_error(code):\n    try: exec(code)\n    except nbcheckpoint.CheckpointError as error: return str(error)"
    messages = script(error_collector, f"y = [get_error(code) for code in {list(INVALID_USES)}]").y
    for message, expected in zip(messages, INVALID_USES.values(), strict=True):
        assert expected in message


def test_uncacheable_call_runs_and_warns_once(script):
    code = "@step\ndef f(x): return work() or (n for n in x)"
    result = script(code, "y = [list(f('ab')) for _ in 'ab']", warns="its result cannot be saved")
    assert (result.y, len(result.work), result.stderr.count("Warning")) == ([["a", "b"]] * 2, 2, 1)
    code = "@step\ndef f(rows): return work() or sum(rows)"
    result = script(
        code, "y = [f(n for n in range(k)) for k in (3, 4)]", warns="`rows` cannot be read"
    )
    assert result.y == [3, 6]


def test_steps_with_the_same_name_have_separate_caches(script):
    script.write_file("other.py", "import nbcheckpoint\n@nbcheckpoint.step\ndef load(): return 1")
    code = "import other\n@step\ndef load(): return 2\ny = other.load(), load()"
    result = script(code, "y += other.load(), load()", warns="two steps have this name")
    assert result.y == (1, 2, 1, 2)


def test_call_returns_its_result_if_the_store_is_unwritable(script):
    script.write_file("blocked", "")
    script.env["NBCHECKPOINT_DIR"] = "blocked/store"
    assert script(CLASSIFY_STEP, "y = classify(2)", warns="NBCHECKPOINT_DIR").y == 4


def test_signature_is_preserved_for_type_checkers(tmp_path):
    code = """import nbcheckpoint
@nbcheckpoint.step
def f(x: int) -> str: return ""
@nbcheckpoint.step(version=2)
async def g(x: int) -> str: return ""
reveal_type(f)
reveal_type(g)
reveal_type(nbcheckpoint.map(f, [1]))"""
    (tmp_path / "typed.py").write_text(code)
    command = [sys.executable, "-m", "mypy", tmp_path / "typed.py"]
    process = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    output = process.stdout.replace("builtins.", "")
    for expected in ('"def (x: int) -> str"', "Coroutine[Any, Any, str]", '"list[str]"'):
        assert expected in output


SIDE_EFFECTS = {
    "open('a' + '.txt'[:]).read()": "open('a.txt', 'w').write('2')",
    "os.environ.get('K')": "os.environ['K'] = '2'",
    "random.random()": "random.seed(2)",
    "random.gauss()": "random.gauss()",
    "np.random.randn()": "np.random.randn()",
    "log.append(1) or len(log)": "log.append(0)",
    "print('output') or k": "k = 2",
    "row['tags'].append(k)": "k = 2",
    "row.update(tags=[])": "k = 2",
    "(row['tags'], k)": "k = 2",
    "(log, k)": "k = 2",
    "([],) * 2": "k = 2",
    "(b'x', 1e999, {1: k})": "k = 2",
}


def test_call_with_new_side_effects_leaves_the_fast_path(script):
    code = """
        import random, numpy as np
        random.seed(1); np.random.seed(1); random.gauss(); np.random.randn()
        log, k = [], 1
        @step
        def f(n, row): return work(n) or (EVENT if n == 5 else n)
        [f(n, {"tags": []}) for n in range(5)]
    """
    final_call = """
        tags = []; row = {"tags": tags}; output = f(5, row)
        first = output[0] if type(output) is tuple else 0
        same = [first is other for other in (log, tags, first == [] and output[1])], row["tags"] is tags
        y = repr((output, row, same, log, random.gauss(), np.random.randn()))
    """
    plain = "step = lambda f: f"
    files = {"a.txt": "1"}
    unchanged = [(code.replace("EVENT", event), final_call) for event in SIDE_EFFECTS]
    changed = [
        (parts[0], change, final_call)
        for parts, change in zip(unchanged, SIDE_EFFECTS.values(), strict=True)
    ]
    runs = (
        script.run_forked(unchanged, files),
        script.run_forked(unchanged),
        script.run_forked(changed),
    )
    expected = script.run_forked((plain, *parts) for parts in changed)
    for event, first, hit, later, uncached in zip(SIDE_EFFECTS, *runs, expected, strict=True):
        assert (hit.work, hit.stdout, later.y) == ([], first.stdout, uncached.y), event


def test_wrapper_default_is_distinct_from_the_wrapped_default(script):
    result = script("""
        import functools
        def large_by_default(function):
            @functools.wraps(function)
            def wrapper(text, model="large"): return list(function(text, model))
            return wrapper
        @step
        @large_by_default
        def ask(text, model="small"): yield model
        def identity(x): return x
        y = ask("a"), ask("a", "small"), nbcheckpoint.map(identity, [1])
    """)
    assert result.y == (["large"], ["small"], [1])


def test_repeated_paid_call_reports_its_miss_reason_once(script):
    code = "@step\ndef ask(n): return nbcheckpoint.spend(n) or k\nask(0), ask(1), ask(2)"
    assert script("k = 1", code).stderr == ""
    assert script("k = 2", code).stderr == "ask: running again, because `k` changed\n"


def test_output_is_replayed_once_if_stderr_is_stdout(script):
    code = "import sys\nsys.stderr = sys.stdout\n@step\ndef f(): print('once')\nf()"
    assert script(code).stdout == script(code).stdout == "once\n"
