import errno
import socket

import pytest

from nbcheckpoint.cache.save import describe_save_error, describe_unmatched_options, save_values
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.storage.manifest import CheckpointKind

SECRET = "sk-3f9a1c77b2e04d5aa0c1"


def test_the_manifest_lists_inputs_variables_and_skipped_names(notebook):
    notebook.execute("x = 1; verbose = True")
    source = "y = x + verbose; model = [1]"
    manifest = notebook.save(source, ignore=("verbose",), skip=("model", "absent")).manifest
    assert manifest.variables_read == ["x"]
    assert manifest.ignored_inputs == ["variable:verbose"]
    assert [variable["name"] for variable in manifest.variables] == ["y"]
    assert manifest.skipped == ["model"]


def test_loop_variables_are_listed_last(notebook):
    request = notebook.make_request("index = 1; total = 2")
    request.loop_variables = ["index"]
    variables = notebook.capture(request).capture.variables
    assert [variable["name"] for variable in variables] == ["total", "index"]


def test_no_file_holds_a_secret_from_the_code_or_the_outputs(notebook, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", SECRET)
    output = {"output_type": "stream", "name": "stdout", "text": SECRET}
    checkpoint = notebook.save(f"y = len({SECRET!r})", outputs=[output])
    assert checkpoint.kind is CheckpointKind.CELL
    assert "[secret " in checkpoint.manifest.code
    assert not any(SECRET.encode() in path.read_bytes() for path in checkpoint.file_paths)


def test_unmatched_options_get_suggestions(notebook):
    notebook.execute("verbose = True")
    request = notebook.make_request("model = verbose", ignore=("verbos",), skip=("modl",))
    assert describe_unmatched_options(request, notebook.capture(request).manifest) == (
        "--ignore verbos matched nothing. Did you mean 'verbose'? "
        "--skip modl matched nothing. Did you mean 'model'?"
    )


def test_an_unsavable_value_blocks_only_itself(notebook):
    with socket.socket() as handle:
        values = {"handle": handle, "count": 1}
        saved = save_values(notebook.context, "run", values, CheckpointKind.VALUES)
        assert list(saved.unsaved) == ["handle"]
        with pytest.raises(CheckpointError, match="Nothing was saved as 'run': `handle`"):
            save_values(notebook.context, "run", {"handle": handle}, CheckpointKind.VALUES)


def test_a_full_disk_is_described_with_a_remedy(notebook):
    description = describe_save_error(OSError(errno.ENOSPC, "No space left"), notebook.store)
    assert description.startswith(f"No space left. Free space in {notebook.store.root}")
    assert describe_save_error(KeyboardInterrupt(), notebook.store) == "it was interrupted."
