"""Kafka, with an idempotent producer and acknowledgement by all in-sync replicas."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from sa_outbox.errors import ConfigurationError
from sa_outbox.message import Message
from sa_outbox.publishers._headers import Headers
from sa_outbox.publishers._links import Link, LinkedPublisher, Result
from sa_outbox.publishers._setup import Name, extra, namer
from sa_outbox.publishers._threads import ThreadLink
from sa_outbox.signals import Reject, Unavailable

with extra("kafka"):
    from confluent_kafka import KafkaError, KafkaException, Producer

__all__ = ["KafkaPublisher"]

_DEFAULTS = {
    "partitioner": "murmur2_random",  # the Java client's, so equal keys meet in one partition
    # A partition without a leader, or a missing topic, fails alone before the batch times out.
    "delivery.timeout.ms": 10_000,
    "topic.metadata.propagation.max.ms": 2_000,
    "logger": logging.getLogger(__name__),
}
_GUARANTEES = {
    "enable.idempotence": ("true",),
    "acks": ("all", "-1"),
    "request.required.acks": ("all", "-1"),
    "delivery.report.only.error": ("false",),
}
_REFUSALS = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.TOPIC_EXCEPTION,
}
_OUTAGES = {KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION}


class _Record(NamedTuple):
    topic: str
    key: str | None
    value: bytes
    headers: dict[str, Any]


class KafkaPublisher(LinkedPublisher[_Record]):
    """Produces records keyed by the ordering key. `config` holds librdkafka's properties."""

    _destination = "Kafka"
    batch_size = 1000
    concurrency = 2

    def __init__(
        self,
        bootstrap_servers: str | Sequence[str],
        *,
        topic: Name = None,
        config: Mapping[str, Any] | None = None,
        cloudevents_source: str | None = None,
    ) -> None:
        super().__init__()
        if not bootstrap_servers:
            raise ConfigurationError("bootstrap_servers must name a broker, as in 'kafka:9092'")
        if not isinstance(bootstrap_servers, str):
            bootstrap_servers = ",".join(bootstrap_servers)
        config = config or {}
        for name, allowed in _GUARANTEES.items():
            if name in config and str(config[name]).lower() not in allowed:
                raise ConfigurationError(
                    f"Leave {name} out of config: safe delivery needs it to be {allowed[0]}"
                )
        self._config = {
            **_DEFAULTS,
            **config,
            "bootstrap.servers": bootstrap_servers.removeprefix("kafka://"),
            "enable.idempotence": True,
            "acks": "all",
        }
        self._topic = namer(topic, "topic")
        self._headers = Headers(cloudevents_source, prefix="ce_")

    def _link(self) -> Link[_Record]:
        return _Producer(self._config)

    def _encode(self, message: Message) -> _Record:
        own = {
            "message-id": message.id,
            "message-topic": message.topic,
            "content-type": message.content_type,
        }
        headers = self._headers.of(message, own)
        return _Record(self._topic(message), message.ordering_key, message.body, headers)


class _Producer(ThreadLink[_Record]):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self._config = config

    def _open(self) -> None:
        self._errors: list[KafkaError] = []
        self._producer = Producer(self._config | {"error_cb": self._errors.append})

    def _close(self) -> None:
        self._producer.purge()
        self._producer.flush(0)
        del self._producer  # its destructor blocks, so it must run on this thread

    def _send(self, items: list[_Record]) -> list[Result]:
        self._producer.poll(0)
        if self._is_down():  # while idle, and the client would not say so a second time
            self._close()
            self._open()
        self._errors.clear()
        results = self._produce(items)
        if len(items) > 1:
            # A broker refuses a whole record batch for one record, so each is tried again alone.
            for index, result in enumerate(results):
                if isinstance(result, Reject):
                    [results[index]] = self._produce([items[index]])
        # A producer remembers a forbidden or missing topic long after that is put right.
        self._broken = any(isinstance(result, Unavailable) for result in results)
        return results

    def _is_down(self) -> bool:
        return any(error.code() in _OUTAGES or error.fatal() for error in self._errors)

    def _produce(self, items: list[_Record]) -> list[Result]:
        results: list[Result] = [Unavailable("Kafka: no acknowledgement")] * len(items)

        def report(index: int, error: KafkaError | None, _record: object = None) -> None:
            if error is None:
                results[index] = None
            else:
                kind = Reject if error.code() in _REFUSALS else Unavailable
                results[index] = kind(f"Kafka: {error.str()}")

        for index, (topic, key, value, headers) in enumerate(items):
            try:
                self._producer.produce(
                    topic, value, key, headers=headers, on_delivery=partial(report, index)
                )
            except KafkaException as error:
                report(index, error.args[0])
        while self._producer.flush(0.05):
            if self._abandoned or self._is_down():
                reasons = dict.fromkeys(error.str() for error in self._errors[-2:])
                raise Unavailable(f"Kafka: {'; '.join(reasons)}")
        return results
