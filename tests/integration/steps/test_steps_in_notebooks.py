"""Steps in notebook cells, across kernel restarts."""

import json
import os
import time

READ_STEP = """
    import nbcheckpoint
    from IPython.display import Markdown, display
    @nbcheckpoint.step
    def read(n):
        nbcheckpoint.spend(1)
        print("reading", n)
        display(Markdown(f"*{n}*"))
        seen.append(n)
        return work(n) or open("in" + str(n)).read()
    seen = []
"""
CELL = "%%checkpoint outer\nwork('cell')\ny = read(1)"


def test_step_hit_propagates_inputs_and_effects_to_the_cell(nb):
    def run_in_new_kernel(code):
        nb.start()
        nb.run(READ_STEP)
        return nb.run(code)

    (nb.directory / "in1").write_text("old")
    nb.run(READ_STEP)
    nb.run("read(1)")
    assert run_in_new_kernel(CELL).work == ["cell"]
    hit = run_in_new_kernel(CELL)
    assert (hit.work, nb.evaluate("(y, seen)"), hit.text.count("reading 1")) == (
        [],
        ("old", [1]),
        1,
    )
    assert [bundle["text/markdown"] for bundle in hit.bundles if "text/markdown" in bundle] == [
        "*1*"
    ]

    nb.run("seen = []\n%checkpoints invalidate read")
    assert nb.run(CELL).work == ["cell", "1"]
    (nb.directory / "in1").write_text("new")
    nb.run("seen = []")
    assert (nb.run(CELL).work, nb.evaluate("y")) == (["cell", "1"], "new")
    rows = json.loads(nb.run("%checkpoints list --json").text)
    assert {row["name"]: row["dollars"] for row in rows} == {"read": 2, "outer": 1}
    assert nb.evaluate("type(__import__('os').stat).__name__") == "builtin_function_or_method"


def test_map_in_a_cell_with_workers_and_top_level_await(nb):
    setup = """
        import asyncio, nbcheckpoint
        def read(n): return work(n) or open("in" + str(n)).read()
        @nbcheckpoint.step(expires="1h")
        async def ask(text): return work(text) or text.upper()
    """
    cell = "%%checkpoint both\ntexts = nbcheckpoint.map(read, [0, 1], n_jobs=2)\ny = await asyncio.gather(*map(ask, texts))"
    for name, text in (("in0", "a"), ("in1", "b")):
        (nb.directory / name).write_text(text)
    nb.run(setup)
    assert sorted(nb.run(cell).work) == ["0", "1", "a", "b"]
    nb.start()
    nb.run(setup)
    assert ": restored" in nb.run(cell).text
    (nb.directory / "in1").write_text("c")
    assert (nb.run(cell).work, nb.evaluate("y")) == (["1", "c"], ["A", "C"])
    # A top-level assignment to `time.time` would itself be an input of every call of `work`.
    nb.run("exec('import time; time.time = lambda now=time.time: now() + 4000', {})")
    assert nb.run(cell).work == ["a", "c"]


def test_step_defined_in_a_cell_is_restored_as_a_step(nb):
    cell = "%%checkpoint define\nimport nbcheckpoint\n@nbcheckpoint.step\ndef double(x): return work(x) or x * 2\ny = double(1)"
    nb.run(cell)
    nb.start()
    assert nb.run(cell).work == []
    assert nb.run("y = double(1), double(2), nbcheckpoint.map(double, [2, 3])").work == ["2", "3"]
    nb.start()
    assert "not restored" not in nb.run("%checkpoints restore").text
    assert nb.run("double(3)").work == []


def test_step_in_a_module_follows_autoreload_and_cannot_be_restored(nb):
    source = "import nbcheckpoint\n@nbcheckpoint.step\ndef scale(x): return x * {}"
    (module := nb.directory / "scaling.py").write_text(source.format(1))
    nb.run("%load_ext autoreload\n%autoreload 2\nfrom scaling import scale\nscale(1)")
    module.write_text(source.format(20))
    os.utime(module, (time.time() + 5,) * 2)
    assert nb.evaluate("scale(1)") == 20
    for code in ("%checkpoints restore scale", "import nbcheckpoint; nbcheckpoint.load('scale')"):
        assert "it is a step" in nb.try_run(code).error


def test_step_belongs_to_the_notebook_without_load_ext(nb):
    nb.run("%unload_ext nbcheckpoint")
    nb.run("import nbcheckpoint\nnbcheckpoint.step(abs)(-1)")
    (row,) = json.loads(nb.run_cli("list", "--json").stdout)
    assert (row["name"], row["notebook"]) == ("abs", "analysis.ipynb")


def test_cell_checkpoint_is_migrated(nb):
    old = "%%checkpoint labels\nimport math\nwork('old')\nlog.append(1)\nlabels = [math.floor(k)]"
    new = "%%checkpoint labels --version 3\nimport math\nwork('new')\nlog.append(1)\ntable = {'n': [math.floor(k)]}"
    migrations = """
        from nbcheckpoint import migration
        @migration("labels", 1)
        def rename(old): return {"table": old["labels"]}
        @migration("labels", 2)
        def nest(old): return {"table": {"n": old["table"]}}
    """
    nb.run("k, log = 1.5, []")
    nb.run(old)
    nb.start()
    nb.run("k, log = 1.5, []")
    nb.run(migrations.replace('old["labels"]', 'old["nothing"]'))
    assert "migration from version 1 failed" in nb.try_run(new).error
    assert nb.evaluate("log") == []
    nb.run(migrations)
    result = nb.run(new)
    assert (result.work, "migrated from version 1" in result.text) == ([], True)
    state = "table, log, math.pi > 3, 'labels' in globals()"
    assert nb.evaluate(f"({state})") == ({"n": [1]}, [1], True, False)
    nb.start()
    nb.run("k, log = 1.5, []")
    assert (nb.run(new).work, nb.evaluate(f"({state})")) == ([], ({"n": [1]}, [1], True, False))
    nb.run(migrations)
    nb.run("k, log = 2.5, []")
    assert nb.run(new).work == ["new"]
    nb.run("k, log = 1.5, []")
    assert nb.run(new.replace("floor", "ceil")).work == ["new"]
    nb.run("log = []")
    assert nb.run(old.replace("labels\n", "labels --version 1\n", 1)).work == []
