"""Files that native code or a subprocess reads, lists or writes are tracked without any hook."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from kernel_pair import RerunCase, make_cell, vary_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")

WRITE_TEXT = "Path('t.txt').write_text('@@')\n"
ADD_FILE = "os.makedirs('parts', exist_ok=True); Path('parts/p@@').touch()\n"
PYTHON = sys.executable
DEFINE_READER = """
import ctypes
stem = "t"
def read_natively(path):
    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(9)
    descriptor = libc.open(path.encode(), 0)
    libc.read(descriptor, buffer, 8), libc.close(descriptor)
    return buffer.value
"""


def write_script(source):
    return f"Path('job.py').write_text({source!r})\n"


INPUT_CASES = {
    "script": vary_files(write_script("print(@@)"), "", f"y = !{PYTHON} job.py", "job.py"),
    "script's data": vary_files(
        WRITE_TEXT + write_script("print(open('t' + '.txt').read())"),
        "",
        f"y = !{PYTHON} job.py",
        "t.txt",
    ),
    "script's module, from its bytecode": vary_files(
        write_script("import part; print(part.N)")
        + "Path('part.py').write_text('N = @@' + ' ' * @@)\n"
        + "import py_compile; py_compile.compile('part.py')",
        "",
        f"y = !{PYTHON} job.py",
        "part.py",
    ),
    "script's listing": vary_files(
        "Path('p@@.dat').touch()\n" + write_script("import glob; print(len(glob.glob('*.dat')))"),
        "",
        f"y = !{PYTHON} job.py",
        "the list of files in .",
    ),
    "listing": vary_files(ADD_FILE, "", "y = !ls parts", "the list of files in parts"),
    "pattern": vary_files(WRITE_TEXT, "", "y = !cat *.txt", "t.txt"),
    "missing file": vary_files(
        "if @@ == 2: Path('done.flag').touch()",
        "",
        "y = !test -e done.flag && echo yes",
        "done.flag",
    ),
    "bash cell": vary_files(
        WRITE_TEXT,
        "",
        "get_ipython().run_cell_magic('bash', '--out y', 'n=t; cat $n.txt')",
        "t.txt",
    ),
    "native call": vary_files(
        WRITE_TEXT, DEFINE_READER, "y = read_natively(stem + '.txt')", "t.txt"
    ),
    "linked directory": vary_files(
        "os.makedirs('v@@'); Path('v@@/t').write_text('@@')\n"
        "Path('now').unlink(missing_ok=True); os.symlink('v@@', 'now')",
        "",
        "y = !cd now && cat t",
        "now",
    ),
    "directory outside the project": vary_files(
        "os.makedirs('../outside', exist_ok=True); Path('../outside/t').write_text('@@')",
        "",
        "y = !cd ../outside && cat t",
        "outside/t",
    ),
    "directory of a program": vary_files(
        "os.makedirs('.sh', exist_ok=True); Path('.sh/t').write_text('@@')",
        "",
        "y = !sh -c 'cat .s?/t'",
        ".sh/t",
    ),
    "package data": vary_files(
        "os.makedirs('pack', exist_ok=True); Path('pack/__init__.py').touch()\n"
        "Path('pack/t').write_text('@@')",
        "import pkgutil, pack",
        "y = pkgutil.get_data('pack', 't')",
        "pack/t",
    ),
    "package resource": vary_files(
        "os.makedirs('pack', exist_ok=True); Path('pack/__init__.py').touch()\n"
        "Path('pack/t').write_text('@@')",
        "import pack; from importlib import resources",
        "y = resources.read_text('pack', 't')",
        "pack/t",
    ),
    "mode": vary_files(
        "Path('t').touch(); os.chmod('t', 0o60@@)", "import os", "y = os.stat('t').st_mode", "mode"
    ),
    "permission": vary_files(
        "Path('t').touch(); os.chmod('t', 0o60@@)",
        "import os",
        "y = os.access('t', os.X_OK)",
        "mode",
    ),
}
CREATE_ARCHIVE = (
    "os.makedirs('a/b'); Path('a/b/t').write_text('1'); os.system('tar cf a.tar a; rm -r a')"
)
OUTPUT_CASES = {
    "archive": RerunCase(
        "import os",
        "!tar xf a.tar",
        "os.path.exists('a/b/t')",
        file_setup=CREATE_ARCHIVE,
        new_file_setup="Path('a/b/t').unlink(missing_ok=True)",
    ),
    "script": RerunCase(
        "import os",
        f"!{PYTHON} job.py",
        "os.path.exists('out')",
        file_setup=write_script("open('out', 'w').write('1'); import json"),
        new_file_setup="Path('out').unlink(missing_ok=True)",
    ),
    "chmod": RerunCase(
        "import os",
        "!chmod 700 t",
        "os.stat('t').st_mode",
        file_setup="Path('t').touch()",
        new_file_setup="os.chmod('t', 0o600)",
    ),
    "os.chmod": RerunCase(
        "import os",
        "os.chmod('t', 0o700)",
        "os.stat('t').st_mode",
        file_setup="Path('t').touch()",
        new_file_setup="os.chmod('t', 0o600)",
    ),
}


@pytest.mark.parametrize("case", INPUT_CASES.values(), ids=INPUT_CASES)
def test_cell_runs_only_if_its_input_changed(kernels, case):
    kernels.assert_hits(replace(case, new_file_setup="", reason=""))
    kernels.assert_misses(case)


@pytest.mark.parametrize("case", OUTPUT_CASES.values(), ids=OUTPUT_CASES)
def test_cell_runs_only_if_its_output_changed(kernels, case):
    kernels.assert_hits(replace(case, new_file_setup=""))
    kernels.assert_misses(case, same_value=True)


@pytest.mark.parametrize("command", ["echo $REGION", f"{PYTHON} job.py"])
def test_environment_variable_that_a_command_reads_is_an_input(kernels, command):
    script = "import os; print(os.environ.get('REGION'))"
    body = f"y = os.popen({command!r} + '; true').read()"
    setup = "import os; os.environ['REGION'] = 'north'"
    case = RerunCase(setup, body, "y", file_setup=write_script(script))
    kernels.assert_hits(case)
    kernels.assert_misses(replace(case, new_setup=setup.replace("north", "s"), reason="REGION"))


@pytest.mark.parametrize("body", ["y = load('t')", "y = [read(f'{root}/{n}.txt') for n in 't']"])
def test_path_that_is_passed_outside_the_watched_trees_is_an_input(nb, body):
    path = Path(nb.env["HOME"], "t.txt")
    path.write_text("1")
    nb.run("""
        import os
        from pyarrow import fs
        root = os.path.expanduser("~")
        read = fs.LocalFileSystem().get_file_info
        def load(stem):
            return [read(os.path.join(root, stem + ".txt"))]
    """)
    cell = make_cell(f"{body}\ny = y[0].size")
    assert [nb.run(cell).work for _ in range(2)] == [["ran"], []]
    path.write_text("22")
    nb.run(cell)
    assert nb.evaluate("y") == 2


def test_step_depends_on_the_paths_that_it_passes_to_native_code(nb):
    for stem in "ab":
        (nb.directory / f"{stem}.txt").write_text("1")
    nb.run(
        DEFINE_READER
        + "import nbcheckpoint\n@nbcheckpoint.step\n"
        + "def read(stem): work(stem); return read_natively(stem + '.txt')"
    )
    cell = "y = [read('a'), read('b')]"
    assert nb.run(cell).work == ["a", "b"]
    (nb.directory / "b.txt").write_text("2")
    assert nb.run(cell).work == ["b"]
    assert nb.evaluate("y") == [b"1", b"2"]


def test_hit_says_that_its_run_appended(kernels):
    result = kernels.run_twice(RerunCase("y = 1", "!echo 1 >> log.txt", "y"))
    assert "that run used a file in append mode and a subprocess" in result.text


def test_import_scan_of_a_script_is_not_a_listing(kernels):
    case = INPUT_CASES["script's module, from its bytecode"]
    kernels.assert_hits(replace(case, new_file_setup="Path('plot.png').touch()", reason=""))


def test_file_that_a_command_reads_and_rewrites_is_an_input(nb):
    (nb.directory / "count").write_text("0")
    cell = make_cell("!n=$(cat count); echo $((n < 2 ? n + 1 : n)) > count")
    assert [nb.run(cell).work for _ in range(3)] == [["ran"]] * 3
    assert (nb.directory / "count").read_text() == "2\n"


def test_files_of_jupyter_and_of_another_kernel_are_not_inputs(nb):
    code = """if True:
        import itertools, os, time
        for index in itertools.count():
            for name in ("analysis.ipynb", ".git/index", "notes.md", "other.log"):
                with open(name, "a") as file:
                    file.write(str(index))
            os.listdir(), time.sleep(0.02)
    """
    (nb.directory / ".git").mkdir()
    cell = make_cell("import numpy\nwork('slept', 1)\ny = numpy.ones(2)")
    with subprocess.Popen([sys.executable, "-c", code], cwd=nb.directory) as process:
        try:
            nb.run(cell)
            (nb.directory / "new.csv").touch()
            result = nb.run(cell)
        finally:
            process.kill()
    assert result.work == [], result.text


def test_step_depends_on_the_files_that_its_own_subprocess_read(nb):
    (nb.directory / "job.sh").write_text("cat $1.txt; echo $1 >> job.log")
    for stem in "ab":
        (nb.directory / f"{stem}.txt").write_text("1")
    nb.run("""
        import nbcheckpoint, subprocess
        @nbcheckpoint.step
        def convert(stem):
            work(stem)
            return int(subprocess.check_output(["sh", "job.sh", stem]))
    """)
    cell = "y = [convert('a'), convert('b')]"
    assert nb.run(cell).work == ["a", "b"]
    (nb.directory / "b.txt").write_text("2")
    assert nb.run(cell).work == ["b"]
    assert nb.evaluate("y") == [1, 2]
