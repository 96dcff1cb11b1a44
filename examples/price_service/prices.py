"""The prices table, read and written a batch at a time."""

from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, Field
from sqlalchemy import BigInteger, Column, MetaData, Numeric, Table, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncSession

from sa_outbox import AsyncOutbox

metadata = MetaData()
prices = Table(
    "prices",
    metadata,
    Column("product_id", BigInteger, primary_key=True, autoincrement=False),
    Column("price", Numeric(12, 2), nullable=False),
    Column("version", BigInteger, nullable=False),
)

# These limits are the columns' own: a value that the database refused would fail its whole batch.
ProductId = Annotated[int, Field(strict=True, ge=1, lt=2**63)]


class PriceUpdate(BaseModel):
    product_id: ProductId
    price: Annotated[Decimal, Field(ge=0, lt=10**10, decimal_places=2)]
    version: Annotated[int, Field(strict=True, ge=0, lt=2**63)]


_insert = insert(prices)
_upsert_if_newer = _insert.on_conflict_do_update(
    index_elements=[prices.c.product_id],
    set_={"price": _insert.excluded.price, "version": _insert.excluded.version},
    where=prices.c.version < _insert.excluded.version,
).returning(prices)


async def save_prices(
    outbox: AsyncOutbox, updates: list[PriceUpdate], session: AsyncSession
) -> None:
    """Store each product's highest version, and announce the rows that changed."""
    newest: dict[int, PriceUpdate] = {}
    for update in updates:
        if update.version > newest.setdefault(update.product_id, update).version:
            newest[update.product_id] = update
    # Locking rows in one order keeps several replicas of the service from deadlocking.
    rows = [newest[product_id].model_dump() for product_id in sorted(newest)]
    for changed in await session.execute(_upsert_if_newer, rows):
        outbox.enqueue(
            session, "prices.changed", changed._asdict(), ordering_key=str(changed.product_id)
        )


async def find_prices(product_ids: list[int], session: AsyncSession) -> list[Decimal | None]:
    query = select(prices).where(prices.c.product_id.in_(set(product_ids)))
    found = {row.product_id: row.price for row in await session.execute(query)}
    return [found.get(product_id) for product_id in product_ids]
