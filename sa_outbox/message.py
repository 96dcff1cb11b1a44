"""A message as a handler or a publisher sees it."""

from datetime import UTC, datetime, timedelta
from typing import Any, Generic

import msgspec
from typing_extensions import TypeVar

Payload = TypeVar("Payload", default=Any)

JSON = "application/json"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def moment(micros: int) -> datetime:
    """Convert a time stored in the database, in microseconds since 1970."""
    return _EPOCH + timedelta(microseconds=micros)


def micros_at(when: datetime) -> int:
    """The inverse of `moment`."""
    return (when - _EPOCH) // timedelta(microseconds=1)


class Message(msgspec.Struct, Generic[Payload]):
    """One delivery. `id` is the same on every attempt; `payload` is `body` decoded."""

    id: str
    topic: str
    payload: Payload
    body: bytes = b""
    headers: dict[str, str] = msgspec.field(default_factory=dict)
    content_type: str = JSON
    stream: str | None = None
    ordering_key: str | None = None
    fairness_key: str | None = None
    dedupe_key: str | None = None
    attempt: int = 1
    created_micros: int = 0

    @property
    def created_at(self) -> datetime:
        """When the message was written, by the database's clock."""
        return moment(self.created_micros)

    def __repr__(self) -> str:
        # Reprs end up in logs, where payloads do not belong.
        return f"Message(id={self.id!r}, topic={self.topic!r}, attempt={self.attempt})"
