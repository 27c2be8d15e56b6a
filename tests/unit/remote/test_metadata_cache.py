import os

from nbcheckpoint.remote.metadata_cache import SyncFlag


def test_flags_are_files_with_the_stored_suffixes(session):
    state = session.cache.get_series_state("x")
    for flag in SyncFlag:
        state.set_flag("1.pinned", flag, flag.name)
    directory = session.cache.store.get_user_path("remote", "remote", "notes", "x")
    suffixes = {path.suffix for path in directory.iterdir()}
    assert suffixes == {".sent", ".unwanted", ".replaced", ".stamp"}
    assert state.list_flagged(SyncFlag.UPLOADED) == {"1.pinned"}
    assert state.read_flag("1.pinned", SyncFlag.UPLOADED) == "UPLOADED"
    state.clear_flags("1.pinned", SyncFlag.UPLOADED)
    assert state.list_flagged(SyncFlag.UPLOADED) == set()
    assert state.read_flag("1.pinned", SyncFlag.UPLOADED) == ""


def test_machine_id_is_stable_and_differs_between_stores(session, other_session):
    machine_id = session.cache.get_machine_id()
    assert session.cache.get_machine_id() == machine_id != other_session.cache.get_machine_id()


def test_only_idle_workspaces_are_removed(session):
    cache = session.cache
    with cache.create_workspace() as active, cache.create_workspace() as idle:
        os.utime(idle, (0, 0))
        cache.remove_abandoned_workspaces()
        assert (active.exists(), idle.exists()) == (True, False)
    assert not active.exists()
