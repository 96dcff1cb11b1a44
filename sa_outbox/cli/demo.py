"""`demo`."""

import click


@click.command()
def demo() -> None:
    """Place a few orders on a temporary SQLite file, and show what is sent."""
    from sa_outbox.cli import shop

    shop.tour()
