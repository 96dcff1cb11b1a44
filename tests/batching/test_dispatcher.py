import asyncio
import random

import pytest

from sa_outbox.batching import Dispatcher, QueueClosed, QueueFull, Unanswered
from sa_outbox.errors import OutboxError


async def start(coroutine):
    """Run a coroutine up to its first wait."""
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


def values(requests):
    return [request.value for request in requests]


async def test_requests_are_served_oldest_first_and_answered_in_any_order():
    dispatcher = Dispatcher()
    callers = [await start(dispatcher.request(value)) for value in "abc"]
    a, b, c = [await dispatcher.serve() for _ in callers]
    assert values([a, b, c]) == ["a", "b", "c"]
    error, result = KeyError("b"), ValueError("only a value")
    c.resolve(result)
    b.reject(error)
    a.resolve(None)
    await asyncio.wait(callers)
    assert (callers[0].result(), callers[1].exception(), callers[2].result()) == (
        None,
        error,
        result,
    )


async def test_a_new_worker_does_not_overtake_waiting_ones():
    dispatcher = Dispatcher()
    workers = [await start(dispatcher.serve()) for _ in range(2)]
    caller = await start(dispatcher.request_many([1, 2, 3]))
    newcomer = await dispatcher.serve()
    assert values([*await asyncio.gather(*workers), newcomer]) == [1, 2, 3]
    caller.cancel()


async def test_a_worker_cancelled_as_it_is_woken_passes_the_request_on():
    dispatcher = Dispatcher()
    first, second = [await start(dispatcher.serve()) for _ in range(2)]
    caller = await start(dispatcher.request("a"))
    assert first.cancel()
    (await second).resolve("A")
    assert await caller == "A"


async def test_a_cancelled_request_is_not_served_even_before_its_caller_cleans_up():
    dispatcher = Dispatcher()
    gone, kept = [await start(dispatcher.request(value)) for value in "ab"]
    gone.cancel()
    request = await dispatcher.serve()
    request.resolve(request.value)
    assert await kept == "b"


async def test_answering_a_caller_that_left_is_harmless_but_answering_twice_is_an_error():
    dispatcher = Dispatcher()
    caller = await start(dispatcher.request("a"))
    request = await dispatcher.serve()
    caller.cancel()
    request.resolve(1)
    with pytest.raises(OutboxError, match="already been answered"):
        request.resolve(2)


@pytest.mark.parametrize("ending", ["returns", "raises", "is cancelled"])
async def test_a_request_used_as_a_context_manager_is_always_answered(ending):
    dispatcher = Dispatcher()

    async def work():
        with await dispatcher.serve():
            if ending == "raises":
                raise KeyError
            if ending == "is cancelled":
                worker.cancel()
                await asyncio.Event().wait()

    worker = await start(work())
    with pytest.raises(KeyError if ending == "raises" else Unanswered):
        await dispatcher.request("a")
    await asyncio.gather(worker, return_exceptions=True)


async def test_callers_get_room_in_the_order_they_came():
    dispatcher = Dispatcher(max_pending=2)
    lists = [[1, 2, 3, 4, 5], [6], [7]]
    callers = [await start(dispatcher.request_many(each)) for each in lists]
    callers[1].cancel()
    await asyncio.wait([callers[1]])
    served = []
    for _ in range(3):
        assert dispatcher.pending == 2
        served += await dispatcher.serve_many(10)
    assert values(served) == [1, 2, 3, 4, 5, 7]
    for request in served:
        request.resolve(request.value)
    assert await asyncio.gather(callers[0], callers[2]) == [lists[0], lists[2]]


async def test_fail_mode_refuses_a_list_whole_and_cancelling_frees_room():
    dispatcher = Dispatcher(max_pending=3, when_full="fail")
    caller = await start(dispatcher.request_many([1, 2]))
    with pytest.raises(QueueFull, match="max_pending=3"):
        await dispatcher.request_many([3, 4])
    assert dispatcher.pending == 2
    caller.cancel()
    await asyncio.wait([caller])
    assert dispatcher.pending == 0


async def test_closing_serves_what_was_accepted_and_refuses_the_rest():
    dispatcher = Dispatcher(max_pending=1)
    partly_in = await start(dispatcher.request_many([1, 2]))
    outside = await start(dispatcher.request(3))
    dispatcher.close()
    for refused in (outside, dispatcher.request(4)):
        with pytest.raises(QueueClosed):
            await refused
    for _ in range(2):
        (await dispatcher.serve()).resolve("done")
    assert await partly_in == ["done", "done"]
    with pytest.raises(QueueClosed):
        await dispatcher.serve()


async def test_closing_without_draining_releases_callers_and_workers():
    dispatcher = Dispatcher(max_pending=1, partition_key=len)
    caller = await start(dispatcher.request_many(["a", "b", "c"]))
    running = await dispatcher.serve()
    workers = [await start(dispatcher.serve()) for _ in range(3)]
    dispatcher.close(drain=False)
    running.resolve(None)
    outcomes = await asyncio.gather(caller, *workers, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [QueueClosed] * 4


@pytest.mark.parametrize("seed", range(40))
async def test_random_cancellations_lose_and_repeat_nobody_elses_request(seed):
    rng = random.Random(seed)
    key = (lambda value: value[0] % 3) if seed % 2 else None
    bound = rng.choice([1, 3, 100])
    dispatcher = Dispatcher(max_pending=bound, partition_key=key)
    served, callers, workers, running = [], [], [], set()

    async def work():
        while True:
            requests = await dispatcher.serve_many(rng.randint(1, 4))
            served.extend(values(requests))
            partitions = {key(value) for value in values(requests)} if key else set()
            assert len(partitions) <= 1 and not partitions & running
            running.update(partitions)
            try:
                await asyncio.sleep(0)
            finally:
                running.difference_update(partitions)
                for request in requests:
                    request.resolve(request.value)

    for number in range(150):
        asked = [(number, position) for position in range(rng.randint(0, 4))]
        callers.append((asked, asyncio.create_task(dispatcher.request_many(asked))))
        if rng.random() < 0.3:
            workers.append(asyncio.create_task(work()))
        if rng.random() < 0.6:
            rng.choice([*workers[-3:], *(task for _, task in callers[-3:])]).cancel()
        for _ in range(rng.randint(0, 2)):
            await asyncio.sleep(0)
        assert dispatcher.pending <= bound
    workers.append(asyncio.create_task(work()))
    await asyncio.wait([task for _, task in callers])
    dispatcher.close()
    endings = await asyncio.gather(*workers, return_exceptions=True)

    assert all(isinstance(ending, QueueClosed | asyncio.CancelledError) for ending in endings)
    assert all(task.cancelled() or task.result() == asked for asked, task in callers)
    for partition in range(3):
        in_order = [value for value in served if not key or key(value) == partition]
        assert in_order == sorted(set(in_order))
    assert dispatcher.pending == 0
