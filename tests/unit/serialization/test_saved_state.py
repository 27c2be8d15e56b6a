"""The manifest's `state` field keeps its stored spelling."""

import json
import os.path
import sys

import pytest

from nbcheckpoint.serialization.saved_state import (
    DefinitionRecord,
    GraphStructure,
    ImportSource,
    NodeLocation,
    SavedState,
)

STORED_FIELDS = {
    "assigned": ["a"],
    "changed": ["b"],
    "unbound": ["c"],
    "lost": ["d"],
    "recreated": {"d": "digest"},
    "imports": ["xml.dom"],
    "module_roots": ["lib"],
    "imported": {"np": ["numpy"], "join": ["os.path", "join"]},
    "lazy_modules": ["csv"],
    "resolved": ["e"],
    "annotations": ["a: int"],
    "links": ["f"],
    "loose": {"g": ["digest", 2], "h": []},
    "cached": {"f": ["digest"]},
    "separate": True,
    "sharing": "aliases",
    "definitions": {"fit": ["digest"], "Model": ["digest", "f", 0]},
    "named": {"helpers:Row": ["f", 1]},
    "arrays": {"values.joblib": [0]},
    "effects": {"folder": "data"},
    "process": "0a1b",
}


def test_stored_fields_round_trip():
    state = SavedState.from_json(STORED_FIELDS)
    assert state.mutated_inputs == ["b"]
    assert state.ignored_links == {"g": GraphStructure("digest", 2), "h": None}
    assert state.definitions["fit"] == DefinitionRecord("digest", None)
    assert state.definitions["Model"].location == NodeLocation("f", 0)
    assert state.local_definitions["helpers:Row"].node_index == 1
    assert state.to_json() == json.loads(json.dumps(state.to_json())) == STORED_FIELDS


def test_absent_fields_have_defaults():
    assert SavedState.from_json({}) == SavedState()


def test_unknown_field_is_rejected():
    with pytest.raises(TypeError, match="unknown"):
        SavedState.from_json({"unknown": 1})


def test_import_source_imports_a_module_or_an_attribute():
    assert ImportSource("os.path").import_value() is os.path
    assert ImportSource("os.path", "join").import_value() is os.path.join


def test_import_source_imports_a_submodule_that_its_package_does_not(tmp_path, monkeypatch):
    (tmp_path / "optional_features").mkdir()
    (tmp_path / "optional_features/enable.py").write_text("IS_ENABLED = True")
    monkeypatch.syspath_prepend(tmp_path)
    assert ImportSource("optional_features", "enable").import_value().IS_ENABLED
    del sys.modules["optional_features"], sys.modules["optional_features.enable"]
