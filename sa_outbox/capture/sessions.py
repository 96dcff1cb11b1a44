"""Ties a Session's messages to its connection, and drops them when the Session rolls back.

The listeners are on the Session class, once for the process, and act only on sessions that have
enqueued.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util.concurrency import in_greenlet

from sa_outbox.capture import ledger
from sa_outbox.capture.ledger import Destination, Entry
from sa_outbox.errors import TransactionError
from sa_outbox.store.rows import Flow

# An attribute of the root SessionTransaction, as `Session.info` is the application's to clear.
_KEY = "_sa_outbox"


class _Scoped(NamedTuple):
    entry: Entry
    savepoints: list[SessionTransaction]
    outlives_close: bool


@dataclass(slots=True)
class _State:
    """What one root SessionTransaction has enqueued."""

    entries: list[_Scoped] = field(default_factory=list)
    unattached: list[tuple[Engine | Connection, Entry]] = field(default_factory=list)
    """From an AsyncSession with no connection yet, which `enqueue` cannot wait for."""
    committed: SessionTransaction | None = None
    held: bool = False


def listen() -> None:
    if not event.contains(Session, "after_transaction_end", _after_transaction_end):
        # First in line, so that a listener of the application that raises hides nothing from us.
        event.listen(Session, "after_begin", _after_begin, insert=True)
        event.listen(Session, "before_commit", _before_commit, insert=True)
        event.listen(Session, "after_commit", _after_commit, insert=True)
        event.listen(Session, "after_rollback", _after_rollback, insert=True)
        event.listen(Session, "after_transaction_end", _after_transaction_end, insert=True)


def require_transaction(session: Session) -> SessionTransaction:
    """The session's root transaction, which is begun if need be, and can still take writes."""
    if not session.is_active:
        raise TransactionError(
            "this session's transaction takes no writes now (this is after_commit or after_begin, "
            "or a flush has failed): do this before the commit, or roll back first"
        )
    return session.get_transaction() or session._autobegin_t()


def is_untouched(session: Session, bind: Engine | Connection) -> bool:
    """Whether the next statement on this bind would be the first of its transaction."""
    root = session.get_transaction()
    return (
        isinstance(bind, Engine)
        and not (root and bind in root._connections)
        and not session.in_nested_transaction()
        and all(listener is _after_begin for listener in session.dispatch.after_begin)
    )


@contextmanager
def held(session: Session) -> Iterator[None]:
    """Refuse to commit the session's transaction inside this block."""
    listen()
    state = vars(require_transaction(session)).setdefault(_KEY, _State())
    state.held = True
    try:
        yield
    finally:
        state.held = False


def add(session: Session, bind: Engine | Connection, entry: Entry) -> None:
    """Make an entry part of the session's transaction."""
    root = require_transaction(session)
    if bind not in root._connections and (not bind.dialect.is_async or in_greenlet()):
        session.connection({"bind": bind})
    joined = root._connections.get(bind)
    entry.in_open_session = True
    entry.woken_by_session = isinstance(bind, Engine)
    state = vars(root).get(_KEY) or vars(root).setdefault(_KEY, _State())
    if joined is not None:
        connection, _, session_commits, _ = joined
        ledger.add(connection, entry)
    elif isinstance(bind, Connection) and bind.in_transaction():
        mode = session.join_transaction_mode
        plain = mode == "conditional_savepoint" and not bind.in_nested_transaction()
        session_commits = not (plain or mode == "rollback_only")
        ledger.add(bind, entry)
    else:
        level = bind.get_execution_options().get("isolation_level")
        ledger.refuse_autocommit(
            (level or bind.dialect._on_connect_isolation_level) == "AUTOCOMMIT"
        )
        session_commits = True
        state.unattached.append((bind, entry))
    savepoints = []
    scope = session.get_nested_transaction()
    while scope is not None and scope is not root:
        savepoints.append(scope)
        scope = scope.parent
    state.entries.append(_Scoped(entry, savepoints, outlives_close=not session_commits))


def _state_of(session: Session) -> _State | None:
    return getattr(session.get_transaction(), _KEY, None)


def _after_begin(session: Session, _scope: object, connection: Connection) -> None:
    if (state := _state_of(session)) and state.unattached:
        waiting = []
        for bind, entry in state.unattached:
            if bind is not connection and bind is not connection.engine:
                waiting.append((bind, entry))
            elif entry.live:
                ledger.add(connection, entry)
        state.unattached = waiting


def _before_commit(session: Session) -> None:
    if not (state := _state_of(session)):
        return
    if state.held and not session.in_nested_transaction():
        raise TransactionError(
            "this session commits when its handler returns, together with the inbox marker: "
            "remove the handler's commit(), or call flush()"
        )
    if state.unattached:
        for bind in {bind for bind, entry in state.unattached if entry.live}:
            # An earlier try to attach may have been refused; it must not pass in silence now.
            _after_begin(session, None, session.connection({"bind": bind}))


def _innermost(session: Session) -> SessionTransaction | None:
    return session.get_nested_transaction() or session.get_transaction()


def _after_commit(session: Session) -> None:
    if state := _state_of(session):
        state.committed = _innermost(session)


def _after_rollback(session: Session) -> None:
    if (state := _state_of(session)) and (scope := _innermost(session)):
        _drop(state, scope)


def _after_transaction_end(session: Session, scope: SessionTransaction) -> None:
    if scope.parent is not None:
        if scope.nested and (state := _state_of(session)) and state.committed is not scope:
            _drop(state, scope)
        return
    if not (state := vars(scope).pop(_KEY, None)):
        return
    flows: dict[Destination, set[Flow]] = {}
    for entry, _, outlives_close in state.entries:
        entry.in_open_session = False
        if state.committed is not scope and not outlives_close:
            _undo(entry)
        if entry.written and entry.woken_by_session:
            flows.setdefault(entry.destination, set()).update(m.flow for m in entry.messages)
    for destination, committed in flows.items():
        destination.wake(committed)


def _drop(state: _State, scope: SessionTransaction) -> None:
    entries = state.entries
    while entries and (not scope.nested or scope in entries[-1].savepoints):
        _undo(entries.pop().entry)


def _undo(entry: Entry) -> None:
    entry.live = False
    if entry.woken_by_session:  # so if it is written, the session's own COMMIT has failed
        entry.written = False
