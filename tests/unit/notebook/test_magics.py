import pytest
from IPython.core.completer import CompletionContext

from nbcheckpoint.notebook.magics import CheckpointMagics


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("%checkpoints res", ["restore"]),
        ("%checkpoints show m", ['"my fit"']),
        ("%%checkpoint fit --fo", ["--force"]),
        ("%%checkpoint --ignore m", []),
        ("print(m", []),
    ],
)
def test_completion(session, run_cell, line, expected):
    run_cell("%%checkpoint my fit\nx = 1")
    context = CompletionContext(line.split()[-1], line, len(line), 0, None)
    completions = CheckpointMagics(session).complete_line(context)["completions"]
    assert [completion.text for completion in completions] == expected
