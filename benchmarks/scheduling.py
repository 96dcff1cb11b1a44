"""Draining with order per key, with many tenants, and past a large backlog that is held."""

import asyncio
import logging
from functools import partial
from importlib.util import find_spec
from itertools import chain

import click

from benchmarks import drain, harness
from benchmarks.harness import PAYLOAD, TOPIC
from benchmarks.peers import Pactix
from sa_outbox import AsyncOutbox, Draft, Reject, Throttle

DAILY = Throttle("daily", limit=1, per=86_400, key="account", missing="unthrottled")
HELD = {
    "behind a dead message": {"ordering_key": "stuck"},
    "behind a spent throttle": {"headers": {"account": "spent"}},
    "delayed": {"delay": 86_400},
}


def spread(count, option, keys):
    return (Draft(TOPIC, PAYLOAD, **{option: n % keys} if option else {}) for n in range(count))


async def rate(server, count, option=None, keys=1):
    async with harness.outbox_with(spread(count, option, keys), server) as (outbox, _):
        return await harness.drain_rate(outbox, count)


async def last_small_tenant(server):
    """Which delivery is the last of 100 messages that were written after a flood of 50,000."""
    flood = (Draft(TOPIC, PAYLOAD, fairness_key="flood") for _ in range(50_000))
    drafts, tenants = chain(flood, spread(100, "fairness_key", 20)), []

    async def note(message):
        tenants.append(message.fairness_key)

    async with harness.outbox_with(drafts, server) as (outbox, _):
        outbox.handler(TOPIC, note)
        await outbox.drain()
    return max(place for place, tenant in enumerate(tenants, 1) if tenant != "flood")


async def past_held(options, held, count):
    """The rate of other messages, once a relay has seen the held ones."""
    throttled, ordered = "headers" in options, "ordering_key" in options
    # This lane claims only for its free workers, so it needs more of them to be quick.
    policies = {"throttles": [DAILY], "concurrency": 500} if throttled else {}

    logging.getLogger("sa_outbox").setLevel(logging.CRITICAL)  # the dead message is intended

    async def refuse(_message):
        raise Reject

    drafts = (Draft(TOPIC, PAYLOAD, **options) for _ in range(held))
    async with harness.outbox_with(drafts) as (first, engine):
        first.handler(TOPIC, refuse, **policies)
        await first.drain()
        outbox, rates = AsyncOutbox(engine), []
        for _ in range(3):
            await harness.fill(outbox, engine, spread(count, ordered and "ordering_key", 1000))
            rates.append(await harness.drain_rate(AsyncOutbox(engine), count, **policies))
        return sorted(rates)[1]


def ordered_table(servers, messages, repeats):
    best = max(best for best, _ in drain.peer_rates(repeats).values())
    others = [server for server in servers if server != "postgres"]
    columns = ("PostgreSQL", "Over the best peer, unordered", "pactix", *map(harness.label, others))
    row = harness.table("Ordering keys; messages/s", *columns)
    for keys in (1, 30, 3000, messages):
        ours = partial(harness.median_of, repeats, rate, option="ordering_key", keys=keys)
        pactix = "needs Python 3.12"
        if find_spec("pactix"):
            count = 300 if keys == 1 else 3000
            pactix = asyncio.run(drain.theirs(partial(Pactix, keys=keys), count, {}, count))
        postgres = ours("postgres", messages)
        name = "all distinct" if keys == messages else f"{keys:,}"
        row(
            name,
            postgres,
            f"{postgres / best:.1f}x",
            pactix,
            *(ours(s, messages // 4) for s in others),
        )


def fairness_table(servers, messages, repeats):
    row = harness.table("Tenants; messages/s", *map(harness.label, servers))
    counts = {server: 2 * messages if server == "postgres" else messages // 2 for server in servers}
    plain = {s: harness.median_of(repeats, rate, s, count) for s, count in counts.items()}
    row("none", *plain.values())
    for tenants in (10, 1000, 10_000):
        rates = {
            s: harness.median_of(repeats, rate, s, n, "fairness_key", tenants)
            for s, n in counts.items()
        }
        row(f"{tenants:,}", *(f"{r:,.0f} ({r / plain[s]:.0%})" for s, r in rates.items()))
    row(
        "Last of 100 behind a flood",
        *(f"no. {asyncio.run(last_small_tenant(s)):,}" for s in servers),
    )


def held_table(held, messages):
    row = harness.table(f"{held:,} messages", "Others, messages/s", "With none held", "Share")
    for name, options in HELD.items():
        beside, alone = (asyncio.run(past_held(options, n, messages)) for n in (held, 0))
        row(name, beside, alone, f"{beside / alone:.0%}")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(["ordering", "fairness", "held"]))
@click.option("--server", "servers", multiple=True, type=click.Choice(list(harness.SERVERS)))
@click.option("--messages", default=100_000)
@click.option("--held", default=500_000)
@click.option("--repeats", default=3, help="Each figure is the median of this many runs.")
def main(parts, servers, messages, held, repeats):
    servers = harness.reachable(servers or harness.SERVERS)
    if "ordering" in parts or not parts:
        ordered_table(servers, messages, repeats)
    if "fairness" in parts or not parts:
        fairness_table(servers, messages, repeats)
    if "held" in parts or not parts:
        held_table(held, messages // 2)


if __name__ == "__main__":
    main()
