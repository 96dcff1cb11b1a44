import asyncio
import random

import httpx
import pytest

from examples.price_service.app import create_app

pytestmark = pytest.mark.databases("postgres")


@pytest.fixture
def changes():
    return asyncio.Queue()


@pytest.fixture
async def client(database, changes):
    async def on_change(message):
        changes.put_nowait(message.payload)

    app = create_app(database.async_url(), on_change)
    transport = httpx.ASGITransport(app)
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=transport, base_url="http://prices") as client,
    ):
        yield client


async def update(client, product_id, price, version):
    body = {"product_id": product_id, "price": price, "version": version}
    response = await client.post("/prices", json=body)
    assert (response.status_code, response.content) == (204, b"")


async def query(client, product_ids):
    return (await client.post("/prices/query", json=product_ids)).json()


async def test_duplicates_and_unknown_products_keep_their_places(client):
    await update(client, 101, 17.9, 1)
    assert await query(client, [101, 102, 101, 999]) == ["17.90", None, "17.90", None]
    assert await query(client, []) == []


async def test_only_a_newer_version_is_stored_and_announced(client, changes):
    for price, version in [("2", 2), ("1", 1), ("9", 2)]:
        await update(client, 7, price, version)
    assert await query(client, [7]) == ["2.00"]
    await update(client, 7, "3", 3)
    assert [await changes.get() for _ in range(2)] == [
        {"product_id": 7, "price": "2.00", "version": 2},
        {"product_id": 7, "price": "3.00", "version": 3},
    ]


async def test_the_highest_version_wins_among_concurrent_updates(client, changes):
    products = list(range(1, 11))
    updates = [(product, version, version) for product in products for version in range(1, 21)]
    random.Random(0).shuffle(updates)
    await asyncio.gather(*(update(client, *each) for each in updates))
    assert await query(client, products) == ["20.00"] * 10

    announced = dict.fromkeys(products, 0)
    while min(announced.values()) < 20:
        change = await changes.get()
        assert change["version"] > announced[change["product_id"]]
        announced[change["product_id"]] = change["version"]


async def test_bad_ids_and_prices_are_refused(client):
    async def status(path, body):
        headers = {"content-type": "application/json"}
        return (await client.post(path, content=body, headers=headers)).status_code

    for product_id in ["0", "-1", "1.5", "true", "null", '"x"', str(2**63)]:
        body = f'{{"product_id": {product_id}, "price": 1, "version": 1}}'
        assert await status("/prices", body) == 422, product_id
        assert await status("/prices/query", f"[{product_id}]") == 422, product_id
    for price in ["-0.01", "1.001", "1e10", "NaN", '"NaN"', '"Infinity"', '"17,90"', "null"]:
        body = f'{{"product_id": 1, "price": {price}, "version": 1}}'
        assert await status("/prices", body) == 422, price
    assert await status("/prices/query", str([1] * 1001)) == 422
    await update(client, 2**63 - 1, "9999999999.99", 2**63 - 1)
    assert await query(client, [1, 2**63 - 1]) == [None, "9999999999.99"]
