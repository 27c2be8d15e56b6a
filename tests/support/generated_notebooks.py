"""Generation of notebook histories, and their execution with and without checkpoints.

Each kernel is a real IPython shell in a process forked from an initialized one, so it starts in
milliseconds and exits without cleanup.
"""

import contextlib
import decimal
import ftplib
import io
import multiprocessing
import os
import pickle
import random
import re
import signal
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path
from textwrap import indent

from hypothesis import strategies as st
from preloading import import_engine, index_modules

lazy from nbcheckpoint.cache.context import CacheOptions

_STATUS_LINE_PATTERN = re.compile(
    r"cell |No check|autosave:|  `|\w+: (restored|resuming|running|ran)"
)

SETUP = """
import decimal, ftplib, os, random, subprocess
import numpy as np
from generated_notebooks import tick
class Box:
    count = 0
    def __init__(self, v): self.v = v; Box.count += 1
def checksum(x, depth=3):
    if isinstance(x, (int, np.ndarray)): return int(np.sum(x)) % 97
    children = vars(x).values() if hasattr(x, 'v') else x.values() if isinstance(x, dict) else x
    return 1 + sum(checksum(item, depth - 1) for item in children) % 97 if depth else 0
def mutate(x, y):
    if isinstance(x, list): x.append(y)
    elif isinstance(x, dict): x[len(x) % 3] = y
    elif isinstance(x, np.ndarray): x += checksum(y)
    elif isinstance(x, set): x.add(checksum(y))
    elif hasattr(x, 'v'): x.v = y
def get_child(x):
    if isinstance(x, np.ndarray): return x[1:]
    if isinstance(x, dict): x = list(x.values())
    return x[-1] if isinstance(x, (list, tuple)) and x else getattr(x, 'v', x)
def generate_items(x):
    for n in range(checksum(x) % 3): yield checksum(x) + random.randrange(3)
class Base: pass
def sum_subclasses(): return sum({cls.__name__: cls.n for cls in Base.__subclasses__()}.values())
def set_precision(n): np.set_printoptions(precision=n + 1)
def helper(): return 0
a, b, c, d = [1], {0: 2}, np.arange(4), 3
config, options = {'p': 1, 'q': [2]}, Box([3])
random.seed(0); np.random.seed(0)
open('t0', 'w').write('5'), open('t1', 'w').write('6'), open('t2', 'w').write('7')
"""

_name = st.sampled_from("abcd")
_small_integer = st.integers(0, 2)


def _format_strategy(template, *parts):
    return st.builds(template.format, *parts)


_part = st.sampled_from(
    ["config['p']", "config['q']", "config.get('r', 0)", "int('r' in config)", "options.v"]
)
_value = st.one_of(
    _name,
    _part,
    _format_strategy("{}", _small_integer),
    *(
        _format_strategy(template, _name)
        for template in ("[{}]", "{{0: {}}}", "({},)", "Box({})", "checksum({})", "get_child({})")
    ),
    *(
        _format_strategy(template, _name)
        for template in ("np.full(3, checksum({}))", "eval('{}')", "{{checksum({})}}")
    ),
    _format_strategy("[{}, {}]", _name, _name),
    _format_strategy("int(open('t{}').read())", st.integers(0, 1)),
    st.sampled_from(["helper()", "random.randrange(9)", "np.random.randint(9)", "Box.count"]),
    st.just("int(os.environ.get('SETTING', 0))"),
)
# The templates are sampled, since `one_of` would give each the weight of a whole kind of statement.
_hidden_state = st.builds(
    str.format,
    st.sampled_from(
        [
            "decimal.getcontext().prec = 1 + checksum({0})",
            "{0} = len(str(decimal.Decimal(1) / 3))",
            "set_precision({1})",
            "{0} = len(str(np.ones(1) / 3))",
            "ftplib.MAXLINE = checksum({0})",
            "{0} = ftplib.MAXLINE % 7",
            "class Sub{1}(Base): n = checksum({0})",
            "{0} = sum_subclasses()",
            "os.system('cat t0 > t2')",
            "{0} = int(subprocess.check_output(['cat', 't0']))",
        ]
    ),
    _name,
    _small_integer,
)
_part_edit = st.builds(
    str.format,
    st.sampled_from(
        [
            *(f"{target} = {{0}}" for target in ("config['p']", "config['r']", "config['s']")),
            *(f"{target} = {{0}}" for target in ("config['q']", "options.v", "options.w")),
            "config = {{'first': [{0}], **config}}",  # This shifts the indexes of its nodes.
            "mutate(config['q'], {0})",
            "b = config",
        ]
    ),
    _name | _part | _small_integer,
)
_simple = st.one_of(
    _part_edit,
    _format_strategy("{} = {}", _name, _value),
    _format_strategy("{} = {}", _name, _value),
    _format_strategy("mutate({}, {})", _name, _value),
    _format_strategy("mutate(get_child({}), {})", _name, _value),
    _format_strategy("def helper(): return {}", _value.filter(lambda text: "helper" not in text)),
    _format_strategy(
        "def helper():\n    global {0}\n    {0} = {1}\n    return 1", _name, _small_integer
    ),
    _format_strategy(
        "with open('t{}', 'w') as f: f.write(str(checksum({})))", st.integers(0, 1), _name
    ),
    _format_strategy("{}.seed({})", st.sampled_from(["random", "np.random"]), _small_integer),
    _format_strategy("os.environ['SETTING'] = str(checksum({}))", _name),
    _format_strategy("print(checksum({}))", _name),
    _format_strategy(
        "{} = [tick() or {} for n in range(2)]",
        _name,
        _value.filter(lambda text: "eval" not in text),
    ),
    st.just("tick()"),
    _hidden_state,
    _format_strategy("del {0}\n{0} = {1}", _name, _small_integer),
)


_iterable = st.one_of(
    _format_strategy("range({})", st.integers(0, 3)),
    _format_strategy("[{}, {}]", _name, _value),
    _format_strategy("generate_items({})", _name),
    st.just("np.random.permutation(3).tolist()"),
    _format_strategy("map(checksum, (k for k in [{}, {}]))", _name, _name),
)
_loop_suffix = st.sampled_from(
    [
        "",
        "\n    if checksum(a) % 2: break",
        "\n    if checksum(b) % 2: continue\n    print(1)",
        "\nelse: print(2)",
    ]
)


def tick():
    """Count one fault injection point, and raise or kill the process at the selected one."""
    sys.remaining_ticks -= 1
    if not sys.remaining_ticks:
        sys.inject_fault()


def _make_block(statements):
    return st.lists(statements, min_size=1, max_size=3).map("\n".join)


def _make_compound(statements):
    inner = _make_block(statements).map(lambda code: indent(code, "    "))
    return st.one_of(
        _format_strategy("if checksum({}) % 2:\n{}", _name, inner),
        _format_strategy("for {} in {}:\n    tick()\n{}{}", _name, _iterable, inner, _loop_suffix),
        _format_strategy("for {} in {}:\n{}\n    tick()", _name, _iterable, inner),
        _format_strategy(
            "todo = [1, 2, 3]\nwhile todo:\n{}\n    todo = todo[2:]\n    tick(){}",
            inner,
            _loop_suffix,
        ),
        _format_strategy(
            "try:\n{}\n    1 // (checksum({}) % 2)\n{}\nexcept ZeroDivisionError: pass",
            inner,
            _name,
            inner,
        ),
    )


_statement = st.recursive(_simple, _make_compound, max_leaves=3)
_function_block = _make_block(
    st.recursive(
        st.one_of(
            _format_strategy("{} = {}", _name, _value),
            _format_strategy("mutate({}, {})", _name, _value),
            _format_strategy("{} = [tick() or {} for n in range(2)]", _name, _name),
            _format_strategy("print(checksum({}))", _name),
            _format_strategy("random.seed({})", _small_integer),
            st.just("tick()"),
        ),
        _make_compound,
        max_leaves=2,
    )
)
# `a` is local to each function, `b` is shared through a closure, and `c` and `d` are global.
_NESTED_FUNCTIONS = """\
def outer(a, b):
    global c, d
    def inner(a):
        global c, d
        nonlocal b
        for n in {inner_iterable}:
            tick()
{inner_block}
        return a
    for n in range(2):
        {inner_call}
{outer_block}
    return [a, b]
{outer_call}
del outer"""
_nested_functions = st.builds(
    _NESTED_FUNCTIONS.format,
    inner_iterable=st.sampled_from(["range(2)", "generate_items([a, b])", "[a, b]"]),
    inner_block=_function_block.map(lambda code: indent(code, " " * 12)),
    inner_call=_format_strategy(
        "{} = {}",
        _name,
        st.sampled_from(
            [
                "inner(a)",
                "[random.randrange(9), b, inner([c]), b]",
                "[inner(k) for k in [a, d]]",
                "checksum(c) % 2 and inner(Box(b)) is None or inner(d)",
            ]
        ),
    ),
    outer_block=_function_block.map(lambda code: indent(code, " " * 8)),
    outer_call=_format_strategy("{} = outer({}, {})", _name, _value, _name),
)
_cell = _make_block(_statement | _make_compound(_statement) | _hidden_state)


@st.composite
def function_histories(draw):
    """Draw a history whose cell calls nested functions, and crashes or fails inside them."""
    cell = draw(_nested_functions)
    definitions, call, deletion = cell.rsplit("\n", 2)
    steps = [("restart", "")]
    if draw(st.booleans()):
        steps.append(("plain", definitions))
        cell = f"{call}\n{deletion}"
    action = draw(st.sampled_from(["crash", "crash", "error"]))
    failure = (f"{action} {draw(st.integers(2, 4))} cell 0", cell)
    return [*steps, failure, *steps, ("cell 0", cell)]


@st.composite
def histories(draw):
    """Draw a list of (kind, code) steps: plain cells, checkpointed cells, faults and restarts."""
    cells = draw(st.lists(_cell, min_size=1, max_size=4))
    plain = draw(st.sets(st.integers(1, 4)))

    def run(index):
        return ("plain" if index in plain else f"cell {index}", cells[index])

    def run_all():
        return [("restart", ""), *map(run, range(len(cells)))]

    steps = run_all()
    actions = ["crash", "error", "edit", "again", "restart", "other", "invalidate", "crash"]
    actions += ["part", "part"]
    for action in draw(st.lists(st.sampled_from(actions), min_size=1, max_size=4)):
        index = draw(st.integers(0, len(cells) - 1))
        if action == "edit":
            cells[index] = draw(_cell)
        if action in ("edit", "again"):
            steps.append(run(index))
        elif action in ("crash", "error"):
            # Repeated work would read the files that the incomplete run has overwritten.
            if index not in plain and "'w'" not in cells[index]:
                max_ticks = 4 if "tick" in cells[index] else 1
                if max_ticks == 1:
                    cells[index] += f"\ntick()\n{draw(_hidden_state)}"
                before = run_all()[: index + 1]
                failing_kind = f"{action} {draw(st.integers(1, max_ticks))} cell {index}"
                steps += [*before, ("invalidate", ""), (failing_kind, cells[index])]
                if action == "crash":
                    edit = draw(st.sampled_from(["pass", "config['s'] = options.w = [5]"]))
                    steps += [*before, ("plain", edit), run(index)]
        elif action in ("other", "part"):
            edit = draw(_cell if action == "other" else _part_edit)
            steps += [("restart", ""), ("plain", edit), *map(run, range(index, len(cells)))]
        else:
            steps += run_all() if action == "restart" else [("invalidate", "")]
    return steps + run_all()


# Statements for plain cells only. Most of them mutate a variable without naming it.
_unkeyed = st.one_of(
    _format_strategy("exec('mutate({}, {})')", _name, _name),
    _format_strategy("mutate(globals()['{}'[::-1]], {})", _name, _value),
    _format_strategy("%time mutate({}, {})", _name, _value),
    _format_strategy("helper = (lambda x: lambda: mutate(x, 1) or 0)({})", _name),
    _format_strategy("def helper(x={}): return mutate(x, 2) or 0", _name),
    _format_strategy("Box.attribute = {}", _name),
    _format_strategy("mutate(getattr(Box, 'attribute', 0), {})", _value),
    _format_strategy(
        "class Box:\n    count = {}\n    def __init__(self, v): self.v = v; Box.count += 2",
        _small_integer,
    ),
    _format_strategy("del {}", st.sampled_from("ab")),
    _format_strategy("mutate({}, 1)\n1 // 0", _name),
    _format_strategy("{} = np.zeros(40_000, int)[:{}]", _name, st.integers(3, 5)),
    st.just("helper()"),
)


@st.composite
def autosaved_histories(draw):
    """Draw plain and checkpointed cells, with a crash and a `restore` after any of them."""
    plain = st.tuples(st.just("plain"), _make_block(_simple | _unkeyed))
    cells = draw(st.lists(_make_block(_statement), min_size=2, max_size=2))
    checkpointed = st.sampled_from([(f"cell {index}", code) for index, code in enumerate(cells)])
    first_cells = st.lists(st.sampled_from(["todo = [7]", "import json", "c = d = 0"]), max_size=1)
    steps = [("restart", ""), ("autosave", "")]
    for step in draw(
        st.lists(st.one_of(plain, plain.map(tuple), checkpointed), min_size=3, max_size=10)
    ):
        steps.append(step)
        for _ in range(draw(st.sampled_from([0, 0, 1, 1, 2]))):
            steps.append(("restore", "\n".join(draw(first_cells))))
    return [*steps, ("restore", "")]


class DifferentialRunner:
    """Compares histories. With `use_autocache`, no cell has the magic, and every cell is slow."""

    def __init__(self, directory, use_autocache=False):
        self.hit_count = self.resume_count = self._history_count = 0
        self._directory = directory
        self._pipe, child_pipe = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        arguments = child_pipe, str(directory), use_autocache
        self._process = context.Process(target=_serve_requests, args=arguments)
        self._process.start()

    def compare_history(self, history):
        self._history_count += 1
        plain, checkpointed = (
            self._run_history(history, use_checkpoints) for use_checkpoints in (False, True)
        )
        for step, (expected, _), (actual, status) in zip(history, plain, checkpointed, strict=True):
            self.resume_count += ": resuming" in status
            if step[0].startswith("error") and actual is None:
                return  # It restarted from the state that the error left, as plain Python does.
            assert actual == expected, f"after {step}: {status}\n{actual}\n{expected}"
            assert "no checkpoint (" not in status and "was not saved" not in status
            assert "not save" not in status and "not be restored" not in status
            self.hit_count += ": restored" in status

    def close(self):
        self._process.kill()

    def _run_history(self, history, use_checkpoints):
        directory = self._directory / f"{self._history_count}-{use_checkpoints}"
        directory.mkdir()
        first_steps = ("restart", "restore") if use_checkpoints else ("restart",)
        starts = [index for index, (kind, _) in enumerate(history) if kind in first_steps]
        results = []
        for start, end in zip(starts, [*starts[1:], None], strict=True):
            self._pipe.send((str(directory), history[start:end], use_checkpoints))
            response = self._pipe.recv()
            assert isinstance(response, list), response
            results += response
        return results


def _serve_requests(pipe, home, use_autocache):
    os.environ.update(JUPYTER_DATA_DIR=home, IPYTHONDIR=home, OPENBLAS_NUM_THREADS="1")
    import numpy.random  # noqa: F401
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    warnings.simplefilter("ignore")
    shell.InteractiveTB.set_mode("Minimal")  # Highlighting a traceback is slow.
    shell.showtraceback = lambda *_, **__: None
    shell.run_cell("%load_ext nbcheckpoint")
    import_engine()
    index_modules()

    while True:
        directory, steps, use_checkpoints = pipe.recv()
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        try:
            os.chdir(directory)
            shell.starting_dir = directory
            if use_autocache and use_checkpoints:
                os.environ.update(
                    NBCHECKPOINT_AUTOCACHE="1", NBCHECKPOINT_AUTOCACHE_MIN_DURATION="0"
                )
            results = []

            def kill_process(results=results):
                pipe.send([*results, (None, "")])
                os.kill(os.getpid(), signal.SIGKILL)

            for kind, code in steps:
                action, _, arguments = kind.partition(" ")
                if action in ("crash", "error"):
                    results.append(
                        _run_failing_step(
                            shell, action, arguments, code, use_checkpoints, kill_process
                        )
                    )
                else:
                    results.append(_run_step(shell, kind, code, use_checkpoints))
            pipe.send(results)
        except BaseException:
            pipe.send(traceback.format_exc())
        os._exit(0)


def _run_failing_step(shell, action, arguments, code, use_checkpoints, kill_process):
    """Run a cell with an injected crash or error.

    Without checkpoints, a crashed run is skipped, and a failed and resumed run counts as one run.
    """
    ticks, _, kind = arguments.partition(" ")
    if not use_checkpoints:
        return (None, "") if action == "crash" else _run_step(shell, kind, code, use_checkpoints)
    sys.inject_fault = kill_process if action == "crash" else lambda: sys.exit("injected")
    first = _run_step(shell, f"{kind} --every 0s", code, use_checkpoints, int(ticks))
    if action == "crash":
        return None, ""
    if first[0][2] != "SystemExit":
        return first
    state, status = _run_step(shell, kind, code, use_checkpoints)
    return state if ": resuming" in status and ": running" not in status else None, status


def _run_step(shell, kind, code, use_checkpoints, ticks=0):
    sys.remaining_ticks = ticks
    if kind == "restart":
        code = f"%%checkpoint --off{SETUP};"
    elif kind == "invalidate":
        code = "%checkpoints invalidate --all" if use_checkpoints else ""
    elif kind == "autosave":
        code = "%checkpoints autosave on" if use_checkpoints else ""
    elif kind == "restore":
        shell.run_cell(code if use_checkpoints else "")
        code = "%checkpoints restore" if use_checkpoints else ""
    elif "NBCHECKPOINT_AUTOCACHE" in os.environ:
        # An unmarked cell has no `--every`, without which its snapshots would depend on timing.
        interval = 1e-9 if kind.endswith("--every 0s") else 0
        module = sys.modules["nbcheckpoint.notebook.autocache"]
        module.CacheOptions = partial(CacheOptions, every_seconds=interval)
    elif kind != "plain" and use_checkpoints:
        code = f"%%checkpoint {kind}\n{code}"
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        result = shell.run_cell(code + "\npass", store_history=True)
    lines = stdout.getvalue().splitlines()
    status = "\n".join(filter(_STATUS_LINE_PATTERN.match, lines))
    printed = [line for line in lines if line.isdigit()]
    error = type(result.error_in_exec or result.error_before_exec).__name__
    return (_describe_state(shell.user_ns), printed, error), status


def _describe_state(namespace):
    """Return all state that a later cell could observe."""
    import numpy as np

    object_indices, arrays = {}, []

    def describe_value(x):
        if isinstance(x, int | tuple | None):
            return [describe_value(item) for item in x] if isinstance(x, tuple) else x
        if id(x) in object_indices:
            return f"#{object_indices[id(x)]}"
        object_indices[id(x)] = len(object_indices)
        if isinstance(x, np.ndarray):
            arrays.append(x)
            return x.tolist(), [np.shares_memory(x, other) for other in arrays]
        if isinstance(x, dict):
            return {key: describe_value(value) for key, value in x.items()}
        if isinstance(x, list | set):
            return type(x).__name__, sorted(x) if isinstance(x, set) else [
                describe_value(item) for item in x
            ]
        return type(x) is namespace["Box"], describe_value(x.v)

    helper = namespace["helper"].__code__
    return (
        {name: describe_value(namespace.get(name)) for name in "abcd"},
        describe_value(getattr(namespace["Box"], "attribute", None)),
        (namespace["Box"].count, helper.co_code, helper.co_consts, helper.co_names),
        (hash(random.getstate()[1]), hash(pickle.dumps(np.random.get_state()))),
        (os.environ.get("SETTING"), [Path(name).read_text() for name in ("t0", "t1", "t2")]),
        (decimal.getcontext().prec, np.get_printoptions()["precision"], ftplib.MAXLINE),
        namespace["sum_subclasses"](),
    )
