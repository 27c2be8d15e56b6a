"""Loads the extension in a kernel that lacks it, when autosave or autocache is turned on.

A request from the sidebar waits behind all queued cells, so the kernel checks the switches itself.
"""

from contextlib import suppress

from IPython.core.interactiveshell import InteractiveShell

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.notebook.location import get_location
from nbcheckpoint.settings import get_boolean_setting
from nbcheckpoint.storage.switches import Switch, list_enabled_switches
lazy from nbcheckpoint.notebook.session import get_session

_EXTENSION_NAME = "nbcheckpoint"
_SHELL_META_KEY = "nbcheckpoint_standby"


def is_extension_loaded(shell: InteractiveShell) -> bool:
    """Return whether `shell` has the magics."""
    return _EXTENSION_NAME in shell.meta


def load_extension(shell: InteractiveShell) -> None:
    """Load the extension in `shell` on behalf of the sidebar, unless it is loaded."""
    if not is_extension_loaded(shell):
        shell.run_line_magic("load_ext", _EXTENSION_NAME)
        # Otherwise the notebook's own `%load_ext` would print "already loaded" after each restart.
        assert shell.extension_manager
        shell.extension_manager.loaded.discard(_EXTENSION_NAME)


def apply_switches(shell: InteractiveShell) -> list[Switch]:
    """Load the extension if a switch is on, and autosave. Return the switches that are on."""
    if get_boolean_setting("DISABLE"):
        return []
    switches = list_enabled_switches(*get_location(shell).open_notebook())
    if switches:
        load_extension(shell)
    if Switch.AUTOSAVE in switches:
        autosave = get_session(shell).autosave
        autosave.apply_setting()
        autosave.save_now()
    return switches


def apply_environment() -> None:
    """Load the extension in a shell that is starting, if `NBCHECKPOINT_AUTOCACHE` is on."""
    if get_boolean_setting("AUTOCACHE") and not get_boolean_setting("DISABLE"):
        load_extension(InteractiveShell.instance())


def watch_switches(shell: InteractiveShell) -> None:
    """Check the switches after each cell of `shell`, until the extension is loaded."""

    def check_setting(_result: object) -> None:
        if is_extension_loaded(shell):
            shell.events.unregister("post_run_cell", check_setting)
            return
        with suppress(CheckpointError, OSError):  # The sidebar reports an invalid setting.
            get_location(shell).follow_moves()
            apply_switches(shell)

    if not shell.meta.get(_SHELL_META_KEY):
        shell.meta[_SHELL_META_KEY] = True
        shell.events.register("post_run_cell", check_setting)
