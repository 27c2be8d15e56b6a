from nbcheckpoint.storage.filesystem import format_timestamp, get_unique_time, write_atomic
from nbcheckpoint.storage.garbage_collection import remove_orphaned_files
from nbcheckpoint.storage.marks import Marks
from nbcheckpoint.storage.retention import RetentionPlan

from .factories import save_checkpoint


def read_marks(directory):
    return Marks({path.name: str(path) for path in directory.iterdir()}, lambda: directory)


def add_checkpoint_directory(directory, checkpoint_id, unix_time):
    (directory / f"{format_timestamp(unix_time)}-{'0' * 16}-{checkpoint_id}").mkdir()


def test_undo_cancels_only_the_last_invalidation(tmp_path):
    read_marks(tmp_path).invalidate(["a"], ["h"], ["a.ipynb"])
    read_marks(tmp_path).invalidate(["a", "b"], [], [])
    assert read_marks(tmp_path).undo_invalidation({"a"}) == ["a", "b"]
    marks = read_marks(tmp_path)
    assert marks.invalidated_ids == {"a"}
    assert (marks.get_hidden_ids("a.ipynb"), marks.get_hidden_ids("b.ipynb")) == ({"h"}, set())
    assert len(marks.list_obsolete_invalidations({"h"})) == 1
    assert len(marks.list_obsolete_invalidations(set())) == 2


def test_an_invalidation_can_cover_older_versions_that_arrive_later(tmp_path):
    read_marks(tmp_path).invalidate([], [], [], covers_unseen=True)
    add_checkpoint_directory(tmp_path, "a" * 10, get_unique_time() - 60)
    add_checkpoint_directory(tmp_path, "b" * 10, get_unique_time() + 60)
    assert read_marks(tmp_path).invalidated_ids == {"a" * 10}


def test_a_corrupt_invalidation_covers_all_older_versions_despite_clock_skew(tmp_path):
    add_checkpoint_directory(tmp_path, "a" * 10, get_unique_time() + 3600)
    read_marks(tmp_path).invalidate(["other"], [], [])
    assert read_marks(tmp_path).invalidated_ids == {"other"}
    (path,) = tmp_path.glob("*.invalidated")
    path.write_text(path.read_text().replace("other", "othex"))
    assert read_marks(tmp_path).invalidated_ids == {"a" * 10}


def test_an_undo_succeeds_if_cleaning_removes_the_undone_mark_first(store, monkeypatch):
    checkpoint = save_checkpoint()
    store.invalidate_versions(checkpoint.series, [checkpoint.id])

    def write_and_clean(*arguments, **options):
        write_atomic(*arguments, **options)
        remove_orphaned_files(RetentionPlan(store))

    monkeypatch.setattr("nbcheckpoint.storage.marks.write_atomic", write_and_clean)
    assert store.undo_invalidation(checkpoint.series, {checkpoint.id}) == [checkpoint.id]
    assert not store.read_marks(checkpoint.series).invalidated_ids
