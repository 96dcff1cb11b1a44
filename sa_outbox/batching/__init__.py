"""Turn many small requests of one process into few large ones."""

from sa_outbox.batching.batcher import Batcher
from sa_outbox.batching.dispatcher import Dispatcher
from sa_outbox.batching.errors import InvalidResults, QueueClosed, QueueFull, Unanswered
from sa_outbox.batching.request import Request

__all__ = [
    "Batcher",
    "Dispatcher",
    "InvalidResults",
    "QueueClosed",
    "QueueFull",
    "Request",
    "Unanswered",
]
