def list_autosaved_names(session):
    rows = session.scope.select_rows()
    return [variable["name"] for row in rows for variable in row.current.summary.variables]


def test_variables_are_saved_only_while_autosave_is_on(session, run_cell):
    assert "Autosave is off" in run_cell("earlier = 1\n%checkpoints autosave")
    assert "Autosave is on" in run_cell("%checkpoints autosave on")
    run_cell("later = 2")
    run_cell("%checkpoints autosave off")
    run_cell("unsaved = 3")
    assert list_autosaved_names(session) == ["earlier", "later"]


def test_disable_setting_overrides_the_command(session, run_cell, monkeypatch):
    monkeypatch.setenv("NBCHECKPOINT_DISABLE", "1")
    assert "NBCHECKPOINT_DISABLE is set" in run_cell("x = 1\n%checkpoints autosave on")
    assert list_autosaved_names(session) == []
