"""How much a lane should hold: enough to keep its workers busy, and no more."""

import math
from collections.abc import Sequence

from sa_outbox.policies import Throttle
from sa_outbox.relay.consumer import MOST_PER_CLAIM

_HORIZON = 0.05
_MOST_AHEAD = 2 * MOST_PER_CLAIM


class Pace:
    """Running estimates. Threads add to them without a lock: a lost update does no harm."""

    def __init__(self, throttles: Sequence[Throttle]) -> None:
        self._window = min((throttle.per for throttle in throttles), default=None)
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
        """Forget the estimate: messages have waited far longer than it promised."""
        self._messages, self._seconds, self._per_message = 0, 0.0, math.inf

    def claimed(self, seconds: float, messages: int, size: int) -> None:
        self._claim_seconds += (seconds - self._claim_seconds) / 4
        if messages:
            self.message_bytes = size / messages
        self._slack = min(self._slack * 2, 5) if self._lapsed else max(self._slack * 0.98, 0.005)
        self._lapsed = False

    def ahead_per_worker(self) -> float:
        """How many messages one worker gets through while the next claims come in."""
        if self._window is not None:  # permits are for free workers only
            return 0
        if self._messages:
            latest = self._seconds / self._messages
            self._messages, self._seconds = 0, 0.0
            known = self._per_message < math.inf
            self._per_message = (self._per_message + latest) / 2 if known else latest
        horizon = min(max(_HORIZON, 3 * self._claim_seconds), 0.5)
        return min(horizon / max(self._per_message, 1e-7), _MOST_AHEAD)

    def ahead(self, workers: int) -> int:
        return int(min(self.ahead_per_worker() * workers, _MOST_AHEAD))

    def lapse(self) -> float:
        """How long a permit stays good. It also lengthens the window, so it is kept short."""
        return max(min((self._window or 0) * 0.03, 5), self._claim_seconds + self._slack)
