"""What OpenTelemetry costs a relay that drains 256-byte messages on PostgreSQL."""

import asyncio
import statistics
import subprocess
import sys

import click
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

from benchmarks import drain, harness

SETUPS = {
    "no provider": lambda: None,
    "metrics": lambda: metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()])),
    "a span for every message": lambda: trace.set_tracer_provider(TracerProvider()),
}


@click.command()
@click.option("--messages", default=200_000)
@click.option("--repeats", default=5, help="Each figure is the median of this many runs.")
@click.option("--only", type=click.Choice(list(SETUPS)), hidden=True)
def main(messages, repeats, only):
    if only:  # a provider can be set only once in a process
        SETUPS[only]()
        print(asyncio.run(drain.ours(messages // 10 if "span" in only else messages)))
        return
    rates = {name: [] for name in SETUPS}
    for _ in range(repeats):
        for name, runs in rates.items():
            command = ["-m", "benchmarks.telemetry", "--only", name, f"--messages={messages}"]
            runs.append(float(subprocess.check_output([sys.executable, *command])))
    row = harness.table("Telemetry", "Messages/s", "Cost")
    for name, runs in rates.items():
        rate = statistics.median(runs)
        row(name, rate, f"{1 - rate / statistics.median(rates['no provider']):.0%}")


if __name__ == "__main__":
    main()
