"""Settings from the environment and from pyproject.toml."""

import os

import pytest

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.remote.sync import open_store
from nbcheckpoint.settings import Settings, get_boolean_setting, read_settings


@pytest.fixture(autouse=True)
def clear_setting_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("NBCHECKPOINT_")]:
        monkeypatch.delenv(name)


def write_pyproject(directory, *lines):
    (directory / "pyproject.toml").write_text("\n".join(["[tool.nbcheckpoint]", *lines]), "utf-8")


def test_store_has_default_settings(tmp_path):
    store = open_store(tmp_path)
    assert store.root == tmp_path / ".nbcheckpoint"
    assert store.settings == Settings(store.root, "", 10**10, None)


def test_project_settings_apply_to_subdirectories(tmp_path):
    write_pyproject(
        tmp_path,
        'dir = "mes résultats"',
        'REMOTE = "../copy"',
        'max-size = "20 gib"',
        'max_age = "7 days"',
    )
    subdirectory = tmp_path / "a" / "b"
    subdirectory.mkdir(parents=True)
    (subdirectory / "pyproject.toml").write_text("[project]\ndependencies = ['nbcheckpoint'")
    expected = tmp_path / "mes résultats", str(tmp_path.parent / "copy"), 20 << 30, 7 * 86400
    assert read_settings(subdirectory) == read_settings(tmp_path) == Settings(*expected)


def test_path_expands_variables_and_rejects_escape_sequences(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path / "fast"))
    write_pyproject(tmp_path, 'dir = "$SCRATCH/store"')
    assert read_settings(tmp_path).store_directory == tmp_path / "fast" / "store"
    write_pyproject(tmp_path, r'dir = "D:\temp"')
    with pytest.raises(CheckpointError, match="Use single quotes"):
        read_settings(tmp_path)


def test_variable_takes_precedence_and_changes_apply_immediately(tmp_path, monkeypatch):
    write_pyproject(
        tmp_path, 'max_size = "1GB"', 'max_age = "1d"', 'remote = "redis://:hunter2@localhost"'
    )
    assert read_settings(tmp_path).remote == "redis://:hunter2@localhost"
    assert "hunter2" not in repr(open_store(tmp_path))
    for name, value in {"MAX_SIZE": "2gb", "MAX_AGE": "none", "REMOTE": "none"}.items():
        monkeypatch.setenv(f"NBCHECKPOINT_{name}", value)
    assert read_settings(tmp_path) == Settings(tmp_path / ".nbcheckpoint", "", 2 * 10**9)
    write_pyproject(tmp_path, 'dir = "elsewhere"')
    assert read_settings(tmp_path).store_directory == tmp_path / "elsewhere"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            'maxsize = "1GB"',
            r"`maxsize` in .*pyproject.toml is not a setting. Did you mean 'max_size'",
        ),
        (
            'colour = "red"',
            "The settings are dir, remote, max_size, max_age, cache_calls, "
            "autocache_min_duration and status",
        ),
        ('secret = "hunter2"', "Set NBCHECKPOINT_SECRET instead"),
        ("max_size = 20", "`max_size` in .* '20' is not a size"),
        ("max_age = 7", "'7' is not a duration"),
        ("dir = ['a']", "is not a string"),
        ("dir = ", "cannot be read"),
    ],
)
def test_invalid_line_is_reported(tmp_path, line, message):
    write_pyproject(tmp_path, line)
    with pytest.raises(CheckpointError, match=message):
        read_settings(tmp_path)


def test_misspelled_variable_is_reported(tmp_path, monkeypatch):
    read_settings(tmp_path)
    monkeypatch.setenv("NBCHECKPOINT_PORT_80_TCP", "1")
    with pytest.warns(UserWarning, match="NBCHECKPOINT_PORT_80_TCP is not a setting"):
        read_settings(tmp_path)
    monkeypatch.delenv("NBCHECKPOINT_PORT_80_TCP")
    read_settings(tmp_path)
    monkeypatch.setenv("NBCHECKPOINT_FORCE", "0")
    monkeypatch.setenv("NBCHECKPOINT_MAXSIZE", "1GB")
    with pytest.raises(CheckpointError, match=r"MAXSIZE is not .* NBCHECKPOINT_MAX_SIZE"):
        read_settings(tmp_path)


def test_stores_that_share_a_remote_get_separate_subdirectories(tmp_path):
    write_pyproject(tmp_path, 'remote = "s3://bucket"')
    assert read_settings(tmp_path).remote_subdirectory == ""
    assert read_settings(tmp_path / "a" / "b").remote_subdirectory == "a/b"


def test_boolean_setting(monkeypatch):
    assert get_boolean_setting("FORCE") is False
    monkeypatch.setenv("NBCHECKPOINT_FORCE", " Yes ")
    assert get_boolean_setting("FORCE") is True
    monkeypatch.setenv("NBCHECKPOINT_FORCE", "maybe")
    with pytest.raises(CheckpointError, match="NBCHECKPOINT_FORCE is 'maybe'"):
        get_boolean_setting("FORCE")
