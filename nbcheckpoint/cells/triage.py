"""Decides, before an unmarked cell runs, whether it is worth tracking.

Tracking costs milliseconds, plus a fingerprint of the inputs, which cannot be taken after the run.
A wrong decision costs only time: an untracked cell is not saved, and if it turns out to be slow,
its next run is tracked.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import islice
from types import FunctionType
from typing import Any

import xxhash

from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.serialization.scopes import Namespace, is_library_module, is_local_module
from nbcheckpoint.storage.speed_log import SpeedLog
from nbcheckpoint.tracking.figures import count_reachable_axes
lazy from nbcheckpoint.calls.discovery import (
    can_intercept,
    estimate_hash_seconds,
    find_user_functions,
    list_names,
)

_FREE_HASH_SECONDS = 0.002
_HASH_SECONDS_PER_AXES = 0.02  # of a matplotlib figure
# Fingerprints of cells that turn out to be fast are charged to a budget that grows with cell time.
_MAX_BUDGET_SECONDS = 0.05
_BUDGET_REFILL_RATE = 0.03
_LIKELY_SLOW_HASH_SECONDS = 0.25  # the addition to the budget for a cell that is likely to be slow

_MAX_SMALL_LENGTH = 10_000
_MAX_DESCRIBED_LENGTH = 200  # of a string or a container
_SIZED_TYPES = (str, bytes, list, tuple, set, frozenset, dict, range)
_CONSTANT_TIME_BUILTINS = frozenset(
    {"len", "type", "isinstance", "hasattr", "id", "int", "float", "bool", "abs", "round"}
    | {"str", "repr", "format", "print", "display", "range", "slice", "object"}
)
_ITERATING_BUILTINS = frozenset(
    {"sum", "min", "max", "sorted", "list", "tuple", "set", "dict", "any", "all"}
)
_CONSTANT_TIME_METHODS = frozenset(
    {"head", "tail", "keys", "values", "items", "item", "append", "pop", "insert", "setdefault"}
    | {"format", "upper", "lower", "strip", "startswith", "endswith", "seed", "manual_seed"}
    | {"sqrt", "floor", "ceil", "filterwarnings", "simplefilter", "basicConfig", "use"}
    | {"set_option", "set_printoptions", "set_theme", "set_style", "set_num_threads"}
)
# These take a time that is about proportional to the size of their object.
_ITERATING_METHODS = frozenset(
    {"sum", "mean", "median", "std", "var", "min", "max", "argmin", "argmax", "any", "all"}
    | {"copy", "tolist", "astype", "reshape", "round", "unique", "value_counts", "describe"}
    | {"get", "count", "index", "sort", "split", "replace"}
)
_SLOW_CALL_PATTERN = re.compile(
    r"fit|train|predict|cross_val|search|optimi[sz]e|minimize|solve|appl(y|ies)|simulat|Parallel"
)
# Code that names one of these can obtain the namespace, which has internal names during a run.
_NAMESPACE_ACCESSORS = frozenset({"globals", "user_ns", "f_globals", "__globals__", "__main__"})
_LOOP_NODES = (ast.For, ast.AsyncFor, ast.comprehension)


class Workload(IntEnum):
    """What the syntax of a cell says about its duration, in ascending order."""

    TRIVIAL = auto()  # definitions, imports, assignments, and calls that are known to be fast
    UNKNOWN = auto()  # other calls of libraries
    LIKELY_SLOW = auto()  # loops, the user's functions, and calls such as `fit`


@dataclass
class CellForecast:
    """The decision for one execution of a cell.

    Attributes:
        keys: The keys of its code, and of its id if it has one, in the speed log.
        input_key: The key of its code with its inputs' sizes and scalars; empty if not computed.
        is_tracked: Whether to look the cell up and track it.
        hash_seconds: The estimated time for its fingerprints, if the budget has to cover it.
    """

    keys: list[str]
    input_key: str = ""
    is_tracked: bool = False
    hash_seconds: float = 0.0


class CellTriage:
    """The decisions for the cells whose variables are `namespace`, with the history in `log`."""

    def __init__(self, namespace: Namespace, log: SpeedLog) -> None:
        self.log = log
        self._namespace = namespace
        self._budget_seconds = _MAX_BUDGET_SECONDS

    def forecast_cell(self, tree: ast.Module, normalized_code: str, cell_id: str) -> CellForecast:
        """Decide whether to track the cell `cell_id`, whose code is `tree`."""
        code_key = _compute_key(normalized_code)
        forecast = CellForecast([code_key, _compute_key(cell_id)] if cell_id else [code_key])
        if self.log.is_slow(code_key) or not self.log.store.settings.autocache_min_duration:
            forecast.is_tracked = True
            return forecast
        workload = estimate_workload(tree, self._namespace)
        if workload is Workload.TRIVIAL:
            return forecast
        names = sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)})
        values = [self._namespace[name] for name in names if name in self._namespace]
        forecast.input_key = _compute_key(repr([code_key, *map(_describe_value, values)]))
        was_fast = self.log.is_fast(forecast.input_key)
        # A file can make a loop long, and only a tracked loop can resume.
        if was_fast and workload is Workload.UNKNOWN:
            return forecast
        if any(map(self.log.is_slow, forecast.keys)):  # A slow cell has been edited.
            forecast.is_tracked = True
            return forecast
        max_seconds = 0.0 if was_fast else self._budget_seconds
        if workload is Workload.LIKELY_SLOW and not was_fast:
            max_seconds += _LIKELY_SLOW_HASH_SECONDS
        forecast.hash_seconds = estimate_hash_seconds(values)
        forecast.hash_seconds += _HASH_SECONDS_PER_AXES * count_reachable_axes(values)
        forecast.is_tracked = forecast.hash_seconds <= max(_FREE_HASH_SECONDS, max_seconds)
        return forecast

    def record_run(self, forecast: CellForecast, seconds: float, *, is_slow: bool) -> None:
        """Record that the cell with `forecast` has finished a run of `seconds`, or has hit."""
        wasted_seconds = forecast.hash_seconds if forecast.is_tracked and not is_slow else 0.0
        budget_seconds = self._budget_seconds + _BUDGET_REFILL_RATE * seconds - wasted_seconds
        self._budget_seconds = min(_MAX_BUDGET_SECONDS, budget_seconds)
        # Code that was slow once stays tracked, because the results for other inputs may hit.
        for key in forecast.keys if is_slow else filter(self.log.is_slow, forecast.keys[1:]):
            self.log.record_speed(key, is_slow=is_slow)
        if forecast.input_key and not is_slow:
            self.log.record_speed(forecast.input_key, is_slow=False)


def estimate_workload(tree: ast.Module, namespace: Namespace) -> Workload:
    """Return the workload of the cell `tree`, whose variables are in `namespace`."""
    nodes = list(iter_executed_nodes(tree))
    bound_names = {
        node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store
    }
    bound_names.update(
        node.name
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    )
    estimator = _WorkloadEstimator(namespace, bound_names)
    return max(map(estimator.estimate_node, nodes))


def can_list_variables(tree: ast.Module, namespace: Namespace) -> bool:
    """Return whether the cell `tree`, or a function that it reaches, can list `namespace`."""
    nodes = list(ast.walk(tree))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    functions = find_user_functions(namespace[name] for name in names if name in namespace)
    names.update(node.attr for node in nodes if isinstance(node, ast.Attribute))
    for function in functions:
        if function.__globals__ is namespace:
            names.update(list_names(function.__code__))
    return not _NAMESPACE_ACCESSORS.isdisjoint(names)


def iter_executed_nodes(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes of `tree`, without the bodies and decorators of its functions."""
    worklist = [tree]
    for node in worklist:
        yield node
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            worklist.append(node.args)
        else:
            worklist += ast.iter_child_nodes(node)


class _WorkloadEstimator:
    """Classifies the nodes of a cell that reads `namespace` and binds `bound_names`."""

    def __init__(self, namespace: Namespace, bound_names: set[str]) -> None:
        self._namespace = namespace
        self._bound_names = bound_names
        self._item_count = 1  # the product of the lengths of all loops, as they may be nested

    def estimate_node(self, node: ast.AST) -> Workload:
        """Return the workload of `node` without its children."""
        if isinstance(node, ast.Call):
            return self._estimate_call(node)
        if isinstance(node, _LOOP_NODES):
            self._item_count *= max(1, self._get_max_length(node.iter))
            is_small = self._item_count <= _MAX_SMALL_LENGTH
            return Workload.TRIVIAL if is_small else Workload.LIKELY_SLOW
        if isinstance(node, ast.While | ast.Await):
            return Workload.LIKELY_SLOW
        return Workload.UNKNOWN if isinstance(node, ast.MatMult) else Workload.TRIVIAL

    def _estimate_call(self, call: ast.Call) -> Workload:
        root = call.func
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        root_name = root.id if isinstance(root, ast.Name) else ""
        name = call.func.attr if isinstance(call.func, ast.Attribute) else root_name
        value = None if root_name in self._bound_names else self._namespace.get(root_name)
        if type(value) is FunctionType and not can_intercept(value.__code__):
            return Workload.TRIVIAL
        if self._is_user_code(root_name) or _SLOW_CALL_PATTERN.search(name):
            return Workload.LIKELY_SLOW
        if isinstance(call.func, ast.Attribute):
            is_trivial = name in _CONSTANT_TIME_METHODS or (
                name in _ITERATING_METHODS and self._get_max_length(root) <= _MAX_SMALL_LENGTH
            )
        elif name in self._bound_names:
            return Workload.LIKELY_SLOW
        elif name in _ITERATING_BUILTINS:
            lengths = map(self._get_max_length, call.args)
            is_trivial = not call.keywords and max(lengths, default=0) <= _MAX_SMALL_LENGTH
        else:
            is_trivial = name in _CONSTANT_TIME_BUILTINS
        return Workload.TRIVIAL if is_trivial else Workload.UNKNOWN

    def _is_user_code(self, name: str) -> bool:
        """Return whether `name` holds a module, a definition or an instance of the user's."""
        value = self._namespace.get(name)
        owner = value if issubclass(type(value), type | FunctionType) else type(value)
        return is_local_module(value) or not is_library_module(owner.__module__)

    def _get_max_length(self, node: ast.expr) -> int:
        """Return a bound for the items of `node`; above `_MAX_SMALL_LENGTH` if it is unknown."""
        match node:
            case ast.Constant() | ast.ListComp() | ast.GeneratorExp():  # A loop counts by itself.
                return 1
            case ast.List(items) | ast.Tuple(items) if ast.Starred not in map(type, items):
                return len(items)
            case ast.Call(ast.Name("range"), [ast.Constant(int(stop))]):
                return stop
            case ast.Name(name) if name in self._namespace and name not in self._bound_names:
                value = self._namespace[name]
                if has_exact_type(value, (int, float)):
                    return 1
                if has_exact_type(value, _SIZED_TYPES):
                    return len(value)
                if type(value).__module__.partition(".")[0] in ("numpy", "pandas"):
                    size = getattr(value, "size", None)
                    return size if type(size) is int else _MAX_SMALL_LENGTH + 1
        return _MAX_SMALL_LENGTH + 1


def _describe_value(value: Any, depth: int = 2) -> object:
    """Return the type of `value` with its size, or its content if that is small."""
    cls = type(value)
    if cls in (int, float, bool):
        return hash(value)
    if cls is str:
        return value[:_MAX_DESCRIBED_LENGTH], len(value)
    if cls in (list, tuple, dict):
        items = islice(value.values() if cls is dict else value, 20 if depth else 0)
        return len(value), [_describe_value(item, depth - 1) for item in items]
    if is_library_module(cls.__module__) and hasattr(cls, "shape") and "Lazy" not in cls.__name__:
        return repr(value.shape)
    return cls.__name__


def _compute_key(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="surrogatepass"))
