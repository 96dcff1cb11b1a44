"""Throttle buckets. Each is a log of the permits granted, so that its window slides exactly."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from zlib import crc32

import msgspec
from sqlalchemy import Connection, Delete, Insert, delete, insert, select

from sa_outbox.options import micros
from sa_outbox.policies import Throttle
from sa_outbox.store.base import Query, RelationalOutboxStore, built_once
from sa_outbox.store.tables import QUOTA_LOCKS, STRIPES

_SLOTS = 200  # a log's resolution, and so about its greatest length

read_grants = msgspec.json.Decoder(list[tuple[int, int]]).decode


def lock_quotas(store: RelationalOutboxStore, connection: Connection, names: Iterable[str]) -> None:
    store.lock(connection, {QUOTA_LOCKS + crc32(name.encode()) % STRIPES for name in names})


@dataclass(eq=False)
class Bucket:
    """One bucket during a claim that holds its throttle's lock."""

    throttle: Throttle
    values: tuple[str, ...]
    grants: list[tuple[int, int]] = field(default_factory=list)
    """Permits that still count, as (until when, how many), soonest first."""
    free: int = 0
    taken: int = 0

    def __post_init__(self) -> None:
        name = "\0".join((self.throttle.name, *self.values)).encode()
        # Negative, because it is also the state of the messages that wait for this bucket.
        self.id = -1 - int.from_bytes(blake2b(name, digest_size=8).digest()) // 4


def load(store: RelationalOutboxStore, connection: Connection, buckets: Collection[Bucket]) -> int:
    """Fill in the buckets' logs and free permits; return the time at which they hold."""
    logs = store.lookup(connection, _logs(store), [bucket.id for bucket in buckets])
    now = store.now(connection)
    for bucket in buckets:
        bucket.grants = [
            grant for grant in read_grants(logs.get(bucket.id, b"[]")) if grant[0] > now
        ]
        bucket.free = bucket.throttle.limit - sum(permits for _, permits in bucket.grants)
    return now


def save(
    store: RelationalOutboxStore, connection: Connection, buckets: Iterable[Bucket], start_by: int
) -> None:
    """Log the permits taken. They count for a whole window from the latest start they allow."""
    rows = []
    for bucket in buckets:
        if not bucket.taken:
            continue
        window = micros(bucket.throttle.per)
        slot = max(1, window // _SLOTS)
        until = -(-(start_by + window) // slot) * slot
        log = dict(bucket.grants)
        log[until] = log.get(until, 0) + bucket.taken
        bucket.grants = sorted(log.items())
        rows.append(
            {
                "id": bucket.id,
                "expires_at": bucket.grants[-1][0],
                "throttle": bucket.throttle.name,
                "label": ", ".join(bucket.values).encode()[:255].decode(errors="ignore"),
                "grants": msgspec.json.encode(bucket.grants),
            }
        )
    if rows:
        store.change(connection, _delete(store), [row["id"] for row in rows])
        connection.execute(_insert(store), rows)


@built_once
def _logs(store: RelationalOutboxStore) -> Query:
    c = store.tables.buckets.c
    return select(c.id, c.grants).where(store.among(c.id, "keys"))


@built_once
def _delete(store: RelationalOutboxStore) -> Delete:
    buckets = store.tables.buckets
    return store.pinned(delete(buckets).where(store.among(buckets.c.id, "keys")), buckets, None)


@built_once
def _insert(store: RelationalOutboxStore) -> Insert:
    return insert(store.tables.buckets)
