"""LISTEN and NOTIFY, on each driver."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.util import await_only

from sa_outbox.store.notifications import Notifications


class ListenNotify(Notifications):
    def __init__(self, table: str) -> None:
        self._channel = "sa_outbox_" + blake2b(table.encode(), digest_size=8).hexdigest()

    def send(self, connection: Connection) -> None:
        connection.exec_driver_sql(f"NOTIFY {self._channel}")

    def is_pooled(self, connection: Connection) -> bool:
        # A pooler invents the process id that it announces in the handshake.
        driver: Any = connection.connection.driver_connection
        announced = driver.get_server_pid() if _is_asyncpg(driver) else driver.info.backend_pid
        return bool(announced != connection.exec_driver_sql("SELECT pg_backend_pid()").scalar())

    def subscribe(self, connection: Connection, wake: Callable[[], None]) -> None:
        connection.exec_driver_sql(f"LISTEN {self._channel}")
        driver: Any = connection.connection.driver_connection
        if self._channel not in connection.info:
            connection.info[self._channel] = True
            if _is_asyncpg(driver):
                await_only(driver.add_listener(self._channel, lambda *_: wake()))
            elif hasattr(driver, "add_notify_handler"):
                driver.add_notify_handler(lambda _: wake())

    @contextmanager
    def receiving(
        self, driver: Any, wake: Callable[[], None], lost: Callable[[], None]
    ) -> Iterator[None]:
        if _is_asyncpg(driver):  # reads its socket by itself

            def ended(_: object) -> None:
                lost()

            driver.add_termination_listener(ended)
            try:
                yield
            finally:
                driver.remove_termination_listener(ended)
            return

        loop, socket = asyncio.get_running_loop(), driver.fileno()

        def read() -> None:
            try:
                _discard_notifications(driver)
            except Exception:
                loop.remove_reader(socket)
                lost()
            wake()

        loop.add_reader(socket, read)
        try:
            yield
        finally:
            loop.remove_reader(socket)


def _is_asyncpg(driver: object) -> bool:
    return hasattr(driver, "add_listener")


def _discard_notifications(driver: Any) -> None:
    if hasattr(driver, "pgconn"):  # psycopg
        driver.pgconn.consume_input()
        while driver.pgconn.notifies():
            pass
    else:  # psycopg2
        driver.poll()
        driver.notifies.clear()
