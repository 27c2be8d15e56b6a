"""The notebook variables that a snapshot lacks, and that the rest of its run does not assign.

The resumed code does not need them, but later cells may. So a run does not resume without them,
unless `--skip` names them.
"""

import ast
from collections.abc import Collection, Iterable

from nbcheckpoint.formatting import format_names
from nbcheckpoint.instrumentation.safepoints import Safepoint
from nbcheckpoint.resume.frame import RunningFrame
from nbcheckpoint.resume.state import ProgressBarState, ResumeState, select_frame_values

UNBOUND_TOPIC = "unbound"  # of a warning in the status line


def list_unbound_variables(
    frame: RunningFrame,
    safepoint: Safepoint,
    state: ResumeState,
    lost_variables: Iterable[str],
    reexecuted: Collection[Safepoint],
) -> list[str]:
    """Return the variables that would be missing after resuming the top-level `frame`.

    Args:
        safepoint: Where `frame` resumes.
        state: The state of the snapshot.
        lost_variables: The variables that it could not save.
        reexecuted: The safepoints of the earlier statements that run again.
    """
    resources = select_frame_values(state.resources, frame.depth)
    names = {name for name in resources if not isinstance(resources[name], ProgressBarState)}
    names.update(lost_variables)
    if not names:
        return []
    names -= safepoint.scope.get_bound_names(*safepoint.enclosing_with_items)
    unfinished_loops = {
        site
        for site, loop in zip(
            safepoint.enclosing_loops, state.frames[frame.depth].loops, strict=True
        )
        if loop.total is None or loop.item_count < loop.total
    }
    for other in frame.code.safepoints:
        is_ahead = other.index >= safepoint.index or unfinished_loops & {*other.enclosing_loops}
        if other in reexecuted or (is_ahead and not _is_in_other_branch(other, safepoint)):
            names -= other.upcoming.possible_assignments
    return sorted(names)


def describe_unbound_variables(names: list[str]) -> str:
    """Return why a run does not resume without the variables `names`, and the remedy."""
    return f"{format_names(names)} cannot be saved; `--skip {' '.join(names)}` would resume the run"


def _is_in_other_branch(other: Safepoint, safepoint: Safepoint) -> bool:
    """Return whether `other` is in a branch of an `if` or a `match` that `safepoint` is not in."""
    return any(
        isinstance(block.owner, ast.If | ast.Match) and block not in safepoint.enclosing_blocks
        for block in other.enclosing_blocks
    )
