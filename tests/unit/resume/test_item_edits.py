import os
from pathlib import Path

import pytest

from nbcheckpoint.resume.item_edits import ItemEdits
from tests.unit.resume.harness import restart_with, run_cell

WALK_LOOP = """
    import os
    visited = []
    for index, (root, directories, files) in enumerate(os.walk("data")):
        directories[:] = sorted(name for name in directories if name != "raw")
        visited.append(root)
"""


@pytest.mark.parametrize("item_count", [1, 2])
def test_walk_stays_pruned_after_each_resume(notebook, item_count):
    for name in ("a/raw", "a/x", "b", "raw"):
        os.makedirs(f"data/{name}")
    assert run_cell(notebook, WALK_LOOP, pause_after=item_count).error
    assert run_cell(notebook, WALK_LOOP, pause_after=1).error
    outcome = run_cell(notebook, WALK_LOOP)
    assert outcome.execution.resumed_position == f"item {item_count + 2}"
    visited = notebook.context.scopes.notebook["visited"]
    assert visited == list(map(os.path.normpath, ["data", "data/a", "data/a/x", "data/b"]))


@pytest.mark.parametrize(
    ("iterable", "statement", "is_resumed", "expected"),
    [
        ("ET.iterparse('d.xml')", "element.attrib.clear()", False, "<r><a /><a /><a /></r>"),
        ("ET.iterparse('d.xml', ['start'])", "pass", False, '<a n="2" />'),
        ("ET.iterparse('d.xml')", "pass", True, '<r><a n="0" /><a n="1" /><a n="2" /></r>'),
        ("enumerate(root.iter('a'))", "element.attrib.clear()", True, "<a />"),
    ],
)
def test_loop_over_xml_elements(notebook, monkeypatch, iterable, statement, is_resumed, expected):
    Path("d.xml").write_text('<r><a n="0"/><a n="1"/><a n="2"/></r>')
    setup = "import sys, xml.etree.ElementTree as ET; root = ET.parse('d.xml').getroot()"
    source = f"""
        for index, (_, element) in enumerate({iterable}):
            {statement}
            assert index < sys.__dict__['item_limit']
    """
    for item_limit in (2, 9):
        monkeypatch.setattr("sys.item_limit", item_limit, raising=False)
        restart_with(notebook, setup)
        outcome = run_cell(notebook, source, every_items=1)
        if outcome.error:
            assert any("XML elements" in text for text in outcome.warnings.values()) != is_resumed
    assert (outcome.error, bool(outcome.execution.resumed_position)) == (None, is_resumed)
    variables = notebook.variables
    assert variables["ET"].tostring(variables["element"], "unicode") == expected


def test_edit_after_a_resume_inside_an_item_reaches_the_generator():
    restored_names, yielded_names = ["a", "raw"], ["a", "raw"]
    edits = ItemEdits()
    edits.replayed_lists = {1: [restored_names]}
    edits.start_item(1, ("root", yielded_names))
    restored_names.remove("raw")
    edits.finish_item()
    assert (yielded_names, edits.capture_lists()) == (["a"], {1: [["a"]]})
