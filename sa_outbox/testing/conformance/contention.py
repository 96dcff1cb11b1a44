"""Writers and whole relays, all at once."""

import logging
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from sa_outbox.message import Message
from sa_outbox.policies import Retry
from sa_outbox.signals import RetryAfter
from sa_outbox.testing.conformance.rig import Rig

_WRITERS, _ROUNDS = 4, 20


class Contention:
    def test_competing_relays_deliver_everything_once_and_in_order(
        self, rig: Rig, caplog: pytest.LogCaptureFixture
    ) -> None:
        received: defaultdict[str | None, list[int]] = defaultdict(list)

        @rig.outbox.handler("jobs.*", retry=Retry(initial=0))
        def handle(message: Message) -> None:
            if message.payload % 7 == 0 and message.attempt == 1:
                raise RetryAfter(0)
            received[message.ordering_key or message.dedupe_key].append(message.payload)

        def write(writer: int) -> None:
            for n in range(_ROUNDS):
                with rig.engine.begin() as connection:
                    enqueue = rig.outbox.enqueue
                    enqueue(connection, f"jobs.step{n % 3}", n, ordering_key=f"writer {writer}")
                    enqueue(connection, "jobs.plain", n, fairness_key=writer)
                    enqueue(connection, "jobs.once", n, dedupe_key=f"round {n}")

        with ExitStack() as stack, ThreadPoolExecutor(_WRITERS) as threads:
            for _ in range(3):
                stack.enter_context(rig.outbox.relay(poll_interval=0.05))
            list(threads.map(write, range(_WRITERS)))
            deadline = time.monotonic() + 60
            while rig.count():
                assert time.monotonic() < deadline, f"stranded: {rig.rows()}"
                time.sleep(0.02)

        rounds = list(range(_ROUNDS))
        assert sorted(received.pop(None)) == sorted(rounds * _WRITERS)
        assert received == {
            **{f"writer {writer}": rounds for writer in range(_WRITERS)},
            **{f"round {n}": [n] for n in rounds},
        }
        assert [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING] == []
