"""The example notebooks, run with kernel crashes and restarts."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat

EXAMPLES = Path(__file__).parents[3] / "example_notebooks"
COUNT_CLASSIFY_CALLS = "\n\noriginal_classify = classify\ndef classify(frame):\n    work(getattr(frame, 'name', 'ran'))\n    return original_classify(frame)"


def read_code_cells(name, classify_suffix=COUNT_CLASSIFY_CALLS):
    cells = nbformat.read(EXAMPLES / f"{name}.ipynb", 4).cells
    sources = (cell.source for cell in cells if cell.cell_type == "code")
    return [source + classify_suffix if "def classify" in source else source for source in sources]


def run_cells(nb, cells):
    results = [nb.run(cell) for cell in cells]
    images = [
        bundle["image/png"]
        for result in results
        for bundle in result.bundles
        if "image/png" in bundle
    ]
    return [label for result in results for label in result.work], images


def test_every_example_has_a_test():
    tested = re.findall(r'read_code_cells\("(\w+)"', Path(__file__).read_text("utf-8"))
    assert {path.stem for path in EXAMPLES.glob("*.ipynb")} == set(tested)


def test_classify_frames(nb):
    *analysis, crash, restore = read_code_cells("classify_frames")
    classified, (image,) = run_cells(nb, analysis)
    labels = nb.evaluate("labels")
    assert len(classified) == len(set(classified)) == 900
    assert nb.evaluate("accuracy") > 0.9

    nb.start()
    assert run_cells(nb, analysis) == ([], [image])
    assert nb.evaluate("labels") == labels

    assert nb.try_run(crash.replace("crash = False", "crash = True")).died
    nb.start()
    classified, images = run_cells(nb, [restore])
    assert (classified, nb.evaluate("labels")) == ([], labels)
    assert image in images


def test_classify_video(nb):
    nb.env.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    *setup, expensive, count, replace_frame = read_code_cells("classify_video")
    assert len(run_cells(nb, [*setup, expensive])[0]) == 24
    labels = nb.evaluate("labels")
    assert "cat" in labels[0]

    nb.start()
    assert run_cells(nb, [*setup, expensive, count])[0] == []
    assert nb.evaluate("labels") == labels

    nb.run(replace_frame.replace("replace_frame = False", "replace_frame = True"))
    assert "running, because photographs.avi changed" in nb.run(expensive).text
    differing = [
        index for index, label in enumerate(nb.evaluate("labels")) if label != labels[index]
    ]
    assert differing == [12]


def test_meeting_pipeline(nb):
    nb.env.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    for name in ("meeting.wav", "meeting_api.py"):
        shutil.copy(EXAMPLES / name, nb.directory)
    *setup, failing, new_quota, resuming, summarizing, listing = (
        cell.replace("    from transformers", "    work()\n    from transformers")
        for cell in read_code_cells("meeting_pipeline", classify_suffix="")
    )
    assert run_cells(nb, setup)[0] == ["ran"]
    failed = nb.try_run(failing)
    assert ("HTTPError" in failed.error, "reuse 15 finished calls" in failed.text) == (True, True)

    nb.start()
    assert run_cells(nb, [*setup, new_quota, resuming, summarizing])[0] == []
    assert nb.evaluate("service.billed_count") == 9
    summary = nb.evaluate("summary")
    assert summary["frames"] == {"speaker": 9, "slide": 15}
    assert "engineers" in summary["decisions"][0]
    assert "$0.24" in nb.run(listing).text
    run_cells(nb, [new_quota, resuming])
    assert nb.evaluate("service.billed_count") == 0


# The complete training state, compared bit for bit.
TRAINING_STATE = """(
    history,
    [t.numpy().tobytes() for t in model.state_dict().values()],
    [t.numpy().tobytes() for state in optimizer.state_dict()['state'].values() for t in state.values()],
    optimizer.state_dict()['param_groups'],
    scheduler.state_dict(),
    torch.rand(1).item(),
)"""
STATE_DIGEST = f"__import__('hashlib').sha256(repr({TRAINING_STATE}).encode()).hexdigest()"


def test_training_is_paused_killed_and_extended(nb):
    load, sizes, setup, train, last = read_code_cells("train_and_resume")
    plain = train.partition("\n")[2]
    train = train.replace("after 10", "after 2")

    def restart_kernel(epochs):
        nb.start()
        run_cells(nb, [load, sizes, f"epochs, batch_size = {epochs}, 100", setup])

    restart_kernel(6)
    nb.run(plain)
    expected = nb.evaluate(STATE_DIGEST)
    restart_kernel(5)
    assert nb.try_run(train).error.startswith("CheckpointPaused")
    assert "resuming at item 3 of 5" in nb.try_run(train).text
    restart_kernel(5)
    assert "resuming at item 5 of 5" in nb.run(train).text
    restart_kernel(6)
    nb.run("%checkpoints adopt train")
    assert "1/6" not in nb.run(train).text
    assert nb.evaluate(STATE_DIGEST) == expected
    restart_kernel(6)
    assert ": restored" in nb.run(train).text
    assert nb.evaluate(STATE_DIGEST) == expected
    assert nb.run(last).text


def test_training_killed_at_every_safepoint_is_bit_identical(tmp_path):
    load, _, setup, train, _ = read_code_cells("train_and_resume")
    plain = train.partition("\n")[2]
    cells = [
        load,
        "epochs, batch_size = 2, 700",
        setup,
        plain,
        f"%%checkpoint t --every 0s\n{plain}",
        STATE_DIGEST,
    ]
    script = Path(__file__).parents[2] / "support" / "kill_at_safepoints.py"
    env = {
        **os.environ,
        "JUPYTER_DATA_DIR": str(tmp_path),
        "IPYTHONDIR": str(tmp_path),
        "OMP_NUM_THREADS": "1",
    }
    process = subprocess.run(
        [sys.executable, script],
        input=json.dumps(cells),
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    kill_count, expected, actual = json.loads(process.stdout)
    assert actual == expected
    assert kill_count >= 2 * (2 * 4 + 7)  # per epoch: 4 safepoints per batch and 7 others
