"""Cells that run again: unchanged, after a fix, with more items, or with lazy library behavior."""

import pytest
from kernel_pair import RerunCase, make_cell

IMPORT_PATH = "import os\nfrom pathlib import Path\n"
IMPORT_BY_PATH = """
    from importlib import util
    spec = util.spec_from_file_location('by_path', 'helpers.py')
    helpers = util.module_from_spec(spec); spec.loader.exec_module(helpers)
"""


def vary_module(source, setup, body):
    """Return a case in which `@@` in the module `source` is 1 and then 2."""
    first, second = (f"Path('helpers.py').write_text({source.replace('@@', n)!r})" for n in "12")
    return RerunCase(setup, body, "y", file_setup=first, new_file_setup=second, reason="helpers")


MISS_CASES = {
    "newest file, chosen by a helper": RerunCase(
        IMPORT_PATH + "def newest(): return max(Path('d').iterdir(), key=os.path.getmtime).name",
        "y = newest()",
        "y",
        file_setup="os.mkdir('d')\nfor n in (1, 2): Path(f'd/{n}').touch(); os.utime(f'd/{n}', (n, n))",
        new_file_setup="os.utime('d/1', (3, 3))",
    ),
    "attribute from a module's __getattr__": vary_module(
        "def __getattr__(name):\n    if name == 'K': return @@\n    raise AttributeError",
        "import helpers",
        "y = helpers.K",
    ),
    "module that was loaded by its path": vary_module(
        "def f(): return @@", IMPORT_BY_PATH, "y = helpers.f()"
    ),
    "file added to a new directory that a library had listed": RerunCase(
        IMPORT_PATH + "import filecmp",
        "os.makedirs('d', exist_ok=True)\ny = filecmp.dircmp('d', 'd').left_list",
        "y",
        new_file_setup="Path('d').mkdir(exist_ok=True); Path('d/new').touch()",
        reason="files in d",
    ),
    "size of a notebook": RerunCase(
        IMPORT_PATH + "stem = 'a'",
        "y = Path(stem + '.ipynb').stat().st_size",
        "y",
        file_setup="Path('a.ipynb').write_text('1')",
        new_file_setup="Path('a.ipynb').write_text('22')",
    ),
}

HIT_CASES = {
    "notebook saved in the directory that is filtered": RerunCase(
        IMPORT_PATH,
        "y = [p.name for p in Path().iterdir() if p.is_file() and os.path.isfile(p)]",
        "y",
        file_setup="Path('a.ipynb').write_text('1')",
        new_file_setup="Path('a.ipynb').write_text('22')",
    ),
    "new directory that a library lists before it is filled": RerunCase(
        IMPORT_PATH + "import filecmp",
        "os.makedirs('d', exist_ok=True)\nfilecmp.dircmp('d', 'd').left_list\nPath('d/a').touch()",
        "os.listdir('d')",
    ),
}

# Each case is a loop body and its setup code.
RESUME_CASES = {
    "lines of a compressed file": (
        "out = []\nwith gzip.open('in.gz', 'rt') as f:\n    for line in f: run_step(); out.append(line)",
        "import gzip; open('in.gz', 'wb').write(gzip.compress(b'1\\n2\\n3\\n', mtime=0))",
    ),
    "members of an archive": (
        "out = []\nwith ZipFile('in.zip') as z:\n    for n in z.namelist(): run_step(); out.append(z.read(n))",
        "from zipfile import ZipFile, ZipInfo\nwith ZipFile('in.zip', 'w') as new:\n"
        "    for n in '123': new.writestr(ZipInfo(n), n)",
    ),
    "generator that references sys.stdout": (
        "out = []\nfor n in track(): run_step(); out.append(n)",
        "import sys\ndef track():\n    kept = sys.stdout\n    yield from [1, 2, 3]\n"
        "    sys.stdout = kept",
    ),
}


@pytest.fixture
def name(kernels):
    """Reset both kernels, and return an unused checkpoint name."""
    directory = kernels.create_directory()
    kernels.reset(kernels.first, directory)
    kernels.reset(kernels.second, directory)
    return directory.name


@pytest.mark.parametrize("case", MISS_CASES.values(), ids=MISS_CASES)
def test_changed_input_causes_a_miss(kernels, case):
    kernels.assert_misses(case)


@pytest.mark.parametrize("case", HIT_CASES.values(), ids=HIT_CASES)
def test_irrelevant_change_hits(kernels, case):
    kernels.assert_hits(case)


@pytest.mark.parametrize(("body", "setup"), RESUME_CASES.values(), ids=RESUME_CASES)
def test_loop_resumes_in_another_kernel(kernels, name, body, setup):
    cell = f"%%checkpoint {name} --every 0s\n{body}"
    setup = f"from probe import fail_at, run_step\n{setup}"
    kernels.first.run(f"{setup}\nfail_at(3)")
    assert "injected failure" in kernels.first.try_run(cell).error
    kernels.second.run(f"{setup}\nfail_at(0)")
    assert kernels.second.run(cell).work == ["step"]
    assert kernels.second.evaluate("list(map(int, out))") == [1, 2, 3]


def test_module_imported_by_a_hit_has_a_working_log_handler(kernels):
    source = (
        "import logging; log = logging.Logger('own'); log.addHandler(logging.StreamHandler())\n"
        "def f(): return 1"
    )
    file_setup = f"Path('helpers.py').write_text({source!r})"
    kernels.assert_hits(
        RerunCase("", "import helpers\ny = helpers.f()", "y", file_setup=file_setup)
    )
    assert "logged" in kernels.second.run("helpers.log.error('logged')").text


def test_hit_applies_future_imports(kernels, name):
    cell = f"%%checkpoint {name}\nfrom __future__ import annotations\nwork()"
    for nb, expected_work in ((kernels.first, ["ran"]), (kernels.second, [])):
        assert nb.run(cell).work == expected_work
        later = nb.try_run("def f(x: NotYetDefined): pass")
        nb.run("get_ipython().compile.flags &= ~annotations.compiler_flag")
        assert later.error is None


def test_cell_that_leaves_a_thread_running_is_not_cached(kernels, name):
    nb, body = kernels.first, "out = []\nthreading.Thread(target=job).start()"
    nb.run("import sys, threading\ndef job(): sys.gate.wait(); out.append(1); sys.done.set()")
    for _ in range(2):
        nb.run("sys.gate, sys.done = threading.Event(), threading.Event()")
        result = nb.run(make_cell(body, name))
        assert nb.evaluate("(sys.gate.set(), sys.done.wait(30), out)") == (None, True, [1])
        assert "tasks of the cell are still running" in result.text


def test_requirement_with_an_undefined_name_is_reported(kernels, name):
    text = kernels.first.run(make_cell("loss = 5", f"{name} --require 'lss < 1'")).text
    assert "`lss` does not exist. Did you mean 'loss'?" in text


@pytest.mark.parametrize(
    "body", ["table['b'] = 2", "if 'b' not in table: table = held[0] = table | {'b': 2}"]
)
def test_restore_includes_a_mutation_from_the_first_of_two_runs(kernels, name, body):
    kernels.first.run(make_cell("table = {'a': 1}; held = [table]", f"{name}-load"))
    for _ in range(2):
        assert kernels.first.run(make_cell(body, name)).work == ["ran"]
    kernels.second.run(f"%checkpoints restore {name}-load {name}")
    assert kernels.second.evaluate("table") == {"a": 1, "b": 2}
    assert "if" in body or kernels.second.evaluate("held[0] is table")


def test_restore_omits_a_mutation_that_the_last_run_did_not_see(kernels, name):
    load = make_cell("table = {'a': 1}", f"{name}-load")
    for cell in (load, make_cell("table['b'] = 2", name), load, "table['c'] = 3"):
        kernels.first.run(cell)
    kernels.first.run(make_cell("y = len(table)", name))
    kernels.second.run(f"%checkpoints restore {name}-load {name}")
    assert kernels.second.evaluate("table") == {"a": 1}


def test_restore_reports_undefined_globals_of_a_restored_function(kernels, name):
    kernels.first.run(make_cell("scale = lambda x: x * factor", name))
    assert "also uses `factor`" in kernels.second.run(f"%checkpoints restore {name}").text


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = [work(x) or x for x in xs]", [1, 2, 3]),
        ("y = {work(x) or x for x in xs}", {1, 2, 3}),
        ("d = {x: work(x) for x in xs}\ny = sum(d)", 6),
    ],
)
def test_adopt_extends_a_completed_comprehension(kernels, name, body, expected):
    result = adopt_with_extra_item(kernels.first, name, body)
    assert (result.error, result.work, kernels.first.evaluate("y")) == (None, ["3"], expected)


@pytest.mark.parametrize("later", ["y.reverse()", "y = y[::-1]"])
def test_adopt_does_not_extend_a_list_that_later_statements_changed(kernels, name, later):
    """Only a slow run has a snapshot from before those lines, so either outcome is valid."""
    result = adopt_with_extra_item(kernels.first, name, f"y = [abs(x) for x in xs]\n{later}")
    is_refused = "cannot adopt" in str(result.error)
    assert kernels.first.evaluate("y") == ([2, 1] if is_refused else [3, 2, 1])


def adopt_with_extra_item(nb, name, body):
    cell = f"%%checkpoint {name}\n{body}"
    for code in ("xs = [1, 2]", cell, "xs = [1, 2, 3]", f"%checkpoints adopt {name}"):
        nb.run(code)
    return nb.try_run(cell)


def test_adopt_resumes_after_the_loop_body_is_wrapped_in_try(kernels, name):
    nb, header = kernels.first, f"%%checkpoint {name} --every 0s\nout = []\nfor n in range(3):\n"
    assert nb.try_run(header + "    work(n)\n    out.append(1 // (n - 1))").error
    nb.run(f"%checkpoints adopt {name}")
    fixed_body = "    try: work(n); out.append(1 // (n - 1))\n    except ZeroDivisionError: pass"
    assert nb.run(header + fixed_body).work == ["1", "2"]
    assert nb.evaluate("out") == [-1, 1]
