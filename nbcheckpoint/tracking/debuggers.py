"""Keeps pdb out of this package's frames, so that it stops only where it would in a plain cell."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from nbcheckpoint.serialization.pickle_names import PACKAGE_NAME
from nbcheckpoint.serialization.scopes import is_library_module


def skip_internal_frames(debugger: Any) -> None:
    """Make the `pdb.Pdb` instance `debugger` step over this package and what that calls."""
    if "stop_here" not in vars(debugger):
        debugger.stop_here = partial(_should_stop, debugger.stop_here)


def _should_stop(stop_here: Callable[[FrameType], bool], frame: FrameType) -> bool:
    caller: FrameType | None = frame
    while caller:
        module_name = str(caller.f_globals.get("__name__"))
        if module_name.partition(".")[0] == PACKAGE_NAME:
            return False
        if module_name in sys.modules and not is_library_module(module_name):
            break
        caller = caller.f_back
    return stop_here(frame)
