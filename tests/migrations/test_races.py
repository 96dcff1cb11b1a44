"""Many replicas start at once, and some die on the way."""

import asyncio
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from sqlalchemy import NullPool, create_engine, event, inspect, text
from sqlalchemy.ext.asyncio import create_async_engine

from sa_outbox import AsyncOutbox, Outbox
from sa_outbox.migrations import SCHEMA_VERSION
from sa_outbox.store.tables import LOCK_COUNT
from tests.support.pgbouncer import pgbouncer
from tests.support.waiting import eventually, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
processes = multiprocessing.get_context("fork")  # eight fresh interpreters would take seconds

# It fails if it runs twice.
ONCE = """
op.create_table('runs', sa.Column('id', sa.Integer))
op.execute('INSERT INTO runs VALUES (1)')
"""
CONCURRENTLY = """
with op.get_context().autocommit_block():
    op.execute('SELECT pg_sleep(0.3)')
    op.create_index('runs_id', 'runs', ['id'], postgresql_concurrently=True)
"""


def replica(url, config=None, barrier=None, die_after=None):
    engine, statements = create_engine(url, poolclass=NullPool), count(1)

    @event.listens_for(engine, "after_cursor_execute")
    def die(connection, cursor, sql, *_):
        if sql.lstrip().startswith("CREATE") and next(statements) == die_after:
            os.kill(os.getpid(), signal.SIGKILL)

    if barrier:
        barrier.wait()
    Outbox(engine).migrate(config)


def race(url, config, replicas=8):
    barrier = processes.Barrier(replicas)
    started = [
        processes.Process(target=replica, args=(url, config, barrier), daemon=True)
        for _ in range(replicas)
    ]
    for process in started:
        process.start()
    for process in started:
        process.join()
    return [process.exitcode for process in started]


def column(engine, sql):
    with engine.connect() as connection:
        return connection.scalars(text(sql)).all()


def advisory_locks(engine):
    return column(
        engine,
        "SELECT pid FROM pg_locks JOIN pg_database d ON d.oid = database "
        "WHERE locktype = 'advisory' AND datname = current_database()",
    )


def test_eight_processes_migrate_after_one_was_killed_midway(empty_database, blank, project):
    project.add_revision(ONCE)
    victim = processes.Process(target=replica, args=(empty_database.url(), None, None, 4))
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL

    assert race(empty_database.url(), project.ini) == [0] * 8
    assert column(blank, "SELECT id FROM runs") == [1]
    assert column(blank, "SELECT version FROM outbox_version") == [*range(1, SCHEMA_VERSION + 1)]
    assert len(column(blank, "SELECT id FROM outbox_locks")) == LOCK_COUNT
    declared = {index.name for index in empty_database.store().tables.messages.indexes}
    assert {index["name"] for index in inspect(blank).get_indexes("outbox_messages")} == declared
    assert not list(project.ini.parent.glob("*-migrating*"))


def test_a_waiter_goes_on_when_the_holder_of_the_lock_is_killed(database, engine, project):
    inside = project.ini.with_name("inside")
    project.add_revision(f"""
        import pathlib, time
        if not (inside := pathlib.Path({str(inside)!r})).exists():
            inside.touch()
            time.sleep(60)
    """)
    holder = processes.Process(target=replica, args=(database.url(), project.ini), daemon=True)
    holder.start()
    wait_until(Path(inside).exists)
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(replica, database.url(), project.ini)
        try:
            with pytest.raises(TimeoutError):
                waiter.result(0.2)
        finally:
            holder.kill()
        waiter.result(60)
    holder.join()
    assert column(engine, "SELECT version_num FROM alembic_version") == ["r1"]


async def test_waiting_for_the_lock_leaves_the_loop_free_and_can_be_cancelled(
    empty_database, blank
):
    engine = empty_database.async_engine()
    with blank.connect() as connection, empty_database.store().migration_lock(connection):
        waiters = [asyncio.create_task(AsyncOutbox(engine).migrate()) for _ in range(2)]
        await eventually(lambda: engine.pool.checkedout() == 2)
        assert not (await asyncio.wait(waiters, timeout=0.2))[0]
        waiters[0].cancel()
    await asyncio.wait(waiters)
    assert waiters[0].cancelled() and waiters[1].exception() is None
    assert engine.pool.checkedout() == 0
    await engine.dispose()


@pytest.mark.databases("postgres")
def test_an_index_is_built_concurrently_while_others_wait(database, engine, project):
    project.add_revision(ONCE)
    project.add_revision(CONCURRENTLY)
    assert race(database.url(), project.ini, replicas=4) == [0] * 4
    valid = "SELECT indisvalid FROM pg_index WHERE indexrelid = 'runs_id'::regclass"
    assert column(engine, valid) == [True]


@pytest.mark.databases("postgres")
async def test_the_lock_holds_no_snapshot_on_any_async_driver(database, engine, project):
    project.add_revision(ONCE)
    for driver in database.async_drivers:
        project.add_revision(CONCURRENTLY.replace("runs_id", driver).replace("0.3", "0"))
        strict = database.async_engine(driver, poolclass=NullPool, isolation_level="SERIALIZABLE")
        await AsyncOutbox(strict).migrate(project.ini)
        assert inspect(engine).has_index("runs", driver)


@pytest.mark.databases("postgres")
def test_through_pgbouncer_no_lock_leaks(empty_database, blank, project):
    project.add_revision(ONCE)
    project.add_revision(CONCURRENTLY)
    with pgbouncer(empty_database.url(), pool_size=2) as pooled:
        assert race(pooled(empty_database.url("psycopg2")), project.ini, replicas=4) == [0] * 4
        assert column(blank, "SELECT id FROM runs") == [1]

        project.add_revision("op.execute('INSERT INTO runs VALUES (2)')")
        engine = create_async_engine(pooled(empty_database.url("psycopg")), poolclass=NullPool)
        asyncio.run(AsyncOutbox(engine, table_prefix="second_").migrate(project.ini))
        assert column(blank, "SELECT id FROM runs ORDER BY id") == [1, 2]
        assert advisory_locks(blank) == []
