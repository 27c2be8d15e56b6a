def test_unloading_removes_the_magics_and_the_transformer(shell, session):
    shell.extension_manager.unload_extension("nbcheckpoint")
    assert shell.find_cell_magic("checkpoint") is None
    assert shell.find_line_magic("checkpoints") is None
    assert session not in shell.ast_transformers


def test_loading_lists_the_saved_variables_that_are_missing(shell, run_cell, capsys):
    run_cell("%%checkpoint fit\nx = y = 1")
    run_cell("del x")
    shell.extension_manager.unload_extension("nbcheckpoint")
    shell.extension_manager.load_extension("nbcheckpoint")
    assert capsys.readouterr().out == "nbcheckpoint: `%checkpoints restore` can load x, from fit\n"
