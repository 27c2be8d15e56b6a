"""Parsing and dispatch of the command line."""

import json
from pathlib import Path

import pytest

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.management.commands import (
    CommandContext,
    command_group,
    complete_name,
    run_command,
)
from nbcheckpoint.storage.manifest import CheckpointKind

from .helpers import save_version


def test_default_command_is_list(run_cli):
    assert "Start a cell with %%checkpoint" in run_cli("")
    save_version("fit")
    assert run_cli("").splitlines()[1].startswith("fit   complete")
    assert [row["name"] for row in json.loads(run_cli("--json"))] == ["fit"]
    assert "Add --notebook for those of a.ipynb" in run_cli("", "b.ipynb")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("restor", "Unknown command 'restor'. Did you mean 'restore'"),
        ("xyz", "The commands are list, show, .* and panel"),
        ("list --jsn", "Unknown option --jsn. Did you mean '--json'"),
        ("pin", "Missing argument .* See nbcheckpoint --help"),
        ("invalidate", "either names or --all"),
        ("invalidate fit --all", "either names or --all"),
        ("list --notebook b", "There is no notebook 'b'"),
        ("restore", "A shell has no variables to restore"),
        ("autosave on", "A shell has no variables to save"),
        ("panel", "A shell cannot show widgets"),
        ("export out", "Specify a name and a directory"),
    ],
)
def test_invalid_command_line_is_a_checkpoint_error(run_cli, line, message):
    with pytest.raises(CheckpointError, match=message):
        run_cli(line)


def test_help_lists_every_command(run_cli):
    listed_names = [
        line.split()[0] for line in run_cli("-h").partition("Commands:\n")[2].splitlines()
    ]
    assert listed_names == sorted(command_group.commands)


def test_notebook_option_selects_a_notebook(run_cli):
    save_version("fit model", code="1")
    expected = save_version("fit model", "b.ipynb")
    (row,) = json.loads(run_cli("show fit model --json --notebook b"))
    assert (row["notebook"], row["id"]) == ("b.ipynb", expected.id)


def test_restore_calls_the_front_end():
    calls = []
    context = CommandContext(Path.cwd(), "a.ipynb", restore=lambda *call: calls.append(call))
    run_command(["restore", "x", "y", "--allow-version-mismatch"], context, "%checkpoints")
    assert calls == [(context.resolve_scope(None), ["x", "y"], True)]


def test_step_cannot_be_exported(run_cli):
    save_version("label", kind=CheckpointKind.STEP)
    with pytest.raises(CheckpointError, match="label is a step"):
        run_cli("export label out")


def test_complete_name():
    for name in ("fit", "filter", "plot"):
        save_version(name)
    assert complete_name(CommandContext(Path.cwd()), "fi") == ["filter", "fit"]
