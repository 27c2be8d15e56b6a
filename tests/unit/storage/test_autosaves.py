from nbcheckpoint.storage import autosaves, flushing
from nbcheckpoint.storage.autosaves import AutosaveRole
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest
from nbcheckpoint.storage.relocation import StoredNotebook, move_notebook
from nbcheckpoint.storage.switches import Switch, is_switch_on, set_switch
from nbcheckpoint.storage.writer import CheckpointData, Destination, write_checkpoint

from .factories import NOTEBOOK, get_presence

RUN_ID = "a" * 10


def save_autosave(store, role, required=()):
    destination = Destination(
        store, autosaves.AUTOSAVE_SERIES, role.make_code_digest(RUN_ID), NOTEBOOK
    )
    manifest = Manifest(autosaves.AUTOSAVE_NAME, "key", CheckpointKind.AUTOSAVE)
    manifest.required_checkpoints = [*map(autosaves.get_checkpoint_address, required)]
    checkpoint = write_checkpoint(destination, manifest, CheckpointData())
    flushing.wait_until_limits_enforced()
    return checkpoint


def test_removing_an_index_keeps_the_shards_that_another_requires(store):
    shared, exclusive = (save_autosave(store, AutosaveRole.SHARD) for _ in range(2))
    old_index = save_autosave(store, AutosaveRole.INDEX, [shared, exclusive])
    new_index = save_autosave(store, AutosaveRole.INDEX, [shared])
    autosaves.remove_autosaves(store, [old_index.id], [])
    assert get_presence(old_index, exclusive, new_index, shared) == [False, False, True, True]
    assert autosaves.get_autosave_run_id(new_index) == RUN_ID


def test_stale_variables_accumulate_and_an_empty_list_means_any(store):
    index = save_autosave(store, AutosaveRole.INDEX)
    autosaves.record_stale_variables(store, index.id, {"x"})
    autosaves.record_stale_variables(store, index.id, {"y"})
    assert autosaves.read_stale_variables(store, index.id) == {"x", "y"}
    index.path.with_name(f"{index.id}.behind").write_bytes(b"")
    assert autosaves.read_stale_variables(store, index.id) == {autosaves.ANY_VARIABLE}


def test_the_setting_follows_a_renamed_notebook(store):
    set_switch(store, NOTEBOOK, Switch.AUTOSAVE, True)
    move_notebook(StoredNotebook(store, NOTEBOOK), StoredNotebook(store, "b.ipynb"))
    assert is_switch_on(store, "b.ipynb", Switch.AUTOSAVE)
    assert not is_switch_on(store, NOTEBOOK, Switch.AUTOSAVE)
