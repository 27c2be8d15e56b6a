import os
import sys
from types import ModuleType

import pytest

from nbcheckpoint.cache.occurrences import restart_numbering
from nbcheckpoint.tracking.dispatcher import uninstall_call_hooks

DRAW_STEP = """
    import random, uuid, os, numpy as np
    @step({options})
    def draw(n=1): return work("draw") or {expression}
"""


@pytest.fixture
def run_cell(main):
    """Return a function that runs code as a new cell, and returns its work log and its `y`."""

    def run(code):
        restart_numbering()
        return main.run(code), main.namespace.get("y")

    return run


def define_draw(main, expression="uuid.uuid4().hex", options=""):
    main.run(DRAW_STEP.format(expression=expression, options=options))


@pytest.mark.parametrize(
    "expression",
    [
        "random.random()",
        "random.Random().random()",
        "random.SystemRandom().random()",
        "np.random.default_rng().random()",
        "uuid.uuid4().hex",
    ],
)
def test_random_calls_are_distinct_and_restored_in_order(main, run_cell, expression):
    define_draw(main, expression)
    work_log, samples = run_cell("y = [draw() for _ in range(5)]")
    assert (len(work_log), len(set(samples))) == (5, 5)
    work_log, more_samples = run_cell("y = [draw() for _ in range(7)]")
    assert (len(work_log), more_samples[:5], len(set(more_samples))) == (2, samples, 7)


@pytest.mark.parametrize(
    ("expression", "options"),
    [
        ("random.Random(n).random() + np.random.default_rng(n).random()", ""),
        ("uuid.uuid4().hex", "deterministic=True"),
    ],
)
def test_deterministic_calls_are_merged(main, run_cell, expression, options):
    define_draw(main, expression, options)
    work_log, samples = run_cell("y = [draw() for _ in range(3)]")
    assert (work_log, len(set(samples))) == (["draw"], 1)


@pytest.mark.parametrize("query", ["'select random()'", "query"])
def test_calls_with_random_sql_are_distinct(main, run_cell, query):
    main.run("import sqlite3; db = sqlite3.connect(':memory:')")
    main.run(f"@step\ndef draw(query): return work('draw') or db.execute({query}).fetchone()[0]")
    run_cell("draw('select 1')")
    cell = "y = [draw('select random()') for _ in range(4)]"
    _, samples = run_cell(cell)
    assert (len(set(samples)), run_cell(cell)) == (4, ([], samples))


def test_calls_of_a_library_that_imported_urandom_are_distinct(main, run_cell, monkeypatch):
    uninstall_call_hooks()
    library = ModuleType("identifier_library")  # A module without a file counts as a library.
    exec("from os import urandom\ndef generate_id(): return urandom(8).hex()", vars(library))
    monkeypatch.setitem(sys.modules, library.__name__, library)
    main.run("import identifier_library")
    define_draw(main, "identifier_library.generate_id()")
    _, samples = run_cell("y = [draw() for _ in range(4)]")
    assert len(set(samples)) == 4
    uninstall_call_hooks()
    assert library.urandom is os.urandom


def test_equal_appending_calls_all_append(main, run_cell):
    main.run("@step\ndef append():\n    with open('log', 'a') as file: file.write('x')")
    for _ in range(2):
        assert (
            run_cell("append(), append(), append()\nwith open('log') as f: y = f.read()")[1]
            == "xxx"
        )


def test_calls_with_other_inputs_are_numbered_separately(main, run_cell):
    define_draw(main, "(model, uuid.uuid4().hex)")
    loop = "y = []\nfor model in {!r}: y += [draw(), draw()]"
    _, samples = run_cell(loop.format("aba"))
    assert len(set(samples)) == 6
    assert run_cell(loop.format("b")) == ([], samples[2:4])


def test_failed_call_leaves_its_number_to_the_retry(main, run_cell):
    define_draw(main, "(1 / outcomes.pop(), uuid.uuid4().hex)", "ignore='outcomes'")
    main.run("outcomes = [1, 0, 1, 0]")
    _, samples = run_cell("""
        y = []
        while len(y) < 2:
            try: y.append(draw())
            except ZeroDivisionError: pass
    """)
    assert run_cell("y = [draw(), draw()]") == ([], samples)


@pytest.mark.parametrize("trials", ["0, 1, 2", "2, 0, 1"])
def test_restored_and_new_outer_calls_share_no_nested_call(main, run_cell, trials):
    define_draw(main)
    main.run("@step\ndef trial(index): return draw()")
    run_cell("y = [trial(0), trial(1)]")
    work_log, samples = run_cell(f"y = [trial(index) for index in ({trials})]")
    assert (work_log, len(set(samples))) == (["draw"], 3)
    assert run_cell(f"y = [trial(index) for index in ({trials})]") == ([], samples)


def test_overlapping_calls_are_numbered_by_their_start(main, run_cell):
    main.run("""
        import asyncio, uuid
        @step(ignore="delay")
        async def draw(delay):
            for _ in range(delay): await asyncio.sleep(0)
            return work("draw") or uuid.uuid4().hex
        async def gather(): return await asyncio.gather(*map(draw, (3, 2, 1)))
    """)
    _, samples = run_cell("y = asyncio.run(gather())")
    assert len(set(samples)) == 3
    assert run_cell("y = asyncio.run(gather())") == ([], samples)


def test_repeated_maps_and_calls_are_distinct(main, run_cell):
    define_draw(main)
    cell = (
        "y = [draw(1), *nbcheckpoint.map(draw, [1, 1]), *nbcheckpoint.map(draw, [1, 1]), draw(1)]"
    )
    _, samples = run_cell(cell)
    assert (len(set(samples)), run_cell(cell)) == (6, ([], samples))


def test_forced_run_replaces_each_occurrence(main, run_cell, monkeypatch):
    define_draw(main)
    _, old_samples = run_cell("y = [draw(), draw()]")
    with monkeypatch.context() as patch:
        patch.setenv("NBCHECKPOINT_FORCE", "1")
        _, samples = run_cell("y = [draw(), draw()]")
    assert len({*old_samples, *samples}) == 4
    assert run_cell("y = [draw(), draw()]") == ([], samples)


def test_each_occurrence_is_migrated(main, run_cell, monkeypatch):
    define_draw(main)
    _, samples = run_cell("y = [draw(), draw(), draw()]")
    define_draw(main, "[uuid.uuid4().hex]", "version=2")
    main.run("nbcheckpoint.migration('draw')(lambda old: [old])")
    for _ in range(2):
        assert run_cell("y = [draw(), draw(), draw()]") == ([], [[sample] for sample in samples])
