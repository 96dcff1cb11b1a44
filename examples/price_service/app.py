"""The HTTP interface. Run with `uvicorn --factory examples.price_service.app:create_app`."""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from decimal import Decimal
from functools import partial
from typing import Annotated

from fastapi import Body, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from examples.price_service.prices import PriceUpdate, ProductId, find_prices, metadata, save_prices
from sa_outbox import AsyncOutbox, Batcher, Message
from sa_outbox.batching import QueueFull

logger = logging.getLogger("uvicorn.error")


async def log_change(message: Message) -> None:
    logger.info("The price of product %s changed", message.payload["product_id"])


def create_app(
    database_url: str | None = None, on_change: Callable[[Message], Awaitable[None]] = log_change
) -> FastAPI:
    engine = create_async_engine(database_url or os.environ["DATABASE_URL"], pool_size=8)
    sessions = async_sessionmaker(engine)
    outbox = AsyncOutbox(engine)
    outbox.register(sessions)
    outbox.handler("prices.changed")(on_change)

    writes = Batcher(
        partial(save_prices, outbox),
        session_factory=sessions,
        concurrency=4,
        partition_key=lambda update: update.product_id,
        partitions=4,
        when_full="fail",
        name="save_prices",
    )
    reads = Batcher(
        find_prices, session_factory=sessions, batch_size=500, concurrency=4, when_full="fail"
    )

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await outbox.migrate()
        async with engine.begin() as connection:
            await connection.run_sync(metadata.create_all)
        async with outbox.relay(), writes, reads:
            yield
        await engine.dispose()

    app = FastAPI(title="Prices", lifespan=lifespan)

    @app.post("/prices", status_code=204)
    async def update_price(update: PriceUpdate) -> None:
        await writes.submit(update)

    @app.post("/prices/query")
    async def query_prices(
        product_ids: Annotated[list[ProductId], Body(max_length=1000)],
    ) -> list[Decimal | None]:
        return await reads.submit_many(product_ids)

    @app.exception_handler(QueueFull)
    async def overloaded(request: Request, error: QueueFull) -> Response:
        return JSONResponse({"detail": "Too many requests are pending"}, 503, {"Retry-After": "1"})

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        # FastAPI's own answer echoes the input, and fails on a NaN, which JSON cannot hold.
        problems = [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]
        return JSONResponse({"detail": problems}, 422)

    return app
