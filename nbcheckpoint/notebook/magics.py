"""The magics `%%checkpoint` and `%checkpoints`, with their help and tab completion."""

import re
from typing import Any

import click
from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.management.operations import CommandScope
from nbcheckpoint.notebook import magic_line
from nbcheckpoint.notebook.session import NotebookSession
from nbcheckpoint.tracking.hooks import suspend_tracking
lazy from nbcheckpoint.management.commands import (
    CommandContext,
    command_group,
    complete_name,
    run_command,
)
lazy from nbcheckpoint.notebook.explain import explain_cells
lazy from nbcheckpoint.notebook.panel import show_panel

_LINE_MAGIC = "%checkpoints"
_PARTIAL_LINE_PATTERN = re.compile(r"\s*(%%checkpoint|%checkpoints)\s+(.*)")


def _format_line_magic_help() -> str:
    return click.Context(command_group, info_name=_LINE_MAGIC).get_help()


class CheckpointMagics:
    """The magics of `session`."""

    def __init__(self, session: NotebookSession) -> None:
        self._session = session

    def register_magics(self) -> None:
        """Add both magics to the session's shell."""
        session = self._session

        def checkpoint(line: str, cell: str) -> None:
            """Save what a cell does, and restore it while its code and inputs are the same."""
            # This is called only under another magic, or from an exported script. Otherwise the
            # input transformer has removed the magic's line.
            error = session.shell.run_cell(f"{magic_line.MAGIC} {line}\n{cell}").error_in_exec
            if error:
                raise CheckpointError(f"The cell failed with the {type(error).__name__} above.")

        def checkpoints(line: str) -> None:
            """List, restore and manage checkpoints."""
            arguments = list(map(session.expand_variables, magic_line.split_arguments(line)))
            with suspend_tracking():
                run_command(arguments, self._create_command_context(), _LINE_MAGIC)

        # IPython's `?` calls `getdoc`. Formatting the help now would slow `%load_ext`.
        vars(checkpoint)["getdoc"] = magic_line.format_help
        vars(checkpoints)["getdoc"] = _format_line_magic_help
        for function, magic_kind in ((checkpoint, "cell"), (checkpoints, "line")):
            function._ipython_magic_no_var_expand = True  # type: ignore[union-attr]
            session.shell.register_magic_function(function, magic_kind)

    def unregister_magics(self) -> None:
        """Remove both magics from the session's shell."""
        magic_tables = self._session.shell.magics_manager.magics
        del magic_tables["cell"]["checkpoint"]
        del magic_tables["line"]["checkpoints"]

    @context_matcher(identifier="nbcheckpoint", priority=10)  # type: ignore[untyped-decorator]
    def complete_line(self, context: CompletionContext) -> dict[str, Any]:
        """Complete the command, option or checkpoint name at the cursor of `context`."""
        match = _PARTIAL_LINE_PATTERN.fullmatch(context.text_until_cursor)
        if not match:
            return {"completions": []}
        *earlier_words, word = re.split(r"\s+", match[2])
        candidates = self._list_candidates(match[1], earlier_words, word)
        if candidates is None:
            return {"completions": []}
        prefix = word.lstrip("'\"")
        # IPython replaces only the token at the cursor, which may be a suffix of `word`.
        token_offset = len(word) - len(context.token)
        completions = [
            SimpleCompletion(candidate[token_offset:])
            for candidate in candidates
            if candidate.lstrip('"').startswith(prefix)
        ]
        return {"completions": completions, "suppress": True, "matched_fragment": context.token}

    def _list_candidates(self, magic: str, earlier_words: list[str], word: str) -> list[str] | None:
        """Return the candidates for `word`, or None to leave it to IPython's other matchers."""
        is_cell_magic = magic == magic_line.MAGIC
        command: click.Command | None = magic_line.command
        if not is_cell_magic:
            if not earlier_words:
                return list(command_group.commands)
            command = command_group.commands.get(earlier_words[0])
        if command and word.startswith("-"):
            options = (option for parameter in command.params for option in parameter.opts)
            return [option for option in options if option.startswith("--")]
        if is_cell_magic and any(earlier_word.startswith("-") for earlier_word in earlier_words):
            return None
        names = complete_name(self._create_command_context(), word.lstrip("'\""))
        return [f'"{name}"' if " " in name or word.startswith('"') else name for name in names]

    def _create_command_context(self) -> CommandContext:
        session = self._session

        def restore(scope: CommandScope, targets: list[str], allow_version_mismatch: bool) -> None:
            session.restore_checkpoints(scope, targets, allow_version_mismatch)

        return CommandContext(
            session.directory,
            session.scope.notebook,
            restore=restore,
            explain=lambda targets: explain_cells(session, targets),
            # `partial` would resolve the lazy import, and only this command needs ipywidgets.
            show_panel=lambda scope: show_panel(session, scope),
            set_switch=session.set_switch,
        )
