"""Who handles what, by the reports of the live relays."""

from itertools import combinations

from sa_outbox.admin.records import RelayStatus
from sa_outbox.admin.selection import Scope
from sa_outbox.message import moment
from sa_outbox.store.presence import RelayReport
from sa_outbox.topics import Pattern


class Roster:
    def __init__(self, live: list[RelayReport], scope: Scope) -> None:
        self._live, self._scope = live, scope
        declared = {pair for relay in live for pair in self._visible(relay).items()}
        self._consumers = [(Pattern(pattern), name) for pattern, name in sorted(declared)]

    def consumers_of(self, topic: str) -> list[str]:
        return sorted({name for pattern, name in self._consumers if pattern.matches(topic)})

    def contested(self) -> dict[str, list[str]]:
        """By the narrower of two patterns, so that it shows while no message waits."""
        names: dict[str, set[str]] = {}
        for (one, its_name), (other, other_name) in combinations(self._consumers, 2):
            if its_name != other_name and one.overlaps(other):
                narrower = min(one.text, other.text, key=lambda text: text.count("*"))
                names.setdefault(narrower, set()).update((its_name, other_name))
        return {pattern: sorted(rivals) for pattern, rivals in names.items()}

    def statuses(self) -> list[RelayStatus]:
        return [
            RelayStatus(
                relay.id,
                relay.host,
                relay.pid,
                moment(relay.started_at),
                moment(relay.seen_at),
                consumers,
                relay.delivered,
                relay.failed,
                relay.dead,
                relay.problems,
            )
            for relay in sorted(self._live, key=lambda relay: (relay.host, relay.pid, relay.id))
            if (consumers := self._visible(relay)) or self._scope.is_everything
        ]

    def _visible(self, relay: RelayReport) -> dict[str, str]:
        return {text: name for text, name in relay.consumers.items() if self._scope.covers(text)}
