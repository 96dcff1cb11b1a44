"""The base class of every store: what a dialect supplies, and the set-based operations on it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar, cast

from sqlalchemy import (
    URL,
    Alias,
    BigInteger,
    ColumnElement,
    Connection,
    CursorResult,
    Delete,
    Executable,
    FromClause,
    Index,
    Insert,
    Integer,
    LargeBinary,
    Select,
    Table,
    Update,
    bindparam,
    case,
    delete,
    exists,
    func,
    insert,
    literal_column,
    select,
    true,
    update,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.types import TypeEngine

from sa_outbox.errors import ConfigurationError, SchemaError, TransactionError
from sa_outbox.store.notifications import Notifications
from sa_outbox.store.tables import Tables

T = TypeVar("T")
Query: TypeAlias = "Select[*tuple[Any, ...]]"
Rows: TypeAlias = Sequence[Sequence[Any]]
Statement = TypeVar("Statement", Query, Update, Delete)
Builder = TypeVar("Builder", bound=Callable[..., Any])

INLINE_BYTES = 4096
"""A fetch leaves out larger bodies, so that it cannot exhaust memory."""

FROZEN_AFTER = 10
"""Seconds after which the server should end a relay's idle transaction and free its locks."""

UNMAPPED: Any = {"schema_translate_map": None}
"""A tenant's schema map must not move messages to where no relay reads."""

_PREFIX = r"[a-z_][a-z0-9_]{0,39}"
_NEXT = "\x01"  # no name holds a NUL, so one with this appended sorts right after it
_WINDOW = 32


class Fetch(NamedTuple):
    """A request for the oldest `limit` messages of one fairness key that follow `after_seq`."""

    state: int
    topic: str
    fairness_key: str
    after_seq: int
    limit: int

    def parameters(self) -> dict[str, Any]:
        # An UPDATE in the same statement would assign a parameter that has a column's name.
        return {f"fetch_{name}": value for name, value in self._asdict().items()}


class Front(NamedTuple):
    """The oldest message of one fairness key, in the order of the queue index."""

    state: int
    topic: str
    fairness_key: str
    seq: int
    weight: int
    crowded: bool = False
    """Whether the topic has further fairness keys in this state; only `queues` tells."""


class Terms(NamedTuple):
    """Of a lease taken by a fetch."""

    held: int
    span: int
    in_place: bool
    crashes_below: int


def check_names(schema: str | None, table_prefix: str) -> None:
    if not isinstance(table_prefix, str) or not re.fullmatch(_PREFIX, table_prefix):
        raise ConfigurationError(
            f"table_prefix {table_prefix!r} must be a lower-case identifier of up to 40 "
            "characters, such as 'outbox_'"
        )
    if schema is not None and not (isinstance(schema, str) and schema):
        raise ConfigurationError(f"schema must be a name, or None for the default, not {schema!r}")


def built_once(build: Builder) -> Builder:
    """Keep a statement on its store: building one costs more than running it."""

    @wraps(build)
    def cached(store: "RelationalOutboxStore", *arguments: Hashable) -> Any:
        key = (build, arguments)
        if key not in store.statements:
            store.statements[key] = build(store, *arguments)
        return store.statements[key]

    return cast(Builder, cached)


class RelationalOutboxStore(ABC):
    """The SQL of one outbox on one kind of database.

    A store is synchronous and keeps no connection. Register a subclass under its SQLAlchemy
    dialect name in the `sa_outbox.stores` entry-point group.
    """

    clock_sql: ClassVar[str]
    """SQL for the database's time, as whole microseconds since 1970 in UTC."""
    default_port: ClassVar[int | None] = None
    chunk_size: ClassVar[int] = 1000
    """The most values in one IN list."""
    fetches_per_claim: ClassVar[int] = 64
    """The most fetches in one claim; each is a statement unless `fetch_locked` joins them."""
    single_writer: ClassVar[bool] = False
    """Whether any write shuts out all other writers."""
    can_fetch_leasing: ClassVar[bool] = False
    table_options: ClassVar[Mapping[str, Any]] = {}
    serial_options: ClassVar[Mapping[str, Any]] = {}
    """Table options that keep `serial_type` from reusing a value."""
    notifications: Notifications | None = None
    """How to wake relays in other processes, where the database can."""

    def __init__(self, *, schema: str | None = None, table_prefix: str = "outbox_") -> None:
        check_names(schema, table_prefix)
        self.schema = schema
        self.table_prefix = table_prefix
        self.statements: dict[Hashable, Any] = {}
        self.tables = Tables(self)
        self.clock: ColumnElement[int] = literal_column(f"({self.clock_sql})", BigInteger)

    # What every dialect supplies

    @abstractmethod
    def text_type(self, length: int) -> TypeEngine[str]:
        """A type for `length` bytes of UTF-8 that compares and sorts byte by byte."""

    @abstractmethod
    def locking(self, query: Query, table: FromClause, *, skip: bool) -> Query:
        """Make the query lock its rows of `table`; with `skip`, pass over locked ones."""

    @abstractmethod
    def insert_missing(
        self, connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]
    ) -> None:
        """Insert the rows whose primary key is free, waiting on uncommitted rivals."""

    @abstractmethod
    def migration_lock(self, connection: Connection) -> AbstractContextManager[None]:
        """Shut out other migrators, until the block ends or the process dies."""

    @abstractmethod
    def is_transient(self, error: DBAPIError) -> bool:
        """Whether running the transaction again may succeed: a deadlock or a lock timeout."""

    @abstractmethod
    def is_missing_schema(self, error: DBAPIError) -> bool:
        """Whether the error says that a table or column does not exist."""

    @abstractmethod
    def check_server(self, connection: Connection) -> None:
        """Raise `SchemaError` if the server is too old."""

    # What a dialect may change

    def bytes_type(self) -> TypeEngine[bytes]:
        return LargeBinary()

    def serial_type(self) -> TypeEngine[int]:
        return BigInteger()

    def partial_index(self, where: str) -> Mapping[str, Any]:
        """Index options that leave out the rows for which `where` is false, if there are any."""
        return {}

    def byte_length(self, column: ColumnElement[bytes]) -> ColumnElement[int]:
        return func.length(column, type_=BigInteger)

    def among(self, column: ColumnElement[Any], name: str) -> ColumnElement[bool]:
        """A test against the list that is bound as `name`."""
        return column.in_(bindparam(name, expanding=True))

    def by_seq(self, statement: Statement) -> Statement:
        """Narrow a statement to the messages whose `seq` is among `keys`."""
        return statement.where(self.among(self.tables.messages.c.seq, "keys"))

    def bind_keys(self, statement: Executable, keys: list[Any]) -> dict[str, Any]:
        """The parameters that stand for one chunk of keys."""
        return {"keys": keys}

    def pinned(self, statement: Statement, table: Table | Alias, index: Index | None) -> Statement:
        """Make the statement use this index (None: the primary key), whatever the statistics."""
        return statement

    def beyond(
        self, columns: Sequence[ColumnElement[Any]], values: Sequence[ColumnElement[Any]]
    ) -> ColumnElement[bool]:
        """Whether the columns sort after the values, in a form that seeks in their index."""
        after = columns[-1] > values[-1]
        for column, value in zip(columns[-2::-1], values[-2::-1], strict=True):
            after = (column > value) | ((column == value) & after)
        return after

    def keyed(self, column: ColumnElement[Any], value: Any) -> ColumnElement[bool]:
        """Equality, in a form that makes `ORDER BY column, seq` use that column's index."""
        equal: ColumnElement[bool] = column == value
        return equal

    def isolate(self, connection: Connection) -> None:
        """Set the isolation level that the outbox's transactions rely on."""
        connection.execution_options(isolation_level="READ COMMITTED")

    def adopt(self, connection: Connection) -> None:  # noqa: B027
        """Set up a connection that the application will never use."""

    def begin(self, connection: Connection, *, writes: bool, durable: bool) -> None:  # noqa: B027
        """Set up one of the outbox's transactions. One not `durable` may be lost in a crash."""

    def needs_begin(self, connection: Connection) -> bool:
        """Whether even a single statement relies on what `begin` sets up."""
        return True

    def churn_sql(self, table: str) -> Sequence[str]:
        """DDL that suits a table, named as in SQL, to rows that live for moments."""
        return ()

    def warnings(self, connection: Connection, old_after: float) -> list[str]:
        """What `doctor` should report, such as a transaction open for `old_after` seconds."""
        return []

    def ends_transaction(self, error: DBAPIError) -> bool:
        """Whether the server undid the whole transaction, and lets the connection go on."""
        return False

    def autocommits(self, connection: Connection) -> bool:
        """Whether the driver commits each statement by itself."""
        driver = connection.connection.dbapi_connection
        assert driver is not None
        return connection.dialect.detect_autocommit_setting(driver)

    def address(self, url: URL) -> Hashable:
        """What two URLs have in common when they name the same database."""
        host = url.host or url.query.get("host") or url.query.get("odbc_connect")
        local = host in (None, "localhost", "127.0.0.1", "::1")
        port = str(url.port or url.query.get("port") or self.default_port)
        return ("localhost" if local else host, port, url.database)

    def is_private(self, url: URL) -> bool:
        """Whether the URL names a database that only one connection can see."""
        return False

    def rows(self, result: CursorResult[Any]) -> Sequence[Any]:
        """A large result's rows, to be read by position only."""
        return result.all()

    def fetch_locked(self, connection: Connection, fetches: Sequence[Fetch]) -> list[Rows]:
        """For each fetch, rows that begin with the columns of `fetch_query`."""
        query = self.single_fetch()
        return [self.rows(connection.execute(query, fetch.parameters())) for fetch in fetches]

    def fetch_leasing(
        self, connection: Connection, fetches: Sequence[Fetch], terms: Terms
    ) -> list[Rows]:
        """Fetch and lease in one statement, which needs no transaction.

        It leases the rows with no ordering key, few enough crashes and an inline body. It is
        optional, and called only where `can_fetch_leasing` is set.
        """
        raise NotImplementedError

    def queues(self, connection: Connection, lowest: int, highest: int) -> list[Front]:
        """The first front of each topic in each of these states, hopping over all the rest."""
        found: dict[tuple[int, str], Front] = {}
        position = (lowest, "", "")
        while window := self._seek(connection, position, highest):
            for front in window:
                first = found.setdefault(front[:2], front)
                if first.fairness_key != front.fairness_key and not first.crowded:
                    found[front[:2]] = first._replace(crowded=True)
            if len(window) < _WINDOW:
                break
            last = found[window[-1][:2]]
            next_key = (last.state, last.topic, last.fairness_key + _NEXT)
            position = (last.state, last.topic + _NEXT, "") if last.crowded else next_key
        return list(found.values())

    def fronts(
        self, connection: Connection, state: int, topic: str, after: str | None, limit: int
    ) -> list[Front]:
        """The fronts of a topic's next fairness keys, hopping over the messages between."""
        found: dict[str, Front] = {}
        position = (state, topic, "" if after is None else after + _NEXT)
        while len(found) < limit:
            window = [f for f in self._seek(connection, position, state) if f.topic == topic]
            for front in window:
                found.setdefault(front.fairness_key, front)
            if len(window) < _WINDOW:
                break
            position = (state, topic, window[-1].fairness_key + _NEXT)
        return list(found.values())[:limit]

    # The same on every database

    def now(self, connection: Connection) -> int:
        return int(connection.execute(self._now()).scalar_one())

    def insert(self, connection: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
        """Write messages, which get their `seq` in this order."""
        connection.execute(self.inserting(), rows, execution_options=UNMAPPED)

    def fetch(self, connection: Connection, fetches: Sequence[Fetch]) -> list[Rows]:
        """Lock and return the messages for each fetch, passing over those that others hold."""
        self._require_transaction(connection)
        return self.fetch_locked(connection, fetches)

    def fetch_query(self, state: Any, topic: Any, fairness_key: Any, after_seq: Any) -> Query:
        """The locking query behind a fetch, without its limit."""
        messages, topics = self.tables.messages, self.tables.topics
        c, size = messages.c, self.byte_length(messages.c.body)
        query = (
            select(c.seq, c.id, c.weight, c.order_hash, c.envelope, c.attempts)
            .add_columns(self.crashes_by_now().label("crashes"), c.created_at, size.label("size"))
            .add_columns(case((size <= literal_column(str(INLINE_BYTES)), c.body)).label("body"))
            .where(c.state == state, c.topic == topic, self.unclaimed())
            # An equality here would let a planner walk the primary key past every held message.
            .where(self.beyond((c.fairness_key, c.seq), (fairness_key, after_seq)))
            .where(c.fairness_key <= fairness_key)
            .where(
                ~exists()
                .where(topics.c.topic == topic, topics.c.paused == true())
                .correlate_except(topics)
            )
            .order_by(c.fairness_key, c.seq)
        )
        pinned = self.pinned(query, messages, self.tables.queue_index)
        return self.locking(pinned, messages, skip=True)

    def unclaimed(self) -> ColumnElement[bool]:
        """Whether a row in a queue is free of a lease in place (see `moves.lease`)."""
        until = self.tables.messages.c.lease_until
        return until.is_(None) | (until <= self.clock)

    def crashes_by_now(self) -> ColumnElement[int]:
        """For an unclaimed row: its lost leases, counting one in place that has run out."""
        c = self.tables.messages.c
        return case((c.token.is_(None), c.crashes), else_=c.crashes + literal_column("1"))

    def lock(self, connection: Connection, locks: Iterable[int]) -> None:
        """Hold these rows of the locks table until the transaction ends."""
        if ids := sorted(set(locks)):
            self._require_transaction(connection)
            if len(self.select(connection, self._lock(), ids)) != len(ids):
                raise SchemaError(
                    f"rows are missing from {self.tables.locks.name}: run migrate() to restore "
                    "them, and leave that table out when emptying the database"
                )

    def select(
        self, connection: Connection, query: Query, keys: Sequence[Any], **parameters: Any
    ) -> list[Any]:
        """Run a query over a list of any length, which it binds as `keys`."""
        rows: list[Any] = []
        for chunk in self._chunks(keys):
            rows += connection.execute(query, self.bind_keys(query, chunk) | parameters).all()
        return rows

    def lookup(
        self, connection: Connection, query: Query, keys: Sequence[Any], **parameters: Any
    ) -> dict[Any, Any]:
        """`select` for two columns, as a dict."""
        found: dict[Any, Any] = {}
        for chunk in self._chunks(keys):
            found.update(
                self.rows(connection.execute(query, self.bind_keys(query, chunk) | parameters))
            )
        return found

    def change(
        self,
        connection: Connection,
        statement: Update | Delete,
        keys: Sequence[Any],
        **parameters: Any,
    ) -> int:
        """Run an UPDATE or DELETE over a list of any length; return how many rows it met."""
        return sum(
            connection.execute(statement, self.bind_keys(statement, chunk) | parameters).rowcount
            for chunk in self._chunks(keys)
        )

    @built_once
    def inserting(self) -> Insert:
        return insert(self.tables.messages).inline()

    def selecting(self, *columns: Any) -> Query:
        """A SELECT of the messages whose `seq` is among `keys`, for `select`."""
        messages = self.tables.messages
        query: Query = self.by_seq(select(*columns))
        return self.pinned(query, messages, None)

    def updating(self, **values: Any) -> Update:
        """An UPDATE of the messages whose `seq` is among `keys`, for `change`."""
        messages = self.tables.messages
        statement = self.by_seq(update(messages))
        return self.pinned(statement.values(values) if values else statement, messages, None)

    def deleting(self) -> Delete:
        """A DELETE of the messages whose `seq` is among `keys`, for `change`."""
        messages = self.tables.messages
        statement = self.by_seq(delete(messages))
        return self.pinned(statement, messages, None)

    def _chunks(self, keys: Sequence[T]) -> Iterator[list[T]]:
        chunks = -(-len(keys) // self.chunk_size)
        for n in range(chunks):
            yield list(keys[n * len(keys) // chunks : (n + 1) * len(keys) // chunks])

    def _require_transaction(self, connection: Connection) -> None:
        if not connection.in_transaction() or self.autocommits(connection):
            raise TransactionError(
                "row locks end with their transaction, and this connection is in none: "
                "call begin() on a connection that is not in AUTOCOMMIT"
            )

    def _seek(
        self, connection: Connection, position: tuple[int, str, str], highest: int
    ) -> list[Front]:
        values = dict(zip(Front._fields, position, strict=False), seq=0, highest=highest)
        return [Front(*row) for row in connection.execute(self._window(), values)]

    @built_once
    def _window(self) -> Query:
        messages, key = self.tables.messages, list(self.tables.queue_index.columns)
        query: Query = (
            select(*key, messages.c.weight)
            .where(self.beyond(key, [bindparam(column.name, type_=column.type) for column in key]))
            .where(messages.c.state <= bindparam("highest"), self.unclaimed())
            .order_by(*key)
            .limit(_WINDOW)
        )
        return self.pinned(query, messages, self.tables.queue_index)

    @built_once
    def single_fetch(self) -> Query:
        c = self.tables.messages.c
        return self.fetch_query(
            bindparam("fetch_state", type_=BigInteger),
            bindparam("fetch_topic", type_=c.topic.type),
            bindparam("fetch_fairness_key", type_=c.fairness_key.type),
            bindparam("fetch_after_seq", type_=BigInteger),
        ).limit(bindparam("fetch_limit", type_=Integer))

    @built_once
    def _now(self) -> Query:
        return select(self.clock)

    @built_once
    def _lock(self) -> Query:
        locks = self.tables.locks
        query: Query = select(locks.c.id).where(self.among(locks.c.id, "keys")).order_by(locks.c.id)
        return self.locking(self.pinned(query, locks, None), locks, skip=False)
