"""`keys`."""

from typing import TYPE_CHECKING, Any

import click

from sa_outbox.cli import options
from sa_outbox.cli.target import with_admin

if TYPE_CHECKING:
    from sa_outbox.admin import Admin


@click.group()
def keys() -> None:
    """Create, list and revoke the dashboard's API keys."""


@keys.command()
@click.argument("name")
@click.option("--read", multiple=True, metavar="PATTERN", help="May see these topics.")
@click.option("--produce", multiple=True, metavar="PATTERN", help="May enqueue on these.")
@click.option("--admin", "manage", multiple=True, metavar="PATTERN", help="May see and change.")
@click.option("--expires", type=options.TIME, help="At this time, or after this long.")
@with_admin
def create(admin: "Admin", name: str, manage: tuple[str, ...], **grants: Any) -> None:
    """Create a key, and print its token once."""
    click.echo(admin.create_key(name, admin=manage, **grants))
    click.echo("Keep this token: it cannot be shown again.", err=True)


@keys.command("list")
@options.as_json
@with_admin
def list_keys(admin: "Admin", as_json: bool) -> None:
    """List the keys, without their tokens."""
    from msgspec.structs import asdict

    from sa_outbox.cli import output

    found = admin.api_keys()
    if as_json:
        return output.show_json(found)
    rows = []
    for key in found:
        grants = (f"{what} {' '.join(on)}" for what, on in asdict(key.grants).items() if on)
        rows.append((key.id, key.name, key.status, key.expires_at, "; ".join(grants)))
    headings = ("Id", "Name", "Status", "Expires", "Grants")
    return output.show(output.table(None, headings, rows) if rows else "No keys.")


@keys.command()
@click.argument("id")
@with_admin
def revoke(admin: "Admin", id: str) -> None:
    """Revoke a key, by its id or its token."""
    if not admin.revoke_key(id):
        raise click.ClickException("no such key, or it is revoked already: see `keys list`")
    click.echo("Revoked.")
