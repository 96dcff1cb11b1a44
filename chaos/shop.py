"""The application under test: its tables, and what all its processes are told."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import asyncmy
import asyncpg
import pymysql
from sqlalchemy import BigInteger, Column, Integer, MetaData, String, Table, create_engine
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import create_async_engine

from chaos.plan import Plan
from sa_outbox import configure_sqlite

ACCOUNTS = 200
STREAM = "feed"
# SQLAlchemy does not wrap what a driver raises while a connection is being set up.
OUTAGES = (
    *(DBAPIError, OSError, pymysql.OperationalError, asyncmy.errors.OperationalError),
    *(asyncpg.PostgresConnectionError, asyncpg.InternalClientError),
)

metadata = MetaData()
accounts = Table(
    "accounts",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("version", Integer, nullable=False),
)
# One business row for each message, written beside it: the database says which ones committed.
facts = Table(
    "facts",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("message_id", String(64), nullable=False),
    Column("topic", String(32), nullable=False),
    Column("ordering_key", String(64)),
    Column("position", BigInteger, nullable=False),
    Column("role", String(16), nullable=False),
    Column("written_ms", BigInteger, nullable=False),
)
# No unique constraint on `fact`: only the inbox keeps an effect from happening twice.
effects = Table(
    "effects",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("fact", BigInteger, nullable=False),
)


@dataclass(frozen=True)
class Post:
    """What one process needs to know."""

    plan: Plan
    folder: Path
    name: str
    slot: int
    url: str
    is_async: bool
    broker_url: str
    committed: Any
    """Shared memory: for each producer, the messages whose COMMIT was acknowledged."""
    producing: Any
    """Shared memory: whether producers should go on."""
    life: int = 0
    """Different for every process that the campaign starts."""


def engine_for(url, is_async=False, **options):
    engine = (create_async_engine if is_async else create_engine)(url, **options)
    if engine.dialect.name == "sqlite":
        configure_sqlite(engine)
    return engine


def fact_row(fact, message_id, topic, key, position, role="usual"):
    return {
        "id": fact,
        "message_id": message_id,
        "topic": topic,
        "ordering_key": key,
        "position": position,
        "role": role,
        "written_ms": int(time.time() * 1000),
    }


class Journal:
    """One file for all relays. Each append is one system call, so a kill or a rival splits none."""

    def __init__(self, folder):
        self.path = folder / "deliveries"
        self._file = None

    def record(self, messages):
        self._file = self._file or os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        now = time.time()
        # A kill can cut a write short at a page's edge, which no record of this width straddles.
        lines = (f"{m.payload['fact']} {m.id} {now:.3f}".ljust(127) + "\n" for m in messages)
        os.write(self._file, "".join(lines).encode())

    def read(self):
        if self.path.exists():
            with self.path.open() as lines:
                for fact, message_id, at in map(str.split, lines):
                    yield int(fact), message_id, float(at)
