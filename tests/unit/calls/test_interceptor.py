import inspect
import sys
import traceback
from types import FunctionType

import cloudpickle
import pytest

from nbcheckpoint._cpython import get_running_code
from nbcheckpoint.cache.call_routing import route_call, routers
from nbcheckpoint.calls.trampoline import get_link
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.tracking.call_tracker import get_active_calls

ASK = """
    def ask(text):
        work(text), pay()
        return text.upper()
"""
PLACEMENTS = {
    "earlier_cell": (ASK, "result = list(map(ask, 'ab'))"),
    "same_cell": ("", ASK + "    result = list(map(ask, 'ab'))"),
    "lambda": ("", "result = list(map(lambda text: (work(text), pay(), text.upper())[2], 'ab'))"),
    "closure": (
        """
        def ask_all(texts, results):
            suffix = ""
            def ask(text):
                work(text), pay()
                return text.upper() + suffix
            results += map(ask, texts)
            return (text for text in texts)
        """,
        "result = []; ask_all('ab', result)",
    ),
    "method": (
        """
        class Labeler:
            def __call__(self, text):
                work(text), pay()
                return text.upper()
        labelers = {"first": [Labeler()]}
        """,
        "result = list(map(labelers['first'][0], 'ab'))",
    ),
    "library_wrapper": (
        ASK + "    import functools; ask = functools.partial(functools.cache(ask))",
        "result = list(map(ask, 'ab'))",
    ),
    "coroutine": (
        """
        import asyncio
        async def ask(text):
            await asyncio.sleep(0)
            work(text), pay()
            return text.upper()
        """,
        """
        def wait_for_all():
            yield from map(asyncio.run, map(ask, 'ab'))
        result = list(wait_for_all())
        """,
    ),
}


@pytest.mark.parametrize(("setup", "source"), PLACEMENTS.values(), ids=PLACEMENTS)
def test_function_is_found(cells, setup, source):
    outcome = cells.run_twice(setup, source)
    assert (outcome.work, outcome.run.reused_count) == ([], 2)
    assert cells.variables["result"] == ["A", "B"]


def test_function_of_a_module_that_the_cell_imports(cells, tmp_path, monkeypatch):
    source = "import nbcheckpoint\ndef ask(text):\n    nbcheckpoint.spend(1)\n    return text * 2"
    (tmp_path / "paid_helpers.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    cell = "import paid_helpers\nresult = list(map(paid_helpers.ask, 'ab'))"
    reused_counts = []
    for is_unloaded in (True, False, True):
        cells.restart()
        reused_counts.append(cells.run_cell(cell).run.reused_count)
        if is_unloaded:
            del sys.modules["paid_helpers"]
    assert (reused_counts, cells.variables["result"]) == ([0, 2, 2], ["aa", "bb"])


def test_every_kind_of_parameter_is_forwarded(cells):
    setup = """
        def collect(a, b=[2], /, c=3, *args, d, e=5, **kwargs):
            pay()
            return a, b, c, args, d, e, kwargs
    """
    source = "results = collect(1, d=4), collect(1, 2, 3, 4, d=5, a=6)"
    assert cells.run_twice(setup, source).run.reused_count == 2
    assert cells.variables["results"] == (
        (1, [2], 3, (), 4, 5, {}),
        (1, 2, 3, (4,), 5, 5, {"a": 6}),
    )
    with pytest.raises(TypeError, match=r"collect\(\) missing 1 required keyword-only"):
        cells.run_cell("collect(1)")


def test_readers_see_the_own_code_and_nothing_stays_installed(cells):
    cells.restart(ASK)
    ask = cells.variables["ask"]

    def describe_function():
        fingerprint = ObjectGraph(ask, SecretRegistry({})).fingerprint
        copy = cloudpickle.loads(cloudpickle.dumps(ask))
        return ask.__code__, fingerprint, inspect.signature(ask), get_running_code(copy)

    expected = describe_function()
    descriptor, meta_path = vars(FunctionType)["__code__"], list(sys.meta_path)
    cells.variables["look"] = lambda function: (get_link(function), describe_function())
    cells.run_cell("ask('a'); link, description = look(ask)")
    assert cells.variables["link"] is not None
    assert cells.variables["description"] == expected
    assert get_running_code(ask) is expected[0]
    assert (vars(FunctionType)["__code__"], sys.meta_path, routers) == (descriptor, meta_path, [])
    assert sys.monitoring.get_tool(3) is None


def test_traceback_has_only_the_frames_of_the_user(cells):
    cells.restart("""
        def inner(): return int("x")
        def outer(): return inner()
    """)
    with pytest.raises(ValueError, match="invalid literal") as caught:
        cells.run_cell("outer()")
    names = [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert names[-3:] == ["<module>", "outer", "inner"]


def test_deep_recursion_needs_no_more_stack(cells):
    cells.restart("def descend(depth): return descend(depth - 1) + 1 if depth else 0")
    depth = sys.getrecursionlimit() - len(inspect.stack(0)) - 200
    cells.run_cell(f"result = descend({depth})")
    assert cells.variables["result"] == depth


def test_code_that_the_cell_assigns_is_kept(cells):
    cells.restart("def first(): return str(1)\ndef second(): return str(2)")
    cells.run_cell("first.__code__ = second.__code__; result = first()")
    assert cells.variables["result"] == cells.variables["first"]() == "2"


def test_routed_copy_shares_the_calls_of_its_function(cells):
    cells.restart("def ask(text, suffix='!'):\n    work(text), pay()\n    return text + suffix")
    cells.variables["call_copy"] = lambda function, text: route_call(
        function, lambda text, suffix: f"copy of {text}{suffix}"
    )(text)
    cells.run_cell("ask('a')")
    outcome = cells.run_cell("results = call_copy(ask, 'a'), call_copy(ask, 'b')")
    assert (outcome.work, cells.variables["results"]) == ([], ("a!", "copy of b!"))


def test_thread_that_outlives_the_cell_is_not_tracked(cells):
    cells.restart("""
        import threading
        started, finished = threading.Semaphore(0), threading.Semaphore(0)
        def serve():
            started.release()
            return finished.acquire()
    """)
    cells.run_cell("thread = threading.Thread(target=serve); thread.start(); started.acquire()")
    active_calls = set(get_active_calls())
    cells.execute("finished.release(); thread.join()")
    assert not active_calls
