"""Random programs of writes, savepoints, commits and rollbacks: messages must equal the rows."""

import random
from contextlib import suppress
from itertools import count

import pytest
from sqlalchemy import insert
from sqlalchemy.exc import IntegrityError

from tests.capture.shop import Order, do, inner, using

MODES = ["conditional_savepoint", "create_savepoint", "rollback_only", "control_fully"]

# What SQLAlchemy says when a joined session ends the transaction under its connection.
pytestmark = pytest.mark.filterwarnings("ignore:.*transaction already deassociated")


class Abort(Exception):
    pass


class Program:
    def __init__(self, shop, seed, numbers):
        self.shop, self.random, self.numbers = shop, random.Random(seed), numbers

    async def run(self):
        if self.random.random() < 0.4:
            await self.session(self.shop.Session())
            return
        async with using(self.shop.engine.connect()) as connection:
            for _ in range(2):
                await do(connection.begin())
                await self.on_connection(connection)
                await do(self.random.choice([connection.commit] * 3 + [connection.rollback])())

    async def on_connection(self, connection, depth=0):
        for _ in range(self.random.randint(1, 3)):
            step = self.random.choice(["write", "session", "session", "savepoint"])
            if not connection.in_transaction():
                await do(connection.begin())
            if step == "write":
                self.shop.outbox.enqueue(connection, "orders.placed", number := next(self.numbers))
                await do(connection.execute(insert(Order).values(id=number)))
            elif step == "session":
                mode = self.random.choice(MODES)
                await self.session(self.shop.Session(bind=connection, join_transaction_mode=mode))
            elif depth < 2:
                savepoint = await do(connection.begin_nested())
                await self.on_connection(connection, depth + 1)
                if inner(connection).get_nested_transaction() and savepoint.is_active:
                    await do(self.random.choice([savepoint.commit, savepoint.rollback])())

    async def session(self, session):
        for _ in range(self.random.randint(1, 2)):
            await self.in_session(session)
            ending = self.random.choice([session.commit] * 3 + [session.rollback, session.close])
            if ending != session.commit and session.bind is not self.shop.engine:
                await do(session.flush())  # or the connection could commit a message with no row
            await do(ending())
        await do(session.close())

    async def in_session(self, session, depth=0):
        for _ in range(self.random.randint(1, 3)):
            step = self.random.choice(["write", "write", "flush", "savepoint", "savepoint"])
            if step == "write":
                self.shop.place(session, next(self.numbers))
            elif step == "flush":
                await do(session.flush())
            elif depth < 3:
                with suppress(Abort, IntegrityError):
                    async with using(session.begin_nested()):
                        await self.in_session(session, depth + 1)
                        await self.maybe_fail(session)

    async def maybe_fail(self, session):
        roll = self.random.random()
        if roll < 0.3:
            raise Abort
        if roll < 0.45:
            number = next(self.numbers)
            await do(session.execute(insert(Order).values(id=number)))
            self.shop.place(session, number)  # fails in the savepoint's last flush


async def test_messages_match_the_rows_on_every_driver(shops):
    for index, shop in enumerate(shops):
        numbers = count()
        for seed in range(index * 1000, index * 1000 + 12):
            await Program(shop, seed, numbers).run()
            assert shop.sent() == shop.orders(), f"{shop.driver}, seed {seed}"
        assert 0 < len(shop.orders()) < next(numbers)
        shop.empty()
