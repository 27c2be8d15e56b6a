"""The JSON form of a value that a run has given to a library, such as a setting or a callback.

It refers to the notebook's variables, and to what libraries export or share, by name, so that the
restored value has the same identities.
"""

import base64
import io
import marshal
import pickle
import sys
from collections import defaultdict
from contextvars import Context, ContextVar, copy_context
from enum import Enum
from functools import partial, reduce
from importlib import import_module
from pathlib import Path
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any, override

from nbcheckpoint.errors import USER_CODE_ERRORS
from nbcheckpoint.serialization.containers import get_instance_reducer
from nbcheckpoint.serialization.scopes import UNBOUND, Namespace, find_module
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.tracking.assignment_log import assignment_log
from nbcheckpoint.tracking.hooks import unwrap_hooked
from nbcheckpoint.tracking.library_baselines import Slot, read_slot
from nbcheckpoint.tracking.library_statements import is_plain_data, is_scalar, is_user_definition
from nbcheckpoint.tracking.shared_objects import shared_objects

COLLECTION_TYPES = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
DEFINITION_TYPES = (type, FunctionType, BuiltinFunctionType, ModuleType)
MAX_VALUE_DEPTH = 8
_MAX_PICKLE_BYTES = 1 << 18  # A manifest has it, and every lookup parses that.


class UnsavableValueError(Exception):
    """A value has no JSON form."""


def is_library_definition(value: Any) -> bool:
    """Return whether `value` is a function, a class or a module of a library."""
    return issubclass(type(value), DEFINITION_TYPES) and not is_user_definition(value)


def encode_plain_value(value: Any, namespace: Namespace | None, depth: int = 0) -> Any:
    """Return the JSON form of `value`, if it consists of plain data and of importable objects.

    Args:
        namespace: If given, the result may also refer to these variables and to local modules.

    Raises:
        UnsavableValueError: It has any other object.
    """
    cls = type(value)
    encode_item = partial(encode_plain_value, namespace=namespace, depth=depth + 1)
    if is_scalar(value):
        return value
    if value is UNBOUND:
        return {"unbound": True}
    if depth > MAX_VALUE_DEPTH:
        raise UnsavableValueError
    if namespace and (name := _index_variables(namespace, value).get(id(value))):
        return {"variable": name}
    if cls is dict:
        return {"dict": [list(map(encode_item, item)) for item in value.items()]}
    if cls in COLLECTION_TYPES.values():
        items = list(map(encode_item, value))
        return {cls.__name__: items if cls in (list, tuple) else sorted(items, key=repr)}
    if issubclass(cls, Path):
        return {"path": str(value)}
    if issubclass(cls, Enum):
        return {"member": [encode_item(cls), value.name]}
    if (namespace or is_library_definition(value)) and (names := _find_import_path(value)):
        return {"import": names}
    raise UnsavableValueError


def encode_value(value: Any, namespace: Namespace, secrets: SecretRegistry, name: Any = "") -> Any:
    """Return the result of `encode_plain_value`, or else the JSON form of a pickle of `value`.

    Args:
        name: The global or the attribute to which a hit assigns `value`.

    Raises:
        UnsavableValueError: It cannot be pickled, is large, or has one of `secrets`.
    """
    try:
        return encode_plain_value(value, namespace)
    except UnsavableValueError:
        data, objects = _pickle_value(value, namespace, name)
    secrets.infer_from_pickle([data], lambda: objects)
    if secrets.scan_buffer(data, include_utf32=False) or secrets.find_inferred_secrets(
        data, include_utf32=False
    ):
        raise UnsavableValueError
    return {"pickle": base64.b64encode(data).decode()}


def has_handle(value: Any) -> bool:
    """Return whether `value` has an object that cannot be pickled, such as a lock or a file."""
    try:
        _pickle_value(value, {})
    except UnsavableValueError as error:
        return type(error.__cause__) is not OverflowError
    return False


def _pickle_value(value: Any, namespace: Namespace, name: Any = "") -> tuple[bytes, list[Any]]:
    """Return a pickle of `value` that refers to the variables `namespace`, and its objects.

    Args:
        name: A global of a library that the pickle must not refer to.

    Raises:
        UnsavableValueError: It cannot be pickled, or is large.
    """
    buffer = _LimitedBuffer()
    pickler = _ReferencePickler(buffer, namespace, name)
    try:
        pickler.dump(value)
    except USER_CODE_ERRORS as error:
        raise UnsavableValueError from error
    return buffer.getvalue(), pickler.objects


def decode_value(encoded: Any, namespace: Namespace) -> Any:
    """Return the value whose JSON form is `encoded`, which may refer to `namespace`."""
    if type(encoded) is not dict:
        return encoded
    [(tag, content)] = encoded.items()
    decode_item = partial(decode_value, namespace=namespace)
    match tag:
        case "unbound":
            return UNBOUND
        case "variable":
            return namespace[content]
        case "dict":
            return {decode_item(key): decode_item(item) for key, item in content}
        case "path":
            return Path(content)
        case "member":
            return decode_item(content[0])[content[1]]
        case "import":
            return unwrap_hooked(reduce(getattr, content[1:], import_module(content[0])))
        case "pickle":
            return _ReferenceUnpickler(base64.b64decode(content), namespace).load()
    return COLLECTION_TYPES[tag](map(decode_item, content))


def check_decodable(encoded: Any, namespace: Namespace) -> None:
    """Raise the error of `decode_value` if `encoded` is a pickle that cannot be loaded.

    A placeholder stands for each variable that `namespace` lacks, and the result is discarded.
    """
    if type(encoded) is dict and "pickle" in encoded:
        copy_context().run(decode_value, encoded, defaultdict(object, namespace))


def _index_variables(namespace: Namespace, only_value: Any = UNBOUND) -> dict[int, str]:
    """Return the name of each variable whose identity matters, by its id, or that of one value."""
    return {
        id(value): name
        for name, value in reversed(namespace.copy().items())
        if only_value is UNBOUND or value is only_value
        if name.lstrip("_0123456789") and not name.startswith("__")  # The shell binds `_3`.
        if not (is_scalar(value) or type(value) in (tuple, frozenset))
        if not is_library_definition(value)
    }


def _find_import_path(value: Any) -> list[str] | None:
    """Return the module and the attribute names that lead to `value`, if it is importable."""
    if type(value) is ModuleType:
        return [value.__name__]
    if not issubclass(type(value), DEFINITION_TYPES):
        return None
    module, names = str(value.__module__), value.__qualname__.split(".")
    exported = reduce(
        lambda owner, name: getattr(owner, name, None), names, sys.modules.get(module)
    )
    return [module, *names] if unwrap_hooked(exported) is value else None


def _get_default(variable: ContextVar[Any]) -> Any:
    """Return the value of `variable` in the current context, or `UNBOUND` if it has none."""
    try:
        return variable.get()
    except LookupError:
        return UNBOUND


def _create_context_variable(name: str, value: Any, default: Any) -> ContextVar[Any]:
    variable = ContextVar(name) if default is UNBOUND else ContextVar[Any](name, default=default)
    if value is not UNBOUND:
        variable.set(value)
    return variable


class _LimitedBuffer(io.BytesIO):
    @override
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_PICKLE_BYTES:
            raise OverflowError(f"the pickle is larger than {_MAX_PICKLE_BYTES} bytes")
        return super().write(data)


class _ReferencePickler(pickle.Pickler):
    """Pickles variables and shared objects by name, and other functions with their live globals."""

    def __init__(self, buffer: io.BytesIO, namespace: Namespace, excluded_name: Any) -> None:
        super().__init__(buffer)
        self._excluded_name = excluded_name
        self.objects: list[Any] = []
        self._namespace = namespace
        self._variable_names = _index_variables(namespace)

    @override
    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if is_scalar(obj):
            return None
        self.objects.append(obj)
        obj = unwrap_hooked(obj)
        if name := self._variable_names.get(id(obj)):
            return "variable", name
        if type(obj) is object:  # Any package may have this sentinel.
            shared_objects.search_all_packages()
        if (slot := shared_objects.find_slot(obj)) and self._is_constant(obj, slot):
            return "shared", *slot
        if obj is sys.stdout or obj is sys.stderr:
            return "import", "sys", "stdout" if obj is sys.stdout else "stderr"
        if type(obj) is ContextVar:  # structlog creates one for each key.
            return "context variable", obj.name, obj.get(UNBOUND), Context().run(_get_default, obj)
        if names := _find_import_path(obj):
            return "import", *names
        return self._describe_function(obj) if type(obj) is FunctionType else None

    @override
    def reducer_override(self, obj: Any) -> Any:
        reducer = get_instance_reducer(type(obj))
        return reducer(obj) if reducer else NotImplemented

    def _is_constant(self, obj: Any, slot: Slot) -> bool:
        """Return whether a new process has the equivalent of `obj` at `slot` too."""
        name, *attributes = slot.path
        if attributes or name == self._excluded_name or assignment_log.is_assigned(slot):
            return False
        return type(obj) is object or not name.startswith("_")

    def _describe_function(self, function: FunctionType) -> tuple[Any, ...]:
        variables: Any = function.__globals__
        scope: Any = find_module(variables)
        if not (scope or variables is self._namespace):  # It is generated, as gettext's are.
            if is_user_definition(function):
                raise UnsavableValueError
            scope = {
                name: variables[name] for name in function.__code__.co_names if name in variables
            }
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        # The user's data may be shared with a part of a variable, which a copy would not be.
        if is_user_definition(function) and not all(map(self._can_copy, cells)):
            raise UnsavableValueError
        code = sys.implementation.cache_tag, marshal.dumps(function.__code__)
        attributes = ("__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__")
        state = {name: getattr(function, name) for name in attributes}
        return "function", *code, scope, cells, state

    def _can_copy(self, value: Any) -> bool:
        is_named = id(value) in self._variable_names or issubclass(type(value), DEFINITION_TYPES)
        return is_named or is_plain_data(value, max_depth=0)


class _ReferenceUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, namespace: Namespace) -> None:
        super().__init__(io.BytesIO(data))
        self._namespace = namespace

    @override
    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case "variable", name:
                return self._namespace[name]
            case "shared", module_name, path:
                import_module(module_name)
                return read_slot(Slot(module_name, path))
            case "context variable", name, value, default:
                return _create_context_variable(name, value, default)
            case "import", *names:
                return decode_value({"import": names}, self._namespace)
            case "function", sys.implementation.cache_tag, code, scope, cells, state:
                variables = self._namespace if scope is None else getattr(scope, "__dict__", scope)
                closure = tuple(map(CellType, cells)) or None  # `()` has another fingerprint.
                function = FunctionType(marshal.loads(code), variables, closure=closure)
                for name, value in state.items():
                    setattr(function, name, value)
                return function
        raise pickle.UnpicklingError("a function was saved by another version of Python")
