"""Reads the state of a PostgreSQL session, such as its `search_path`, which the server holds."""

import re
import sys
from contextlib import closing
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE

# The name and the value of each setting that a statement of the session has changed.
type SessionSettings = tuple[tuple[str, str], ...]

# The values of libpq's `PGTransactionStatusType` and `ExecStatusType`.
IDLE_STATUS = 0
IN_TRANSACTION_STATUS = 2
_TUPLES_OK_STATUS = 2

_SAVEPOINT = b"savepoint nbcheckpoint"
# The server does not list a setting with a prefix, such as `app.tenant`, so it is asked by name.
_CUSTOM_NAME_PATTERN = re.compile(
    r"""(?ia)\bset(?:\s+(?:session\s+|local\s+)?"?|_config\(\s*\\?')(\w+(?:\.\w+)+)"""
)
# A row without a name describes state that cannot be compared.
_SESSION_QUERY = """
    select name, setting from pg_catalog.pg_settings
        where source = 'session' and name not like 'transaction%'
    union all select name, current_setting(name, true) from unnest('{{role{names}}}'::text[]) name
        where current_setting(name, true) <> case name when 'role' then 'none' else '' end
    union all select 'prepared ' || name, statement from pg_prepared_statements where from_sql
    union all select 'listen', pg_listening_channels()
    union all select '', 'an open cursor' from pg_cursors where name <> ''
    union all select '', 'temporary tables' from pg_class where relnamespace = pg_my_temp_schema()
    union all select '', 'uncommitted changes' where txid_current_if_assigned() is not null
"""

_initial_settings: WeakKeyDictionary[Any, SessionSettings] = WeakKeyDictionary()  # by pool


def read_session_settings(connection: Any) -> SessionSettings:
    """Return the settings of the driver's `connection`, which no other thread may be using.

    Raises:
        UnsupportedObjectError: The session has state other than settings, or cannot be queried.
    """
    history = getattr(sys.modules.get(NOTEBOOK_SCOPE), "_ih", ())
    names = {name for source in history for name in _find_custom_names(source)}
    query = _SESSION_QUERY.format(names="".join(f",{name}" for name in names))
    if hasattr(connection, "pgconn"):
        rows = _fetch_with_libpq(connection.pgconn, query)
    else:
        rows = _fetch_with_cursor(connection, query)
    settings = tuple(sorted((name, value) for name, value in rows))
    if settings and not settings[0][0]:
        raise UnsupportedObjectError(f"a PostgreSQL session has {settings[0][1]}")
    return settings


def list_pool_settings(pool: Any, *, has_listeners: bool) -> list[SessionSettings]:
    """Return the settings that the idle connections of the SQLAlchemy `pool` have acquired.

    Args:
        has_listeners: Whether the user's code may configure each new connection.
    """
    queue = getattr(pool, "_pool", None)
    if mutex := getattr(queue, "mutex", None):
        with mutex:  # No thread can take a connection while it is queried.
            variants = _read_variants(list(getattr(queue, "queue", ())))
    else:
        records = getattr(vars(queue).get("_queue") if queue else None, "_queue", ())  # of asyncio
        get_thread_record = getattr(vars(pool).get("_conn"), "current", lambda: None)
        variants = _read_variants([*records, vars(pool).get("connection"), get_thread_record()])
    if has_listeners and variants - {()} and pool not in _initial_settings:
        with closing(pool.recreate().connect()) as connection:
            _initial_settings[pool] = read_session_settings(connection.driver_connection)
            connection.detach()
    return sorted(variants - {_initial_settings.get(pool, ())})


def _read_variants(records: list[Any]) -> set[SessionSettings]:
    """Return the distinct settings of the connections of a pool's `records`."""
    variants = set()
    for record in records:
        if record and record.dbapi_connection:
            try:
                variants.add(read_session_settings(record.driver_connection))
            except Exception:
                if not record.driver_connection.closed:  # The pool replaces a lost connection.
                    raise
    return variants


@lru_cache(maxsize=4096)
def _find_custom_names(source: str) -> list[str]:
    return [name.lower() for name in _CUSTOM_NAME_PATTERN.findall(source)]


def _fetch_with_libpq(native_connection: Any, query: str) -> list[Any]:
    """Return the rows of `query`, without starting, ending or aborting a transaction."""
    status = native_connection.transaction_status
    if status not in (IDLE_STATUS, IN_TRANSACTION_STATUS):
        raise UnsupportedObjectError("a PostgreSQL session is busy, or its transaction has failed")
    if status == IN_TRANSACTION_STATUS:
        native_connection.exec_(_SAVEPOINT)
    result = native_connection.exec_(query.encode())
    if status == IN_TRANSACTION_STATUS:
        native_connection.exec_(b"rollback to %b; release %b" % (_SAVEPOINT, _SAVEPOINT))
    if result.status != _TUPLES_OK_STATUS:
        raise UnsupportedObjectError("the settings of a PostgreSQL session cannot be queried")
    return [
        [result.get_value(row, column).decode("latin-1") for column in range(2)]
        for row in range(result.ntuples)
    ]


def _fetch_with_cursor(connection: Any, query: str) -> list[Any]:
    """Return the rows of `query` from the idle DB-API `connection`, and leave it idle."""
    try:
        with closing(connection.cursor()) as cursor:
            cursor.execute(query)
            return list(cursor.fetchall())
    finally:
        connection.rollback()
