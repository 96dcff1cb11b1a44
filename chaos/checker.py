"""Judges a campaign from the business rows and the deliveries. It uses no code of the outbox."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_WITH_EFFECTS = ("ledger", "feed")


class Fact(NamedTuple):
    """A committed business row."""

    message_id: str
    topic: str
    ordering_key: str | None
    position: int
    role: str = "usual"
    written_ms: int = 0

    @property
    def stream(self):
        return self.topic.partition(".")[0]


@dataclass
class Evidence:
    facts: Mapping[int, Fact]
    deliveries: Sequence[tuple[int, str, float]]
    """Fact, message id and time, in the order of arrival within each stream."""
    effects: Sequence[int] = ()
    """The facts that were applied behind an inbox, in the order of their rows."""
    dead: Sequence[str] = ()
    """The ids of the messages that were dead when the faults had passed, before a redrive."""
    left: Sequence[object] = ()
    """The rows that the outbox still held at the very end."""
    mishaps: Sequence[str] = ()


def check(evidence):
    """The offenders against each promise. A campaign passes if all the lists are empty."""
    facts = evidence.facts
    arrived = dict.fromkeys(fact for fact, _, _ in evidence.deliveries)
    applied = Counter(evidence.effects)
    due = {number for number, fact in facts.items() if fact.stream in _WITH_EFFECTS}
    poison = {fact.message_id for fact in facts.values() if fact.role == "poison"}
    return {
        "lost": [number for number in facts if number not in arrived],
        "phantom": [number for number in arrived if number not in facts],
        "changed id": [
            number
            for number, message_id, _ in evidence.deliveries
            if number in facts and facts[number].message_id != message_id
        ],
        "out of order": _overtaken(facts, arrived),
        "effect missing": sorted(due - applied.keys()),
        "effect repeated or unfounded": [n for n, times in applied.items() if times > (n in due)],
        "effect out of order": _overtaken(facts, applied),
        "wrongly dead": sorted({*evidence.dead} - poison),
        "poison not dead": sorted(poison - {*evidence.dead}),
        "stuck": list(evidence.left),
        "process failed": list(evidence.mishaps),
    }


def _overtaken(facts, firsts):
    """Those that first arrived after a later one of their key. A repeat may come at any time."""
    furthest, late = defaultdict(int), []
    for number in firsts:
        if (fact := facts.get(number)) and fact.ordering_key is not None:
            key = fact.stream, fact.ordering_key
            if fact.position < furthest[key]:
                late.append(number)
            furthest[key] = max(furthest[key], fact.position)
    return late
