"""Everything that a campaign runs: servers, proxies and processes, from start to clean-up."""

import signal
import threading
import time
from contextlib import ExitStack, suppress
from itertools import count, cycle

from sqlalchemy import NullPool, create_engine, insert, text
from sqlalchemy.orm import sessionmaker

from chaos import shop
from chaos.consumer import consume
from chaos.producer import produce
from chaos.relay import relay
from chaos.servers import DATABASES, Redis, with_driver
from chaos.workers import Worker, processes
from sa_outbox import Outbox
from tests.support.proxy import Proxy


class Over(Exception):
    """The campaign ran out of time, or is being torn down."""


class Stage:
    def __init__(self, plan, folder):
        self.plan, self.folder = plan, folder
        self.committed = processes.RawArray("q", plan.producers)
        self.producing = processes.RawValue("b", True)
        self.over = threading.Event()
        self._deadline = time.monotonic() + plan.time_limit
        self._facts = count(1)
        self._running = []

    def __enter__(self):
        with ExitStack() as self._stack:
            self.database = self._stack.enter_context(DATABASES[self.plan.database](self.folder))
            self.broker = self._stack.enter_context(Redis(self.folder))
            self.server_targets = {self.database: threading.Lock(), self.broker: threading.Lock()}
            self._create_tables()
            self.relays = self._hire(relay, "relay", self.plan.relays)
            self.producers = self._hire(produce, "producer", self.plan.producers)
            (self.consumer,) = self._hire(consume, "consumer", 1)
            self.workers = [*self.relays, *self.producers, self.consumer]
            self._running = list(self.workers)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def sleep(self, seconds):
        if self.over.wait(seconds) or time.monotonic() > self._deadline:
            raise Over

    def supervise(self, seconds):
        """Wait, restarting the processes that die meanwhile."""
        until = time.monotonic() + seconds
        while True:
            for worker in self._running:
                worker.keep_alive()
            if (left := until - time.monotonic()) <= 0:
                return
            self.sleep(min(left, 0.05))

    def retire(self, workers):
        """Ask these to stop, and wait until they have."""
        for worker in workers:
            worker.keep_alive()
            self._running.remove(worker)
            worker.signal(signal.SIGTERM)
        for worker in workers:
            worker.join(self.plan.patience)

    def query(self, statement):
        with self.reader.connect() as connection:
            return connection.execute(text(statement)).all()

    def backlog(self, where="1 = 1"):
        """How many rows the outbox holds, or None while the database is down."""
        with suppress(*shop.OUTAGES):
            return self.query(f"SELECT COUNT(*) FROM outbox_messages WHERE {where}")[0][0]
        return None

    def enqueue(self, topic, roles, *, ordered):
        """Commit a message for each role, under one key if `ordered`. Returns their facts."""
        numbers = [next(self._facts) for _ in roles]
        key = f"special-{numbers[0]}" if ordered else None
        while True:
            with suppress(*shop.OUTAGES), self._sessions.begin() as session:
                # A crash may have swallowed the reply to an earlier COMMIT.
                if session.scalar(shop.facts.select().where(shop.facts.c.id == numbers[0])):
                    return numbers
                for fact, role in zip(numbers, roles, strict=True):
                    payload = {"fact": fact, "role": role}
                    message_id = self.outbox.enqueue(session, topic, payload, ordering_key=key)
                    row = shop.fact_row(fact, message_id, topic, key, fact, role)
                    session.execute(insert(shop.facts), row)
            self.sleep(0.05)

    def _create_tables(self):
        self.reader = create_engine(self.database.url, poolclass=NullPool)
        engine = shop.engine_for(self.database.url, poolclass=NullPool)
        self.outbox, self._sessions = Outbox(engine), sessionmaker(engine)
        self.outbox.register(self._sessions)
        self.outbox.migrate()
        with engine.begin() as connection:
            shop.metadata.create_all(connection)
            rows = [{"id": number, "version": 0} for number in range(shop.ACCOUNTS)]
            connection.execute(insert(shop.accounts), rows)

    def _hire(self, work, name, number):
        """Sync and async in turn, on each driver, and each behind a proxy of its own."""
        drivers, workers = cycle(self.database.async_drivers), []
        for slot in range(number):
            url, proxy, is_async = self.database.url, None, number > 1 and slot % 2 == 0
            if self.plan.database != "sqlite" and self.plan.faults:
                proxy = self._stack.enter_context(Proxy(url))
                url = proxy.url(url)
            if is_async:
                url = with_driver(url, next(drivers))
            post = shop.Post(
                self.plan, self.folder, f"{name}-{slot}", slot, url, is_async,
                self.broker.url, self.committed, self.producing,
            )  # fmt: skip
            workers.append(worker := Worker(work, post, proxy))
            self._stack.callback(worker.kill)
        return workers
