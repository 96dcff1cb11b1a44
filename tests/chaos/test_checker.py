from dataclasses import replace

import pytest

from chaos import soak
from chaos.checker import Evidence, Fact, check
from chaos.report import Report, figures

FACTS = {
    1: Fact("a", "orders.placed", "k", 10, written_ms=1000),
    2: Fact("b", "orders.paid", "k", 20, written_ms=2000),
    3: Fact("c", "ledger.posted", "k", 1, written_ms=3000),
    4: Fact("d", "ledger.posted", "k", 2, written_ms=9000),
    5: Fact("e", "clicks.seen", None, 9, role="poison"),
    6: Fact("f", "clicks.seen", None, 8, written_ms=9000),
}


def arrivals(*numbers):
    return [(number, FACTS[number].message_id, 10.0 + at) for at, number in enumerate(numbers)]


SOUND = Evidence(FACTS, arrivals(1, 2, 3, 4, 5, 6), effects=[3, 4], dead=["e"])


def broken(evidence):
    return Report(check(evidence), {}).broken


def test_sound_evidence_passes():
    assert broken(SOUND) == {}


def test_a_repeat_may_follow_later_messages():
    repeated = replace(SOUND, deliveries=arrivals(1, 2, 1, 3, 4, 5, 6, 3))
    assert broken(repeated) == {}
    assert figures(repeated, [])["repeats"] == "2 (33.33%)"


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"deliveries": arrivals(1, 3, 4, 5, 6)}, {"lost": [2]}),
        ({"deliveries": [*SOUND.deliveries, (7, "g", 0)]}, {"phantom": [7]}),
        ({"deliveries": [*SOUND.deliveries, (1, "z", 0)]}, {"changed id": [1]}),
        ({"deliveries": arrivals(2, 1, 2, 3, 4, 5, 6)}, {"out of order": [1]}),
        ({"effects": [3]}, {"effect missing": [4]}),
        ({"effects": [3, 3, 4]}, {"effect repeated or unfounded": [3]}),
        ({"effects": [3, 4, 7]}, {"effect repeated or unfounded": [7]}),
        ({"effects": [4, 3]}, {"effect out of order": [3]}),
        ({"dead": ["e", "f"]}, {"wrongly dead": ["f"]}),
        ({"dead": []}, {"poison not dead": ["e"]}),
        ({"left": ["a row"]}, {"stuck": ["a row"]}),
        ({"mishaps": ["relay-0 did not stop"]}, {"process failed": ["relay-0 did not stop"]}),
    ],
)
def test_each_breach_is_found_and_named(change, found):
    assert broken(replace(SOUND, **change)) == found


def test_recovery_lasts_until_everything_written_before_has_arrived():
    # By second 4, facts 1 to 3 were written; the last of them arrives at second 12.
    found = figures(SOUND, [("kill_relay", 4.0)])
    assert found["kill relay"] == "1, recovery median 8.00 s, 95% 8.00 s, longest 8.00 s"


@pytest.mark.parametrize(
    ("sample", "found"),
    [
        (lambda at: (100 * at, 50, [80, 90]), set()),
        (lambda at: (100 * at, 20 * at, [80, 90]), {"backlog unbounded"}),
        (lambda at: (100 * at, 50, [80, 90 + at]), {"memory grew"}),
        (lambda at: (50 * at, 50, [80, 90]), {"load not kept up"}),
    ],
)
def test_a_soak_is_judged_by_backlog_memory_and_load(sample, found):
    samples = [soak.Sample(at, *sample(at)) for at in range(60)]
    assert Report(soak.judge(samples, 100), {}).broken.keys() == found
