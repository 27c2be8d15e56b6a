"""The rollback of the files that a run reads and then rewrites, moves or deletes."""

import builtins
import errno
import json
import os
from pathlib import Path

import pytest

from nbcheckpoint.resume import rewrites, schedule
from nbcheckpoint.serialization import scopes
from nbcheckpoint.storage.run_state import RunFiles
from nbcheckpoint.tracking.hooks import suspend_tracking
from tests.unit.resume.harness import adopt_latest, restart_with, run_cell

SETUP = """
    import json, os, shutil
    from pathlib import Path
    def load(path="items"):
        return json.loads(Path(path).read_text())
"""
# The last snapshot is at the end of the second item, and the run fails in the fourth.
LOOP = "for n in range(5):\n    {}\n    interfere(n)"
REWRITE = "Path('items').write_text(json.dumps(load() + [n]))"
BODIES = {
    "overwritten": REWRITE,
    "absolute path": "Path('items').absolute().write_text(json.dumps(load() + [n]))",
    "never closed": "items = load() + [n]; json.dump(items, open('items', 'w'))",
    "replaced": "Path('new').write_text(json.dumps(load() + [n])); os.replace('new', 'items')",
    "updated in place": (
        "with open('items', 'r+') as file:\n"
        "        items = json.load(file) + [n]; file.seek(0); json.dump(items, file)"
    ),
    "appended and overwritten": (
        "with open('items', 'a') as file: file.write(' ')\n"
        "    text = Path('items').read_text(); assert text.endswith('] ')\n"
        f"    {REWRITE}"
    ),
    "deleted and created": (
        "items = load() + [n]; os.remove('items'); Path('items').write_text(json.dumps(items))"
    ),
    "descriptor": (
        "data = json.dumps(load() + [n]).encode(); descriptor = os.open('items', os.O_WRONLY)\n"
        "    os.write(descriptor, data); os.close(descriptor)"
    ),
}


def read_items():
    return json.loads(Path("items").read_text())


def write_as_other_process(items):
    with suspend_tracking():
        Path("items").write_text(json.dumps(items))


@pytest.fixture
def run_loop(notebook, monkeypatch):
    """Return a function that restarts, and runs `source` until the item `failing_item`."""
    monkeypatch.setattr(scopes, "_MANAGED_BUILTINS", scopes._MANAGED_BUILTINS | {"interfere"})
    monkeypatch.setattr(schedule, "_FREE_SNAPSHOT_SECONDS", -3600)  # Only `every_items` applies.
    Path("items").write_text("[]")

    def run_source(source, failing_item=None, on_item=lambda n: None, every_items=2):
        def interfere(n):
            on_item(n)
            if n == failing_item:
                raise ConnectionError

        monkeypatch.setattr(builtins, "interfere", interfere, raising=False)
        restart_with(notebook, SETUP)
        outcome = run_cell(notebook, source, every_items=every_items)
        assert isinstance(outcome.error, ConnectionError) == (failing_item is not None)
        return outcome

    return run_source


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_rewritten_file_gets_each_item_once(notebook, run_loop, body):
    run_loop(LOOP.format(body), 3)
    assert read_items() == [0, 1, 2, 3]
    outcome = run_loop(LOOP.format(body))
    assert (outcome.error, outcome.execution.resumed_position) == (None, "item 3 of 5")
    assert (read_items(), any(outcome.warnings.values())) == ([0, 1, 2, 3, 4], False)
    backups = [path.read_text() for path in notebook.store.get_user_path("tails").iterdir()]
    assert backups == ["[0, 1, 2, 3]"]
    assert not list(notebook.store.get_user_path().rglob("*.copies"))


def test_file_is_restored_after_each_failure(run_loop):
    for failing_item in (3, 2, 3, 4, None):
        run_loop(LOOP.format(REWRITE), failing_item)
    assert read_items() == [0, 1, 2, 3, 4]


def test_file_that_was_being_written_is_restored(run_loop):
    body = "items = load() + [n]\n    with open('items', 'w') as file: interfere(n); json.dump(items, file)"
    run_loop(LOOP.format(body), 3)
    assert Path("items").read_text() == ""
    run_loop(LOOP.format(body))
    assert read_items() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("call", ["os.remove({})", "shutil.move({}, 'done')"])
def test_consumed_file_is_restored_with_its_mode(notebook, run_loop, call):
    os.mkdir("done")
    for number in range(5):
        Path(f"{number}.json").write_text(str(number))
        Path(f"{number}.json").chmod(0o600)
    body = "path = f'{n}.json'; found.append((load(path), os.stat(path).st_mode & 0o777)); "
    source = "found = []\n" + LOOP.format(body + call.format("path"))
    run_loop(source, 3)
    outcome = run_loop(source)
    assert (outcome.error, outcome.execution.resumed_position) == (None, "item 3 of 5")
    assert notebook.variables["found"] == [(number, 0o600) for number in range(5)]


@pytest.mark.parametrize(("name", "foreign_item"), [("overwritten", 2), ("replaced", 3)])
def test_write_of_another_process_is_kept(run_loop, name, foreign_item):
    body = BODIES[name]

    def write_foreign_item(n):
        if n == foreign_item:
            with suspend_tracking():
                write_as_other_process([*read_items(), "other"])

    run_loop(LOOP.format(body), 3, write_foreign_item)
    items = read_items()
    assert "items could not be rolled back" in run_loop(LOOP.format(body), 2).warnings["files"]
    run_loop(LOOP.format(body))
    assert read_items()[:5] == items


@pytest.mark.parametrize("function", ["symlink", "link"])
def test_new_target_of_a_link_is_not_overwritten(run_loop, function):
    paths = [Path(f"{number}.json") for number in range(5)]
    for path in paths:
        path.write_text(path.stem)
    body = f"os.path.exists('link') and os.remove('link'); os.{function}(f'{{n}}.json', 'link')"
    run_loop(LOOP.format(body), 3)
    assert run_loop(LOOP.format(body)).execution.resumed_position == "item 3 of 5"
    assert [path.read_text() for path in paths] == list("01234")


@pytest.mark.parametrize("function", [os.symlink, os.link])
def test_file_is_restored_through_an_unchanged_link(run_loop, function):
    os.rename("items", "target")
    function("target", "items")
    for failing_item in (3, None):
        run_loop(LOOP.format(REWRITE), failing_item)
    assert Path("target").read_text() == "[0, 1, 2, 3, 4]"


def test_older_file_that_replaced_the_output_is_kept(run_loop, monkeypatch):
    Path("backup").write_text('["backup"]')
    os.utime("backup", (0, 0))
    source = LOOP.format(BODIES["descriptor"])
    run_loop(source, 3)
    os.replace("backup", "items")
    # The clock of the file system is too coarse to order the failure and the replacement.
    end_time, read_state = os.path.getctime("items") - 1, RunFiles.read_state
    monkeypatch.setattr(
        RunFiles, "read_state", lambda files: read_state(files)._replace(last_alive_at=end_time)
    )
    assert "items could not be rolled back" in run_loop(source).warnings["files"]
    assert read_items() == ["backup", 2, 3, 4]


def test_partial_restore_is_undone(run_loop, monkeypatch):
    write_in_place = rewrites._write_in_place

    def write_until_disk_is_full(path, content, mode):
        if content == b"[0, 1]":
            write_in_place(path, content[:2], mode)
            raise OSError(errno.ENOSPC, "No space left on device")
        write_in_place(path, content, mode)

    run_loop(LOOP.format(REWRITE), 3)
    monkeypatch.setattr(rewrites, "_write_in_place", write_until_disk_is_full)
    assert "items could not be rolled back" in run_loop(LOOP.format(REWRITE)).warnings["files"]
    assert read_items() == [0, 1, 2, 3, 2, 3, 4]


def test_failed_adoption_leaves_the_file_as_it_was(notebook, run_loop):
    source = LOOP.format(REWRITE).replace("range(5)", "(k + {} for k in range(5))")
    adopt_latest(notebook, run_loop(source.format(0), 3))
    assert "cannot adopt" in str(run_loop(source.format(1)).error)
    assert read_items() == [0, 1, 2, 3]
    run_loop(source.format(0))
    assert read_items() == [0, 1, 2, 3, 4]


def test_modified_copy_is_not_restored(notebook, run_loop):
    run_loop(LOOP.format(REWRITE), 3)
    [copy] = notebook.store.get_user_path().rglob("*.copies/*")
    copy.write_bytes(copy.read_bytes().replace(b"[0, 1]", b"[7, 7]"))
    assert "items could not be rolled back" in run_loop(LOOP.format(REWRITE)).warnings["files"]
    assert read_items() == [0, 1, 2, 3, 2, 3, 4]


@pytest.mark.parametrize("cause", ["secret", "credential field", "size"])
def test_file_is_not_copied(notebook, run_loop, monkeypatch, cause):
    monkeypatch.setenv("SERVICE_API_KEY", "sk-0123456789abcdefghij")
    if cause == "secret":
        write_as_other_process(["sk-0123456789abcdefghij"])
    elif cause == "credential field":  # No variable has it.
        write_as_other_process([{"refresh_token": "a0AfH6SMBx7Qw3Zk9Lp2Vt8Rr1"}])
    else:
        monkeypatch.setattr(rewrites, "_MAX_COPIED_BYTES", 1)
    run_loop(LOOP.format(REWRITE), 3)
    assert not list(notebook.store.get_user_path().rglob("*.copies/*"))
    assert "items could not be rolled back" in run_loop(LOOP.format(REWRITE)).warnings["files"]


def test_copies_are_deleted_with_their_snapshots(notebook, run_loop):
    run_loop(LOOP.format(REWRITE).replace("range(5)", "range(9)"), 8, every_items=1)
    assert 1 <= len(list(notebook.store.get_user_path().rglob("*.copies/*"))) <= 3
