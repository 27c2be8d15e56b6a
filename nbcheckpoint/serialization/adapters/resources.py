"""Adapters for connections, locks, clients and other objects that refer to external resources.

Such an object stays live on a hit, and is keyed by the resource that it refers to.
"""

import inspect
import io
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, partial
from operator import attrgetter, methodcaller
from types import BuiltinMethodType
from typing import Any
lazy import asyncio
lazy import logging

from nbcheckpoint._cpython import (
    get_future_state,
    get_semaphore_value,
    get_wrapped_objects,
    has_pending_rows,
    is_executor_shut_down,
    is_process_pool_closed,
)
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import (
    Adapter,
    ByValue,
    ChangeToken,
    DependencyKind,
    DependencyRef,
    HandleAdapter,
    HandleState,
    ObjectDescription,
    Patch,
    make_portable_path,
)
from nbcheckpoint.serialization.adapters.widgets import WidgetAdapter
from nbcheckpoint.serialization.bytecode import ENVIRONMENT_MARKER
from nbcheckpoint.serialization.iterators import is_bar_closed, set_bar_position
from nbcheckpoint.serialization.omitted_attributes import get_subclass_attributes, has_user_callback
from nbcheckpoint.serialization.pickle_names import list_type_keys
from nbcheckpoint.serialization.pickle_protocol import get_native_base
from nbcheckpoint.serialization.reconstruction.stdlib import get_context_values
from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.serialization.secrets import is_credential_name
lazy from nbcheckpoint.serialization.postgresql_sessions import list_pool_settings

_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
_UNKEYED_HEADERS = ("cookie", "user-agent")
_LOCAL_BACKENDS = {"sqlite": "-wal", "duckdb": ".wal"}  # the suffix of the write-ahead log
# The settings that change the result of a query, as opposed to its speed or its credentials.
_DUCKDB_SETTINGS_QUERY = (
    "select name, value from duckdb_settings() where regexp_matches(name,"
    " '^(default_|TimeZone|Calendar|search_path|integer_division|ieee_|preserve_|binary_as_string"
    "|file_search_path|old_implicit_casting|scalar_subquery_|order_by_non_)') order by all"
)
# Each of these is true only if a pragma has changed how a SQLite connection behaves.
_SQLITE_SESSION_QUERIES = (
    *("PRAGMA foreign_keys", "PRAGMA recursive_triggers", "PRAGMA reverse_unordered_selects"),
    *("PRAGMA ignore_check_constraints", "PRAGMA query_only", "SELECT 'a' NOT LIKE 'A'"),
)
_QUOTED_PATH_PATTERN = r"""['"]([^'"]+\.\w+)['"]"""


# The state that a cell compares. It is not keyed, since concurrent calls of a step change it.


def _make_closed_state(is_closed: Callable[[Any], Any], method: str = "close") -> HandleState:
    """Return the state of a handle for which calling `method` makes `is_closed` true."""
    return HandleState(
        lambda handle: bool(is_closed(handle)), lambda handle, _: getattr(handle, method)()
    )


def _read_bar(bar: Any) -> dict[str, Any]:
    """Return the counts and the texts of the progress `bar`. A disabled one has no texts."""
    state: dict[str, Any] = {"disable": bool(bar.disable)}
    for name in ("n", "total"):
        count = getattr(bar, name, None)
        state[name] = count if count is None or type(count) is int else float(count)
    for name in ("desc", "postfix"):
        if type(text := getattr(bar, name, None)) is str:
            state[name] = text
    return state


def _write_bar(bar: Any, state: dict[str, Any]) -> None:
    """Give the progress `bar` the `state` that `_read_bar` returned."""
    for name in state.keys() - {"disable"}:
        setattr(bar, name, state[name])
    set_bar_position(bar, state["n"])
    if state["disable"]:
        bar.close()


_BAR_STATE = HandleState(_read_bar, _write_bar)
_FINALIZER_STATE = HandleState(attrgetter("alive"))
_LOCK_STATE = HandleState(methodcaller("locked"))
_SEMAPHORE_STATE = HandleState(get_semaphore_value)


# Closed handles


class ClosableHandleAdapter(HandleAdapter):
    """An adapter for handles of a Python class. A closed one is saved as its simple attributes."""

    def reduce_object(self, obj: Any) -> Any:
        if not self.is_closed(obj):
            return super().reduce_object(obj)
        return _reduce_closed_handle(obj, self._select_attributes(obj))

    def _select_attributes(self, obj: Any) -> dict[str, Any]:
        """Return the attributes of the closed handle `obj` to save."""
        return _select_inert_attributes(obj)


def _select_inert_attributes(obj: Any) -> dict[str, Any]:
    attributes = getattr(obj, "__dict__", {})
    return {name: value for name, value in attributes.items() if _is_inert(value)}


def _reduce_closed_handle(obj: Any, attributes: dict[str, Any]) -> Any:
    """Return the `__reduce__` value of a copy of `obj` with `attributes` and those of the user."""
    cls = type(obj)
    call: tuple[Any, ...] = get_native_base(cls).__new__, (cls,)
    if isinstance(obj, threading.Thread):
        call = reconstructors.create_finished_thread, (cls,)
    elif "socket.socket" in list_type_keys(cls):
        call = reconstructors.create_closed_socket, (cls, obj.family, obj.type, obj.proto)
    if not hasattr(obj, "__dict__"):
        return call
    attributes = attributes | _get_user_attributes(obj)
    return *call, attributes, None, None, reconstructors.update_attributes


# Network clients


class ClientAdapter(ClosableHandleAdapter):
    """An adapter for network clients. A cell that changes a client's settings runs again."""

    tracks_mutations = True

    def describe_object(self, obj: Any) -> ObjectDescription:
        if self.is_closed(obj):
            return ObjectDescription((super().describe_object(obj).state, False), ChangeToken(None))
        headers = getattr(obj, "headers", None)  # These include credentials, so are not hashed.
        has_authentication = getattr(obj, "auth", None) is not None
        state = (super().describe_object(obj).state, has_authentication)
        # These do not affect a response, so only a change during the run matters.
        limits = [repr(getattr(obj, name, None)) for name in ("max_retries", "timeout")]
        token = headers and dict(headers), limits, self._copy_public_attributes(obj)
        return ObjectDescription(state, ChangeToken(token))

    def is_stateless(self, obj: Any) -> bool:
        has_cookies = getattr(obj, "cookies", None) or getattr(obj, "cookie_jar", None)
        return super().is_stateless(obj) and not has_cookies

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if self.is_closed(obj) and not inspect.iscoroutinefunction(getattr(obj, "close", None)):
            return reconstructors.close_resource, obj, ()
        raise UnsupportedObjectError("a hit cannot change a client's settings")

    def _copy_public_attributes(self, obj: Any) -> dict[str, Any]:
        """Return the attributes that configure `obj`, with a copy of each dict, such as proxies."""
        cached_names = self.get_cached_attributes(type(obj))
        return {
            name: dict(value) if isinstance(value, dict) else value
            for name, value in vars(obj).items()
            if not name.startswith("_") and name not in cached_names
        }

    def _select_attributes(self, obj: Any) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(obj).items()
            if value is None
            or (not is_credential_name(name) and (_is_inert(value) or _is_client_setting(value)))
        }


def _is_client_setting(value: Any) -> bool:
    """Return whether `value`, an attribute of a closed client, can be saved and is no secret."""
    names = {key.partition(".")[2] for key in list_type_keys(type(value))}
    if not names.isdisjoint(("Headers", "QueryParams")):
        return not any(map(is_credential_name, value))
    if "URL" in names:
        return "@" not in str(value) and not value.query
    if "Cookies" in names:
        return not value
    return not names.isdisjoint(("Enum", "Timeout", "BaseClient"))


def _make_settings_getter(*names: str) -> Callable[[Any], Any]:
    """Return a function that describes a client by its attributes `names`, where it has them."""
    return lambda client: [(name, _describe_setting(getattr(client, name, None))) for name in names]


def _describe_setting(setting: Any) -> Any:
    """Return `setting` as plain data. Credentials are omitted from a mapping such as headers."""
    if isinstance(setting, Mapping) or hasattr(setting, "multi_items"):
        pairs = ((str(name).lower(), value) for name, value in setting.items())
        return sorted(
            (name, str(value))
            for name, value in pairs
            if not is_credential_name(name) and name not in _UNKEYED_HEADERS
        )
    return setting if setting is None or isinstance(setting, int | float) else str(setting)


def _reduce_session(session: Any) -> Any:
    """Leave a `requests` `session` to pickle, unless that would store its cookies or tokens."""
    omitted_header_count = len(session.headers) - len(_describe_setting(session.headers))
    if session.auth or session.cookies or omitted_header_count > 1:  # The user agent is one.
        raise UnsupportedObjectError("a session's credentials are never stored")
    return NotImplemented


def _describe_aws_client(client: Any) -> Any:
    meta = client.meta
    return meta.service_model.service_name, meta.region_name, meta.endpoint_url


def _describe_aws_resource(resource: Any) -> Any:
    return resource.meta.client, [getattr(resource, name) for name in resource.meta.identifiers]


# Local databases


class DatabaseAdapter(Adapter):
    """An adapter for local databases, which are keyed by their files and their in-memory data."""

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if self.is_closed(obj):
            return reconstructors.close_resource, obj, ()
        raise UnsupportedObjectError("an in-memory database cannot be changed by a hit")

    def reduce_object(self, obj: Any) -> Any:
        cls = type(obj)
        driver = cls.__module__.lstrip("_")
        if not self.is_closed(obj) or driver not in ("sqlite3", "duckdb"):
            raise UnsupportedObjectError("a database connection cannot be serialized")
        return reconstructors.create_closed_database, (driver, cls.__name__ == "Cursor")

    def is_stateless(self, obj: Any) -> bool:
        return not self.is_closed(obj)  # Its fingerprint covers its in-memory data.

    def is_closed(self, obj: Any) -> bool:
        try:
            obj.cursor().close()
        except Exception:
            return True
        return False


class SqliteConnectionAdapter(DatabaseAdapter):
    """An adapter for `sqlite3.Connection`."""

    def list_files(self, obj: Any) -> list[DependencyRef]:
        """Return dependencies on the files of the connection `obj`."""
        if self.is_closed(obj):
            return []
        cursor = obj.cursor()
        cursor.row_factory = None
        rows = cursor.execute("PRAGMA database_list").fetchall()
        paths = [os.fsdecode(path) for _, _, path in rows if path]
        return [file for path in paths for file in _list_database_files(path, "-wal")]

    def describe_object(self, obj: Any) -> ObjectDescription:
        if self.is_closed(obj):
            return ObjectDescription("closed")
        cursor = obj.cursor()
        cursor.row_factory = None
        state: list[Any] = [obj.row_factory, obj.text_factory]
        for _, name, path in cursor.execute("PRAGMA database_list").fetchall():
            if path:
                state += _list_database_files(path, "-wal")
            has_unwritten_data = not path or obj.in_transaction
            if has_unwritten_data and cursor.execute(f'PRAGMA "{name}".page_count').fetchone()[0]:
                state.append(obj.serialize(name=name))
        state += [query for query in _SQLITE_SESSION_QUERIES if cursor.execute(query).fetchone()[0]]
        return ObjectDescription(state)


def list_omitted_database_files(obj: Any) -> list[DependencyRef]:
    """Return the files of the SQLite connections among the attributes of `obj`.

    A library's pickle leaves such a connection out, although the methods of `obj` read through it.
    """
    values = list(object.__getattribute__(obj, "__dict__").values())
    for value in values:
        if type(value) is threading.local:
            values += [item for item in vars(value).values() if type(item) is not threading.local]
    connection_type = getattr(sys.modules.get("sqlite3"), "Connection", ())
    connections = [value for value in values if issubclass(type(value), connection_type)]
    adapter = SqliteConnectionAdapter()
    return [file for connection in connections for file in adapter.list_files(connection)]


class SqliteCursorAdapter(DatabaseAdapter):
    """An adapter for `sqlite3.Cursor`."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if has_pending_rows(obj):
            raise UnsupportedObjectError("a cursor has rows that have not been fetched")
        return ObjectDescription((obj.connection, obj.row_factory))

    def is_closed(self, obj: Any) -> bool:
        return super().is_closed(obj.connection)

    def is_stateless(self, obj: Any) -> bool:
        return not obj.description and not self.is_closed(obj)  # It has no result set.


class DuckDBAdapter(DatabaseAdapter):
    """An adapter for DuckDB connections."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if self.is_closed(obj):
            return ObjectDescription("closed")

        def fetch_rows(query: str) -> list[Any]:
            return list(obj.sql(query).fetchall())

        state: list[Any] = []
        for (path,) in fetch_rows("select path from duckdb_databases() where path is not null"):
            state += _list_database_files(path, ".wal")
        is_in_memory = (
            "database_name in (select database_name from duckdb_databases() where path is null)"
        )
        for *names, sql in fetch_rows(
            "select database_name, schema_name, table_name, sql from duckdb_tables()"
            f" where {is_in_memory} union all"
            " select database_name, schema_name, view_name, sql from duckdb_views()"
            f" where not internal and {is_in_memory} order by all"
        ):
            table = ".".join('"' + name.replace('"', '""') + '"' for name in names)
            numbered_rows = f"select row_number() over () n, t from {table} t"
            checksum_query = f"select count(*), sum(hash(n, t)) from ({numbered_rows})"
            state.append((table, sql, fetch_rows(checksum_query)))
        for (sql,) in fetch_rows("select sql from duckdb_views() where not internal"):
            paths = re.findall(_QUOTED_PATH_PATTERN, sql or "")
            state += [DependencyRef(DependencyKind.FILE, path) for path in paths]
        macros = "select function_name, parameters, macro_definition from duckdb_functions()"
        state.append(fetch_rows(f"{macros} where not internal order by all"))
        # The rest is omitted if it is empty, so that fingerprints of format 3 stay valid.
        state += fetch_rows("select name, type, value from duckdb_variables() order by all")
        defaults = _read_duckdb_defaults()
        for name, value in fetch_rows(_DUCKDB_SETTINGS_QUERY):
            if value != defaults.get(name, value):
                state.append((name, value))
        return ObjectDescription(state)


class EngineAdapter(HandleAdapter):
    """An adapter that keys a SQLAlchemy engine by its settings, and by a local database's files."""

    tracks_mutations = True

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        raise UnsupportedObjectError("a hit cannot change an engine's settings or temporary tables")

    def describe_object(self, obj: Any) -> ObjectDescription:
        url = obj.url
        files = []
        if url.get_backend_name() in _LOCAL_BACKENDS:
            if url.database in (None, "", ":memory:") or "uri" in url.query:
                raise UnsupportedObjectError("an engine's database may be in memory")
            if any(map(_has_private_data, _list_idle_connections(obj.pool))):
                raise UnsupportedObjectError("an engine has temporary or attached tables")
            suffix = _LOCAL_BACKENDS[url.get_backend_name()]
            files = _list_database_files(os.path.abspath(url.database), suffix)
        address = (url.drivername, url.username, url.host, url.port, url.database)
        creator = obj.pool._creator
        connect_arguments = inspect.getclosurevars(creator).nonlocals.get("cparams", {})
        settings = map(
            _describe_setting, (url.query, connect_arguments, obj.get_execution_options())
        )
        listeners = [
            listener
            for dispatch in (obj.dispatch, obj.pool.dispatch, obj.dialect.dispatch)
            for name in dispatch._event_names
            for listener in getattr(dispatch, name)
        ]
        functions = list(filter(has_user_callback, [creator, *listeners]))
        isolation_level = obj.dialect._on_connect_isolation_level
        sessions = []
        if url.get_backend_name() == "postgresql":
            sessions = list_pool_settings(obj.pool, has_listeners=bool(functions))
        state = (address, list(settings), isolation_level, functions, files, *sessions)
        return ObjectDescription(state)


def _list_idle_connections(pool: Any) -> list[Any]:
    """Return the connections of the driver that the SQLAlchemy `pool` keeps for reuse."""
    records = [*getattr(getattr(pool, "_pool", None), "queue", ()), vars(pool).get("connection")]
    return [record.dbapi_connection for record in records if record and record.dbapi_connection]


def _has_private_data(connection: Any) -> bool:
    """Return whether the SQLite or DuckDB `connection` has tables outside its database's file."""
    names = [row[1] for row in connection.execute("PRAGMA database_list").fetchall()]
    has_temporary_tables = connection.execute("select 1 from sqlite_temp_master").fetchall()
    return len(set(names) - {"temp"}) > 1 or bool(has_temporary_tables)


@cache
def _read_duckdb_defaults() -> dict[str, str]:
    with sys.modules["duckdb"].connect() as connection:
        return dict(connection.sql(_DUCKDB_SETTINGS_QUERY).fetchall())


def _list_database_files(path: str, journal_suffix: str) -> list[DependencyRef]:
    """Return dependencies on the database at `path` and on its write-ahead log."""
    path = make_portable_path(path)
    return [DependencyRef(DependencyKind.FILE, path + suffix) for suffix in ("", journal_suffix)]


# Files


class Hdf5Adapter(Adapter):
    """An adapter that keys an HDF5 object by its file's content and its path in that file."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if self.is_closed(obj):
            return ObjectDescription("closed")
        if obj.file.mode != "r":
            obj.file.flush()
        path = obj.file.filename
        return ObjectDescription((path, obj.name, DependencyRef(DependencyKind.FILE, path)))

    def is_closed(self, obj: Any) -> bool:
        return not obj.id.valid

    def reduce_object(self, obj: Any) -> Any:
        if not self.is_closed(obj):
            return NotImplemented
        cached = {name: value for name, value in vars(obj).items() if name == "_cache_props"}
        return _reduce_closed_handle(obj, _select_inert_attributes(obj) | cached | {"_id": obj.id})

    def is_stateless(self, obj: Any) -> bool:
        return not self.is_closed(obj) and obj.file.mode == "r"


class Hdf5IdentifierAdapter(Adapter):
    """An adapter that saves the identifier of a closed HDF5 object."""

    def reduce_object(self, obj: Any) -> Any:
        return NotImplemented if obj.valid else (type(obj), (0,))


class GzipFileAdapter(Adapter):
    """An adapter that saves a closed `GzipFile` without its write buffer, which stays open."""

    def reduce_object(self, obj: Any) -> Any:
        if not obj.closed:
            return NotImplemented
        return _reduce_closed_handle(obj, _select_inert_attributes(obj))


class ZipFileAdapter(HandleAdapter):
    """An adapter that describes an archive that is open for reading by its file."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if obj.fp is not None and (obj.mode != "r" or not obj.filename):
            message = "an archive that is being written, or is in memory, cannot be read"
            raise UnsupportedObjectError(message)
        dependency = obj.fp and DependencyRef(DependencyKind.FILE, obj.filename)
        return ObjectDescription((obj.filename, dependency))

    def reduce_object(self, obj: Any) -> Any:
        return NotImplemented if self.is_closed(obj) else super().reduce_object(obj)

    def is_closed(self, obj: Any) -> bool:
        return obj.fp is None

    def is_stateless(self, obj: Any) -> bool:
        return obj.fp is not None and obj.mode == "r"


def _list_written_files(writer: Any) -> list[Any]:
    """Return the objects whose `write` method the CSV `writer` calls."""
    return [obj for obj in get_wrapped_objects(writer) if hasattr(type(obj), "write")]


def _describe_dict_writer(dict_writer: Any) -> list[Any]:
    return [*_list_written_files(dict_writer.writer), dict_writer.fieldnames, dict_writer.restval]


def _wraps_closed_file(writer: Any) -> bool:
    return any(getattr(obj, "closed", False) is True for obj in get_wrapped_objects(writer))


def _reduce_closed_writer(writer: Any) -> Any:
    if not _wraps_closed_file(writer):
        raise UnsupportedObjectError("a writer cannot be serialized")
    return sys.modules["csv"].writer, (reconstructors.create_closed_file(None, True),)


class TemporaryFileAdapter(HandleAdapter):
    """An adapter that keys a `NamedTemporaryFile` by its file, or by its path once it is closed."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription((type(obj), obj.name if self.is_closed(obj) else obj.file))

    def reduce_object(self, obj: Any) -> Any:
        return type(obj), (obj.file, obj.name, False)  # The copy must not delete the file.

    def is_closed(self, obj: Any) -> bool:
        return bool(obj.file.closed)


class SubclassHandleAdapter(HandleAdapter):
    """An adapter that adds the attributes of a user's subclass to `base`, its handle's adapter."""

    tracks_mutations = True

    def __init__(self, base: Adapter) -> None:
        super().__init__(
            is_closed=base.is_closed, reducer=base.reduce_object, state=base.handle_state
        )
        self._base = base

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription((self._base.describe_object(obj).state, _get_user_attributes(obj)))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        return reconstructors.update_attributes, obj, (_get_user_attributes(obj),)


def _get_user_attributes(obj: Any) -> dict[str, Any]:
    """Return the attributes of `obj` that the methods of the user's subclass assign."""
    attributes = vars(obj)
    cls: type = type(obj)
    names = attributes.keys() & get_subclass_attributes(cls)
    return {name: attributes[name] for name in sorted(names)}


def _is_inert(value: Any) -> bool:
    """Return whether `value` is plain data, a lock, a closed file or a CSV writer."""
    if type(value) in (list, tuple):
        return all(map(_is_inert, value))
    if isinstance(value, io.IOBase):
        return value.closed
    is_scalar = value is None or isinstance(value, int | float | str | bytes | os.PathLike)
    cls = type(value)
    return is_scalar or cls.__module__ == "_csv" or cls in _LOCK_TYPES


# Loggers and arithmetic contexts that libraries share


def is_collector(sink: Any) -> bool:
    """Return whether the handler, stream or function `sink` can keep log messages in memory."""
    cls: type = type(sink)
    if isinstance(sink, logging.Handler):
        is_buffered = type(getattr(sink, "stream", None)) is io.StringIO
        return is_buffered or not is_library_module(cls.__module__)
    is_append = cls is BuiltinMethodType and isinstance(sink.__self__, list | deque)
    return cls is io.StringIO or is_append or has_user_callback(sink)


def _describe_logger(logger: Any) -> Any:
    """Return the name of `logger`, with the handlers that keep its messages if there are any."""
    collectors: list[Any] = []
    ancestor = logger
    while ancestor:
        collectors += filter(is_collector, ancestor.handlers)
        ancestor = ancestor.propagate and ancestor.parent
    return (logger.name, collectors) if collectors else logger.name


def _get_handler_buffer(handler: Any) -> io.StringIO | None:
    stream = vars(handler).get("stream")
    return stream if type(stream) is io.StringIO else None


class LoguruAdapter(Adapter):
    """An adapter for Loguru's loggers, which are keyed by their options and sinks."""

    saves_omitted_attributes = False

    def describe_object(self, obj: Any) -> ObjectDescription:
        handlers = obj._core.handlers
        sinks: list[Any] = [
            (type(handler._sink), handler._levelno) for handler in handlers.values()
        ]
        for handler in handlers.values():
            sinks += filter(is_collector, vars(handler._sink).values())
        return ObjectDescription((ByValue(obj._options), sinks), ChangeToken(tuple(handlers)))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        raise UnsupportedObjectError("a hit cannot add or remove a sink")


def _reduce_arithmetic_context(context: Any) -> Any:
    if context is not sys.modules["mpmath"].mp:
        raise UnsupportedObjectError("a cloned context cannot be serialized")
    return getattr, (sys.modules["mpmath"], "mp")


# Concurrency


class FutureAdapter(Adapter):
    """An adapter that keys and saves a finished `Future` as its result or exception."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription(self.reduce_object(obj)[1])

    def reduce_object(self, obj: Any) -> Any:
        if not obj.done():
            raise UnsupportedObjectError("a future has not finished")
        return reconstructors.create_finished_future, get_future_state(obj)


class TaskAdapter(HandleAdapter):
    """An adapter that keys and saves a finished `asyncio` future or task as its outcome."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if not obj.done():
            return super().describe_object(obj)
        return ObjectDescription(self.reduce_object(obj)[1])

    def reduce_object(self, obj: Any) -> Any:
        if not obj.done():
            return super().reduce_object(obj)
        error = asyncio.CancelledError() if obj.cancelled() else obj.exception()
        result = obj.result() if error is None else None
        return reconstructors.create_finished_task, (type(obj), result, error)


class ContextLocalAdapter(HandleAdapter):
    """An adapter for the values of a `threading.local` or `ContextVar` in this thread or task.

    Handles and database connections among them are omitted, since each thread creates its own.
    """

    tracks_mutations = True

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription((type(obj), get_context_values(obj, RESOURCE_TYPES) or None))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        values = get_context_values(obj, RESOURCE_TYPES)
        if isinstance(obj, ContextVar) and not values:
            raise UnsupportedObjectError("a hit cannot reset a context variable")
        return reconstructors.set_context_values, obj, (values, RESOURCE_TYPES)


def _reduce_thread_local(obj: Any) -> Any:
    return threading.local, (), get_context_values(obj, RESOURCE_TYPES) or None


def _check_thread_started(thread: Any) -> None:
    """Reject a `thread` that a cell could start, since its target's effects would be missed."""
    if thread.ident is None:
        raise UnsupportedObjectError("a thread has not been started")


def _is_npz_file_closed(archive: Any) -> bool:
    return archive.zip is None


def _reject_open_pipe(_: Any) -> None:
    raise UnsupportedObjectError("the messages in a pipe cannot be read")


class EventAdapter(Adapter):
    """An adapter that patches an `Event` through its methods, which wake the code that waits."""

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        cls = type(obj)
        if not is_library_module(cls.__module__):  # It may have other attributes.
            return super().make_patch(obj, arguments_changed)
        return cls.set if obj.is_set() else cls.clear, obj, ()


class SSLContextAdapter(HandleAdapter):
    """An adapter that detects a change of how an `SSLContext` verifies its peers."""

    tracks_mutations = True

    def describe_object(self, obj: Any) -> ObjectDescription:
        settings = obj.check_hostname, obj.verify_mode, obj.minimum_version, obj.maximum_version
        return ObjectDescription(super().describe_object(obj).state, ChangeToken(settings))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        raise UnsupportedObjectError("a hit cannot change the settings of an SSL context")


def _list_console_buffers(console: Any) -> list[Any] | None:
    """Return the objects in which the rich `console` keeps its output, if there are any."""
    if console.record or isinstance(console._file, io.StringIO):
        return [console._record_buffer, console._file]
    return None


_OPAQUE_HANDLE_TYPES = (
    *("asyncio.AbstractEventLoop", "urllib3.PoolManager", "urllib3.ConnectionPool"),
    *("IPython.InteractiveShell", "ipykernel.OutStream"),
    *("concurrent.Interpreter", "concurrent.Queue"),
    *("IPython.ExitAutocall", "IPython.DisplayHandle", "comm.BaseComm"),
)

_make_stateless_adapter = partial(HandleAdapter, is_stateless=True)
_HTTPX_ADAPTER = ClientAdapter(
    _make_settings_getter("base_url", "headers", "params", "follow_redirects"),
    is_closed=lambda client: client.is_closed,
    is_stateless=True,
)
_API_CLIENT_ADAPTER = ClientAdapter(
    _make_settings_getter(
        *("base_url", "organization", "project"),
        *("_api_version", "_custom_headers", "_custom_query"),
    ),
    is_closed=lambda client: client.is_closed(),
    is_stateless=True,
)

ADAPTERS: dict[str, Adapter] = {
    **dict.fromkeys(_OPAQUE_HANDLE_TYPES, HandleAdapter()),
    # Threads, processes and tasks
    "asyncio.Lock": _make_stateless_adapter(state=_LOCK_STATE),
    "asyncio.Semaphore": _make_stateless_adapter(state=_SEMAPHORE_STATE),
    "threading.Condition": HandleAdapter(state=_LOCK_STATE),
    "threading.Semaphore": HandleAdapter(state=_SEMAPHORE_STATE),
    "threading.Event": EventAdapter(),
    "asyncio.Event": EventAdapter(),
    "multiprocessing.SemLock": HandleAdapter(state=_SEMAPHORE_STATE),
    "multiprocessing._ConnectionBase": ClosableHandleAdapter(
        _reject_open_pipe, is_closed=lambda pipe: pipe.closed
    ),
    "weakref.finalize": HandleAdapter(state=_FINALIZER_STATE),
    "_asyncio.Future": TaskAdapter(is_closed=lambda future: future.done()),
    "_thread.lock": HandleAdapter(
        reducer=lambda _: (reconstructors.create_lock, (False,)), state=_LOCK_STATE
    ),
    "_thread.RLock": HandleAdapter(
        reducer=lambda _: (reconstructors.create_lock, (True,)), state=_LOCK_STATE
    ),
    "_thread._local": ContextLocalAdapter(reducer=_reduce_thread_local),
    "_contextvars.ContextVar": ContextLocalAdapter(),
    "threading.Thread": ClosableHandleAdapter(
        _check_thread_started, is_closed=lambda thread: thread.ident and not thread.is_alive()
    ),
    "subprocess.Popen": ClosableHandleAdapter(
        lambda process: process.args, is_closed=lambda process: process.returncode is not None
    ),
    "concurrent.Executor": ClosableHandleAdapter(
        is_closed=is_executor_shut_down,
        is_stateless=True,
        state=_make_closed_state(is_executor_shut_down, "shutdown"),
    ),
    "concurrent.Future": FutureAdapter(),
    "multiprocessing.Pool": ClosableHandleAdapter(
        is_closed=is_process_pool_closed,
        is_stateless=True,
        state=_make_closed_state(is_process_pool_closed),
    ),
    # Process state and display
    "logging.Logger": HandleAdapter(_describe_logger, reducer=lambda _: NotImplemented),
    "logging.Handler": HandleAdapter(_get_handler_buffer),
    "loguru.Logger": LoguruAdapter(),
    # The precision is among the globals of its package, which a hit restores.
    "mpmath.MPContext": HandleAdapter(
        lambda context: context.prec, reducer=_reduce_arithmetic_context
    ),
    "os._Environ": HandleAdapter(
        lambda _: DependencyRef(DependencyKind.TEXT, ENVIRONMENT_MARKER),
        reducer=lambda _: (getattr, (os, "environ")),
    ),
    "rich.Console": HandleAdapter(_list_console_buffers),
    "tqdm.tqdm": ClosableHandleAdapter(
        lambda bar: [bar.iterable], is_closed=is_bar_closed, state=_BAR_STATE
    ),
    "ipywidgets.Widget": WidgetAdapter(),
    # Files
    "tempfile.TemporaryDirectory": ClosableHandleAdapter(
        lambda directory: directory.name,
        is_closed=lambda directory: not os.path.exists(directory.name),
    ),
    "tempfile._TemporaryFileWrapper": TemporaryFileAdapter(),
    "_csv.writer": _make_stateless_adapter(
        _list_written_files, is_closed=_wraps_closed_file, reducer=_reduce_closed_writer
    ),
    "csv.DictWriter": ClosableHandleAdapter(
        _describe_dict_writer,
        is_closed=lambda dict_writer: _wraps_closed_file(dict_writer.writer),
        is_stateless=True,
    ),
    "zipfile.ZipFile": ZipFileAdapter(state=_make_closed_state(lambda archive: archive.fp is None)),
    "gzip.GzipFile": GzipFileAdapter(),
    "numpy.NpzFile": ClosableHandleAdapter(
        lambda archive: [archive.zip],
        is_closed=_is_npz_file_closed,
        state=_make_closed_state(_is_npz_file_closed),
        is_stateless=True,
    ),
    "h5py.HLObject": Hdf5Adapter(),
    "h5py.ObjectID": Hdf5IdentifierAdapter(),
    # Local databases
    "sqlite3.Connection": SqliteConnectionAdapter(),
    "sqlite3.Cursor": SqliteCursorAdapter(),
    "_duckdb.DuckDBPyConnection": DuckDBAdapter(),
    "duckdb.DuckDBPyConnection": DuckDBAdapter(),
    "sqlalchemy.Engine": EngineAdapter(is_stateless=True),
    # Network clients
    "ssl.SSLContext": SSLContextAdapter(),
    "socket.socket": ClosableHandleAdapter(is_closed=lambda socket: socket.fileno() < 0),
    "requests.Session": ClientAdapter(
        _make_settings_getter("headers", "params", "verify", "max_redirects"),
        reducer=_reduce_session,
    ),
    "httpx.BaseClient": _HTTPX_ADAPTER,
    "httpx2.BaseClient": _HTTPX_ADAPTER,
    "aiohttp.ClientSession": ClientAdapter(
        _make_settings_getter("_base_url", "headers"),
        is_closed=lambda session: session.closed,
        is_stateless=True,
    ),
    "openai.BaseClient": _API_CLIENT_ADAPTER,
    "anthropic.BaseClient": _API_CLIENT_ADAPTER,
    "botocore.BaseClient": _make_stateless_adapter(_describe_aws_client),
    "boto3.Session": _make_stateless_adapter(_make_settings_getter("region_name", "profile_name")),
    "boto3.ServiceResource": _make_stateless_adapter(_describe_aws_resource),
}

# The type keys of handles and database connections.
RESOURCE_TYPES = frozenset(
    key for key, adapter in ADAPTERS.items() if isinstance(adapter, HandleAdapter | DatabaseAdapter)
)
