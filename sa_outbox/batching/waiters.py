"""How a task or a thread sleeps until it is woken.

This is all that differs between the two. The queueing is written once, as coroutines that take a
waiter. A thread's waiter blocks instead of suspending, so `run_blocking` needs no event loop.
"""

import asyncio
import threading
from collections.abc import Awaitable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar, cast

T = TypeVar("T")


class TaskWaiter:
    """Suspends the current task. Any thread may wake it."""

    __slots__ = ("_future", "loop", "thread", "woken")

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self.reset()

    def reset(self) -> None:
        self.woken = False
        self._future: asyncio.Future[None] = self.loop.create_future()

    @property
    def cancelled(self) -> bool:
        """True from `task.cancel()` on, before the task has had its turn to clean up."""
        return self._future.cancelled()

    def wait(self, timeout: float | None = None) -> Awaitable[None]:
        return self._future if timeout is None else self._wait_at_most(timeout)

    async def _wait_at_most(self, timeout: float) -> None:
        async with asyncio.timeout(timeout):
            await self._future

    def release(self) -> None:
        if not self._future.done():
            self._future.set_result(None)


class ThreadWaiter:
    """Blocks the current thread."""

    __slots__ = ("_lock", "woken")
    cancelled = False

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.woken = False
        self._lock = threading.Lock()
        self._lock.acquire()

    async def wait(self, timeout: float | None = None) -> None:
        if not self._lock.acquire(timeout=-1 if timeout is None else timeout):
            raise TimeoutError

    def release(self) -> None:
        self._lock.release()


Waiter: TypeAlias = TaskWaiter | ThreadWaiter


def wake(waiters: Sequence[Waiter]) -> None:
    """Wake each waiter once.

    Tasks are woken by one callback to their loop, so a worker can start its next batch first.
    """
    tasks: dict[asyncio.AbstractEventLoop, list[TaskWaiter]] = {}
    for waiter in waiters:
        if not waiter.woken:
            waiter.woken = True
            if isinstance(waiter, TaskWaiter):
                tasks.setdefault(waiter.loop, []).append(waiter)
            else:
                waiter.release()
    for loop, group in tasks.items():
        with suppress(RuntimeError):  # The loop has closed, and its tasks went with it.
            if group[0].thread != threading.get_ident():
                loop.call_soon_threadsafe(_release, group)
            elif len(group) > 1:
                loop.call_soon(_release, group)
            else:
                group[0].release()


def _release(waiters: list[TaskWaiter]) -> None:
    for waiter in waiters:
        waiter.release()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, because it waits only on ThreadWaiters."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return cast(T, finished.value)
    raise AssertionError("a blocking call suspended")
