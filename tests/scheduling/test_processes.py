"""Relays in three processes compete for ordered, capped and throttled messages."""

import time
from collections import Counter, defaultdict

from sa_outbox import Draft
from tests.relay.harness import until_empty
from tests.relay.programs import notes
from tests.support.waiting import wait_until

LIMIT, PER = 10, 0.25


def test_order_caps_and_throttles_hold_across_processes(rig, program, tmp_path):
    log = tmp_path / "log"
    relays = [program("compete", log, LIMIT, PER) for _ in range(3)]
    wait_until(lambda: len(notes(log)) == 3, timeout=60)
    began = time.time()
    rig.send(range(40), "throttled.run")
    for n in range(15):
        rig.commit(
            Draft(f"ordered.step{(n + key) % 3}", n, ordering_key=key, fairness_key=n % 2)
            for key in range(6)
        )
        rig.commit(Draft(f"capped.step{n % 2}", n, fairness_key=key) for key in "aaab")
    until_empty(rig)
    (tmp_path / "stop").touch()
    assert [relay.wait() for relay in relays] == [0, 0, 0]

    running, done, starts = Counter(), defaultdict(list), []
    for event, at, topic, ordering_key, fairness_key, payload in notes(log)[3:]:
        stream = topic.partition(".")[0]
        line = (stream, ordering_key or fairness_key)
        running[line] += 1 if event == "start" else -1
        assert running[line] <= {"ordered": 1, "capped": 2, "throttled": LIMIT}[stream]
        if event == "done":
            done[line].append(payload)
        if (stream, event) == ("throttled", "start"):
            starts.append(at)
    assert [done["ordered", str(key)] for key in range(6)] == [list(range(15))] * 6
    assert [len(done["capped", key]) for key in "ab"] == [45, 15]
    assert sorted(done["throttled", None]) == list(range(40))
    assert all(at - began >= n // LIMIT * PER for n, at in enumerate(sorted(starts)))
