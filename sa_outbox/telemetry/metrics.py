"""Metrics. A relay reports once for each settlement, so that they cost little for each message."""

import random
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import TypeVar
from weakref import WeakKeyDictionary

from opentelemetry import metrics
from opentelemetry.metrics import Observation
from opentelemetry.metrics import _internal as global_state

from sa_outbox.telemetry.tracing import DESTINATION, SYSTEM

T = TypeVar("T")

SAMPLES_PER_SECOND = 500
"""Recording in a histogram costs more than delivering, so above this rate it is a sample."""

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600)
_SIZES = (1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000)
_COUNTS = {
    "delivered": "Messages delivered",
    "failed": "Attempts that failed and will be repeated",
    "dead": "Messages that went dead",
}


class Meters:
    def __init__(self) -> None:
        meter = metrics.get_meter("sa_outbox")
        self._lock = threading.Lock()
        self._counts: dict[str, Counter[str]] = {name: Counter() for name in _COUNTS}
        self._backlogs: WeakKeyDictionary[object, Mapping[tuple[str, str], int]] = (
            WeakKeyDictionary()
        )
        self._sampled_at = 0.0
        for name, text in _COUNTS.items():
            observe = partial(self._observe_count, name)
            meter.create_observable_counter(f"sa_outbox.{name}", [observe], "{message}", text)
        meter.create_observable_gauge(
            "sa_outbox.backlog", [self._observe_backlog], "{message}", "Undelivered messages"
        )

        def histogram(
            name: str, unit: str, text: str, bounds: Sequence[float]
        ) -> metrics.Histogram:
            return meter.create_histogram(
                name, unit, text, explicit_bucket_boundaries_advisory=bounds
            )

        self._lag = histogram("sa_outbox.lag", "s", "From commit to delivery", _SECONDS)
        self._duration = histogram("messaging.process.duration", "s", "Time in a handler", _SECONDS)
        self._batch_size = histogram("sa_outbox.batch.size", "{item}", "Items in a batch", _SIZES)
        self._duplicates = meter.create_counter(
            "sa_outbox.inbox.duplicates", "{message}", "Duplicates that an inbox turned away"
        )

    @property
    def enabled(self) -> bool:
        """Whether the application has set a meter provider."""
        provider = metrics.get_meter_provider()
        return not isinstance(
            provider, global_state._ProxyMeterProvider | metrics.NoOpMeterProvider
        )

    def count(self, outcome: str, topics: Iterable[str]) -> None:
        with self._lock:
            self._counts[outcome].update(topics)

    def sample(self, population: Sequence[T]) -> Sequence[T]:
        now = monotonic()
        allowed = int(min(now - self._sampled_at, 1) * SAMPLES_PER_SECOND) + 1
        self._sampled_at = now
        return population if len(population) <= allowed else random.sample(population, allowed)

    def timed(self, topic: str, seconds: float, lag: float | None) -> None:
        labels = _labels(topic)
        self._duration.record(seconds, labels)
        if lag is not None:
            self._lag.record(max(lag, 0), labels)

    def batched(self, name: str, size: int) -> None:
        self._batch_size.record(size, {"sa_outbox.batcher.name": name})

    def turned_away(self, consumer: str, duplicates: int) -> None:
        self._duplicates.add(duplicates, {"messaging.consumer.group.name": consumer})

    def set_backlog(self, source: object, counts: Mapping[tuple[str, str], int]) -> None:
        """By topic and state. It is reported for as long as `source` lives."""
        with self._lock:
            self._backlogs[source] = counts

    def _observe_count(self, outcome: str, _options: object) -> list[Observation]:
        with self._lock:
            return [Observation(n, _labels(topic)) for topic, n in self._counts[outcome].items()]

    def _observe_backlog(self, _options: object) -> list[Observation]:
        with self._lock:
            total: Counter[tuple[str, str]] = Counter()
            for counts in self._backlogs.values():
                total.update(counts)
        return [Observation(n, _labels(t) | {"sa_outbox.state": s}) for (t, s), n in total.items()]


def _labels(topic: str) -> dict[str, str]:
    return SYSTEM | {DESTINATION: topic}
