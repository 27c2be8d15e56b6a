import pytest

from nbcheckpoint.autosave.trigger import AutosaveTrigger
from nbcheckpoint.serialization.secrets import SecretRegistry


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", "cell 7"),
        ("import os\n  client = connect('db')", "cell 7 (`client = connect('db')`)"),
        ("first()\nsecond()", "cell 7 (`first()`)"),
        ("client = connect('sk-0123456789')", "cell 7 (`client = connect('…')`)"),
        ("client = " + "1" * 60, f"cell 7 (`client = {'1' * 51}…`)"),
    ],
)
def test_cell_description(source, expected):
    assert AutosaveTrigger("cell 7", source).describe_cell("client", SecretRegistry({})) == expected


def test_checkpointed_cell_records_its_inputs_and_results(notebook):
    notebook.execute("rate = 2")
    checkpoint = notebook.save("x = rate; y = 1")
    trigger = AutosaveTrigger()
    trigger.record_checkpointed_cell([], checkpoint, ("y",))
    assert trigger.input_names == {"rate"}
    assert trigger.checkpoint_by_variable == {"x": checkpoint}
