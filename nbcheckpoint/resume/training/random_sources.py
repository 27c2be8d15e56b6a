"""The random generators of a data loader or a splitter: the global ones, and its own."""

from collections.abc import Iterable
from typing import Any

from nbcheckpoint.serialization.adapter import Patch, RandomGeneratorAdapter, apply_patches
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.containers import ATOMIC_TYPES, has_exact_type
from nbcheckpoint.serialization.pickler import is_definition
from nbcheckpoint.tracking.hooks import is_instance_by_name, suspend_tracking
from nbcheckpoint.tracking.random_state import RandomStates, get_random_states, set_random_states

# The states of the global generators, and a patch for each of the others. Snapshots pickle it.
type GeneratorStates = tuple[RandomStates, list[Patch]]

_MAX_COMPONENT_COUNT = 1000
_MAX_CONTAINER_LENGTH = 32  # A longer container is taken to hold data.


class RandomSources:
    """The global generators, and the generator objects among `components`."""

    def __init__(self, components: Iterable[Any]) -> None:
        self._generators = list(filter(is_random_generator, components))

    def capture_states(self) -> GeneratorStates:
        """Return the current states of all generators."""
        with suspend_tracking():
            patches = [
                get_adapter(type(generator)).make_restore_patch(generator)
                for generator in self._generators
            ]
            return get_random_states(), patches


def is_random_generator(obj: Any) -> bool:
    """Return whether `obj` holds the state of a random generator."""
    return isinstance(get_adapter(type(obj)), RandomGeneratorAdapter)


def restore_generators(states: GeneratorStates) -> None:
    """Set the generators to `states`, which `RandomSources.capture_states` returned."""
    global_states, patches = states
    with suspend_tracking():
        apply_patches(patches)
        set_random_states(global_states)


def list_components(root: Any) -> list[Any]:
    """Return the objects that `root` holds in attributes and short containers, nearest first.

    This is much cheaper than an object graph, which would hash the data.
    """
    components = [root]
    identities = {id(root)}
    for component in components:  # The list grows.
        if len(components) >= _MAX_COMPONENT_COUNT:
            break
        for child in _list_children(component):
            if not has_exact_type(child, ATOMIC_TYPES) and id(child) not in identities:
                identities.add(id(child))
                components.append(child)
    return components


def _list_children(obj: Any) -> Iterable[Any]:
    if has_exact_type(obj, (dict, list, tuple)):
        items = obj.values() if type(obj) is dict else obj
        return items if len(obj) <= _MAX_CONTAINER_LENGTH else ()
    if is_instance_by_name(obj, "numpy.random", "Generator"):
        return [obj.bit_generator]
    if is_definition(obj):
        return ()
    try:
        return list(object.__getattribute__(obj, "__dict__").values())
    except AttributeError:
        return ()
