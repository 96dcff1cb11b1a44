"""How a database carries wake-ups between processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from sqlalchemy import Connection


class Notifications(ABC):
    """A signal with no content, which may be lost."""

    @abstractmethod
    def send(self, connection: Connection) -> None:
        """Signal every listener when this transaction commits."""

    @abstractmethod
    def is_pooled(self, connection: Connection) -> bool:
        """Whether a pooler stands between this connection and its session."""

    @abstractmethod
    def subscribe(self, connection: Connection, wake: Callable[[], None]) -> None:
        """Have `wake` called for each signal. Repeated on a connection, to test it."""

    @abstractmethod
    def receiving(
        self, driver: object, wake: Callable[[], None], lost: Callable[[], None]
    ) -> AbstractContextManager[None]:
        """Read signals from the otherwise unused driver connection on the running event loop."""
