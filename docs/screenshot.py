"""Run notebooks in JupyterLab and save the manual's screenshots: python docs/screenshot.py"""

import re
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from lab_page import LabPage, launch_chromium
from lab_server import run_server, write_notebook
from playwright.sync_api import expect

CRASH_CELLS = [
    "%load_ext nbcheckpoint",
    """%%checkpoint digits
from sklearn.datasets import load_digits
images, labels = load_digits(return_X_y=True)""",
    """%%checkpoint embedding
import matplotlib.pyplot as plt
from sklearn.manifold import TSNE
points = TSNE(random_state=0).fit_transform(images)
plt.figure(figsize=(4, 2))
plt.scatter(*points.T, c=labels, s=3, cmap="tab10");""",
    """%%checkpoint sweep
from sklearn import ensemble, model_selection
scores = {}
for depth in range(1, 21):
    forest = ensemble.RandomForestClassifier(max_depth=depth)
    scores[depth] = model_selection.cross_val_score(forest, images, labels).mean()""",
]
VERSION_CELLS = [
    """%load_ext nbcheckpoint
import matplotlib.pyplot as plt
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge

X, y = load_diabetes(return_X_y=True)""",
    "alpha = 1",
    """%%checkpoint ridge
model = Ridge(alpha=alpha).fit(X[:300], y[:300])
score = model.score(X[300:], y[300:])
plt.figure(figsize=(3, 1.6))
plt.bar(range(10), model.coef_);""",
]


def show_crash(lab: LabPage) -> None:
    """Kill the kernel in a loop, and wait for the offer to restore its variables."""
    lab.autosave_switch.click()
    lab.run_cells(0, 1, 2, 2)
    lab.get_button(lab.get_row("digits"), "Pin").click()
    kernel_pid = lab.get_kernel_pid()
    lab.start_cell(3)
    progress_bar = lab.get_row("sweep").get_by_role("progressbar")
    expect(progress_bar).to_have_attribute("aria-valuenow", re.compile(r"1\d"), timeout=120_000)
    lab.kill_kernel(kernel_pid)
    lab.dialog.get_by_role("button").click()
    expect(lab.get_row("sweep")).to_contain_text("interrupted")
    lab.get_row("embedding").click()
    expect(lab.panel.get_by_role("img", name="Figure of embedding")).to_be_visible()
    expect(lab.get_button(lab.notifications, "Restore All")).to_be_visible()


def show_versions(lab: LabPage) -> None:
    """Run a cell with several inputs and an edit, and expand its row."""
    lab.run_cells(0)
    for alpha in (1, 0.5, 0.25):
        lab.set_cell_source(1, f"alpha = {alpha}")
        lab.run_cells(1, 2)
    lab.set_cell_source(2, VERSION_CELLS[2].replace("alpha=alpha", "alpha=alpha, positive=True"))
    lab.run_cells(2)
    lab.panel.locator(".lm-AccordionPanel-title", has_text="Other Notebooks").click()
    lab.get_row("ridge").click()
    expect(lab.get_row("ridge").locator("tr", has_text="#2")).to_contain_text("current")
    expect(lab.panel.get_by_role("img", name="Figure of ridge")).to_be_visible()


def main() -> None:
    screenshots = [
        ("sidebar.png", 930, "digits.ipynb", CRASH_CELLS, show_crash),
        ("versions.png", 735, "diabetes.ipynb", VERSION_CELLS, show_versions),
    ]
    with launch_chromium() as browser:
        for filename, height, notebook_name, cells, prepare_page in screenshots:
            with tempfile.TemporaryDirectory() as directory, run_server(Path(directory)) as server:
                page = browser.new_page(viewport={"width": 1240, "height": height})
                lab = LabPage(page, server)
                lab.open_notebook(write_notebook(server.root / notebook_name, *cells))
                page.evaluate("window.jupyterapp.shell._hsplitPanel.setRelativeSizes([1, 2.8, 0])")
                prepare_page(lab)
                lab.wait_for_kernel()
                page.mouse.move(0, 0)
                page.screenshot(path=Path(__file__).with_name(filename), animations="disabled")
                page.close()


if __name__ == "__main__":
    main()
