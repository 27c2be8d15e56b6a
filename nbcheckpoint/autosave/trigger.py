"""The event that causes an autosave: the end of a cell, or a restore."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nbcheckpoint.serialization.saved_state import SavedState
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.storage.checkpoint import Checkpoint

_STRING_LITERAL_PATTERN = re.compile(r"""(["'])(\\.|(?!\1).)*(\1|$)""")
# Longer literals are omitted from messages. The key in `client = Client("sk-...")` is in no
# variable, so it is not known to be a secret.
_MAX_QUOTED_LITERAL_LENGTH = 9  # including the quotes
_MAX_QUOTED_LINE_LENGTH = 60


@dataclass
class AutosaveTrigger:
    """What has happened since the last save.

    Attributes:
        title: How messages refer to the cell, such as "cell 7".
        source: The code of the cell.
        seconds: The duration of the cell.
        run_id: The run that produced a checkpointed cell's result.
        checkpoint_by_variable: The checkpoints that hold the current values of variables.
        input_names: The inputs of a checkpointed cell, which a hit may have modified.
        unchanged_names: Those inputs that the cell has verified to be unchanged.
        callbacks: The user's magics and event handlers that may have run.
        skipped_names: The variables that the cell excludes with `--skip`.
        restored_names: The variables that were restored from an index, and keep its entries.
    """

    title: str = "an earlier cell"
    source: str = ""
    seconds: float = 0
    run_id: str = ""
    checkpoint_by_variable: dict[str, Checkpoint] = field(default_factory=dict)
    input_names: set[str] = field(default_factory=set)
    unchanged_names: set[str] = field(default_factory=set)
    callbacks: list[Any] = field(default_factory=list)
    skipped_names: tuple[str, ...] = ()
    restored_names: set[str] = field(default_factory=set)

    def record_checkpointed_cell(
        self,
        resume_snapshots: Iterable[Checkpoint],
        result: Checkpoint | None,
        skipped_names: tuple[str, ...],
    ) -> None:
        """Record that the cell may have loaded `resume_snapshots`, and saved or hit `result`."""
        self.skipped_names = skipped_names
        for checkpoint in filter(None, [*resume_snapshots, result]):
            manifest = checkpoint.summary
            mutated_inputs = SavedState.from_json(manifest.state).mutated_inputs
            self.input_names.update(manifest.variables_read, mutated_inputs)
        if result:
            self.run_id = result.summary.run_id
            names = {variable["name"] for variable in result.summary.variables}
            self.checkpoint_by_variable = dict.fromkeys(names.difference(skipped_names), result)

    def record_unchanged_inputs(self, result: Checkpoint) -> None:
        """Record the inputs that the finished `result` neither changes nor refers to."""
        manifest = result.summary
        if not (manifest.is_unfinished or manifest.uncacheable_reason):
            state = SavedState.from_json(manifest.state)
            self.unchanged_names = set(manifest.variables_read).difference(
                state.mutated_inputs,
                state.linked_inputs,
                state.assigned_variables,
                state.unbound_variables,
            )

    def describe_cell(self, variable_name: str, secrets: SecretRegistry) -> str:
        """Return the title and the first line that contains `variable_name`, without `secrets`."""
        lines = secrets.redact_secrets(self.source).strip().splitlines()
        if not lines:
            return self.title
        line = next((line for line in lines if variable_name in line), lines[0]).strip()
        line = _STRING_LITERAL_PATTERN.sub(_omit_long_literal, line)
        if len(line) > _MAX_QUOTED_LINE_LENGTH:
            line = f"{line[:_MAX_QUOTED_LINE_LENGTH]}…"
        return f"{self.title} (`{line}`)"


def _omit_long_literal(match: re.Match[str]) -> str:
    return match[0] if len(match[0]) <= _MAX_QUOTED_LITERAL_LENGTH else "'…'"
