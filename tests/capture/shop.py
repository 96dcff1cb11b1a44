"""A small application on any driver, so that one test body serves sync and async."""

import inspect
import json
from contextlib import asynccontextmanager

import pytest
from sqlalchemy import delete, select
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from sa_outbox import AsyncOutbox, Outbox

on_sqlite = pytest.mark.databases("sqlite")
on_postgres = pytest.mark.databases("postgres")
on_servers = pytest.mark.databases("postgres", "mysql", "mariadb")


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    total: Mapped[int] = mapped_column(default=0)


async def do(result):
    return await result if inspect.isawaitable(result) else result


@asynccontextmanager
async def using(context):
    if hasattr(context, "__aenter__"):
        async with context as value:
            yield value
    else:
        with context as value:
            yield value


def inner(thing):
    """The synchronous object inside a session, connection or engine, which takes listeners."""
    names = ("sync_session", "sync_connection", "sync_engine")
    return next((getattr(thing, name) for name in names if hasattr(thing, name)), thing)


class Shop:
    def __init__(self, database, reader, is_async, driver=None, **options):
        self.database, self.reader, self.is_async = database, reader, is_async
        self.driver = driver or (database.async_drivers if is_async else database.drivers)[0]
        self.engine = self.new_engine(**options)
        self.outbox = self.new_outbox(self.engine)
        self.Session = self.sessionmaker(self.engine)
        self.session_class = AsyncSession if is_async else Session

    def new_engine(self, **options):
        make = self.database.async_engine if self.is_async else self.database.engine
        return make(self.driver, **options)

    def new_outbox(self, engine, **options):
        return (AsyncOutbox if self.is_async else Outbox)(engine, **options)

    def sessionmaker(self, *bind, **options):
        factory = (async_sessionmaker if self.is_async else sessionmaker)(*bind, **options)
        self.outbox.register(factory)
        return factory

    def place(self, session, number):
        session.add(Order(id=number))
        return self.outbox.enqueue(session, "orders.placed", number)

    def reading(self):
        """A connection that does not wait for SQLite's write lock."""
        return self.reader.connect().execution_options(isolation_level="AUTOCOMMIT")

    def rows(self, *columns):
        with self.reading() as connection:
            messages = self.outbox.store.tables.messages
            return connection.execute(select(*messages.c[columns]).order_by(messages.c.seq)).all()

    def sent(self):
        return [json.loads(row.body) for row in self.rows("body")]

    def orders(self):
        with self.reading() as connection:
            return list(connection.scalars(select(Order.id).order_by(Order.id)))

    def expect(self, *numbers):
        assert (self.orders(), self.sent()) == (sorted(numbers), list(numbers)), self.driver

    def empty(self, metadata=Base.metadata):
        with self.reader.begin() as connection:
            for table in (*reversed(metadata.sorted_tables), self.outbox.store.tables.messages):
                connection.execute(delete(table))


@pytest.fixture
async def open_shop(database, engine):
    Base.metadata.create_all(engine)
    shops = []

    def open_(*arguments, **options):
        shops.append(Shop(database, engine, *arguments, **options))
        return shops[-1]

    yield open_
    for each in shops:
        await do(each.engine.dispose())


@pytest.fixture(params=["sync", "async"])
def shop(request, open_shop):
    return open_shop(request.param == "async")


@pytest.fixture
def shops(database, open_shop):
    """One for each driver, on the same tables."""
    kinds = ((False, database.drivers), (True, database.async_drivers))
    return [open_shop(is_async, driver) for is_async, drivers in kinds for driver in drivers]
