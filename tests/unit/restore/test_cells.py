from nbcheckpoint.cache.load import CheckpointLoader
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.restore.cells import (
    BACKUP_NAME,
    CellRestorer,
    RestoreReport,
    back_up_variables,
    keep_live_definitions,
)
from nbcheckpoint.restore.operations import load_row


def restore_after_restart(notebook, superseded=(), is_explicit=False):
    notebook.restart()
    report = RestoreReport()
    restorer = CellRestorer(notebook.context, CheckpointLoader(notebook.context), report)
    for row in notebook.list_rows():
        restorer.restore_row(row, set(superseded), is_explicit=is_explicit)
    restorer.report_undefined_globals()
    return report


def test_repeated_mutations_are_replayed_so_that_aliases_hold(notebook):
    notebook.save("items = []; holder = [items]", "create")
    for _ in range(3):
        notebook.save("items.append(len(items))", "extend")
    report = restore_after_restart(notebook)
    assert notebook.variables["holder"] == [[0, 1, 2]]
    assert notebook.variables["holder"][0] is notebook.variables["items"]
    assert report.checkpoint_by_variable["items"].manifest.name == "extend"


def test_a_change_that_only_an_earlier_run_made_is_restored(notebook):
    notebook.save("table = {'a': 1}", "create")
    for _ in range(2):
        notebook.save("table['b'] = 2", "extend")
    restore_after_restart(notebook)
    assert notebook.variables["table"] == {"a": 1, "b": 2}


def test_superseded_variables_are_left_out(notebook):
    notebook.save("old = 1; current = 2")
    restore_after_restart(notebook, superseded={"old"})
    assert "old" not in notebook.variables
    assert notebook.variables["current"] == 2


def test_an_invalidated_checkpoint_fails_only_if_it_was_named(notebook):
    checkpoint = notebook.save("y = 1")
    notebook.store.invalidate_versions(checkpoint.series, [checkpoint.id])
    assert restore_after_restart(notebook).failures == []
    [failure] = restore_after_restart(notebook, is_explicit=True).failures
    assert failure.cause.startswith("it was invalidated")
    assert "y" not in notebook.variables


def test_globals_that_restored_code_lacks_are_reported(notebook):
    notebook.save("scale = lambda x: x * factor")
    assert "also uses `factor`" in restore_after_restart(notebook).lines[-1].text


def test_notes_are_indented_and_failures_name_their_checkpoint():
    report = RestoreReport()
    report.add_line("train: restored y")
    report.add_note("not saved: `link`", is_loss=True)
    report.add_failure("train", CheckpointError("it is damaged"))
    report.add_failure("autosave", CheckpointError("it is damaged"), is_partial=True)
    assert list(map(str, report.lines)) == ["train: restored y", "  not saved: `link`"]
    assert [line.is_loss for line in report.lines] == [False, True]
    assert list(map(str, report.failures)) == [
        "train was not restored: it is damaged",
        "autosave was not restored in full: it is damaged",
    ]


def test_only_live_values_that_would_be_lost_are_backed_up(notebook):
    notebook.execute("same, different, restored, deleted = 1, 2, 3, 4")
    new_values = {"same": 1, "different": 0, "restored": 0, "unbound": 0}
    context = notebook.context
    [note] = back_up_variables(
        context, new_values, context.create_resolver(), {"restored"}, ["deleted"]
    )
    [row] = notebook.list_rows()
    assert row.name == BACKUP_NAME
    assert row.current.id in note
    assert load_row(context, row) == {"different": 2, "deleted": 4}


def test_live_definitions_are_kept_and_differences_reported(notebook):
    notebook.execute("def scale(): return 1")
    stored = notebook.variables["scale"]
    notebook.execute("def scale(): return 2")
    values = {"scale": stored, "y": 1}
    [note] = keep_live_definitions(values, notebook.context.create_resolver(), set())
    assert values == {"y": 1}
    assert note.startswith("kept the live `scale`")
