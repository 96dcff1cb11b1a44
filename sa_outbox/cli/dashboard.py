"""`dashboard`."""

from typing import Any

import click

from sa_outbox.cli.target import chosen_target, target_argument, target_options

_FILE = click.Path(exists=True, dir_okay=False)

port = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8765,
    show_default=True,
    help="0: any free one.",
)


@click.command()
@target_argument
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@port
@click.option("--certfile", type=_FILE, help="Serve HTTPS with this PEM certificate.")
@click.option("--keyfile", type=_FILE, help="Its private key, if in another file.")
@click.option("--client-ca", type=_FILE, help="Require client certificates from this authority.")
@click.option("--token/--no-token", default=True, help="Print a token for this run, or not.")
@target_options
def dashboard(**options: Any) -> None:
    """Serve the dashboard and its JSON API. API keys work too."""
    from sa_outbox.cli.connecting import load
    from sa_outbox.cli.serving import serve

    serve(load(chosen_target()), **options)
