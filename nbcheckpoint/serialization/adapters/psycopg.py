"""Adapters for the connections and cursors of psycopg."""

from typing import Any

import psycopg

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import Adapter, ObjectDescription, Patch
from nbcheckpoint.serialization.adapters.resources import DatabaseAdapter
from nbcheckpoint.serialization.omitted_attributes import get_subclass_attributes
from nbcheckpoint.serialization.postgresql_sessions import (
    IN_TRANSACTION_STATUS,
    SessionSettings,
    read_session_settings,
)
from nbcheckpoint.serialization.scopes import is_library_module

_OPTIONS = ("autocommit", "isolation_level", "read_only", "deferrable")
_FACTORIES = ("row_factory", "cursor_factory")
_STARTUP_PARAMETERS = ("TimeZone", "DateStyle", "IntervalStyle", "session_authorization")


class ConnectionAdapter(DatabaseAdapter):
    """An adapter that keys a connection by its database and by the settings of its session."""

    saves_omitted_attributes = False

    def describe_object(self, obj: Any) -> ObjectDescription:
        if obj.closed:
            return ObjectDescription("closed")
        cls: type = type(obj)
        if get_subclass_attributes(cls):
            raise UnsupportedObjectError(f"a {cls.__name__} has attributes that cannot be saved")
        settings = _read_settings(obj)
        info = obj.info
        address = (info.host, info.port, info.dbname, info.user, info.options)
        options = [getattr(obj, name) for name in (*_OPTIONS, *_FACTORIES)]
        options += map(info.parameter_status, _STARTUP_PARAMETERS)
        # The end of a transaction matters only because a rollback could undo a setting.
        is_revocable = bool(settings) and _is_in_transaction(obj)
        arguments = (address, options, settings, _list_converters(obj.adapters))
        return ObjectDescription(is_revocable, arguments)

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if isinstance(obj, psycopg.Connection):
            if obj.closed:
                return reconstructors.close_resource, obj, ()
            if not arguments_changed:
                return reconstructors.set_transaction_status, obj, (_is_in_transaction(obj),)
        raise UnsupportedObjectError("a hit cannot change the state of a PostgreSQL session")

    def reduce_object(self, obj: Any) -> Any:
        if not obj.closed:
            return super().reduce_object(obj)
        return reconstructors.create_closed_connection, (type(obj),)

    def is_closed(self, obj: Any) -> bool:
        return bool(obj.closed)


class CursorAdapter(Adapter):
    """An adapter that supports a closed cursor. An open one may have results."""

    saves_omitted_attributes = False

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription(None, self.reduce_object(obj)[1])

    def reduce_object(self, obj: Any) -> Any:
        if not obj.closed or isinstance(obj, psycopg.ServerCursor | psycopg.AsyncServerCursor):
            raise UnsupportedObjectError("a cursor may have rows that have not been fetched")
        return reconstructors.create_closed_cursor, (type(obj), obj.connection)


def _read_settings(connection: Any) -> SessionSettings:
    """Return the settings of `connection`, unless a thread, a task or a generator is using it."""
    if connection.lock.locked():
        raise UnsupportedObjectError("a PostgreSQL session is busy")
    if not isinstance(connection, psycopg.Connection):
        return read_session_settings(connection)
    with connection.lock:
        return read_session_settings(connection)


def _is_in_transaction(connection: Any) -> bool:
    return bool(connection.info.transaction_status == IN_TRANSACTION_STATUS)


def _list_converters(adapters: Any) -> list[Any]:
    """Return the loaders in `adapters` by type, and the dumpers that the user has defined."""
    loaders = [
        (oid, cls.__qualname__ if is_library_module(cls.__module__) else cls)
        for table in adapters._loaders
        for oid, cls in sorted(table.items())
    ]
    dumpers = (cls for table in adapters._dumpers.values() for cls in table.values())
    return [*loaders, *(cls for cls in dumpers if not is_library_module(cls.__module__))]


ADAPTERS: dict[str, Adapter] = {
    "psycopg.BaseConnection": ConnectionAdapter(),
    "psycopg.BaseCursor": CursorAdapter(),
}
