"""The claim transaction: plan, fetch, sort, lease."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from time import monotonic

from sqlalchemy import Connection

from sa_outbox.options import micros
from sa_outbox.relay.consumer import Consumer
from sa_outbox.relay.gate import Gate, Room
from sa_outbox.relay.jobs import Job, Lease
from sa_outbox.relay.schedule import Portion, Schedule, interleave
from sa_outbox.store import moves, permits
from sa_outbox.store.base import INLINE_BYTES, RelationalOutboxStore
from sa_outbox.store.presence import TopicSettings
from sa_outbox.store.rows import COLUMNS, Flow, Offers, offer
from sa_outbox.store.tables import PARKED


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
        self._fetch(connection, portions)

        gate = Gate(store, connection, consumer.throttles, room)
        gate.sort(interleave(portions))
        in_place = room.is_brisk and not quotas and not gate.met_keys
        leases = self._lease(connection, gate.leased, settings, gate.permits_until, in_place)
        if large := {job.seq: job for job in gate.leased if job.size > INLINE_BYTES}:
            for seq, body in moves.bodies(store, connection, list(large)).items():
                large[seq].body = body
        for state, jobs in gate.aside.items():
            moves.move(store, connection, [job.seq for job in jobs], state)

        aside = {job.seq for jobs in gate.aside.values() for job in jobs}
        schedule.account(portions, aside, gate.left)
        self._follow(gate, portions)
        return Claim(gate.leased, leases, len(aside), gate.closed_until, at_cap)

    def _fetch(self, connection: Connection, portions: list[Portion]) -> None:
        fetched = self._store.fetch(connection, [portion.fetch for portion in portions])
        for portion, rows in zip(portions, fetched, strict=True):
            flow = portion.tenant.flow
            portion.jobs = [Job(*row[:COLUMNS], flow) for row in rows]  # type: ignore[call-arg]
            if rows:
                portion.tenant.weight = max(1, portion.jobs[-1].weight)

    def _within_cap(
        self, connection: Connection, portions: list[Portion], cap: int, at_cap: list[Flow]
    ) -> list[Portion]:
        busy: Counter[str] = Counter()
        for (topic, fairness_key), count in moves.in_flight(self._store, connection).items():
            if self._consumer.pattern.matches(topic):
                busy[fairness_key] += count
        room = {key: cap - count for key, count in busy.items()}
        for portion in portions:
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
            now, seconds, seqs = monotonic(), span / 1e6, [job.seq for job in group]
            token = moves.new_token()
            moves.lease(self._store, connection, seqs, token, span, in_place=in_place)
            lease = Lease(
                token, seconds, now, set(seqs), now + seconds, now + seconds / 3, permits_until
            )
            for job in group:
                job.token, job.lease = token, lease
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
