"""Variables are resolved by name, and modules are classified as local or library code."""

import json
import sys
from types import ModuleType

import pytest

from nbcheckpoint.serialization import scopes
from nbcheckpoint.serialization.scopes import CALL_SCOPE, NOTEBOOK_SCOPE, UNBOUND, Scopes


@pytest.fixture
def local_module(tmp_path, monkeypatch):
    module = ModuleType("package.helpers")
    module.__file__ = str(tmp_path / "lib" / "package" / "helpers.py")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    return module


@pytest.mark.parametrize("scope", [NOTEBOOK_SCOPE, CALL_SCOPE, "package.helpers"])
def test_variable_is_assigned_and_deleted(local_module, scope):
    variables = Scopes({})
    variable_name = scopes.make_variable_name(scope, "x")
    assert scopes.split_variable_name(variable_name) == (scope, "x")
    variables.set_value(variable_name, 1)
    assert variables.get_value(variable_name) == variables.get_namespace(scope)["x"] == 1
    variables.set_value(variable_name, UNBOUND)
    assert variables.get_value(variable_name) is UNBOUND


def test_only_the_users_names_are_listed():
    variables = Scopes({"x": 1, "Out": 2, "__doc__": 3, "<result>": 4, 5: 6}, "Out".__eq__)
    assert variables.list_names(NOTEBOOK_SCOPE) == ["x"]


def test_modules_are_classified(local_module):
    assert scopes.is_local_module(local_module)
    assert not scopes.is_local_module(json)
    names = [
        "json",
        "pytest",
        scopes.__name__,
        local_module.__name__,
        NOTEBOOK_SCOPE,
        "absent",
        None,
    ]
    assert list(filter(scopes.is_library_module, names)) == names[:3]


def test_local_modules_are_listed_again_after_one_is_replaced(local_module, monkeypatch):
    assert local_module.__file__ in scopes.list_local_module_files()
    replacement = ModuleType(local_module.__name__)
    replacement.__file__ = local_module.__file__
    monkeypatch.setitem(sys.modules, local_module.__name__, replacement)
    modules = scopes.list_local_modules()
    assert (replacement in modules, local_module in modules, json in modules) == (
        True,
        False,
        False,
    )


def test_search_root_is_relative_to_the_working_directory(local_module):
    assert scopes.get_search_root(local_module.__name__) == "lib"
    assert scopes.get_search_root("json") is None


def test_module_is_found_by_its_own_globals(local_module):
    assert scopes.find_module(vars(local_module)) is local_module
    assert scopes.find_module(dict(vars(local_module))) is None
