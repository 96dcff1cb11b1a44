"""Public usage, for mypy alone. Each `type: ignore` marks a mistake that it must catch."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, assert_type

from sqlalchemy import Engine
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_sessionmaker
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from sa_outbox import AsyncOutbox, Draft, Inbox, Message, Outbox, RecordsEvents, Retry
from sa_outbox.testing.probe import Watch


@dataclass
class Placed:
    __topic__ = "orders.placed"
    order_id: int


class Base(DeclarativeBase):
    pass


class Order(RecordsEvents, Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)

    def place(self) -> None:
        self.record_event(lambda: Placed(self.id))
        self.record_event(Placed(1), delay=5)
        self.record_event("orders.noted", {"id": 1})
        self.record_event("orders.noted")  # type: ignore[call-overload]


def synchronous(engine: Engine, other: AsyncEngine, watch_outbox: Watch) -> None:
    outbox, factory = Outbox(engine, keep=timedelta(days=1)), sessionmaker(engine)
    outbox.register(factory)
    Outbox(other)  # type: ignore[arg-type]

    @outbox.handler(Placed, retry=Retry(max_attempts=3), session=factory)
    def placed(message: Message[Placed], session: Session) -> int:
        assert_type(message.payload, Placed)
        message.payload.missing()  # type: ignore[attr-defined]
        return message.payload.order_id

    @outbox.batch_handler("audit.**", batch_size=10)
    def audit(messages: list[Message]) -> None:
        assert_type(messages[0].payload, Any)

    outbox.handler(Order)  # type: ignore[arg-type]
    outbox.handler("a", concurency=1)  # type: ignore[call-overload]
    with outbox.relay(), factory.begin() as session:
        assert_type(placed(Message("id", "orders.placed", Placed(1)), session), int)
        assert_type(outbox.enqueue(session, "a", {"id": 1}, ordering_key=1), str)
        assert_type(outbox.enqueue(session, Placed(1), delay=timedelta(hours=1)), str)
        assert_type(outbox.enqueue_many(session, [Placed(1), ("a", 1), Draft("a", 1)]), list[str])
        outbox.enqueue(session, "a")  # type: ignore[call-overload]
        outbox.enqueue(engine, "a", 1)  # type: ignore[call-overload]
        assert_type(Inbox(outbox, "billing").record(session, "id"), bool)
    assert_type(watch_outbox(outbox).drain(), int)


async def asynchronous(engine: AsyncEngine, watch_outbox: Watch) -> None:
    outbox, factory = AsyncOutbox(engine), async_sessionmaker(engine)
    outbox.register(factory)
    await outbox.migrate()

    @outbox.handler("orders.*", session=factory)
    async def placed(message: Message[Placed], session: AsyncSession) -> None:
        assert_type(message.payload.order_id, int)

    async with outbox.relay(), factory.begin() as session:
        assert_type(outbox.enqueue(session, Placed(1)), str)
        assert_type(await Inbox(outbox, "billing").record_many(session, [b"id"]), list[bool])
    assert_type(await watch_outbox(outbox).drain(), int)
