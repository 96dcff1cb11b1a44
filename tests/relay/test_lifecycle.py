"""Starting, stopping, cancelling, and keeping what was delivered."""

import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from sqlalchemy import create_engine, event, update

from sa_outbox import AsyncOutbox, ConfigurationError, Outbox, SchemaError
from sa_outbox.store.tables import DONE, READY
from sa_outbox.testing.conformance.rig import Rig, payloads
from tests.relay.harness import QUICK, Blocked, on_postgres, on_sqlite, receiver, until_empty
from tests.support.waiting import eventually, wait_until


def open_connections(engine):
    """The connections that this engine and its copies have open."""
    connections = set()
    event.listen(engine, "connect", lambda driver, record: connections.add(record))
    event.listen(engine, "close", lambda driver, record: connections.discard(record))
    return connections


@on_sqlite
def test_leaving_finishes_running_work_and_releases_the_rest(rig):
    stuck = Blocked()
    rig.outbox.handler("jobs.*", lambda m: m.payload < 50 or stuck(m), concurrency=1)
    rig.send(range(300))
    with ThreadPoolExecutor(1) as threads, stuck, ExitStack() as stack:
        stack.enter_context(rig.outbox.relay())
        stuck.wait_for(1)
        leaving = threads.submit(stack.pop_all().close)
        wait_until(lambda: payloads(rig.held()) == [50])
        time.sleep(0.1)
        assert not leaving.done()
    leaving.result()
    assert payloads(rig.rows()) == list(range(51, 300))
    assert {(row.state, row.attempts, row.crashes) for row in rig.rows()} == {(READY, 0, 0)}


@on_sqlite
def test_an_error_in_the_block_stops_the_relay_and_leaves_nothing_open(database):
    before, engine = set(threading.enumerate()), database.engine()
    connections, rig = open_connections(engine), Rig(engine)
    received = receiver(rig.outbox)
    with pytest.raises(ZeroDivisionError), rig.outbox.relay():
        rig.send(range(20))
        received.wait_for(20)
        raise ZeroDivisionError
    engine.dispose()
    assert not connections
    wait_until(lambda: set(threading.enumerate()) <= before)


@on_sqlite
async def test_a_cancelled_relay_interrupts_a_handler_and_spends_no_attempt(
    rig, async_outbox, monkeypatch
):
    monkeypatch.setattr("sa_outbox.relay.relay.GRACE", 1)
    started = asyncio.Event()

    @async_outbox.handler("jobs.*")
    async def hang(message):
        started.set()
        await asyncio.Event().wait()

    async def serve():
        async with async_outbox.relay():
            await asyncio.Event().wait()

    rig.send([1])
    task = asyncio.create_task(serve())
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert [(row.state, row.attempts) for row in rig.rows()] == [(READY, 0)]


async def test_a_relay_cancelled_at_any_point_leaves_nothing_behind(database, rig, async_engine):
    connections = open_connections(async_engine.sync_engine)
    outbox, chance, delivered = AsyncOutbox(async_engine), random.Random(1), []

    @outbox.handler("jobs.*", concurrency=2)
    async def handle(message):
        await asyncio.sleep(0.002)
        delivered.append(message.payload)

    async def serve():
        async with outbox.relay():
            await asyncio.Event().wait()

    rig.send(range(300))
    rig.send(range(300, 500), ordering_key="key")
    before, notifiers = asyncio.all_tasks(), int(bool(rig.store.notifications))
    for _ in range(200 if database.name == "sqlite" else 25):
        task = asyncio.create_task(serve())
        for _ in range(chance.randint(1, 2)):
            await asyncio.sleep(chance.random() ** 3 / (30 if database.name == "sqlite" else 10))
            task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        assert len(connections) <= notifiers
        assert not rig.held()
    await async_engine.dispose()
    await eventually(lambda: asyncio.all_tasks() == before and not connections)
    assert sorted(delivered + payloads(rig.rows())) == list(range(500))


@on_postgres
def test_an_unmigrated_database_is_named_at_the_start(engine):
    outbox = Outbox(engine, table_prefix="absent_")
    with pytest.raises(SchemaError, match="migrate"), outbox.relay():
        pytest.fail("it started")


def test_an_in_memory_database_can_be_drained_but_not_relayed():
    rig = Rig(create_engine("sqlite://"))
    rig.outbox.migrate()
    received = receiver(rig.outbox)
    rig.send([1])
    with pytest.raises(ConfigurationError, match="drain"), rig.outbox.relay():
        pytest.fail("it started")
    assert rig.outbox.drain() == 1
    assert received.payloads == [1]
    rig.engine.dispose()


@on_sqlite
async def test_a_sync_outbox_works_inside_a_running_loop(rig):
    received = receiver(rig.outbox)
    rig.send([1])
    assert rig.outbox.drain() == 1
    with rig.outbox.relay():
        rig.send([2])
        assert received.wait_for(2) == [1, 2]


@on_sqlite
def test_kept_messages_are_not_delivered_again(engine):
    rig = Rig(engine, keep=3600)
    receiver(rig.outbox)
    (sent,) = rig.send([1])
    assert [rig.outbox.drain(), rig.outbox.drain()] == [1, 0]
    assert not rig.outbox.cancel(sent)
    assert payloads(rig.rows(DONE)) == [1]


@on_postgres
def test_a_relay_purges_kept_messages_after_their_time(engine):
    rig = Rig(engine, keep=0.1)
    received = receiver(rig.outbox)
    rig.send(range(2500))
    with rig.outbox.relay(**QUICK):
        until_empty(rig)
    assert len(received) == 2500


@on_postgres
def test_drain_purges_kept_messages_too(rig):
    rig.send(range(10_000))
    rig.execute(update(rig.tables.messages).values(state=DONE, due_at=1))
    rig.outbox.drain()
    assert rig.count() == 0
