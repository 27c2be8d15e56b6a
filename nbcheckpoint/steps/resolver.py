"""The current digests of a call's inputs, with object graphs that consecutive calls can reuse."""

import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

import xxhash

from nbcheckpoint._cpython import get_warning_filters
from nbcheckpoint.cache.context import ExecutionContext
from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.serialization.adapter import DependencyKind
from nbcheckpoint.serialization.bytecode import NameReference
from nbcheckpoint.serialization.containers import ATOMIC_TYPES, flatten_tree
from nbcheckpoint.serialization.identity_index import get_identity
from nbcheckpoint.serialization.mutations import NodeHasher
from nbcheckpoint.serialization.object_graph import ObjectGraph, locate_parents
from nbcheckpoint.serialization.parts import Part, select_parts
from nbcheckpoint.serialization.retries import InputGraph
from nbcheckpoint.serialization.scopes import (
    CALL_SCOPE,
    FUNCTION_ARGUMENT,
    UNBOUND,
    Namespace,
    Scopes,
    is_library_module,
    make_variable_name,
)
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.steps.argument_parts import (
    ParameterPaths,
    Projection,
    create_projection,
    get_parameter_paths,
)
from nbcheckpoint.steps.enclosing_blocks import find_observed_warning_log
from nbcheckpoint.tracking.files.digests import FileDigests
from nbcheckpoint.tracking.inputs import InputKey, Inputs
from nbcheckpoint.tracking.providers import is_variable_ignored
from nbcheckpoint.tracking.resolver import InputResolver

# An input that is traversed faster than this is checked for mutations after every item.
_MIN_SHARED_TRAVERSAL_SECONDS = 0.0005
# The fraction of a map's duration that checks of the shared inputs may take.
_CHECK_TIME_FRACTION = 0.02


# An argument's variable name is this prefix and its parameter name.
ARGUMENT_PREFIX = make_variable_name(CALL_SCOPE, "")
FUNCTION_VARIABLE = ARGUMENT_PREFIX + FUNCTION_ARGUMENT

# Graphs that have a shallow state. The key is the id of the root, or for a varying argument its
# variable name.
type GraphCache = dict[int | str, ObjectGraph]


class InstanceGraph(InputGraph):
    """A graph that stops at the user's named classes, and reports them as variables that are read.

    Traversing a class takes ten times as long as traversing a small instance. As a variable, the
    class is traversed once for many calls.
    """

    def __init__(self, root: Any, scopes: Scopes, secrets: SecretRegistry) -> None:
        self._scopes = scopes
        self._classes_by_variable: dict[str, type] = {}
        super().__init__(root, secrets)

    def is_shallow_state_unchanged(self) -> bool:
        """Also check each class's variable, since instances keep a class that is redefined."""
        for variable_name, cls in self._classes_by_variable.items():
            if self._scopes.get_value(variable_name) is not cls:
                return False
        return super().is_shallow_state_unchanged()

    def _visit_group(self, cls: type, group: list[Any]) -> list[Any]:
        if issubclass(cls, type):
            identities = list(map(get_identity, group))
            name_by_identity = {
                identity: self._record_class_variable(member)
                for identity, member in dict(zip(identities, group, strict=True)).items()
            }
            names = list(map(name_by_identity.__getitem__, identities))
            self._hasher.update(repr(names).encode())
            group = [member for member, name in zip(group, names, strict=True) if not name]
        return super()._visit_group(cls, group) if group else []

    def _record_class_variable(self, cls: type) -> str:
        """Record a read of the variable that names `cls`, and return the variable's name.

        The name is empty if there is no such variable, so that `cls` must be traversed.
        """
        scope = str(cls.__module__)
        variable_name = make_variable_name(scope, cls.__name__)
        if (
            cls is self.root
            or is_library_module(scope)
            or self._scopes.get_value(variable_name) is not cls
        ):
            return ""
        self._classes_by_variable[variable_name] = cls
        self._add_dependency(DependencyKind.READ, NameReference(scope, (cls.__name__,)))
        return variable_name


class SharedInputs:
    """The graphs of the large inputs that all items of a `map` have in common.

    Each input is traversed once. It is checked for mutations after the first item that uses it,
    and is *verified* if it has none. Later items get a copy of its graph that reports no mutation,
    and `find_invalid_calls` checks the original periodically and at the end.

    Attributes:
        unchecked_call_keys: The calls that used a verified input since the last check.
        projections: The last projection of each constant argument, by parameter name.
    """

    def __init__(self) -> None:
        self.unchecked_call_keys: list[bytes] = []
        self.projections: dict[str, Projection] = {}
        self._graphs: dict[int, ObjectGraph] = {}  # by the id of the root
        self._verified_copies: dict[int, ObjectGraph] = {}  # by the id of the root
        self._was_mutated = False
        self._traversal_seconds = 0.0
        self._last_check_time = time.perf_counter()
        self._lock = threading.Lock()

    def get_graph(self, value: Any) -> ObjectGraph | None:
        """Return the graph of `value`, or None if it is not a shared input."""
        return self._verified_copies.get(id(value)) or self._graphs.get(id(value))

    def add_if_expensive(self, graph: ObjectGraph, traversal_seconds: float) -> None:
        """Share `graph` among the items if `traversal_seconds` is too long to repeat for each."""
        is_expensive = traversal_seconds >= _MIN_SHARED_TRAVERSAL_SECONDS
        if is_expensive and not graph.unreadable_reason and not self._was_mutated:
            self._graphs[id(graph.root)] = graph
            self._traversal_seconds += traversal_seconds

    def record_call(
        self, call_key: bytes | None, graphs: Iterable[ObjectGraph], *, has_mutated_inputs: bool
    ) -> None:
        """Record that a call has finished.

        Args:
            call_key: The key under which the call is stored, or None if this process stores none.
            graphs: The graphs of the call's inputs.
            has_mutated_inputs: Whether the call may have mutated any of them.
        """
        with self._lock:
            shared_graphs = [graph for graph in graphs if id(graph.root) in self._graphs]
            if call_key is not None and any(
                self._verified_copies.get(id(graph.root)) is graph for graph in shared_graphs
            ):
                self.unchecked_call_keys.append(call_key)
            for graph in shared_graphs:
                if id(graph.root) in self._verified_copies:
                    continue
                if has_mutated_inputs:
                    self._graphs.pop(id(graph.root), None)
                else:
                    self._verified_copies[id(graph.root)] = graph.copy_without_tracking()

    def discard_unverified_graphs(self) -> None:
        """Discard the unverified graphs, whose inputs a hit or a failed call may have mutated."""
        with self._lock:
            self._graphs = {root_id: self._graphs[root_id] for root_id in self._verified_copies}

    def is_check_due(self) -> bool:
        """Return whether there are unchecked calls, and the time budget allows a check."""
        budget_seconds = (time.perf_counter() - self._last_check_time) * _CHECK_TIME_FRACTION
        return bool(self.unchecked_call_keys) and budget_seconds >= self._traversal_seconds

    def find_invalid_calls(self) -> list[bytes]:
        """Check the verified inputs; if one was mutated, return the keys of the unchecked calls.

        After a mutation, no input is shared any more.
        """
        with self._lock:
            call_keys = self.unchecked_call_keys
            self.unchecked_call_keys = []
            root_ids = self._verified_copies if call_keys else {}
            graphs = [self._graphs[root_id] for root_id in root_ids]
        self._was_mutated |= any(graph.find_mutations() for graph in graphs)
        self._last_check_time = time.perf_counter()
        if not self._was_mutated:
            return []
        with self._lock:
            self._verified_copies = {}
            self._graphs = {}
        return call_keys


class CallInputResolver(InputResolver):
    """The resolver for one call, or for consecutive items of a `map`.

    An argument is *varying* if the next call may have another value for it. The others are
    *constant*, and are hashed once.

    Attributes:
        digest_overrides: Digests that take precedence, because they describe the workers.
        unreadable_reason: Why an argument of the current call cannot be hashed.
        varying_arguments: The variable names of the varying arguments.
        argument_containers: The mutable containers in the varying arguments, or None unless each
            of those arguments is a small tree of built-in values.
        argument_tokens: The contents of the arguments that are such trees.
        original_arguments: The arguments as they were passed.
        argument_parts: By parameter name, the parts that replace an argument in the call scope.
    """

    def __init__(
        self,
        context: ExecutionContext,
        secrets: SecretRegistry,
        graph_cache: GraphCache,
        ignore: tuple[str, ...] = (),
        shared_inputs: SharedInputs | None = None,
    ) -> None:
        """Create a resolver with no current call.

        Args:
            context: The store and the notebook's scopes.
            secrets: The secrets to mask in fingerprints.
            graph_cache: Graphs of earlier calls, to which this resolver adds.
            ignore: The step's `ignore` option.
            shared_inputs: The large inputs of a `map`, to which this resolver adds.
        """
        scopes = Scopes(context.scopes.notebook, context.scopes.is_hidden)
        super().__init__(scopes, context.store, FileDigests(context.store), secrets)
        self.digest_overrides: Inputs = {}
        self.unreadable_reason: Reason | None = None
        self.varying_arguments: list[str] = []
        self.argument_containers: list[Any] | None = []
        self.argument_tokens: list[Any] = []
        self.original_arguments: Namespace = {}
        self.argument_parts: dict[str, list[Part]] = {}
        self._notebook_scopes = context.scopes
        self._graph_cache = graph_cache
        self._ignore = ignore
        self._shared_inputs = shared_inputs
        self._hasher = NodeHasher(secrets)
        self._projections = shared_inputs.projections if shared_inputs else {}
        self._part_graphs: dict[str, ObjectGraph] = {}  # by name
        self._constant_digests: dict[str, bytes] = {}  # by parameter name

    def set_arguments(
        self,
        arguments: Namespace,
        varying_parameters: Iterable[str],
        paths: ParameterPaths | None = None,
    ) -> None:
        """Make the call with `arguments` the current one.

        Args:
            varying_parameters: Only these may have other values than in the previous call.
            paths: The parts of the arguments to key it by. By default, those that it reads.
        """
        for variable_name in self.varying_arguments:
            if self.graphs.pop(variable_name, None):
                self.cache_digests.pop(variable_name, None)
        self.scopes.arguments = arguments
        self.varying_arguments = [
            ARGUMENT_PREFIX + name
            for name in varying_parameters
            if name != FUNCTION_ARGUMENT and name in arguments
        ]
        self.argument_containers = []
        self.argument_tokens = []
        self.unreadable_reason = None
        self.original_arguments = arguments
        self.argument_parts = {}
        if paths is None:
            paths = get_parameter_paths(arguments.get(FUNCTION_ARGUMENT))
        for name, parameter_paths in paths.items():
            value = arguments.get(name)
            if type(value) not in ATOMIC_TYPES and (parts := select_parts(value, parameter_paths)):
                self.argument_parts[name] = parts
                self.scopes.arguments = self.scopes.arguments | {name: self._project(name, parts)}

    def release_arguments(self) -> None:
        """Drop the current arguments but the function, and their graphs in the shared cache."""
        for variable_name in self.varying_arguments:
            self._graph_cache.pop(variable_name, None)
        self.set_arguments({FUNCTION_ARGUMENT: self.original_arguments[FUNCTION_ARGUMENT]}, ())

    def compute_call_key(self) -> bytes:
        """Return the digest of the current arguments, under which the call is stored.

        Call this once after `set_arguments`. It also fills in the attributes about the arguments.
        """
        digests = []
        for name, value in self.scopes.arguments.items():
            if name != FUNCTION_ARGUMENT:
                digests.append(self._constant_digests.get(name) or self._hash_argument(name, value))
        if find_observed_warning_log() is not None:  # Other filters may have hidden a warning.
            digests.append(repr(get_warning_filters()).encode())
        return xxhash.xxh3_128_digest(b"".join(digests))

    def may_have_aliases(self, other_containers: Sequence[Any] = ()) -> bool:
        """Return whether the varying arguments or `other_containers` may alias an input."""
        if self.argument_containers is None:
            return True
        if self.argument_parts and self._locate_argument_parents(self.graphs):
            return True
        if not (self.argument_containers or other_containers):
            return False
        containers = [*self.argument_containers, *other_containers]
        other_graphs = [
            graph
            for variable_name, graph in self.graphs.items()
            if graph.nodes and variable_name not in self.varying_arguments
        ]
        for part_graph in self._part_graphs.values():
            if not set(map(id, part_graph.parents)).isdisjoint(map(id, containers)):
                return True
            other_graphs.append(part_graph)
        return _has_duplicates(containers) or any(
            graph.get_node_index(container) is not None
            for graph in other_graphs
            for container in containers
        )

    def are_arguments_isolated(self) -> bool:
        """Return whether it is certain that no argument shares an object with another input."""
        return not (self._constant_digests or self.may_have_aliases())

    def compute_aliasing_digest(self, variable_names: Iterable[str]) -> str:
        """Include the arguments, which a stored call does not list because its key covers them."""
        argument_names = {ARGUMENT_PREFIX + name for name in self.scopes.arguments}
        argument_names.discard(FUNCTION_VARIABLE)  # It is listed, whole or by its parts.
        constant_names = {*variable_names, *argument_names} - {*self.varying_arguments}
        for variable_name in constant_names:  # `may_have_aliases` searches these graphs.
            self.get_graph(variable_name)
        if not self.may_have_aliases() and not self.argument_parts:
            return super().compute_aliasing_digest(constant_names)
        graphs = {name: self.get_graph(name) for name in (*constant_names, *self.varying_arguments)}
        digest = super().compute_aliasing_digest(graphs)
        if locations := self._locate_argument_parents(graphs):
            return xxhash.xxh3_128_hexdigest(f"{digest} {locations}".encode())
        return digest

    def compute_digest(self, key: InputKey) -> str:
        """Return the override for `key` if there is one, or else its digest in this process."""
        return self.digest_overrides.get(key) or super().compute_digest(key)

    def collect_secrets(self) -> SecretRegistry:
        """Return the current secrets of the notebook, the function's module and the arguments."""
        secrets = SecretRegistry(self.scopes.notebook)
        notebook_sources = dict(secrets.sources)
        function_globals = getattr(self.scopes.arguments[FUNCTION_ARGUMENT], "__globals__", None)
        if function_globals and function_globals is not self.scopes.notebook:
            secrets.add_variables(function_globals, "")
        secrets.add_variables(self.original_arguments, "")
        secrets.sources |= notebook_sources
        secrets.replaceable_secrets = self.secrets.replaceable_secrets
        return secrets

    def _project(self, name: str, parts: list[Part]) -> Projection:
        """Return the projection of the argument `name` to `parts`."""
        if ARGUMENT_PREFIX + name in self.varying_arguments:
            last_graph = self._graph_cache.get(ARGUMENT_PREFIX + name)
            return create_projection(parts, last_graph and last_graph.root)
        projection = create_projection(parts, self._projections.get(name), is_constant=True)
        self._projections[name] = projection
        return projection

    def _locate_argument_parents(self, graphs: dict[str, ObjectGraph]) -> list[Any]:
        """Return where `graphs` contain an object from which a part of an argument is selected."""
        return [
            location
            for name, parts in self.argument_parts.items()
            for part in parts
            for location in locate_parents(name, part.parents, graphs)
        ]

    def _hash_argument(self, name: str, value: Any) -> bytes:
        """Return the part of the call's key for the parameter `name` with `value`."""
        variable_name = ARGUMENT_PREFIX + name
        containers: list[Any] | None = None
        tree = flatten_tree(value)
        if tree and not _has_duplicates(tree[1]):
            value_digest = self._hasher.hash_atoms(tree[0])
            if not self._hasher.user_objects:
                self.argument_tokens += tree[0]
                containers = tree[1]
        if containers is None:
            graph = self.get_graph(variable_name)
            value_digest = bytes.fromhex(graph.fingerprint)
            if graph.unreadable_reason:
                self.unreadable_reason = Reason(
                    ReasonCode.UNREADABLE_INPUT,
                    f"the state of `{name}` cannot be read ({graph.unreadable_reason})",
                )
        digest = b" %b=%b" % (name.encode(), value_digest)
        if variable_name not in self.varying_arguments:
            if not self.unreadable_reason:
                self._constant_digests[name] = digest
        elif containers is None:
            self.argument_containers = None
        elif self.argument_containers is not None:
            self.argument_containers += containers
        return digest

    def _get_part_graph(self, part_name: str) -> ObjectGraph:
        graph = self._part_graphs[part_name] = super()._get_part_graph(part_name)
        return graph

    def _find_earlier_graph(self, variable_name: str, value: Any) -> ObjectGraph | None:
        is_varying = variable_name in self.varying_arguments
        # Only the last value of a varying argument is cached. That suffices for `self`.
        graph = self._graph_cache.get(variable_name if is_varying else id(value))
        if graph and graph.root is value and graph.is_shallow_state_unchanged():
            return graph
        if self._shared_inputs and not is_varying:
            return self._shared_inputs.get_graph(value)
        return None

    def _build_graph(self, variable_name: str) -> ObjectGraph:
        if self._ignore and is_variable_ignored(variable_name, self._ignore):
            return ObjectGraph(None, self.secrets)  # It is not traversed, and no hit mutates it.
        value = self.get_value(variable_name)
        if graph := self._find_earlier_graph(variable_name, value):
            return graph
        is_varying = variable_name in self.varying_arguments
        shared_inputs = None if is_varying else self._shared_inputs
        start_time = time.thread_time()
        # The name of a builtin is an unbound variable, which has no contents that could change.
        contents = None if value is UNBOUND else value
        graph = InstanceGraph(contents, self._notebook_scopes, self.secrets)
        graph.root = value
        if graph.record_shallow_state():
            self._graph_cache[variable_name if is_varying else id(value)] = graph
        elif shared_inputs:
            shared_inputs.add_if_expensive(graph, time.thread_time() - start_time)
        return graph


def is_keyed_argument(variable_name: str) -> bool:
    """Return whether the key of a call covers `variable_name`, so that no manifest lists it."""
    return variable_name.startswith(ARGUMENT_PREFIX) and variable_name != FUNCTION_VARIABLE


def _has_duplicates(containers: list[Any]) -> bool:
    return len(containers) > 1 and len(set(map(id, containers))) < len(containers)
