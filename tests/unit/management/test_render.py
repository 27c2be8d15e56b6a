"""Plain text for the results of commands."""

from pathlib import Path

from nbcheckpoint.management.export import ExportReport
from nbcheckpoint.management.render import format_export_report
from tests.unit.storage.factories import save_snapshot

from .helpers import save_version


def test_show_lists_variables_and_inputs(run_cli):
    variable = {"name": "x", "type": "ndarray", "shape": [2, 3], "bytes": 48, "preview": "[0.]"}
    save_version(
        "fit",
        variables=[variable],
        inputs={"variable:rate": "1", "variable:len": "undefined", "sharing:": "2"},
        unsaved={"lock": "it is a lock"},
        reason="`rate` changed",
        seconds=2.5,
        dollars=1200.0,
    )
    output = run_cli("show fit")
    assert "2.5 s, $1,200.00" in output
    assert "ran because `rate` changed" in output
    assert "Variables\n  x  ndarray  2 x 3  48 B  [0.]\n" in output
    assert "Not saved\n  lock  it is a lock\n" in output
    assert output.endswith("Inputs\n  variable  rate\n")


def test_show_truncates_many_inputs(run_cli):
    save_version("fit", inputs={f"file:{index}": "1" for index in range(25)})
    assert "5 more; --json lists all" in run_cli("show fit")


def test_stored_text_cannot_control_the_terminal(run_cli):
    save_version("fit", reason="\x1b[2J")
    assert r"ran because \x1b[2J" in run_cli("show fit")


def test_list_shows_the_position_of_an_unfinished_run(run_cli):
    save_snapshot("fit", "a" * 10, 1)
    assert "failed at item 1" in run_cli("list")


def test_export_report():
    response = {"files": {"x": "x.npy"}, "skipped": {"f": "it is local"}, "notes": ["a note"]}
    assert format_export_report(ExportReport("fit", Path("out"), response)).splitlines() == [
        "fit: wrote x.npy to out",
        "  left out `f`: it is local",
        "  a note",
    ]
