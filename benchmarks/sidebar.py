"""Times the sidebar against a real JupyterLab: python benchmarks/sidebar.py [COUNT...]"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from lab_page import LabPage, launch_chromium
from lab_server import LabServer, run_server, write_notebook

from nbcheckpoint.storage import writer
from nbcheckpoint.storage.manifest import VariableDescription

REPEAT_COUNT = 5
RESTART_COUNT = 2  # of the server, and of the page
VARIABLES = [
    VariableDescription(
        name=name, type="ndarray", shape=[1000, 8], bytes=64000, preview="0.25 " * 16
    )
    for name in ("features", "labels", "weights")
]
FIELDS = {
    "variables": VARIABLES,
    "code": "features = extract(frames, threshold)\n" * 20,
    "inputs": {f"variable:input_{number}": "0" * 32 for number in range(10)},
}

# Both scripts return the milliseconds until the browser has drawn a frame that contains the row.
WAIT_SCRIPT = """
    const selector = `[role=treeitem][aria-label="${name}"]`;
    const frame = () => new Promise(requestAnimationFrame);
    while (!document.querySelector(selector)?.offsetParent) await frame();
    await frame();
    return performance.now() - start;
"""
SHOW_SCRIPT = f"""async name => {{
    const start = performance.now();
    window.jupyterapp.commands.execute('nbcheckpoint:list');
    {WAIT_SCRIPT}
}}"""
FILTER_SCRIPT = f"""async name => {{
    const start = performance.now();
    const box = document.querySelector('.nbcheckpoint-filter .jp-FilterBox');
    box.value = name;
    box.dispatchEvent(new Event('input'));
    {WAIT_SCRIPT}
}}"""


def measure_milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) * 1000


def measure_panel(server: LabServer, lab: LabPage, count: int) -> dict[str, float]:
    notebook = write_notebook(server.root / str(count) / "analysis.ipynb")
    with mock.patch.object(writer, "schedule_flush", lambda *_, **__: None):
        for number in range(count):
            server.write_checkpoint(notebook, f"step {number}", **FIELDS)
    os.sync()

    def request_listing() -> None:
        server.send_request("GET", "list", notebook).raise_for_status()

    def time_first_request() -> float:
        secret = server.env["NBCHECKPOINT_SECRET"]
        root_option = f"--ServerApp.root_dir={server.root}"
        with (
            tempfile.TemporaryDirectory() as directory,
            run_server(Path(directory), root_option, NBCHECKPOINT_SECRET=secret) as new_server,
        ):
            path = notebook.relative_to(server.root).as_posix()
            return measure_milliseconds(
                lambda: new_server.send_request("GET", "list", path).raise_for_status()
            )

    def time_opening() -> float:
        lab.open_notebook(notebook, show_panel=False)
        lab.page.wait_for_timeout(1000)
        return float(lab.page.evaluate(SHOW_SCRIPT, "step 0"))

    def time_filter(number: int) -> float:
        return float(lab.page.evaluate(FILTER_SCRIPT, f"step {count - 1 - number}"))

    results = {
        "list request that creates the index": measure_milliseconds(request_listing),
        "list request, first since the server started": statistics.median(
            time_first_request() for _ in range(RESTART_COUNT)
        ),
        "list request": statistics.median(
            measure_milliseconds(request_listing) for _ in range(REPEAT_COUNT)
        ),
        "panel opened in a new page, until rows are drawn": statistics.median(
            time_opening() for _ in range(RESTART_COUNT)
        ),
        "filter, until its row is drawn": statistics.median(map(time_filter, range(REPEAT_COUNT))),
    }
    row = lab.get_row(f"step {count - REPEAT_COUNT}")

    def click_and_wait(label: str, next_label: str) -> None:
        lab.get_button(row, label).dispatch_event("click")
        lab.page.wait_for_function(f"!!document.querySelector('[aria-label={next_label}]')")

    clicks = [("Invalidate", "Undo"), ("Undo", "Invalidate")] * REPEAT_COUNT
    results["Invalidate or Undo, until the row shows it"] = statistics.median(
        measure_milliseconds(lambda click=click: click_and_wait(*click))
        for click in clicks[:REPEAT_COUNT]
    )

    run = server.write_unfinished_run(
        notebook, f"step {count - REPEAT_COUNT}", "running", total=100
    )

    def advance_run(done: int) -> None:
        run.write_heartbeat({"text": f"item {done + 1} of 100", "done": done, "total": 100})
        lab.page.wait_for_function(f"!!document.querySelector('[aria-valuenow=\"{done}\"]')")

    # Each heartbeat is written just after the panel has polled, which is the worst case.
    results["a run's progress, until the bar shows it"] = statistics.median(
        measure_milliseconds(lambda done=done: advance_run(done))
        for done in range(10, 10 + REPEAT_COUNT)
    )
    return results


def main() -> None:
    for count in map(int, sys.argv[1:] or ["10000"]):
        with (
            tempfile.TemporaryDirectory() as directory,
            run_server(Path(directory)) as server,
            launch_chromium() as browser,
        ):
            print(f"{count:,} checkpoints")
            for description, milliseconds in measure_panel(
                server, LabPage(browser.new_page(), server), count
            ).items():
                print(f"  {milliseconds:7.0f} ms  {description}")


if __name__ == "__main__":
    main()
