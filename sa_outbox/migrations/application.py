"""Applies the application's own Alembic revisions."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic.config import Config
from alembic.runtime.environment import EnvironmentContext
from alembic.runtime.migration import RevisionStep
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import Connection, Dialect, Engine

from sa_outbox.errors import ConfigurationError, SchemaError
from sa_outbox.migrations.connections import SpareEngine, pause, spare_engine
from sa_outbox.migrations.env_script import run_env
from sa_outbox.store.base import RelationalOutboxStore

# `alembic.context` and `alembic.op` are globals, so a process runs one env.py at a time.
_running = threading.Lock()


def upgrade_application(
    store: RelationalOutboxStore, engine: Engine, source: str | os.PathLike[str] | Config
) -> None:
    """Upgrade to every head, on the database of `engine`, whichever one env.py names."""
    config = source if isinstance(source, Config) else _read(source)
    try:
        script = ScriptDirectory.from_config(config)
    except CommandError as error:
        raise ConfigurationError(f"check script_location in the Alembic config: {error}") from error
    known = {revision.revision for revision in script.walk_revisions()}

    def pending(current: tuple[str, ...], _context: object) -> list[RevisionStep]:
        if unknown := sorted(set(current) - known):
            raise SchemaError(
                f"the database is at the application's revision {', '.join(unknown)}, and this "
                f"code ends at {', '.join(script.get_heads()) or 'base'}: deploy the code that has "
                "that revision, or call migrate() without the Alembic config"
            )
        return script._upgrade_revs("heads", current)  # type: ignore[arg-type]

    private = store.is_private(engine.url)
    with (
        _turn(engine.dialect),
        spare_engine(engine, share_pool=private) as ours,
        spare_engine(engine, share_pool=private) as lent,
        ours.connect() as connection,
        store.migration_lock(connection),
        EnvironmentContext(config, script, fn=pending, destination_rev="heads") as environment,
    ):
        _redirect(environment, connection)
        run_env(script.env_py_location, lent)
        connection.commit()


def _redirect(environment: EnvironmentContext, fallback: Connection) -> None:
    """Swap a connection that env.py found elsewhere for one to the outbox's database."""
    configure = environment.configure

    def redirected(connection: Connection | None = None, *arguments: Any, **options: Any) -> None:
        lent = connection is not None and isinstance(connection.engine, SpareEngine)
        configure(connection if lent else fallback, *arguments, **options)

    # `alembic.context` does not forward to a subclass.
    environment.configure = redirected  # type: ignore[method-assign]


def _read(source: str | os.PathLike[str]) -> Config:
    if not isinstance(source, str | os.PathLike) or not Path(source).is_file():
        raise ConfigurationError(
            f"no Alembic config at {source!r} (from {Path.cwd()}): pass the path of alembic.ini or "
            "pyproject.toml, or an alembic Config"
        )
    path = Path(source)
    if path.suffix == ".toml":
        return Config(toml_file=path)
    # As on Alembic's command line, settings may be spread over both files.
    return Config(path, toml_file=path.with_name("pyproject.toml"))


@contextmanager
def _turn(dialect: Dialect) -> Iterator[None]:
    while not _running.acquire(blocking=False):
        pause(dialect)
    try:
        yield
    finally:
        _running.release()
