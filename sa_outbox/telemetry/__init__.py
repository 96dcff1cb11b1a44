"""OpenTelemetry. Both names are None unless its API is installed, so callers pay one test."""

from importlib.util import find_spec

spans: "Spans | None" = None
meters: "Meters | None" = None

if find_spec("opentelemetry") and find_spec("opentelemetry.metrics"):
    from sa_outbox.telemetry.metrics import Meters
    from sa_outbox.telemetry.tracing import Spans

    spans, meters = Spans(), Meters()
