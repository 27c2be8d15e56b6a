"""Which notebooks and rows the server exposes."""

import json

import pytest

from nbcheckpoint.server.handlers import NotServedError, ServedNotebook
from tests.unit.management.helpers import save_version
from tests.unit.storage.factories import get_presence, open_store


@pytest.fixture
def root_directory(tmp_path, monkeypatch):
    """A server root, whose store is shared with a notebook outside it."""
    root = tmp_path / "root"
    root.mkdir()
    for path in (root / "a.ipynb", root / ".hidden.ipynb", tmp_path / "outside.ipynb"):
        path.touch()
    monkeypatch.chdir(root)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setenv("NBCHECKPOINT_DIR", str(tmp_path / "store"))
    return root


@pytest.mark.parametrize("api_path", ["../outside.ipynb", "missing.ipynb", ".hidden.ipynb", ""])
def test_path_is_not_served(root_directory, api_path):
    with pytest.raises(NotServedError):
        ServedNotebook.from_api_path(str(root_directory), api_path, allow_hidden=False)


def test_hidden_file_is_served_if_the_server_allows_it(root_directory):
    notebook = ServedNotebook.from_api_path(str(root_directory), ".hidden.ipynb", allow_hidden=True)
    assert notebook.path == root_directory / ".hidden.ipynb"


def test_rows_from_outside_the_root_are_neither_listed_nor_cleaned(root_directory):
    inside_name = open_store().get_notebook_name(root_directory / "a.ipynb")
    outside_name = open_store().get_notebook_name(root_directory.parent / "outside.ipynb")
    inside_old, _ = (save_version("inside", inside_name) for _ in range(2))
    outside_old, _ = (save_version("outside", outside_name) for _ in range(2))
    notebook = ServedNotebook.from_api_path(str(root_directory), "a.ipynb", allow_hidden=False)

    assert [row["name"] for row in json.loads(notebook.encode_listing())["rows"]] == ["inside"]
    assert notebook.plan_cleaning()["ids"] == [inside_old.id]
    notebook.clean_versions({inside_old.id, outside_old.id})
    assert get_presence(inside_old, outside_old) == [False, True]
    with pytest.raises(NotServedError):
        notebook.get_scope(outside_name)
