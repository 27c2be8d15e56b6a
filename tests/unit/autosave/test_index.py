import json
from pathlib import Path

import pytest

from nbcheckpoint.autosave.index import (
    INDEX_FILENAME,
    AutosaveIndex,
    IndexEntry,
    encode_entry,
    read_indexes,
)
from nbcheckpoint.autosave.node_mapping import NodeMapping, NodeRange
from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.storage.autosaves import AUTOSAVE_SERIES
from nbcheckpoint.tracking.process import ProcessEffects

DATA_DIRECTORY = Path(__file__).parents[2] / "data"


def encode_index(index):
    entries = (encode_entry(name, entry) for name, entry in index.entries.items())
    return json.loads(index.encode_json(entries, SecretRegistry({})))


def test_index_survives_a_round_trip():
    problem = Reason(ReasonCode.SKIPPED, "any wording")
    index = AutosaveIndex(
        entries={"x": IndexEntry("series/directory", "digest"), "y": IndexEntry(problem=problem)},
        deleted_names=["z"],
        effects=ProcessEffects(environment={"MODE": "fast"}, working_directory="data"),
        restored_runs={"run": 1.5},
        node_mappings={"run": NodeMapping(["x"], "f", {"x": [NodeRange(2, None)]}, {"x": [1]})},
    )
    assert AutosaveIndex.from_json(encode_index(index)) == index


@pytest.mark.parametrize("format_version", [2, 3])
def test_stored_fields_keep_their_spelling(format_version):
    path = next((DATA_DIRECTORY / f"format_{format_version}").rglob(INDEX_FILENAME))
    stored_fields = json.loads(path.read_bytes())
    stored_fields["effects"] = {
        name: value for name, value in stored_fields["effects"].items() if value
    }
    fields = encode_index(AutosaveIndex.from_json(stored_fields))
    assert fields.pop("lazy_modules") == []
    for entry in fields["entries"].values():
        del entry[6:]
    assert fields == stored_fields


@pytest.mark.parametrize(
    ("message", "stored_code", "expected"),
    [
        ("its cell has --skip for it; cell 2 made it", [], ReasonCode.SKIPPED),
        ("it holds a secret, and secrets are never stored; cell 2", [], ReasonCode.HOLDS_SECRET),
        ("a generator cannot be saved; cell 2 made it", [], ReasonCode.OTHER),
        ("its cell has --skip for it", ["exception"], ReasonCode.EXCEPTION),
        ("a message of a later release", ["unknown_code"], ReasonCode.OTHER),
    ],
)
def test_problem_code(message, stored_code, expected):
    entry = IndexEntry.from_json(["", "", "", message, 0, "", *stored_code])
    assert entry.problem == Reason(expected, message)
    assert entry.is_skipped == (expected is ReasonCode.SKIPPED)


def test_newer_index_takes_precedence():
    old, new = IndexEntry("old"), IndexEntry("new")
    index = AutosaveIndex(
        {"kept": old, "replaced": old, "deleted": old},
        ["recreated"],
        effects=ProcessEffects({"A": "1", "B": "1"}, "data"),
    )
    index.merge_newer(
        AutosaveIndex(
            {"replaced": new, "recreated": new}, ["deleted"], effects=ProcessEffects({"B": None})
        )
    )
    assert index.entries == {"kept": old, "replaced": new, "recreated": new}
    assert index.deleted_names == ["deleted"]
    assert index.effects == ProcessEffects({"A": "1", "B": None}, "data")
    assert index.covered_names == {"kept", "replaced", "recreated", "deleted", "$A", "$B"}


@pytest.mark.parametrize(("source", "expected_count"), [("x = {}", 3), ("x{} = 0", 9)])
def test_old_indexes_are_kept_only_if_they_add_variables(autosaved, source, expected_count):
    for number in range(11):
        autosaved.crash()
        autosaved.run_cell(source.format(number))
    indexes = read_indexes(autosaved.notebook.store.list_versions(AUTOSAVE_SERIES))
    assert len(indexes) == expected_count
