import pytest

from nbcheckpoint.storage import drafts

from .factories import backdate_tree

DAY_SECONDS = 86400


def test_a_failed_write_leaves_no_directory(tmp_path):
    with pytest.raises(KeyboardInterrupt), drafts.create_draft(tmp_path / "draft"):
        (tmp_path / "draft" / "data").touch()
        raise KeyboardInterrupt
    assert not (tmp_path / "draft").exists()


def test_the_draft_of_a_live_writer_is_abandoned_only_after_a_week(tmp_path):
    directory = tmp_path / "draft"
    with drafts.create_draft(directory) as commit_manifest:
        backdate_tree(directory, 6 * DAY_SECONDS)
        assert not drafts.is_abandoned(directory)
        backdate_tree(directory, 8 * DAY_SECONDS)
        assert drafts.is_abandoned(directory)
        commit_manifest(b"{}")
    backdate_tree(directory, 8 * DAY_SECONDS)
    assert not drafts.is_abandoned(directory)


def test_a_reclaimed_draft_cannot_be_committed(tmp_path):
    with pytest.raises(FileNotFoundError), drafts.create_draft(tmp_path / "draft") as commit:
        drafts.delete_abandoned_draft(tmp_path / "draft")
        commit(b"{}")


def test_deleting_a_symlink_keeps_its_target(tmp_path):
    (tmp_path / "manifest.json").touch()
    (tmp_path / "link").symlink_to(tmp_path)
    drafts.delete_checkpoint_directory(tmp_path / "link")
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]
