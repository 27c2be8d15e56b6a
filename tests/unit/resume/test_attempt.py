from nbcheckpoint.errors import ReasonCode
from tests.unit.resume.harness import run_cell

APPENDING_LOOP = """
    for x in range(4):
        with open("log", "a") as file:
            file.write(str(x))
        if x == 2 and should_fail:
            raise ValueError
"""


def test_appends_after_the_snapshot_are_truncated(notebook, tmp_path):
    options = {"every_items": 1, "ignore": ("should_fail",)}
    notebook.execute("should_fail = True")
    assert isinstance(run_cell(notebook, APPENDING_LOOP, **options).error, ValueError)
    assert (tmp_path / "log").read_text() == "012"
    notebook.execute("should_fail = False")
    assert run_cell(notebook, APPENDING_LOOP, **options).execution.resumed_position == "item 3 of 4"
    assert (tmp_path / "log").read_text() == "0123"


def test_failed_replay_is_rolled_back_without_running_the_users_handlers(notebook, capsys):
    source = """
        try:
            for x in (y + offset for y in range(3)):
                results.append(x)
        except BaseException:
            print("except")
            raise
        finally:
            print("finally")
    """
    notebook.execute("results = []; offset = 0")
    run_cell(notebook, source, pause_after=2, ignore=("offset",))
    capsys.readouterr()
    notebook.restart()
    notebook.execute("results = []; offset = 10")
    miss = run_cell(notebook, source, ignore=("offset",)).execution.miss
    assert miss.reason.code is ReasonCode.RESUME_FAILED
    assert "yields other items now" in miss.reason.message
    assert notebook.variables["results"] == [10, 11, 12]
    assert capsys.readouterr().out == "finally\n"
