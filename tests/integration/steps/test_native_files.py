"""A call depends on the files that its native code opens, although no argument names them."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")

DEFINE_STEPS = """
import ctypes, joblib, nbcheckpoint, os, subprocess
def read_companion(stem):
    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(9)
    descriptor = libc.open(b".".join([stem.encode(), b"aux"]), 0)
    libc.read(descriptor, buffer, 8), libc.close(descriptor)
    return int(buffer.value)
def read_entry(stem):
    return int(subprocess.getoutput(f"xargs cat < {stem}.list"))
"""


@pytest.mark.parametrize("backend", ["sequential", "threading", "loky"])
def test_call_runs_again_when_an_unnamed_file_changes(nb, backend):
    for stem in "ab":
        (nb.directory / f"{stem}.aux").write_text("1")
        (nb.directory / f"{stem}.list").write_text(f"{stem}.aux")
    nb.run(DEFINE_STEPS)
    cell = f"""
        with joblib.parallel_config(backend={backend!r}):
            y = [nbcheckpoint.map(f, "ab", n_jobs=2) for f in (read_companion, read_entry)]
    """
    nb.run(cell)
    (nb.directory / "b.aux").write_text("2")
    nb.run(cell)
    assert nb.evaluate("y") == [[1, 2], [1, 2]]


def test_call_runs_again_when_its_subprocess_output_is_missing(nb):
    (nb.directory / "job.sh").write_text("echo 1 > $1.out; echo $1 >> job.log")
    nb.run("""
        import nbcheckpoint, os
        @nbcheckpoint.step
        def convert(stem):
            work(stem)
            os.system(f"sh job.sh {stem}")
    """)
    cell = "convert('a'), convert('b')"
    assert nb.run(cell).work == ["a", "b"]
    (nb.directory / "a.out").unlink()
    assert nb.run(cell).work == ["a"]
