"""The pytest plugin. Pytest imports it on every run, so it imports the library only on use."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from sa_outbox.testing.probe import Watch


@pytest.fixture
def watch_outbox() -> Iterator["Watch"]:
    """`watch_outbox(outbox)` gives a probe of what is enqueued from then to the test's end."""
    from sa_outbox.testing.probe import Probe

    with ExitStack() as probes:

        def watch(outbox: Any) -> Any:
            return probes.enter_context(Probe(outbox))

        yield watch
