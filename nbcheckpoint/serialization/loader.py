"""Unpickling of a checkpoint, which is loaded and verified in full before it changes a variable."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import import_module
from itertools import chain
from types import FunctionType
from typing import Any

from nbcheckpoint._cpython import pause_garbage_collection, promote_new_objects
from nbcheckpoint.errors import DamagedError, UnsupportedObjectError, summarize_error
from nbcheckpoint.serialization import old_formats, reconstructors
from nbcheckpoint.serialization.adapter import Patch, apply_patches
from nbcheckpoint.serialization.cached_results import list_cache_fingerprints
from nbcheckpoint.serialization.containers import get_accessor
from nbcheckpoint.serialization.lazy_imports import bind_loaded_targets
from nbcheckpoint.serialization.object_graph import ObjectGraph, build_node_table
from nbcheckpoint.serialization.partial_unpickler import PartialUnpickler
from nbcheckpoint.serialization.pickler import HiddenText
from nbcheckpoint.serialization.rebuild import DefinitionResolver, current_resolver, is_missing_code
from nbcheckpoint.serialization.saved_state import (
    DEFINITIONS_FILENAME,
    JSON_VALUES_FILENAME,
    LINKED_FILENAME,
    PATCHES_NAME,
    TABLES_NAME,
    VALUES_FILENAME,
    GraphStructure,
    SavedState,
)
from nbcheckpoint.serialization.scopes import UNBOUND, Namespace, Scopes, is_internal_name
from nbcheckpoint.serialization.secret_masking import unmask_secrets
from nbcheckpoint.storage.checkpoint import StoredResult
from nbcheckpoint.storage.checksums import BytesLike, ProgressCallback

# The opcodes that take the next out-of-band object and give it the next memo index.
_MEMOIZE_NEXT_BUFFER = pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP
_BYTES_PER_ITEM = 8  # an estimate for the pickle of a container


class LoadedState:
    """The values and patches of `checkpoint`, which `apply_to_scopes` puts into `scopes`.

    Args:
        reveal_secrets: Replaces the placeholders in a string by live secrets.
        get_live_definition: Returns the live function or class to use for a name, or `UNBOUND`.
        progress: Receives the progress of reading arrays.

    Attributes:
        state: The manifest's `state` field.
        definitions: The functions and classes that loading has created or reused.
        values: The loaded values, by variable name.
        patches: The loaded patches, whose targets are nodes of the live inputs.
        is_linked: Whether the values refer to the live inputs.
        tolerates_failures: Whether a variable or definition that fails to load is omitted.
        failure_messages: The error for each name that was omitted for that reason.
    """

    def __init__(
        self,
        checkpoint: StoredResult,
        scopes: Scopes,
        reveal_secrets: Callable[[str], str],
        get_live_definition: Callable[[str], Any],
        progress: ProgressCallback | None = None,
    ) -> None:
        self.state = SavedState.from_json(checkpoint.authenticate().state)
        self.definitions = DefinitionResolver(get_live_definition, self._load_stored_definition)
        self.values: dict[str, Any] = {}
        self.patches: list[Patch] = []
        self.is_linked = False
        self.tolerates_failures = False
        self.failure_messages: dict[str, str] = {}
        self._checkpoint = checkpoint
        self._scopes = scopes
        self._reveal_secrets = reveal_secrets
        self._progress = progress

    def load_values(self, get_input_graph: Callable[[str], ObjectGraph] | None) -> None:
        """Set `values` and `patches`, without changing any variable or input.

        Args:
            get_input_graph: Returns the graph of a live input, by variable name. If it is None,
                the standalone values are loaded.
        """
        files = self._checkpoint.manifest.files
        state = self.state
        for module_name in dict.fromkeys(state.required_modules):
            import_module(module_name)
        values = {name: source.import_value() for name, source in state.imported_variables.items()}
        values |= self._checkpoint.read_json(JSON_VALUES_FILENAME, {})
        if get_input_graph is not None:
            self.definitions.import_overrides = self._find_local_definitions(get_input_graph)
        if get_input_graph is not None and LINKED_FILENAME in files:
            node_table = build_node_table(*map(get_input_graph, state.linked_inputs))
            for name, structure in state.ignored_links.items():
                graph = get_input_graph(name)
                node_table += self._build_ignored_table(name, graph, structure, values)
            for name, fingerprints in state.cache_links.items():
                if list_cache_fingerprints(graph := get_input_graph(name)) != fingerprints:
                    raise UnsupportedObjectError(f"its values refer to what `{name}` had cached")
                node_table += build_node_table(*graph.cache_graphs)
            with self._tolerate_failure():
                values |= self._unpickle_file(LINKED_FILENAME, node_table)
                self.is_linked = True
        if (state.has_separate_patches or not self.is_linked) and VALUES_FILENAME in files:
            values |= self._unpickle_standalone_values()
        self.patches = values.pop(PATCHES_NAME, [])
        self.values = values

    def load_required_definitions(self) -> dict[str, Any]:
        """Return the functions, classes and modules that the values use, preferring live ones."""
        definitions = {}
        for name in self._definition_pickles:
            with self._tolerate_failure(name):
                load_definition = partial(self._load_stored_definition, name)
                definitions[name] = self.definitions.resolve_definition(name, load_definition)
        return definitions

    def load_changed_definitions(self) -> None:
        """Prepare to repeat the run's mutations of live classes and functions, without links."""
        for name in self.state.mutated_inputs:
            if name in self.definitions.reused_definitions and name in self._definition_pickles:
                self.definitions.data_update_names = {name}
                self._load_stored_definition(name)
        self.definitions.data_update_names = set()

    def remove_missing_code(self) -> list[str]:
        """Remove the variables whose values are functions or code that could not be rebuilt.

        Return their names, and the names of such functions inside the remaining values.
        """
        names = [name for name, value in self.values.items() if is_missing_code(value)]
        for name in names:
            del self.values[name]
            self.definitions.created_definitions.pop(name, None)
        return list(dict.fromkeys([*names, *self.definitions.list_missing_code()]))

    def apply_to_scopes(self, unbound_variables: Iterable[str]) -> None:
        """Patch the inputs and assign the values.

        Args:
            unbound_variables: The variables to delete, besides those that the run deleted.
        """
        reconstructors.declare_lazy_modules(self.state.lazy_modules)
        bind_loaded_targets(self._scopes, self.state.resolved_lazy_imports)
        apply_annotations(self.state.annotation_sources, self._scopes.notebook)
        apply_patches([*self.patches, *self.definitions.deferred_patches])
        for name, value in self.values.items():
            if not is_internal_name(name):
                self._scopes.set_value(name, value)
        for name in (*self.state.unbound_variables, *unbound_variables):
            self._scopes.set_value(name, UNBOUND)

    def _find_local_definitions(
        self, get_input_graph: Callable[[str], ObjectGraph]
    ) -> dict[str, Any]:
        """Return the live object for each of `state.local_definitions`, by `module:name`."""
        live_definitions = {}
        for import_name, (variable_name, node_index) in self.state.local_definitions.items():
            # A restore does not validate its inputs, so the node may be absent or another object.
            nodes = get_input_graph(variable_name).nodes
            node: Any = nodes[node_index] if node_index < len(nodes) else None
            if (
                issubclass(type(node), type | FunctionType)
                and import_name == f"{node.__module__}:{node.__qualname__}"
            ):
                live_definitions[import_name] = node
        return live_definitions

    def _build_ignored_table(
        self,
        name: str,
        graph: ObjectGraph,
        structure: GraphStructure | None,
        values: dict[str, Any],
    ) -> list[Any]:
        """Return the node table of the ignored input `name`, whose live graph is `graph`.

        The live nodes are used if they have the stored `structure`, which preserves aliases.
        Otherwise stored copies are used, and the copy of the root is added to `values` unless the
        live root can be filled in place.
        """
        if graph.root is not UNBOUND:
            if structure is None:
                return [graph.root]
            if structure.digest == graph.compute_structure_digest():
                return build_node_table(graph)
        if name not in self.state.mutated_inputs:
            raise UnsupportedObjectError(
                f"its values refer to the ignored `{name}`, whose structure has changed"
            )
        table: list[Any] = self._unpickle_file(VALUES_FILENAME, [])[TABLES_NAME][name]
        stored_root = table[-1]
        accessor = get_accessor(type(stored_root))
        if type(graph.root) is type(stored_root) and accessor and accessor.fill:
            return [graph.root if node is stored_root else node for node in table]
        values[name] = stored_root
        return table

    @contextmanager
    def _tolerate_failure(self, name: str | None = None) -> Iterator[None]:
        """If `tolerates_failures`, suppress an error of the block, and record it for `name`."""
        try:
            with self.definitions.discard_on_error():
                yield
        except Exception as error:
            if not self.tolerates_failures or isinstance(error, DamagedError):
                raise
            if name:
                self.failure_messages[name] = summarize_error(error)

    def _unpickle_standalone_values(self) -> dict[str, Any]:
        """Return the standalone values. If `tolerates_failures`, omit those that fail to load."""
        with self._tolerate_failure():
            return self._unpickle_file(VALUES_FILENAME, [])
        chunks = unmask_secrets([self._checkpoint.read_file(VALUES_FILENAME)], self._reveal_secrets)
        stream = io.BytesIO(b"".join(chunks))
        unpickler = _PartialStateUnpickler(stream, buffers=self._read_arrays(VALUES_FILENAME))
        values = _run_unpickler(unpickler, self.definitions, self._reveal_secrets)
        created_definitions = self.definitions.created_definitions
        for name in unpickler.find_failures(created_definitions):
            del created_definitions[name]
        failures = unpickler.find_failures(values)
        self.failure_messages |= {
            name: message for name, message in failures.items() if not is_internal_name(name)
        }
        return {name: value for name, value in values.items() if name not in failures}

    def _unpickle_file(self, filename: str, node_table: list[Any]) -> dict[str, Any]:
        chunks = self._checkpoint.read_file_chunks(filename)
        arrays = self._read_arrays(filename)
        return dict(load_object(chunks, arrays, node_table, self.definitions, self._reveal_secrets))

    def _read_arrays(self, filename: str) -> list[Any]:
        array_indexes = self.state.array_indexes.get(filename, [])
        return self._checkpoint.read_arrays(array_indexes, self._progress)

    def _load_stored_definition(self, name: str) -> Any:
        if name not in self._definition_pickles:
            raise UnsupportedObjectError(
                f"it needs `{name}`, so run the cell that defines `{name}` first"
            )
        chunks = [self._definition_pickles[name]]
        return load_object(chunks, [], [], self.definitions, self._reveal_secrets)

    @cached_property
    def _definition_pickles(self) -> dict[str, bytes]:
        if DEFINITIONS_FILENAME not in self._checkpoint.manifest.files:
            return {}
        return dict(pickle.loads(self._checkpoint.read_file(DEFINITIONS_FILENAME)))


def load_object(
    chunks: Iterable[BytesLike],
    arrays: list[Any],
    node_table: list[Any],
    definitions: DefinitionResolver,
    reveal_secrets: Callable[[str], str],
) -> Any:
    """Unpickle the output of a `StatePickler` of this or an earlier format.

    Args:
        chunks: The buffers that make up the stream.
        arrays: The out-of-band arrays.
        node_table: The live objects that the pickle refers to by index.
        definitions: Resolves the names of the notebook's functions and classes.
        reveal_secrets: Replaces the placeholders in a string by live secrets.
    """
    # The unpickler's memo has no usable setter, so a prefix of opcodes fills it from `node_table`.
    prefix = _MEMOIZE_NEXT_BUFFER * len(node_table)
    reader = _ChunkReader(chain([prefix], unmask_secrets(chunks, reveal_secrets)))
    unpickler = _StateUnpickler(io.BufferedReader(reader), buffers=chain(node_table, arrays))
    with pause_garbage_collection():
        value = _run_unpickler(unpickler, definitions, reveal_secrets)
        promote_new_objects(reader.byte_count // _BYTES_PER_ITEM)
    return value


def _run_unpickler(
    unpickler: _StateUnpickler | _PartialStateUnpickler,
    definitions: DefinitionResolver,
    reveal_secrets: Callable[[str], str],
) -> Any:
    unpickler.reveal_secrets = reveal_secrets
    unpickler.import_overrides = definitions.import_overrides
    token = current_resolver.set(definitions)
    try:
        with pause_garbage_collection():
            return unpickler.load()
    finally:
        current_resolver.reset(token)


def apply_annotations(sources: list[str], namespace: Namespace) -> None:
    """Run each of `sources`, which hold only annotations without values, in `namespace`."""
    for source in sources:
        exec(compile(source, "<annotations>", "exec", dont_inherit=True), namespace)


class _ChunkReader(io.RawIOBase):
    """A stream over `chunks`, which requests each chunk on demand and releases it once read."""

    def __init__(self, chunks: Iterable[BytesLike]) -> None:
        self.byte_count = 0  # read so far
        self._chunks = filter(len, chunks)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        unread = self._unread or memoryview(next(self._chunks, b""))
        byte_count = min(len(unread), len(target))
        target[:byte_count] = unread[:byte_count]
        self._unread = unread[byte_count:]
        self.byte_count += byte_count
        return byte_count


class _ReferenceResolver:
    """An unpickler mixin for overridden imports, names of earlier formats, and secrets."""

    reveal_secrets: Callable[[str], str]
    import_overrides: dict[str, Any]

    def find_class(self, module: str, name: str) -> Any:
        replacement = self.import_overrides.get(f"{module}:{name}")
        if replacement is None:
            replacement = old_formats.find_replacement(module, name)
        if replacement is None:
            return super().find_class(module, name)  # type: ignore[misc]
        return replacement

    def persistent_load(self, hidden_text: HiddenText) -> str | bytes:
        is_bytes, text = hidden_text
        revealed = self.reveal_secrets(text)
        return revealed.encode() if is_bytes else revealed


class _StateUnpickler(_ReferenceResolver, pickle.Unpickler):
    """The unpickler for checkpoints."""


class _PartialStateUnpickler(_ReferenceResolver, PartialUnpickler):
    """The unpickler for a checkpoint that `_StateUnpickler` could not load."""
