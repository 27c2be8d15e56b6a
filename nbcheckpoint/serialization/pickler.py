"""The two picklers, which both extend cloudpickle.

`StatePickler` writes checkpoints. It stores large arrays out of band, preserves views of shared
memory, refers to live inputs and to the notebook's definitions, and replaces secrets by
placeholders. `PortablePickler` writes for worker processes and exported files.
"""

import enum
import operator
import pickle
import sys
import types
import weakref
from annotationlib import ForwardRef
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import EnumType
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    LazyImportType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NewType, TypeAliasType

import cloudpickle
lazy import numpy as np

from nbcheckpoint._cpython import (
    get_cached_annotations,
    has_same_instance_size,
    pause_garbage_collection,
)
from nbcheckpoint.errors import (
    USER_CODE_ERRORS,
    Reason,
    ReasonCode,
    UnsupportedObjectError,
    get_failure_reason,
)
from nbcheckpoint.serialization import (
    annotations,
    function_source,
    nan_identity,
    omitted_attributes,
    pickle_protocol,
    rebuild,
    reconstructors,
    set_order,
    type_expressions,
)
from nbcheckpoint.serialization.adapter import (
    MIN_OUT_OF_BAND_BYTES,
    Adapter,
    ArrayCopy,
    OutOfBandArray,
)
from nbcheckpoint.serialization.adapters import definitions
from nbcheckpoint.serialization.adapters.iterator_state import find_iterator_adapter
from nbcheckpoint.serialization.adapters.raw_state import RawStateAdapter
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.bulk_lists import find_released_items
from nbcheckpoint.serialization.bytecode import AttributePath, analyze_code
from nbcheckpoint.serialization.containers import get_instance_reducer
from nbcheckpoint.serialization.flattening import InstanceFlattener
from nbcheckpoint.serialization.function_source import StoredCode
from nbcheckpoint.serialization.identity_index import get_identity
from nbcheckpoint.serialization.object_graph import ObjectGraph, build_node_table
from nbcheckpoint.serialization.pickle_protocol import (
    PICKLE_PROTOCOL,
    get_dispatch_table,
    get_native_base,
    reduce_module_attribute,
)
from nbcheckpoint.serialization.raw_state import find_library_objects
from nbcheckpoint.serialization.reconstruction.definitions import (
    get_cell_contents,
    has_user_creation_hook,
)
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, Namespace, is_library_module
from nbcheckpoint.serialization.secret_masking import mask_secrets
from nbcheckpoint.serialization.secrets import SecretRegistry, is_credential_name
from nbcheckpoint.serialization.shared_dicts import wrap_shared_dict_reducer
from nbcheckpoint.serialization.singletons import wrap_singleton_reducer
from nbcheckpoint.timeouts import limit_time_and_recursion
lazy from nbcheckpoint.serialization import frame_memory, shared_memory

# The persistent ID of a value with a secret: whether it is `bytes`, and its text with placeholders.
type HiddenText = tuple[bool, str]
# `dataclass` evaluates annotations, which would import NumPy. An alias stays unevaluated.
type _OwnerIndex = shared_memory.MemoryOwnerIndex
type _FrameInputs = frame_memory.FrameInputs
type _Reducer = Callable[[Any], Any]

_DEFINITION_TYPES = (ModuleType, LazyImportType, type, FunctionType, BuiltinFunctionType)


@dataclass
class PicklerOptions:
    """What a pickle may refer to, instead of containing it.

    Attributes:
        namespace: The notebook's globals.
        owned_definitions: The notebook's functions and classes to pickle by value. The others are
            pickled by name.
        node_table: Live objects that are pickled by index, and that the loader must supply.
        owner_index: The arrays in `node_table`. A view of one is pickled as a view.
        frame_inputs: The data frames in `node_table`, of which an array may be a view too.
        shared_blocks: The identities of pandas' blocks that are pickled as views, not as copies.
        backing_arrays: By layout key, the memory from which each overlapping array is rebuilt.
        get_persistent_id: Returns the replacement of an object that contains a secret, or None.
        is_inline: Whether large buffers also stay in the stream.
        self_pickled_classes: The classes whose omitted attributes may have made pickling fail.
        flattener: Separates the creation of instances from their state, to limit recursion.
        saves_iterators: Whether to support generators and other unfinished iterators.
    """

    namespace: Namespace
    owned_definitions: set[str]
    node_table: list[Any] = field(default_factory=list)
    owner_index: _OwnerIndex | None = None
    frame_inputs: _FrameInputs | None = None
    shared_blocks: frozenset[int] = frozenset()
    backing_arrays: dict[Any, Any] = field(default_factory=dict)
    get_persistent_id: Callable[[Any], HiddenText | None] | None = None
    is_inline: bool = False
    self_pickled_classes: frozenset[type] = frozenset()
    flattener: InstanceFlattener | None = None
    saves_iterators: bool = False


class StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that keeps its output in memory, and records what the pickle depends on.

    Attributes:
        chunks: The buffers that make up the stream.
        out_of_band_arrays: The arrays outside the stream, in the order in which loading uses them.
        text_arrays: The out-of-band arrays that may contain text, and so secrets.
        visited_arrays: All pickled arrays that may share memory, other than `linked_arrays`.
        linked_arrays: The arrays that were pickled as views of live objects.
        block_reducer: The reducer of pandas' blocks, if the pickle has an object of pandas.
        used_definitions: The notebook's definitions that were pickled by name.
        read_globals: The notebook's globals that the pickled functions read.
        module_names: The modules of the pickled objects.
        last_completed_class: The latest class to whose own pickle omitted attributes were added.
        last_raw_class: The latest class to whose own pickle the raw state was added.
    """

    def __init__(self, options: PicklerOptions) -> None:
        find_library_objects.cache_clear()
        self.chunks: list[Any] = []
        self.out_of_band_arrays: list[Any] = []
        self.text_arrays: list[Any] = []
        self.visited_arrays: list[Any] = []
        self.linked_arrays: list[Any] = []
        self.block_reducer: frame_memory.BlockReducer | None = None
        self.used_definitions: set[str] = set()
        self.read_globals: set[AttributePath] = set()
        self.module_names: set[str] = set()
        self.last_completed_class: type | None = None
        self.last_raw_class: type | None = None
        self._options = options
        self._alias_parameters: dict[int, tuple[Any, int]] = {}  # identity -> alias and index
        self._reducers: dict[type, _Reducer | None] = {}
        self.dispatch_table = get_dispatch_table()
        if options.get_persistent_id:
            self.persistent_id = options.get_persistent_id
        # Callbacks use a weak proxy. With a reference cycle, the memo would keep the pickled
        # values alive until the next garbage collection.
        proxy = self._weak_self = weakref.proxy(self)
        file = SimpleNamespace(write=lambda data: proxy._append_chunk(data))
        super().__init__(file, PICKLE_PROTOCOL, lambda buffer: proxy._route_buffer(buffer))
        if options.node_table:
            self.memo = _build_memo(options.node_table)

    def reducer_override(self, obj: Any) -> Any:
        """Return the `__reduce__` value of `obj`, or `NotImplemented` for the default one."""
        cls = type(obj)
        try:
            reducer = self._reducers[cls]
        except KeyError:
            reducer = self._reducers[cls] = self._select_reducer(cls)
            self.module_names.add(cls.__module__)
        return reducer(obj) if reducer else NotImplemented

    def _select_reducer(self, cls: type) -> _Reducer | None:
        proxy = self._weak_self
        if issubclass(cls, type) or cls is FunctionType:
            return lambda obj: proxy._reduce_definition(obj)
        if cls is CellType:
            return _reduce_cell
        if cls is CodeType:
            return _reduce_code
        if cls is ForwardRef:
            return type_expressions.reduce_forward_reference
        if type(cls) is type and cls in type_expressions.LAZY_TYPES:
            return lambda obj: proxy._reduce_type_expression(obj)
        if cls is ArrayCopy or cls is getattr(sys.modules.get("numpy"), "ndarray", None):
            options = self._options
            reducer = shared_memory.ArrayReducer(
                options.owner_index,
                options.backing_arrays,
                options.is_inline,
                self.visited_arrays,
                self.linked_arrays,
                options.frame_inputs.find_owner if options.frame_inputs else None,
            )
            return reducer.reduce_copy if cls is ArrayCopy else reducer.reduce_array
        if self._options.saves_iterators and (adapter := find_iterator_adapter(cls)):
            return adapter.reduce_object
        instance_reducer = self._select_instance_reducer(cls)
        if str(cls.__module__).partition(".")[0] == "pandas":
            self.block_reducer = self.block_reducer or frame_memory.BlockReducer(
                self._options.frame_inputs, self._options.shared_blocks
            )
            return self.block_reducer.wrap_reducer(cls, instance_reducer)
        return instance_reducer

    def _select_instance_reducer(self, cls: type) -> _Reducer | None:
        proxy = self._weak_self
        adapter = get_adapter(cls)
        is_raw = type(adapter) is RawStateAdapter
        if is_raw and cls in self._options.self_pickled_classes:
            adapter = Adapter()
        base_reducer = reducer = get_instance_reducer(cls) or adapter.get_reducer(cls)
        if type(adapter) is RawStateAdapter:
            reducer = lambda obj: proxy._reduce_raw_state(obj, base_reducer)  # noqa: E731
        elif adapter.saves_omitted_attributes and omitted_attributes.may_omit_attributes(cls):
            reducer = lambda obj: proxy._reduce_completely(obj, base_reducer)  # noqa: E731
        if is_raw or type(adapter) is Adapter:
            reducer = wrap_shared_dict_reducer(cls, wrap_singleton_reducer(cls, reducer))
        if shared_dicts := pickle_protocol.get_class_dicts(cls):
            reducer = partial(pickle_protocol.reduce_shared_state, shared_dicts, reducer)
        flattener = self._options.flattener
        return flattener.wrap_reducer(cls, reducer) if flattener else reducer

    def _reduce_raw_state(self, obj: Any, reducer: _Reducer) -> Any:
        self.last_raw_class = type(obj)
        return reducer(obj)

    def _reduce_completely(self, obj: Any, reducer: _Reducer | None) -> Any:
        """Return the `__reduce__` value of `obj`, with the attributes that its class omits."""
        cls: type = type(obj)
        fields = reducer(obj) if reducer else NotImplemented
        if fields is NotImplemented:
            reduction = pickle_protocol.reduce_object(obj)
        elif pickle_protocol.has_user_reduce(cls):
            reduction = pickle_protocol.parse_reduce_value(obj, fields)
        else:
            return fields  # An adapter has replaced the pickle of this class.
        if isinstance(reduction, str):
            return reduction
        attributes = omitted_attributes.find_omitted_attributes(obj, reduction)
        has_failed = cls in self._options.self_pickled_classes
        if omitted_attributes.has_user_reducer(cls):
            # The user's method may keep a credential off the disk.
            if has_failed or any(map(is_credential_name, attributes)):
                return reduction.to_reduce_value()
        elif has_failed:
            required_names = omitted_attributes.select_required_names(cls, attributes)
            attributes = {
                name: value
                for name, value in attributes.items()
                if name in required_names or self._can_pickle_attribute(obj, value)
            }
        if attributes and not has_failed:
            self.last_completed_class = cls
        return omitted_attributes.add_attributes(obj, reduction, attributes).to_reduce_value()

    def _can_pickle_attribute(self, owner: Any, value: Any) -> bool:
        """Return whether `value` can be pickled, apart from its references to `owner`."""
        options = replace(self._options, node_table=[*self._options.node_table, owner])
        try:
            StatePickler(options).dump(value)
        except USER_CODE_ERRORS:
            return False
        return True

    def _append_chunk(self, data: Any) -> None:
        self.chunks.append(data.raw() if type(data) is pickle.PickleBuffer else data)

    def _route_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Return True to keep `buffer` in the stream. Otherwise record it as out of band."""
        view = buffer.raw()
        if type(view.obj) is OutOfBandArray:
            array = view.obj.array
            may_contain_text = _has_text_fields(array.dtype)
        elif view.nbytes >= MIN_OUT_OF_BAND_BYTES and not self._options.is_inline:
            array = np.frombuffer(view, np.uint8)
            may_contain_text = True
        else:
            return True
        self.out_of_band_arrays.append(array)
        if may_contain_text:
            self.text_arrays.append(array)
        return False

    def _reduce_definition(self, obj: Any) -> Any:
        """Return the `__reduce__` value of the function or class `obj`."""
        name = get_definition_name(obj, self._options.namespace)
        if name and name not in self._options.owned_definitions:
            self.used_definitions.add(name)
            return reconstructors.get_used_definition, (name,)
        if get_import_name(obj):
            self.module_names.add(obj.__module__)
            return definitions.reduce_public_object(obj) or NotImplemented
        if obj is CodeType:  # The loader intercepts the name that cloudpickle has for this type.
            return getattr, (types, "CodeType")
        if reference := _reduce_renamed_definition(obj) or _reduce_generated_class(obj):
            return reference
        is_function = type(obj) is FunctionType
        reduction = self._reduce_function(obj) if is_function else super().reducer_override(obj)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        constructor, arguments, state, _, _, state_setter = reduction
        enum_members: dict[str, Any] = {}
        if isinstance(obj, type):
            arguments, enum_members = _adjust_class_arguments(obj, arguments)
            if not isinstance(obj, EnumType) and has_user_creation_hook(obj):
                constructor, arguments = reconstructors.create_class, arguments[:4]
            elif _has_generated_slots(obj):
                constructor, arguments = reconstructors.create_slotted_class, arguments[:4]
            elif isinstance(adapter := get_adapter(type(obj)), definitions.ClassAdapter):
                constructor, arguments = adapter.get_factory_call(obj) or (constructor, arguments)
            attributes = {key: value for key, value in state[0].items() if key not in enum_members}
            _add_class_annotations(obj, attributes)
            state = attributes, state[1]
        return (
            reconstructors.create_owned_definition,
            (name, constructor, arguments),
            (state_setter, state, enum_members),
            None,
            None,
            reconstructors.fill_definition,
        )

    def _reduce_function(self, function: FunctionType) -> tuple[Any, ...]:
        """Return the `__reduce__` value of `function`, which keeps its module's live globals."""
        attributes = {name: getattr(function, name) for name in annotations.FUNCTION_ATTRIBUTES}
        attributes["__annotate__"] = function.__annotate__
        attributes["__annotations__"] = get_cached_annotations(function)
        state_fields = attributes, None, None, reconstructors.fill_function
        if factory_call := definitions.get_factory_call(function):
            return *factory_call, *state_fields
        if target := rebuild.get_placeholder_target(function):
            return reconstructors.create_placeholder, (target,), *state_fields
        scope: str | Namespace | None = definitions.get_function_scope(function)
        if scope == NOTEBOOK_SCOPE:
            self.read_globals |= analyze_code(function.__code__).reads
        elif scope is None:  # cloudpickle finds the globals that it uses, and their submodules.
            duplicate = annotations.copy_without_annotations(function)
            _, (_, scope, *_), (_, slots), *_ = self._dynamic_function_reduce(duplicate)
            attributes["__globals__"] = slots["__globals__"]
            attributes["<submodules>"] = slots["_cloudpickle_submodules"]
        arguments = (
            StoredCode.from_code(function.__code__),
            function_source.get_source(function),
            scope,
            annotations.get_closure(function),
        )
        return reconstructors.create_function, arguments, *state_fields

    def _reduce_type_expression(self, obj: Any) -> Any:
        """Return the `__reduce__` value of the type alias or type parameter `obj`."""
        if type_expressions.is_importable(obj):
            return obj.__name__
        if alias_and_index := self._alias_parameters.get(get_identity(obj)):
            return reconstructors.get_type_parameter, alias_and_index
        evaluators = list(type_expressions.get_evaluators(obj).values())
        if not evaluators:
            attributes = type_expressions.get_eager_attributes(obj)
            arguments = type(obj), obj.__name__, obj.__module__, attributes
            return reconstructors.create_eager_object, arguments
        for index, parameter in enumerate(getattr(obj, "__type_params__", ())):
            self._alias_parameters[get_identity(parameter)] = obj, index
            evaluators += type_expressions.get_evaluators(parameter).values()
        scope = definitions.get_function_scope(evaluators[0]) or NOTEBOOK_SCOPE
        if scope == NOTEBOOK_SCOPE:
            for evaluator in evaluators:
                self.read_globals |= analyze_code(evaluator.__code__).reads
        return type_expressions.reduce_lazy_object(obj, scope)


class PortablePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that preserves deferred annotations, slots and the user's exceptions.

    cloudpickle itself evaluates the annotations of a function, and drops those of a class.
    """

    def reducer_override(self, obj: Any) -> Any:
        """Return the `__reduce__` value of `obj`, or `NotImplemented` for the default one."""
        cls = type(obj)
        if cls is ForwardRef:
            return partial(ForwardRef, module=obj.__forward_module__), (obj.__forward_arg__,)
        if cls is NewType:
            return type_expressions.reduce_new_type(obj)
        if cls is TypeAliasType and not type_expressions.is_importable(obj):
            create_alias = partial(TypeAliasType, type_params=obj.__type_params__)
            return create_alias, (obj.__name__, obj.__value__)
        if cls.__name__ == "_lru_cache_wrapper" and obj.__module__ == NOTEBOOK_SCOPE:
            return operator.call, (lru_cache(**obj.cache_parameters()), obj.__wrapped__)
        if _is_plain_user_exception(cls):
            return cls.__new__, (cls, *obj.args), vars(obj)
        reduction = _reduce_renamed_definition(obj) or super().reducer_override(obj)
        if isinstance(obj, type) and reduction is not NotImplemented and len(reduction) > 2:
            _, arguments, (attributes, _), *_ = reduction
            _add_class_annotations(obj, attributes)
            if not isinstance(obj, EnumType):
                class_body = arguments[3]
                class_body.update(_get_declared_slots(obj))
        return reduction

    def _dynamic_function_reduce(self, function: FunctionType) -> Any:
        duplicate = annotations.copy_without_annotations(function)
        reduction = super()._dynamic_function_reduce(duplicate)
        _, _, (_, slots), *_ = reduction
        cached_annotations = get_cached_annotations(function)
        if cached_annotations is None:
            slots["__annotate__"] = function.__annotate__
        else:
            slots["__annotations__"] = cached_annotations
        return reduction


def dump_object(payload: Any, options: PicklerOptions, secrets: SecretRegistry) -> StatePickler:
    """Pickle `payload`, and return the pickler that has the output.

    Overlapping arrays, secrets and NaNs are rare, so each is handled by a further pass only if the
    previous pass found one.

    Raises:
        UnsupportedObjectError: `payload` contains a secret that no placeholder can replace.
            Pickling may also raise any of `USER_CODE_ERRORS`.
    """
    pickler = _run_pickler(payload, options)
    if pickler.block_reducer and (
        blocks := pickler.block_reducer.find_shared_blocks(
            [*pickler.visited_arrays, *pickler.linked_arrays], options.frame_inputs
        )
    ):
        options = replace(options, shared_blocks=frozenset(map(id, blocks)))
        pickler = _run_pickler(payload, options)
    if len(pickler.visited_arrays) > 1 and (
        backing_arrays := _find_backing_arrays(pickler.visited_arrays)
    ):
        options = replace(options, backing_arrays=backing_arrays)
        pickler = _run_pickler(payload, options)
    if _contains_secret(pickler, secrets):
        options = replace(options, get_persistent_id=partial(_hide_text, secrets))
        pickler = _run_pickler(payload, options)
        if _contains_secret(pickler, secrets):
            raise UnsupportedObjectError(
                "it holds a secret, and secrets are never stored", ReasonCode.HOLDS_SECRET
            )
    array_buffers = _list_array_buffers(pickler)
    secrets.infer_from_pickle([*pickler.chunks, *array_buffers], partial(_list_memoized, pickler))
    include_utf32 = bool(secrets.inferred_secrets) and _has_unicode_array(pickler)
    if any(map(partial(secrets.find_inferred_secrets, include_utf32=include_utf32), array_buffers)):
        options = replace(options, is_inline=True)  # Only the stream can be masked.
        pickler = _run_pickler(payload, options)
    if nan_identity.contains_nan(pickler.chunks):
        pickler = _dump_with_shared_nans(payload, options)
    set_order.append_set_layouts(pickler, options.node_table)
    if secrets.inferred_secrets:
        pickler.chunks = mask_secrets(pickler.chunks, secrets, include_utf32=include_utf32)
    return pickler


def _dump_with_shared_nans(payload: Any, options: PicklerOptions) -> StatePickler:
    """Pickle `payload` so that `np.nan` and `math.nan` keep their identity."""
    reserved_entries = [object() for _ in range(nan_identity.RESERVED_ENTRY_COUNT)]
    pickler = _run_pickler(
        payload,
        replace(
            options,
            node_table=[*options.node_table, *reserved_entries],
            get_persistent_id=nan_identity.make_token_getter(options.get_persistent_id),
        ),
    )
    pickler.chunks = nan_identity.replace_tokens(pickler.chunks, len(options.node_table))
    return pickler


def dump_variables(
    values: dict[str, Any], options: PicklerOptions, secrets: SecretRegistry
) -> tuple[StatePickler, dict[str, Reason]]:
    """Pickle a dict of those `values` that can be pickled.

    Returns:
        The pickler, and by name the reason for each value that was omitted.
    """
    failures: dict[str, Reason] = {}
    try:
        return dump_object(values, options, secrets), {}
    except USER_CODE_ERRORS as error:
        if len(values) == 1:
            failures = dict.fromkeys(values, get_failure_reason(error))
    for name in [name for name in values if name not in failures]:
        try:
            dump_object(values[name], options, secrets)
        except USER_CODE_ERRORS as error:
            failures[name] = get_failure_reason(error)
    remaining = {name: value for name, value in values.items() if name not in failures}
    return dump_object(remaining, options, secrets), failures


def find_pickled_objects(
    pickler: StatePickler, graphs: Sequence[ObjectGraph], candidates: list[Any]
) -> list[list[Any]]:
    """Return the objects of each of `graphs`, and then of `candidates`, that `pickler` has pickled.

    This may clear the pickler's memo, so it can be called only once.
    """
    if sum(map(len, pickler.chunks)) < sum(len(graph.nodes) for graph in graphs):
        pickled = {identity: obj for identity, (_, obj) in pickler.memo.copy().items()}
        results = [
            [
                obj
                for obj in pickled.values()
                if obj is graph.root or graph.get_node_index(obj) is not None
            ]
            for graph in graphs
        ]
        return [*results, [obj for obj in candidates if id(obj) in pickled]]
    # The memo refers to each pickled object. For a long stream, comparing reference counts before
    # and after clearing the memo is much faster than copying it.
    groups = [*map(build_node_table, graphs), candidates]
    with pause_garbage_collection():
        return find_released_items(groups, pickler.clear_memo)


def get_definition_name(obj: Any, namespace: Namespace) -> str | None:
    """Return the name of `obj` if it is a notebook function or class that `namespace` still has."""
    if not issubclass(type(obj), type | FunctionType) or obj.__module__ != NOTEBOOK_SCOPE:
        return None
    name: str = obj.__name__
    return name if namespace.get(name) is obj else None


def get_import_name(obj: Any) -> str | None:
    """Return `module:name` if `obj` is a function or class that is pickled as an import."""
    if not issubclass(type(obj), type | FunctionType) or obj.__module__ == NOTEBOOK_SCOPE:
        return None
    return f"{obj.__module__}:{obj.__qualname__}" if definitions.is_importable(obj) else None


def is_definition(value: Any) -> bool:
    """Return whether `value` is a module, lazy import, class, function or `lru_cache` wrapper."""
    cls = type(value)
    return issubclass(cls, _DEFINITION_TYPES) or cls.__name__ == "_lru_cache_wrapper"


def _run_pickler(payload: Any, options: PicklerOptions) -> StatePickler:
    """Pickle `payload`, and repeat a failed attempt where other options may succeed."""
    pickler = StatePickler(options)
    try:
        with pause_garbage_collection(), limit_time_and_recursion(is_library_module):
            if options.flattener:
                flat_payload = options.flattener.flatten_payload(payload, pickler.dump)
                pickler = StatePickler(options)
                pickler.dump(flat_payload)
            else:
                pickler.dump(payload)
    except Exception as error:
        flattener = InstanceFlattener() if options.flattener else None
        classes = options.self_pickled_classes
        is_too_deep = isinstance(error.__cause__, RecursionError)  # from cloudpickle
        if is_too_deep and not flattener:
            flattener = InstanceFlattener()
        elif is_too_deep and pickler.last_raw_class:  # Its own pickle may flatten a linked list.
            classes |= {pickler.last_raw_class}
        elif pickler.last_completed_class:  # It may omit attributes because pickle rejects them.
            classes |= {pickler.last_completed_class}
        else:
            raise
        options = replace(options, flattener=flattener, self_pickled_classes=classes)
    else:
        return pickler
    return _run_pickler(payload, options)


def _build_memo(node_table: list[Any]) -> dict[int, tuple[int, Any]]:
    """Return a memo with which a pickler refers to each object in `node_table` by its index."""
    memo: dict[int, tuple[int, Any]] = {}
    for index, obj in enumerate(node_table):
        # The size of the memo determines the next index, so a duplicate also needs an entry.
        entry = object() if get_identity(obj) in memo else obj
        memo[get_identity(entry)] = index, entry
    return memo


def _reduce_renamed_definition(obj: Any) -> tuple[Any, ...] | None:
    """Refer to a library's class or function by its module attribute, if that is not its name.

    The annotations of a `TypedDict` refer to `typing._TypedDict`, whose name is "TypedDict".
    Return None for any other `obj`.
    """
    is_function = type(obj) is FunctionType and is_library_module(obj.__globals__.get("__name__"))
    if not (is_function or isinstance(obj, type)) or not is_library_module(obj.__module__):
        return None
    if vars(sys.modules[obj.__module__]).get(obj.__qualname__, obj) is obj:
        return None
    return reduce_module_attribute(obj.__module__, obj)


def _reduce_generated_class(obj: Any) -> tuple[Any, ...] | None:
    """Refer to a library's generated class by the object whose unpickling generates it again.

    That object is an attribute of the class. Return None for any other `obj`.
    """
    if isinstance(obj, type) and is_library_module(obj.__module__):
        for owner in vars(obj).values():
            adapter = get_adapter(type(owner))
            if type(adapter) is RawStateAdapter and (name := adapter.find_local_name(owner, obj)):
                return getattr, (owner, name)
    return None


def _get_declared_slots(cls: type) -> dict[str, Any]:
    """Return the `__slots__` entry that the body of `cls` needs when it is created."""
    is_named_tuple = {"_fields", "__orig_bases__"} <= vars(cls).keys()  # It declares its own.
    if "__slots__" in vars(cls) and not is_named_tuple:
        return {"__slots__": vars(cls)["__slots__"]}
    return {}


def _has_generated_slots(cls: type) -> bool:
    """Return whether `cls` has slots, and a metaclass whose `__new__` assigns `__slots__`."""
    constructor = type(cls).__new__
    return (
        bool(vars(cls).get("__slots__"))
        and type(constructor) is FunctionType
        and "__slots__" in constructor.__code__.co_consts
    )


def _add_class_annotations(cls: type, attributes: dict[str, Any]) -> None:
    """Add the `__annotate__` function of `cls` to the `attributes` that cloudpickle collected."""
    if annotate := vars(cls).get("__annotate_func__"):
        # Setting it clears what a metaclass has cached, so it must precede the stored cache.
        attributes["__annotate__"] = annotate
        for name in ("__annotations_cache__", "__annotations__"):
            if name in attributes:
                attributes["__annotations_cache__"] = attributes.pop(name)


def _is_plain_user_exception(cls: Any) -> bool:
    """Return whether `cls` is a user's exception class with no reducer and no native fields.

    Pickle would call its `__init__` with `args`, which it may not accept.
    """
    return (
        issubclass(cls, BaseException)
        and not is_library_module(cls.__module__)
        and cls.__reduce__ is BaseException.__reduce__
        and cls.__reduce_ex__ is object.__reduce_ex__
        and has_same_instance_size(get_native_base(cls), BaseException)
    )


def _adjust_class_arguments(cls: type, arguments: tuple[Any, ...]) -> tuple[Any, dict[str, Any]]:
    """Correct the constructor `arguments` that cloudpickle has for `cls`.

    The originals would lose slots and the attributes of enum members, and their tracking ID would
    make loading overwrite a live class.

    Returns:
        The new arguments, and the attributes of each enum member.
    """
    *leading, body, _tracking_id, extra = arguments
    if isinstance(cls, enum.EnumType):
        members: dict[str, Any] = dict(cls.__members__)
        leading[3] = {name: member._value_ for name, member in members.items()}
        member_attributes = {name: dict(vars(member)) for name, member in members.items()}
        return (*leading, body, None, extra), member_attributes
    return (*leading, body | _get_declared_slots(cls), None, extra), {}


def _reduce_cell(cell: CellType) -> tuple[Any, ...]:
    contents = get_cell_contents(cell)
    return reconstructors.create_cell, (), contents, None, None, reconstructors.set_cell_contents


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    source = function_source.get_code_source(code, code.co_filename)
    return reconstructors.create_code, (StoredCode.from_code(code), source)


def _find_backing_arrays(arrays: list[Any]) -> dict[Any, Any]:
    """Map the layout key of each of `arrays` that overlaps another to memory that spans both."""
    backing_arrays: dict[Any, Any] = {}
    for indexes in shared_memory.find_overlapping_groups(arrays):
        members = [arrays[index] for index in indexes]
        backing_memory = shared_memory.get_backing_memory(members)
        backing_arrays |= dict.fromkeys(map(shared_memory.get_layout_key, members), backing_memory)
    return backing_arrays


def _hide_text(secrets: SecretRegistry, obj: Any) -> HiddenText | None:
    """Return the persistent ID of `obj` if it is a string or ASCII bytes that contain a secret."""
    if type(obj) is str:
        text = obj
    elif type(obj) is bytes and obj.isascii():
        text = obj.decode()
    else:
        return None
    hidden_text = secrets.hide_secrets(text)
    return (type(obj) is bytes, hidden_text) if hidden_text != text else None


def _contains_secret(pickler: StatePickler, secrets: SecretRegistry) -> bool:
    """Return whether the stream or an out-of-band array of `pickler` contains a secret."""
    array_buffers = _list_array_buffers(pickler)
    include_utf32 = _has_unicode_array(pickler)
    # Scan every buffer, because a scan also adds the passwords in URLs to `secrets`.
    results = [
        secrets.scan_buffer(buffer, include_utf32=include_utf32)
        for buffer in (*pickler.chunks, *array_buffers)
    ]
    return any(results)


def _list_array_buffers(pickler: StatePickler) -> list[Any]:
    """Return the bytes of each out-of-band array of `pickler` that may contain text."""
    return [array.ravel(order="K").view("u1") for array in pickler.text_arrays]


def _has_unicode_array(pickler: StatePickler) -> bool:
    dtypes = {array.dtype for array in pickler.visited_arrays}
    return any(dtype.kind != "S" and _has_text_fields(dtype) for dtype in dtypes)


def _list_memoized(pickler: StatePickler) -> list[Any]:
    return [obj for _, obj in pickler.memo.copy().values()]


def _has_text_fields(dtype: Any) -> bool:
    """Return whether the NumPy `dtype`, or one of its fields, is a string or raw bytes."""
    if dtype.names:
        return any(_has_text_fields(dtype[name].base) for name in dtype.names)
    return bool(dtype.kind in "SUV")
