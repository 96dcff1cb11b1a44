"""Long-lived workers that call a consumer: tasks for `async def`, threads for `def`."""

import asyncio
import inspect
import math
import threading
import types
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from queue import SimpleQueue
from time import monotonic
from typing import Any

from sa_outbox.relay.consumer import is_async
from sa_outbox.relay.courier import Courier, results_of
from sa_outbox.relay.failures import log
from sa_outbox.relay.jobs import Job
from sa_outbox.signals import Unavailable

_SLICE = 0.0002
"""Seconds for which handlers that never wait may keep the event loop."""


class Workers(ABC):
    """The side of a lane that takes messages."""

    @property
    @abstractmethod
    def count(self) -> int:
        """How many calls can run at once."""

    @abstractmethod
    def wake(self) -> None:
        """Messages are ready."""

    @abstractmethod
    def watch(self, now: float) -> float:
        """Act on calls that have run out of time; return when to look again."""

    @abstractmethod
    def stop(self) -> None:
        """The courier has halted: let the idle workers go."""

    def interrupt(self) -> None:  # noqa: B027
        """Cut short the calls that can be."""

    def overdue(self) -> int:
        """How many calls have timed out and still run."""
        return 0


@dataclass(slots=True, eq=False)
class _Worker:
    started: float = math.inf
    timed_out: bool = False
    task: "asyncio.Task[None] | None" = None
    bell: "SimpleQueue[None]" = field(default_factory=SimpleQueue)


class _Callers(Workers):
    """What tasks and threads have in common. A worker that finds more work wakes the next."""

    def __init__(self, courier: Courier) -> None:
        consumer = self._consumer = courier.consumer
        assert consumer.call is not None
        self._courier, self._call, self._batch_size = courier, consumer.call, consumer.batch_size
        self._ready = courier.holdings.ready
        self._workers: list[_Worker] = []
        self._loop = asyncio.get_running_loop()

    @property
    def count(self) -> int:
        return self._consumer.concurrency

    def watch(self, now: float) -> float:
        if (timeout := self._consumer.timeout) is None:
            return math.inf
        for worker in self._workers:
            if worker.started + timeout <= now and not worker.timed_out:
                worker.timed_out = True
                self._time_out(worker)
        return (
            min((w.started for w in self._workers if not w.timed_out), default=math.inf) + timeout
        )

    def overdue(self) -> int:
        return sum(worker.timed_out and worker.started < math.inf for worker in self._workers)

    @abstractmethod
    def _time_out(self, worker: _Worker) -> None: ...

    def _take(self, now: float) -> tuple[Any, Any]:
        """The next job and its message, or for a batch, lists of them."""
        if self._batch_size is None:
            job = self._courier.take(now)
            return job, job and job.message
        jobs = self._courier.take_batch(now, self._batch_size)
        return jobs, [job.message for job in jobs]

    def _jobs(self, taken: Any) -> list[Job]:
        return [taken] if self._batch_size is None else taken

    def _returned(self, taken: Any, result: Any, started: float, now: float) -> None:
        if self._batch_size is None:
            self._courier.succeed(taken, started, now)
        else:
            self._courier.finish(taken, results_of(taken, result), started)

    def _raised(self, taken: Any, error: BaseException, started: float) -> None:
        jobs = self._jobs(taken)
        self._courier.finish(jobs, [error] * len(jobs), started)


class Tasks(_Callers):
    def __init__(self, courier: Courier) -> None:
        super().__init__(courier)
        self._idle: deque[asyncio.Future[None]] = deque()
        self._waking = False
        self._slice_ends = math.inf
        self._context = copy_context()

    def wake(self) -> None:
        if self._waking:
            return
        if self._idle:
            self._waking = True
            _ring(self._idle.pop())
        elif len(self._workers) < self.count:
            self._waking = True
            self._workers.append(worker := _Worker())
            worker.task = self._loop.create_task(self._work(worker), name="sa-outbox-worker")

    def stop(self) -> None:
        while self._idle:
            _ring(self._idle.pop())

    def interrupt(self) -> None:
        for worker in self._workers:
            if worker.task and worker.started < math.inf:
                worker.task.cancel()

    def _time_out(self, worker: _Worker) -> None:
        assert worker.task is not None
        worker.task.cancel()

    async def _work(self, worker: _Worker) -> None:
        courier, call, fresh_context = self._courier, self._call, self._context.copy
        self._waking = False
        while not courier.halted:
            now = monotonic()
            if now > self._slice_ends:
                await asyncio.sleep(0)
                continue
            if self._slice_ends == math.inf:
                self._slice_ends = now + _SLICE
                self._loop.call_soon(self._end_slice)
            taken, argument = self._take(now)
            if not taken:
                self._idle.append(bell := self._loop.create_future())
                await bell
                self._waking = False
                continue
            worker.started = now
            try:
                result = await _isolated(call(argument), fresh_context(), self._wake_next)
            except (GeneratorExit, KeyboardInterrupt):
                raise
            except BaseException as error:
                self._failed(worker, taken, error, now)
            else:
                self._returned(taken, result, now, monotonic())
            worker.started = math.inf
            if worker.timed_out:
                assert worker.task is not None
                worker.timed_out = False
                worker.task.uncancel()

    def _wake_next(self) -> None:
        if self._ready:
            self.wake()

    def _end_slice(self) -> None:
        self._slice_ends = math.inf

    def _failed(self, worker: _Worker, taken: Any, error: BaseException, started: float) -> None:
        assert worker.task is not None
        if worker.timed_out:
            kind = Unavailable if self._consumer.timeout_is_outage else TimeoutError
            error = kind(f"no result in {self._consumer.timeout:g} s")
        elif isinstance(error, asyncio.CancelledError) and worker.task.cancelling():
            worker.task.uncancel()
            self._courier.release(self._jobs(taken))
            return
        self._raised(taken, error, started)


def _ring(bell: asyncio.Future[None]) -> None:
    if not bell.cancelled():  # as all are when a loop shuts down
        bell.set_result(None)


@types.coroutine
def _isolated(
    coroutine: Coroutine[Any, Any, Any], context: Context, on_wait: Callable[[], None]
) -> Generator[Any, Any, Any]:
    """Await in a context of its own, as a new task would, at a fraction of the cost."""
    resume: Callable[[Any], Any] = coroutine.send
    value: Any = None
    while True:
        try:
            awaited = context.run(resume, value)
        except StopIteration as done:
            return done.value
        on_wait()
        try:
            resume, value = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, value = coroutine.throw, error


class Threads(_Callers):
    def __init__(self, courier: Courier) -> None:
        super().__init__(courier)
        self._idle: deque[_Worker] = deque()
        self._hiring = threading.Lock()

    def wake(self) -> None:
        try:
            self._idle.pop().bell.put(None)
        except IndexError:
            with self._hiring:
                if len(self._workers) < self.count:
                    self._workers.append(worker := _Worker())
                    name = f"sa-outbox-worker-{len(self._workers)}"
                    threading.Thread(
                        target=self._work, args=(worker,), name=name, daemon=True
                    ).start()

    def stop(self) -> None:
        for worker in self._workers:
            worker.bell.put(None)

    def _time_out(self, worker: _Worker) -> None:
        log.error(
            "%s has run for over %g s and cannot be stopped: it keeps its message until it returns",
            self._consumer.name,
            self._consumer.timeout,
        )

    def _work(self, worker: _Worker) -> None:
        courier, call, count = self._courier, self._call, self.count
        while not courier.halted:
            now = monotonic()
            taken, argument = self._take(now)
            if not taken:
                self._idle.append(worker)
                if self._ready:  # came in before this worker could be found idle
                    self.wake()
                worker.bell.get()
                continue
            if self._ready and (self._idle or len(self._workers) < count):
                self.wake()
            worker.timed_out, worker.started = False, now
            try:
                result = Context().run(call, argument)
                if result is not None and inspect.isawaitable(result):  # from a lambda or a wrapper
                    result = asyncio.run_coroutine_threadsafe(_wait(result), self._loop).result()
            except BaseException as error:
                self._raised(taken, error, now)
            else:
                self._returned(taken, result, now, monotonic())
            worker.started = math.inf


async def _wait(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def callers(courier: Courier) -> Workers:
    assert courier.consumer.call is not None
    return Tasks(courier) if is_async(courier.consumer.call) else Threads(courier)
