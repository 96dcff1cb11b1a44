"""Connecting, reconnecting and closing, for every built-in publisher."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Generic, TypeAlias, TypeVar

from sa_outbox.message import Message
from sa_outbox.publishers.base import Publisher
from sa_outbox.signals import Unavailable

Item = TypeVar("Item")
Result: TypeAlias = Exception | None

FULL_PAUSE = 1.0
"""Seconds to wait for a destination that is full. That is no message's fault, as with a 429."""

_CLOSE_TIMEOUT = 1.0


def outage(destination: str, error: BaseException) -> Unavailable:
    return Unavailable(f"{destination}: {type(error).__name__}: {error}".removesuffix(": "))


def held_back() -> Unavailable:
    return Unavailable("not sent, because an earlier message of its ordering key failed")


class Link(ABC, Generic[Item]):
    """A connection that carries one batch at a time, so a failure touches no other batch."""

    @property
    def alive(self) -> bool:
        """Whether it is worth using for another batch."""
        return True

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def send(self, items: list[Item]) -> Sequence[Result]:
        """Return a result for each item. Any exception is an outage, and ends the link."""

    @abstractmethod
    async def close(self) -> None:
        """Called once, even after an `open` that failed or was cancelled."""


class LinkedPublisher(Publisher, Generic[Item]):
    """Encodes each message alone, and sends a batch over a link that it keeps for the next."""

    _destination: str

    def __init__(self) -> None:
        self._idle: list[Link[Item]] = []
        self._closing: set[asyncio.Task[None]] = set()

    @abstractmethod
    def _encode(self, message: Message) -> Item:
        """Raise to fail this message alone."""

    @abstractmethod
    def _link(self) -> Link[Item]: ...

    async def publish(self, messages: list[Message]) -> Sequence[Result] | None:
        items: list[Item] = []
        unsent: dict[int, Exception] = {}
        stopped: set[tuple[str | None, str]] = set()
        for index, message in enumerate(messages):
            if stopped and (message.stream, message.ordering_key) in stopped:
                unsent[index] = held_back()
                continue
            try:
                items.append(self._encode(message))
            except Exception as error:
                unsent[index] = error
                if message.ordering_key is not None:
                    stopped.add((message.stream, message.ordering_key))
        results = await self._send(items) if items else []
        if unsent:
            sent = iter(results)
            return [unsent[i] if i in unsent else next(sent) for i in range(len(messages))]
        return results if any(results) else None

    async def close(self) -> None:
        self._discard_idle()
        if self._closing:
            await asyncio.wait(self._closing)

    async def _send(self, items: list[Item]) -> Sequence[Result]:
        while self._idle and not self._idle[-1].alive:
            self._discard(self._idle.pop())
        fresh = not self._idle
        link = self._link() if fresh else self._idle.pop()
        sound = False
        try:
            if fresh:
                await link.open()
            results = await link.send(items)
            sound = link.alive
        except Unavailable:
            raise
        except Exception as error:
            raise outage(self._destination, error) from error
        finally:
            self._idle.append(link)
            if not sound:
                # What broke or froze this link has probably done the same to the idle ones.
                self._discard_idle()
        return results

    def _discard_idle(self) -> None:
        while self._idle:
            self._discard(self._idle.pop())

    def _discard(self, link: Link[Item]) -> None:
        task = asyncio.create_task(_close_promptly(link))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)


async def _close_promptly(link: Link[Item]) -> None:
    async def close() -> None:
        with suppress(Exception):
            await link.close()

    # A frozen peer never answers a goodbye, and clients wait for it again when first cancelled.
    closing = asyncio.create_task(close())
    for patience in (_CLOSE_TIMEOUT, 0.05, 0.05, 0.05):
        await asyncio.wait([closing], timeout=patience)
        if not closing.cancel():
            return
