import shutil

from nbcheckpoint.errors import ReasonCode
from nbcheckpoint.storage import writer
from nbcheckpoint.storage.autosaves import (
    ANY_VARIABLE,
    AUTOSAVE_SERIES,
    is_autosave_index,
    is_autosave_shard,
    read_stale_variables,
)


def list_shards(autosaved):
    return list(filter(is_autosave_shard, autosaved.notebook.store.list_versions(AUTOSAVE_SERIES)))


def test_unsaved_variable_is_reported_once_with_its_first_cell(autosaved):
    (warning,) = autosaved.run_cell("items = (n for n in 'ab')")
    assert warning.startswith("could not save `items`")
    assert autosaved.run_cell("next(items)") == []
    problem = autosaved.entries["items"].problem
    assert problem.code is ReasonCode.UNSUPPORTED_OBJECT
    assert problem.message.endswith("cell 1 (`items = (n for n in 'ab')`) created it")


def test_skipped_variable_stays_unsaved_until_it_is_rebound(autosaved):
    autosaved.run_cell("x = [1]", skipped_names=("x",))
    autosaved.run_cell("x.append(2)")
    assert autosaved.entries["x"].is_skipped and not autosaved.entries["x"].location
    autosaved.run_cell("x = [3]")
    assert autosaved.entries["x"].inline_json == "[3]"


def test_value_that_becomes_a_secret_is_removed_without_a_warning(autosaved):
    secret = "sk-9fQ2xL7vB1nR8tY4wZ6cA3mK"
    autosaved.run_cell(f"text = {secret!r}")
    assert autosaved.run_cell("api_key = text") == []
    files = [path for path in autosaved.notebook.store.root.rglob("*") if path.is_file()]
    assert files and not any(secret.encode() in path.read_bytes() for path in files)


def test_removed_shard_is_written_again(autosaved):
    autosaved.run_cell("x = bytes(200)")
    shutil.rmtree(list_shards(autosaved)[0].directory)
    autosaved.run_cell("pass")
    (shard,) = list_shards(autosaved)
    assert autosaved.entries["x"].location.endswith(shard.directory_name)


def test_failed_write_is_reported_once_and_retried(autosaved, monkeypatch):
    autosaved.run_cell("x = bytes(200)")
    old_location = autosaved.entries["x"].location

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(writer, "check_free_space", raise_disk_full)
        (warning,) = autosaved.run_cell("x = bytes(300)")
        assert "No space left" in warning
        assert autosaved.run_cell("pass") == []
    assert autosaved.entries["x"].location == old_location
    assert autosaved.entries["x"].problem.code is ReasonCode.WRITE_FAILED
    autosaved.run_cell("pass")
    assert autosaved.entries["x"].location != old_location
    assert autosaved.entries["x"].problem is None


def list_versions(autosaved):
    return autosaved.notebook.store.list_versions(AUTOSAVE_SERIES)


def test_unchanged_index_is_not_written_again(autosaved):
    autosaved.run_cell("x = 1")
    (version,) = list_versions(autosaved)
    autosaved.run_cell("x + 1")
    assert [other.id for other in list_versions(autosaved)] == [version.id]


def test_replaced_index_and_shard_are_removed(autosaved):
    for length in (200, 300, 400):
        autosaved.run_cell(f"x = bytes({length})")
    assert list(map(is_autosave_index, list_versions(autosaved))) == [True, False]


def test_manifest_lists_saved_and_unsaved_variables(autosaved):
    autosaved.run_cell("x = 1; items = (n for n in 'ab')")
    manifest = list_versions(autosaved)[0].manifest
    assert [variable["name"] for variable in manifest.variables] == ["x"]
    assert list(manifest.unsaved) == ["items"]


def test_stopping_marks_the_index_as_stale(autosaved):
    autosaved.run_cell("x = 1")
    autosaved.saver.stop_tracking()
    (version,) = list_versions(autosaved)
    assert read_stale_variables(autosaved.notebook.store, version.id) == {ANY_VARIABLE}
