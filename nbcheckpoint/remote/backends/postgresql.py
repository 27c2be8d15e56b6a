"""The backend for PostgreSQL."""

import weakref
from contextlib import suppress
from typing import Any, override

import psycopg
from psycopg import errors
from psycopg.rows import TupleRow

from nbcheckpoint.remote.backends.base import (
    CONNECT_TIMEOUT_SECONDS,
    REQUEST_TIMEOUT_SECONDS,
    Backend,
    Listing,
)
from nbcheckpoint.remote.url import RemoteURL
from nbcheckpoint.storage.checksums import BytesLike

# EXTERNAL turns off the server's compression, since compressible data is already compressed.
_CREATE_TABLE_SQL = """
    CREATE TABLE nbcheckpoint (key text COLLATE "C" PRIMARY KEY, data bytea NOT NULL);
    ALTER TABLE nbcheckpoint ALTER data SET STORAGE EXTERNAL
"""
_PUT_SQL = """
    INSERT INTO nbcheckpoint VALUES (%s, %b) ON CONFLICT (key) DO UPDATE SET data = excluded.data
"""
_GET_SQL = "SELECT data FROM nbcheckpoint WHERE key = %s AND octet_length(data) <= %s"
_LIST_SQL = "SELECT key, octet_length(data) FROM nbcheckpoint WHERE key >= %s AND key < %s"
_DELETE_SQL = "DELETE FROM nbcheckpoint WHERE key = %s"


class PostgreSQLBackend(Backend):
    """The table `nbcheckpoint`, with one row for each object. The first upload creates it."""

    def __init__(self, url: RemoteURL) -> None:
        self._url = url
        self._connection_options: dict[str, Any] = {
            "connect_timeout": CONNECT_TIMEOUT_SECONDS,
            "tcp_user_timeout": REQUEST_TIMEOUT_SECONDS * 1000,
            "keepalives_idle": 60,
            **url.client_options,
            # The default is the database's encoding, and with SQL_ASCII text arrives as bytes.
            "client_encoding": "UTF8",
        }
        self._key_prefix = f"{url.key_prefix}:"
        self._idle_connections: list[psycopg.Connection] = []
        # Keep the connections open at exit, when pending uploads may still need them.
        weakref.finalize(self, _close_connections, self._idle_connections).atexit = False

    @override
    def put_object(self, key: str, data: BytesLike) -> None:
        try:
            self._execute_query(_PUT_SQL, self._key_prefix + key, data)
        except errors.UndefinedTable:
            # Each of these errors means that another client created the table concurrently.
            with suppress(errors.DuplicateTable, errors.DuplicateObject, errors.UniqueViolation):
                self._execute_query(_CREATE_TABLE_SQL)
            self._execute_query(_PUT_SQL, self._key_prefix + key, data)

    @override
    def get_object(self, key: str, max_bytes: int) -> BytesLike | None:
        rows = self._execute_if_table_exists(_GET_SQL, self._key_prefix + key, max_bytes)
        return next((data for (data,) in rows), None)

    @override
    def list_objects(self, prefix: str) -> Listing:
        full_prefix = self._key_prefix + prefix
        # `0` is the character after `/`.
        rows = self._execute_if_table_exists(_LIST_SQL, f"{full_prefix}/", f"{full_prefix}0")
        return {key[len(full_prefix) + 1 :]: size for key, size in rows}

    @override
    def delete_object(self, key: str) -> None:
        self._execute_if_table_exists(_DELETE_SQL, self._key_prefix + key)

    def _execute_if_table_exists(self, query: str, *parameters: object) -> list[TupleRow]:
        try:
            return self._execute_query(query, *parameters)
        except errors.UndefinedTable:
            return []

    def _execute_query(self, query: str, *parameters: object) -> list[TupleRow]:
        """Execute `query` on an idle connection, or else on a new one, and return its rows."""
        while True:
            try:
                connection = self._idle_connections.pop()
                was_idle = True
            except IndexError:
                connection = self._open_connection()
                was_idle = False
            try:
                cursor = connection.execute(query, parameters, binary=bool(parameters))
                return cursor.fetchall() if cursor.description else []
            except psycopg.OperationalError:
                # Retry only if the server closed the connection while it was idle.
                if not (was_idle and connection.closed):
                    raise
            finally:
                if not connection.closed:
                    self._idle_connections.append(connection)

    def _open_connection(self) -> psycopg.Connection:
        return psycopg.connect(
            self._url.format_with_credentials(),
            autocommit=True,
            prepare_threshold=None,  # Prepared statements fail behind a pooler such as PgBouncer.
            **self._connection_options,
        )


def _close_connections(connections: list[psycopg.Connection]) -> None:
    for connection in connections:
        connection.close()
