"""Cells that change the interpreter, the shell or the standard library, in an in-process shell."""

import signal
import statistics
import sys
import tracemalloc
from unittest import mock

import pytest
from IPython.core.ultratb import VerboseTB

SETUP = """import abc, signal, statistics, sys, tracemalloc, types
from unittest import mock
def callback(*arguments): return None
class Finder: find_spec = callback
class Shape(abc.ABC): pass
shell = get_ipython()"""


@pytest.fixture(autouse=True)
def restore_interpreter(run_cell, monkeypatch):
    for name in ("argv", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(sys, "breakpointhook", sys.breakpointhook)
    monkeypatch.setattr(statistics, "mean", statistics.mean)
    handler = signal.getsignal(signal.SIGUSR2)
    run_cell(SETUP)
    yield
    mock.patch.stopall()
    signal.signal(signal.SIGUSR2, handler)
    sys.modules.pop("statistics_alias", None)
    sys.modules.pop("stub", None)
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("sys.breakpointhook = callback", "`sys.breakpointhook`"),
        ("sys.modules['statistics_alias'] = statistics", "`sys.modules`"),
        ("sys.meta_path.append(Finder())", "the import system"),
        ("signal.signal(signal.SIGUSR2, callback)", "a signal handler"),
        ("mock.patch('statistics.mean').start()", "the patches of `unittest.mock`"),
        ("setattr(statistics, 'mean', callback)", "the module `statistics`"),
        ("shell.register_magic_function(callback)", "the shell's magics"),
        ("shell.events.register('post_run_cell', callback)", "the shell's events"),
        ("shell.display_formatter.formatters['text/html'].for_type(Shape, callback)", "formatters"),
        ("%pprint", "the shell's setting `pprint`"),
        ("%xmode Plain\n%pprint", "the shell's setting `pprint`"),
        ("%config InteractiveShell.cache_size = 9\n%pprint", "the shell's setting `pprint`"),
        ("%alias greet echo\nshell.register_magic_function(callback)", "the shell's magics"),
        ("shell.InteractiveTB.set_mode('Verbose')", "the shell's setting `InteractiveTB.mode`"),
        ("shell.magics_manager.register_alias('t', 'time')", "the shell's magics"),
        ("tracemalloc.start()", "`tracemalloc`"),
        ("Shape.register(Finder)", "`Shape`"),
        ("shell.db['autorestore/score'] = 1", "`%store`"),
        ("rows = [[1], [2]]\nseen = set(map(id, rows))", "`seen` holds the `id`"),
    ],
)
def test_change_that_a_hit_cannot_repeat_is_reported(run_cell, source, expected):
    text = run_cell(f"%%checkpoint c\n{source}\nx = 1")
    assert expected in text.partition("it will run each time")[2]


@pytest.mark.parametrize(
    "source",
    [
        "with mock.patch('statistics.mean'): x = 1",
        "x = 'google.colab' in sys.modules",
        "x = len({id(item) for item in ([1], [2])}) > 0",
    ],
)
def test_change_that_does_not_last_allows_a_hit(run_cell, source):
    run_cell(f"%%checkpoint c\n{source}")
    assert "restored x" in run_cell(f"%%checkpoint c\n{source}")


@pytest.mark.parametrize("source", ["sys.argv = ['', '-v']", "sys.argv[:] = ['', '-v']"])
def test_hit_assigns_plain_data_to_sys(run_cell, source):
    for expected in ("saved x", "restored x"):
        sys.argv = ["kernel"]
        assert expected in run_cell(f"%%checkpoint c\n{source}\nx = 1")
        assert sys.argv == ["", "-v"]


@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("statistics.mean([1])", "mock.patch('statistics.mean', return_value=2).start()"),
        ("statistics.mean([1])", "setattr(statistics, 'mean', lambda values: 2)"),
        ("config.rate", "config.rate = 2"),
        ("stub.rate", "stub.rate = 2"),
        ("__import__('stub').rate", "stub.rate = 2"),
        ("0; from stub import rate as x", "sys.modules['stub'] = types.SimpleNamespace(rate=2)"),
        ("1 + issubclass(Finder, Shape)", "Shape.register(Finder)"),
    ],
)
def test_earlier_patch_is_an_input(shell, run_cell, expression, change):
    run_cell("config = types.ModuleType('config'); config.rate = 1")
    run_cell("stub = sys.modules['stub'] = types.ModuleType('stub'); stub.rate = 1")
    for source in (
        f"%%checkpoint c\nx = {expression}",
        change,
        f"%%checkpoint c\nx = {expression}",
    ):
        run_cell(source)
    assert shell.user_ns["x"] == 2


def test_hit_repeats_the_magics_that_configure_the_shell(shell, run_cell):
    for expected in ("saved x", "restored x"):
        shell.InteractiveTB.set_mode("Plain")
        shell.magics_manager.magics["line"].pop("t", None)
        source = "%%checkpoint c\n%xmode Minimal\n%alias_magic --line t time\nx = 1"
        assert expected in run_cell(source)
        assert shell.InteractiveTB.mode == "Minimal"
        assert shell.find_line_magic("t")


@pytest.mark.parametrize(
    ("magic", "reset_source", "expression"),
    [
        ("%pdb on", "%pdb off", "shell.call_pdb"),
        ("%automagic off", "%automagic on", "not shell.magics_manager.auto_magic"),
        ("%alias greet echo", "%alias greet echo\n%unalias greet", "shell.find_magic('greet')"),
        (
            "%config InteractiveShell.ast_node_interactivity = 'all'",
            "%config InteractiveShell.ast_node_interactivity = 'last_expr'",
            "shell.ast_node_interactivity == 'all'",
        ),
    ],
)
def test_hit_repeats_the_magic(shell, run_cell, magic, reset_source, expression):
    for expected in ("saved x", "restored x"):
        run_cell(reset_source)
        assert not shell.ev(expression)
        assert expected in run_cell(f"%%checkpoint c\n{magic}\nx = 1")
        assert shell.ev(expression)
    run_cell(reset_source)


def test_cell_hits_with_a_replaced_traceback_printer(shell, run_cell):
    shell.InteractiveTB = VerboseTB()
    for expected in ("saved x", "restored x"):
        assert expected in run_cell("%%checkpoint c\nx = 1")
