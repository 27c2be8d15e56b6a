"""The adapter for a library's class that controls its own pickle, and has no specific adapter.

Such a pickle is made to send one object to another process. It need not reproduce every attribute,
nor the links to other objects, so this adapter adds the raw state.
"""

import copyreg
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain, islice
from operator import getitem
from types import BuiltinFunctionType, FunctionType
from typing import Any

from nbcheckpoint._cpython import is_python_class
from nbcheckpoint.errors import USER_CODE_ERRORS, ReasonCode, UnsupportedObjectError
from nbcheckpoint.serialization import omitted_attributes, pickle_protocol, reconstructors
from nbcheckpoint.serialization.adapter import Adapter, ObjectDescription, Patch
from nbcheckpoint.serialization.adapters.definitions import is_importable
from nbcheckpoint.serialization.bulk_lists import are_identical
from nbcheckpoint.serialization.pickle_names import PACKAGE_NAME
from nbcheckpoint.serialization.pickle_protocol import Reduction
from nbcheckpoint.serialization.raw_state import (
    SCALAR_TYPES,
    RawState,
    RawStateReader,
    has_all_raw_state,
)
from nbcheckpoint.serialization.reconstruction.raw_state import (
    ITEM_BASES,
    get_class_version,
    get_item_base,
    has_hidden_dict,
)
from nbcheckpoint.serialization.reduced import Reduced
from nbcheckpoint.serialization.scopes import is_library_module

# The tests cover what these packages omit. Keying it would only cause misses.
_TRUSTED_PACKAGES = frozenset(
    {"httpx", "matplotlib", "mpl_toolkits", "numpy", "pandas", "sqlalchemy", "torch"}
)
_MAX_NAME_COUNT = 100  # among the arguments of a lookup
_NEW_OBJECT_FUNCTIONS = (copyreg.__newobj__, copyreg.__newobj_ex__)  # type: ignore[attr-defined]


def needs_raw_state(cls: type) -> bool:
    """Return whether `cls` is a library's Python class whose pickle may differ from its state."""
    bases = [base for base in cls.__mro__[:-1] if is_python_class(base)]
    untrusted_bases = [base for base in bases if _is_untrusted_library_class(base)]
    if not untrusted_bases or omitted_attributes.has_user_reducer(cls):
        return False
    if has_hidden_dict(cls) and not get_item_base(cls):
        return False  # It is a proxy.
    if get_item_base(cls) and any(
        not pickle_protocol.CONTAINER_METHODS.isdisjoint(vars(base)) for base in untrusted_bases
    ):
        return True
    return cls in copyreg.dispatch_table or any(
        not pickle_protocol.PICKLE_METHODS.isdisjoint(vars(base)) for base in cls.__mro__[:-1]
    )


class RawStateAdapter(Adapter):
    """An adapter that keys, saves and patches the raw state, in addition to the library's pickle.

    Args:
        get_adapter: Returns the adapter of a class.
    """

    def __init__(self, get_adapter: Callable[[type], Adapter]) -> None:
        self._get_adapter = get_adapter

    def describe_reduction(self, obj: Any, reduction: Reduction) -> ObjectDescription:
        description = super().describe_reduction(obj, reduction)
        # The other attributes of an immutable object follow from its arguments.
        if _is_immutable(obj, reduction) or has_all_raw_state(obj, reduction):
            return description
        state = self._read_state(obj, reduction)
        items = None if _has_same_items(reduction, state) else state.items
        if not state.keyed_attributes and not items:
            return description
        return description._replace(state=(description.state, state.keyed_attributes, items))

    def get_reducer(self, cls: Any) -> Callable[[Any], Any] | None:
        return self.reduce_object

    def reduce_object(self, obj: Any) -> Any:
        if reference := pickle_protocol.reduce_sentinel(obj):
            return reference
        reduction = self.get_reduction(obj)
        if isinstance(reduction, str):
            return reduction
        cls: type = type(obj)
        is_immutable = _is_immutable(obj, reduction)
        if is_immutable and _is_reproduced(obj, reduction):
            omitted = self.find_omitted_attributes(obj, reduction)
            return omitted_attributes.add_attributes(obj, reduction, omitted).to_reduce_value()
        state = self._read_state(obj, reduction)
        if _has_only_raw_state(cls) and (is_immutable or _can_bypass_class(obj, reduction, state)):
            arguments = pickle_protocol.get_native_base(cls), cls
            state_fields = _order_state(obj, state), None, None, reconstructors.set_raw_state
            return reconstructors.create_subclass_instance, arguments, *state_fields
        # The library's state is set before the raw state is loaded. An omitted attribute may refer
        # to a parent, whose `__setstate__` expects a complete `obj`.
        first_step = (
            reconstructors.set_pickled_state,
            (obj, reduction.state, reduction.state_setter),
        )
        lookup = reduction[:2] if _may_be_lookup(cls, reduction) else None
        saved = Reduced(first_step), state.to_stored(), get_class_version(cls), lookup
        setter = reconstructors.correct_raw_state
        return reduction._replace(state=saved, state_setter=setter).to_reduce_value()

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        reduction = self.get_reduction(obj)
        if isinstance(reduction, str):
            return super().make_patch(obj, arguments_changed)
        cls: type = type(obj)
        state = self._read_state(obj, reduction)
        library_patch = None
        if arguments_changed and state.has_credential:  # Such a patch has every attribute.
            message = f"a {cls.__name__} holds a credential, which is never stored"
            raise UnsupportedObjectError(message, ReasonCode.HOLDS_SECRET)
        if not _has_only_raw_state(cls) or (state.local_attributes and not arguments_changed):
            function, _, arguments = super().make_patch(obj, arguments_changed)
            library_patch = function, arguments
        else:  # A local attribute may have changed too. If it cannot be saved, the cell runs.
            state.attributes |= state.local_attributes
        stored_class = cls if _can_pickle_class(cls) else None
        return reconstructors.patch_raw_state, obj, (stored_class, state.to_stored(), library_patch)

    def make_final_patches(self, obj: Any) -> list[Patch]:
        cls: type = type(obj)
        trusted_names = _get_trusted_names(cls)
        caches = RawStateReader(obj, None, self._get_adapter, (), trusted_names).read_caches()
        patches: list[Patch] = [(reconstructors.set_raw_state, obj, ((caches, None, None, {}),))]
        return (patches if caches else []) + super().make_final_patches(obj)

    def find_local_name(self, obj: Any, value: Any) -> str | None:
        """Return the attribute of `obj` that holds `value`, if only the library can rebuild it."""
        reduction = self.get_reduction(obj)
        if isinstance(reduction, str):
            return None
        attributes = self._read_state(obj, reduction).local_attributes
        return next((name for name in attributes if attributes[name] is value), None)

    def _read_state(self, obj: Any, reduction: Reduction) -> RawState:
        cls: type = type(obj)
        omitted = self.find_omitted_attributes(obj, reduction)
        required_names = omitted_attributes.select_required_names(cls, omitted)
        trusted_names = _get_trusted_names(cls)
        reader = RawStateReader(obj, reduction, self._get_adapter, required_names, trusted_names)
        return reader.read_state()


def _order_state(obj: Any, state: RawState) -> Any:
    """Return an object whose pickle yields the stored `state`, after setting most of it on `obj`.

    An omitted instance may be a parent, whose `__setstate__` reads the other attributes of `obj`.
    """
    late_names = {
        name for name, value in state.keyed_attributes.items() if is_python_class(type(value))
    }
    if not late_names:
        return state.to_stored()
    attributes = {name: value for name, value in state.attributes.items() if name not in late_names}
    first_step: Any = reconstructors.set_raw_state, (obj, (attributes, None, state.items, {}))
    return Reduced((getitem, ((Reduced(first_step), state.to_stored()), 1)))


def _get_package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _is_untrusted_library_class(cls: type) -> bool:
    package = _get_package(cls)
    if package in _TRUSTED_PACKAGES or package in sys.stdlib_module_names:
        return False
    return package != PACKAGE_NAME and is_library_module(cls.__module__)


@lru_cache(maxsize=4096)
def _get_trusted_names(cls: type) -> frozenset[str]:
    """Return the attributes that the bases of `cls` from `_TRUSTED_PACKAGES` know of."""
    bases = [base for base in cls.__mro__ if _get_package(base) in _TRUSTED_PACKAGES]
    return frozenset(chain.from_iterable(map(omitted_attributes.iterate_mentioned_names, bases)))


@lru_cache(maxsize=4096)
def _has_only_raw_state(cls: type) -> bool:
    """Return whether instances of `cls` have no native fields, other than built-in items."""
    return pickle_protocol.get_native_base(cls) in (object, *ITEM_BASES)


def _can_pickle_class(cls: type) -> bool:
    return is_importable(cls) or not is_library_module(cls.__module__)


def _has_value_hash(cls: Any) -> bool:
    return cls.__hash__ is not None and cls.__hash__ is not object.__hash__


def _is_immutable(obj: Any, reduction: Reduction) -> bool:
    """Return whether `obj` is a hashable value that `__new__` alone builds from its arguments."""
    cls: Any = type(obj)
    return (
        cls.__init__ is object.__init__
        and _has_value_hash(cls)
        and reduction.constructor in (*_NEW_OBJECT_FUNCTIONS, cls)
        and reduction.state is None
    )


def _is_reproduced(obj: Any, reduction: Reduction) -> bool:
    """Return whether the constructor of the immutable `obj` yields an equal value.

    It may simplify its arguments, as that of a symbolic expression does.
    """
    if _has_only_names(reduction.arguments) or not _can_pickle_class(type(obj)):
        return True
    try:
        duplicate = reduction.constructor(*reduction.arguments)
        return duplicate is obj or (type(duplicate) is type(obj) and bool(duplicate == obj))
    except USER_CODE_ERRORS:
        return False


def _can_bypass_class(obj: Any, reduction: Reduction, state: RawState) -> bool:
    """Return whether `state` alone rebuilds `obj`, without the constructor in `reduction`."""
    cls: type = type(obj)
    return not (
        state.local_attributes
        or state.references
        or hasattr(cls, "__setstate__")  # It may register `obj`, or migrate an older state.
        or _has_value_hash(cls)  # It may be a key of a dict in its own state.
        or _may_be_lookup(cls, reduction)
        or not _can_pickle_class(cls)
    )


def _may_be_lookup(cls: type, reduction: Reduction) -> bool:
    """Return whether the constructor in `reduction` may find an existing object by its name."""
    constructor: Any = reduction.constructor
    if constructor in _NEW_OBJECT_FUNCTIONS:
        is_allocator = type(cls.__new__) is BuiltinFunctionType
    else:
        is_allocator = (
            isinstance(constructor, type)
            and type(constructor.__new__) is BuiltinFunctionType
            and type(constructor).__call__ is type.__call__
        )
    return not is_allocator and _has_only_names(reduction.arguments)


def _has_only_names(arguments: tuple[Any, ...]) -> bool:
    """Return whether `arguments` are a few scalars and definitions, or flat collections of them."""
    items = list(islice(_iterate_flattened(arguments), _MAX_NAME_COUNT + 1))
    return len(items) <= _MAX_NAME_COUNT and all(
        isinstance(item, type | FunctionType) or type(item) in SCALAR_TYPES for item in items
    )


def _iterate_flattened(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        if type(argument) is dict:
            yield from argument.values()
        elif type(argument) is tuple or type(argument) is list:
            yield from argument
        else:
            yield argument


def _has_same_items(reduction: Reduction, state: RawState) -> bool:
    """Return whether `reduction` has exactly the built-in items of `state`."""
    items = reduction.list_items or list(chain.from_iterable(reduction.dict_items or ()))
    return are_identical(items, state.items or [])
