import pytest

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.storage import catalog

from .factories import NOTEBOOK, record_hit, save_checkpoint


def get_ids(versions):
    return [version.id for version in versions]


def test_rows_are_ordered_by_last_use_and_separate_notebooks(store):
    first, second = save_checkpoint(), save_checkpoint()
    other = save_checkpoint(notebook="b.ipynb")
    save_checkpoint("load")
    record_hit(first)
    load_row, fit_row = catalog.list_rows(store, NOTEBOOK)
    assert (load_row.name, fit_row.current.id) == ("load", first.id)
    assert get_ids(fit_row.versions) == [second.id, first.id]
    assert get_ids(fit_row.other_versions) == [other.id]


def test_targets_are_names_ids_or_the_words_of_a_name(store):
    first, _ = save_checkpoint("my fit"), save_checkpoint("my fit")
    assert len(catalog.select_rows(store, NOTEBOOK, ["my", "fit"])[0].versions) == 2
    assert get_ids(catalog.select_rows(store, None, [first.id])[0].versions) == [first.id]


@pytest.mark.parametrize(
    ("notebook", "target", "message"),
    [
        (None, "fit", "Pick one with --notebook"),
        ("c.ipynb", "fit", "Add --notebook"),
        (NOTEBOOK, "fitt", "Did you mean 'fit'"),
        (NOTEBOOK, " ", "cannot name a checkpoint"),
    ],
)
def test_an_unknown_or_ambiguous_target_is_an_error(store, notebook, target, message):
    save_checkpoint()
    save_checkpoint(notebook="b.ipynb")
    with pytest.raises(CheckpointError, match=message):
        catalog.select_rows(store, notebook, [target])


def test_a_row_is_rejected_if_its_journal_lost_a_later_version(store):
    save_checkpoint("fit")
    save_checkpoint("load")
    (journal_path,) = store.get_user_path("notebooks").iterdir()
    earlier_content = journal_path.read_bytes()
    later = save_checkpoint("fit")
    journal_path.write_bytes(earlier_content)
    rows, (message,) = catalog.reject_ambiguous_rows(store, catalog.list_rows(store, NOTEBOOK))
    assert [row.name for row in rows] == ["load"]
    assert later.id in message


def test_selecting_a_series_reads_no_other(store, monkeypatch):
    checkpoint = save_checkpoint()
    lookalike = save_checkpoint("fit-0123456789ab")
    (row,) = catalog.select_rows(store, NOTEBOOK, ["fit-0123456789ab"])
    assert row.current.id == lookalike.id
    monkeypatch.delattr(catalog, "list_rows")
    (row,) = catalog.select_rows(store, NOTEBOOK, [checkpoint.series])
    assert row.current.id == checkpoint.id
