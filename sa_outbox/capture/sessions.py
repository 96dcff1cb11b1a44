"""Ties a Session's messages to its connection, and drops them when the Session rolls back.

The listeners are on the Session class, once for the process, and act only on sessions that have
enqueued.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util.concurrency import in_greenlet

from sa_outbox.capture import ledger
from sa_outbox.capture.ledger import Destination, Entry
from sa_outbox.errors import TransactionError
from sa_outbox.store.rows import Flow

_KEY = "sa_outbox.transaction"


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


def listen() -> None:
    if not event.contains(Session, "after_transaction_end", _after_transaction_end):
        event.listen(Session, "after_begin", _after_begin)
        event.listen(Session, "before_commit", _before_commit)
        event.listen(Session, "after_commit", _after_commit)
        event.listen(Session, "after_rollback", _after_rollback)
        event.listen(Session, "after_transaction_end", _after_transaction_end)


def add(session: Session, bind: Engine | Connection, entry: Entry) -> None:
    """Make an entry part of the session's transaction, beginning one if need be."""
    if not session.is_active:
        raise TransactionError(
            "this session's transaction is over (this is after_commit, or a flush has failed), "
            "so a message could not be part of it: enqueue before the commit, or roll back first"
        )
    root = session.get_transaction() or session._autobegin_t()
    if bind not in root._connections and (not bind.dialect.is_async or in_greenlet()):
        session.connection({"bind": bind})
    joined = root._connections.get(bind)
    entry.in_open_session = True
    entry.woken_by_session = isinstance(bind, Engine)
    state = session.info.get(_KEY) or session.info.setdefault(_KEY, _State())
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


def _after_begin(session: Session, _scope: object, connection: Connection) -> None:
    if (state := session.info.get(_KEY)) and state.unattached:
        waiting = []
        for bind, entry in state.unattached:
            if bind is not connection and bind is not connection.engine:
                waiting.append((bind, entry))
            elif entry.live:
                ledger.add(connection, entry)
        state.unattached = waiting


def _before_commit(session: Session) -> None:
    if (state := session.info.get(_KEY)) and state.unattached:
        for bind in {bind for bind, entry in state.unattached if entry.live}:
            # An earlier try to attach may have been refused; it must not pass in silence now.
            _after_begin(session, None, session.connection({"bind": bind}))


def _innermost(session: Session) -> SessionTransaction | None:
    return session.get_nested_transaction() or session.get_transaction()


def _after_commit(session: Session) -> None:
    if state := session.info.get(_KEY):
        state.committed = _innermost(session)


def _after_rollback(session: Session) -> None:
    if (state := session.info.get(_KEY)) and (scope := _innermost(session)):
        _drop(state, scope)


def _after_transaction_end(session: Session, scope: SessionTransaction) -> None:
    if not (state := session.info.get(_KEY)):
        return
    if scope.parent is not None:
        if scope.nested and state.committed is not scope:
            _drop(state, scope)
        return
    del session.info[_KEY]
    flows: dict[Destination, set[Flow]] = {}
    for entry, _, outlives_close in state.entries:
        entry.in_open_session = False
        if state.committed is not scope and not outlives_close:
            entry.live = False
        if entry.written and entry.woken_by_session:
            flows.setdefault(entry.destination, set()).update(m.flow for m in entry.messages)
    for destination, committed in flows.items():
        destination.wake(committed)


def _drop(state: _State, scope: SessionTransaction) -> None:
    entries = state.entries
    while entries and (not scope.nested or scope in entries[-1].savepoints):
        entries.pop().entry.live = False
