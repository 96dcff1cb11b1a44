import asyncio
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sa_outbox.batching import Batcher, QueueClosed, Unanswered


def double(items):
    return [item * 2 for item in items]


async def double_async(items):
    await asyncio.sleep(0)
    return double(items)


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("handler", [double, double_async])
@pytest.mark.parametrize(
    "options", [{}, {"max_pending": 3}, {"partition_key": int, "partitions": 3}]
)
def test_each_thread_gets_its_own_results(handler, options, frequent_thread_switches):
    def ask(seed):
        rng = random.Random(seed)
        for _ in range(40):
            items = rng.sample(range(1000), rng.randint(1, 6))
            assert batcher.submit_many(items) == double(items)
            assert batcher.submit(seed) == seed * 2

    batcher = Batcher(handler, batch_size=4, concurrency=3, name="doubler", **options)
    with batcher, ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(8)))
    assert not [thread for thread in threading.enumerate() if "doubler" in thread.name]
    with pytest.raises(QueueClosed):
        batcher.submit(1)


def test_a_timeout_withdraws_a_queued_item_and_closing_finishes_the_running_one():
    started, gate, seen = threading.Event(), threading.Event(), []

    def handle(items):
        seen.extend(items)
        started.set()
        gate.wait(60)
        return items

    with ThreadPoolExecutor(1) as pool, Batcher(handle) as batcher:
        running = pool.submit(batcher.submit, "running")
        assert started.wait(60)
        with pytest.raises(TimeoutError):
            batcher.submit("queued", timeout=0.01)
        gate.set()
    assert (running.result(), seen) == ("running", ["running"])


def test_a_handler_that_exits_does_not_take_its_worker_along():
    with Batcher(lambda items: items if items[0] else sys.exit()) as batcher:
        with pytest.raises(Unanswered, match="SystemExit"):
            batcher.submit(0)
        assert batcher.submit(1) == 1


async def test_a_def_handler_does_not_block_the_event_loop():
    loop, gate = asyncio.get_running_loop(), threading.Event()

    def handle(items):
        loop.call_soon_threadsafe(gate.set)
        return [gate.wait(60) for _ in items]

    async with Batcher(handle, concurrency=2) as batcher:
        assert await asyncio.gather(*map(batcher.submit, range(500))) == [True] * 500


async def test_callers_on_another_event_loop_are_answered():
    async with Batcher(double_async) as batcher:
        assert await asyncio.to_thread(asyncio.run, batcher.submit(21)) == 42


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_instead_of_waiting_for_workers_it_lacks():
    with Batcher(double) as batcher:
        if (child := os.fork()) == 0:
            try:
                batcher.submit(1, timeout=10)
            except QueueClosed:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
