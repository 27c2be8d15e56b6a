"""What `map` and pipelines display: their progress, and the time and money that hits saved."""

from dataclasses import dataclass
from functools import partial
from typing import Any

lazy from tqdm.auto import tqdm  # In a notebook, this imports ipywidgets.

from nbcheckpoint.background import Timer, start_timer
from nbcheckpoint.formatting import format_duration
from nbcheckpoint.settings import StatusMode
from nbcheckpoint.steps.context import get_step_context
from nbcheckpoint.steps.definition import logger
from nbcheckpoint.storage.pack import PackRecord
from nbcheckpoint.tracking.hooks import suspend_tracking

# Work that had no cost and took less time than this is reported only in the log.
MIN_DISPLAYED_SECONDS = 1.0
# A map that finishes within this time shows no progress bar.
_BAR_DELAY_SECONDS = 0.5


@dataclass
class Savings:
    """The number of hits, and the recorded duration and cost of their calls."""

    hit_count: int = 0
    seconds: float = 0.0
    dollars: float = 0.0

    def __str__(self) -> str:
        text = f"saving {format_duration(self.seconds)}"
        return f"{text} and ${self.dollars:,.2f}" if self.dollars else text

    def add_hit(self, record: PackRecord) -> None:
        """Count a hit on `record`."""
        self.hit_count += 1
        self.seconds += record.seconds
        self.dollars += record.dollars

    def report_totals(self, name: str, total_count: int, unit: str) -> None:
        """Display the savings if they are significant, or else log them.

        Args:
            name: The name of the map's function or of the pipeline.
            total_count: The number of calls, including those that ran.
            unit: The plural noun for the calls, such as "items".
        """
        context = get_step_context().execution_context
        is_significant = self.dollars or self.seconds >= MIN_DISPLAYED_SECONDS
        if is_significant and context.store.settings.status is not StatusMode.QUIET:
            message = f"restored {self.hit_count:,} of {total_count:,} {unit}, {self}"
            context.output_sink.show_message(name, message)
        else:
            logger.info("%s: restored %d of %d %s", name, self.hit_count, total_count, unit)


class MapProgressBar:
    """The bar of a map called `name` with `total_count` items. No cell saves it as an output."""

    def __init__(self, name: str, total_count: int) -> None:
        self._name = name
        self._total_count = total_count
        self._finished_count = 0
        self._bar: Any = None
        self._timer: Timer | None = None

    def open(self) -> None:
        """Display the bar after a delay, unless it is open. Call this when an item has to run."""
        if self._bar is None:
            with suspend_tracking():
                self._bar = tqdm(
                    desc=self._name,
                    total=self._total_count,
                    initial=self._finished_count,
                    delay=_BAR_DELAY_SECONDS,
                )
                # tqdm first draws on an update, and the first item may take an hour.
                draw_bar = partial(self._bar.update, 0)
                self._timer = start_timer("bar", _BAR_DELAY_SECONDS * 1.2, draw_bar)

    def count_item(self) -> None:
        """Count one finished item."""
        self._finished_count += 1
        # An item that is repeated after a shared input was mutated is counted twice.
        if self._bar is not None and self._finished_count <= self._total_count:
            with suspend_tracking():
                self._bar.update()

    def close(self) -> None:
        """Close the bar if it was opened."""
        if self._timer is not None:
            with suspend_tracking():
                self._timer.cancel()
                self._bar.close()
