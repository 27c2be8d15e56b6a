"""The worker side of `map`, and the messages that it exchanges with the caller.

A worker has no store, and may be on another machine.

cloudpickle alone would return a result's class by value, and would refill the live class with
methods that have a copy of the notebook's globals. So both sides keep a table of the definitions
that were sent, and later messages refer to those by index.
"""

import io
import operator
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from importlib import import_module
from types import FunctionType
from typing import Any, NamedTuple

from nbcheckpoint.errors import CheckpointError, summarize_error
from nbcheckpoint.serialization import lazy_imports
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.pickler import PortablePickler
from nbcheckpoint.serialization.scopes import (
    is_local_module,
    list_local_module_files,
    make_variable_name,
)
from nbcheckpoint.steps.context import get_step_context
from nbcheckpoint.steps.definition import CallArguments, Step
from nbcheckpoint.steps.execution import WORKER_ONLY_INPUTS, CallExecution, WorkerReport
from nbcheckpoint.steps.invocation import BoundFunction
from nbcheckpoint.steps.resolver import ARGUMENT_PREFIX, SharedInputs
from nbcheckpoint.tracking.files.digests import MISSING_DIGEST, format_stat_signature
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs, make_variable_key
from nbcheckpoint.tracking.providers import get_required_module, is_on_disk

# The stat signatures of the source files of local modules, by path.
type SourceSignatures = dict[str, str]
# The classes, functions and sentinels that both sides have, in the same order.
type DefinitionTable = list[Any]

# After this time a batch returns without starting its other items, so that results are saved soon.
_MAX_BATCH_SECONDS = 0.05
# The caller computes these inputs itself, except for the variables of local modules.
_CALLER_INPUT_KINDS = frozenset(
    {
        InputKind.VARIABLE,
        InputKind.PART,
        InputKind.FUNCTION_CACHE,
        InputKind.SCOPE_NAMES,
        InputKind.SECRET,
        InputKind.ALIASING,
    }
)

_current_table: ContextVar[DefinitionTable] = ContextVar("definition table")

# A worker outlives its maps, and so does the state that they leave in its modules.
_initial_module_digests: Inputs = {}  # of each module variable, when an item first used it
_process_file_inputs: Inputs = {}  # the files that items read while they changed that state


class BatchRequest(NamedTuple):
    """A request to run consecutive items in one worker."""

    map_id: str
    serialized_function: bytes | None  # None if the worker is expected to have it
    batch_id: int
    serialized_items: bytes


class ItemResult(NamedTuple):
    """The outcome of one item in a worker."""

    serialized_value: bytes  # the result, or the exception
    report: WorkerReport | None  # None if the item failed
    traceback_text: str = ""


class BatchReply(NamedTuple):
    """A worker's reply to a `BatchRequest`."""

    batch_id: int
    results: list[ItemResult] | None  # of the first items; None if the worker lacks the function
    seconds: float
    source_signatures: SourceSignatures


class SerializedMessage(NamedTuple):
    """A pickled value, and the table with the definitions that the pickle adds."""

    data: bytes
    definitions: DefinitionTable


class DeserializedMessage(NamedTuple):
    """An unpickled value, and the table with the definitions that its pickle added."""

    value: Any
    definitions: DefinitionTable


class _MessagePickler(PortablePickler):
    def __init__(self, file: io.BytesIO, definitions: DefinitionTable) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.new_definitions: DefinitionTable = []
        self._index_by_id = {id(definition): index for index, definition in enumerate(definitions)}

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._index_by_id:
            return _get_definition, (self._index_by_id[id(obj)],)
        if lazy_imports.is_proxy(obj):  # The caller must track the code that the worker runs.
            return operator.getitem, ([obj.resolve()], 0)
        if type(obj) is sentinel:
            self.new_definitions.append(obj)
            return get_adapter(sentinel).reduce_object(obj)
        reduction = super().reducer_override(obj)
        if reduction is not NotImplemented and isinstance(obj, type | FunctionType):
            self.new_definitions.append(obj)
        return reduction


class _MessageUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, imported_definitions: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._imported_definitions = imported_definitions

    def find_class(self, module_name: str, qualified_name: str, /) -> Any:
        definition = super().find_class(module_name, qualified_name)
        if is_local_module(sys.modules.get(module_name)):
            variable_name = make_variable_name(module_name, qualified_name.partition(".")[0])
            self._imported_definitions[variable_name] = definition
        return definition


def serialize_message(value: Any, definitions: DefinitionTable) -> SerializedMessage:
    """Pickle `value` for a process that has the table `definitions`."""
    file = io.BytesIO()
    pickler = _MessagePickler(file, definitions)
    pickler.dump(value)
    new_definitions = list(pickler.new_definitions)
    pickler.dump(new_definitions)
    return SerializedMessage(file.getvalue(), definitions + new_definitions)


def deserialize_message(
    data: bytes, definitions: DefinitionTable, imported_definitions: dict[str, Any] | None = None
) -> DeserializedMessage:
    """Unpickle `data`, which was serialized for the table `definitions`.

    Args:
        imported_definitions: Receives, by variable name, what was imported from local modules.
            This process may have other versions of those than the sender.
    """
    if imported_definitions is None:
        imported_definitions = {}
    unpickler = _MessageUnpickler(data, imported_definitions)
    token = _current_table.set(definitions)
    try:
        value = unpickler.load()
        return DeserializedMessage(value, definitions + unpickler.load())
    finally:
        _current_table.reset(token)


def _get_definition(index: int) -> Any:
    return _current_table.get()[index]


class _ItemRunner:
    """The function of one map, loaded in this worker.

    Attributes:
        definitions: The table of the definitions that came with the function.
        imported_definitions: What unpickling has imported from local modules, by variable name.
    """

    def __init__(self, map_id: str, serialized_function: bytes) -> None:
        self.map_id = map_id
        self.imported_definitions: dict[str, Any] = {}
        message = deserialize_message(serialized_function, [], self.imported_definitions)
        self.definitions = message.definitions
        self._function: BoundFunction = message.value
        self._step = Step(self._function.function, self._function.option_values)
        self._shared_inputs = SharedInputs()
        # The files that items read while they changed the function or its bound arguments.
        self._map_file_inputs: Inputs = {}

    def run_item(self, item: Any, definitions: DefinitionTable) -> ItemResult:
        """Run and track the call for `item`, and serialize its outcome for `definitions`."""
        function, _, args, kwargs = self._function
        try:
            with suspend_tracking():
                context = get_step_context()
                resolver = context.create_resolver(self._step.options.ignore, self._shared_inputs)
                arguments = self._step.bind_item(function, args, kwargs, item)
                resolver.set_arguments(arguments.values, arguments.varying_parameters)
                request = context.create_request(self._step)
                execution = CallExecution(request, resolver, is_in_worker=True)
                initial_entry_count = _count_function_cache_entries(execution)
            with execution:
                result = self._function.invoke(item)
            if execution.is_interrupted:  # The function caught it and returned a partial result.
                raise KeyboardInterrupt
            with suspend_tracking():
                report = self._create_report(execution, arguments, initial_entry_count)
                return ItemResult(_serialize_result(result, definitions), report)
        except Exception as error:
            traceback_text = "".join(traceback.format_exception(error))
            return ItemResult(_serialize_error(error, definitions), None, traceback_text)

    def _create_report(
        self, execution: CallExecution, arguments: CallArguments, initial_entry_count: int
    ) -> WorkerReport:
        """Return the report of the finished `execution`.

        Args:
            arguments: The arguments of the call.
            initial_entry_count: The size of the reachable function caches before the call.
        """
        dependencies = execution.collect_dependencies()
        inputs: Inputs = {}
        for key, digest in dependencies.inputs.items():
            if key.kind is InputKind.VARIABLE and get_required_module(key):
                inputs[key] = _initial_module_digests.setdefault(key, digest)
            elif key.kind not in _CALLER_INPUT_KINDS:
                inputs[key] = digest

        graphs = execution.tracker.read_graphs
        changed_variables = [
            *execution.tracker.get_variables_assigned_by_call(),
            *(name for name, graph in graphs.items() if graph.find_mutations()),
        ]
        changed_shared_variables = [
            name
            for name in changed_variables
            if name.removeprefix(ARGUMENT_PREFIX) not in arguments.varying_parameters
        ]
        self._shared_inputs.record_call(
            None, graphs.values(), has_mutated_inputs=bool(changed_shared_variables)
        )
        if (
            changed_shared_variables
            or _count_function_cache_entries(execution) != initial_entry_count
        ):
            self._retain_file_inputs(changed_shared_variables, inputs)
        if changed_variables:
            inputs |= WORKER_ONLY_INPUTS
        return WorkerReport(
            inputs=_process_file_inputs | self._map_file_inputs | inputs,
            ignored_inputs=dependencies.ignored_inputs,
            untracked_resources=dependencies.untracked_resources,
            stat_signatures=execution.resolver.files.stat_signatures,
            outputs=execution.recording.get_outputs(),
            seconds=execution.elapsed_seconds,
            dollars=execution.dollars,
            imported_definitions=self._get_imported_definition_digests(execution),
        )

    def _get_imported_definition_digests(self, execution: CallExecution) -> Inputs:
        """Return the digests of the imported definitions that `execution` could reach."""
        graphs = execution.tracker.read_graphs.values()
        keys = (
            make_variable_key(variable_name)
            for variable_name, definition in self.imported_definitions.copy().items()
            if any(graph.get_node_index(definition) is not None for graph in graphs)
        )
        return {
            key: _initial_module_digests.setdefault(key, execution.resolver.compute_digest(key))
            for key in keys
        }

    def _retain_file_inputs(self, changed_variables: list[str], inputs: Inputs) -> None:
        """Add the files in `inputs` to each later item that can see `changed_variables`.

        For example, an item that loads a model into a global has read its file for them too.
        """
        is_confined_to_map = bool(changed_variables) and all(
            name.startswith(ARGUMENT_PREFIX) for name in changed_variables
        )
        file_inputs = self._map_file_inputs if is_confined_to_map else _process_file_inputs
        file_inputs |= {key: digest for key, digest in inputs.items() if is_on_disk(key)}


_current_runner: _ItemRunner | None = None
_runner_lock = threading.Lock()


def run_batch(request: BatchRequest) -> BatchReply:
    """Run the items of `request` in order, until one fails or the batch's time limit is reached."""
    global _current_runner
    with _runner_lock, suspend_tracking():  # Imports by unpickling are not inputs of an item.
        runner = _current_runner
        if runner is None or runner.map_id != request.map_id:
            if not request.serialized_function:
                return BatchReply(request.batch_id, None, 0.0, {})
            runner = _current_runner = _ItemRunner(request.map_id, request.serialized_function)
    start_time = time.perf_counter()
    with suspend_tracking():
        items, definitions = deserialize_message(
            request.serialized_items, runner.definitions, runner.imported_definitions
        )
    results = []
    for item in items:
        results.append(runner.run_item(item, definitions))
        if not results[-1].report or time.perf_counter() - start_time > _MAX_BATCH_SECONDS:
            break
    seconds = time.perf_counter() - start_time
    with suspend_tracking():
        # Items may import local modules that the caller does not.
        source_signatures = _get_cached_source_signatures(len(sys.modules))
    return BatchReply(request.batch_id, results, seconds, source_signatures)


def compute_digests(keys: Sequence[InputKey]) -> Inputs:
    """Return the digests that the inputs `keys` have on this machine."""
    with suspend_tracking():
        for module_name in filter(None, map(get_required_module, keys)):
            with suppress(ImportError):
                import_module(module_name)
        resolver = get_step_context().create_resolver()
        return {key: resolver.compute_digest(key) for key in keys}


def read_source_signatures() -> SourceSignatures:
    """Return the stat signature of the source file of each local module in this process."""
    return {path: read_stat_signature(path) for path in list_local_module_files()}


def read_stat_signature(path: str) -> str:
    """Return the stat signature of `path`, or `MISSING_DIGEST`."""
    try:
        return format_stat_signature(os.stat(path))
    except OSError:
        return MISSING_DIGEST


@lru_cache(maxsize=1)
def _get_cached_source_signatures(module_count: int) -> SourceSignatures:
    """Return `read_source_signatures()`, which is called again only when `module_count` changes."""
    return read_source_signatures()


def _count_function_cache_entries(execution: CallExecution) -> int:
    """Return the total size of the `lru_cache` functions that `execution` can reach."""
    return sum(
        function.cache_info().currsize
        for graph in execution.tracker.read_graphs.values()
        for function in graph.cached_functions
    )


def _serialize_result(result: Any, definitions: DefinitionTable) -> bytes:
    try:
        return serialize_message(result, definitions).data
    except Exception as error:
        raise CheckpointError(
            f"The worker cannot serialize the result ({summarize_error(error)}). Return plain data."
        ) from error


def _serialize_error(error: Exception, definitions: DefinitionTable) -> bytes:
    """Serialize `error`, or a `RuntimeError` with its summary if it fails a round trip."""
    try:
        data = serialize_message(error, definitions).data
        deserialize_message(data, definitions)
    except Exception:
        return serialize_message(RuntimeError(summarize_error(error)), definitions).data
    return data
