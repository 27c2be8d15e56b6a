import json

from nbcheckpoint.notebook.frontend import answer


def send_request(**fields):
    return answer(json.dumps(fields)).data


def test_missing_lists_the_undefined_inputs(session, run_cell):
    run_cell("a = b = 1")
    run_cell("%%checkpoint fit\nx = a + b")
    run_cell("del a")
    store = str(session.scope.store.root)
    reply = send_request(verb="missing", store=store, owner="analysis.ipynb", name="fit")
    assert reply == {"report": ["a"], "problem": "", "warnings": []}


def test_error_is_returned_as_the_problem(session, tmp_path):
    reply = send_request(
        verb="restore",
        file=str(tmp_path / "analysis.ipynb"),
        store=str(session.scope.store.root),
        owner="analysis.ipynb",
        names=["unknown"],
    )
    assert reply["report"] == [] and "unknown" in reply["problem"]


def test_move_reassigns_the_checkpoints(session, run_cell, tmp_path):
    run_cell("%%checkpoint fit\nx = 1")
    send_request(verb="move", file=str(tmp_path / "renamed.ipynb"))
    (row,) = session.scope.select_rows()
    assert (row.notebook, row.name) == ("renamed.ipynb", "fit")
