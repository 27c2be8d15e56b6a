"""Temporary changes to a library's classes and objects, for one call or for one snapshot."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

from nbcheckpoint.resume.library_calls import LibraryCall, enter_library_call
from nbcheckpoint.serialization.omitted_attributes import get_subclass_attributes
from nbcheckpoint.serialization.scopes import UNBOUND, is_library_module
from nbcheckpoint.tracking.hooks import HookedCallable


def enter_method_call(name: str, receiver: Any) -> LibraryCall | None:
    """Return the call of the method `name` of `receiver`, if the user's code is making it.

    If a library is making it, resuming would also repeat the code of that library.
    """
    call = enter_library_call(name)
    method = call.function if call else None
    if type(method) is not MethodType or method.__self__ is not receiver:
        return None
    # Any other function is an override in a library's subclass, which calls the hooked one.
    return call if isinstance(method.__func__, HookedCallable) else None


@contextmanager
def intercept_method(
    cls: type, name: str, handler: Callable[..., Any], receiver: Any = UNBOUND
) -> Iterator[None]:
    """Within the block, pass the calls of the method `name` of `cls` to `handler`.

    The class is changed instead of an instance, so that a snapshot of the instance has no trace.

    Args:
        handler: Takes the original bound method, and then its arguments.
        receiver: The only instance whose calls are intercepted. By default, all are.
    """
    owner = next(base for base in cls.__mro__ if name in vars(base))
    original = vars(owner)[name]

    def dispatch_call(instance: Any, /, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        method = original.__get__(instance)
        if receiver is UNBOUND or instance is receiver:
            return handler(method, *arguments, **keywords)
        return method(*arguments, **keywords)

    setattr(owner, name, dispatch_call)
    try:
        yield
    finally:
        setattr(owner, name, original)


def skip_methods(receiver: Any, names: Iterable[str]) -> AbstractContextManager[Any]:
    """Return a context manager within which the methods `names` of `receiver` do nothing."""
    stack = ExitStack()
    base = get_library_base(receiver)
    for name in names:
        stack.enter_context(intercept_method(base, name, lambda *_, **__: None, receiver))
    return stack


def get_library_base(obj: Any) -> Any:
    """Return the first class in the MRO of `obj` that a library defines."""
    return next(base for base in type(obj).__mro__ if is_library_module(base.__module__))


@contextmanager
def replace_attributes(obj: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Within the block, set the attributes of `obj` to `values`. `UNBOUND` deletes one."""
    attributes = vars(obj)
    originals = attributes.copy()
    for name, value in values.items():
        if value is UNBOUND:
            attributes.pop(name, None)
        else:
            attributes[name] = value
    try:
        yield
    finally:
        for name in values:
            if name in originals:
                attributes[name] = originals[name]
            else:
                attributes.pop(name, None)


def revert_attributes(obj: Any, earlier: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Return a context manager within which `obj` has its `earlier` attributes.

    The attributes that the user's subclass has added keep their values.
    """
    cls: type = type(obj)
    names = {*vars(obj), *earlier} - get_subclass_attributes(cls)
    return replace_attributes(obj, {name: earlier.get(name, UNBOUND) for name in names})
