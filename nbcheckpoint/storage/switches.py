"""The features that are turned on or off for each notebook. An empty file means on."""

from enum import StrEnum

from nbcheckpoint.storage.filesystem import make_safe_name
from nbcheckpoint.storage.store import Store


class Switch(StrEnum):
    """A feature. Its value names its directory in the store, its command and its REST route."""

    AUTOSAVE = "autosave"
    AUTOCACHE = "autocache"


def is_switch_on(store: Store, notebook: str, switch: Switch) -> bool:
    """Return whether `switch` is on for `notebook` in `store`."""
    return store.get_user_path(switch, make_safe_name(notebook)).exists()


def list_enabled_switches(store: Store, notebook: str) -> list[Switch]:
    """Return the switches that are on for `notebook` in `store`."""
    return [switch for switch in Switch if is_switch_on(store, notebook, switch)]


def set_switch(store: Store, notebook: str, switch: Switch, is_enabled: bool) -> None:
    """Store whether `switch` `is_enabled` for `notebook`."""
    if is_enabled:
        (store.ensure_user_directory(switch) / make_safe_name(notebook)).touch()
    else:
        store.get_user_path(switch, make_safe_name(notebook)).unlink(missing_ok=True)
