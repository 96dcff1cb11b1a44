"""The claim transaction: plan, fetch, sort, lease."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from time import monotonic

from sqlalchemy import Connection

from sa_outbox.options import micros
from sa_outbox.relay.consumer import Consumer
from sa_outbox.relay.gate import Gate, Room
from sa_outbox.relay.jobs import SUSPECT_AFTER, Job, Lease
from sa_outbox.relay.schedule import Portion, Schedule, interleave
from sa_outbox.store import moves, ordering, permits
from sa_outbox.store.base import RelationalOutboxStore
from sa_outbox.store.presence import TopicSettings
from sa_outbox.store.rows import COLUMNS, Flow, Offers, offer
from sa_outbox.store.statements import INLINE_BYTES, Rows, Terms
from sa_outbox.store.tables import PARKED, STRIPES

_STREAM_MEMORY = 5.0


@dataclass(slots=True)
class Claim:
    jobs: list[Job] = field(default_factory=list)
    leases: list[Lease] = field(default_factory=list)
    set_aside: int = 0
    closed_until: float = 0.0
    at_cap: list[Flow] = field(default_factory=list)


class Claimer:
    """Its schedule belongs to the running claim, which may be on another thread."""

    def __init__(self, store: RelationalOutboxStore, consumer: Consumer) -> None:
        self._store, self._consumer = store, consumer
        self.schedule = Schedule(store)
        self._all_were_plain = True
        self._recent_streams: dict[int, float] = {}

    def expects_plain(self, room: Room, settings: TopicSettings) -> bool:
        """Whether `claim_plain` will probably do."""
        consumer = self._consumer
        gated = (
            consumer.throttles or consumer.max_per_fairness_key or room.suspect or settings.leases
        )
        return self._store.can_fetch_leasing and self._all_were_plain and not gated

    def claim_plain(self, connection: Connection, room: Room, settings: TopicSettings) -> Claim:
        """Fetch and lease in one statement. Rows that need the gate stay for the next claim."""
        portions = self.schedule.plan(connection, room.messages, settings.paused, suspects=False)
        for portion in portions:
            portion.extra = 0
        lease = Lease(moves.new_token(), self._consumer.lease, monotonic())
        terms = Terms(lease.token, micros(lease.span), room.is_brisk, SUSPECT_AFTER)
        fetches = [portion.fetch for portion in portions]
        jobs, left = self._read(portions, self._store.fetch_leasing(connection, fetches, terms))
        if left:
            jobs = [job for job in jobs if job.seq not in left]
        lease.cover(jobs)
        self.schedule.account(portions, set(), left)
        return Claim(jobs, [lease] if jobs else [])

    def claim(self, connection: Connection, room: Room, settings: TopicSettings) -> Claim:
        store, consumer, schedule = self._store, self._consumer, self.schedule
        portions = schedule.plan(connection, room.messages, settings.paused, room.suspect)
        quotas = {throttle.name for throttle in consumer.throttles}
        if consumer.max_per_fairness_key:
            quotas.add(consumer.pattern.text)
        permits.lock_quotas(store, connection, quotas)
        at_cap: list[Flow] = []
        if consumer.max_per_fairness_key:
            portions = self._within_cap(connection, portions, consumer.max_per_fairness_key, at_cap)
        # A settlement that holds a stream's lock could need a row that the fetch only brushed.
        streams = [key for key, until in self._recent_streams.items() if until > monotonic()]
        ordering.lock_claims(store, connection, streams)
        ordering.lock_streams(store, connection, streams)
        jobs, _ = self._read(portions, store.fetch(connection, [p.fetch for p in portions]))
        if store.locks_beyond_fetch:
            met = {job.order_hash % STRIPES for job in jobs if job.order_hash}
            self._recent_streams.update(dict.fromkeys(met, monotonic() + _STREAM_MEMORY))

        gate = Gate(store, connection, consumer.throttles, room)
        gate.sort(jobs)
        in_place = room.is_brisk and not quotas and not gate.met_keys
        leases = self._lease(connection, gate.leased, settings, gate.permits_until, in_place)
        if large := {job.seq: job for job in gate.leased if job.size > INLINE_BYTES}:
            for seq, body in moves.bodies(store, connection, list(large)).items():
                large[seq].body = body
        for state, held in gate.aside.items():
            moves.move(store, connection, [job.seq for job in held], state)

        aside = {job.seq for jobs in gate.aside.values() for job in jobs}
        schedule.account(portions, aside, gate.left)
        self._follow(gate, portions)
        return Claim(gate.leased, leases, len(aside), gate.closed_until, at_cap)

    def _read(self, portions: list[Portion], fetched: list[Rows]) -> tuple[list[Job], set[int]]:
        """The jobs in the order of their turns, and the `seq`s of those that are not plain."""
        for portion, rows in zip(portions, fetched, strict=True):
            flow = portion.tenant.flow
            portion.jobs = [Job(*row[:COLUMNS], flow) for row in rows]  # type: ignore[call-arg]
            if rows:
                portion.tenant.weight = max(1, portion.jobs[-1].weight)
        jobs = interleave(portions)
        others = {
            job.seq
            for job in jobs
            if job.order_hash is not None or job.crashes >= SUSPECT_AFTER or job.size > INLINE_BYTES
        }
        if jobs:
            self._all_were_plain = not others
        return jobs, others

    def _within_cap(
        self, connection: Connection, portions: list[Portion], cap: int, at_cap: list[Flow]
    ) -> list[Portion]:
        busy: Counter[str] = Counter()
        for (topic, fairness_key), count in moves.in_flight(self._store, connection).items():
            if self._consumer.pattern.matches(topic):
                busy[fairness_key] += count
        room = {key: cap - count for key, count in busy.items()}
        # At its cap a tenant leaves the rotation, so chance decides which of its topics is next.
        for portion in random.sample(portions, len(portions)):
            if not (key := portion.tenant.flow[2]):
                continue
            portion.share, portion.extra = min(portion.share, max(room.get(key, cap), 0)), 0
            room[key] = room.get(key, cap) - portion.share
            # One that only lost its room to another topic stays: that topic may prove empty.
            if busy[key] >= cap:
                at_cap.append(portion.tenant.flow)
                self.schedule.drop(portion)
        return [portion for portion in portions if portion.share]

    def _lease(
        self,
        connection: Connection,
        jobs: list[Job],
        settings: TopicSettings,
        permits_until: float,
        in_place: bool,
    ) -> list[Lease]:
        default = micros(self._consumer.lease)
        by_span: dict[int, list[Job]] = {default: jobs} if jobs else {}
        if settings.leases:
            by_span = defaultdict(list)
            for job in jobs:
                by_span[settings.leases.get(job.flow[1], default)].append(job)
        leases = []
        for span, group in by_span.items():
            lease = Lease(moves.new_token(), span / 1e6, monotonic(), permits_until)
            seqs = [job.seq for job in group]
            moves.lease(self._store, connection, seqs, lease.token, span, in_place=in_place)
            lease.cover(group)
            leases.append(lease)
        return leases

    def _follow(self, gate: Gate, portions: list[Portion]) -> None:
        """Keep track of the rows set aside, and rest the queues whose bucket is spent."""
        offers: Offers = {}
        for state, jobs in gate.aside.items():
            for job in jobs if state != PARKED else ():
                offer(offers, (state, *job.flow[1:]), job.seq - 1)
        self.schedule.absorb(offers)
        waiting = [p.tenant.flow for p in portions if p.queue.tenants]
        for state, topic, _ in (*offers, *waiting):
            if state in gate.reopens:
                self.schedule.rest(state, topic, gate.reopens[state])
