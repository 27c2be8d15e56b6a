"""A progress bar on standard error for transfers that take more than a second."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

lazy from tqdm import tqdm

from nbcheckpoint.storage.checksums import ProgressCallback, throttle_progress

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar:20}|"


@contextmanager
def show_progress_bar(title: str) -> Iterator[ProgressCallback]:
    """Yield a progress callback that draws a bar labelled `title` if the transfer is slow."""
    with ExitStack() as stack:

        @cache
        def get_bar() -> Any:
            return stack.enter_context(
                tqdm(desc=title, total=1, leave=False, bar_format=_BAR_FORMAT)
            )

        def update_bar(fraction: float) -> None:
            bar = get_bar()
            bar.n = fraction
            bar.refresh()

        yield throttle_progress(update_bar)
