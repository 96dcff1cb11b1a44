"""A claimed message in memory, with the lease and the run that it belongs to."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import msgspec

from sa_outbox.store.rows import Fetched

SUSPECT_AFTER = 2
"""Lost leases after which a message runs in a group of suspects. One is too few: any hard
stop costs every held message a lease, and they should all come back at full speed."""
SUSPECTS_AT_ONCE = 256
_NARROWING = 16  # with each further lost lease, the group is this much smaller
ALONE_AFTER = SUSPECT_AFTER + 2
DEAD_AFTER = ALONE_AFTER + 3


@dataclass(slots=True, eq=False)
class Lease:
    """The messages claimed under one token. Its times are on the monotonic clock."""

    token: int
    span: float
    taken_at: float
    permits_until: float = math.inf
    seqs: set[int] = field(default_factory=set)
    """Those not settled yet."""
    good_until: float = field(init=False)
    """No later than the database's own deadline, as `taken_at` is from before the statement."""
    renew_at: float = field(init=False)

    def __post_init__(self) -> None:
        self.good_until, self.renew_at = self.taken_at + self.span, self.taken_at + self.span / 3

    def cover(self, jobs: list["Job"]) -> None:
        self.seqs = {job.seq for job in jobs}
        for job in jobs:
            job.token, job.lease = self.token, self


class Run(msgspec.Struct, gc=False, eq=False):
    """The held messages of one ordering key."""

    followers: "deque[Job] | None" = None
    active: int = 0
    """Those that are free to start, or running."""
    unsettled: int = 0
    length: int = 0
    """All that have joined it."""
    closed: bool = False
    """Whether one has gone back to the database, so that no later one may start here."""
    failed: bool = False

    def space(self, longest: int) -> int:
        return 0 if self.closed else longest - self.active - len(self.followers or ())


class Job(Fetched, gc=False):
    lease: Any = None  # a Lease from the claim on
    run: Run | None = None
    message: Any = None  # a Message while it runs
    seconds: float = 0.0  # how long the call took

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= SUSPECT_AFTER

    @property
    def suspect_places(self) -> int:
        """How much of a group of suspects it takes up."""
        narrowed = min(self.crashes, ALONE_AFTER) - SUSPECT_AFTER
        return int(_NARROWING**narrowed) if self.is_suspect else 0
