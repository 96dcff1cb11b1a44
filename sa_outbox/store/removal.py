"""Removing undelivered messages on purpose: cancelled, discarded, or found to be repeats."""

from collections.abc import Sequence

from sqlalchemy import Connection, Update, bindparam, literal_column, select

from sa_outbox.store import markers, moves, ordering, settlement
from sa_outbox.store.base import RelationalOutboxStore
from sa_outbox.store.statements import Query, built_once
from sa_outbox.store.tables import DEAD, LEASED, PARKED, SUSPECT

COPY_MARK = "~"
"""Joins a message's id to the suffix that makes the id of a fanned-out copy."""

PENDING = (-(2**63), PARKED)
"""Every state that can still lead to a delivery."""
ONLY_DEAD = (DEAD, DEAD)


def cancel(store: RelationalOutboxStore, connection: Connection, message_id: str) -> int:
    """Remove the waiting messages with this id, and their fanned-out copies."""
    bounds = {"id": message_id, "low": message_id + COPY_MARK, "high": message_id + "\x7f"}
    seqs = [
        seq
        for copies in (False, True)
        for (seq,) in connection.execute(_by_id(store, copies), bounds)
    ]
    return remove(store, connection, seqs, PENDING)


def remove(
    store: RelationalOutboxStore,
    connection: Connection,
    seqs: Sequence[int],
    states: tuple[int, int],
) -> int:
    """Delete those rows that are in this range of states and not leased, and free their keys."""
    # A claim locks ready rows and then their streams; the same order here avoids a deadlock.
    store.select(connection, _claimable(store), seqs)
    keys = [key for _, key, _ in store.select(connection, _keys(store), seqs) if key]
    ordering.lock_streams(store, connection, keys)
    # Through a lease of its own, a row leaves its key the way that a delivered one does.
    token = moves.new_token()
    store.change(connection, _seize(store), seqs, held=token, low=states[0], high=states[1])
    seized = [row for row in store.select(connection, _keys(store), seqs) if row.token == token]
    ordering.unpark(store, connection, [row for row in seized if (row.order_hash or 0) > 0])
    gone = [row.seq for row in seized]
    markers.free(store, connection, gone)
    return store.change(connection, settlement.deleting_held(store), gone, held=token)


@built_once
def _by_id(store: RelationalOutboxStore, copies: bool) -> Query:
    c = store.tables.messages.c
    named = c.id.between(bindparam("low"), bindparam("high")) if copies else c.id == bindparam("id")
    return select(c.seq).where(named, c.state != literal_column(str(LEASED)))


@built_once
def _claimable(store: RelationalOutboxStore) -> Query:
    messages = store.tables.messages
    query = store.selecting(messages.c.seq).where(messages.c.state + 0 <= SUSPECT)
    return store.locking(query, messages, skip=False)


@built_once
def _keys(store: RelationalOutboxStore) -> Query:
    c = store.tables.messages.c
    return store.selecting(c.seq, c.order_hash, c.token)


@built_once
def _seize(store: RelationalOutboxStore) -> Update:
    c = store.tables.messages.c
    # The addition keeps planners on the primary key.
    allowed = (c.state + 0).between(bindparam("low"), bindparam("high")) & store.unclaimed()
    allowed &= c.state + 0 != LEASED
    return store.updating(state=LEASED, token=bindparam("held")).where(allowed)
