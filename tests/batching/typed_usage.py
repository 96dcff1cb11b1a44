"""Public usage of Batcher, for mypy to check."""

from typing import assert_type

from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker

from sa_outbox.batching import Batcher


async def find(ids: list[int]) -> list[float | None]:
    return [None for _ in ids]


def name(ids: list[int]) -> list[str | Exception]:
    return [str(each) for each in ids]


async def save(ids: list[int], session: AsyncSession) -> None: ...


def save_blocking(ids: list[int], session: Session) -> None: ...


async def awaited(sessions: async_sessionmaker[AsyncSession]) -> None:
    prices: Batcher[int, float | None] = Batcher(find, batch_size=128, partition_key=abs)
    assert_type(await prices.submit(1), float | None)
    assert_type(await Batcher(find).submit_many([1]), list[float | None])
    assert_type(await Batcher(save, session_factory=sessions).submit_many([1]), list[None])
    async with Batcher(name) as names:
        assert_type(await names.submit(1), str)


def blocking(sessions: sessionmaker[Session]) -> None:
    assert_type(Batcher(name).submit(1), str)
    assert_type(Batcher(save_blocking, session_factory=sessions).submit_many([1]), list[None])
    with Batcher(find) as prices:
        assert_type(prices.submit(1), float | None)
