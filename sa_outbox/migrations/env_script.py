"""Runs an application's env.py, which was written for the command line, inside the application.

Such a script builds an engine from a URL of its own, starts an event loop and reconfigures
logging. It also names the version table and naming conventions, so it cannot be skipped. It gets
stand-ins for those few functions through its own `import` statements; no module is patched.
"""

import asyncio
import builtins
import runpy
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from types import ModuleType
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.util import await_only, greenlet_spawn

from sa_outbox.errors import ConfigurationError


def run_env(path: str, engine: Engine) -> None:
    """Run the script so that every engine that it creates is `engine`."""

    def returning(value: object) -> Callable[..., object]:
        return lambda *_, **__: value

    lend, lend_async = returning(engine), returning(_AsyncEngine(engine))
    stand_ins = {
        "asyncio.run": partial(_run, engine),
        "logging.config.fileConfig": returning(None),
        "sqlalchemy.create_engine": lend,
        "sqlalchemy.engine_from_config": lend,
        "sqlalchemy.ext.asyncio.async_engine_from_config": lend_async,
        "sqlalchemy.ext.asyncio.create_async_engine": lend_async,
    }

    def import_(*arguments: Any, **options: Any) -> object:
        return _overlaid(__import__(*arguments, **options), stand_ins)

    runpy.run_path(path, {"__builtins__": {**vars(builtins), "__import__": import_}}, "env_py")


def _overlaid(value: object, stand_ins: Mapping[str, object]) -> object:
    if not isinstance(value, ModuleType):
        return value
    package = f"{value.__name__}."
    if not any(name.startswith(package) for name in stand_ins):
        return value

    class Overlay:
        def __getattr__(self, name: str) -> object:
            return stand_ins.get(package + name) or _overlaid(getattr(value, name), stand_ins)

    return Overlay()


def _run(engine: Engine, main: Coroutine[Any, Any, Any], **_: object) -> Any:
    if engine.dialect.is_async:
        return await_only(main)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(main)
    try:
        main.send(None)  # nothing that it awaits on a sync engine suspends
    except StopIteration as finished:
        return finished.value
    main.close()
    raise ConfigurationError(
        "env.py awaits something while migrate() blocks the event loop: use AsyncOutbox, or call "
        "migrate() in a thread"
    )


class _AsyncEngine:
    """What env.py uses of an AsyncEngine. SQLAlchemy's own refuses a sync driver."""

    def __init__(self, engine: Engine) -> None:
        self.sync_engine, self.dialect, self.url = engine, engine.dialect, engine.url
        self.connect = partial(_entered, engine.connect)
        self.begin = partial(_entered, engine.begin)

    async def dispose(self) -> None:
        """The engine is only lent."""


class _AsyncConnection:
    def __init__(self, connection: Connection) -> None:
        self.sync_connection, self.dialect = connection, connection.dialect

    async def run_sync(self, work: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return await greenlet_spawn(work, self.sync_connection, *arguments, **options)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self.run_sync, getattr(Connection, method))


@asynccontextmanager
async def _entered(
    open_: Callable[[], AbstractContextManager[Connection]],
) -> AsyncIterator[_AsyncConnection]:
    manager = await greenlet_spawn(open_)
    connection = await greenlet_spawn(manager.__enter__)
    try:
        yield _AsyncConnection(connection)
    except BaseException as error:
        await greenlet_spawn(manager.__exit__, type(error), error, error.__traceback__)
        raise
    await greenlet_spawn(manager.__exit__, None, None, None)
