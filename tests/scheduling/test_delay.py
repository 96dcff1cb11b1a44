"""Delayed messages, and cancelling."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

from sa_outbox import InvalidMessage, Reject
from sa_outbox.message import micros_at
from sa_outbox.testing.conformance.rig import payloads
from tests.relay.harness import NEVER, Blocked, on_postgres, on_sqlite, raising, receiver


def test_a_relay_wakes_for_each_due_time_whatever_its_poll_interval(rig, no_polling):
    late = {}
    rig.outbox.handler("jobs.*", lambda m: late.update({m.payload: rig.now() - m.created_micros}))
    received = receiver(rig.outbox, "last")
    rig.send([3600], delay=3600)
    rig.send([0.3], delay=0.3, ordering_key="key", stream="s")
    with rig.outbox.relay(**NEVER):
        rig.send([0.1], delay=timedelta(seconds=0.1), ordering_key="key", stream="s")
        rig.send([0.5], "last", delay=0.5, dedupe_key="also new", ordering_key="key", stream="s")
        received.wait_for(1)
    assert list(late) == [0.3, 0.1]
    assert late[0.3] >= 0.25e6
    assert payloads(rig.rows()) == [3600]


@on_sqlite
def test_a_moment_is_due_in_any_time_zone_and_a_past_one_at_once(rig):
    received = receiver(rig.outbox)
    future = datetime.now(timezone(timedelta(hours=-11))) + timedelta(hours=1)
    rig.send(["future"], delay=future)
    rig.send(["future, deduped"], delay=future, dedupe_key="key")
    rig.send(["past"], delay=datetime(1960, 1, 1, tzinfo=UTC))
    rig.outbox.drain()
    assert received.payloads == ["past"]
    assert [row.due_at for row in rig.rows()] == [micros_at(future)] * 2


@on_sqlite
@pytest.mark.parametrize("delay", [datetime(2040, 1, 1), -1, float("nan"), "5m"], ids=str)
def test_an_unclear_delay_is_refused(rig, delay):
    with pytest.raises(InvalidMessage, match="delay"):
        rig.send([1], delay=delay)


@on_postgres
def test_a_burst_of_due_messages_is_delivered_whole(rig):
    receiver(rig.outbox)
    rig.send(range(2500), delay=1e-6)
    assert rig.outbox.drain() == 2500


@on_sqlite
def test_cancel_removes_a_waiting_message_and_wakes_what_it_held(rig, no_polling):
    received = receiver(rig.outbox)
    (head,) = rig.send(["cancelled"], delay=3600, ordering_key="key")
    rig.send(["behind"], ordering_key="key")
    rig.send(["free"])
    with rig.outbox.relay(**NEVER):
        received.wait_for(1)
        assert [rig.outbox.cancel(head), rig.outbox.cancel(head)] == [True, False]
        assert received.wait_for(2) == ["free", "behind"]


@on_sqlite
def test_cancel_leaves_a_message_that_is_in_flight_or_dead(rig):
    held = rig.outbox.handler("jobs.*", Blocked())
    rig.outbox.handler("rejected", raising(Reject()))
    (dead,) = rig.send([0], "rejected")
    rig.outbox.drain()
    rig.send([1], message_id="mine")
    with rig.outbox.relay(), held:
        held.wait_for(1)
        rig.send(["a repeat"], message_id="mine")
        assert [rig.outbox.cancel(name) for name in ("mine", dead, "unknown")] == [False] * 3
    assert payloads(rig.rows()) == [0]


@on_postgres
def test_a_message_is_either_cancelled_or_delivered(rig):
    received, cancelled = receiver(rig.outbox), []
    with rig.outbox.relay(**NEVER):
        for n in range(30):
            (sent,) = rig.send([n], ordering_key=n % 2 or None, delay=n % 5 / 1000)
            if rig.outbox.cancel(sent):
                cancelled.append(n)
    rig.outbox.drain()
    assert sorted(cancelled + received.payloads) == list(range(30))


@on_postgres
async def test_an_async_outbox_cancels(rig, async_outbox):
    (sent,) = rig.send([1], delay=3600)
    assert await async_outbox.cancel(sent)
    assert rig.count() == 0
