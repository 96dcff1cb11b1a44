"""The demo's shop: a delivery, a rollback that sends nothing, and a retry."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import click
from sqlalchemy import Engine, create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from sa_outbox import Message, Outbox, Retry, configure_sqlite


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]


@contextmanager
def temporary_database() -> Iterator[Engine]:
    # The demo's failures are staged, and it tells of them itself.
    logging.getLogger("sa_outbox").addHandler(logging.NullHandler())
    with TemporaryDirectory(prefix="sa-outbox-demo-") as folder:
        engine = create_engine(f"sqlite:///{Path(folder, 'shop.db')}")
        configure_sqlite(engine)
        try:
            Base.metadata.create_all(engine)
            yield engine
        finally:
            engine.dispose()


def tour() -> None:
    with temporary_database() as engine:
        outbox, Session = Outbox(engine), sessionmaker(engine)
        outbox.register(Session)
        outbox.migrate()
        attempts: SimpleQueue[tuple[Message, Exception | None]] = SimpleQueue()
        receipts: list[int] = []

        @outbox.handler("orders.placed", retry=Retry(initial=0.5))
        def send_receipt(message: Message) -> None:
            if message.payload["item"] == "kettle" and message.attempt == 1:
                error = ConnectionError("the mail server is busy")
                attempts.put((message, error))
                raise error
            receipts.append(message.payload["id"])
            attempts.put((message, None))

        def place(number: int, item: str, *, commit: bool) -> None:
            with Session() as session:
                session.add(Order(id=number, item=item))
                outbox.enqueue(session, "orders.placed", {"id": number, "item": item})
                session.flush()
                if commit:
                    session.commit()
                    _step("committed", "blue", f"order {number} ({item}) and its message")
                else:
                    session.rollback()
                    _step("rolled back", "magenta", f"order {number} ({item}) and its message")

        def follow_delivery() -> None:
            while True:
                message, error = attempts.get(timeout=60)
                what = f"{message.topic} {message.body.decode()}, attempt {message.attempt}"
                if error is None:
                    return _step("delivered", "green", what)
                _step("failed", "yellow", f"{what}: {error}")

        with outbox.relay():
            click.secho("1. A commit sends the message", bold=True)
            place(1, "teapot", commit=True)
            follow_delivery()
            click.secho("\n2. A rollback sends nothing", bold=True)
            place(2, "toaster", commit=False)
            click.secho("\n3. A failure is followed by a retry", bold=True)
            place(3, "kettle", commit=True)
            follow_delivery()
        with Session() as session:
            orders = list(session.scalars(select(Order.id).order_by(Order.id)))
        click.echo(f"\nOrders in the database: {orders}. Receipts sent: {receipts}.")


def _step(outcome: str, colour: str, detail: str) -> None:
    click.echo(f"   {click.style(outcome.ljust(12), fg=colour)}{detail}")
