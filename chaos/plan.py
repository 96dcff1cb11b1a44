"""How large and how harsh a campaign is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    database: str
    messages: int
    faults: int
    seed: int = 1
    gap: float = 2.5
    """The mean seconds from one fault's start to the next. Faults overlap."""
    longest_fault: float = 25
    """Past 20 s a relay gives up on a silent connection, and past 10 s the server on a relay."""
    lease: float = 3
    relays: int = 4
    producers: int = 3
    rate: float | None = None
    """Messages a second. By default, enough to spread them over the faults."""
    only: tuple[str, ...] = ()
    """Kinds of fault. By default, all that apply."""
    sabotage: str | None = None
    patience: float = 60
    """Seconds without progress after which messages count as stuck."""
    time_limit: float = 1800

    @property
    def pace(self) -> float:
        return self.rate or 1.5 * self.messages / (max(self.faults, 1) * self.gap)


FULL_SIZE = {
    "postgres": (1_000_000, 200),
    "mysql": (200_000, 50),
    "mariadb": (200_000, 50),
    "sqlite": (100_000, 50),
}
"""Messages and faults."""
