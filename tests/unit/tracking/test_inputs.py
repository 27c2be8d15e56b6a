import pytest

from nbcheckpoint.tracking import inputs
from nbcheckpoint.tracking.inputs import InputKey, InputKind


@pytest.mark.parametrize(
    ("label", "kind", "name"),
    [
        ("variable:helpers.x", InputKind.VARIABLE, "helpers.x"),
        ("file:C:\\data:1.csv", InputKind.FILE, "C:\\data:1.csv"),
        ("sharing:", InputKind.ALIASING, ""),
        ("future:x", InputKind.UNKNOWN, "future:x"),
        ("unknown:x", InputKind.UNKNOWN, "unknown:x"),
        ("file", InputKind.UNKNOWN, "file"),
    ],
)
def test_label_round_trips(label, kind, name):
    key = InputKey.parse(label)
    assert key.kind is kind
    assert key.name == name
    assert key.label == label
    assert type(key.label) is str


@pytest.mark.parametrize(
    ("fields", "label"),
    [
        (inputs.LazyImportInput("x", "a.b", ("c", "d")), "lazy:x a.b c d"),
        (inputs.LazyImportInput("x", "a", ()), "lazy:x a"),
        (inputs.AppendedRangeInput(3, 9, "my log.txt"), "appended:3 9 my log.txt"),
        (inputs.StepVersionInput("fit-1", "ab12", "my fit"), "step:fit-1 ab12 my fit"),
        (inputs.ExpiryInput(12.5, "my fit"), "until:00000000012.500 my fit"),
        (inputs.MigrationInput(2, "ff", "my cell"), "migration:2 ff my cell"),
    ],
)
def test_packed_name_keeps_its_stored_spelling(fields, label):
    assert fields.to_key().label == label
    assert type(fields).from_key(InputKey.parse(label)) == fields


def test_conversion_keeps_order_and_digests():
    stored = {"variable:b": "1", "file:a": "2", "variable:a": "3"}
    parsed = inputs.parse_inputs(stored)
    assert inputs.select_names(InputKind.VARIABLE, parsed) == ["b", "a"]
    assert list(inputs.format_inputs(parsed).items()) == list(stored.items())
    assert inputs.format_keys(inputs.parse_keys(stored)) == list(stored)
