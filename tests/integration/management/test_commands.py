"""`%checkpoints`, the `nbcheckpoint` command, `save` and `load`."""

import json
import re
import subprocess
import sys

from kernel_pair import make_cell
from notebook_driver import Notebook


def test_show_lists_the_miss_reason_of_each_version(nb):
    for rate in (1, 2):
        nb.run(f"rate = {rate}")
        nb.run(make_cell("labels = [rate] * len('abc')", "fit model"))
    output = nb.run("%checkpoints show fit model").text
    assert output == nb.run_cli("show", "fit model").stdout
    for fragment in (
        "ran because `rate` changed",
        "[2, 2, 2]",
        "labels = [rate] * len",
        "variable  rate",
    ):
        assert fragment in output
    assert "variable  len" not in output
    _, older_id = dict.fromkeys(re.findall(r"^  ([0-9a-f]{10})", output, re.MULTILINE))
    nb.run(f"%checkpoints restore {older_id}")
    assert nb.evaluate("labels") == [1, 1, 1]


def test_misspelled_arguments_produce_suggestions(nb):
    nb.run(make_cell("y = 1", "classify"))
    for line, hint in {
        "restor": "restore",
        "show clasify": "classify",
        "list --jsn": "--json",
    }.items():
        assert f"Did you mean {hint!r}?" in nb.try_run(f"%checkpoints {line}").error
        failed = nb.run_cli(*line.split())
        assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
        assert hint in failed.stderr


def test_help_and_completion(nb):
    nb.run(make_cell("y = 1", "fit-model"))
    assert "--expires" in nb.evaluate("get_ipython().object_inspect('%%checkpoint')['docstring']")
    assert "invalidate" in nb.run("%checkpoints --help").text
    assert "--undo" in nb.run_cli("invalidate", "--help").stdout
    assert nb.get_completions("%checkpoints inv") == ["%checkpoints invalidate"]
    assert nb.get_completions("%checkpoints show fit-m") == ["%checkpoints show fit-model"]
    assert nb.get_completions("%%checkpoint x --ex") == ["%%checkpoint x --expires"]


def test_invalidate_covers_every_version_and_can_be_undone(nb):
    cells = [make_cell(f"y = {n}") for n in (1, 2)]
    for cell in cells:
        nb.run(cell)
    assert nb.run_cli("invalidate", "demo").returncode == 0
    assert "invalidated" in nb.try_run("%checkpoints restore demo").error
    assert "it was invalidated" in nb.run(cells[0]).text
    nb.run("%checkpoints invalidate demo --undo")
    assert nb.run(cells[1]).work == []


def test_checkpoints_are_scoped_by_notebook(nb, tmp_path):
    other = Notebook(nb.directory, tmp_path / "home", "other.ipynb")
    try:
        other.start()
        nb.run(make_cell("y = 1"))
        other.run(make_cell("y = 2"))
        assert "analysis.ipynb and other.ipynb" in nb.run_cli("show", "demo").stderr
        assert "y = 2" in nb.run_cli("show", "demo", "--notebook", "other").stdout
        nb.run("%checkpoints invalidate demo")
        assert other.run(make_cell("y = 2")).work == []
        assert nb.run(make_cell("y = 2")).work == ["ran"]
    finally:
        other.kill()


def test_check_detects_corruption_without_a_load(nb):
    nb.run(make_cell("y = {1}"))
    assert nb.run_cli("check").returncode == 0
    (values_path,) = nb.directory.rglob("values.joblib")
    original_data = values_path.read_bytes()
    values_path.write_bytes(original_data[::-1])
    assert nb.run_cli("check").returncode == 1
    assert json.loads(nb.run_cli("--json").stdout)[0]["status"] == "damaged"
    values_path.write_bytes(original_data)  # as if a synchronized drive delivered the file late
    assert nb.run_cli("check").returncode == 0
    assert nb.run(make_cell("y = {1}")).work == []


def test_load_ext_lists_restorable_variables(nb):
    assert nb.start().text == ""
    nb.run(make_cell("labels = [1]"))
    assert nb.start().text == "nbcheckpoint: `%checkpoints restore` can load labels, from demo"


def test_restore_keeps_aliases_between_checkpoints(nb):
    nb.run(make_cell("import numpy as np\nweights = np.zeros(3)", "make"))
    nb.run(make_cell("optimizer = {'on': weights, 'head': weights[:1]}", "wrap"))
    nb.run(make_cell("weights += 1", "train"))
    nb.start()
    nb.run("%checkpoints restore")
    assert nb.evaluate("(optimizer['on'] is weights, optimizer['head'].tolist())") == (True, [1])


def test_restore_keeps_aliases_through_a_cell_that_ran_twice(nb):
    nb.run(make_cell("weights = [0]; optimizer = {'on': weights}", "make"))
    for _ in range(3):
        nb.run(make_cell("weights.append(len(weights))", "train"))
    nb.start()
    nb.run("%checkpoints restore")
    assert nb.evaluate("(weights, optimizer['on'] is weights)") == ([0, 1, 2, 3], True)


def test_restore_imports_required_modules(nb):
    (nb.directory / "src").mkdir()
    (nb.directory / "src" / "lib1.py").write_text("class M: pass")
    nb.run("import sys; sys.path.append('src'); import lib1, numpy, pandas, pyarrow; SCALE = 2")
    values = "y = pandas.DataFrame({'a': [1]}), pyarrow.table({'a': [1]}), numpy.random.default_rng(), lib1.M()"
    nb.run(make_cell(f"{values}\ndef f(): return SCALE"))
    nb.start()
    assert "also uses `SCALE`" in nb.run("%checkpoints restore").text
    assert nb.evaluate("[type(value).__name__ for value in y]") == [
        "DataFrame",
        "Table",
        "Generator",
        "M",
    ]


def test_restore_reports_omitted_checkpoints(nb):
    nb.run(make_cell("z = 'raw'", "first"))
    nb.run(make_cell("z += ' and cleaned'", "second"))
    nb.run("%checkpoints invalidate second")
    assert "second: left out" in nb.run("%checkpoints restore").text


def test_restore_backs_up_overwritten_variables(nb):
    nb.run(make_cell("labels = [1]; same = 5"))
    nb.run("labels = ['manually labeled']")
    report = nb.run("%checkpoints restore").text
    assert nb.evaluate("labels") == [1]
    assert "backed up the live `labels` as" in report
    nb.run(re.search(r"`(%checkpoints restore \w+)`", report)[1])
    assert nb.evaluate("labels") == ["manually labeled"]
    nb.start()
    nb.run("%checkpoints restore")
    assert nb.evaluate("labels") == [1]


def test_restore_loads_required_definitions(nb):
    nb.run(
        "import xml.dom.minidom\ndef tag(text): return xml.dom.minidom.parseString(text).firstChild.tagName"
    )
    nb.run("class Base:\n    def root(self): return tag('<a/>')\nclass Page(Base): pass")
    nb.run(make_cell("page = Page()"))
    nb.start()
    nb.run("%checkpoints restore")
    assert nb.evaluate("(page.root(), isinstance(page, Base))") == ("a", True)


def test_restore_reports_changed_files(nb):
    (nb.directory / "t.txt").write_text("1")
    nb.run(make_cell("y = open('t.txt').read()"))
    (nb.directory / "t.txt").write_text("22")
    assert "t.txt changed since" in nb.run("%checkpoints restore").text


def test_restore_rejects_a_package_version_mismatch(nb):
    nb.run(make_cell("import numpy as np\ny = np.ones(2)"))
    nb.run(make_cell("z = 1", "other"))
    nb.start()
    nb.run("import numpy; numpy.__version__ = '0.1'")
    assert "--allow-version-mismatch" in nb.try_run("%checkpoints restore").error
    assert nb.evaluate("('y' in globals(), z)") == (False, 1)
    nb.run("%checkpoints restore demo --allow-version-mismatch")
    assert nb.evaluate("y.tolist()") == [1, 1]


def test_save_and_load_between_a_notebook_and_a_script(nb):
    nb.run("class Label:\n    def text(self): return 'cat'")
    nb.run(make_cell("labels = [Label()]"))
    script = """if True:
        import sys, nbcheckpoint
        text = nbcheckpoint.load('demo')['labels'][0].text()
        nbcheckpoint.save('manual', name=text, pair=(1, 2))
        assert 'IPython' not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=nb.directory, env=nb.env, check=True)
    nb.run("import nbcheckpoint")
    assert nb.evaluate("nbcheckpoint.load('manual')") == {"name": "cat", "pair": (1, 2)}
    assert "manual" in nb.try_run("nbcheckpoint.load('manul')").error


def test_checkpoint_signed_with_a_shared_secret_is_trusted(nb, tmp_path):
    nb.env["NBCHECKPOINT_SECRET"] = "the team's secret"
    nb.start()
    nb.run(make_cell("y = {1}"))
    nb.env["HOME"], nb.env["USER"], nb.env["LOGNAME"] = str(tmp_path), "someone", "someone"
    nb.start()
    assert nb.run(make_cell("y = {1}")).work == []
