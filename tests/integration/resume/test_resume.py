"""Resuming, pausing and adopting a loop in a checkpointed cell.

`--every` makes the repeated work deterministic. The benchmarks measure the adaptive default.
"""

import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from notebook_driver import Notebook

CLASSIFY_CELL = """
    %%checkpoint classify_frames --every 0.1s
    labels = []
    for frame in frames:
        work(frame, 0.25)
        labels.append(frame * 2)
    total = sum(labels)
"""

TRAIN_CELL = """
    %%checkpoint train --every 0.1s {options}
    history = []
    for epoch in range(epochs):
        for batch in np.random.permutation(3):
            work(f"train {{epoch}}.{{len(history)}}", 0.25)
            weights += np.random.rand(2) * batch
            history.append(int(batch))
        work(f"validate {{epoch}}", 0.25)
        work(f"masked {{epoch}}", 0.25)
"""
SETUP = "import numpy as np\nnp.random.seed(0)\nweights = np.zeros(2)\nepochs = {}"
STATE_EXPRESSION = "(weights.tolist(), history, np.random.rand())"


def run_uninterrupted(nb, epochs):
    nb.run(SETUP.format(epochs))
    nb.run(TRAIN_CELL.split("\n", 2)[2].replace("0.25", "0").format())
    state = nb.evaluate(STATE_EXPRESSION)
    nb.start()
    return state


def test_crash_repeats_only_the_current_item(nb):
    nb.run("frames = list(range(10))")
    nb.crash_at(7, CLASSIFY_CELL)
    nb.run("frames = list(range(10))")
    assert nb.run(CLASSIFY_CELL).work == ["7", "8", "9"]
    assert nb.evaluate("(labels, total)") == (list(range(0, 20, 2)), 90)
    assert nb.run(CLASSIFY_CELL).work == []


def test_changed_input_restarts_the_loop(nb):
    nb.run("frames = [0, 1, 2, 3]")
    nb.crash_at(2, CLASSIFY_CELL)
    nb.run("frames = [5, 1, 2, 3]")
    assert "adopt" in nb.run(CLASSIFY_CELL).text
    assert nb.evaluate("labels") == [10, 2, 4, 6]


def test_restore_loads_partial_results(nb):
    nb.run("frames = list(range(5))")
    nb.crash_at(3, CLASSIFY_CELL)
    nb.run("%checkpoints restore classify_frames")
    assert nb.evaluate("labels") == [0, 2, 4]


def test_crash_in_validation_resumes_at_that_stage(nb):
    expected, cell = run_uninterrupted(nb, 2), TRAIN_CELL.format(options="")
    nb.run(SETUP.format(2))
    nb.crash_at("masked 0", cell)
    nb.run(SETUP.format(2))
    assert nb.run(cell).work[:2] == ["masked 0", "train 1.3"]
    assert nb.evaluate(STATE_EXPRESSION) == expected


def test_crash_inside_a_shuffled_epoch(nb):
    expected, cell = run_uninterrupted(nb, 2), TRAIN_CELL.format(options="")
    nb.run(SETUP.format(2))
    nb.crash_at("train 1.4", cell)
    nb.run(SETUP.format(2))
    assert nb.run(cell).work[0] == "train 1.4"
    assert nb.evaluate(STATE_EXPRESSION) == expected


def test_pause_and_resume_in_the_same_kernel(nb):
    expected = run_uninterrupted(nb, 2)
    nb.run(SETUP.format(2))
    assert "paused" in nb.try_run(TRAIN_CELL.format(options="--pause-after 1")).error.lower()
    assert nb.evaluate("len(history)") == 3
    assert nb.run(TRAIN_CELL.format(options="")).work[0] == "train 1.3"
    assert nb.evaluate(STATE_EXPRESSION) == expected


def test_adopt_extends_a_completed_run(nb):
    expected, cell = run_uninterrupted(nb, 2), TRAIN_CELL.format(options="")
    nb.run(SETUP.format(1))
    nb.run(cell)
    nb.start()
    nb.run(SETUP.format(2))
    nb.run("%checkpoints adopt train")
    assert nb.run(cell).work[0] == "train 1.3"
    assert nb.evaluate(STATE_EXPRESSION) == expected


def test_default_schedule_snapshots_a_slow_loop(nb):
    cell = CLASSIFY_CELL.replace(" --every 0.1s", "")
    nb.run("frames = list(range(12))")
    nb.crash_at(10, cell)
    nb.run("frames = list(range(12))")
    assert len(nb.run(cell).work) <= 5
    assert nb.evaluate("total") == 132


def test_file_written_by_a_resumed_loop_has_no_duplicate_lines(nb):
    cell = """
        %%checkpoint export --every 0.1s
        with open('labels.txt', 'w') as out:
            for n in range(5):
                print(n, file=out, flush=True) or work(n, 0.25)
    """
    nb.crash_at(3, cell)
    assert nb.run(cell).work == ["3", "4"]
    assert (nb.directory / "labels.txt").read_text().split() == ["0", "1", "2", "3", "4"]


def test_restore_then_run_resumes_a_randomly_initialized_model(nb):
    cell = """
        %%checkpoint train --every 0.1s
        for epoch in range(4):
            work(epoch, 0.25)
            weights += 1
    """
    setup = "import numpy as np\nweights = np.random.default_rng().random(2)"
    nb.run(setup)
    expected = nb.evaluate("(weights + 1 + 1 + 1 + 1).tolist()")
    nb.crash_at(2, cell)
    nb.run(setup)
    nb.run("%checkpoints restore")
    assert nb.run(cell).work == ["2", "3"]
    assert nb.evaluate("weights.tolist()") == expected


def test_no_snapshot_is_taken_after_a_caught_interrupt(nb):
    nb.run("""
        import signal, time
        from probe import count_calls
        def fit():
            try:  # One statement, so that no snapshot separates the work from the interrupt.
                work('fit') or count_calls('fit') > 1 or signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                time.sleep(0.25)
                return 'half trained'
            return 'trained'
    """)
    cell = "%%checkpoint train --every 0.1s\nmodel = fit()\nwork('score', 0.25)"
    nb.try_run(cell)
    assert nb.run(cell).work == ["fit", "score"]
    assert nb.evaluate("model") == "trained"


def list_statuses(nb):
    rows = json.loads(nb.run_cli("list", "--json").stdout)
    return [(row["status"], row["position"] and row["position"]["text"]) for row in rows]


def list_manifests(nb):
    nb.run("from nbcheckpoint.storage import flushing; flushing.wait_until_flushed()")
    return list(nb.directory.rglob("manifest.json"))


def test_status_line_and_listing_show_the_position(nb):
    nb.run("frames = list(range(5))")
    nb.crash_at(3, CLASSIFY_CELL)
    assert list_statuses(nb) == [("interrupted", "item 4 of 5")]
    nb.run("frames = list(range(5))")
    assert nb.run(CLASSIFY_CELL).text.startswith("classify_frames: resuming at item 4 of 5")
    assert list_statuses(nb) == [("complete", None)]
    assert len(list_manifests(nb)) == 1


def test_pause_from_the_command_line(nb):
    cell = "%%checkpoint slow\ndone = []\nfor n in range(600):\n    try: work(n, 0.05)\n    except Exception: pass\n    done.append(n)"
    with ThreadPoolExecutor() as pool:
        future = pool.submit(nb.try_run, cell)
        while [status for status, _ in list_statuses(nb)] != ["running"]:
            assert not future.done()
        assert nb.run_cli("pause", "slow").returncode == 0
        paused = future.result()
    assert paused.error.startswith("CheckpointPaused")
    assert list_statuses(nb)[0][0] == "paused"
    resumed = nb.try_run(cell.replace("slow", "slow --pause-after 2"))
    assert paused.work + resumed.work == [str(n) for n in nb.evaluate("done")]


def test_adopt_resumes_after_an_error_is_fixed(nb):
    cell = (
        "%%checkpoint fix --every 1\nout = []\nfor n in range(4):\n    work(n)\n    out.append({})"
    )
    assert nb.try_run(cell.format("6 // (2 - n)")).error.startswith("ZeroDivisionError")
    assert list_statuses(nb) == [("failed", "item 3 of 4")]
    nb.run("%checkpoints adopt fix")
    assert nb.run(cell.format("n")).work == ["2", "3"]
    assert nb.evaluate("out") == [3, 6, 2, 3]
    nb.start()
    assert (nb.run(cell.format("n")).work, nb.evaluate("out")) == ([], [3, 6, 2, 3])


@pytest.mark.parametrize(
    ("frames", "edit", "expected_message"),
    [
        ("[9, 1, 2, 3]", ("", ""), "other items"),
        ("[0, 1, 2, 3]", ("frame", "image"), "no longer exists"),
    ],
)
def test_adopt_is_rejected_if_items_or_loop_changed(nb, frames, edit, expected_message):
    cell = "%%checkpoint demo --every 1\nout = []\nfor frame in data:\n    work(frame)\n    out.append(frame)"
    nb.run("data = [0, 1, 2, 3]")
    nb.crash_at(2, cell)
    nb.run(f"data = {frames}; out = 'live'\n%checkpoints adopt demo")
    rejected_result = nb.try_run(cell.replace(*edit))
    assert expected_message in rejected_result.error
    assert (rejected_result.work, nb.evaluate("out")) == ([], "live")


def test_adopt_reports_overwritten_variables(nb):
    cell = "%%checkpoint demo --every 1\nfor n in range(3):\n    work(n)\n    weights.append(n)"
    nb.run("weights = ['one start']")
    nb.crash_at(2, cell)
    nb.run("weights = ['another']\n%checkpoints adopt demo")
    assert "overwrote `weights`" in nb.run(cell).text
    assert nb.evaluate("weights") == ["one start", 0, 1, 2]


@pytest.mark.parametrize("after", ["total = sum(out)", "out = tuple(out)", "out.reverse()"])
def test_adopt_adds_items_to_a_completed_loop(nb, after):
    body = f"out = []\nfor n in range(count):\n    work(n, 0.2)\n    out.append(n)\n    print('item', n)\n{after}\nprint('end')"
    nb.run("count = 3\n" + body.replace("0.2", "0"))
    expected = nb.evaluate("out")
    nb.run("count = 2")
    nb.run(f"%%checkpoint demo --every 1\n{body}")
    nb.run("count = 3\n%checkpoints adopt demo")
    result = nb.run(f"%%checkpoint demo --every 1\n{body}")
    assert (result.work, nb.evaluate("out")) == (["2"], expected)
    assert re.findall(r"item \d\n|end\n", result.text) == [
        "item 0\n",
        "item 1\n",
        "item 2\n",
        "end\n",
    ]


def test_adopt_restores_a_completed_run_for_edited_code(nb):
    cell = "%%checkpoint demo\nfor n in range(2):\n    work(n)\ny = {}\ny"
    nb.run(cell.format(1))
    nb.start()
    nb.run("%checkpoints adopt demo")
    for _ in range(2):
        assert (nb.run(cell.format(2)).work, nb.evaluate("(y, _)")) == ([], (1, 1))


def test_require_stops_the_cell_and_keeps_the_last_valid_snapshot(nb):
    cell = """
        %%checkpoint train --every 1 {}
        for loss in (3, 2, 5000, 1):
            try: work(loss)
            except Exception: pass
    """
    stopped = nb.try_run(cell.format('--require "loss < 1e3"'))
    assert (stopped.work, stopped.error.split(":")[0]) == (["3", "2", "5000"], "RequirementFailed")
    nb.run("%checkpoints restore")
    assert nb.evaluate("loss") == 2
    assert nb.run(cell.format("")).work == ["5000", "1"]
    # The stored checkpoint fails this requirement.
    assert nb.try_run(cell.format("--require loss > 1")).work[0] == "3"
    assert "was not saved" in nb.try_run("%%checkpoint other --require 'y < 0'\ny = 1").error


def test_last_snapshot_before_a_nan_is_kept(nb):
    cell = """
        %%checkpoint train --every 1
        for step in range(8):
            work(step)
            loss = np.float32(step if step < 3 or healthy else 'nan')
            history.append(float(loss))
    """
    nb.run("import numpy as np; history = []; healthy = False")
    before = re.search(
        r"`loss` became NaN; the snapshot from before is (\w{10})", nb.run(cell).text
    )[1]
    assert len(list_manifests(nb)) == 2
    nb.run(f"%checkpoints restore {before}")
    assert nb.evaluate("history") == [0, 1, 2]
    nb.run(f"healthy = True\n%checkpoints adopt {before}")
    assert nb.run(cell).work[0] == "3"
    assert nb.evaluate("history") == list(range(8))


def test_forced_run_resumes_only_a_forced_run(nb):
    cell = "%%checkpoint demo --every 1 {}\nfor n in range(3):\n    work(n)"
    nb.crash_at(2, cell.format(""))
    assert nb.crash_at(1, cell.format("--force")).work == ["0"]
    assert nb.run(cell.format("--force")).work == ["1", "2"]


def test_invalidated_run_restarts(nb):
    cell = "%%checkpoint demo --every 1\nfor n in range(3):\n    work(n)"
    nb.crash_at(2, cell)
    nb.run("%checkpoints invalidate demo")
    assert nb.run(cell).work == ["0", "1", "2"]


def test_unchanged_chunks_are_not_written_again(nb):
    cell = "%%checkpoint demo --every 1\nimport numpy as np\nbig = np.arange(10**6)\nfor n in range(6):\n    work(n)\n    seen.append((len(find_files('manifest.json')), {p.stat().st_ino for p in find_files('c.0')}))"
    nb.run("""
        from pathlib import Path
        from nbcheckpoint.storage import flushing
        def find_files(name):
            flushing.wait_until_flushed()
            return list(Path('.nbcheckpoint').rglob(name))
        seen = []
    """)
    nb.run(cell)
    counts, inodes = zip(
        *nb.evaluate("[(count, list(inodes)) for count, inodes in seen]"), strict=True
    )
    assert max(counts) <= 3
    assert len({inode for inode_list in inodes for inode in inode_list}) == 1


def test_data_appended_by_another_process_is_not_truncated(nb):
    cell = "%%checkpoint demo --every 1\nfor n in range(3):\n    with open('log', 'a') as f: print(n, file=f)\n    work(n)"
    nb.crash_at(1, cell)
    time.sleep(1)
    with open(nb.directory / "log", "a") as log:
        log.write("external\n")
    assert "log could not be rolled back" in nb.run(cell).text
    assert (nb.directory / "log").read_text().split() == ["0", "1", "external", "1", "2"]


def test_truncated_data_is_backed_up_in_the_store(nb):
    cell = "%%checkpoint demo --every 1\nfor n in range(3):\n    with open('log', 'a') as f: print(n, file=f)\n    work(n)"
    nb.crash_at(1, cell)
    nb.run(cell)
    assert (nb.directory / "log").read_text().split() == ["0", "1", "2"]
    assert [path.read_text() for path in nb.directory.glob(".nbcheckpoint/*/tails/*")] == ["1\n"]


def test_interrupt_during_a_snapshot_keeps_the_previous_snapshot(nb):
    nb.run("""
        import signal
        from probe import count_calls
        class Interrupter:
            def __reduce__(self):
                if count_calls(2) == 1: signal.raise_signal(signal.SIGINT)
                return Interrupter, ()
    """)
    cell = "%%checkpoint demo --every 1\ntrap = Interrupter()\nfor n in range(4):\n    work(n)"
    assert nb.try_run(cell).error.startswith("KeyboardInterrupt")
    assert list_statuses(nb) == [("interrupted", "item 3 of 4")]
    nb.start()
    nb.run("import signal; from probe import count_calls\nclass Interrupter: pass")
    nb.run("%checkpoints adopt demo")
    assert nb.run(cell).work == ["2", "3"]


def test_concurrent_runs_of_one_cell_are_independent(nb, tmp_path):
    cell = "%%checkpoint demo --every 1\nout = []\nfor n in range(20):\n    work(n, 0.2)\n    out.append(n)"
    other = Notebook(nb.directory, tmp_path / "home", "other.ipynb")
    try:
        other.start()
        with ThreadPoolExecutor() as pool:
            first = pool.submit(nb.run, cell)
            while not list(nb.directory.rglob("manifest.json")):
                time.sleep(0.05)
            assert other.run(cell).work == first.result().work == [str(n) for n in range(20)]
        assert nb.evaluate("out") == other.evaluate("out") == list(range(20))
    finally:
        other.kill()


def test_spend_is_reported_by_a_hit(nb):
    cell = "%%checkpoint ask\nimport nbcheckpoint\nfor n in range(3):\n    work(n, 0.2)\n    nbcheckpoint.spend(0.25)"
    nb.run(cell)
    assert "and $0.75" in nb.run(cell).text


def test_progress_bar_resumes_at_its_position(nb):
    cell = "%%checkpoint demo --every 1\nfrom tqdm import tqdm\nfor n in tqdm(range(5), mininterval=0):\n    work(n)"
    nb.crash_at(3, cell)
    assert set(re.findall(r"(\d)/5", nb.run(cell).text)) <= {"2", "3", "4", "5"}


def test_invalidated_checkpoint_is_not_adopted(nb):
    nb.run("%%checkpoint demo\ny = 1")
    nb.run("%checkpoints adopt demo\n%checkpoints invalidate demo")
    nb.run("%%checkpoint demo\ny = 2")
    assert nb.evaluate("y") == 2


def test_pause_is_declined_if_the_loop_cannot_resume(nb):
    cell = "%%checkpoint demo --pause-after 1\nimport socket\nconnection = socket.socket()\nfor n in range(3): work(connection.family.name)"
    result = nb.run(cell)
    assert (len(result.work), "not paused" in result.text) == (3, True)


def test_failed_item_is_repeated_from_its_start(nb):
    nb.run("""
        from probe import count_calls
        def get(n):
            work(n)
            return None if (n, count_calls(n)) == (2, 1) else [n]
        import time
        get_ipython()._showtraceback = lambda *_: time.sleep(0.6)
    """)
    cell = "%%checkpoint demo --every 0s\nout = []\nfor n in range(4):\n    reply = get(n)\n    out.append(reply[0])"
    assert nb.try_run(cell).error.startswith("TypeError")
    assert (nb.run(cell).work, nb.evaluate("out")) == (["2", "3"], [0, 1, 2, 3])


def test_loop_paused_in_an_older_format_is_adopted(nb):
    nb.run("""
        from nbcheckpoint.serialization import object_graph
        from nbcheckpoint.storage import manifest
        manifest.FORMAT_VERSION = 2
        group_by_type = object_graph._group_by_type
        object_graph._group_by_type = lambda *args: (b"older", group_by_type(*args)[1])
        items = [0, 1, 2]
    """)
    cell = "%%checkpoint demo --pause-after 2\nout = []\nfor n in items: work(n); out.append(n)"
    assert nb.try_run(cell).work == ["0", "1"]
    nb.run("%%checkpoint other\ny = items[0]")
    nb.start("items = [0, 1, 2]")
    assert "from an older nbcheckpoint" in nb.run("%%checkpoint other\ny = items[0]").text
    nb.run("%checkpoints adopt demo")
    result = nb.run(cell)
    assert (result.work, nb.evaluate("out")) == (["2"], [0, 1, 2])
    assert "counted, not compared" in result.text


def test_adopt_applies_edits_above_the_loop(nb):
    cell = "%%checkpoint demo\nCOUNT = 2\ndef f(n): return n\nout = []\nfor n in range(COUNT):\n    work(n)\n    out.append(f(n))"
    nb.run(cell)
    edited = (
        cell.replace("COUNT = 2", "import math\nCOUNT = 4")
        .replace("return n", "return math.pi")
        .replace("[]", "[9]")
    )
    nb.run("%checkpoints adopt demo")
    result = nb.run(edited)
    assert (result.work, nb.evaluate("(COUNT, out)")) == (["2", "3"], (4, [0, 1, math.pi, math.pi]))
    assert "did not run the edited line 5" in result.text


def test_pause_after_ignores_a_comprehension_above_the_loop(nb):
    cell = "%%checkpoint demo --pause-after 2\nnames = [str(n) for n in range(5)]\nfor name in names: work(name)"
    assert nb.try_run(cell).work == ["0", "1"]
