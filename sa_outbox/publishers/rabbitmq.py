"""RabbitMQ, with publisher confirms."""

import asyncio
from typing import Any, NamedTuple, cast

from sa_outbox.errors import ConfigurationError
from sa_outbox.message import Message
from sa_outbox.publishers._headers import Headers
from sa_outbox.publishers._links import FULL_PAUSE, Link, LinkedPublisher, Result, outage
from sa_outbox.publishers._setup import Name, checked_url, extra, namer
from sa_outbox.signals import Reject, Unavailable

with extra("rabbitmq"):
    import aio_pika
    from aiormq import Channel, exceptions, spec
    from aiormq.abc import ChannelFrame
    from pamqp.body import ContentBody
    from pamqp.header import ContentHeader

__all__ = ["RabbitMQPublisher"]

_PERSISTENT = 2
_HEADER_BYTES = 128_000  # the properties must fit in one frame, of 128 KiB by default


class _Publication(NamedTuple):
    routing_key: str
    body: bytes
    properties: spec.Basic.Properties


class RabbitMQPublisher(LinkedPublisher[_Publication]):
    """Publishes persistent messages to an existing exchange. `options` go to `aio_pika.connect`.

    With `mandatory`, a message that reaches no queue is not delivered.
    """

    _destination = "RabbitMQ"
    concurrency = 2

    def __init__(
        self,
        url: str,
        *,
        exchange: str = "",
        routing_key: Name = None,
        mandatory: bool = True,
        cloudevents_source: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        try:
            spec.Basic.Publish(exchange=exchange).marshal()
        except (TypeError, ValueError, AttributeError):
            raise ConfigurationError(
                f"exchange must be the name of an exchange, not {exchange!r}"
            ) from None
        self._options = {"url": checked_url(url, "amqp", "amqps"), **options}
        self._exchange, self._mandatory = exchange, mandatory
        self._routing_key = namer(routing_key, "routing_key", empty=True)
        self._headers = Headers(cloudevents_source)

    def _link(self) -> Link[_Publication]:
        return _Channel(self._options, self._exchange, self._mandatory)

    def _encode(self, message: Message) -> _Publication:
        key = self._routing_key(message)
        headers: dict[str, Any] = self._headers.of(message, {})
        for text in (key, message.id, message.topic, message.content_type):
            if len(text.encode()) > 255:
                raise Reject("RabbitMQ takes routing keys, ids and topics of up to 255 bytes")
        if headers:
            if any(len(name.encode()) > 128 for name in headers):
                raise Reject("RabbitMQ takes header names of up to 128 bytes")
            if sum(len(f"{k}{v}".encode()) + 6 for k, v in headers.items()) > _HEADER_BYTES:
                raise Reject(f"RabbitMQ takes up to {_HEADER_BYTES:,} bytes of headers")
        properties = spec.Basic.Properties(
            content_type=message.content_type,
            delivery_mode=_PERSISTENT,
            headers=headers or None,
            message_id=message.id,
            message_type=message.topic,
            timestamp=message.created_at,
        )
        return _Publication(key, message.body, properties)


class _Channel(Link[_Publication]):
    def __init__(self, options: dict[str, Any], exchange: str, mandatory: bool) -> None:
        self._options, self._exchange, self._mandatory = options, exchange, mandatory
        self._connection: aio_pika.abc.AbstractConnection | None = None

    @property
    def alive(self) -> bool:
        return not self._channel.is_closed

    async def open(self) -> None:
        self._connection = self._connection or await aio_pika.connect(**self._options)
        channel = await self._connection.channel(on_return_raises=True)
        self._channel = cast(Channel, await channel.get_underlay_channel())

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()

    async def send(self, items: list[_Publication]) -> list[Result]:
        # The client matches a returned message by its id, so equal ids cannot be in flight at once.
        if len({item.properties.message_id for item in items}) < len(items):
            return [await self._send_alone(item) for item in items]
        answers = await self._publish(items)
        # RabbitMQ refuses a message by closing the channel, which fails its neighbours too.
        refusals = (exceptions.ChannelPreconditionFailed, exceptions.ChannelAccessRefused)
        if len(items) > 1 and any(isinstance(answer, refusals) for answer in answers):
            return [
                await self._send_alone(item) if isinstance(answer, BaseException) else None
                for item, answer in zip(items, answers, strict=True)
            ]
        return [self._result(item, answer) for item, answer in zip(items, answers, strict=True)]

    async def _send_alone(self, item: _Publication) -> Result:
        if not self.alive:
            await self.open()
        return (await self.send([item]))[0]

    async def _publish(self, items: list[_Publication]) -> list[object]:
        """Do what `basic_publish` does, but with one write and no task for each message.

        That more than doubles the rate. The client still matches confirms and returns.
        """
        channel, size = self._channel, self._channel.max_content_size
        frames: list[Any] = []
        confirms = []
        for key, body, properties in items:
            frames.append(spec.Basic.Publish(0, self._exchange, key, self._mandatory))
            frames.append(ContentHeader(0, len(body), properties))
            frames += [ContentBody(body[at : at + size]) for at in range(0, len(body), size)]
            channel.delivery_tag += 1
            channel.message_id_delivery_tag[str(properties.message_id)] = channel.delivery_tag
            confirms.append(channel.create_future())  # fails when the channel closes
            channel.confirmations[channel.delivery_tag] = confirms[-1]
        await channel.write_queue.put(ChannelFrame.marshall(channel.number, frames))
        answers = await asyncio.gather(*confirms, return_exceptions=True)
        channel.message_id_delivery_tag.clear()
        return answers

    def _result(self, item: _Publication, answer: object) -> Result:
        match answer:
            case spec.Basic.Ack():
                return None
            case exceptions.PublishError():
                return Unavailable(
                    f"RabbitMQ: no queue is bound to the exchange {self._exchange!r} "
                    f"for the routing key {item.routing_key!r}"
                )
            case exceptions.DeliveryError():
                return Unavailable("RabbitMQ: a queue is full or failing", retry_after=FULL_PAUSE)
            case exceptions.ChannelPreconditionFailed():
                return Reject(f"RabbitMQ: {answer}")
            case BaseException():
                return outage("RabbitMQ", answer)
        return Unavailable("RabbitMQ: the message was not confirmed")
