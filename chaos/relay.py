"""A relay process, with ordering, fairness, throttles, a broker route and an inbox handler."""

import asyncio
import logging
import os
import random
import signal
import time

from sqlalchemy import insert
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import sessionmaker

from chaos import duels
from chaos.shop import OUTAGES, STREAM, Journal, effects, engine_for
from sa_outbox import AsyncOutbox, Outbox, Retry, Throttle
from sa_outbox.publishers.redis import RedisPublisher

ANTIDOTE = "antidote"
"""Once this file exists, poison is harmless."""

log = logging.getLogger("chaos")


class Flaky(Exception):
    pass


class Handlers:
    def __init__(self, post):
        self._folder, self._journal = post.folder, Journal(post.folder)
        self._random = random.Random(f"{post.plan.seed} {post.name} {post.life}")

    def one(self, message):
        self._try(message)
        self._journal.record([message])

    def batch(self, messages):
        failed = {}
        for message in messages:
            try:
                self._try(message)
            except Flaky as error:
                failed[message.id] = error
        self._journal.record([message for message in messages if message.id not in failed])
        return failed

    def with_effect(self, message, session):
        session.execute(insert(effects).values(fact=message.payload["fact"]))
        self.one(message)

    def duel(self, message):
        duels.fight(self._folder, message)
        self._journal.record([message])

    def _try(self, message):
        if message.payload.get("role") == "poison" and not (self._folder / ANTIDOTE).exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if self._random.random() < 0.001:
            raise Flaky


def relay(post, stopping):
    engine = engine_for(post.url, post.is_async)
    outbox = (AsyncOutbox if post.is_async else Outbox)(engine)
    _register(outbox, engine, post)

    async def on_a_loop():
        try:
            async with outbox.relay(poll_interval=0.25):
                while not stopping():
                    await asyncio.sleep(0.1)
        finally:
            await engine.dispose()

    try:
        if post.is_async:
            asyncio.run(on_a_loop())
        else:
            with outbox.relay(poll_interval=0.25):
                while not stopping():
                    time.sleep(0.1)
    except OUTAGES as error:  # a relay refuses to start without its database, and is restarted
        log.warning("could not start: %s", str(error).partition("\n")[0][:200])
        time.sleep(0.3)


def _register(outbox, engine, post):
    handlers = Handlers(post)

    async def one_async(message):
        handlers.one(message)

    async def with_effect_async(message, session):
        await session.run_sync(lambda inner: handlers.with_effect(message, inner))

    one, with_effect, sessions = (
        (one_async, with_effect_async, async_sessionmaker(engine))
        if post.is_async
        else (handlers.one, handlers.with_effect, sessionmaker(engine))
    )
    usual = {"lease": post.plan.lease, "retry": Retry(10_000, initial=0.05, cap=0.5)}
    throttles = [
        Throttle("all mail", limit=100, per=0.25),
        Throttle("a tenant's mail", limit=20, per=0.25, key="fairness_key"),
    ]
    outbox.handler("clicks.*", one, concurrency=4, **usual)
    outbox.handler("orders.placed", one, concurrency=4, **usual)
    outbox.batch_handler("orders.paid", handlers.batch, **usual)
    outbox.handler("mail.*", one, throttles=throttles, max_per_fairness_key=8, **usual)
    outbox.handler("ledger.*", with_effect, session=sessions, concurrency=3, **usual)
    outbox.handler("duels.*", handlers.duel, **usual)
    outbox.route("feed.*", RedisPublisher(post.broker_url, stream=STREAM), timeout=3, **usual)
