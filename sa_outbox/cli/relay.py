"""`relay`."""

import click

from sa_outbox.cli import options
from sa_outbox.cli.target import chosen_target, target_argument, target_options


@click.command()
@target_argument
@click.option("--processes", "-p", type=click.IntRange(1, 256), default=1, help="How many relays.")
@click.option("--poll-interval", type=options.DURATION, default="1s", help="The longest poll.")
@click.option("--listen-url", metavar="URL", help="A way past a pooler, for LISTEN.")
@click.option("--drain", is_flag=True, help="Deliver what can be delivered now, and exit.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
@target_options
def relay(
    processes: int, poll_interval: float, listen_url: str | None, drain: bool, log_level: str
) -> int:
    """Run the application's handlers and routes.

    SIGTERM or Ctrl-C finishes running work and releases the rest; a second one stops at once.
    """
    from sa_outbox.cli import running, supervisor

    target = chosen_target()
    if target.app is None:
        raise click.UsageError(
            "a relay needs your handlers: name the outbox, as in shop.app:outbox"
        )
    job = running.Job(target, poll_interval, listen_url, drain, log_level.upper())
    return running.run(job) if processes == 1 else supervisor.supervise(job, processes)
