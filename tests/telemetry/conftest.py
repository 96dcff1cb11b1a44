"""The real SDK. Providers are global and can be set only once, so each test undoes its own."""

import pytest
from opentelemetry import metrics, trace
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from sa_outbox import telemetry


@pytest.fixture
def finished_spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    monkeypatch.setattr(telemetry, "spans", telemetry.Spans())
    return lambda name: [span for span in exporter.get_finished_spans() if span.name == name]


@pytest.fixture
def scrape(monkeypatch):
    """The sum of a Prometheus series over the samples that have these labels."""
    provider = MeterProvider(metric_readers=[PrometheusMetricReader()])
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", provider)
    monkeypatch.setattr(telemetry, "meters", telemetry.Meters())

    def total(name, **labels):
        families = text_string_to_metric_families(generate_latest().decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    yield total
    provider.shutdown()
