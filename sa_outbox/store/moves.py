"""Taking, extending and recovering leases, and other set-wise changes of state."""

import secrets
from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, Connection, Update, bindparam, func, select

from sa_outbox.store.base import Query, RelationalOutboxStore, built_once
from sa_outbox.store.tables import LEASED


def new_token() -> int:
    return secrets.randbits(62) + 1


def lease(
    store: RelationalOutboxStore, connection: Connection, seqs: Sequence[int], token: int, span: int
) -> None:
    """Lease rows that this transaction has locked."""
    store.change(connection, _lease(store), seqs, held=token, span=span)


def renew(
    store: RelationalOutboxStore, connection: Connection, seqs: Sequence[int], token: int, span: int
) -> bool:
    """Extend a lease; false if some of its rows have gone to another owner."""
    return store.change(connection, _renew(store), seqs, held=token, span=span) == len(seqs)


def move(
    store: RelationalOutboxStore, connection: Connection, seqs: Sequence[int], state: int
) -> None:
    """Put rows that nobody else can change into a state that has no due time."""
    store.change(connection, _move(store), seqs, to=state)


def bodies(
    store: RelationalOutboxStore, connection: Connection, seqs: Sequence[int]
) -> dict[int, bytes]:
    return dict(store.select(connection, _bodies(store), seqs))


def in_flight(
    store: RelationalOutboxStore, connection: Connection, topics: Sequence[str]
) -> dict[tuple[str, str], int]:
    """Leased messages by topic and fairness key."""
    rows = store.select(connection, _in_flight(store), topics)
    return {(topic, fairness_key): count for topic, fairness_key, count in rows}


def leased(store: RelationalOutboxStore, *columns: Any) -> Query:
    """A SELECT of all leased rows, which are few."""
    messages = store.tables.messages
    query: Query = select(*columns).where(messages.c.state == LEASED)
    return store.pinned(query, messages, store.tables.queue_index)


def fenced(store: RelationalOutboxStore, **values: Any) -> Update:
    """An UPDATE of the rows among `keys` that still carry the token bound as `held`."""
    return store.updating(**values).where(store.tables.messages.c.token == bindparam("held"))


def after(store: RelationalOutboxStore, name: str) -> Any:
    """The database's time plus the microseconds bound as `name`."""
    return store.clock + bindparam(name, type_=BigInteger)


@built_once
def _lease(store: RelationalOutboxStore) -> Update:
    return store.updating(state=LEASED, token=bindparam("held"), lease_until=after(store, "span"))


@built_once
def _renew(store: RelationalOutboxStore) -> Update:
    return fenced(store, lease_until=after(store, "span"))


@built_once
def _move(store: RelationalOutboxStore) -> Update:
    return store.updating(state=bindparam("to"), due_at=None)


@built_once
def _bodies(store: RelationalOutboxStore) -> Query:
    return store.selecting(store.tables.messages.c.seq, store.tables.messages.c.body)


@built_once
def _in_flight(store: RelationalOutboxStore) -> Query:
    c = store.tables.messages.c
    query = leased(store, c.topic, c.fairness_key, func.count())
    return query.where(store.among(c.topic, "keys")).group_by(c.topic, c.fairness_key)
