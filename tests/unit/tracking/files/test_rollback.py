import math
from pathlib import Path

import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.tracking.files import rollback
from nbcheckpoint.tracking.inputs import InputKey


@pytest.fixture
def appended_run(digests):
    """Return the prefixes at a snapshot of a run that appends to `log`, and its later writes."""
    write_log, entries = rollback.WriteLog(digests), []
    write_log.record_write("log", is_append=True)
    Path("log").write_text("abc")
    prefixes = write_log.record_snapshot([])
    write_log.append_entry = entries.append
    for _ in range(2):
        write_log.record_write("log", is_append=True)
    Path("log").write_text("abcde")
    assert entries == [("log", True, 3, False)]
    return prefixes, entries


def test_appended_file_is_truncated_with_a_backup(digests, appended_run):
    assert rollback.plan_truncation(digests, *appended_run, math.inf, []) == ({"log": 3}, [])
    Path("backups").mkdir()
    rollback.truncate_with_backup(digests.get_absolute_path("log"), 3, Path("backups"))
    assert Path("log").read_text() == "abc"
    assert [path.read_text() for path in Path("backups").iterdir()] == ["de"]


def test_file_that_changed_after_the_run_is_skipped(digests, appended_run):
    assert rollback.plan_truncation(digests, *appended_run, 0, []) == ({}, ["log"])


def test_file_that_lost_its_prefix_cannot_be_rolled_back(digests, appended_run):
    Path("log").write_text("a")
    with pytest.raises(UnsupportedObjectError, match="log is not as the run left it"):
        rollback.plan_truncation(digests, *appended_run, math.inf, [])


def test_truncation_is_prevented_only_within_the_block():
    Path("kept").write_text("text")
    with rollback.prevent_truncation({}, ["kept"], lambda: False):
        retained_open = open
        with open("kept", "w"), pytest.raises(UnsupportedObjectError), open("other", "w"):
            pass
    assert Path("kept").read_text() == "text"
    retained_open("kept", "w").close()
    assert Path("kept").read_text() == ""


@pytest.mark.parametrize("label", ["listing:.", "glob:g *.txt"])
def test_earlier_listing_undoes_creations_and_deletions(resolver, digests, label):
    key = InputKey.parse(label)
    Path("old.txt").touch()
    expected = resolver.compute_digest(key)
    Path("old.txt").rename("new.txt")
    sizes_before = {"old.txt": 0, "new.txt": rollback.ABSENT_SIZE}
    assert resolver.compute_digest(key) != expected
    assert rollback.compute_earlier_listing_digest(digests, key, sizes_before) == expected
