"""Decides whose messages the next claim fetches: topics take turns, and within each, its tenants.

It knows only which flows may hold messages, and a `seq` in each to continue from. That spares
every claim a walk over the index entries of delivered rows. It is a hint, since ids do not commit
in order: each survey of the table moves it back to the true front.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from time import monotonic

from sqlalchemy import Connection

from sa_outbox.relay.jobs import SUSPECTS_AT_ONCE, Job
from sa_outbox.relay.rotation import Member, deal
from sa_outbox.store.base import RelationalOutboxStore
from sa_outbox.store.rows import Flow, Offers
from sa_outbox.store.statements import Fetch, Front
from sa_outbox.store.tables import SUSPECT

PAGE = 1000
"""A topic with more fairness keys than this is served a page of keys at a time."""
_ROUNDS_PER_PAGE = 16
_SIFT = 1000


class Tenant(Member):
    """One flow: the messages of one fairness key in a queue."""

    __slots__ = ("after_seq", "flow", "served", "sifting")

    def __init__(self, flow: Flow, after_seq: int, weight: int = 1) -> None:
        super().__init__(weight)
        self.flow, self.after_seq = flow, after_seq
        self.served = 0
        self.sifting = False  # whether most of its last fetch had to be set aside

    @property
    def left_on_page(self) -> int:
        return self.weight * _ROUNDS_PER_PAGE - self.served


class Queue(Member):
    """The messages of one topic in one state: ready, suspect, or waiting for one bucket."""

    __slots__ = ("crowded", "page_after", "paged", "state", "tenants", "topic", "wake_at")

    def __init__(self, state: int, topic: str) -> None:
        super().__init__()
        self.state, self.topic = state, topic
        self.tenants: dict[str, Tenant] = {}
        self.crowded = False  # whether it has fairness keys that are yet to be listed
        self.paged = False
        self.page_after: str | None = None
        self.wake_at = 0.0

    def add(self, fairness_key: str, after_seq: int, weight: int | None, rewind: bool) -> None:
        if (tenant := self.tenants.get(fairness_key)) is None:
            flow = (self.state, self.topic, fairness_key)
            self.tenants[fairness_key] = Tenant(flow, after_seq, weight or 1)
        elif rewind:
            tenant.after_seq = min(tenant.after_seq, after_seq)


@dataclass(slots=True)
class Portion:
    """One tenant's part of a claim."""

    queue: Queue
    tenant: Tenant
    share: int
    extra: int = 0
    """Further rows to look at, only so that held ones get out of the way in bulk."""
    jobs: list[Job] = field(default_factory=list)

    @property
    def fetch(self) -> Fetch:
        return Fetch(*self.tenant.flow, self.tenant.after_seq, self.share + self.extra)


class Schedule:
    def __init__(self, store: RelationalOutboxStore) -> None:
        self._store = store
        self._queues: dict[tuple[int, str], Queue] = {}
        self.rewinds = True
        """False while probing a destination, so that probes move on through the backlog."""

    def absorb(self, offers: Offers, fronts: Iterable[Front] = ()) -> None:
        """Learn of flows that have messages."""
        for front in fronts:
            queue = self._queue(front.state, front.topic)
            queue.crowded |= front.crowded
            if not queue.paged:
                queue.add(front.fairness_key, front.seq - 1, front.weight, self.rewinds)
        for (state, topic, fairness_key), after_seq in offers.items():
            queue = self._queue(state, topic)
            if queue.paged or len(queue.tenants) >= 2 * PAGE:
                queue.crowded = True
            else:
                queue.add(fairness_key, after_seq, None, self.rewinds)

    def rest(self, state: int, topic: str, until: float) -> None:
        queue = self._queue(state, topic)
        queue.wake_at, queue.turn = until, None

    def due_at(self) -> float:
        """When a claim may next find something, not counting suspects."""
        return min(
            (q.wake_at for q in self._queues.values() if q.state != SUSPECT), default=math.inf
        )

    def has_suspects(self) -> bool:
        return any(state == SUSPECT for state, _ in self._queues)

    def plan(
        self, connection: Connection, size: int, paused: Collection[str], suspects: bool
    ) -> list[Portion]:
        if paused:
            self._queues = {k: q for k, q in self._queues.items() if q.topic not in paused}
        now, fetches = monotonic(), self._store.fetches_per_claim
        awake = [q for q in self._queues.values() if q.wake_at <= now and q.state != SUSPECT]
        shares = deal(awake, size, fetches)
        if suspects:
            shares[:0] = [
                (q, min(size, SUSPECTS_AT_ONCE))
                for q in self._queues.values()
                if q.state == SUSPECT
            ][:1]
        portions = []
        for queue, share in shares:
            most = max(1, fetches // len(shares))
            self._list_tenants(connection, queue)
            for tenant, count in deal(queue.tenants.values(), share, most):
                capped = min(count, max(1, tenant.left_on_page)) if queue.paged else count
                portions.append(Portion(queue, tenant, capped))
            self._drop_if_empty(queue)
        if sifting := next((portion for portion in portions if portion.tenant.sifting), None):
            sifting.extra = _SIFT
        return portions

    def account(self, portions: list[Portion], aside: set[int], left: set[int]) -> None:
        """Move on past what was leased or set aside, and drop the flows that have run dry."""
        for portion in portions:
            queue, tenant, jobs = portion.queue, portion.tenant, portion.jobs
            untouched = [job.seq for job in jobs if job.seq in left] if left else []
            served = min(len(jobs) - len(untouched), portion.share)
            queue.charge(served)
            tenant.charge(served)
            tenant.served += served
            if jobs:
                tenant.after_seq = untouched[0] - 1 if untouched else jobs[-1].seq
                tenant.sifting = bool(aside) and 2 * sum(j.seq in aside for j in jobs) > len(jobs)
            dry = not untouched and len(jobs) < portion.share + portion.extra
            if dry or (queue.paged and tenant.left_on_page <= 0):
                self.drop(portion)

    def drop(self, portion: Portion) -> None:
        """Forget a flow until it is offered again."""
        del portion.queue.tenants[portion.tenant.flow[2]]
        self._drop_if_empty(portion.queue)

    def _drop_if_empty(self, queue: Queue) -> None:
        if not queue.tenants and not queue.crowded:
            self._queues.pop((queue.state, queue.topic), None)

    def _queue(self, state: int, topic: str) -> Queue:
        if (queue := self._queues.get((state, topic))) is None:
            queue = self._queues[state, topic] = Queue(state, topic)
        return queue

    def _list_tenants(self, connection: Connection, queue: Queue) -> None:
        # The next page waits until this one is all served, or the first keys would get two turns.
        if not queue.crowded or (queue.paged and queue.tenants):
            return
        after = queue.page_after
        fronts = self._store.fronts(connection, queue.state, queue.topic, after, PAGE)
        queue.page_after = fronts[-1].fairness_key if len(fronts) == PAGE else None
        was_paged = queue.paged
        queue.crowded = queue.paged = after is not None or queue.page_after is not None
        if queue.paged and not was_paged:
            queue.tenants.clear()
        for front in fronts:
            queue.add(front.fairness_key, front.seq - 1, front.weight, self.rewinds)


def interleave(portions: list[Portion]) -> list[Job]:
    """The fetched jobs in the order of their turns, with those beyond any share last."""
    if len(portions) == 1:
        return portions[0].jobs
    by_queue: dict[Queue, list[tuple[Member, list[Job]]]] = {}
    for portion in portions:
        by_queue.setdefault(portion.queue, []).append(
            (portion.tenant, portion.jobs[: portion.share])
        )
    merged = _merge([(queue, _merge(tenants)) for queue, tenants in by_queue.items()])
    return merged + [job for portion in portions for job in portion.jobs[portion.share :]]


def _merge(lines: list[tuple[Member, list[Job]]]) -> list[Job]:
    if len(lines) == 1:
        return lines[0][1]
    jobs: list[Job] = []
    turns: list[float] = []
    for member, line in lines:
        jobs += line
        turns += member.turns(len(line))
    return [jobs[index] for index in sorted(range(len(jobs)), key=turns.__getitem__)]
