import pytest

from nbcheckpoint.errors import CheckpointError


def test_invalid_line_fails_the_cell_and_keeps_the_transformer(shell, session, run_cell):
    assert "cannot be expanded" in run_cell("%%checkpoint {missing}\nx = 1")
    assert "x" not in shell.user_ns
    assert session in shell.ast_transformers


def test_shell_variables_are_hidden(session, run_cell):
    run_cell("x = 1\nx")
    assert list(session.create_context().scopes.list_names("__main__")) == ["x"]


def test_failed_restore_lists_what_was_restored(shell, session, run_cell):
    run_cell("%%checkpoint first\nx = 1")
    run_cell("%%checkpoint second\ny = 2")
    run_cell("%checkpoints invalidate second\ndel x, y")
    with pytest.raises(CheckpointError, match=r"(?s)second was not restored.*first: restored x"):
        session.restore_without_output(session.scope, ["first", "second"])
    assert shell.user_ns["x"] == 1


@pytest.mark.parametrize("path", ["/missing/laptop/report.ipynb", r"C:\Users\me\report.ipynb"])
def test_vs_code_path_that_is_not_on_this_machine_gives_only_the_name(shell, tmp_path, path):
    shell.user_ns["__vsc_ipynb_file__"] = path
    shell.extension_manager.reload_extension("nbcheckpoint")
    session = shell.meta["nbcheckpoint"]
    assert (session.directory, session.scope.notebook) == (tmp_path, "report.ipynb")
