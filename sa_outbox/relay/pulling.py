"""The workers of a subscription: its callers, who take a message when they ask for one."""

import asyncio
import math
from collections import deque
from time import monotonic

from sa_outbox.errors import LeaseLost, OutboxError
from sa_outbox.relay.courier import Courier
from sa_outbox.relay.jobs import Job
from sa_outbox.relay.lane import Lane
from sa_outbox.relay.workers import Workers


class Pullers(Workers):
    """A delivery that is not settled within its lease counts as a failed attempt."""

    lane: Lane

    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._out: dict[int, tuple[Job, float, float]] = {}  # by identity: job, start, deadline
        self._asking = 0

    @property
    def count(self) -> int:
        return len(self._out) + self._asking

    async def pull(self) -> Job | None:
        """Wait for a delivery; None once the subscription is closed."""
        self._asking += 1
        try:
            while not self._courier.halted:
                now = monotonic()
                if job := self._courier.take(now):
                    self._out[id(job)] = (job, now, now + job.lease.span)
                    return job
                self._waiting.append(bell := asyncio.get_running_loop().create_future())
                self.lane.nudge()
                await bell
            return None
        finally:
            self._asking -= 1
            self.wake()

    async def settle(self, job: Job, error: BaseException | None, wait: bool) -> None:
        """With `wait`, return only once the outcome is committed."""
        _, started, _ = self._require(job)
        del self._out[id(job)]
        # Past its lease, only the database can tell whether the message is still ours.
        receipt = (
            self.lane.settler.receipt(job) if wait or monotonic() >= job.lease.good_until else None
        )
        self._courier.finish([job], [error], started)
        self.wake()
        if receipt and not await asyncio.shield(receipt):
            raise _lost(job)

    async def extend(self, job: Job, span: float | None) -> None:
        _, started, _ = self._require(job)
        self._out[id(job)] = (job, started, monotonic() + (span or job.lease.span))

    def wake(self) -> None:
        while self._waiting and (self._courier.holdings.ready or self._courier.halted):
            if not (bell := self._waiting.popleft()).done():
                bell.set_result(None)
                if not self._courier.halted:
                    return

    def watch(self, now: float) -> float:
        for job, started, deadline in list(self._out.values()):
            if deadline <= now:
                del self._out[id(job)]
                self._courier.finish([job], [LeaseLost("it was not settled in time")], started)
        return min((deadline for _, _, deadline in self._out.values()), default=math.inf)

    def stop(self) -> None:
        self._courier.release([job for job, _, _ in self._out.values()])
        self._out.clear()
        self.wake()

    def _require(self, job: Job) -> tuple[Job, float, float]:
        now = monotonic()
        self.watch(now)
        if id(job) not in self._out:
            raise _lost(job)
        if not job.lease.good_until:
            del self._out[id(job)]
            self._courier.release([job])
            raise _lost(job)
        return self._out[id(job)]


def _lost(job: Job) -> OutboxError:
    return LeaseLost(
        f"the lease on message {job.id} has ended, and it will be delivered again: settle sooner "
        "and before the subscription closes, call extend_lease(), or subscribe with a longer lease"
    )
