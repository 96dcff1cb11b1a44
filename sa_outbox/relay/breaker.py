"""Tells an outage from one bad message, and paces the probes of a destination that is down."""

import math
import random
import threading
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
        self._lock = threading.Lock()
        self._failing: set[int] = set()  # since the last success
        self._doubts: dict[int, _Doubt] = {}
        self._last_success_start = 0.0

    def succeeded(self, seqs: Sequence[int], started: float) -> None:
        with self._lock:
            for seq in seqs:
                self._doubts.pop(seq, None)
            self._last_success_start = max(self._last_success_start, started)
            if started >= self._opened_at:
                self._failing.clear()
                self.is_open, self._trips = False, 0
            self.wary = bool(self._doubts or self._failing or self.is_open)

    def excuse(self, seq: int, asked: float | None) -> float | None:
        """How long an unavailable message should wait, or None if it is itself to blame."""
        with self._lock:
            self.wary = True
            if asked is not None:
                self._open(asked)
                return max(asked, _FIRST_PAUSE)
            doubt = self._doubts.pop(seq, None)
            working = not self.is_open and len(self._failing - {seq}) < _TRIP_AFTER - 1
            # It has failed again, although the destination has since taken others.
            guilty = doubt is not None and working and doubt.failed_at <= self._last_success_start
            times = doubt.times if doubt and not guilty else 0
            self._doubts[seq] = _Doubt(math.inf if self.is_open else monotonic(), times + 1)
            if len(self._doubts) > _MOST_DOUBTS:
                del self._doubts[next(iter(self._doubts))]
            if not guilty and len(self._failing) < _TRIP_AFTER:
                self._failing.add(seq)
            return None if guilty else _pause(times)

    def review(self, started: float) -> None:
        """After a failed call: open if it looks like an outage."""
        with self._lock:
            # Calls that were already under way at the last trip tell nothing new.
            if (self.is_open or len(self._failing) >= _TRIP_AFTER) and started >= self._opened_at:
                self._open(0)

    def _open(self, asked: float) -> None:
        """Pause for as long as the destination asked, and at least for the growing back-off."""
        now = self._opened_at = monotonic()
        if not self.is_open or now >= self.resume_at:
            self._trips += 1
            self.resume_at = now + _pause(self._trips)
        self.resume_at = max(self.resume_at, now + asked)
        # What failed in an outage is no evidence against a message, should another outage follow.
        for seq, doubt in reversed(self._doubts.items()):
            if doubt.failed_at == math.inf or doubt.failed_at <= self._last_success_start:
                break
            self._doubts[seq] = doubt._replace(failed_at=math.inf)
        self.is_open = self.wary = True
