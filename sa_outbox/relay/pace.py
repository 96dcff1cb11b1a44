"""How much a lane should hold: enough to keep its workers busy, and no more."""

import math
import sys

from sa_outbox.relay.consumer import MOST_PER_CLAIM, Consumer

BRISK = 500
"""Messages within the horizon from which a pace counts as brisk."""

_HORIZON = 0.05
_MOST_AHEAD = 2 * MOST_PER_CLAIM


class Pace:
    """Running estimates. Threads add to them without a lock: a lost update does no harm."""

    def __init__(self, consumer: Consumer) -> None:
        self._window = min((throttle.per for throttle in consumer.throttles), default=None)
        self._most_ahead = min(
            [_MOST_AHEAD, *(t.limit / t.per * _HORIZON for t in consumer.throttles)]
        )
        self._run_in_batch = (consumer.batch_size or 1) if consumer.runs else 1
        self._first_claim = consumer.concurrency * (consumer.batch_size or 1)
        self._messages, self._seconds = 0, 0.0
        self._per_message = math.inf  # one worker's seconds
        self._claim_seconds = 0.005
        self._slack, self._lapsed = 0.005, False
        self.message_bytes = 0.0

    def worked(self, messages: int, seconds: float) -> None:
        self._messages += messages
        self._seconds += seconds

    def permit_lapsed(self) -> None:
        self._lapsed = True

    def stalled(self) -> None:
        """Messages have waited far longer than the estimate promised."""
        self._messages, self._seconds, self._per_message = 0, 0.0, 1.0

    def patience(self) -> float:
        """Seconds of waiting after which messages go back, for other relays and other keys."""
        return 1.0 if self._per_message < math.inf else 0.1

    def claimed(self, seconds: float, messages: int, size: int) -> None:
        self._claim_seconds += (seconds - self._claim_seconds) / 4
        if messages:
            self.message_bytes = size / messages
        self._slack = min(self._slack * 2, 5) if self._lapsed else max(self._slack * 0.98, 0.005)
        self._lapsed = False

    def ahead_per_worker(self) -> float:
        """How many messages one worker gets through while the next claims come in."""
        if self._messages:
            latest = self._seconds / self._messages
            self._messages, self._seconds = 0, 0.0
            known = min(self._per_message, 8 * latest)  # so that one stall is soon forgotten
            self._per_message = (known + latest) / 2
        horizon = min(max(_HORIZON, 3 * self._claim_seconds), 0.5)
        if self._window is not None:  # a permit needs a worker that is free well before it lapses
            horizon = min(horizon, self.lapse() / 4)
        return min(horizon / max(self._per_message, 1e-7), _MOST_AHEAD)

    def ahead(self, workers: int) -> int:
        return int(min(self.ahead_per_worker() * workers, self._most_ahead))

    def longest_run(self) -> int:
        """How many of one key to hold. They occupy one worker, so more would crowd out others."""
        if self._window is not None:
            return 1
        ahead = int(self.ahead_per_worker())
        if self._per_message == math.inf:
            return self._first_claim
        # At this pace, parking the surplus would take longer than delivering it.
        return sys.maxsize if ahead >= BRISK else self._run_in_batch + ahead

    def lapse(self) -> float:
        """How long a permit stays good. It also lengthens the window, so it is kept short."""
        return max(min((self._window or 0) * 0.03, 5), self._claim_seconds + self._slack)
