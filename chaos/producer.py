"""A process that commits business rows and messages, and rolls some of them back."""

import asyncio
import logging
import random
import time
from itertools import count

from sqlalchemy import insert, select, update
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import sessionmaker

from chaos.shop import ACCOUNTS, OUTAGES, accounts, engine_for, fact_row, facts
from sa_outbox import AsyncOutbox, Outbox

# The share of each topic, and over how many ordering keys an account spreads its messages.
_TOPICS = {
    "clicks.seen": (55, 0),
    "orders.placed": (20, 32),
    "orders.paid": (3, 32),
    "feed.changed": (20, 4),
    "mail.send": (1, 8),
    "ledger.posted": (1, 8),
}
_WEIGHTS = [share for share, _ in _TOPICS.values()]
_PER_VERSION = 100_000

log = logging.getLogger("chaos")


class Producer:
    def __init__(self, post, outbox):
        self._post, self._outbox = post, outbox
        self._random = random.Random(f"{post.plan.seed} {post.name} {post.life}")
        self._facts = count(post.life << 32)
        self._rate = post.plan.pace / post.plan.producers
        self._largest_group = max(2, min(150, int(self._rate / 6)))
        self._next_at = time.monotonic()

    def turn(self, session):
        """Run one transaction; return the seconds until the next is due."""
        post = self._post
        if not post.producing.value:
            return 0.05
        try:
            with session:
                written = self._transact(session)
        except OUTAGES as error:
            log.warning("a transaction failed: %s", str(error).partition("\n")[0][:200])
            return 0.1
        post.committed[post.slot] += written
        self._next_at = max(self._next_at + written / self._rate, time.monotonic() - 1)
        return max(0, self._next_at - time.monotonic())

    def _transact(self, session):
        chance = self._random.random
        account = int(ACCOUNTS * chance() ** 2)  # a few are busy, so that producers meet on them
        # Enqueued before the account is locked, these must still follow whoever held it first.
        first = self._enqueue(session, account)
        mine = accounts.c.id == account
        session.execute(update(accounts).where(mine).values(version=accounts.c.version + 1))
        positions = count(session.scalar(select(accounts.c.version).where(mine)) * _PER_VERSION)

        def write(group):
            session.execute(insert(facts), [fact_row(*item, next(positions)) for item in group])
            return len(group)

        def in_savepoint(depth):
            savepoint = session.begin_nested()
            written = write(self._enqueue(session, account))
            if depth < 2 and chance() < 0.3:
                written += in_savepoint(depth + 1)
            if chance() < 0.3:
                savepoint.rollback()
                return 0
            savepoint.commit()
            return written

        written = write(first)
        while chance() < 0.5:
            written += in_savepoint(0) if chance() < 0.6 else write(self._enqueue(session, account))
        ending = chance()
        if ending < 0.92:
            session.commit()
            return written
        if ending < 0.96:
            session.rollback()  # the others are closed with the transaction open
        return 0

    def _enqueue(self, session, account):
        pick, group = self._random, []
        for topic in pick.choices([*_TOPICS], _WEIGHTS, k=pick.randint(1, self._largest_group)):
            fact = next(self._facts)
            keys = _TOPICS[topic][1]
            key = f"{account}-{pick.randrange(keys)}" if keys else None
            message_id = self._outbox.enqueue(
                session,
                topic,
                {"fact": fact, "text": "x" * (6000 if pick.random() < 0.002 else 60)},
                ordering_key=key,
                fairness_key=f"tenant-{account % 8}",
                delay=0.2 if pick.random() < 0.002 else None,
                dedupe_key=str(fact) if pick.random() < 0.005 else None,
            )
            group.append((fact, message_id, topic, key))
        return group


def produce(post, stopping):
    engine = engine_for(post.url, post.is_async)
    outbox = (AsyncOutbox if post.is_async else Outbox)(engine)
    sessions = (async_sessionmaker if post.is_async else sessionmaker)(engine)
    outbox.register(sessions)
    producer = Producer(post, outbox)

    async def on_a_loop():
        while not stopping():
            async with sessions() as session:
                await asyncio.sleep(await session.run_sync(producer.turn))
        await engine.dispose()

    if post.is_async:
        asyncio.run(on_a_loop())
    while not stopping():
        time.sleep(producer.turn(sessions()))
