"""A relay's memory and rate at two sizes of backlog, and its CPU when idle."""

import asyncio
import json
import sys
import time
from pathlib import Path

import click
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks import harness
from sa_outbox import AsyncOutbox, Draft

IDLE_SECONDS = 10


async def measure(url, count):
    """In a process of its own, whose peak memory is then the relay's."""
    engine = create_async_engine(url)
    outbox = AsyncOutbox(engine)
    if count:
        result = await harness.drain_rate(outbox, count)
    else:
        outbox.handler("**", harness.Counter(1).handle)
        async with outbox.relay():
            await asyncio.sleep(3)
            before = time.process_time()
            await asyncio.sleep(IDLE_SECONDS)
            result = (time.process_time() - before) / IDLE_SECONDS
    await engine.dispose()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(json.dumps([result, int(status["VmHWM"].split()[0]) / 1024]))


async def in_child(count, size=256, server="postgres"):
    payload = harness.payload_of(size)
    drafts = (Draft(harness.TOPIC, payload) for _ in range(count))
    async with harness.outbox_with(drafts, server) as (_, engine):
        url = engine.url.render_as_string(hide_password=False)
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "benchmarks.footprint", "--measure", url, str(count)),
            stdout=asyncio.subprocess.PIPE,
        )
        return json.loads((await child.communicate())[0])


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(["backlog", "idle"]))
@click.option("--measure", "measuring", type=(str, int), hidden=True)
def main(parts, measuring):
    if measuring:
        asyncio.run(measure(*measuring))
        return
    if "backlog" in parts or not parts:
        row = harness.table("Backlog on PostgreSQL", "Messages/s", "Peak memory, MB")
        for count, size in ((100_000, 256), (1_000_000, 256), (1000, 1_000_000)):
            row(f"{count:,} of {size:,} bytes", *asyncio.run(in_child(count, size)))
    if "idle" in parts or not parts:
        servers = harness.reachable()

        async def all_idle():
            return await asyncio.gather(*(in_child(0, server=server) for server in servers))

        row = harness.table("Idle relay", "Share of a core")
        for server, (share, _) in zip(servers, asyncio.run(all_idle()), strict=True):
            row(harness.label(server), f"{share:.2%}")


if __name__ == "__main__":
    main()
