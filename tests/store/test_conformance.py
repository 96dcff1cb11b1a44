"""The suite that third-party stores run, on ours."""

from sa_outbox.testing.conformance import StoreConformance


class TestStore(StoreConformance):
    pass
