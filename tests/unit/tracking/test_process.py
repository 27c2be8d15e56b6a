import ntpath
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from nbcheckpoint.tracking import process
from nbcheckpoint.tracking.process import InitialProcessState, ProcessEffects, SysPathChange


def test_effects_keep_their_stored_field_names():
    stored = {
        "environment": {"A": None},
        "folder": "data",
        "path": {"before": ["a"], "after": [], "removed": ["b"]},
        "reload": ["helpers"],
        "random": {"random": [1]},
    }
    effects = ProcessEffects.from_json(stored)
    assert effects.working_directory == "data"
    assert effects.to_json() == stored
    assert ProcessEffects.from_json({}).to_json() == {}


def test_effects_are_the_difference_from_the_initial_state(monkeypatch):
    monkeypatch.setattr(sys, "path", ["a", "b", "c"])
    monkeypatch.setenv("DELETED_NAME", "1")
    initial = InitialProcessState.capture()
    assert initial.is_unchanged()
    assert initial.compute_effects(".") == ProcessEffects()
    monkeypatch.delenv("DELETED_NAME")
    sys.path[:] = ["first", "a", "b", "last"]
    assert not initial.is_unchanged()
    expected = ProcessEffects(
        {"DELETED_NAME": None}, "data", SysPathChange(["first"], ["last"], ["c"])
    )
    assert initial.compute_effects("data") == expected


def test_temporary_effects_are_rolled_back(tmp_path):
    Path("data").mkdir()
    sys_path = list(sys.path)
    effects = ProcessEffects({"NEW_NAME": "1"}, "data", SysPathChange(before=["first"]))
    with process.apply_effects_temporarily(effects):
        assert (os.environ["NEW_NAME"], Path.cwd().name, sys.path[0]) == ("1", "data", "first")
    assert "NEW_NAME" not in os.environ
    assert (Path.cwd(), sys.path) == (tmp_path, sys_path)


def test_set_of_environment_names_excludes_jupyter_variables():
    assert process.get_environment_value({"B": "", "JPY_PID": "", "A": ""}, "*") == "A B"


def test_sys_path_entry_may_be_on_another_windows_drive(monkeypatch):
    monkeypatch.setattr(process, "os", SimpleNamespace(path=ntpath, sep="\\"))
    digest = process.compute_sys_path_digest([r"D:\lib", r"C:\old\src"], r"C:\old")
    assert digest == process.compute_sys_path_digest([r"D:\lib", r"C:\new\src"], r"C:\new")
    assert digest != process.compute_sys_path_digest([r"E:\lib", r"C:\old\src"], r"C:\old")
