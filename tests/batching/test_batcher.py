import asyncio
import contextvars
import traceback

import pytest

from sa_outbox.batching import Batcher, InvalidResults, QueueClosed, QueueFull, Unanswered
from sa_outbox.errors import ConfigurationError


class Gated:
    """A handler that records its batches and echoes them once the gate opens."""

    def __init__(self):
        self.batches = []
        self.started = asyncio.Queue()
        self.gate = asyncio.Event()

    async def __call__(self, items):
        self.batches.append(items)
        self.started.put_nowait(items)
        await self.gate.wait()
        return items


async def echo(items):
    return items


def outcomes(batcher, items):
    return asyncio.gather(*map(batcher.submit, items), return_exceptions=True)


async def test_duplicates_and_none_keep_their_places_across_batches():
    batches = []

    async def find(ids):
        batches.append(ids)
        return [{101: 17.9}.get(each) for each in ids]

    async with Batcher(find, batch_size=3) as prices:
        assert await prices.submit_many([101, 102, 101, 999]) == [17.9, None, 17.9, None]
        assert await prices.submit_many([]) == []
        assert await prices.submit(101) == 17.9
    assert batches == [[101, 102, 101], [999], [101]]
    assert prices.name == "find"


async def test_a_write_only_handler_may_consume_its_list():
    async def write(items):
        items.clear()

    async with Batcher(write) as batcher:
        assert await batcher.submit_many(range(3)) == [None] * 3


async def test_a_free_worker_takes_what_is_there_up_to_the_limits():
    handler = Gated()
    async with Batcher(handler, batch_size=3, concurrency=2) as batcher:
        lone = asyncio.create_task(batcher.submit(0))
        assert await handler.started.get() == [0]
        rest = outcomes(batcher, range(1, 9))
        assert await handler.started.get() == [1, 2, 3]
        await asyncio.sleep(0)
        assert batcher.pending == 5
        handler.gate.set()
    assert [await lone, *await rest] == list(range(9))
    assert handler.batches[2:] == [[4, 5, 6], [7, 8]]


@pytest.mark.parametrize(
    ("bad", "expected"),
    [
        ([1], InvalidResults),
        ([1, 2, 3], InvalidResults),
        ({0: "a", 1: "b"}, InvalidResults),
        ({0, 1}, InvalidResults),
        ("ab", InvalidResults),
        (2, InvalidResults),
        (KeyError(), KeyError),
        (QueueClosed(), QueueClosed),
        (asyncio.CancelledError(), Unanswered),
    ],
)
async def test_a_bad_batch_fails_only_its_own_callers(bad, expected):
    async def handle(items):
        if 0 not in items:
            return items
        if isinstance(bad, BaseException):
            raise bad
        return bad

    async with Batcher(handle, batch_size=2) as batcher:
        first, second, *rest = await outcomes(batcher, range(4))
    assert (type(first), type(second), rest) == (expected, expected, [2, 3])


async def test_a_failing_task_group_in_the_handler_does_not_stop_the_worker():
    async def invert(item):
        return 1 / item

    async def handle(items):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(invert(item)) for item in items]
        return [task.result() for task in tasks]

    async with Batcher(handle) as batcher:
        with pytest.raises(ExceptionGroup):
            await batcher.submit(0)
        assert await batcher.submit(2) == 0.5


async def test_a_returned_exception_fails_its_caller_alone():
    first, second = KeyError(), ValueError()
    async with Batcher(echo) as batcher:
        assert await outcomes(batcher, [1, first, 3]) == [1, first, 3]
        with pytest.raises(KeyError):
            await batcher.submit_many([1, first, second])


async def test_a_shared_error_does_not_collect_every_callers_frames():
    async def fail(items):
        raise KeyError

    async with Batcher(fail) as batcher:
        errors = await outcomes(batcher, range(100))
    frames = [frame.name for frame in traceback.extract_tb(errors[-1].__traceback__)]
    assert frames[-1] == "fail" and len(frames) < 20


async def test_cancelling_withdraws_before_dispatch_and_not_after():
    handler = Gated()
    async with Batcher(handler, batch_size=2) as batcher:
        calls = [asyncio.create_task(batcher.submit(item)) for item in "abcd"]
        await handler.started.get()
        calls[0].cancel()
        calls[2].cancel()
        with pytest.raises(TimeoutError):
            await batcher.submit("e", timeout=0.01)
        handler.gate.set()
    assert handler.batches == [["a", "b"], ["d"]]
    assert await asyncio.gather(calls[1], calls[3]) == ["b", "d"]


async def test_a_list_longer_than_the_queue_waits_or_is_refused_whole():
    async with Batcher(echo, max_pending=2) as batcher:
        assert await batcher.submit_many(range(9)) == list(range(9))
    handler = Gated()
    async with Batcher(handler, max_pending=2, when_full="fail") as batcher:
        with pytest.raises(QueueFull):
            await batcher.submit_many(range(3))
    assert handler.batches == []


async def test_partitions_take_turns():
    handler = Gated()
    handler.gate.set()
    async with Batcher(handler, batch_size=2, partition_key=lambda item: item[0]) as batcher:
        await batcher.submit_many(["a1", "a2", "a3", "a4", "a5", "b1", "c1", "b2", "b3"])
    assert handler.batches == [["a1", "a2"], ["b1", "b2"], ["c1"], ["a3", "a4"], ["b3"], ["a5"]]


async def test_batches_of_one_partition_never_overlap():
    handler = Gated()
    batcher = Batcher(handler, batch_size=2, concurrency=4, partition_key=int, partitions=2)
    async with batcher:
        results = outcomes(batcher, range(8))
        assert [await handler.started.get() for _ in range(2)] == [[0, 2], [1, 3]]
        for _ in range(5):
            await asyncio.sleep(0)
        assert batcher.pending == 4
        handler.gate.set()
    assert await results == list(range(8))


async def test_a_bad_submission_queues_nothing():
    handler = Gated()
    async with Batcher(handler, partition_key=lambda item: item) as batcher:
        with pytest.raises(TypeError, match="unhashable"):
            await batcher.submit_many([1, []])
        with pytest.raises(TypeError, match="not one string"):
            await batcher.submit_many("abc")
    assert handler.batches == []


async def test_it_takes_work_only_while_open_and_can_be_opened_again():
    batcher = Batcher(echo)
    for _ in range(2):
        with pytest.raises(QueueClosed):
            await batcher.submit(1)
        async with batcher:
            with pytest.raises(ConfigurationError, match="already open"):
                await batcher.__aenter__()
            assert await batcher.submit(1) == 1
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_an_interrupted_close_leaves_no_caller_waiting():
    handler = Gated()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as deadline, Batcher(handler, batch_size=1) as batcher:
            results = outcomes(batcher, "ab")
            await handler.started.get()
            deadline.reschedule(0)
    assert [type(result) for result in await results] == [Unanswered, QueueClosed]
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize("is_async", [True, False])
async def test_context_variables_do_not_reach_the_handler(is_async):
    user = contextvars.ContextVar("user", default="nobody")

    def read(items):
        return [user.get() for _ in items]

    async def read_async(items):
        return read(items)

    user.set("caller")
    async with Batcher(read_async if is_async else read) as batcher:
        assert await batcher.submit(1) == "nobody"


async def test_a_lambda_around_a_coroutine_is_explained():
    async with Batcher(lambda items: echo(items)) as batcher:
        with pytest.raises(InvalidResults, match="async def"):
            await batcher.submit(1)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"concurrency": 1.5},
        {"max_pending": -1},
        {"when_full": "drop"},
        {"partitions": 4},
        {"partition_key": "id"},
        {"session_factory": "sqlite://"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ConfigurationError, match=next(iter(options)).rstrip("s")):
        Batcher(echo, **options)
