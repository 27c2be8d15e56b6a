"""Recognizes the numbers that libraries draw from `random` while they are imported, as rich does.

If the generator is unseeded, such a draw does not make the code that imports the library random.
"""

import random
from collections import deque
from collections.abc import Mapping
from typing import Any

from nbcheckpoint.tracking.library_baselines import is_importing_library

_MAX_IMPORT_COUNT = 8
_get_state = random.getstate  # A hook on the attribute would report an inspection.

_transitions = deque[tuple[Any, Any]](maxlen=_MAX_IMPORT_COUNT)  # the state before and after
_pending_states: dict[int, Any] = {}  # by the id of the spec of each outermost import


def record_import_start(variables: Mapping[str, Any]) -> None:
    """Handle the start of the import that has these local `variables`, before other observers."""
    if not is_importing_library():
        _pending_states[id(variables["spec"])] = _get_state()


def record_import_end(variables: Mapping[str, Any]) -> None:
    """Handle the end of the import that has these local `variables`, before other observers."""
    old_state = _pending_states.pop(id(variables["spec"]), None)
    if old_state and is_importing_library():
        new_state = _get_state()
        if new_state != old_state:
            _transitions.append((old_state, new_state))


def skip_import_draws(state: Any) -> Any:
    """Return the state into which the imports of libraries alone have turned `state`."""
    for old_state, new_state in _transitions.copy():
        if state == old_state:
            state = new_state
    return state
