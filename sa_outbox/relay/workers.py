"""What a lane asks of its workers, and what tasks and threads have in common."""

import asyncio
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from queue import SimpleQueue
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from sa_outbox.relay.courier import Courier, results_of
from sa_outbox.relay.jobs import Job

_NOT_RUN = (GeneratorType, AsyncGeneratorType, CoroutineType)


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
class Worker:
    started: float = math.inf
    timed_out: bool = False
    task: "asyncio.Task[None] | None" = None
    bell: "SimpleQueue[None]" = field(default_factory=SimpleQueue)


class Callers(Workers):
    """Workers that call a consumer. One that finds more work wakes the next."""

    def __init__(self, courier: Courier) -> None:
        consumer = self._consumer = courier.consumer
        assert consumer.call is not None
        self._courier, self._call, self._batch_size = courier, consumer.call, consumer.batch_size
        self._ready = courier.holdings.ready
        self._workers: list[Worker] = []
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
    def _time_out(self, worker: Worker) -> None: ...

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
        if result is not None and isinstance(result, _NOT_RUN):
            what = f"the handler returned a {type(result).__name__}, whose body has not run"
            self._raised(taken, TypeError(f"{what}: remove its yield, or await it"), started)
        elif self._batch_size is None:
            self._courier.succeed(taken, started, now)
        else:
            self._courier.finish(taken, results_of(taken, result), started)

    def _raised(self, taken: Any, error: BaseException, started: float) -> None:
        jobs = self._jobs(taken)
        self._courier.finish(jobs, [error] * len(jobs), started)
