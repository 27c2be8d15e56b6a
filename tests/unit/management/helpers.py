"""Functions that fill and select the store of the working directory without a kernel."""

from nbcheckpoint.management.operations import CommandScope
from nbcheckpoint.storage.writer import CheckpointData
from tests.unit.storage.factories import NOTEBOOK, open_store, save_checkpoint


def get_scope(notebook=NOTEBOOK):
    return CommandScope(open_store(), notebook)


def save_version(name, notebook=NOTEBOOK, files=None, **fields):
    """Write a checkpoint of `notebook` with `files`, or else with random bytes."""
    data = CheckpointData(files) if files else None
    return save_checkpoint(name, notebook=notebook, data=data, **fields)
