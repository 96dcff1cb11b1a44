"""The workers of an `async def`: long-lived tasks on the relay's event loop."""

import asyncio
import math
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context, copy_context
from time import monotonic
from typing import Any

from sa_outbox.relay.courier import Courier
from sa_outbox.relay.workers import Callers, Worker
from sa_outbox.signals import Unavailable

_SLICE = 0.0002
"""Seconds for which handlers that never wait may keep the event loop."""


class Tasks(Callers):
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
            self._workers.append(worker := Worker())
            self._employ(worker)

    def stop(self) -> None:
        while self._idle:
            _ring(self._idle.pop())

    def interrupt(self) -> None:
        for worker in self._workers:
            if worker.task and worker.started < math.inf:
                worker.task.cancel()

    def _time_out(self, worker: Worker) -> None:
        assert worker.task is not None
        worker.task.cancel()

    def _employ(self, worker: Worker) -> None:
        worker.started, worker.timed_out = math.inf, False
        worker.task = self._loop.create_task(self._work(worker), name="sa-outbox-worker")

    async def _work(self, worker: Worker) -> None:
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
                return
            self._returned(taken, result, now, monotonic())
            worker.started = math.inf
            if worker.timed_out:  # it swallowed the cancellation, which this task still counts
                self._employ(worker)
                return

    def _wake_next(self) -> None:
        if self._ready:
            self.wake()

    def _end_slice(self) -> None:
        self._slice_ends = math.inf

    def _failed(self, worker: Worker, taken: Any, error: BaseException, started: float) -> None:
        assert worker.task is not None
        if worker.timed_out:
            kind = Unavailable if self._consumer.timeout_is_outage else TimeoutError
            error = kind(f"no result in {self._consumer.timeout:g} s")
        elif isinstance(error, asyncio.CancelledError) and worker.task.cancelling():
            self._workers.remove(worker)
            self._courier.release(self._jobs(taken))
            return
        self._raised(taken, error, started)
        # A session scoped to this task may hold the failed call's writes: no other call gets it.
        self._employ(worker)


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
