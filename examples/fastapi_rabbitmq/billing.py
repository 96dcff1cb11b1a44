"""The consumer: a plain aio-pika loop, which an inbox makes safe against repeats."""

import asyncio
import json
import os

import aio_pika
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sa_outbox import AsyncOutbox, Inbox


class Base(DeclarativeBase):
    pass


class Invoice(Base):
    __tablename__ = "invoices"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int]
    cents: Mapped[int]


async def main() -> None:
    engine = create_async_engine(os.environ["BILLING_DATABASE_URL"])
    Session = async_sessionmaker(engine)
    outbox = AsyncOutbox(engine)
    inbox = Inbox(outbox, "billing")
    try:
        await outbox.migrate()
        async with engine.begin() as connection:
            await connection.run_sync(Base.metadata.create_all)

        async with await aio_pika.connect_robust(os.environ["BROKER_URL"]) as broker:
            channel, name = await broker.channel(), os.environ.get("EXCHANGE", "shop")
            await channel.set_qos(prefetch_count=100)
            exchange = await channel.declare_exchange(name, "topic", durable=True)
            queue = await channel.declare_queue(f"{name}.billing", durable=True)
            await queue.bind(exchange, "orders.placed")

            async with queue.iterator() as deliveries:
                async for delivery in deliveries:
                    # The commit comes before the ack, so a crash between them is only a repeat.
                    async with delivery.process(requeue=True), Session.begin() as session:
                        if await inbox.record(session, delivery.message_id):
                            order = json.loads(delivery.body)
                            session.add(Invoice(order_id=order["order_id"], cents=order["cents"]))
    finally:
        await engine.dispose()


if __name__ == "__main__":
    asyncio.run(main())
