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

_CLAIM_ALLOWANCE = 1.0


class Pullers(Workers):
    """A delivery that is not settled within its lease counts as a failed attempt."""

    lane: Lane

    def __init__(self, courier: Courier) -> None:
        self._courier, self._loop = courier, asyncio.get_running_loop()
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._out: dict[int, tuple[Job, float, float]] = {}  # by identity: job, start, deadline
        self._asking = 0

    @property
    def count(self) -> int:
        return len(self._out) + self._asking

    def take(self) -> Job | None:
        """A delivery if one is at hand. From any thread."""
        now = monotonic()
        if job := self._courier.take(now):
            self._out[id(job)] = (job, now, now + job.lease.span)
            if self._courier.halted:  # meanwhile
                self._release_all()
                return None
        return job

    async def pull(self, timeout: float) -> Job | None:
        """Wait for a delivery; None after the timeout, or once the subscription is closed."""
        deadline = monotonic() + timeout
        self._asking += 1
        try:
            while not self._courier.halted:
                if job := self.take():
                    return job
                left = deadline - monotonic()
                # A timeout shorter than a claim would otherwise never see a message.
                if left <= 0 and (left < -_CLAIM_ALLOWANCE or not self.lane.may_find_work):
                    break
                self.lane.nudge()
                await self._wait(max(left, 0.002))
            return None
        finally:
            self._asking -= 1
            self.wake()

    async def _wait(self, seconds: float) -> None:
        self._waiting.append(bell := self._loop.create_future())
        try:
            await asyncio.wait([bell], timeout=seconds if seconds < math.inf else None)
        finally:
            if not bell.done():
                self._waiting.remove(bell)

    def ack_at_once(self, job: Job) -> bool:
        """Acknowledge without waiting, unless the lease is in doubt. From any thread."""
        if monotonic() >= job.lease.good_until:
            return False
        self._courier.finish([job], [None], self._withdraw(job))
        if self._waiting and job.run:  # its follower is ready now
            self._loop.call_soon_threadsafe(self.wake)
        return True

    async def settle(self, job: Job, error: BaseException | None) -> None:
        """Return once the outcome is committed."""
        started = self._withdraw(job)
        receipt = self.lane.settler.receipt(job)
        self._courier.finish([job], [error], started)
        self.wake()
        if not await asyncio.shield(receipt):
            raise _lost(job)

    async def extend(self, job: Job, span: float | None) -> None:
        started = self._withdraw(job)
        self._out[id(job)] = (job, started, monotonic() + (span or job.lease.span))

    def wake(self) -> None:
        while self._waiting and (self._courier.holdings.ready or self._courier.halted):
            self._waiting.popleft().set_result(None)
            if not self._courier.halted:
                return

    def watch(self, now: float) -> float:
        out = list(self._out.values())
        for job, started, deadline in out:
            if deadline <= now and self._out.pop(id(job), None) is not None:
                self._expire(job, started)
        return min((deadline for _, _, deadline in out if deadline > now), default=math.inf)

    def stop(self) -> None:
        self._release_all()
        self.wake()

    def _release_all(self) -> None:
        taken = (self._out.pop(key, None) for key in list(self._out))
        self._courier.release([entry[0] for entry in taken if entry])

    def _expire(self, job: Job, started: float) -> None:
        self._courier.finish([job], [LeaseLost("it was not settled in time")], started)

    def _withdraw(self, job: Job) -> float:
        """Take sole charge of a delivery that is out, and return when it started."""
        if (entry := self._out.pop(id(job), None)) is None:
            raise _lost(job)
        _, started, deadline = entry
        if deadline <= monotonic():
            self._expire(job, started)
        elif not job.lease.good_until:
            self._courier.release([job])
        else:
            return started
        raise _lost(job)


def _lost(job: Job) -> OutboxError:
    return LeaseLost(
        f"the lease on message {job.id} has ended, and it will be delivered again: settle sooner "
        "and before the subscription closes, call extend_lease(), or subscribe with a longer lease"
    )
