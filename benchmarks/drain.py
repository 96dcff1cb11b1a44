"""Draining a backlog of 256-byte JSON messages through a per-message async handler."""

import json
import time
from functools import cache

import click
from sqlalchemy import BigInteger, Column, Integer, MetaData, Table, Text, select
from sqlalchemy.ext.asyncio import async_sessionmaker

from benchmarks import harness
from benchmarks.peers import FastStreamOutbox, PgQueuer


async def ours(count, server="postgres", driver=None):
    async with harness.outbox_with(harness.plain(count), server, driver) as (outbox, _):
        return await harness.drain_rate(outbox, count)


async def theirs(kind, count, tuning, per_transaction=1000):
    """A peer is timed until its last message is handled, and not until it has stopped."""
    async with harness.database(pool_size=10) as engine:
        peer, sessions, counter = kind(engine), async_sessionmaker(engine), harness.Counter(count)
        await peer.install(sessions)
        for _ in range(count // per_transaction):
            async with sessions.begin() as session:
                await peer.send(session, per_transaction)
        await harness.settle_down(engine)
        started = time.perf_counter()
        async with peer.consume(counter.handle, **tuning):
            await counter.reached()
            return count / (time.perf_counter() - started)


@cache
def peer_rates(repeats, count=20_000):
    """Each peer's best rate, and the tuning that gave it."""
    return {
        kind.name: max(
            ((harness.median_of(repeats, theirs, kind, count, t), t) for t in kind.tunings),
            key=lambda result: result[0],
        )
        for kind in (PgQueuer, FastStreamOutbox)
    }


async def bare_loop(count, server, driver):
    """Lease 1,000 rows in one transaction, decode them, and delete them in the next."""
    rows = Table(
        "bare",
        MetaData(),
        Column("id", BigInteger, primary_key=True),
        Column("leased", Integer, nullable=False, server_default="0"),
        Column("body", Text, nullable=False),
    )
    free = select(rows.c.id, rows.c.body).where(rows.c.leased == 0).order_by(rows.c.id).limit(999)
    async with harness.database(server, driver) as engine, engine.connect() as connection:
        await connection.execution_options(isolation_level="READ COMMITTED")
        await connection.run_sync(rows.create)
        await connection.execute(rows.insert(), [{"body": harness.BODY.decode()}] * count)
        await connection.commit()
        started = time.perf_counter()
        while batch := (await connection.execute(free.with_for_update(skip_locked=True))).all():
            these = rows.c.id.in_([row.id for row in batch])
            await connection.execute(rows.update().where(these).values(leased=1))
            await connection.commit()
            for row in batch:
                json.loads(row.body)
            await connection.execute(rows.delete().where(these))
            await connection.commit()
        return count / (time.perf_counter() - started)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(["peers", "mysql"]))
@click.option("--messages", default=200_000, help="Our backlog on PostgreSQL; half on MySQL.")
@click.option("--repeats", default=3, help="Each figure is the median of this many runs.")
def main(parts, messages, repeats):
    if "peers" in parts or not parts:
        row = harness.table("PostgreSQL, asyncpg", "Messages/s", "Settings", "sa-outbox is")
        rate = harness.median_of(repeats, ours, messages)
        row("sa-outbox", rate, "default", "")
        for name, (best, tuning) in peer_rates(repeats).items():
            settings = ", ".join(f"{option}={value}" for option, value in tuning.items())
            row(name, best, settings, f"{rate / best:.1f}x")
    if "mysql" in parts or not parts:
        servers = harness.reachable(["mysql", "mariadb"])
        row = harness.table("Messages/s", "sa-outbox", "Bare loop", "Share")
        for server in servers:
            for driver in ("asyncmy", "aiomysql"):
                rate = harness.median_of(repeats, ours, messages // 2, server, driver)
                bare = harness.median_of(repeats, bare_loop, messages // 2, server, driver)
                row(f"{harness.label(server)}, {driver}", rate, bare, f"{rate / bare:.0%}")


if __name__ == "__main__":
    main()
