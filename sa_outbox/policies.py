"""When a failed message is tried again, and how fast messages may start."""

import math
import random
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from sa_outbox.errors import ConfigurationError
from sa_outbox.options import Duration, count, seconds

FAIRNESS_KEY = "fairness_key"


@dataclass(frozen=True)
class Retry:
    """Exponential backoff. The defaults make 20 attempts over about seven hours."""

    max_attempts: int = 20
    _: KW_ONLY
    initial: Duration = 1
    factor: float = 2
    cap: Duration = 3600
    jitter: float = 0.25
    """The largest share that is taken off a delay at random."""

    def __post_init__(self) -> None:
        count(self.max_attempts, "Retry's max_attempts")
        seconds(self.initial, "Retry's initial", zero=True)
        seconds(self.cap, "Retry's cap", zero=True)
        if not (isinstance(self.factor, int | float) and 1 <= self.factor < math.inf):
            raise ConfigurationError(f"Retry's factor must be 1 or more, not {self.factor!r}")
        if not (isinstance(self.jitter, int | float) and 0 <= self.jitter <= 1):
            raise ConfigurationError(f"Retry's jitter must be from 0 to 1, not {self.jitter!r}")

    def delay(self, attempt: int) -> float:
        """Seconds to wait after this attempt, counted from 1, has failed."""
        # In logarithms, since the power itself overflows at attempt 1,025.
        growth = math.exp(min((attempt - 1) * math.log(self.factor), 100))
        initial, cap = seconds(self.initial, "", zero=True), seconds(self.cap, "", zero=True)
        return min(initial * growth, cap) * (1 - self.jitter * random.random())


@dataclass(frozen=True, init=False)
class Throttle:
    """At most `limit` starts in any window of `per`, for all that use this name, on all relays.

    `key` gives each value its own bucket: a header's name, "fairness_key", or a tuple of these.
    Messages that lack a value share one bucket, or with `missing="unthrottled"` are let through.
    """

    name: str
    limit: int
    per: float
    key: tuple[str, ...]
    missing: Literal["shared", "unthrottled"]

    def __init__(
        self,
        name: str,
        *,
        limit: int,
        per: Duration,
        key: str | tuple[str, ...] | None = None,
        missing: Literal["shared", "unthrottled"] = "shared",
    ) -> None:
        if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= 60:
            raise ConfigurationError(f"a throttle's name is 1 to 60 characters, not {name!r}")
        parts = () if key is None else key if isinstance(key, tuple | list) else (key,)
        if not all(isinstance(part, str) and part for part in parts):
            raise ConfigurationError(
                f"a throttle's key is a header's name, {FAIRNESS_KEY!r} or a tuple of these, "
                f"not {key!r}"
            )
        if missing not in ("shared", "unthrottled"):
            raise ConfigurationError(f"missing must be 'shared' or 'unthrottled', not {missing!r}")
        vars(self).update(
            name=name,
            limit=count(limit, "a throttle's limit"),
            per=seconds(per, "a throttle's per"),
            key=tuple(part.lower() for part in parts),
            missing=missing,
        )

    def bucket_of(self, fairness_key: str, headers: Mapping[str, str]) -> tuple[str, ...] | None:
        """The values that name a message's bucket, or None if it is not throttled."""
        if not self.key:
            return ()
        named = {name.lower(): value for name, value in headers.items()}
        named[FAIRNESS_KEY] = fairness_key
        values = tuple(named.get(part, "") for part in self.key)
        if all(values):
            return values
        return None if self.missing == "unthrottled" else ()

    def require_same(self, other: "Throttle", where: str) -> None:
        """Refuse a different declaration under the same name."""
        if other.name == self.name and other != self:
            raise ConfigurationError(
                f"{self} conflicts with {other}, declared {where}: "
                "make the declarations equal, or give this one another name"
            )
