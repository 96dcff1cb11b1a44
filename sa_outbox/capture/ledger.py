"""Messages that wait on a Connection's transaction, and are written just before it commits.

Writing last gives them a `seq` after the transaction has taken all its row locks, which is what
orders two transactions that wrote the same row. Following the Connection, and not a Session,
holds whoever runs the COMMIT.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, Transaction, event
from sqlalchemy.exc import DBAPIError, MissingGreenlet

from sa_outbox.capture.drafts import Sealed
from sa_outbox.errors import SchemaError, TransactionError
from sa_outbox.store.base import RelationalOutboxStore
from sa_outbox.store.rows import Flow

_INSERT_BATCH = 5000


class Destination(NamedTuple):
    """An outbox, as far as writing to it goes."""

    store: RelationalOutboxStore
    wake: Callable[[Collection[Flow] | None], None]
    """Takes the flows just committed, or None when the commit is still to come. Never raises."""


@dataclass(slots=True, eq=False)
class Entry:
    """The messages of one call to `enqueue` or `enqueue_many`."""

    destination: Destination
    messages: list[Sealed]
    savepoints: tuple[str, ...] = ()
    live: bool = True
    """False once it is written or rolled back."""
    written: bool = False
    in_open_session: bool = False
    woken_by_session: bool = False


_entries: WeakKeyDictionary[Transaction, list[Entry]] = WeakKeyDictionary()


def watch(engine: Engine) -> None:
    """Follow the transactions of this engine's connections."""
    if not event.contains(engine, "commit", _on_commit):
        event.listen(engine, "rollback_savepoint", _on_rollback_savepoint)
        event.listen(engine, "prepare_twophase", _on_twophase)
        event.listen(engine, "commit_twophase", _on_twophase)
        event.listen(engine, "commit", _on_commit)


def refuse_autocommit(autocommits: bool) -> None:
    if autocommits:
        raise TransactionError(
            "this connection is in AUTOCOMMIT, so a message could not commit together with your "
            "rows: enqueue on a session or connection that has a real transaction"
        )


def add(connection: Connection, entry: Entry) -> None:
    """Tie an entry to the connection's transaction and savepoints, beginning one if need be."""
    refuse_autocommit(connection._is_autocommit_isolation())
    transaction = connection.get_transaction() or _begin(connection)
    if not transaction.is_valid:
        raise TransactionError("this transaction has failed: roll it back before you enqueue")
    refuse_autocommit(entry.destination.store.autocommits(connection))
    nested = connection.get_nested_transaction()
    while nested is not None:
        entry.savepoints += (nested._savepoint,)
        nested = nested._previous_nested
    _entries.setdefault(transaction, []).append(entry)


def pending(connection: Connection) -> list[Entry]:
    """What a commit would write now."""
    transaction = connection.get_transaction()
    return [e for e in _entries.get(transaction, ()) if e.live] if transaction else []


def write(connection: Connection, entries: list[Entry]) -> None:
    for destination, group in groupby(entries, key=lambda entry: entry.destination):
        store = destination.store
        messages = [message for entry in group for message in entry.messages]
        try:
            now = store.now(connection) if any(message.delay for message in messages) else 0
            for start in range(0, len(messages), _INSERT_BATCH):
                batch = messages[start : start + _INSERT_BATCH]
                store.insert(connection, [message.row(now) for message in batch])
        except DBAPIError as error:
            error.hide_parameters = True
            if not store.is_missing_schema(error):
                raise
            raise SchemaError(
                f"the table {store.tables.messages.fullname} is missing or out of date, so "
                "nothing was committed: call outbox.migrate() at startup"
            ) from error
    for entry in entries:
        entry.live, entry.written = False, True
    for destination in {entry.destination for entry in entries if not entry.woken_by_session}:
        destination.wake(None)


def _begin(connection: Connection) -> Transaction:
    try:
        return connection.begin()
    except MissingGreenlet:
        raise TransactionError(
            "beginning a transaction on this connection needs I/O: `await connection.begin()` "
            "before you enqueue"
        ) from None


def _on_commit(connection: Connection) -> None:
    if not (entries := pending(connection)):
        return
    try:
        write(connection, entries)
    except BaseException:
        # After a failed commit SQLAlchemy sends no ROLLBACK, and the connection's next user
        # would commit the caller's rows without their messages.
        if not connection.invalidated:
            try:
                connection.dialect.do_rollback(connection.connection)
            except Exception:
                connection.invalidate()
        raise


def _on_twophase(connection: Connection, *_: object) -> None:
    write(connection, pending(connection))


def _on_rollback_savepoint(connection: Connection, name: str, _context: None) -> None:
    transaction = connection.get_transaction()
    entries = _entries.get(transaction, []) if transaction else []
    while entries and name in entries[-1].savepoints:
        entries.pop().live = False
