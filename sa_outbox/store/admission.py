"""How messages become ready: new ones once they prove not to be repeats, delayed ones when due."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Update, bindparam, literal_column, select, update

from sa_outbox.store import markers, moves, removal
from sa_outbox.store.base import RelationalOutboxStore
from sa_outbox.store.rows import Offers, envelope_or_blank, offer
from sa_outbox.store.statements import Query, built_once
from sa_outbox.store.tables import DELAYED, NEW, READY, UPKEEP_LOCK

BATCH = 1000


class Timers(NamedTuple):
    now: int
    oldest_new: int | None
    """When the oldest message that awaits `admit` was written."""
    next_due: int | None


def timers(store: RelationalOutboxStore, connection: Connection) -> Timers:
    return Timers(*connection.execute(_timers(store)).one())


def promote(store: RelationalOutboxStore, connection: Connection) -> tuple[int, Offers]:
    """Ready a batch of delayed messages that are due."""
    rows = connection.execute(_due(store, DELAYED)).all()
    return len(rows), _ready(store, connection, rows)


def admit(store: RelationalOutboxStore, connection: Connection) -> tuple[int, Offers]:
    """Judge a batch of new messages, oldest first: drop the repeats and let the others in."""
    store.lock(connection, [UPKEEP_LOCK])
    rows = connection.execute(_due(store, NEW)).all()
    envelopes = [envelope_or_blank(row.envelope) for row in rows]
    needs = [markers.digests(r.topic, r.id, e) for r, e in zip(rows, envelopes, strict=True)]
    taken = markers.expiries(store, connection, [key for keys in needs for key in keys])
    owners: dict[str, int] = {}
    repeats, ready, delayed = [], [], []
    for row, envelope, keys in zip(rows, envelopes, needs, strict=True):
        # By when it was written, so that the verdict does not depend on when a relay looked.
        expiries = [taken[key] for key in keys if key in taken]
        if any(key in owners for key in keys) or any(
            e is None or row.created_at < e for e in expiries
        ):
            repeats.append(row)
            continue
        owners.update(dict.fromkeys(keys, row.seq))
        if envelope.not_before is None:
            ready.append(row)
        else:
            delayed.append({"key": row.seq, "due": envelope.not_before})
    markers.take(store, connection, owners, [key for key in owners if key in taken])
    if delayed:
        connection.execute(_delay(store), delayed)
    offers = _ready(store, connection, ready)
    if repeats:
        removal.remove(store, connection, [row.seq for row in repeats], (NEW, NEW))
        counts = sorted(Counter(row.topic for row in repeats).items())
        store.insert_missing(connection, store.tables.topics, [{"topic": t} for t, _ in counts])
        connection.execute(_count(store), [{"name": t, "dropped": n} for t, n in counts])
    return len(rows), offers


def hasten(store: RelationalOutboxStore, connection: Connection) -> None:
    """Make every delayed message due."""
    messages = store.tables.messages
    connection.execute(update(messages).where(messages.c.state == DELAYED).values(due_at=0))


def by_due_time(store: RelationalOutboxStore, state: int, *columns: Any) -> Query:
    """A SELECT of the rows in a state, in the order of the due index."""
    messages = store.tables.messages
    query: Query = (
        select(*columns)
        .where(messages.c.state == state, messages.c.due_at.is_not(None))
        .order_by(messages.c.due_at, messages.c.seq)
    )
    return store.pinned(query, messages, store.tables.due_index)


def _ready(store: RelationalOutboxStore, connection: Connection, rows: Sequence[Any]) -> Offers:
    offers: Offers = {}
    for row in rows:
        offer(offers, (READY, row.topic, row.fairness_key), row.seq - 1)
    moves.move(store, connection, [row.seq for row in rows], READY)
    return offers


@built_once
def _timers(store: RelationalOutboxStore) -> Query:
    c = store.tables.messages.c
    firsts = (by_due_time(store, NEW, c.created_at), by_due_time(store, DELAYED, c.due_at))
    return select(store.clock, *(q.limit(literal_column("1")).scalar_subquery() for q in firsts))


@built_once
def _due(store: RelationalOutboxStore, state: int) -> Query:
    messages = store.tables.messages
    c = messages.c
    to_judge = (c.id, c.envelope, c.created_at) if state == NEW else ()
    query = by_due_time(store, state, c.seq, c.topic, c.fairness_key, *to_judge)
    return store.locking(query.where(c.due_at <= store.clock).limit(BATCH), messages, skip=True)


@built_once
def _delay(store: RelationalOutboxStore) -> Update:
    messages = store.tables.messages
    statement = update(messages).where(messages.c.seq == bindparam("key"))
    return statement.values(state=DELAYED, due_at=bindparam("due"))


@built_once
def _count(store: RelationalOutboxStore) -> Update:
    topics = store.tables.topics
    statement = update(topics).where(topics.c.topic == bindparam("name"))
    return statement.values(duplicates=topics.c.duplicates + bindparam("dropped"))
