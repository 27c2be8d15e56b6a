"""Conversion of a run's assignments and mutations into the files of a checkpoint.

A value is stored in up to two forms. The standalone form (`values.json`, `values.joblib`) loads
without the inputs. The linked form (`linked.joblib`) refers to the nodes of the live inputs, which
preserves aliasing on a hit, and contains the patches that repeat the run's mutations.
"""

import pickle
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

from nbcheckpoint.errors import USER_CODE_ERRORS, Reason, ReasonCode, get_failure_reason
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import Patch
from nbcheckpoint.serialization.bytecode import AttributePath
from nbcheckpoint.serialization.cached_results import (
    are_patches_independent,
    is_cache_patch,
    list_cache_fingerprints,
    list_mutated_results,
    make_cache_patches,
)
from nbcheckpoint.serialization.containers import (
    ATOMIC_TYPES,
    encode_json_values,
    find_json_containers,
    has_exact_type,
)
from nbcheckpoint.serialization.mutations import ChangedNode, Mutation
from nbcheckpoint.serialization.object_graph import (
    ObjectGraph,
    build_node_table,
    compute_aliasing_digest,
)
from nbcheckpoint.serialization.pickle_protocol import PICKLE_PROTOCOL
from nbcheckpoint.serialization.pickler import (
    PicklerOptions,
    StatePickler,
    dump_object,
    dump_variables,
    find_pickled_objects,
    get_definition_name,
    get_import_name,
    is_definition,
)
from nbcheckpoint.serialization.previews import describe_variable
from nbcheckpoint.serialization.rehashing import add_rehash_patches
from nbcheckpoint.serialization.saved_state import (
    DEFINITIONS_FILENAME,
    JSON_VALUES_FILENAME,
    LINKED_FILENAME,
    PATCHES_NAME,
    RESULT_NAME,
    TABLES_NAME,
    VALUES_FILENAME,
    DefinitionRecord,
    GraphStructure,
    ImportSource,
    NodeLocation,
    SavedState,
)
from nbcheckpoint.serialization.scopes import (
    UNBOUND,
    Namespace,
    format_variable_name,
    get_search_root,
    is_internal_name,
)
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.serialization.set_order import read_set_layouts
from nbcheckpoint.storage.manifest import VariableDescription
from nbcheckpoint.storage.writer import CheckpointData
lazy from nbcheckpoint.serialization import frame_memory, shared_memory

# The lists and dicts in each value that is stored as JSON, by variable name.
type _JsonContainers = dict[str, list[Any]]

_MAX_TESTED_CACHE_ENTRIES = 100  # Each test builds a memo with all nodes of the inputs.


@dataclass
class CaptureRequest:
    """The values to capture. All keys and members are variable names.

    Attributes:
        assigned_values: The values that the run assigned. `UNBOUND` marks a deleted variable.
        input_graphs: The graphs of the inputs, from before the run.
        ignored_graphs: The graphs of the ignored inputs, from before the run.
        imported_variables: The variables to restore by an import.
        skipped_variables: The variables not to save.
        linked_only_variables: The values that are useless without the live inputs.
        include_tables: Whether to store the node table of each mutated input, so that a run can
            resume from the standalone values.
        is_hit_only: Whether loading always has the live inputs and definitions.
        saves_iterators: Whether the linked form includes unfinished iterators, such as generators.
    """

    assigned_values: dict[str, Any]
    input_graphs: dict[str, ObjectGraph] = field(default_factory=dict)
    ignored_graphs: dict[str, ObjectGraph] = field(default_factory=dict)
    imported_variables: dict[str, ImportSource] = field(default_factory=dict)
    skipped_variables: set[str] = field(default_factory=set)
    linked_only_variables: set[str] = field(default_factory=set)
    include_tables: bool = False
    is_hit_only: bool = False
    saves_iterators: bool = False


class _StandaloneDump(NamedTuple):
    """The standalone pickle, the objects it contains of each graph, and the JSON variables."""

    pickler: StatePickler
    pickled_objects: list[list[Any]]
    json_variables: Collection[str]


class Capture:
    """The serialized result of `request`, computed on construction.

    Args:
        namespace: The notebook's globals.
        secrets: The secrets to keep out of the data.

    Attributes:
        data: The checkpoint's files and arrays.
        state: The manifest's `state` field.
        variables: A description of each saved variable.
        unsaved_reasons: Why each variable that has no standalone form could not be saved.
        uncacheable_reason: Why a hit could not reproduce the run, or None if it can.
        internal_value_errors: Why values with internal names could not be saved.
        lost_internal_values: The same reasons, by the name of the value.
        module_names: The modules of the pickled objects.
        mutated_objects: The nodes of the inputs that the run mutated.
        changed_nodes: If `request.include_tables`, those nodes for each input.
        copied_inputs: The inputs from which the standalone values contain copies.
    """

    def __init__(
        self, request: CaptureRequest, namespace: Namespace, secrets: SecretRegistry
    ) -> None:
        self.data = CheckpointData()
        self.state = SavedState(imported_variables=request.imported_variables)
        self.unsaved_reasons: dict[str, Reason] = {}
        self.uncacheable_reason: Reason | None = None
        self.internal_value_errors: list[Reason] = []
        self.lost_internal_values: dict[str, Reason] = {}
        self.module_names: set[str] = set()
        self.mutated_objects: list[Any] = []
        self.changed_nodes: dict[str, list[ChangedNode]] = {}
        self.copied_inputs: set[str] = set()
        self._request = request
        self._namespace = namespace
        self._secrets = secrets
        self._graphs = request.input_graphs | request.ignored_graphs
        # The caches may differ when a run resumes, and between the calls of a step.
        self._saves_caches = not (request.include_tables or request.is_hit_only)
        self._cache_graphs = [
            cache_graph
            for graph in request.input_graphs.values()
            for cache_graph in graph.cache_graphs
            if self._saves_caches
        ]
        self._array_indexes: dict[Any, int] = {}  # by layout key
        self._patched_identities: set[int] = set()
        self._patches: list[Patch] = []
        self._frame_mutations: list[Mutation] = []
        self._patched_names: list[str] = []  # the variables that `_patches` are for

        assigned = self._select_assigned_values()
        mutated = self._collect_mutations()
        if not request.is_hit_only:
            self._check_cached_results()
        self._owned_definitions = {
            name
            for name, value in assigned.items()
            if name in namespace and get_definition_name(value, namespace)
        }
        self._serialize_values(assigned, mutated)
        self.variables: list[VariableDescription] = [
            describe_variable(name, value, secrets.hide_secrets)
            for name, value in (assigned | mutated).items()
            if name not in self.unsaved_reasons and not is_internal_name(name)
        ]

    @property
    def unsaved_messages(self) -> dict[str, str]:
        """The messages of `unsaved_reasons`, as a manifest stores them."""
        return {name: reason.message for name, reason in self.unsaved_reasons.items()}

    # Assignments and mutations

    def _select_assigned_values(self) -> dict[str, Any]:
        """Record the deleted variables and the modules, and return the values to serialize."""
        state = self.state
        assigned = {}
        for name, value in self._request.assigned_values.items():
            if name in self._request.skipped_variables or name in state.imported_variables:
                continue
            if value is UNBOUND:
                state.unbound_variables.append(name)
            elif _is_importable_module(value):
                state.imported_variables[name] = ImportSource(value.__spec__.name)
            else:
                assigned[name] = value
        return assigned

    def _collect_mutations(self) -> dict[str, Any]:
        """Create patches for the mutated inputs, and return those that were not reassigned."""
        request = self._request
        mutated = {}
        for name, graph in self._graphs.items():
            if name in request.skipped_variables or not (mutations := graph.find_mutations()):
                continue
            self.state.mutated_inputs.append(name)
            self.mutated_objects += [mutation.node for mutation in mutations]
            if name not in request.assigned_values:
                mutated[name] = graph.root
            if request.include_tables and name in request.input_graphs:
                self.changed_nodes[name] = [
                    ChangedNode(
                        graph.get_node_index(mutation.node) or 0, mutation.arguments_changed
                    )
                    for mutation in mutations
                ]
            self._add_patches(name, graph, mutations)
            if name in request.input_graphs:
                self._frame_mutations += filter(attrgetter("memory_records"), mutations)
        return mutated

    def _check_cached_results(self) -> None:
        """Prevent a hit if the run changed a result of an `lru_cache` that no input refers to."""
        for name, graph in self._request.input_graphs.items():
            if not self._patched_identities.issuperset(map(id, list_mutated_results(graph))):
                message = f"it changes an object that `{format_variable_name(name)}` has cached"
                self.uncacheable_reason = Reason(ReasonCode.CHANGED_INPUT, message)

    def _make_cache_entry_patches(self, assigned: dict[str, Any]) -> dict[str, list[Patch]]:
        """Return the patches that repeat the run's changes to each `lru_cache`, by name."""
        if not self._saves_caches:
            return {}
        variables = {name: value for name, value in assigned.items() if not is_internal_name(name)}
        return make_cache_patches(self._request.input_graphs, variables)

    def _add_patches(self, name: str, graph: ObjectGraph, mutations: list[Mutation]) -> None:
        """Add the patches that repeat the `mutations` of the input `name`."""
        patched = self._patched_identities
        try:
            self._patches += [
                mutation.make_patch(
                    saves_iterators=self._request.saves_iterators,
                    is_snapshot=self._request.include_tables,
                )
                for mutation in mutations
                if id(mutation.node) not in patched
            ]
            self._patches[:0] = chain.from_iterable(
                map(Mutation.make_old_memory_patches, mutations)
            )
            sets = (mutation.node for mutation in mutations if type(mutation.node) is set)
            if arguments := read_set_layouts(sets):
                self._patches.append(
                    (reconstructors.restore_set_layouts, arguments[0], arguments[1:])
                )
        except USER_CODE_ERRORS as error:
            self._mark_uncacheable("changes", name, get_failure_reason(error))
        patched.update(id(mutation.node) for mutation in mutations)
        if name in self._request.ignored_graphs:
            # At a hit, an ignored input may differ in any node, so all of them are overwritten.
            for node in graph.nodes:
                if id(node) not in patched and not is_definition(node):
                    with suppress(*USER_CODE_ERRORS):
                        self._patches.append(Mutation(node).make_patch())
        self._patches += graph.make_cache_patches()

    # The standalone form

    def _serialize_values(self, assigned: dict[str, Any], mutated: dict[str, Any]) -> None:
        request = self._request
        state = self.state
        state.assigned_variables = list(assigned)
        cache_patches = self._make_cache_entry_patches(assigned)
        json_containers = self._select_json_values(assigned)
        # A definition is pickled by name, so only its patches can reveal that it holds a value.
        if cache_patches or any(map(self._has_named_definition, state.mutated_inputs)):
            json_containers = {name: [] for name in json_containers if not json_containers[name]}
        needs_links = state.mutated_inputs or request.linked_only_variables or cache_patches
        if len(json_containers) == len(assigned) and not needs_links:
            self._add_json_file(assigned)
            return

        linked_only = set(request.linked_only_variables)
        # Displaying an input as the cell's result does not justify storing a copy of it.
        result = assigned.get(RESULT_NAME)
        if any(graph.root is result and graph.nodes for graph in request.input_graphs.values()):
            linked_only.add(RESULT_NAME)
        values = assigned | mutated | self._build_node_tables()
        pickler, pickled_objects, json_variables = self._dump_standalone_values(
            values, json_containers, linked_only
        )
        self._add_json_file({name: assigned[name] for name in json_variables})
        self._add_definitions_file(pickler, assigned)
        # A value that has no standalone form, such as one that holds a client, may be linkable.
        shares_entries = not are_patches_independent(cache_patches, request.input_graphs)
        link_all = bool(self.unsaved_reasons or linked_only or shares_entries)
        cached_objects = pickled_objects[len(self._graphs) :]
        if link_all or any(
            map(partial(self._has_copy, pickler), self._cache_graphs, cached_objects, strict=True)
        ):
            link_all = True
            state.cache_links = {
                name: list_cache_fingerprints(graph)
                for name, graph in request.input_graphs.items()
                if graph.cache_graphs and self._saves_caches
            }
        self._select_links(pickler, pickled_objects[: len(self._graphs)], link_all=link_all)
        has_links = state.linked_inputs or state.ignored_links or link_all or self._patches
        state.has_separate_patches = bool(cache_patches and not has_links)
        if not shares_entries:
            state.linked_inputs += [
                name for name in cache_patches if name not in state.linked_inputs
            ]
        self._patches += chain.from_iterable(cache_patches.values())
        self._patched_names = [*state.mutated_inputs, *cache_patches]
        is_linked = bool(state.linked_inputs or state.ignored_links or linked_only or self._patches)
        pickled_names = values.keys() - {*json_variables, *linked_only, *self.unsaved_reasons}
        if pickled_names and not (is_linked and request.is_hit_only):
            self._add_pickle_file(VALUES_FILENAME, pickler)
        if state.has_separate_patches:
            self._record_lost_values(self._add_linked_file({}))
        elif is_linked:
            remaining = {
                name: value for name, value in assigned.items() if name not in json_variables
            }
            self._record_lost_values(self._add_linked_file(remaining))
        else:
            self._record_lost_values(self.unsaved_reasons)

    def _has_named_definition(self, name: str) -> bool:
        """Return whether the input `name` reaches a function, class or module of the user's."""
        return any(is_definition(node) for node, _ in self._graphs[name].list_adapted_nodes())

    def _select_json_values(self, assigned: dict[str, Any]) -> _JsonContainers:
        """Return the values to store as JSON, which can express neither aliasing nor secrets."""
        candidates = {
            name: containers
            for name, value in assigned.items()
            if (containers := find_json_containers(value)) is not None
        }
        json_text = encode_json_values({name: assigned[name] for name in candidates})
        self._secrets.infer_from_text(json_text)
        use_counts = Counter(map(id, chain.from_iterable(candidates.values())))

        def is_aliased(container: Any) -> bool:
            return use_counts[id(container)] > 1 or any(
                graph.get_node_index(container) is not None
                for graph in (*self._graphs.values(), *self._cache_graphs)
            )

        return {
            name: containers
            for name, containers in candidates.items()
            if not any(map(is_aliased, containers))
            and self._secrets.hide_in_json(assigned[name]) is assigned[name]
        }

    def _build_node_tables(self) -> dict[str, Any]:
        """Return the `TABLES_NAME` entry of the standalone values, if they need one."""
        request = self._request
        tables = {
            name: build_node_table(self._graphs[name])
            for name in self.state.mutated_inputs
            if request.include_tables or name not in request.input_graphs
        }
        return {TABLES_NAME: tables} if tables else {}

    def _dump_standalone_values(
        self, values: dict[str, Any], json_containers: _JsonContainers, linked_only: set[str]
    ) -> _StandaloneDump:
        """Pickle `values`, except for `linked_only` and those that can remain JSON."""
        selected = {
            name: value
            for name, value in values.items()
            if name not in json_containers and name not in linked_only
        }
        pickler, self.unsaved_reasons = dump_variables(
            selected, self._create_options(), self._secrets
        )
        containers = list(chain.from_iterable(json_containers.values()))
        *pickled_objects, pickled_containers = find_pickled_objects(
            pickler, [*self._graphs.values(), *self._cache_graphs], containers
        )
        # A value that is not in this pickle may also alias one of the containers.
        may_be_aliased = pickled_containers or self.unsaved_reasons or linked_only - {RESULT_NAME}
        if containers and may_be_aliased:
            scalars: _JsonContainers = {
                name: [] for name in json_containers if not json_containers[name]
            }
            return self._dump_standalone_values(values, scalars, linked_only)
        return _StandaloneDump(pickler, pickled_objects, json_containers.keys())

    # The linked form

    def _select_links(
        self, pickler: StatePickler, pickled_objects: list[list[Any]], *, link_all: bool
    ) -> None:
        """Record the inputs that form the node table of the linked pickle.

        Args:
            pickled_objects: For each graph, its objects that the standalone `pickler` has pickled.
            link_all: Whether to also link the inputs that the standalone values do not refer to.
        """
        state = self.state
        frame_links = self._find_frame_links(pickler)
        for (name, graph), objects in zip(self._graphs.items(), pickled_objects, strict=True):
            is_copied = name in state.mutated_inputs or self._has_copy(pickler, graph, objects)
            should_link = is_copied or name in frame_links or (link_all and bool(graph.nodes))
            if name not in self._request.input_graphs:
                if is_copied:
                    digest = graph.compute_structure_digest()
                    state.ignored_links[name] = GraphStructure(digest, len(graph.nodes))
                elif should_link:
                    state.ignored_links[name] = None
                continue
            if should_link:
                state.linked_inputs.append(name)
            if is_copied:
                self.copied_inputs.add(name)
                continue
            for obj in objects:
                import_name = get_import_name(obj)
                node_index = graph.get_node_index(obj)
                if import_name and node_index is not None:
                    state.local_definitions[import_name] = NodeLocation(name, node_index)

    def _find_frame_links(self, pickler: StatePickler) -> set[str]:
        """Return the inputs that share memory with the values in `pickler` through pandas."""
        graphs = self._request.input_graphs
        has_frames = any(graph.memory_records for graph in graphs.values())
        if not (pickler.block_reducer or (has_frames and pickler.visited_arrays)):
            return set()
        return frame_memory.find_linked_inputs(
            graphs, list(self._namespace.values()), pickler.visited_arrays, pickler.block_reducer
        )

    def _has_copy(self, pickler: StatePickler, graph: ObjectGraph, objects: list[Any]) -> bool:
        """Return whether `pickler` has copied any of `objects`, or any memory of their `graph`."""
        for obj in objects:
            if not (
                has_exact_type(obj, ATOMIC_TYPES)
                or get_definition_name(obj, self._namespace)
                or get_import_name(obj)
            ):
                return True
        if not pickler.visited_arrays or not graph.memory_views:
            return False
        return shared_memory.has_view_of(pickler.visited_arrays, graph.memory_views)

    def _add_linked_file(self, assigned: dict[str, Any]) -> dict[str, Reason]:
        """Pickle `assigned` and the patches against the live inputs, and return the failures."""
        request = self._request
        linked_graphs = {name: request.input_graphs[name] for name in self.state.linked_inputs}
        self.state.aliasing_digest = compute_aliasing_digest(linked_graphs)
        table_graphs = list(linked_graphs.values())
        options = self._create_options()
        options.saves_iterators = request.saves_iterators
        options.node_table = build_node_table(*table_graphs)
        for name, structure in self.state.ignored_links.items():
            graph = request.ignored_graphs[name]
            if structure:
                options.node_table += build_node_table(graph)
                table_graphs.append(graph)
            else:
                options.node_table.append(graph.root)
        for name in self.state.cache_links:
            table_graphs += request.input_graphs[name].cache_graphs
            options.node_table += build_node_table(*request.input_graphs[name].cache_graphs)
        if memory_views := [pair for graph in table_graphs for pair in graph.memory_views]:
            options.owner_index = shared_memory.MemoryOwnerIndex(memory_views)
        self._add_rehash_patches(assigned)
        if "pandas" in sys.modules and any(
            graph.memory_records or graph.memory_views for graph in linked_graphs.values()
        ):
            inputs = frame_memory.FrameInputs(
                list(linked_graphs.values()), list(self._namespace.values()), self._frame_mutations
            )
            options.frame_inputs = inputs
            self._patches = inputs.extend_patches(self._patches)
        pickler, failures = dump_variables(
            assigned | {PATCHES_NAME: self._patches}, options, self._secrets
        )
        if PATCHES_NAME in failures and any(map(is_cache_patch, self._patches)):
            self._drop_unpicklable_entries(options, assigned)
            pickler, failures = dump_variables(
                assigned | {PATCHES_NAME: self._patches}, options, self._secrets
            )
        self._add_pickle_file(LINKED_FILENAME, pickler)
        self._record_definitions(pickler.used_definitions)
        return failures

    def _drop_unpicklable_entries(self, options: PicklerOptions, assigned: dict[str, Any]) -> None:
        """Remove cache entries until the rest can be pickled. A later call creates them again.

        Of a large cache, only the entries whose result is one of `assigned` are tested and kept.
        """
        identities = {
            id(value) for value in assigned.values() if not has_exact_type(value, ATOMIC_TYPES)
        }
        patches = [patch for patch in self._patches if not is_cache_patch(patch)]
        for patch in filter(is_cache_patch, self._patches):
            _, function, (entries, should_clear) = patch
            if dump_variables({"": patch}, options, self._secrets)[1]:
                if len(entries) > _MAX_TESTED_CACHE_ENTRIES:
                    entries[:] = [entry for entry in entries if id(entry[2]) in identities]
                calls = {str(index): entry for index, entry in enumerate(entries)}
                _, failures = dump_variables(calls | {"": function}, options, self._secrets)
                entries[:] = [entry for index, entry in calls.items() if index not in failures]
                if "" in failures or not (entries or should_clear):
                    continue
            patches.append(patch)
        self._patches = patches

    def _add_rehash_patches(self, assigned: dict[str, Any]) -> None:
        mutated_inputs = self.state.mutated_inputs
        graphs = [self._graphs[name] for name in mutated_inputs]
        values = [value for name, value in assigned.items() if name not in self.unsaved_reasons]
        try:
            self._patches = add_rehash_patches(self._patches, graphs, values, self._secrets)
        except USER_CODE_ERRORS as error:
            self._mark_uncacheable("changes", self._patched_names[0], get_failure_reason(error))

    # Definitions

    def _add_definitions_file(self, pickler: StatePickler, assigned: dict[str, Any]) -> None:
        """Store the definitions and imports that the values need when restored without inputs."""
        pickles: dict[str, bytes] = {}
        restored_names = set(assigned) | set(self.state.imported_variables)
        worklist = [pickler]
        for source in worklist:
            self.state.required_modules += _find_submodules(source.read_globals, self._namespace)
            if self._request.is_hit_only:
                continue
            read_names = {path[0] for path in source.read_globals} - restored_names
            for name in sorted(source.used_definitions | read_names):
                value = self._namespace.get(name)
                if name in pickles or not is_definition(value):
                    continue
                options = PicklerOptions(self._namespace, {name}, is_inline=True)
                try:
                    definition_pickler = dump_object(value, options, self._secrets)
                except USER_CODE_ERRORS:  # A hit uses the live one, and a restore reports its lack.
                    continue
                worklist.append(definition_pickler)
                pickles[name] = b"".join(definition_pickler.chunks)
        if pickles:
            self.data.files[DEFINITIONS_FILENAME] = [pickle.dumps(pickles, PICKLE_PROTOCOL)]
        self._record_definitions({*pickles, *pickler.used_definitions, *self._owned_definitions})

    def _record_definitions(self, names: set[str]) -> None:
        for name in names - self.state.definitions.keys():
            value = self._namespace[name]
            fingerprint = ""
            if not self._request.is_hit_only:
                fingerprint = ObjectGraph(value, self._secrets).fingerprint
            self.state.definitions[name] = DefinitionRecord(fingerprint, self._locate_node(value))

    def _locate_node(self, obj: Any) -> NodeLocation | None:
        """Return the location of `obj` in the first input that contains it."""
        for name, graph in self._request.input_graphs.items():
            if (node_index := graph.get_node_index(obj)) is not None:
                return NodeLocation(name, node_index)
        return None

    # Files and failures

    def _add_json_file(self, values: dict[str, Any]) -> None:
        if values:
            self.data.files[JSON_VALUES_FILENAME] = [encode_json_values(values)]

    def _add_pickle_file(self, filename: str, pickler: StatePickler) -> None:
        """Add the output of `pickler`. An array that both pickles contain is stored once."""
        self.data.files[filename] = pickler.chunks
        self.module_names |= pickler.module_names
        self.state.module_roots = sorted(set(filter(None, map(get_search_root, self.module_names))))
        arrays = self.data.arrays
        for array in pickler.out_of_band_arrays:
            index = self._array_indexes.setdefault(shared_memory.get_layout_key(array), len(arrays))
            if index == len(arrays):
                arrays.append(array)
            self.state.array_indexes.setdefault(filename, []).append(index)

    def _create_options(self) -> PicklerOptions:
        return PicklerOptions(self._namespace, self._owned_definitions)

    def _record_lost_values(self, failures: dict[str, Reason]) -> None:
        """Record `failures`, which are the values that not even a hit can load."""
        self.unsaved_reasons = {
            name: reason
            for name, reason in (self.unsaved_reasons | failures).items()
            if not is_internal_name(name)
        }
        for name, reason in failures.items():
            if is_internal_name(name):
                self.internal_value_errors.append(reason)
                self.lost_internal_values[name] = reason
            else:
                self.state.lost_variables.append(name)
            if name == PATCHES_NAME:
                self._mark_uncacheable("changes", self._patched_names[0], reason)
            elif name in self._graphs:
                self._mark_uncacheable("replaces its input", name, reason)
            elif reason.code is ReasonCode.HOLDS_SECRET and name != RESULT_NAME:
                self._mark_uncacheable("assigns", name, reason)

    def _mark_uncacheable(self, action: str, variable_name: str, cause: Reason) -> None:
        """Record, unless there is an earlier reason, that a hit cannot repeat `action`."""
        if self.uncacheable_reason is None:
            name = format_variable_name(variable_name)
            message = f"it {action} `{name}`, which cannot be saved ({cause})"
            self.uncacheable_reason = Reason(cause.code, message)


def _is_importable_module(value: Any) -> bool:
    return issubclass(type(value), ModuleType) and bool(value.__spec__)


def _find_submodules(paths: set[AttributePath], namespace: Namespace) -> list[str]:
    """Return the modules that `paths` reach through attributes of the modules in `namespace`.

    For example, `xml.dom.minidom.parse` works only after `xml.dom.minidom` has been imported.
    """
    module_names = []
    for name, *attributes in sorted(paths):
        value: Any = namespace.get(name)
        for attribute in attributes:
            if not issubclass(type(value), ModuleType):
                break
            value = vars(value).get(attribute)
            if _is_importable_module(value):
                module_names.append(value.__spec__.name)
    return module_names
