"""Reconstructors for the connections and cursors of psycopg."""

from typing import Any

import psycopg

from nbcheckpoint.serialization.pickle_names import reconstructor


@reconstructor
def create_closed_connection(cls: Any) -> Any:
    """Create a closed connection of class `cls`, without contacting a server."""
    native_connection = psycopg.pq.PGconn.connect_start(b"invalid")  # libpq cannot parse this.
    connection = cls.__new__(cls)
    base = psycopg.Connection if issubclass(cls, psycopg.Connection) else psycopg.AsyncConnection
    base.__init__(connection, native_connection)
    native_connection.finish()
    connection._closed = True
    return connection


@reconstructor
def create_closed_cursor(cls: Any, connection: Any) -> Any:
    """Create a closed cursor of class `cls` that belongs to `connection`."""
    cursor = cls(connection)
    cursor._close()
    return cursor


@reconstructor
def set_transaction_status(connection: Any, is_in_transaction: bool) -> None:
    """Begin a transaction of `connection`, or else commit one that has written nothing."""
    if not is_in_transaction:
        connection.commit()
    else:
        connection.execute("begin" if connection.autocommit else "select", prepare=False)
