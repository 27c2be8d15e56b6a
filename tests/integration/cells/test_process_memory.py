"""Cells whose effect is held only by a library's memory or by an earlier cell's thread."""

from kernel_pair import RerunCase

WORKER_SETUP = """
import queue, threading
jobs, squares = queue.Queue(), []
def run_worker():
    while (job := jobs.get()) is not None:
        squares.append(job**2)
worker = threading.Thread(target=run_worker, daemon=True)
worker.start()
"""


def test_cell_that_fills_the_queue_of_an_earlier_thread_runs(kernels):
    expression = "(jobs.put(None), worker.join(), squares)"
    case = RerunCase(WORKER_SETUP, "jobs.put_nowait(3)", expression, reason="fills a queue")
    kernels.assert_misses(case, same_value=True)


def test_cell_that_writes_a_memory_file_runs(kernels):
    setup = "import fsspec; memory = lambda: fsspec.filesystem('memory')"
    body = "with fsspec.open('memory://stage.txt', 'w') as file: file.write('a')\ndel file"
    expression = "(memory().cat('stage.txt'), memory().rm('stage.txt'))"
    kernels.assert_misses(RerunCase(setup, body, expression, reason="memory://"), same_value=True)
