import pytest
from prometheus_client import generate_latest

from sa_outbox import Batcher, Inbox, Reject, Retry
from tests.support.waiting import wait_until

pytestmark = pytest.mark.databases("sqlite")


def test_outcomes_lag_and_handler_time_reach_prometheus(scrape, outbox, Session):
    @outbox.handler("orders.*", retry=Retry(initial=0))
    def handle(message):
        if message.payload == "poison 4111":
            raise Reject(message.payload)
        if message.payload == "flaky" and message.attempt == 1:
            raise OSError

    with Session.begin() as session:
        for payload in ("fine", "flaky", "poison 4111"):
            outbox.enqueue(session, "orders.placed", payload, fairness_key="tenant-4111")
    outbox.drain()

    topic = {"messaging_destination_name": "orders.placed"}
    counts = [
        scrape(f"sa_outbox_{name}_total", **topic) for name in ("delivered", "failed", "dead")
    ]
    assert counts == [2, 1, 1]
    assert 1 <= scrape("sa_outbox_lag_seconds_count", **topic) <= 2
    assert 0 < scrape("sa_outbox_lag_seconds_sum", **topic) < 240
    assert 2 <= scrape("messaging_process_duration_seconds_count", **topic) <= 4
    assert not any(text in generate_latest() for text in (b"poison", b"tenant"))


@pytest.mark.databases("sqlite", "postgres", "mysql")
def test_the_backlog_is_reported_while_a_relay_runs(scrape, outbox, Session):
    with Session.begin() as session:
        outbox.enqueue_many(session, [("nobody.listens", n) for n in range(3)])
        outbox.enqueue(session, "nobody.listens", 3, delay=3600)

    with outbox.relay():
        wait_until(lambda: scrape("sa_outbox_backlog", sa_outbox_state="ready") == 3)
        assert scrape("sa_outbox_backlog", sa_outbox_state="delayed") == 1
    assert scrape("sa_outbox_backlog") == 0


def test_counts_are_exact_although_timings_are_sampled(scrape, outbox, Session):
    outbox.batch_handler("orders.*", lambda messages: None, batch_size=500, name="bulk")
    with Session.begin() as session:
        outbox.enqueue_many(session, [("orders.placed", n) for n in range(5000)])
    outbox.drain()

    assert scrape("sa_outbox_delivered_total") == 5000
    assert scrape("sa_outbox_batch_size_sum", sa_outbox_batcher_name="bulk") == 5000


def test_a_batchers_sizes_and_an_inboxs_duplicates_are_counted(scrape, outbox, Session):
    with Batcher(lambda items: items, name="echo") as batcher:
        batcher.submit_many(range(7))
    with Session.begin() as session:
        Inbox(outbox, "billing").record_many(session, ["a", "b", "a", "a"])

    assert scrape("sa_outbox_batch_size_sum", sa_outbox_batcher_name="echo") == 7
    assert scrape("sa_outbox_inbox_duplicates_total", messaging_consumer_group_name="billing") == 2
