"""The environment variables that a program or a native library may read."""

import sys
from types import ModuleType

import pytest

from nbcheckpoint.tracking.environment_names import find_notebook_names
from nbcheckpoint.tracking.library_environment import EnvironmentInput


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ("os.environ['ENGINE_MODE'] = 'a'", True),
        ("options = {'ENGINE_MODE': 'a'}; os.environ.update(options)", True),
        ("for key, value in dict(ENGINE_MODE='a').items(): os.environ[key] = value", True),
        ("load_dotenv('engine.env')", True),
        ("print(os.environ['ENGINE_MODE'])", False),
    ],
)
def test_names_that_a_cell_sets(source, is_found, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "engine.env").write_text("ENGINE_MODE=a")
    assert ("ENGINE_MODE" in find_notebook_names([source])) == is_found


def test_names_in_the_nearest_dotenv_file(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("# OLD=1\nexport FIRST=1\nSECOND = 2\n")
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    assert find_notebook_names([]) == {"FIRST", "SECOND"}


def test_native_library_depends_on_the_names_in_its_files(tmp_path, monkeypatch):
    directory = tmp_path / "site-packages" / "engine"
    directory.mkdir(parents=True)
    (directory / "core.so").write_bytes(b"\0SOLVER_MODE\0MODE\0")
    module = ModuleType("engine")
    module.__file__ = str(directory / "__init__.py")
    monkeypatch.setitem(sys.modules, "engine", module)
    environment = {"SOLVER_MODE": "a", "MODE": "b", "OTHER_MODE": "c"}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    notebook = {"_ih": [f"os.environ.update({environment})"]}
    assert EnvironmentInput("*", "engine").format_values(environment, notebook) == "SOLVER_MODE=a"


def test_names_of_a_package_count_before_its_import(tmp_path, monkeypatch):
    (tmp_path / "engine.py").write_text("import os\nos.getenv('SOLVER_MODE')")
    monkeypatch.syspath_prepend(tmp_path)
    notebook = {"_ih": ["os.environ['SOLVER_MODE'] = 'a'"]}
    text = EnvironmentInput("*", "engine").format_values({"SOLVER_MODE": "a"}, notebook)
    assert (text, "engine" in sys.modules) == ("SOLVER_MODE=a", False)


def test_credentials_of_a_program_are_no_inputs():
    environment = dict.fromkeys(["DB_PWD", "DB_PASS", "SERVICE_PAT", "HFTOKEN", "STAGE"], "a")
    notebook = {"_ih": [f"os.environ.update({environment})"]}
    assert EnvironmentInput("*").format_values(environment, notebook) == "STAGE=a"


@pytest.mark.parametrize(
    "item", [EnvironmentInput("A"), EnvironmentInput("*", "", ("A",)), EnvironmentInput("A_*", "a")]
)
def test_key_has_all_fields(item):
    assert EnvironmentInput.from_key(item.to_key()) == item
