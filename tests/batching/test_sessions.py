import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import event, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from sa_outbox import AsyncOutbox, Outbox
from sa_outbox.batching import Batcher, InvalidResults
from sa_outbox.errors import ConfigurationError


class Base(DeclarativeBase):
    pass


class Ticket(Base):
    __tablename__ = "tickets"
    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


class Shop:
    """Sells tickets: a row and a message each."""

    def __init__(self, outbox, sessions):
        self.outbox, self.sessions, self.announced = outbox, sessions, []
        outbox.register(sessions)
        outbox.handler("tickets.sold")(lambda message: self.announced.append(message.payload))

    def sell(self, numbers, session):
        tickets = [Ticket(number=number) for number in numbers]
        session.add_all(tickets)
        for number in numbers:
            self.outbox.enqueue(session, "tickets.sold", number)
        return tickets

    async def sold(self):
        async with self.sessions() as session:
            return sorted(await session.scalars(select(Ticket.number)))


@pytest.fixture
async def shop(async_engine):
    async with async_engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    return Shop(AsyncOutbox(async_engine), async_sessionmaker(async_engine))


async def test_callers_are_answered_after_the_one_commit_of_their_batch(shop):
    commits = []

    async def sell(numbers, session):
        event.listen(session.sync_session, "after_commit", lambda _: commits.append(numbers))
        return shop.sell(numbers, session)

    async def buy(number):
        ticket = await batcher.submit(number)
        assert any(number in batch for batch in commits)
        assert ticket.number in await shop.sold()

    async with Batcher(sell, session_factory=shop.sessions, batch_size=3) as batcher:
        await asyncio.gather(*map(buy, range(5)))
    assert commits == [[0, 1, 2], [3, 4]]
    await shop.outbox.drain()
    assert sorted(shop.announced) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("fault", [KeyError, InvalidResults, IntegrityError])
async def test_a_failed_batch_leaves_no_row_and_no_message(shop, fault):
    async def sell(numbers, session):
        tickets = shop.sell(numbers, session)
        await session.flush()
        if 3 not in numbers:
            return tickets
        if fault is KeyError:
            raise KeyError
        if fault is InvalidResults:
            return tickets[1:]
        session.add(Ticket(number=0))  # Sold by the first batch, which only the commit finds.
        return tickets

    async with Batcher(sell, session_factory=shop.sessions, batch_size=2) as batcher:
        outcomes = await asyncio.gather(*map(batcher.submit, range(6)), return_exceptions=True)
    assert [type(each) for each in outcomes] == [Ticket, Ticket, fault, fault, Ticket, Ticket]
    await shop.outbox.drain()
    assert await shop.sold() == sorted(shop.announced) == [0, 1, 4, 5]


async def test_an_item_that_fails_in_a_savepoint_fails_alone(shop):
    async def sell_one(number, session):
        try:
            async with session.begin_nested():
                shop.sell([number], session)
        except IntegrityError as error:
            return error
        return number

    async def sell(numbers, session):
        return [await sell_one(number, session) for number in numbers]

    async with Batcher(sell, session_factory=shop.sessions) as batcher:
        await batcher.submit(2)
        outcomes = await asyncio.gather(*map(batcher.submit, [1, 2, 3]), return_exceptions=True)
    assert [type(each) for each in outcomes] == [int, IntegrityError, int]
    await shop.outbox.drain()
    assert await shop.sold() == sorted(shop.announced) == [1, 2, 3]


def test_threads_share_transactions_of_a_sync_session(engine):
    shop = Shop(Outbox(engine), sessionmaker(engine))
    Base.metadata.create_all(engine)

    def buy(number):
        ticket = batcher.submit(number)
        with shop.sessions() as session:
            return session.get_one(Ticket, ticket.number).number

    batcher = Batcher(shop.sell, session_factory=shop.sessions, concurrency=2)
    with batcher, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(buy, range(40))) == list(range(40))
    shop.outbox.drain()
    assert sorted(shop.announced) == list(range(40))


def test_the_session_factory_must_match_the_handler():
    async def handle(items, session): ...

    for handler, factory in [(handle, sessionmaker()), (print, async_sessionmaker())]:
        with pytest.raises(ConfigurationError, match="async_sessionmaker for an `async def`"):
            Batcher(handler, session_factory=factory)
