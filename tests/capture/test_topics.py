from itertools import product

import pytest

from sa_outbox import ConfigurationError, Outbox
from sa_outbox.topics import Pattern


def expands_to(pattern, topic):
    if not pattern:
        return not topic
    if pattern[0] == "**":
        return any(expands_to(pattern[1:], topic[n:]) for n in range(len(topic) + 1))
    return bool(topic) and pattern[0] in ("*", topic[0]) and expands_to(pattern[1:], topic[1:])


def test_matching_and_overlap_agree_with_enumeration():
    topics = [t for n in range(1, 6) for t in product("ab", repeat=n)]
    patterns = [p for n in range(1, 4) for p in product(["a", "b", "*", "**"], repeat=n)]
    sets = {Pattern(".".join(p)): {t for t in topics if expands_to(p, t)} for p in patterns}
    for pattern, matched in sets.items():
        assert {t for t in topics if pattern.matches(".".join(t))} == matched
        for other, theirs in sets.items():
            assert pattern.overlaps(other) == bool(matched & theirs), (pattern, other)


@pytest.mark.parametrize("pattern", ["", "orders.", "orders*", "a.***", None, int, print])
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(ConfigurationError, match="not a topic pattern"):
        Outbox().handler(pattern)
