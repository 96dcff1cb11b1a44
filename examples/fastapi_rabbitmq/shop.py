"""The producer: a FastAPI service whose orders record events, which a relay sends to RabbitMQ."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Body, FastAPI
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sa_outbox import AsyncOutbox, RecordsEvents
from sa_outbox.publishers.rabbitmq import RabbitMQPublisher


@dataclass
class OrderPlaced:
    __topic__ = "orders.placed"
    order_id: int
    cents: int


class Base(DeclarativeBase):
    pass


class Order(RecordsEvents, Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    cents: Mapped[int]

    @classmethod
    def place(cls, cents: int) -> "Order":
        order = cls(cents=cents)
        order.record_event(lambda: OrderPlaced(order.id, cents))  # the id comes with the flush
        return order


def create_app() -> FastAPI:
    engine = create_async_engine(os.environ["SHOP_DATABASE_URL"])
    Session = async_sessionmaker(engine, expire_on_commit=False)
    outbox = AsyncOutbox(engine)
    outbox.register(Session)
    exchange = os.environ.get("EXCHANGE", "shop")
    outbox.route("orders.*", RabbitMQPublisher(os.environ["BROKER_URL"], exchange=exchange))

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        await outbox.migrate()
        async with engine.begin() as connection:
            await connection.run_sync(Base.metadata.create_all)
        async with outbox.relay():
            yield
        await engine.dispose()

    app = FastAPI(lifespan=lifespan)

    @app.post("/orders", status_code=201)
    async def place_order(
        cents: Annotated[int, Body(embed=True, gt=0, lt=2**31)],
    ) -> dict[str, int]:
        async with Session.begin() as session:
            session.add(order := Order.place(cents))
        return {"id": order.id}

    return app
