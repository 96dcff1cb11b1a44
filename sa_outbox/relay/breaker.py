"""Tells an outage from one bad message, and paces the probes of a destination that is down."""

import random
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

_TRIP_AFTER = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_MOST_DOUBTS = 10_000


class _Doubt(NamedTuple):
    failed_at: float
    times: int


def _pause(times: int) -> float:
    longest: float = min(_FIRST_PAUSE * 2 ** min(times, 20), _LONGEST_PAUSE)
    return longest * random.uniform(0.75, 1)


class Breaker:
    """While it is open the lane sends one message at a time, each after a pause."""

    def __init__(self) -> None:
        self.wary = False
        """Whether successes are news."""
        self.is_open = False
        self.resume_at = 0.0
        self._opened_at = 0.0
        self._trips = 0
        self._failing: set[int] = set()  # since the last success
        self._doubts: dict[int, _Doubt] = {}
        self._last_success_start = 0.0

    def succeeded(self, seqs: Sequence[int], started: float) -> None:
        for seq in seqs:
            self._doubts.pop(seq, None)
        self._last_success_start = max(self._last_success_start, started)
        if started >= self._opened_at:
            self._failing.clear()
            self.is_open, self._trips = False, 0
        self.wary = bool(self._doubts or self._failing or self.is_open)

    def is_to_blame(self, seq: int) -> bool:
        """Whether a message has failed again although the destination has since taken others."""
        doubt = self._doubts.get(seq)
        working = not self.is_open and len(self._failing - {seq}) < _TRIP_AFTER - 1
        if doubt is None or not working or doubt.failed_at > self._last_success_start:
            return False
        self._doubts[seq] = _Doubt(monotonic(), 0)
        return True

    def failed(self, seq: int) -> float:
        """Note a failure that may be an outage; return how long that message should wait."""
        self.wary = True
        times = self._doubts.pop(seq, _Doubt(0, 0)).times
        self._doubts[seq] = _Doubt(monotonic(), times + 1)
        if len(self._doubts) > _MOST_DOUBTS:
            del self._doubts[next(iter(self._doubts))]
        if len(self._failing) < _TRIP_AFTER:
            self._failing.add(seq)
        return _pause(times)

    def review(self, started: float) -> bool:
        """After a failed call: open if it looks like an outage, and say whether that is news."""
        # Calls that were already under way at the last trip tell nothing new.
        if (self.is_open or len(self._failing) >= _TRIP_AFTER) and started >= self._opened_at:
            return self.open_for(0)
        return False

    def open_for(self, asked: float) -> bool:
        """Pause for as long as the destination asked, and at least for the growing back-off."""
        was_open, self.is_open, self.wary = self.is_open, True, True
        now = self._opened_at = monotonic()
        if not was_open or now >= self.resume_at:
            self._trips += 1
            self.resume_at = now + _pause(self._trips)
        self.resume_at = max(self.resume_at, now + asked)
        return not was_open
