"""Messages that wait on a Connection's transaction, and are written just before it commits.

Writing last gives them a `seq` after the transaction has taken all its row locks, which is what
orders two transactions that wrote the same row. Following the Connection, and not a Session,
holds whoever runs the COMMIT.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count, groupby
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, Transaction, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DBAPIError, MissingGreenlet

from sa_outbox.capture.drafts import Sealed
from sa_outbox.errors import SchemaError, TransactionError
from sa_outbox.store.base import RelationalOutboxStore
from sa_outbox.store.rows import Flow

_INSERT_BATCH = 5000

next_position = count().__next__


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
    position: int = field(default_factory=next_position)
    """Its place in the order of writing. An event takes one when recorded, before it is added."""
    savepoints: tuple[str, ...] = ()
    live: bool = True
    """False once it is written or rolled back."""
    written: bool = False
    in_open_session: bool = False
    woken_by_session: bool = False


class _Stage(Enum):
    """Stands in for the entries of a transaction once they have been written."""

    COMMITTING = auto()
    PREPARED = auto()


_entries: WeakKeyDictionary[Transaction, list[Entry] | _Stage] = WeakKeyDictionary()


def watch(engine: Engine) -> None:
    """Follow the transactions of this engine's connections."""
    while hasattr(engine, "_proxied"):  # a copy with options, which hears its original's listeners
        engine = engine._proxied
    if not event.contains(engine, "commit", _on_commit):
        event.listen(engine, "rollback_savepoint", _on_rollback_savepoint)
        event.listen(engine, "handle_error", _on_error)
        event.listen(engine, "prepare_twophase", _on_prepare)
        event.listen(engine, "commit_twophase", _on_commit)
        event.listen(engine, "commit", _on_commit)


def refuse_autocommit(autocommits: bool) -> None:
    if autocommits:
        raise TransactionError(
            "this connection is in AUTOCOMMIT, so nothing can commit together with your rows: "
            "use a session or connection that has a real transaction"
        )


def require_transaction(connection: Connection, store: RelationalOutboxStore) -> Transaction:
    """The connection's transaction, which is begun if need be, and can be rolled back."""
    refuse_autocommit(connection._is_autocommit_isolation())
    transaction = connection.get_transaction() or _begin(connection)
    if not transaction.is_valid:
        raise TransactionError("this transaction has failed: roll it back first")
    refuse_autocommit(store.autocommits(connection))
    return transaction


def add(connection: Connection, entry: Entry) -> None:
    """Tie an entry to the connection's transaction and savepoints."""
    entries = _entries.setdefault(require_transaction(connection, entry.destination.store), [])
    if entries is _Stage.COMMITTING:  # from a "commit" listener that runs after ours
        _write_or_undo(connection, [entry])
        return
    if entries is _Stage.PREPARED:
        raise TransactionError("this two-phase transaction is prepared: enqueue before prepare()")
    nested = connection.get_nested_transaction()
    while nested is not None:
        entry.savepoints += (nested._savepoint,)
        nested = nested._previous_nested
    entries.append(entry)


def pending(connection: Connection) -> list[Entry]:
    """What a commit would write now."""
    return sorted([e for e in _entries_of(connection) if e.live], key=attrgetter("position"))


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


def _entries_of(connection: Connection) -> list[Entry]:
    transaction = connection.get_transaction()
    entries = _entries.get(transaction) if transaction else None
    return entries if isinstance(entries, list) else []


def _close(connection: Connection, stage: _Stage) -> list[Entry]:
    entries = pending(connection)
    if transaction := connection.get_transaction():
        _entries[transaction] = stage
    return entries


def _on_commit(connection: Connection, *_: object) -> None:
    if entries := _close(connection, _Stage.COMMITTING):
        _write_or_undo(connection, entries)


def _on_prepare(connection: Connection, _xid: object) -> None:
    # The transaction stays active if this fails, and must not be committed without its messages.
    try:
        write(connection, _close(connection, _Stage.PREPARED))
    except BaseException:
        connection.invalidate()
        raise


def _write_or_undo(connection: Connection, entries: list[Entry]) -> None:
    try:
        write(connection, entries)
    except BaseException:
        # After a failed commit SQLAlchemy sends no ROLLBACK, and the connection's next user
        # would commit the caller's rows without their messages.
        if not connection.invalidated:
            try:
                connection.dialect.do_rollback(connection.connection)
            except Exception:  # as in a two-phase transaction
                connection.invalidate()
        raise


def _on_error(context: ExceptionContext) -> None:
    """A server may undo the caller's rows by itself, and the caller swallow that and commit."""
    error = context.sqlalchemy_exception
    if context.connection is not None and isinstance(error, DBAPIError):
        entries = _entries_of(context.connection)
        if entries and entries[0].destination.store.ends_transaction(error):
            while entries:
                entries.pop().live = False


def _on_rollback_savepoint(connection: Connection, name: str, _context: None) -> None:
    entries = _entries_of(connection)
    while entries and name in entries[-1].savepoints:
        entries.pop().live = False
