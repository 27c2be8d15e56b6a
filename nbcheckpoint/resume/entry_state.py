"""The state of the variables at the start of a statement, recorded so that it can be restored."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from nbcheckpoint.errors import USER_CODE_ERRORS, UnsupportedObjectError
from nbcheckpoint.resume.dataframe_memory import find_shared_memory, list_block_arrays, reads_arrays
from nbcheckpoint.serialization.adapter import (
    Adapter,
    Patch,
    UnkeyedAttributesAdapter,
    apply_patches,
)
from nbcheckpoint.serialization.adapters.iterator_state import find_iterator_adapter
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.bytecode import AttributePath
from nbcheckpoint.serialization.pickle_protocol import has_only_attributes, reduce_object
from nbcheckpoint.serialization.reconstructors import set_class_and_attributes
from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.tracking.hooks import unwrap_hooked
from nbcheckpoint.tracking.random_state import (
    RandomStates,
    get_random_states,
    select_changed_states,
    set_random_states,
)
from nbcheckpoint.tracking.reachability import build_reachable_graphs


class VariableRollback(NamedTuple):
    """The changes that return variables to an earlier state. Snapshots pickle it as a tuple."""

    patches: list[Patch]
    bindings: dict[str, Any]  # variable name -> its earlier value
    shared_memory: tuple[Any, ...] = ()  # the fields of a `SharedMemory` for each patched frame

    @property
    def is_empty(self) -> bool:
        """Whether the variables already are in that state."""
        return not self.patches and not self.bindings

    def apply(self, scopes: Scopes, random_states: RandomStates) -> None:
        """Roll back the variables in `scopes`, and set the global generators to `random_states`."""
        apply_patches(self.patches)
        for variable_name, value in self.bindings.items():
            scopes.set_value(variable_name, value)
        set_random_states(random_states)


class EntryState:
    """The current state of all variables that are reachable from `paths`.

    Plain containers need no copy, since their graphs record their items. Other objects are copied
    if their adapter asks for it, as it does for a random generator or a data frame.

    Args:
        paths: What the statement reads.
        scopes: The namespaces of the variables.
        secrets: The secrets to mask in fingerprints.
        get_source_paths: Returns what the statements that assign a variable read. It is used for
            a variable whose state is unreadable, such as a generator, which would be recreated.

    Attributes:
        random_states: The states of the global generators.
    """

    def __init__(
        self,
        paths: Iterable[AttributePath],
        scopes: Scopes,
        secrets: SecretRegistry,
        get_source_paths: Callable[[str], Iterable[AttributePath]],
    ) -> None:
        self.random_states = get_random_states()
        self._scopes = scopes
        self._graphs = build_reachable_graphs(paths, scopes, secrets, get_source_paths)
        self._restore_patches = {
            id(node): adapter.make_restore_patch(node)
            for graph in self._graphs.values()
            for node, adapter in graph.list_adapted_nodes()
            if adapter.should_copy_at_loop_entry(node is graph.root)
        }
        self._attribute_patches = {
            id(node): patch
            for graph in self._graphs.values()
            for node, _ in graph.list_adapted_nodes()
            if (patch := make_attribute_patch(node))
        }
        self._frame_arrays = {
            id(graph.root): arrays
            for graph in self._graphs.values()
            if id(graph.root) in self._restore_patches and (arrays := list_block_arrays(graph.root))
        }

    def make_rollback(self, excluded_variables: Collection[str] = ()) -> VariableRollback:
        """Return the changes that restore the recorded state, except for `excluded_variables`.

        Raises:
            UnsupportedObjectError: An object was mutated, and only its digest was recorded.
        """
        patches = {}
        bindings = {}
        for variable_name, graph in self._graphs.items():
            if graph.unreadable_reason or variable_name in excluded_variables:
                continue
            if unwrap_hooked(self._scopes.get_value(variable_name)) is not graph.root:
                bindings[variable_name] = graph.root
            for mutation in graph.find_mutations():
                patch = self._restore_patches.get(id(mutation.node)) or mutation.make_undo_patch()
                if not patch and _has_attributes_as_state(mutation.node):
                    patch = self._attribute_patches.get(id(mutation.node))
                if not patch:
                    raise UnsupportedObjectError(
                        f"the loop changes `{variable_name}`, which its items come from"
                    )
                patches[id(mutation.node)] = patch
        shared_memory = tuple(
            tuple(find_shared_memory(target, self._frame_arrays[identity]))
            for identity, (_, target, _) in patches.items()
            if identity in self._frame_arrays
        )
        return VariableRollback(list(patches.values()), bindings, shared_memory)

    def has_object(self, obj: Any) -> bool:
        """Return whether `obj` was part of a variable, so that a snapshot saves its changes."""
        return any(graph.get_node_index(obj) is not None for graph in self._graphs.values())

    def has_iterators(self) -> bool:
        """Return whether a variable holds a file, or an iterator whose state is not recorded."""
        return any(
            graph.unreadable_reason
            or any(find_iterator_adapter(type(node)) for node, _ in graph.list_adapted_nodes())
            for graph in self._graphs.values()
        )

    def is_frame_read_by(self, iterator: Any) -> bool:
        """Return whether `iterator` takes its items from the memory of a recorded pandas frame."""
        return reads_arrays(iterator, chain.from_iterable(self._frame_arrays.values()))

    def has_changed_variables(self) -> bool:
        """Return whether a variable was rebound or mutated since the state was recorded."""
        try:
            return not self.make_rollback().is_empty
        except UnsupportedObjectError:
            return True

    def has_changed_random_states(self) -> bool:
        """Return whether a global generator was used or seeded since the state was recorded."""
        return bool(select_changed_states(self.random_states))


def make_attribute_patch(obj: Any) -> Patch | None:
    """Return a patch that restores the current attributes of `obj`, if it has no other state.

    This applies to a class with its own pickle methods, whose graph records only a digest.
    """
    cls: Any = type(obj)
    is_pickled = type(get_adapter(cls)) in (Adapter, UnkeyedAttributesAdapter)
    if is_pickled and has_only_attributes(cls) and hasattr(obj, "__dict__"):
        return set_class_and_attributes, obj, (cls, dict(vars(obj)))
    return None


def _has_attributes_as_state(obj: Any) -> bool:
    """Return whether `obj` is pickled as its own attributes, so that each of them is tracked."""
    with suppress(*USER_CODE_ERRORS):
        reduction: Any = reduce_object(obj)
        state = reduction.state
        return all(state[name] is value for name, value in vars(obj).items())
    return False
