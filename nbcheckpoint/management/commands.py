"""The command line that `%checkpoints` and `nbcheckpoint` share.

The docstring of each command is its help text.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.formatting import format_list, format_suggestion, parse_duration, parse_size
from nbcheckpoint.management import render
from nbcheckpoint.management.clean import clean_checkpoints
from nbcheckpoint.management.explanation import Explanation
from nbcheckpoint.management.export import export_checkpoint
from nbcheckpoint.management.listing import JSON_FORMAT, RowAction, describe_row_details
from nbcheckpoint.management.listing_index import list_row_summaries
from nbcheckpoint.management.operations import (
    CommandScope,
    VerificationResult,
    apply_action,
    check_checkpoints,
    pull_checkpoints,
    push_checkpoints,
    trust_checkpoints,
)
from nbcheckpoint.management.parsing import (
    SuggestingGroup,
    UnitJoiningCommand,
    convert_usage_errors,
)
from nbcheckpoint.remote.sync import open_store
from nbcheckpoint.storage.store import NO_NOTEBOOK
from nbcheckpoint.storage.switches import Switch

_HELP_OPTIONS = ["-h", "--help"]


@dataclass
class CommandContext:
    """The front end that runs a command. A shell has only a `directory`.

    Attributes:
        directory: The directory whose store is used, and against which `--notebook` is resolved.
        notebook: The store's name for the kernel's notebook.
        restore: Restores variables, given the scope, the targets and `allow_version_mismatch`.
        explain: Returns what the cells with the given names, or all cells, would do now.
        show_panel: Displays the widget panel for a scope.
        set_switch: Turns a switch on or off, or leaves it for None, and describes its state.
    """

    directory: Path
    notebook: str | None = None
    restore: Callable[[CommandScope, list[str], bool], None] | None = None
    explain: Callable[[list[str]], list[Explanation]] | None = None
    show_panel: Callable[[CommandScope], None] | None = None
    set_switch: Callable[[Switch, bool | None], str] | None = None

    def resolve_scope(self, notebook_option: str | None) -> CommandScope:
        """Return the scope for the value of `--notebook`, or the default scope for None.

        Raises:
            CheckpointError: `notebook_option` is neither a known notebook nor the path of one.
        """
        store = open_store(self.directory)
        if notebook_option is None:
            return CommandScope(store, self.notebook)
        known_notebooks = {entry.notebook for entry in store.read_journal()}
        if notebook_option in known_notebooks or notebook_option == NO_NOTEBOOK:
            return CommandScope(store, notebook_option)
        path = self.directory / Path(notebook_option.removesuffix(".ipynb") + ".ipynb").expanduser()
        store = open_store(path.parent)
        notebook = store.get_notebook_name(path)
        if not path.exists() and not store.read_journal(notebook):
            hint = format_suggestion(notebook_option, known_notebooks)
            raise CheckpointError(f"There is no notebook {notebook_option!r}.{hint}")
        return CommandScope(store, notebook)


def run_command(arguments: Sequence[str], context: CommandContext, program_name: str) -> None:
    """Run a command line, and print its output.

    Args:
        arguments: The command and its arguments. The default command is `list`.
        context: The front end that runs the command.
        program_name: The name to show in help texts and errors.

    Raises:
        CheckpointError: The command line is invalid, or the command failed.
    """
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in _HELP_OPTIONS):
        arguments = ["list", *arguments]
    try:
        with convert_usage_errors(program_name):
            command_group.main(list(arguments), program_name, obj=context, standalone_mode=False)
    except click.Abort:
        raise KeyboardInterrupt from None
    except OSError as error:
        raise CheckpointError(f"The store could not be used: {error}") from error


def complete_name(context: CommandContext, prefix: str) -> list[str]:
    """Return the sorted checkpoint names in the scope of `context` that start with `prefix`."""
    rows = context.resolve_scope(None).select_rows()
    return sorted({row.name for row in rows if row.name.startswith(prefix)})


_variadic_argument = partial(
    click.argument,
    nargs=-1,
    shell_complete=lambda click_context, _, prefix: complete_name(click_context.obj, prefix),
)
_optional_names_argument = _variadic_argument("names")
_required_names_argument = _variadic_argument("names", required=True)
_name_argument = _variadic_argument(
    "name", required=True, metavar="NAME", callback=lambda _context, _, words: " ".join(words)
)
_version_mismatch_option = click.option(
    "--allow-version-mismatch",
    is_flag=True,
    help="Load objects that another version of their package saved.",
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_notebook_option = partial(
    click.option, "--notebook", metavar="PATH", help="Act on this notebook's checkpoints."
)
_scope_option = _notebook_option(
    "scope", callback=lambda click_context, _, value: click_context.obj.resolve_scope(value)
)


@click.group(cls=SuggestingGroup, context_settings={"help_option_names": _HELP_OPTIONS})
def command_group() -> None:
    """Manage checkpoints. With no command, list them.

    A version's id, which `show` prints, can be used in place of a name. Quote a name that
    contains spaces.
    """


@command_group.command("list")
@_json_option
@_scope_option
def _run_list(scope: CommandScope, as_json: bool) -> None:
    """List the checkpoints."""
    store, notebook = scope.store, scope.notebook
    if as_json:
        summaries = [
            json.loads(row.text) for row in list_row_summaries(store, notebook, JSON_FORMAT)
        ]
        print(json.dumps(summaries, indent=2))
    elif rows := list_row_summaries(store, notebook, render.TABLE_FORMAT):
        print(render.format_rows(rows, show_notebook=notebook is None))
    else:
        print(render.format_empty_scope(scope))


@command_group.command("show")
@_name_argument
@_json_option
@_scope_option
def _run_show(scope: CommandScope, name: str, as_json: bool) -> None:
    """Show versions, variables, inputs, code, and why each version ran."""
    rows = [describe_row_details(scope.store, row) for row in scope.select_rows([name])]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print("\n\n".join(map(render.format_row_details, rows)))


@command_group.command("explain")
@_optional_names_argument
@_json_option
@_scope_option
@click.pass_obj
def _run_explain(
    context: CommandContext, scope: CommandScope, names: Sequence[str], as_json: bool
) -> None:
    """Show whether each cell would hit, resume or run now, and why (in a notebook only).

    Nothing is run, loaded or changed.
    """
    if not context.explain or scope.notebook != context.notebook:
        raise CheckpointError(
            "`explain` compares a cell's inputs with the variables in its notebook's kernel. Run "
            "`%checkpoints explain` in that notebook; `show NAME` lists the stored inputs anywhere."
        )
    explanations = context.explain(list(names))
    if as_json:
        print(json.dumps(explanations, indent=2))
    else:
        print(render.format_explanations(explanations) or render.format_empty_scope(scope))


@command_group.command("restore")
@_optional_names_argument
@_version_mismatch_option
@_scope_option
@click.pass_obj
def _run_restore(
    context: CommandContext, scope: CommandScope, names: Sequence[str], allow_version_mismatch: bool
) -> None:
    """Restore variables without running any cell (in a notebook only).

    With no name, restore the notebook's last state, in the order in which it was created.
    """
    if not context.restore:
        raise CheckpointError(
            "A shell has no variables to restore. Run `%checkpoints restore` in the notebook, "
            "or call nbcheckpoint.load(name) in a script."
        )
    context.restore(scope, list(names), allow_version_mismatch)


@command_group.command("invalidate")
@_optional_names_argument
@click.option("--all", "all_names", is_flag=True, help="Act on every checkpoint.")
@click.option("--undo", is_flag=True, help="Revert the last invalidation.")
@_scope_option
def _run_invalidate(scope: CommandScope, names: Sequence[str], all_names: bool, undo: bool) -> None:
    """Prevent every existing version of NAMES from being hit or restored."""
    if bool(names) == all_names:
        raise CheckpointError("Nothing was changed. Specify either names or --all.")
    _apply_and_print(RowAction.UNDO if undo else RowAction.INVALIDATE, scope, names)


@command_group.command("pause")
@_name_argument
@_scope_option
def _run_pause(scope: CommandScope, name: str) -> None:
    """Pause a running cell at its next statement or item. Running the cell again resumes it."""
    _apply_and_print(RowAction.PAUSE, scope, [name])


@command_group.command("adopt")
@_name_argument
@click.option("--undo", is_flag=True, help="Cancel an adoption before the cell runs.")
@_scope_option
def _run_adopt(scope: CommandScope, name: str, undo: bool) -> None:
    """Make the cell's next run resume from NAME, even if code, inputs or versions differ.

    The furthest unfinished run is resumed. A finished run is restored, or resumed from the end of
    its loop if the loop now has more items. A step keeps its calls across an edit or an upgrade.
    """
    _apply_and_print(RowAction.UNDO_ADOPT if undo else RowAction.ADOPT, scope, [name])


@command_group.command("pin")
@_required_names_argument
@_scope_option
def _run_pin(scope: CommandScope, names: Sequence[str]) -> None:
    """Exempt the existing versions of NAMES from all cleaning."""
    _apply_and_print(RowAction.PIN, scope, names)


@command_group.command("unpin")
@_required_names_argument
@_scope_option
def _run_unpin(scope: CommandScope, names: Sequence[str]) -> None:
    """Allow NAMES to be cleaned again."""
    _apply_and_print(RowAction.UNPIN, scope, names)


@command_group.command("clean", cls=UnitJoiningCommand)
@_optional_names_argument
@click.option("--older-than", metavar="7d", help="Remove old versions unused for this long.")
@click.option("--max-size", metavar="20GB", help="Remove old versions until the store fits.")
@click.option("--all", "include_newest", is_flag=True, help="Remove the newest versions too.")
@click.option("--dry-run", is_flag=True, help="Print what would be removed, and remove nothing.")
@_json_option
@_scope_option
def _run_clean(
    scope: CommandScope,
    names: Sequence[str],
    older_than: str | None,
    max_size: str | None,
    include_newest: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Delete NAMES now, or old versions that exceed a limit.

    With no name and no option, delete the versions that are invalidated or exceed the limits in
    the settings. Pinned versions and those of running cells are always kept.
    """
    report = clean_checkpoints(
        scope,
        names,
        older_than=None if older_than is None else parse_duration(older_than),
        max_size=None if max_size is None else parse_size(max_size),
        include_newest=include_newest,
        dry_run=dry_run,
    )
    print(json.dumps(report, indent=2) if as_json else render.format_clean_report(report))


@command_group.command("export")
@_variadic_argument("name_words", metavar="NAME")
@click.argument("output_directory", metavar="DIR", type=click.Path(path_type=Path))
@_version_mismatch_option
@_scope_option
def _run_export(
    scope: CommandScope,
    name_words: Sequence[str],
    output_directory: Path,
    allow_version_mismatch: bool,
) -> None:
    """Write each variable to DIR, as a file that opens without nbcheckpoint."""
    if not name_words:
        raise CheckpointError(
            "Nothing was exported. Specify a name and a directory: export NAME DIR."
        )
    report = export_checkpoint(
        scope,
        " ".join(name_words),
        output_directory.expanduser(),
        allow_version_mismatch=allow_version_mismatch,
    )
    print(render.format_export_report(report))


@command_group.command("check")
@_optional_names_argument
@_scope_option
def _run_check(scope: CommandScope, names: Sequence[str]) -> None:
    """Verify every stored byte against its checksum."""
    results = check_checkpoints(scope, names)
    print(render.format_verification(results, "ok") or render.format_empty_scope(scope))
    _raise_on_problems(results)


@command_group.command("trust")
@_optional_names_argument
@_notebook_option()
@click.pass_obj
def _run_trust(context: CommandContext, names: Sequence[str], notebook: str | None) -> None:
    """Sign checkpoints from another signer with your own key.

    Loading a checkpoint can run any code, so trust only those from people you trust.
    """
    if notebook:
        scope = context.resolve_scope(notebook)
    else:  # An untrusted checkpoint that this notebook's cell found may belong to any notebook.
        scope = CommandScope(open_store(context.directory))
    results = trust_checkpoints(scope, names)
    print(render.format_verification(results, "trusted") or "There is no untrusted checkpoint.")
    _raise_on_problems(results)


@command_group.command("push")
@_optional_names_argument
@_scope_option
def _run_push(scope: CommandScope, names: Sequence[str]) -> None:
    """Upload checkpoints to the remote now."""
    report = push_checkpoints(scope, names)
    state = "has all other versions" if report.problems else "is up to date"
    print(render.format_transfer_report(report, "sent", f"{report.remote_url} {state}."))
    if report.problems:
        remedy = "Run its cell, `trust` it or `clean` it."
        raise CheckpointError("\n".join([*report.problems, remedy]))


@command_group.command("pull")
@_optional_names_argument
@_scope_option
def _run_pull(scope: CommandScope, names: Sequence[str]) -> None:
    """Download checkpoints from the remote now. This also repairs corrupt local copies."""
    report = pull_checkpoints(scope, names)
    empty_text = f"Nothing new came from {report.remote_url}."
    print(render.format_transfer_report(report, "fetched", empty_text))
    if report.problems:
        remedy = "Pull again, push it from a machine that has it, or run its cell."
        raise CheckpointError("\n".join([*report.problems, remedy]))


@command_group.command("autosave")
@click.argument("is_enabled", type=bool, required=False, metavar="[on|off]")
@click.pass_obj
def _run_autosave(context: CommandContext, is_enabled: bool | None) -> None:
    """Save all variables after each cell, so that `restore` loses nothing (in a notebook only).

    The setting is stored for the notebook. With no argument, print whether it is on.
    """
    if not context.set_switch:
        raise CheckpointError(
            "A shell has no variables to save. Run `%checkpoints autosave on` in the notebook."
        )
    print(context.set_switch(Switch.AUTOSAVE, is_enabled))


@command_group.command("autocache")
@click.argument("is_enabled", type=bool, required=False, metavar="[on|off]")
@click.pass_obj
def _run_autocache(context: CommandContext, is_enabled: bool | None) -> None:
    """Cache slow cells that have no magic, so that Run All skips them (in a notebook only).

    The setting is stored for the notebook. With no argument, print whether it is on.
    """
    if not context.set_switch:
        raise CheckpointError(
            "A shell has no cells to cache. Run `%checkpoints autocache on` in the notebook, "
            "or set NBCHECKPOINT_AUTOCACHE=1."
        )
    print(context.set_switch(Switch.AUTOCACHE, is_enabled))


@command_group.command("panel")
@_scope_option
@click.pass_obj
def _run_panel(context: CommandContext, scope: CommandScope) -> None:
    """Show the list as a widget with buttons (in a notebook only)."""
    if not context.show_panel:
        raise CheckpointError(
            "A shell cannot show widgets. Run `%checkpoints panel` in the notebook, "
            "or `nbcheckpoint list` here."
        )
    context.show_panel(scope)


def _apply_and_print(action: RowAction, scope: CommandScope, names: Sequence[str]) -> None:
    results = apply_action(action, scope, names)
    print(render.format_action_results(action, results) or render.format_empty_scope(scope))


def _raise_on_problems(results: list[VerificationResult]) -> None:
    failed_names = dict.fromkeys(result.name for result in results if result.problem)
    if failed_names:
        raise CheckpointError(
            f"{format_list(failed_names)} failed verification, and will not be loaded. "
            "Run the cell to save it again."
        )
