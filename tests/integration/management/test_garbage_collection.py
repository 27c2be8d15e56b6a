"""Garbage collection, in the cases that need a kernel or another process."""

import json
import subprocess
import sys

import pytest
from kernel_pair import make_cell

from nbcheckpoint.management.clean import clean_checkpoints
from tests.unit.management.helpers import get_scope, save_version
from tests.unit.storage.factories import DATA_SIZE, backdate_tree


def test_draft_is_deleted_only_after_its_writer_is_killed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    directory = save_version("fit").path.with_name(f"20270101T000000000000-{'0' * 16}-{'1' * 10}")
    script = f"""if True:
        import pathlib, nbcheckpoint.storage.drafts as drafts
        with drafts.create_draft(directory := pathlib.Path({str(directory)!r})):
            (directory / 'values.joblib').write_bytes(bytes({DATA_SIZE}))
            print(flush=True), input()
    """
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        backdate_tree(directory, 2 * 86400)
        clean_checkpoints(get_scope(None), [])
        assert (directory / "values.joblib").exists()
        process.kill()
    assert clean_checkpoints(get_scope(None), [])["leftovers"] == DATA_SIZE
    assert not directory.exists()


def test_files_next_to_a_store_in_the_working_directory_are_inputs(nb):
    nb.run("%env NBCHECKPOINT_DIR=.")
    cell = make_cell("import os\ntext, names = open('a.txt').read(), os.listdir()")
    (nb.directory / "a.txt").write_text("1")
    nb.run(cell)
    assert ": restored" in nb.run(cell).text
    (nb.directory / "a.txt").write_text("22")
    assert nb.run(cell).work == ["ran"]


def test_next_cell_reports_versions_removed_by_retention(nb):
    (nb.directory / "pyproject.toml").write_text('[tool.nbcheckpoint]\nmax_size = "700 kB"')
    for number in range(2):
        nb.run(make_cell(f"import os\nblob = os.urandom(600_00{number})"))
    output = nb.run(
        "from nbcheckpoint.storage import flushing; flushing.wait_until_limits_enforced()"
    ).text
    assert "removed 1 old version of demo (" in output + nb.run("pass").text
    assert json.loads(nb.run_cli("--json").stdout)[0]["version_count"] == 1


def test_clean_keeps_what_autosave_requires_unless_all_is_specified(nb):
    nb.run("%checkpoints autosave on")
    nb.run(make_cell("import os\nfirst = os.urandom(300_000)"))
    nb.run(make_cell("second = 2"))
    nb.run("third = os.urandom(300_000)")
    nb.run("%checkpoints clean --max-size 0")
    nb.start()
    nb.run("%checkpoints restore")
    assert nb.evaluate("(len(first), second, len(third))") == (300_000, 2, 300_000)
    nb.kill()
    assert json.loads(nb.run_cli("clean", "--all", "--json").stdout)["freed"] > 600_000
    assert not list(nb.directory.rglob("manifest.json"))


@pytest.mark.parametrize("method", ["IndexWriter.write_index", "Store.remove_checkpoint"])
def test_shard_orphaned_by_a_crash_is_removed_immediately(nb, method):
    """Kill before the index of a new shard is written, or before a replaced shard is removed."""
    nb.run("%checkpoints autosave on")
    nb.run("import os\nkept = os.urandom(2_000_000)\nblob = os.urandom(2_000_000)")
    died = nb.try_run(f"""
        from nbcheckpoint.autosave.saver import IndexWriter
        from nbcheckpoint.storage import autosaves, flushing
        from nbcheckpoint.storage.store import Store

        def wrap_with_kill(original):
            def kill_or_call(self, *args, **kwargs):
                if isinstance(self, IndexWriter) or autosaves.is_autosave_shard(args[0]):
                    os.kill(os.getpid(), 9)
                return original(self, *args, **kwargs)
            return kill_or_call

        flushing.wait_until_flushed()
        {method} = wrap_with_kill({method})
        blob = os.urandom(2_000_001)
        get_ipython().events.register("post_run_cell", lambda _: flushing.wait_until_flushed())
    """).died
    assert died
    nb.kill()
    assert 2_000_000 < json.loads(nb.run_cli("clean", "--json").stdout)["leftovers"] < 2_200_000
    nb.start()
    nb.run("%checkpoints restore")
    assert nb.evaluate("(len(kept), len(blob))") == (
        2_000_000,
        2_000_000 + (method == "Store.remove_checkpoint"),
    )
