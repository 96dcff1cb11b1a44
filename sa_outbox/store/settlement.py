"""How a lease ends: delivered, returned, or expired. Every write is fenced by the claim's token."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Connection, Delete, Integer, Update, bindparam, func, update

from sa_outbox.store import markers, moves, ordering, permits
from sa_outbox.store.base import RelationalOutboxStore
from sa_outbox.store.rows import Fetched, Offers, offer
from sa_outbox.store.statements import Query, built_once
from sa_outbox.store.tables import DONE, READY, UPKEEP_LOCK

REAP_BATCH = 1000


class Outcome(NamedTuple):
    """Why and where a message goes back: READY, DELAYED or DEAD."""

    state: int
    delay: int = 0
    error: str | None = None
    """None keeps the one before."""
    charged: bool = False
    """Whether it spent an attempt."""
    holds_key: bool = True


RELEASED = Outcome(READY)


class Retention(NamedTuple):
    """How long a delivered message's row (None: not at all) and its dedupe key stay."""

    keep: int | None
    dedupe_window: int


@dataclass
class Settled:
    offers: Offers = field(default_factory=dict)
    lost: set[tuple[int, int]] = field(default_factory=set)
    """The (seq, token) of those among `verify` whose lease had gone."""


def settle(
    store: RelationalOutboxStore,
    connection: Connection,
    delivered: Sequence[Fetched],
    returned: Sequence[tuple[Fetched, Outcome]],
    retention: Retention,
    *,
    longest_run: int = 1,
    run_length: Callable[[int], int] = lambda key: 0,
    verify: Sequence[Fetched] = (),
    overdue: Sequence[Fetched] = (),
) -> Settled:
    result = Settled()
    if unstarted := [row for row, _ in returned if row.permits]:
        # Only while the row is ours, so that running this twice refunds once.
        gone = _lost(store, connection, unstarted, lock=False)
        ours = (row for row in unstarted if (row.seq, row.token) not in gone)
        permits.refund(store, connection, [bucket for row in ours for bucket in row.permits])
    ordered = [row for row in (*delivered, *(row for row, _ in returned)) if row.order_hash]
    if ordered:
        ordering.lock_streams(store, connection, [row.order_hash or 0 for row in ordered])
        result.offers = ordering.unpark(store, connection, ordered, longest_run, run_length)

    # InnoDB waits for a row's lock before it tests the fence, and the new owner may wait for us.
    if gone := _lost(store, connection, overdue, lock=False):
        delivered = [row for row in delivered if (row.seq, row.token) not in gone]
        returned = [pair for pair in returned if (pair[0].seq, pair[0].token) not in gone]
    deduped = [row for row in delivered if row.envelope and markers.may_have(row.envelope)]
    result.lost = gone | _lost(store, connection, [*deduped, *verify], lock=True)
    marked = [row.seq for row in deduped if (row.seq, row.token) not in result.lost]
    markers.start_window(store, connection, marked, retention.dedupe_window)

    for token, seqs in _by_token(delivered).items():
        if retention.keep is None:
            store.change(connection, deleting_held(store), seqs, held=token)
        else:
            store.change(connection, _keep(store), seqs, held=token, keep=retention.keep)
    _give_back(store, connection, returned, result.offers)
    return result


def earliest_expiry(store: RelationalOutboxStore, connection: Connection) -> int | None:
    """Microseconds until the next lease runs out."""
    left: int | None = connection.execute(_earliest_expiry(store)).scalar()
    return left


def reap(store: RelationalOutboxStore, connection: Connection) -> Offers:
    """Take back a batch of messages whose lease has run out, counting a crash against each."""
    store.lock(connection, [UPKEEP_LOCK])  # so that the next relay finds nothing to do
    rows: Sequence[Any] = connection.execute(_expired(store)).all()
    if keys := {row.order_hash for row in rows if row.order_hash}:
        ordering.lock_streams(store, connection, keys)
        # Their owner may have given some back meanwhile, to a claim that now waits for us.
        again: Sequence[Any] = connection.execute(_expired(store)).all()
        rows = [row for row in again if not row.order_hash or row.order_hash in keys]
    ordered = [row for row in rows if row.order_hash]
    offers = ordering.unpark(store, connection, ordered)
    for token, seqs in _by_token(rows).items():
        store.change(connection, _reap(store), seqs, held=token)
    for row in rows:
        offer(offers, (READY, row.topic, row.fairness_key), row.seq - 1)
    return offers


def _lost(
    store: RelationalOutboxStore, connection: Connection, rows: Sequence[Fetched], *, lock: bool
) -> set[tuple[int, int]]:
    lost: set[tuple[int, int]] = set()
    for token, seqs in _by_token(rows).items():
        owned = {seq for (seq,) in store.select(connection, _owned(store, lock), seqs, held=token)}
        lost.update((seq, token) for seq in seqs if seq not in owned)
    return lost


def _give_back(
    store: RelationalOutboxStore,
    connection: Connection,
    returned: Sequence[tuple[Fetched, Outcome]],
    offers: Offers,
) -> None:
    released = [row for row, outcome in returned if outcome.state == READY]
    for token, seqs in _by_token(released).items():
        store.change(connection, _release(store), seqs, held=token)
    for row in released:
        offer(offers, (READY, *row.flow[1:]), row.seq - 1)
    failures = [
        {
            "key": row.seq,
            "held": row.token,
            "to": outcome.state,
            "delay": outcome.delay,
            "reason": outcome.error,
            "spent": int(outcome.charged),
            "sign": 1 if outcome.holds_key else -1,
        }
        for row, outcome in sorted(returned, key=lambda pair: pair[0].seq)
        if outcome.state != READY
    ]
    if failures:
        connection.execute(_fail(store), failures)


def _by_token(rows: Sequence[Fetched] | Sequence[Any]) -> dict[int, list[int]]:
    groups: defaultdict[int, list[int]] = defaultdict(list)
    for row in rows:
        groups[row.token].append(row.seq)
    return groups


_UNLEASED = {"token": None, "lease_until": None}


@built_once
def deleting_held(store: RelationalOutboxStore) -> Delete:
    return store.deleting().where(store.tables.messages.c.token == bindparam("held"))


@built_once
def _owned(store: RelationalOutboxStore, lock: bool) -> Query:
    messages = store.tables.messages
    query = store.selecting(messages.c.seq).where(messages.c.token == bindparam("held"))
    return store.locking(query, messages, skip=False) if lock else query


@built_once
def _keep(store: RelationalOutboxStore) -> Update:
    attempts = store.tables.messages.c.attempts + 1
    purge_at = moves.after(store, "keep")
    return moves.fenced(
        store, state=DONE, due_at=purge_at, order_hash=None, attempts=attempts, **_UNLEASED
    )


@built_once
def _release(store: RelationalOutboxStore) -> Update:
    return moves.fenced(store, state=READY, due_at=None, **_UNLEASED)


@built_once
def _fail(store: RelationalOutboxStore) -> Update:
    messages = store.tables.messages
    c = messages.c
    return (
        update(messages)
        .where(c.seq == bindparam("key"), c.token == bindparam("held"))
        .values(
            state=bindparam("to"),
            due_at=moves.after(store, "delay"),
            error=func.coalesce(bindparam("reason", type_=c.error.type), c.error),
            attempts=c.attempts + bindparam("spent", type_=Integer),
            crashes=0,
            order_hash=c.order_hash * bindparam("sign", type_=BigInteger),
            **_UNLEASED,
        )
    )


@built_once
def _earliest_expiry(store: RelationalOutboxStore) -> Query:
    return moves.leased(store, func.min(store.tables.messages.c.lease_until) - store.clock)


@built_once
def _expired(store: RelationalOutboxStore) -> Query:
    c = store.tables.messages.c
    query = moves.leased(store, c.seq, c.token, c.order_hash, c.topic, c.fairness_key)
    in_index_order = query.order_by(*store.tables.queue_index.columns)
    return in_index_order.where(c.lease_until <= store.clock).limit(REAP_BATCH)


@built_once
def _reap(store: RelationalOutboxStore) -> Update:
    c = store.tables.messages.c
    statement = moves.fenced(store, state=READY, due_at=None, crashes=c.crashes + 1, **_UNLEASED)
    return statement.where(c.lease_until <= store.clock)
