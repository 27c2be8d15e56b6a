"""The point that a run has reached: a safepoint or a call in each of its frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbcheckpoint.instrumentation.call_sites import CallSite
from nbcheckpoint.instrumentation.safepoints import Safepoint
from nbcheckpoint.resume.frame import LibraryLoop, RunningFrame
from nbcheckpoint.resume.loops import ActiveLoop, LoopProgress, compute_position
from nbcheckpoint.storage.run_state import RunPosition


class FramePoint(NamedTuple):
    """The position of `frame`: at `safepoint`, or in the call at `site` of the next statement."""

    frame: RunningFrame
    safepoint: Safepoint
    loops: Sequence[ActiveLoop]  # around the safepoint, outermost first
    site: CallSite | None = None


@dataclass(frozen=True)
class RunPoint:
    """The position of each of the `frames`, outermost first.

    Attributes:
        library_loop: The loop that the last frame is calling, if the run is between its items.
    """

    frames: list[FramePoint]
    library_loop: LibraryLoop | None = None

    @property
    def ends_item(self) -> bool:
        """Whether an item of the innermost loop ends here."""
        return bool(self.library_loop) or self.frames[-1].safepoint.ends_item

    @property
    def loop_count(self) -> int:
        """The number of loops around the point, in all frames."""
        return sum(len(point.loops) for point in self.frames) + bool(self.library_loop)

    @property
    def call_depth(self) -> int:
        """The number of calls that are in progress."""
        return len(self.frames) - 1 + bool(self.library_loop)

    def get_position(self) -> RunPosition:
        """Return the progress of the loops, with a text that names the functions."""
        loops = [
            LoopProgress(loop.item_count, loop.total)
            for point in self.frames
            for loop in point.loops
        ]
        if self.library_loop:
            loops.append(LoopProgress(self.library_loop.finished_count, self.library_loop.total))
        return describe_position(
            [point.frame for point in self.frames],
            loops,
            self.library_loop,
            ends_item=self.ends_item,
            line=self.frames[-1].safepoint.node.lineno,
        )


def describe_position(
    frames: Sequence[RunningFrame],
    loops: Sequence[LoopProgress],
    library_loop: LibraryLoop | None,
    *,
    ends_item: bool,
    line: int | None,
) -> RunPosition:
    """Return the result of `compute_position`, with a text such as "item 3 of 9 in train > fit"."""
    position = compute_position(loops, ends_item=ends_item, line=line)
    names = [frame.function.name for frame in frames if frame.function and frame.function.is_shown]
    if library_loop:
        names.append(library_loop.name)
    if names and (loops or line):
        position["text"] += f" in {' > '.join(dict.fromkeys(names))}"
    return position
