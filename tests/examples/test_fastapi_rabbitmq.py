import asyncio
from contextlib import suppress
from uuid import uuid4

import aio_pika
import httpx
import pytest
from sqlalchemy import inspect, select

from examples.fastapi_rabbitmq import billing, shop
from tests.publishers.brokers import broker_url
from tests.support.waiting import eventually

pytestmark = pytest.mark.databases("postgres")


@pytest.fixture
async def broker(monkeypatch):
    """A channel, and the name of the examples' exchange."""
    with broker_url("rabbitmq") as url:
        monkeypatch.setenv("BROKER_URL", url)
        monkeypatch.setenv("EXCHANGE", name := f"shop-{uuid4().hex}")
        async with await aio_pika.connect(url) as connection:
            yield (channel := await connection.channel()), name
            await channel.queue_delete(f"{name}.billing")
            await channel.exchange_delete(name)


async def test_each_order_is_invoiced_once(database, empty_database, broker, monkeypatch):
    monkeypatch.setenv("SHOP_DATABASE_URL", database.async_url())
    monkeypatch.setenv("BILLING_DATABASE_URL", empty_database.async_url())
    app, books, (channel, exchange) = shop.create_app(), empty_database.engine(), broker

    def invoices():
        with books.connect() as connection:
            query = select(billing.Invoice.order_id, billing.Invoice.cents)
            return inspect(connection).has_table("invoices") and sorted(connection.execute(query))

    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop") as client,
    ):

        async def place(cents):
            return (await client.post("/orders", json={"cents": cents})).json()["id"], cents

        orders = [await place(100), await place(200)]  # before billing has ever run
        assert (await client.post("/orders", json={"cents": 0})).status_code == 422
        consumer = asyncio.create_task(billing.main())
        try:
            await eventually(lambda: invoices() == orders)
            with books.connect() as connection:
                seen = connection.scalar(select(empty_database.store().tables.inbox.c.message_id))
            repeat = aio_pika.Message(b'{"order_id": 1, "cents": 100}', message_id=seen)
            await (await channel.get_exchange(exchange)).publish(repeat, "orders.placed")
            orders.append(await place(300))  # behind the repeat in the queue
            await eventually(lambda: orders[-1] in invoices())
            assert invoices() == orders
        finally:
            consumer.cancel()
            with suppress(asyncio.CancelledError):
                await consumer
            books.dispose()
