"""What prevents the caching of an unmarked cell and its calls, although a marked cell could hit.

Nobody has asked for such a result to be stored, so a hit must not hide any access to the outside.
"""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType

from nbcheckpoint.formatting import format_list
from nbcheckpoint.serialization.bytecode import list_instructions
from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.tracking.files.tracker import APPEND_RESOURCE
from nbcheckpoint.tracking.inputs import InputKind, parse_inputs
from nbcheckpoint.tracking.process import CLOCK_RESOURCE, KEYBOARD_RESOURCE, NETWORK_RESOURCE
from nbcheckpoint.tracking.random_state import UNSEEDED_DIGEST
from nbcheckpoint.tracking.tracker import DependencyTracker

# Manifests store this string. It permits a hit at the first execution in a kernel.
ENTROPY_RESOURCE = "unseeded random numbers"

_TIMER_NAMES = frozenset(
    f"{name}{suffix}"
    for name in ("perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime")
    for suffix in ("", "_ns")
) | {"timeit", "default_timer"}
_PROMPT_NAMES = frozenset({"getpass", "breakpoint", "set_trace", "stdin"})
# These functions change state of the process that a hit does not restore.
_PROCESS_SETTER_NAMES = frozenset({"umask", "setrlimit", "sched_setaffinity", "addaudithook"})
_PROCESS_QUERY_NAMES = frozenset(
    {"getrusage", "uuid1", "virtual_memory", "memory_info", "disk_usage", "cpu_percent"}
    | {"getloadavg", "statvfs", "getppid", "get_native_id", "active_count", "getallocatedblocks"}
    | {"memory_allocated", "max_memory_allocated", "memory_reserved", "mem_get_info"}
)
_PROCESS_QUERY_PACKAGES = frozenset(
    {"psutil", "resource", "tracemalloc", "pynvml", "GPUtil", "memory_profiler", "cProfile"}
)
# These packages connect in native code, which raises no audit event.
_NATIVE_CLIENTS = frozenset(
    {"psycopg", "psycopg2", "pyodbc", "MySQLdb", "pymssql", "connectorx"}
    | {"grpc", "pycurl", "obstore", "confluent_kafka"}
)
# These do so when they are given a URL.
_NATIVE_READERS = frozenset({"polars", "duckdb", "pyarrow", "cv2", "av", "rasterio", "netCDF4"})
_URL_PATTERN = re.compile(r"(^|['\"])(?!file:)[a-z][a-z0-9+]+://")
_WRITE_AHEAD_LOG_SUFFIXES = ("", "-wal", ".wal")  # The first is the database itself.


def find_restriction(tracker: DependencyTracker) -> str:
    """Return why the run of `tracker` must be repeated each time, or "" if nothing so far does."""
    resources = tracker.list_untracked_resources() | set(_iter_inferred_resources(tracker))
    resources -= {ENTROPY_RESOURCE, APPEND_RESOURCE}
    if resources:
        return f"it used {format_list(sorted(resources))}"
    if tracker.external_effects.has_committed or _has_changed_database(tracker):
        return "it wrote to a database"
    return ""


def has_drawn_entropy(manifest: Manifest) -> bool:
    """Return whether the run with `manifest` drew from an unseeded random generator."""
    return ENTROPY_RESOURCE in manifest.untracked_resources or any(
        key.kind is InputKind.RANDOM_STATE and digest == UNSEEDED_DIGEST
        for key, digest in parse_inputs(manifest.inputs).items()
    )


def _iter_inferred_resources(tracker: DependencyTracker) -> Iterator[str]:
    """Yield the resources that raise no event, and that the reached code can use."""
    graphs = list(tracker.read_graphs.values())
    nodes = [node for graph in graphs for node, _ in graph.list_adapted_nodes()]
    codes = [
        node.__code__
        for node in nodes
        if type(node) is FunctionType and not is_library_module(node.__globals__.get("__name__"))
    ]
    codes += tracker.list_executed_code()
    names = set[str]()
    strings = {graph.root for graph in graphs if type(graph.root) is str}
    for code in codes:  # The list grows, so that nested code is searched too.
        names.update(code.co_names)
        codes += (constant for constant in code.co_consts if type(constant) is CodeType)
        strings.update(constant for constant in code.co_consts if type(constant) is str)
    # A function may have been imported under another name.
    values = [*(graph.root for graph in graphs), *map(tracker.resolver.scopes.notebook.get, names)]
    functions = [value for value in values if type(value) is BuiltinFunctionType]
    names.update(function.__name__ for function in functions)
    has_clock = any(clock in functions for clock in (time.time, time.time_ns, os.times))
    if has_clock or {"os", "times"} <= names or not _TIMER_NAMES.isdisjoint(names):
        yield CLOCK_RESOURCE
    if not _PROMPT_NAMES.isdisjoint(names):
        yield KEYBOARD_RESOURCE
    sets_handler = "signal" in names and any(map(_sets_signal_handler, codes))
    if (
        sets_handler
        or not _PROCESS_SETTER_NAMES.isdisjoint(names)
        or any(map(_changes_sys, tracker.list_executed_code()))
    ):
        yield "settings of the process"
    bound_functions = (value for value in values if type(value) is FunctionType)
    if {"nbcheckpoint", "save"} <= names or any(
        (function.__module__, function.__name__) == ("nbcheckpoint.api", "save")
        for function in bound_functions
    ):
        yield "`nbcheckpoint.save`"
    keeps_pid = any("getpid" in code.co_names and "kill" not in code.co_names for code in codes)
    packages = tracker.find_code_reach().packages
    if keeps_pid or names & _PROCESS_QUERY_NAMES or packages & _PROCESS_QUERY_PACKAGES:
        yield "the state of the process"
    if "get_ipython" in names:
        yield "the IPython shell"
    clients = _NATIVE_CLIENTS.intersection(sys.modules if "sqlalchemy" in packages else packages)
    is_reader = not _NATIVE_READERS.isdisjoint(packages)
    if clients or (is_reader and any(map(_URL_PATTERN.search, strings))):
        yield NETWORK_RESOURCE


def _sets_signal_handler(code: CodeType) -> bool:
    """Return whether `code` uses `signal.signal`."""
    return "signal" in code.co_names and any(
        first.argval == second.argval == "signal" and second.opname == "LOAD_ATTR"
        for first, second in pairwise(list_instructions(code))
    )


def _changes_sys(code: CodeType) -> bool:
    """Return whether `code` assigns an attribute of `sys`, or uses `sys.modules`."""
    return "sys" in code.co_names and any(
        first.argval == "sys" and (second.opname == "STORE_ATTR" or second.argval == "modules")
        for first, second in pairwise(list_instructions(code))
    )


def _has_changed_database(tracker: DependencyTracker) -> bool:
    """Return whether a file that the run has open for updates has changed since its start."""
    paths = tracker.updated_paths.union(*(g.file_paths for g in list(tracker.read_graphs.values())))
    for path in paths - tracker.external_effects.mapped_paths:
        for suffix in _WRITE_AHEAD_LOG_SUFFIXES:
            with suppress(OSError):
                stat_result = os.stat(tracker.resolver.files.get_absolute_path(path) + suffix)
                if stat_result.st_size and stat_result.st_mtime >= tracker.started_at:
                    return True
    return False
