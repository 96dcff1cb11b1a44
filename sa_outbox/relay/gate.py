"""Sorts the rows that a claim has locked: lease, set aside, or leave for the next claim."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic

from sqlalchemy import Connection

from sa_outbox.options import micros
from sa_outbox.policies import Throttle
from sa_outbox.relay.jobs import SUSPECT_AFTER, SUSPECTS_AT_ONCE, Job, Run
from sa_outbox.store import ordering, permits
from sa_outbox.store.base import RelationalOutboxStore
from sa_outbox.store.permits import Bucket
from sa_outbox.store.rows import envelope_or_blank
from sa_outbox.store.tables import PARKED, SUSPECT

_LONGEST_REST = 30.0  # another relay may give a permit back
_LEASE, _LEAVE = -(2**63), 2**63  # verdicts that are not a state to move to


@dataclass(frozen=True, slots=True)
class Room:
    """What a lane can take on."""

    messages: int
    bytes: int
    longest_run: int = 1
    runs: Mapping[int, Run] = field(default_factory=dict)
    """The ordering keys that it holds already, under `tokens`."""
    tokens: Sequence[int] = ()
    suspect: bool = False
    """Whether it may run suspects."""
    lapse: float = 0.0
    """Seconds within which a permit must be used."""
    parked_last: bool = False
    """Whether its last claim set rows aside, so that this one probably will."""
    is_brisk: bool = False
    """Whether its messages are gone again within moments."""


class Gate:
    """Used once, inside the claim's transaction."""

    def __init__(
        self,
        store: RelationalOutboxStore,
        connection: Connection,
        throttles: Sequence[Throttle],
        room: Room,
    ) -> None:
        self._store, self._connection = store, connection
        self._throttles, self._room = throttles, room
        self._suspects_left = SUSPECTS_AT_ONCE if room.suspect else 0
        self._runs: dict[int, list[int]] = {}
        self._needs: dict[int, list[Bucket]] = {}
        self._spent: dict[int, Bucket] = {}
        self.leased: list[Job] = []
        self.aside: defaultdict[int, list[Job]] = defaultdict(list)
        """By the state to move to."""
        self.left: set[int] = set()
        self.permits_until = math.inf
        self.reopens: dict[int, float] = {}
        """When each spent bucket has a permit again."""
        self.closed_until = 0.0
        """The same for a throttle that every message of the lane needs."""

    @property
    def met_keys(self) -> bool:
        return bool(self._runs)

    def sort(self, jobs: list[Job]) -> None:
        jobs = self._line_up(jobs)
        blocked = self._blocked(jobs)
        if not (self._throttles and jobs):
            self._judge(jobs, blocked)
            return
        buckets = self._find_buckets([job for job in jobs if job.seq not in blocked])
        started = monotonic()
        now = permits.load(self._store, self._connection, buckets)
        loaded = monotonic()
        self._judge(jobs, blocked)
        self.permits_until = started + self._room.lapse
        permits.save(self._store, self._connection, buckets, now + micros(self._room.lapse))
        for bucket in self._spent.values():
            reopens = self.reopens[bucket.id] = loaded + min(
                (bucket.grants[0][0] - now) / 1e6, _LONGEST_REST
            )
            if not bucket.throttle.key:
                self.closed_until = max(self.closed_until, reopens)

    def _judge(self, jobs: list[Job], blocked: set[int]) -> None:
        leased, needs = self.leased, self._needs
        messages, free_bytes = self._room.messages, self._room.bytes
        stopped: dict[int, int] = {}  # what becomes of the rest of a key
        for job in jobs:
            key = job.order_hash
            fits = len(leased) < messages and free_bytes > 0
            if key and (key in stopped or job.seq in blocked):
                verdict = PARKED if job.seq in blocked else stopped[key]
            elif needs or job.crashes >= SUSPECT_AFTER:
                verdict = self._weigh(job, fits)
            else:
                verdict = _LEASE if fits else _LEAVE
            if verdict == _LEASE:
                leased.append(job)
                free_bytes -= job.size
                continue
            if verdict == _LEAVE or verdict == job.flow[0]:
                self.left.add(job.seq)
            else:
                self.aside[verdict].append(job)
            if key:
                stopped.setdefault(key, _LEAVE if verdict == _LEAVE else PARKED)

    def _weigh(self, job: Job, fits: bool) -> int:
        """The verdict on a job that is a suspect or needs permits."""
        places = job.suspect_places
        if places > self._suspects_left:
            return SUSPECT
        buckets = self._needs.get(job.seq, [])
        if spent := [bucket for bucket in buckets if bucket.taken >= bucket.free]:
            self._spent.update((bucket.id, bucket) for bucket in spent)
            # A bucket that the whole lane needs holds nobody up, so its messages can stay put.
            own = [bucket.id for bucket in spent if bucket.throttle.key]
            return job.flow[0] if job.flow[0] in own else next(iter(own), _LEAVE)
        if not fits:
            return _LEAVE
        for bucket in buckets:
            bucket.taken += 1
        job.permits = buckets
        self._suspects_left -= places
        return _LEASE

    def _find_buckets(self, jobs: list[Job]) -> list[Bucket]:
        found: dict[tuple[str, tuple[str, ...]], Bucket] = {}
        for job in jobs:
            headers = envelope_or_blank(job.envelope).headers
            needs = self._needs[job.seq] = []
            for throttle in self._throttles:
                if (values := throttle.bucket_of(job.flow[2], headers)) is not None:
                    if (throttle.name, values) not in found:
                        found[throttle.name, values] = Bucket(throttle, values)
                    needs.append(found[throttle.name, values])
        return list(found.values())

    def _line_up(self, jobs: list[Job]) -> list[Job]:
        """Order outranks fairness: a key keeps its turns, but fills them oldest first."""
        runs, in_order = self._runs, True
        for job in jobs:
            if key := job.order_hash:
                if (seqs := runs.get(key)) is None:
                    runs[key] = [job.seq]
                else:
                    in_order &= seqs[-1] < job.seq
                    seqs.append(job.seq)
        if in_order:
            return jobs
        for seqs in runs.values():
            seqs.sort()
        by_seq, turns = {job.seq: job for job in jobs}, {k: iter(v) for k, v in runs.items()}
        return [by_seq[next(turns[job.order_hash])] if job.order_hash else job for job in jobs]

    def _blocked(self, jobs: list[Job]) -> set[int]:
        """The `seq`s that must be parked."""
        store, connection, runs = self._store, self._connection, self._runs
        if not runs:
            return set()
        ordering.lock_claims(store, connection, runs)
        # Most claims park nothing, and so need not wait for a settlement.
        hopeful = not (self._throttles or self._room.parked_last or any(j.is_suspect for j in jobs))
        if hopeful and not self._past_allowance():
            return set()
        ordering.lock_streams(store, connection, runs)
        return self._past_allowance()

    def _past_allowance(self) -> set[int]:
        store, connection, room = self._store, self._connection, self._room
        allowed = ordering.next_in_line(store, connection, self._runs, room.tokens)
        # A row that committed late can be first in line while a later one runs elsewhere.
        for key in ordering.leased_keys(store, connection, room.tokens) & allowed.keys():
            del allowed[key]
        full = set()
        for key, count in allowed.items():
            space = run.space(room.longest_run) if (run := room.runs.get(key)) else room.longest_run
            if count > space:
                allowed[key] = max(space, 0)
                if space <= 0:
                    full.add(key)
        if full:
            # A first row may be parked only behind a lease, whose end will ready it again.
            allowed.update(dict.fromkeys(full - ordering.leased_keys(store, connection), 1))
        return {seq for key, seqs in self._runs.items() for seq in seqs[allowed.get(key, 0) :]}
