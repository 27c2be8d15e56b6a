"""The `%%checkpoint` magic: its options, outputs, status line and errors."""

import json
import os
import re
import time
import unicodedata
from pathlib import Path

import pytest
import zarr
from kernel_pair import make_cell

LARGE_ARRAY_CELL = make_cell(
    "import numpy as np\nframes = np.random.default_rng(0).random((500, 2000))"
)


def list_stored_files(nb):
    """Return the store's files by ascending size, after killing the kernel that may change them."""
    nb.kill()
    files = (path for path in (nb.directory / ".nbcheckpoint").rglob("*") if path.is_file())
    return sorted(files, key=lambda path: path.stat().st_size)


def test_hit_replays_outputs_in_order(nb):
    cell = make_cell("""
        import matplotlib.pyplot as plt
        from IPython.display import HTML
        print('first')
        display(HTML('<b>second</b>'))
        plt.plot([1, 2])
        6 * 7070707
    """)
    nb.run(cell)
    nb.start()
    hit = nb.run(cell)
    assert hit.work == []
    assert hit.text.index("first") < hit.text.index("HTML object") < hit.text.index("42424242")
    assert sum("image/png" in bundle for bundle in hit.bundles) == 1
    assert nb.evaluate("_") == 42424242


def test_error_propagates_and_is_not_cached(nb):
    cell = make_cell("y = 1 / 0")
    for _ in range(2):
        assert nb.try_run(cell).error.startswith("ZeroDivisionError")


def test_cell_that_catches_an_interrupt_is_not_cached(nb):
    nb.run("import signal")
    cell = make_cell("""
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            work('caught')
    """)
    assert [nb.try_run(cell).work[-1:] for _ in range(2)] == [["caught"], ["caught"]]


def test_restored_value_has_the_same_fingerprint_for_later_cells(nb):
    first = make_cell(
        "import pandas as pd\ndf = pd.DataFrame({'a': [1, 2], 's': ['x', 'y']})\ndf['b'] = df.a * 2",
        "first",
    )
    second = make_cell("y = int(df.b.sum())", "second")
    nb.run(first), nb.run(second)
    nb.start()
    assert nb.run(first).work + nb.run(second).work == []
    assert nb.evaluate("y") == 6


def test_undoing_an_edit_hits(nb):
    work = [nb.run(make_cell(f"y = {n}")).work for n in (1, 2, 1)]
    assert work == [["ran"], ["ran"], []]
    assert nb.evaluate("y") == 1


def test_force_and_invalidate(nb):
    nb.run(make_cell("y = 1"))
    assert nb.run(make_cell("y = 1", "demo --force")).work == ["ran"]
    assert nb.run(make_cell("y = 1")).work == []
    nb.run("%checkpoints invalidate demo")
    assert nb.run(make_cell("y = 1")).work == ["ran"]


def test_unserializable_variable_is_reported_and_its_old_value_is_removed(nb):
    cell = make_cell("import socket\nconnection = socket.socket()\ny = 1")
    assert "connection" in nb.run(cell).text
    nb.start()
    nb.run("connection = 'older'")
    assert nb.run(cell).work == ["ran"]
    assert nb.evaluate("(y, globals().get('connection') == 'older')") == (1, False)


def test_restore_after_a_crash_runs_no_cell(nb):
    nb.run("import math\nclass Label:\n    def area(self): return math.tau")
    nb.run(make_cell("labels = [Label()]; n = 1", "first"))
    nb.run(make_cell("n += 1", "second"))
    nb.start()
    assert nb.run("%checkpoints restore").work == []
    assert nb.evaluate("(n, isinstance(labels[0], Label), labels[0].area() > 6)") == (2, True, True)


def test_restore_does_not_require_the_inputs(nb):
    nb.run("config = {'rate': 2}")
    nb.run(make_cell("run = {'config': config}"))
    nb.start()
    nb.run("%checkpoints restore demo")
    assert nb.evaluate("run") == {"config": {"rate": 2}}


def test_corrupt_checkpoint_is_detected_and_replaced(nb):
    nb.run(LARGE_ARRAY_CELL)
    total = nb.evaluate("float(frames.sum())")
    largest_file = list_stored_files(nb)[-1]
    data = bytearray(largest_file.read_bytes())
    data[len(data) // 2] ^= 0x40
    largest_file.chmod(0o600)
    largest_file.write_bytes(data)
    for expected in (["ran"], []):
        nb.start()
        assert nb.run(LARGE_ARRAY_CELL).work == expected
        assert nb.evaluate("float(frames.sum())") == total


def test_checkpoint_of_an_untrusted_signer_requires_trust(nb, tmp_path):
    cell = make_cell("import fractions\ny = fractions.Fraction(1, 3)")
    nb.run(cell)
    (tmp_path / "other").mkdir()
    nb.env["HOME"] = str(tmp_path / "other")
    nb.start()
    rejected_result = nb.try_run(cell)
    assert "trust" in rejected_result.error
    assert rejected_result.work == []
    nb.run("%checkpoints trust")
    assert nb.run(cell).work == []
    assert nb.evaluate("y.denominator") == 3


def test_zarr_reads_the_stored_array(nb):
    nb.run(LARGE_ARRAY_CELL)
    last = nb.evaluate("float(frames[499, 1999])")
    (entry,) = json.loads(nb.run_cli("list", "--json").stdout)
    assert (entry["name"], entry["status"]) == ("demo", "complete")
    nodes = [path.parent for path in list_stored_files(nb) if path.name == "zarr.json"]
    arrays = [a for a in (zarr.open(path, mode="r") for path in nodes) if isinstance(a, zarr.Array)]
    assert [a.shape for a in arrays] == [(500, 2000)]
    assert float(arrays[0][499, 1999]) == last


def test_removing_skip_causes_a_miss(nb):
    nb.run(make_cell("model = [1]; y = 2", "demo --skip model"))
    nb.start()
    assert nb.run(make_cell("model = [1]; y = 2")).work == ["ran"]
    assert nb.evaluate("model") == [1]


def test_restore_keeps_a_redefined_function(nb):
    nb.run("def scale(x): return x * 2")
    nb.run(make_cell("y = scale(1); job = {'call': scale}"))
    nb.start()
    nb.run("def scale(x): return x * 3")
    assert "scale" in nb.run("%checkpoints restore").text
    assert nb.evaluate("(y, scale(1))") == (2, 3)


def test_status_line_is_one_updated_display_with_the_miss_reason(nb):
    nb.run("threshold = 1")
    cell = make_cell("labels = [threshold]", "<b>demo</b>")
    nb.run(cell)
    nb.start()
    nb.run("threshold = 2")
    before, after = nb.run(cell).messages
    assert (before["msg_type"], after["msg_type"]) == ("display_data", "update_display_data")
    assert before["content"]["transient"] == after["content"]["transient"]
    data = before["content"]["data"]
    assert data["text/plain"] == "<b>demo</b>: running, because `threshold` changed"
    assert "&lt;b&gt;demo" in data["text/html"]
    assert re.fullmatch(
        r"<b>demo</b>: restored labels in [\d.]+ s.* \(from just now\)", nb.run(cell).text
    )


def test_events_are_logged_and_the_cells_log_output_is_replayed(nb):
    setup = "import logging; logging.basicConfig(level='INFO')"
    cell = make_cell("logging.warning('careful')")
    nb.run(setup)
    assert "INFO:nbcheckpoint:demo: saved" in nb.run(cell).text
    nb.start()
    nb.run(setup)
    hit = nb.run(cell).text
    assert (hit.count("careful"), hit.count("INFO:nbcheckpoint")) == (1, 1)


def test_progress_bars_and_displays_are_replayed_in_their_final_state(nb):
    cell = make_cell("""
        from IPython.display import clear_output
        from tqdm import tqdm
        from tqdm.notebook import tqdm as widget_bar
        print('gone'); clear_output(wait=True)
        for n in tqdm(range(50), mininterval=0, desc='text'): pass
        for n in widget_bar(range(7), desc='widget'): pass
        display('draft', display_id=True).update('final')
    """)
    assert (
        nb.run(cell).messages[-1]["msg_type"] == "display_data"
    )  # The status line was cleared too.
    nb.start()
    hit = nb.run(cell)
    assert hit.work == []
    assert re.findall(r"\d+/\d+ |gone|draft|final", hit.text) == ["50/50 ", "7/7 ", "final"]
    assert not any("widget-view" in mime_type for bundle in hit.bundles for mime_type in bundle)


def test_traceback_shows_the_cell_line_and_no_internal_frames(nb):
    result = nb.try_run("%%checkpoint demo\nx = 1\nfor n in [0]:\n    y = x / n")
    (error,) = (message["content"] for message in result.messages if message["msg_type"] == "error")
    traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error["traceback"]))
    assert re.search(r"-> 4 +y = x / n", traceback)
    assert "nbcheckpoint" not in traceback
    assert nb.evaluate("__import__('sys').last_traceback.tb_next.tb_lineno") == 4  # for %debug


def test_trailing_semicolon_is_part_of_the_key(nb):
    texts = [nb.run(make_cell(body)).text for body in ("6 * 7070707", "6 * 7070707;")]
    assert ["42424242" in text for text in texts] == [True, False]


@pytest.mark.parametrize(
    "lines", ["%%checkpoint demo\n%%time", "%%time\n%%checkpoint demo", "%%checkpoint\n%%capture"]
)
def test_stacked_magics(nb, lines):
    cell = f"{lines}\nwork()\nfor n in range(3):\n    last = n\ny = last + x"
    nb.run("x = 1; last = 2")
    assert nb.run(cell).work == ["ran"]
    nb.start()
    nb.run("x = 1")
    assert (nb.run(cell + "  # a comment").work, nb.evaluate("(y, last)")) == ([], (3, 2))
    nb.run("x = 5")
    assert (nb.run(cell).work, nb.evaluate("y")) == (["ran"], 7)
    assert [nb.try_run(f"{lines}\nwork() or 1 / 0").work for _ in range(2)] == [["ran"], ["ran"]]


def test_cell_that_mutates_its_input_misses_and_reports_it(nb):
    nb.run("n = 0")
    nb.run(make_cell("n += 1"))
    assert "this cell changes `n` itself" in nb.run(make_cell("n += 1")).text
    assert nb.evaluate("n") == 2


def test_input_that_differs_in_each_kernel_produces_a_hint(nb):
    for number in range(2):
        nb.start()
        nb.run("import random; weights = [random.random()]")
        text = nb.run(make_cell("y = weights[0]")).text
        edited = nb.run(f"%%checkpoint up\nfor n in [{number}]: rows = [n]").text
        below = nb.run("%%checkpoint below\ntotal = sum(rows)").text
    assert "if `weights` changes by itself at every start, seed it or checkpoint" in text
    assert "--ignore" not in text
    assert "saved rows and n" in edited and "`rows` changed" in below and "--ignore" not in below


def test_seed_set_before_loading_the_extension_is_an_input(nb):
    for seed in (1, 2):
        nb.start(first_cell=f"import random; random.seed({seed})")
        assert nb.run(make_cell("y = random.random()")).work == ["ran"]


def test_unnamed_cells_have_separate_checkpoints(nb):
    cells = [
        "%%checkpoint\nwork()\ny = 1",
        "%%checkpoint\nwork()\ny = y + 1",
        "%%checkpoint\nwork(y)",
    ]
    for cell in cells:
        nb.run(cell)
    nb.run(cells[0].replace("\n", " --force\n", 1))
    nb.start()
    assert [nb.run(cell).work for cell in cells] == [[], [], []]
    assert [row["name"] for row in json.loads(nb.run_cli("list", "--json").stdout)] == [
        "y",
        "y",
        "work",
    ]


@pytest.mark.parametrize("name", ["../x", "CON", "Résumé 1/2", 'Bob\'s "run"', "a" * 400])
def test_name_with_special_characters_is_stored_safely(kernels, name):
    nb = kernels.first
    kernels.reset(nb, kernels.directory)
    assert [nb.run(make_cell("y = 1", name)).work for _ in range(2)] == [["ran"], []]
    assert nb.run(make_cell("y = 1", unicodedata.normalize("NFD", name))).work == []
    (row,) = json.loads(nb.run_cli("show", name, "--json").stdout)
    assert row["name"] == name
    assert Path(row["path"]).parents[3] == kernels.directory / ".nbcheckpoint"


def test_name_interpolates_variables(nb):
    nb.run("fold = 'a --force'")
    assert nb.run(make_cell("y = 1", "fit {fold}")).text.startswith("fit a --force: running")
    assert nb.run(make_cell("y = 1", "fit {fold}")).work == []


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("demo --forse", "Did you mean '--force'?"),
        ("demo --expires soon", "not a duration"),
        ("demo --expires 7", "Specify a unit"),
        ("demo --ignore", "--ignore"),
        ("demo {missing}", "missing"),
    ],
)
def test_invalid_magic_line_raises_a_short_error_before_running(kernels, line, expected_message):
    kernels.reset(kernels.first, kernels.directory)
    result = kernels.first.try_run(make_cell("y = 1", line))
    assert expected_message in result.error
    assert result.work == []
    assert [len(message["content"]["traceback"]) for message in result.messages] == [1]


def test_expires(nb):
    lines = ["demo", "demo --expires 7 days", "demo --expires=1h30m", "demo --expires 0s"]
    assert [len(nb.run(make_cell("y = 1", line)).work) for line in lines] == [1, 0, 0, 1]


def test_failed_forced_run_keeps_the_checkpoint(nb):
    cell = "from probe import count_calls\ny = 1 / (2 - count_calls('ran'))"
    nb.run(make_cell(cell))
    assert nb.try_run(make_cell(cell, "demo --force")).error
    assert nb.run(make_cell(cell)).work == []


def test_removing_ignore_makes_the_input_part_of_the_key(nb):
    nb.run("x = 1")
    nb.run(make_cell("y = x", "demo --ignore x"))
    nb.run("x = 2")
    assert nb.run(make_cell("y = x")).work == ["ran"]


def test_hit_unbinds_skipped_variables(nb):
    cell = make_cell("model = [1]; y = 2", "demo --skip model")
    nb.run(cell)
    assert (nb.run(cell).work, nb.evaluate("'model' in globals()")) == ([], False)


def test_disable_and_force_environment_variables(nb):
    nb.run("%env NBCHECKPOINT_DISABLE=1")
    assert nb.run(make_cell("y = 1")).messages == []
    assert not (nb.directory / ".nbcheckpoint").exists()
    nb.run("%env NBCHECKPOINT_DISABLE=0\n%env NBCHECKPOINT_FORCE=true")
    assert [nb.run(make_cell("y = 1")).work for _ in range(2)] == [["ran"], ["ran"]]


def test_failed_save_keeps_the_result_in_the_namespace(nb):
    (nb.directory / ".nbcheckpoint").write_text("not a directory")
    assert "was not saved" in nb.run(make_cell("y = 1")).text
    assert nb.evaluate("y") == 1


def test_save_is_refused_when_free_space_is_low(nb):
    nb.run(make_cell("y = 1"))
    nb.run("from nbcheckpoint.storage import writer; writer.MIN_FREE_BYTES = 10**18")
    assert "would be left on the disk" in nb.run(make_cell("y = 2")).text
    assert nb.run(make_cell("y = 1")).work == []


def test_newer_format_is_reported_and_not_modified(nb):
    nb.run(make_cell("y = 1"))
    (manifest,) = (path for path in list_stored_files(nb) if path.name == "manifest.json")
    manifest.write_text(newer := json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    nb.start()
    assert "format 99" in nb.try_run("%checkpoints restore").error
    assert "format 99" in nb.run(make_cell("y = 1")).text
    assert manifest in list_stored_files(nb)
    assert manifest.read_text() == newer


def test_moved_project_with_a_renamed_notebook_hits(nb):
    (nb.directory / "t.txt").write_text("text")
    cell = make_cell("y = open('t.txt').read()")
    nb.run(cell)
    nb.kill()
    nb.directory, nb.name = nb.directory.rename(nb.directory.with_name("moved")), "renamed.ipynb"
    nb.start()
    assert nb.run(cell).work == []


def test_autoreload(nb):
    helpers = nb.directory / "helpers.py"
    helpers.write_text("def f(): return 1")
    nb.run("import helpers")
    cell = make_cell("y = helpers.f()")
    nb.run(cell)
    helpers.write_text("def f(): return 22")
    assert nb.run(cell).work == []  # The key has the loaded module, not the file.
    nb.run("%load_ext autoreload\n%autoreload 2")
    nb.run("pass")
    helpers.write_text("def f(): return 333")
    os.utime(helpers, (time.time() + 5,) * 2)
    assert (nb.run(cell).work, nb.evaluate("y")) == (["ran"], 333)


def test_cell_leaves_no_hooks_timers_or_internal_variables(nb):
    nb.run("import os, sys, signal; from os import stat")
    state_expression = (
        "(sorted(globals().keys() - get_ipython().user_ns_hidden.keys()), type(stat).__name__, "
    )
    state_expression += "type(os.stat).__name__, len(sys.meta_path), signal.getitimer(0))"
    nb.run("y = 0")
    before = nb.evaluate(state_expression)
    for body in ("y = 1", "y = 1", "1 / 0"):
        nb.try_run(make_cell(body))
        assert nb.evaluate(state_expression) == before


def test_plain_cell_runs_without_an_audit_hook(nb):
    nb.run(make_cell("import pandas; y = open(pandas.__file__).read()"))
    nb.run("import ctypes, nbcheckpoint._cpython as cpython")
    nb.run("import nbcheckpoint\n@nbcheckpoint.step\ndef double(x): return 2 * x\ndouble(1)")
    hook_list = "ctypes.c_void_p.from_address(cpython._locate_audit_hooks()).value"
    assert nb.evaluate(hook_list) is None


def test_overwritten_value_is_freed_when_the_cell_ends(nb):
    nb.run(
        "import gc, weakref; gc.disable()\nclass Big: pass\nraw = Big(); reference = weakref.ref(raw)"
    )
    nb.run(make_cell("for n in [raw]: pass\nraw = n = None"))
    assert nb.evaluate("reference()") is None


def test_cell_that_reloads_a_module_depends_on_its_source(nb):
    cell = make_cell("importlib.reload(helpers)\ny = helpers.f()")
    for value, expected_work in ((1, ["ran"]), (222, ["ran"]), (222, [])):
        (nb.directory / "helpers.py").write_text(f"def f(): return {value}")
        nb.run("import helpers, importlib")
        assert (nb.run(cell).work, nb.evaluate("y")) == (expected_work, value)


def test_variable_reassigned_by_a_magic_is_restored(nb):
    nb.run("n = 3")
    nb.run(make_cell("%time n = len('abc')"))
    nb.start()
    nb.run(make_cell("%time n = len('abc')"))
    assert nb.evaluate("n") == 3


def test_misspelled_option_value_produces_a_suggestion(nb):
    nb.run("rate = 1")
    text = nb.run(make_cell("model = rate", "demo --ignore rat --skip modle")).text
    assert "--ignore rat matched nothing. Did you mean 'rate'?" in text
    assert "Did you mean 'model'?" in text


def test_reloading_the_extension(nb):
    nb.run("%reload_ext nbcheckpoint")
    assert [nb.run(make_cell("y = 1")).work for _ in range(2)] == [["ran"], []]
    nb.run("%unload_ext nbcheckpoint")
    assert "not found" in nb.try_run(make_cell("y = 1")).error
