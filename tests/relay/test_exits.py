"""Programs that end without leaving their relay or subscription, and handlers that misbehave."""

import asyncio
import functools
import subprocess
import sys
import threading
import time

import pytest

from sa_outbox import Retry, RetryAfter, Unavailable
from sa_outbox.store.tables import DEAD, DELAYED, READY
from tests.relay.harness import on_sqlite

pytestmark = on_sqlite

PRELUDE = """
import asyncio, sys, threading
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine
from sa_outbox import AsyncOutbox, Outbox
outbox = Outbox(create_engine(sys.argv[1]))
async_outbox = AsyncOutbox(create_async_engine(sys.argv[2]))
"""
PROGRAMS = {
    "break, then return from main": """
async def main():
    async for delivery in async_outbox.subscribe("jobs.*"):
        break
asyncio.run(main())
""",
    "relay in a task that is never awaited": """
async def main():
    started = asyncio.Event()
    @async_outbox.handler("jobs.*")
    async def handle(message):
        started.set()
        await asyncio.Event().wait()
    async def serve():
        async with async_outbox.relay():
            await asyncio.Event().wait()
    task = asyncio.create_task(serve())
    await started.wait()
asyncio.run(main())
""",
    "iterator left open": """
deliveries = iter(outbox.subscribe("jobs.*"))
next(deliveries)
""",
    "relay entered and never left": """
relay = outbox.relay()
relay.__enter__()
""",
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_that_just_ends_releases_its_messages(rig, database, program):
    rig.send([1])
    source, urls = PRELUDE + PROGRAMS[program], (database.url(), database.async_url())
    subprocess.run([sys.executable, "-c", source, *urls], check=True, timeout=60)
    assert [(row.state, row.token, row.attempts) for row in rig.rows()] == [(READY, None, 0)]


def test_a_generator_behind_a_decorator_is_not_taken_for_a_success(rig):
    def yielding(message):
        yield

    wrapper = functools.wraps(yielding)(lambda message: yielding(message))
    rig.outbox.handler("jobs.*", wrapper, retry=Retry(1))
    rig.send([1])
    assert rig.outbox.drain() == 0
    assert "has not run" in rig.rows(DEAD)[0].error


@pytest.mark.parametrize("signal", [Unavailable, RetryAfter])
def test_a_signal_may_be_subclassed_with_its_own_arguments(rig, signal):
    class Down(signal):
        def __init__(self):
            pass

    @rig.outbox.handler("jobs.*")
    def handle(message):
        raise Down

    rig.send([1])
    assert rig.outbox.drain() == 0
    assert rig.rows()[0].state in (DELAYED, READY)
    assert rig.rows()[0].error == "Down"


@pytest.mark.parametrize("is_async", [False, True])
def test_no_call_inherits_the_thread_or_task_of_a_failed_one(rig, is_async):
    scopes = []

    def blocking(message):
        scopes.append(asyncio.current_task() if is_async else threading.current_thread())
        raise ValueError

    async def waiting(message):
        blocking(message)

    rig.outbox.handler("jobs.*", waiting if is_async else blocking, concurrency=1, retry=Retry(1))
    rig.send(range(3))
    rig.outbox.drain()
    assert len(set(scopes)) == 3


def test_a_subscription_that_is_polled_seldom_and_never_waits_still_delivers(rig):
    rig.send([1])
    with rig.outbox.subscribe("jobs.*") as subscription:
        for _ in range(20):
            time.sleep(0.3)  # longer than a message is kept for a caller who is away
            if delivery := subscription.get(timeout=0):
                break
        assert delivery.message.payload == 1


def test_each_bare_loop_over_a_subscription_opens_it_anew(rig):
    rig.send([1, 2])
    subscription, seen = rig.outbox.subscribe("jobs.*"), []
    for _ in range(2):
        for delivery in subscription:
            seen.append(delivery.message.payload)
            delivery.ack()
            break
    assert seen == [1, 2]
