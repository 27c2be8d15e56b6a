"""Inspection of iterators, which decides whether a loop's iterator is pickled or replayed.

A leaf is an iterator beneath any `enumerate`, `zip`, `map`, `filter` and tqdm progress bars. This
module also pickles the iterators of dicts, progress bars and `itertools`.
"""

import copy
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import compress, islice, repeat
from operator import length_hint
from types import FrameType, GeneratorType
from typing import Any, cast

from nbcheckpoint._cpython import (
    get_cycle_state,
    get_iterated_dict,
    get_repeated_item,
    read_generator_fields,
)
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.pickle_names import list_type_keys, reconstructor
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, is_library_module

_WRAPPER_TYPES = (enumerate, zip, map, filter)
_LOADER_TYPES = frozenset({"torch.DataLoader", "torch._BaseDataLoaderIter"})
_BAR_SETTINGS = ("total", "desc", "unit", "unit_scale", "leave", "ncols", "bar_format", "disable")
_BAR_COPY_ATTRIBUTE = "_nbcheckpoint_copy"
_BAR_SOURCE_ATTRIBUTE = "_nbcheckpoint_source"

# The class of a progress bar, its keyword arguments, and its variable's name or "".
type _BarOptions = tuple[Any, dict[str, Any], str]


class ItemCounter:
    """An iterable that counts the items taken from `iterator`, with no Python call per item.

    Attributes:
        increment: A function that counts one item that was taken directly from `iterator`.
    """

    def __init__(self, iterator: Iterator[Any], initial_count: int = 0) -> None:
        self.iterator = iterator
        self._initial_count = initial_count
        self._selectors = repeat(True, sys.maxsize)
        self.increment = self._selectors.__next__

    def __iter__(self) -> Iterator[Any]:
        # `compress` calls `__iter__` again, which may restart an instance of a user's class.
        is_builtin = type(self.iterator).__module__ == "builtins"
        items = self.iterator if is_builtin else map(next, repeat(self.iterator))
        return compress(items, self._selectors)

    @property
    def count(self) -> int:
        """The number of items taken so far, including `initial_count`."""
        return self._initial_count + sys.maxsize - length_hint(self._selectors)


# Leaves


def list_leaf_iterators(iterator: Any) -> list[Any]:
    """Return the leaves of `iterator`, from which no item may have been taken yet.

    For a progress bar whose iterable must not be asked for an iterator early, the leaf is that
    iterable.
    """
    if type(iterator) in _WRAPPER_TYPES:
        return [
            leaf
            for argument in iterator.__reduce__()[1]
            if hasattr(type(argument), "__next__")
            for leaf in list_leaf_iterators(argument)
        ]
    if source := _find_bar_source(iterator):
        return list_leaf_iterators(source.iterator)
    if (bar := _find_progress_bar(iterator)) is None:
        return [iterator]
    if not is_plain_data(bar.iterable) and not hasattr(type(bar.iterable), "__next__"):
        return [bar.iterable]
    source = _BarSource(iter(bar.iterable))
    source.attach(bar)
    return list_leaf_iterators(source.iterator)


def is_plain_data(value: Any) -> bool:
    """Return whether inspecting `value` or creating an iterator over it runs no Python code."""
    cls = type(value)
    is_array = cls is getattr(sys.modules.get("numpy"), "ndarray", None)
    return is_array or (cls.__module__ == "builtins" and not hasattr(cls, "__next__"))


def can_pickle_iterator(iterator: Any, leaves: list[Any]) -> bool:
    """Return whether `iterator`, which has the given `leaves`, can be pickled and restored."""
    # Unpickling a wrapper calls `__iter__` on its leaves, which may restart a user's class.
    is_leaf = len(leaves) == 1 and leaves[0] is iterator
    return all(
        can_pickle_leaf(leaf) and (is_leaf or is_library_module(type(leaf).__module__))
        for leaf in leaves
    )


def can_pickle_leaf(leaf: Any) -> bool:
    """Return whether `leaf` is a user-defined iterator, or a built-in one over stored data."""
    cls = type(leaf)
    if not is_library_module(cls.__module__):
        return hasattr(cls, "__next__")
    return (
        (cls.__name__.endswith("iterator") or cls is reversed)
        and cls.__module__ == "builtins"
        and not cls.__name__.startswith("odict")
        and cls.__name__ != "callable_iterator"
    )


def get_source_data(leaf: Any) -> Any:
    """Return the collection that `leaf` iterates over, or None if that is unknown."""
    if is_pandas_generator(leaf):
        return leaf.gi_frame.f_locals.get("self")
    if not can_pickle_leaf(leaf) or not is_library_module(type(leaf).__module__):
        return None
    constructor, (data, *_), *_ = leaf.__reduce__()
    return data[::-1] if constructor is reversed and is_plain_data(data) else data


def get_first_items(source: Any, count: int) -> Any:
    """Return the first `count` items of `source`, or None if reading them could run user code."""
    if hasattr(type(source), "iloc"):
        return source.iloc[:count]
    if type(source) is range or hasattr(type(source), "__array_interface__"):
        return source[:count]
    return list(islice(source, count)) if source is not None and is_plain_data(source) else None


def is_deterministic(leaf: Any) -> bool:
    """Return whether `leaf` yields the same items from the same state, so they need no digest."""
    return is_pandas_generator(leaf) or _is_simple_data_loader(leaf)


def is_pandas_generator(leaf: Any) -> bool:
    """Return whether `leaf` is an unfinished generator of pandas, such as that of `iterrows`."""
    return _get_generator_frame(leaf, "pandas.core.") is not None


@contextmanager
def skip_data_loading(leaves: list[Any]) -> Iterator[None]:
    """Make each torch `DataLoader` in `leaves` draw its indexes without loading any samples."""
    if not all(map(is_deterministic, leaves)) or not any(map(_is_simple_data_loader, leaves)):
        yield
        return
    fetcher_class = sys.modules["torch.utils.data._utils.fetch"]._MapDatasetFetcher
    original_fetch = fetcher_class.fetch
    fetcher_class.fetch = lambda *_: None
    try:
        yield
    finally:
        fetcher_class.fetch = original_fetch


def has_persistent_workers(leaf: Any) -> bool:
    """Return whether `leaf` is a `DataLoader`, or its iterator, whose workers outlive an epoch."""
    is_loader = not _LOADER_TYPES.isdisjoint(list_type_keys(type(leaf)))
    return is_loader and any(map(vars(leaf).get, ("persistent_workers", "_persistent_workers")))


def list_persistent_iterators(nodes: Iterable[tuple[Any, Any]]) -> list[Any]:
    """Return the iterators with running workers of the loaders among `nodes` and their adapters."""
    if "torch" not in sys.modules:
        return []
    loader_class = sys.modules["torch"].utils.data.DataLoader
    loaders = (node for node, _ in nodes if issubclass(type(node), loader_class))
    return [loader._iterator for loader in loaders if loader._iterator is not None]


def _is_simple_data_loader(leaf: Any) -> bool:
    """Return whether `leaf` is a `DataLoader` or its iterator with no worker or user sampler."""
    if not type(leaf).__module__.startswith("torch.utils.data."):
        return False
    fields = {name.lstrip("_"): value for name, value in vars(leaf).items()}
    outer = fields.get("index_sampler", fields.get("batch_sampler") or fields.get("sampler"))
    samplers = (outer, getattr(outer, "sampler", outer))
    return (
        fields.get("num_workers") == 0
        and fields.get("dataset_kind") == 0
        and all(type(sampler).__module__.startswith("torch.") for sampler in samplers)
    )


def _get_generator_frame(iterator: Any, module_prefix: str) -> FrameType | None:
    """Return the frame of `iterator` if it is a generator from a module under `module_prefix`."""
    frame = iterator.gi_frame if type(iterator) is GeneratorType else None
    if frame and str(frame.f_globals.get("__name__")).startswith(module_prefix):
        return frame
    return None


# Dict iterators


def reduce_dict_iterator(iterator: Any) -> Any:
    """Return the `__reduce__` value of a dict's `iterator`, as the dict and a position.

    Pickle would copy the remaining items, and so miss values that the loop assigns later.
    """
    mapping = get_iterated_dict(iterator)
    if mapping is None:
        return NotImplemented
    view_name = type(iterator).__name__.removeprefix("dict_").removesuffix("iterator") + "s"
    return resume_dict_iterator, (mapping, view_name, len(mapping) - length_hint(iterator))


def get_mapping_base(mapping: Any) -> type:
    """Return `frozendict` or `dict`, whichever `mapping` is an instance of."""
    return frozendict if isinstance(mapping, frozendict) else dict


@reconstructor
def resume_dict_iterator(mapping: Any, view_name: str, position: int) -> Iterator[Any]:
    """Create an iterator over the "keys", "values" or "items" of `mapping`, from `position`."""
    return _DeferredDictIterator(mapping, view_name, position)


class _DeferredDictIterator:
    """A dict iterator that is created on first use, since a patch may still fill the dict."""

    def __init__(self, mapping: Any, view_name: str, position: int) -> None:
        self._arguments = (mapping, view_name, position)
        self._iterator: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._iterator is None:
            mapping, view_name, position = self._arguments
            self._iterator = iter(getattr(get_mapping_base(mapping), view_name)(mapping))
            next(islice(self._iterator, position, position), None)
        return self._iterator

    def __next__(self) -> Any:
        return next(iter(self))

    def __reduce__(self) -> Any:
        mapping, view_name, position = self._arguments
        if self._iterator is not None:
            position = len(mapping) - length_hint(self._iterator)
        return resume_dict_iterator, (mapping, view_name, position)


# Progress bars


def is_progress_bar(value: Any) -> bool:
    """Return whether `value` is a tqdm progress bar."""
    module = sys.modules.get("tqdm.std")
    return module is not None and issubclass(type(value), module.tqdm)


def create_closed_bar(bar: Any) -> Any:
    """Return a closed copy of the progress `bar`, which a snapshot can save."""
    duplicate = object.__new__(type(bar))
    duplicate.__dict__ = vars(bar) | {"disable": True, _BAR_COPY_ATTRIBUTE: True}
    return duplicate


def is_bar_closed(bar: Any) -> bool:
    """Return whether the progress `bar` has finished, and was not just created as disabled."""
    return bool(bar.disable and (bar.n or _BAR_COPY_ATTRIBUTE in vars(bar)))


def set_bar_position(bar: Any, position: int) -> None:
    """Make the progress `bar` show `position` finished items, without affecting its rate."""
    bar.n = bar.last_print_n = bar.initial = position
    with suppress(AttributeError):  # A disabled bar has no output attributes.
        bar.refresh()


def reduce_progress_bar(generator: Any) -> tuple[Any, ...] | None:
    """Return the `__reduce__` value of a progress bar's `generator`, or None for any other."""
    if not (source := _find_bar_source(generator)):
        return None
    return resume_progress_bar, (source.iterator, source.count, *source.get_bar_options())


def reduce_running_bar(generator: Any) -> tuple[Any, ...] | None:
    """Like `reduce_progress_bar`, for a bar that has taken an iterator from its iterable itself."""
    bar = _find_progress_bar(generator)
    if bar is None or not generator.gi_suspended:
        return None
    iterator = generator
    while _find_progress_bar(iterator) is bar:  # A subclass wraps the generator of its base.
        position = iterator.gi_frame.f_locals.get("n", 0) + 1
        # The value stack ends with the iterator of the bar's `for` statement, and then NULL.
        *_, stack_field, _ = read_generator_fields(iterator)
        if not isinstance(stack_field, tuple) or not hasattr(type(stack_field[0]), "__next__"):
            return None
        iterator = stack_field[0]
    return resume_progress_bar, (iterator, position, *_get_bar_options(bar))


@reconstructor
def resume_progress_bar(
    iterator: Any, position: int, cls: Any, settings: dict[str, Any], variable_name: str
) -> Iterator[Any]:
    """Create a generator over `iterator` that shows a bar at `position` from its first item on.

    It uses the notebook's variable `variable_name` if that is a live bar of `cls`, and otherwise
    creates one with the keyword arguments `settings`, and binds that variable to it.
    """

    def iterate_items(source: _BarSource) -> Iterator[Any]:
        bar = getattr(sys.modules[NOTEBOOK_SCOPE], variable_name, None)
        if not isinstance(bar, cls) or _BAR_COPY_ATTRIBUTE in vars(bar):
            bar = cls(initial=position, **settings)
            if variable_name:
                setattr(sys.modules[NOTEBOOK_SCOPE], variable_name, bar)
        set_bar_position(bar, position)
        source.attach(bar)
        yield from bar

    return iterate_items(_BarSource(iterator, position, (cls, settings, variable_name)))


class _BarSource(ItemCounter):
    """A temporary replacement for a progress bar's iterable, which exposes the bar's iterator."""

    def __init__(
        self,
        iterator: Iterator[Any],
        initial_count: int = 0,
        restored_options: _BarOptions | None = None,
    ) -> None:
        super().__init__(iterator, initial_count)
        self._restored_options = restored_options

    def attach(self, bar: Any) -> None:
        """Replace the iterable of `bar` until `bar` starts iterating."""
        self._get_bar: Any = weakref.ref(bar)
        self._original_iterable = bar.iterable
        bar.iterable = self
        setattr(bar, _BAR_SOURCE_ATTRIBUTE, self)

    def __iter__(self) -> Iterator[Any]:
        self._get_bar().iterable = self._original_iterable
        return super().__iter__()

    def get_bar_options(self) -> _BarOptions:
        """Return the last three arguments of `resume_progress_bar`."""
        return self._restored_options or _get_bar_options(self._get_bar())


def _get_bar_options(bar: Any) -> _BarOptions:
    settings = {name: vars(bar)[name] for name in _BAR_SETTINGS if name in vars(bar)}
    variables = vars(sys.modules[NOTEBOOK_SCOPE])
    variable_name = next((name for name, value in variables.items() if value is bar), "")
    return type(bar), settings, variable_name


def _find_progress_bar(iterator: Any) -> Any:
    """Return the progress bar whose generator is `iterator`, or None."""
    frame = _get_generator_frame(iterator, "tqdm.")
    owner = frame.f_locals.get("self") if frame else None
    return owner if is_progress_bar(owner) else None


def _find_bar_source(iterator: Any) -> _BarSource | None:
    """Return the source of the live or restored progress bar whose generator is `iterator`."""
    if frame := _get_generator_frame(iterator, __name__):
        return cast(_BarSource, frame.f_locals["source"])  # the parameter of `iterate_items`
    bar = _find_progress_bar(iterator)
    if bar is None or not (iterator.gi_suspended or type(bar.iterable) is _BarSource):
        return None  # Any source that the bar has is from an earlier loop.
    return cast(_BarSource | None, vars(bar).get(_BAR_SOURCE_ATTRIBUTE))


# `itertools.count`, `itertools.repeat` and `itertools.cycle`


def get_constructor_arguments(iterator: Any) -> tuple[Any, ...]:
    """Return the arguments that construct an iterator with the remaining items of `iterator`.

    Raises:
        UnsupportedObjectError: The state of `iterator` cannot be read.
    """
    cls = type(iterator)
    if cls is itertools.count:
        start, _, step = repr(iterator).removeprefix("count(").removesuffix(")").partition(", ")
        if all(text.lstrip("-").isdecimal() for text in (start, step or "1")):
            return int(start), int(step or "1")
    elif cls is itertools.repeat:
        remaining = length_hint(iterator, -1)
        item = get_repeated_item(iterator)
        return (item,) if remaining < 0 else (item, remaining)
    elif cls is itertools.cycle:
        source, consumed = get_cycle_state(iterator)
        if source is None:  # A complete round leaves the iterator at the same position.
            return (list(islice(iterator, len(consumed))),)
        if is_library_module(type(source).__module__) and can_pickle_leaf(source):
            return ([*copy.copy(source), *consumed],)
    raise UnsupportedObjectError(f"the state of this {type(iterator).__name__} cannot be read")


@reconstructor
def advance_iterator(iterator: Any, arguments: tuple[Any, ...]) -> None:
    """Advance `iterator` until it is equivalent to `type(iterator)(*arguments)`.

    Raises:
        UnsupportedObjectError: `iterator` is already past that state.
    """
    current = get_constructor_arguments(iterator)
    if type(iterator) is itertools.count:
        distance = (arguments[0] - current[0]) // current[1]
    elif type(iterator) is itertools.repeat:
        distance = current[1] - arguments[1]
    else:
        distance = _find_rotation(current[0], arguments[0])
    if distance < 0:
        name = type(iterator).__name__
        raise UnsupportedObjectError(f"an itertools.{name} cannot be moved backward")
    deque(islice(iterator, distance), maxlen=0)


def _find_rotation(items: list[Any], expected: list[Any]) -> int:
    """Return the number of positions by which to rotate `items` left to get `expected`."""
    for offset in range(len(items)):
        if items[offset:] + items[:offset] == expected:
            return offset
    raise UnsupportedObjectError("the items of an itertools.cycle differ from the saved ones")
