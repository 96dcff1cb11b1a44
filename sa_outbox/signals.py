"""What a handler raises to steer a delivery."""

from datetime import timedelta

from sa_outbox.options import seconds


class Reject(Exception):
    """Raised by a handler: no retry can help, so the message goes dead now."""


class RetryAfter(Exception):
    """Raised by a handler: this attempt failed, and the next is due after `delay`."""

    delay: float = 1.0  # for a subclass with an `__init__` of its own

    def __init__(self, delay: float | timedelta, reason: str = "") -> None:
        self.delay = seconds(delay, "RetryAfter's delay", zero=True)
        super().__init__(reason or f"retry after {self.delay:g} s")


class Unavailable(Exception):
    """Raised by a handler: the destination is down, so back off and spend no attempt.

    `retry_after` passes on the destination's own request for a pause.
    """

    retry_after: float | None = None

    def __init__(self, reason: str = "", *, retry_after: float | timedelta | None = None) -> None:
        self.retry_after = (
            None if retry_after is None else seconds(retry_after, "retry_after", zero=True)
        )
        super().__init__(reason)
