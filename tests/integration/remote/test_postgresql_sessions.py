"""The state of a PostgreSQL session is part of the value of its connection or engine.

These tests are beside those of the remotes in order to share their server.
"""

from dataclasses import replace
from functools import partial

import psycopg
import pytest
import servers
import sqlalchemy
from kernel_pair import RerunCase

from nbcheckpoint.errors import UnsupportedObjectError
from tests.unit.serialization.samples import (
    build_graph,
    compute_fingerprint,
    repeat_mutations,
    round_trip,
)

SET_ZONE = "set time zone 'Asia/Tokyo'"


@pytest.fixture
def options(get_server):
    port = get_server("postgresql").port
    address = {"host": "127.0.0.1", "port": port, "dbname": "postgres"}
    return address | {"user": servers.USER, "password": servers.PASSWORD}


@pytest.fixture
def connect(options, request):
    def open_connection(*statements):
        connection = psycopg.connect(**options)
        request.addfinalizer(connection.close)
        for statement in statements:
            connection.execute(statement)
        return connection

    return open_connection


@pytest.fixture
def engine(options):
    engine = sqlalchemy.create_engine("postgresql+psycopg://", connect_args=options)
    yield engine
    engine.dispose()


def run_statement(engine, statement):
    with engine.begin() as connection:
        connection.exec_driver_sql(statement)


@pytest.mark.parametrize(
    "statement", [SET_ZONE, "set search_path = a", "set role pg_monitor", "prepare p as select 1"]
)
def test_setting_is_part_of_a_connection_and_of_an_engine(connect, engine, statement):
    assert compute_fingerprint(connect(statement)) == compute_fingerprint(connect(statement))
    assert compute_fingerprint(connect(statement)) != compute_fingerprint(connect())
    assert compute_fingerprint(connect("select 1")) == compute_fingerprint(connect())
    initial = compute_fingerprint(engine)
    run_statement(engine, "select 1")
    assert compute_fingerprint(engine) == initial
    run_statement(engine, statement)
    assert compute_fingerprint(engine) != initial


def test_setting_of_every_new_connection_does_not_change_an_engine(engine):
    @sqlalchemy.event.listens_for(engine, "connect")
    def set_zone(connection, _):
        connection.execute(SET_ZONE)
        connection.commit()

    initial = compute_fingerprint(engine)
    run_statement(engine, "select 1")
    assert compute_fingerprint(engine) == initial
    run_statement(engine, "set time zone 'Europe/Rome'")
    assert compute_fingerprint(engine) != initial


def test_lost_connection_does_not_change_an_engine(connect, engine):
    initial = compute_fingerprint(engine)
    with engine.begin() as connection:
        process_id = connection.exec_driver_sql("select pg_backend_pid()").scalar()
    connect(f"select pg_terminate_backend({process_id}, 60000)")
    assert compute_fingerprint(engine) == initial


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("create temporary table t(n int); commit", "temporary tables"),
        ("select txid_current()", "uncommitted changes"),
        ("declare c cursor for select 1", "an open cursor"),
    ],
)
def test_session_with_data_cannot_be_read(connect, statement, reason):
    assert reason in str(build_graph(connect(statement)).unreadable_reason)


@pytest.mark.parametrize("statements", [(), (SET_ZONE,)])
def test_reading_a_session_keeps_its_transaction_status(connect, statements):
    connection = connect(*statements)
    status = connection.info.transaction_status
    compute_fingerprint(connection)
    assert connection.info.transaction_status == status


def test_patch_commits_a_setting_and_does_not_change_one(connect):
    original, target = connect(SET_ZONE), connect(SET_ZONE)
    repeat_mutations(psycopg.Connection.commit, original, target)
    target.rollback()
    assert compute_fingerprint(target) == compute_fingerprint(original)
    execute = partial(psycopg.Connection.execute, query="select 1")
    repeat_mutations(execute, original, target)
    assert compute_fingerprint(target) == compute_fingerprint(original)
    with pytest.raises(UnsupportedObjectError, match="PostgreSQL session"):
        repeat_mutations(partial(execute, query="reset all"), original, target)


def test_closed_connection_and_cursor_are_restored_closed(connect):
    with connect() as connection, connection.cursor() as cursor:
        cursor.execute("select 1")
    restored = round_trip(cursor)
    assert (restored.closed, restored.connection.closed) == (True, True)
    with pytest.raises(psycopg.OperationalError, match="closed"):
        restored.connection.execute("select 1")


def test_cell_depends_on_a_custom_setting(kernels, options):
    setup = f"import psycopg; db = psycopg.connect(**{options})\n"
    setup += "db.execute('set app.tenant = TENANT');"
    body = "rows = db.execute('show app.tenant').fetchall()"
    case = RerunCase(setup.replace("TENANT", "a"), body, "rows", reason="the network")
    kernels.assert_hits(case)
    kernels.assert_misses(replace(case, new_setup=setup.replace("TENANT", "b"), reason="`db`"))
