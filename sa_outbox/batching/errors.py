"""What a Batcher or a Dispatcher raises."""

from sa_outbox.errors import OutboxError


class QueueFull(OutboxError):
    """The submission did not fit within `max_pending`. None of it was queued."""


class QueueClosed(OutboxError):
    """The Batcher or Dispatcher is not open."""


class InvalidResults(OutboxError, ValueError):
    """A batch's handler did not return one result for each item."""


class Unanswered(OutboxError):
    """A worker took the request and stopped without answering. The work may have been done."""
