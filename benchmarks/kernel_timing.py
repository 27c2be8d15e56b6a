"""Times cells as a front end sees them: from the request until the kernel is idle."""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from notebook_driver import Notebook

Notebook.transport = "tcp"  # The transport that front ends use.
FLUSH_CELL = (
    "from nbcheckpoint.storage import flushing; flushing.wait_until_flushed(); "
    "__import__('os').sync()"
)


@contextmanager
def start_notebook(*, load_extension: bool = True) -> Iterator[Notebook]:
    """Start a kernel in an empty temporary directory."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as home:
        nb = Notebook(Path(directory), Path(home))
        nb.env.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        del nb.env["NBCHECKPOINT_CACHE_CALLS"]  # Only tests change this setting.
        try:
            nb.start(load_extension=load_extension)
            yield nb
        finally:
            nb.kill()


def time_cell(nb: Notebook, cell: str, expected_text: str = "") -> float:
    """Return the seconds that `cell` takes, after flushing earlier writes that would slow it."""
    nb.run(FLUSH_CELL)
    start = time.perf_counter()
    text = nb.run(cell).text
    seconds = time.perf_counter() - start
    assert expected_text in text, text
    return seconds


def format_milliseconds(samples: Sequence[float]) -> str:
    low, middle, high = (1000 * statistic(samples) for statistic in (min, statistics.median, max))
    return f"{middle:,.0f} ({low:,.0f}-{high:,.0f})"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
