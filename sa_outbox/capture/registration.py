"""Which sessions an outbox accepts, and which of their binds is its database."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias
from uuid import uuid4
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.ext.asyncio import (
    AsyncConnection,
    AsyncSession,
    async_scoped_session,
    async_session,
    async_sessionmaker,
)
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from sa_outbox.capture import ledger, sessions
from sa_outbox.errors import ConfigurationError, TransactionError
from sa_outbox.store.base import RelationalOutboxStore
from sa_outbox.store.registry import store_class

AnySession: TypeAlias = "Session | AsyncSession | scoped_session[Any] | async_scoped_session[Any]"
SessionSource: TypeAlias = (
    "AnySession | sessionmaker[Any] | async_sessionmaker[Any] | type[Session | AsyncSession]"
)
Writer: TypeAlias = "AnySession | Connection | AsyncConnection"


def unwrap(writer: Writer) -> Session | Connection:
    """The synchronous Session or Connection behind whatever the caller writes with."""
    found: object = (
        writer() if isinstance(writer, scoped_session | async_scoped_session) else writer
    )
    if isinstance(found, AsyncSession):
        return found.sync_session
    if isinstance(found, AsyncConnection):
        found = found.sync_connection
    if isinstance(found, Session | Connection):
        return found
    raise TransactionError(
        f"expected the Session or Connection that writes your rows, not {type(writer).__name__}"
    )


class Registration:
    """The sessions of one outbox."""

    def __init__(self) -> None:
        self._classes: WeakSet[type] = WeakSet()
        # In `Session.info`, for sessions that have no class of their own.
        self._mark = f"sa_outbox.registered.{uuid4().hex}"

    def add(self, source: SessionSource) -> None:
        if isinstance(source, scoped_session | async_scoped_session):
            with suppress(RuntimeError):  # no scope: outside a task or Flask's application context
                if source.registry.has():
                    self.add(source())
            source = source.session_factory
        if isinstance(source, sessionmaker):
            self._classes.add(source.class_)
        elif isinstance(source, async_sessionmaker):
            source.configure(info={**(source.kw.get("info") or {}), self._mark: True})
        elif isinstance(source, Session | AsyncSession):
            source.info[self._mark] = True
        elif isinstance(source, type) and issubclass(source, Session | AsyncSession):
            self._classes.add(source)
        else:
            raise ConfigurationError(
                "register() takes a sessionmaker, async_sessionmaker, scoped session, Session "
                f"class or session (with Flask-SQLAlchemy, db.session), not {type(source).__name__}"
            )
        sessions.listen()

    def __contains__(self, session: Session) -> bool:
        classes = self._classes
        return (
            type(session) in classes
            or self._mark in session.info
            or any(base in classes for base in type(session).__mro__)
            or any(base in classes for base in type(async_session(session)).__mro__)
        )


class Home:
    """An outbox's database, by whichever engine it is reached."""

    def __init__(self, engine: Engine, store: RelationalOutboxStore) -> None:
        self._engine, self._store = engine, store
        self._verdicts: WeakKeyDictionary[Engine, bool] = WeakKeyDictionary()
        self.is_reached_by(engine)

    def is_reached_by(self, engine: Engine) -> bool:
        if (verdict := self._verdicts.get(engine)) is None:
            verdict = engine.pool is self._engine.pool or (
                store_class(engine.dialect.name) is store_class(self._engine.dialect.name)
                and self._store.address(engine.url) == self._store.address(self._engine.url)
            )
            if verdict:
                ledger.watch(engine)
            self._verdicts[engine] = verdict
        return verdict

    def find_bind(self, writer: Session | Connection) -> Engine | Connection | None:
        for bind in self._binds(writer):
            if self.is_reached_by(bind.engine):
                return bind
        return None

    def bind_of(self, writer: Session | Connection) -> Engine | Connection:
        if (bind := self.find_bind(writer)) is not None:
            return bind
        found = next((repr(b.engine.url.set(query={})) for b in self._binds(writer)), "no engine")
        raise TransactionError(
            f"this {type(writer).__name__} writes to {found}, but the outbox is in "
            f"{self._engine.url.set(query={})!r}, so one transaction cannot cover both: "
            "give the outbox the engine that your session uses"
        )

    def _binds(self, writer: Session | Connection) -> Iterator[Engine | Connection]:
        if isinstance(writer, Connection):
            yield writer
            return
        try:
            # The clause tells a session that routes reads to replicas that this is a write.
            default = writer.get_bind(clause=self._store.inserting())
        except UnboundExecutionError:
            pass
        else:
            yield default
        for name in ("binds", "_Session__binds"):  # in SQLAlchemy 2.1, and in 2.0
            yield from getattr(writer, name, {}).values()
        if (transaction := writer.get_transaction()) is not None:
            yield from list(transaction._connections)
