"""Live traffic for the demo's dashboard, with each kind of trouble that it can show."""

import asyncio
import math
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from sqlalchemy import Engine

from sa_outbox import Draft, Message, Outbox, Reject, Retry, Throttle

_TENANTS = {"acme": 10, "globex": 4, "initech": 2, "umbrella": 1}
_ITEMS = ("teapot", "kettle", "toaster", "whisk", "colander")
_TICK = 0.25


@contextmanager
def busy_shop(engine: Engine) -> Iterator[Outbox]:
    outbox, stop = Outbox(engine, keep=60), threading.Event()
    outbox.migrate()
    _add_handlers(outbox)
    customers = threading.Thread(target=_place_orders, args=(outbox, engine, stop))
    with outbox.relay():
        customers.start()
        try:
            yield outbox
        finally:
            stop.set()
            customers.join()


def _add_handlers(outbox: Outbox) -> None:
    @outbox.handler("orders.*", name="fulfilment")
    async def fulfil(message: Message) -> None:
        await asyncio.sleep(random.uniform(0.05, 0.2))
        if message.topic == "orders.placed" and random.random() < 0.01:
            raise Reject(f"no warehouse stocks item {random.randrange(1000, 9999)}")

    @outbox.handler("payments.*", name="ledger", retry=Retry(2, initial=5))
    async def book(message: Message) -> None:
        await asyncio.sleep(random.uniform(0.02, 0.1))
        if random.random() < 0.08:
            raise TimeoutError(f"the bank did not answer for order {message.payload['order']}")

    per_tenant = Throttle("mail-server", limit=14, per=1, key="fairness_key")

    @outbox.handler("emails.*", name="mailer", throttles=[per_tenant])
    async def mail(message: Message) -> None:
        await asyncio.sleep(0.02)


def _place_orders(outbox: Outbox, engine: Engine, stop: threading.Event) -> None:
    numbers, began = count(1001), time.monotonic()
    while not stop.wait(_TICK):
        per_second = 20 + 16 * math.sin((time.monotonic() - began) / 6)
        drafts = [
            draft for _ in range(round(per_second * _TICK)) for draft in _order(next(numbers))
        ]
        with engine.begin() as connection:
            outbox.enqueue_many(connection, drafts)


def _order(number: int) -> Iterator[Draft]:
    (tenant,) = random.choices(list(_TENANTS), list(_TENANTS.values()))
    order = {"order": number, "item": random.choice(_ITEMS), "cents": random.randrange(500, 9000)}
    for topic in ("orders.placed", "orders.paid", "payments.captured"):
        yield Draft(topic, order, ordering_key=f"order-{number}", fairness_key=tenant)
    yield Draft("emails.receipt", order, fairness_key=tenant)
    if number % 5 == 0:
        yield Draft("emails.review", order, fairness_key=tenant, delay=20)
    if number % 40 == 0:
        yield Draft("loyalty.earned", order)  # which nothing handles
