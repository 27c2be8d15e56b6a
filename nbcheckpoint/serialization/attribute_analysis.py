"""What the bytecode of a library's methods reveals about the attributes of their instances."""

import dis
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any

from nbcheckpoint.serialization.scopes import is_library_module

_CACHE_NAME_PATTERN = re.compile(r"cache|memo(?!ry)|lazy", re.IGNORECASE)
_CLASS_PREFIX_PATTERN = re.compile(r"^_[A-Z]\w*?__")  # of a mangled name
_CLOCK_NAMES = frozenset({"monotonic", "perf_counter", "now", "utcnow"})
_INITIALIZERS = frozenset({"__new__", "__init__", "__setstate__"})
# The opcodes that follow the load of an attribute in `if self.x is None` or `x = self.x`.
_TEST_OPNAMES = frozenset(
    {"POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE", "TO_BOOL", "STORE_FAST", "RETURN_VALUE"}
)
_CONSTANT_OPNAMES = frozenset({"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"})
_EMPTY_CONTAINER_OPNAMES = frozenset({"BUILD_LIST", "BUILD_MAP"})


@dataclass
class AttributeAnalysis:
    """The results for the methods that a class has from libraries.

    Attributes:
        cached_properties: The attributes that a descriptor computes once.
        lazy_names: The attributes that only methods without parameters compute, when unset.
        initial_values: For each attribute, the first constant that a method assigns to it.
        assignment_groups: For each method but the initializers, the attributes that it computes,
            and all that it assigns.
        reads_clock: Whether a method names a function that returns the current time.
        uses_identities: Whether a method calls `id` or `hash`.
        has_hash_table: Whether a method computes an index from a result of `hash`.
    """

    cached_properties: set[str] = field(default_factory=set)
    lazy_names: set[str] = field(default_factory=set)
    initial_values: dict[str, Any] = field(default_factory=dict)
    assignment_groups: list[tuple[set[str], set[str]]] = field(default_factory=list)
    reads_clock: bool = False
    uses_identities: bool = False
    has_hash_table: bool = False

    def is_named_cache(self, name: str) -> bool:
        """Return whether the attribute `name` is a cache according to its name or descriptor."""
        return name in self.cached_properties or _has_cache_name(name)

    def find_coupled_names(self, names: set[str]) -> set[str]:
        """Return the attributes that a method assigns when it computes one of `names`."""
        groups = (assigned for computed, assigned in self.assignment_groups if computed & names)
        return set().union(*groups)


@lru_cache(maxsize=4096)
def _has_cache_name(name: str) -> bool:
    return bool(_CACHE_NAME_PATTERN.search(_CLASS_PREFIX_PATTERN.sub("", name)))


@lru_cache(maxsize=1024)
def analyze_attributes(cls: type) -> AttributeAnalysis:
    """Return the analysis of the methods of `cls` and its bases. The caller must not modify it."""
    analysis = AttributeAnalysis()
    settable_names: set[str] = set()
    for base in cls.__mro__:
        if not is_library_module(base.__module__):
            continue
        for name, member in list(vars(base).items()):
            if _is_cached_property(member):
                analysis.cached_properties.add(name)
            for function in _iterate_functions(member):
                _analyze_assignments(function.__code__, analysis, settable_names)
                _analyze_hashing(function, analysis)
                analysis.reads_clock |= _reads_clock(function)
    analysis.lazy_names -= settable_names
    return analysis


def _is_cached_property(member: Any) -> bool:
    cls = type(member)
    if (
        not hasattr(cls, "__get__")
        or callable(member)
        or cls in (classmethod, MemberDescriptorType)
    ):
        return False
    return not hasattr(cls, "__set__") or _has_cache_name(cls.__name__)


def _iterate_functions(member: Any) -> Iterator[FunctionType]:
    """Yield the Python functions of the class attribute `member`."""
    cls = type(member)
    if cls is FunctionType:
        yield member
        yield from _iterate_functions(vars(member).get("__wrapped__"))
    elif cls is classmethod or cls is staticmethod:
        yield from _iterate_functions(member.__func__)
    elif issubclass(cls, property):
        yield from _iterate_functions(member.fget)
        yield from _iterate_functions(member.fset)


@lru_cache(maxsize=4096)
def _read_assignments(code: CodeType) -> tuple[dict[str, Any], set[str], set[str]]:
    """Return the attributes to which `code` assigns a constant, a result, and a missing result."""
    constants: dict[str, Any] = {}
    computed_names, tested_names, lazy_names = set[str](), set[str](), set[str]()
    if dis.opmap["STORE_ATTR"] not in code.co_code[::2]:
        return constants, computed_names, lazy_names
    loads = set()
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname == "LOAD_CONST" and type(name) is str:  # for `hasattr` or `getattr`
            tested_names.add(name)
        elif instruction.opname == "LOAD_ATTR":
            loads.add((name, instruction.line_number))
            if instructions[index + 1].opname in _TEST_OPNAMES:
                tested_names.add(name)
        elif instruction.opname == "STORE_ATTR":
            source, target = instructions[index - 2 : index]
            is_simple = "LOAD_FAST" in target.opname and type(target.argval) is str
            if is_simple and source.opname in _CONSTANT_OPNAMES:
                constants.setdefault(name, source.argval)
                continue
            computed_names.add(name)
            is_empty = source.opname in _EMPTY_CONTAINER_OPNAMES and not source.arg
            is_update = (name, instruction.line_number) in loads
            if name in tested_names and not is_empty and not is_update:
                lazy_names.add(name)
    return constants, computed_names, lazy_names


def _analyze_assignments(
    code: CodeType, analysis: AttributeAnalysis, settable_names: set[str]
) -> None:
    """Add the assignments of `code` to `analysis`, and those that are not lazy to the set."""
    constants, computed_names, lazy_names = _read_assignments(code)
    analysis.initial_values = constants | analysis.initial_values
    if code.co_name in _INITIALIZERS or not computed_names:
        return
    analysis.assignment_groups.append((computed_names, computed_names | constants.keys()))
    if code.co_argcount + code.co_kwonlyargcount > 1 or code.co_name == "__next__":
        lazy_names = set()
    analysis.lazy_names |= lazy_names
    settable_names |= computed_names - lazy_names


def _reads_clock(function: FunctionType) -> bool:
    names = function.__code__.co_names
    return not _CLOCK_NAMES.isdisjoint(names) or (
        "time" in names and "time" in function.__globals__
    )


def _analyze_hashing(function: FunctionType, analysis: AttributeAnalysis) -> None:
    """Record how `function`, and the global functions that it names, use `id` and `hash`."""
    for candidate in (function, *map(function.__globals__.get, function.__code__.co_names)):
        if type(candidate) is not FunctionType:
            continue
        code = candidate.__code__
        if "id" in code.co_names or "hash" in code.co_names:
            analysis.uses_identities = True
        if "hash" in code.co_names and function.__name__ != "__hash__":
            operators = {instruction.argrepr for instruction in dis.get_instructions(code)}
            analysis.has_hash_table |= not operators.isdisjoint(("%", "&"))
