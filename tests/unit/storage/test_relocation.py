import pytest

from nbcheckpoint.remote.sync import open_store
from nbcheckpoint.storage import journal, limits, relocation
from nbcheckpoint.storage.catalog import list_rows
from nbcheckpoint.storage.journal import JournalEntry
from nbcheckpoint.storage.limits import FileLimit, FileLimitError
from nbcheckpoint.storage.relocation import StoredNotebook, move_notebook
from nbcheckpoint.storage.switches import Switch, set_switch

from .factories import NOTEBOOK, record_hit, save_checkpoint


@pytest.fixture
def journal_path(store, monkeypatch):
    """The path of the journal of `NOTEBOOK`, which may have 20 entries."""
    limit = FileLimit(1 << 20, 120)
    monkeypatch.setattr(journal, "METADATA_LIMIT", limit)
    monkeypatch.setattr(relocation, "METADATA_LIMIT", limit)
    monkeypatch.setattr(journal, "read_metadata", lambda path: limits.read_limited(path, limit))
    return store.get_user_path("notebooks", journal.get_journal_filename(NOTEBOOK))


@pytest.mark.parametrize("directory_name", ["", "other"])
def test_a_journal_above_its_limit_is_moved(store, journal_path, directory_name):
    old, new = save_checkpoint(), save_checkpoint()
    removed = [JournalEntry(1.0, NOTEBOOK, old.series, f"{index:010}", "") for index in range(30)]
    journal.append_entries(journal_path.parent, removed)
    for _ in range(30):
        record_hit(old)
    assert not store.read_journal()
    directory = store.root.parent / directory_name
    directory.mkdir(exist_ok=True)
    target = open_store(directory)
    move_notebook(StoredNotebook(store, NOTEBOOK), StoredNotebook(target, "b.ipynb"))
    (row,) = list_rows(target, "b.ipynb")
    assert row.current.id == old.id
    assert [version.id for version in row.versions] == [new.id, old.id]
    assert not journal_path.exists()


def test_a_journal_that_cannot_be_compacted_is_kept(store, journal_path):
    checkpoint = save_checkpoint()
    set_switch(store, NOTEBOOK, Switch.AUTOSAVE, True)
    for index in range(30):
        store.record_use(NOTEBOOK, checkpoint.series, checkpoint.id, f"cell-{index}")
    content = journal_path.read_bytes()
    with pytest.raises(FileLimitError, match="more than 20 distinct entries"):
        move_notebook(StoredNotebook(store, NOTEBOOK), StoredNotebook(store, "b.ipynb"))
    assert [path.read_bytes() for path in journal_path.parent.iterdir()] == [content]
