"""Checkpoints for Jupyter cells: lose the kernel, keep the work, never get a stale result.

In a notebook, run `%load_ext nbcheckpoint` and start a cell with `%%checkpoint`. In notebooks and
scripts, `step`, `map` and `Pipeline` cache function calls, and `save` and `load` store values.
"""

# A first `save` from an exit handler needs this module, which cannot be imported at that time.
import concurrent.futures.thread  # noqa: F401
import sys

from nbcheckpoint.errors import CheckpointError, CheckpointPaused, RequirementFailed

# These are lazy, so that the command line and the server load neither IPython nor pickle.
lazy from nbcheckpoint.api import load, migration, save, spend, step
lazy from nbcheckpoint.api import map as map
lazy from nbcheckpoint.notebook.extension import load_ipython_extension, unload_ipython_extension
lazy from nbcheckpoint.serialization.user_adapters import register_adapter
lazy from nbcheckpoint.steps.pipeline import Pipeline, PipelineError
lazy from nbcheckpoint.tracking.setter_calls import watch_libraries as _watch_libraries

# isort: split
# Stored steps and decorators refer to these names, since `serialization` cannot import them.
lazy from nbcheckpoint.api import _register_migration_function  # noqa: F401
lazy from nbcheckpoint.steps.controls import _invalidate_call, _is_call_cached  # noqa: F401
lazy from nbcheckpoint.steps.invocation import create_step_wrapper as _create_step_wrapper  # noqa: F401

# `map` is omitted, or `from nbcheckpoint import *` would shadow the builtin.
__all__ = [
    "CheckpointError",
    "CheckpointPaused",
    "Pipeline",
    "PipelineError",
    "RequirementFailed",
    "load",
    "load_ipython_extension",
    "migration",
    "register_adapter",
    "save",
    "spend",
    "step",
    "unload_ipython_extension",
]


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    """Return the modules that Jupyter Server loads as extensions."""
    return [{"module": "nbcheckpoint.server.extension"}]


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    """Return the directory that `jupyter labextension develop` links to in a clone."""
    return [{"src": "../labextension/bundle", "dest": "nbcheckpoint"}]


def _is_imported_by_script() -> bool:
    """Return whether the program is a user's script, and not an installed tool or a worker."""
    path = getattr(sys.modules["__main__"], "__file__", None) or ""
    is_installed = "-packages" in path or path.startswith(sys.base_prefix + "/lib")
    return (
        path.endswith(".py") and not is_installed and sys.modules["__main__"].__name__ == "__main__"
    )


# A script may configure a library before it defines its first step.
if _is_imported_by_script():
    _watch_libraries(vars(sys.modules["__main__"]))
