"""`demo`."""

import click

from sa_outbox.cli.dashboard import port


@click.command()
@click.option(
    "--dashboard", is_flag=True, help="Keep a busy shop running, and serve its dashboard."
)
@port
def demo(dashboard: bool, port: int) -> None:
    """Show a delivery, a rollback and a retry on SQLite."""
    from sa_outbox.cli import shop

    if not dashboard:
        return shop.tour()
    from sa_outbox.cli.serving import serve
    from sa_outbox.cli.traffic import busy_shop

    with shop.temporary_database() as engine, busy_shop(engine) as outbox:
        return serve(outbox, port)
