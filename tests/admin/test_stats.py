import threading

import pytest
from sqlalchemy import create_engine, text

from sa_outbox import Draft, Outbox, SchemaError, Throttle
from tests.admin.situations import kill, send
from tests.support.waiting import wait_until


def test_stats_say_what_waits_and_why(outbox, engine):
    head, *_ = kill(engine, [Draft("orders.a", "no stock", ordering_key=7)] * 3)
    send(engine, [Draft("mail.a", 1, fairness_key=key) for key in ("acme", "acme", "Acme")])
    send(engine, [Draft("mail.later", 1, delay=3600)])

    stats = outbox.admin.stats()
    mail, later, orders = stats.topics
    assert (mail.ready, later.delayed, orders.dead, orders.pending) == (3, 1, 1, 2)
    assert mail.oldest_age >= 0 and later.oldest_age is None
    assert orders.error == "Reject: no stock"
    assert stats.unhandled == ["mail.a", "mail.later", "orders.a"]
    tenants = outbox.admin.fairness_keys()
    assert [(key.fairness_key, key.ready) for key in tenants] == [("acme", 2), ("Acme", 1)]
    (blocked,) = outbox.admin.blocked_keys()
    assert (blocked.head.id, blocked.head.ordering_key) == (head, "7")
    assert (blocked.reason, blocked.waiting, blocked.head.error) == ("dead", 2, orders.error)

    limited = outbox.admin.within("mail.*")
    assert limited.stats().total.pending == 4
    assert limited.blocked_keys() == limited.dead_causes() == []
    assert limited.fairness_keys()[0].ready == 2
    assert limited.message(head) is None
    assert outbox.admin.within("orders.*").blocked_keys()[0].waiting == 2


def test_stats_show_relays_throttles_and_rivals(outbox, engine):
    rival, throttle = Outbox(engine), Throttle("smtp", limit=2, per=3600)
    outbox.handler("mail.*", lambda message: None, name="mailer", throttles=[throttle])
    rival.handler("mail.news", lambda message: None, name="newsletter")
    send(engine, [("mail.a", n) for n in range(5)])

    def settled():
        stats = outbox.admin.stats()
        return len(stats.relays) == 2 and stats.total.pending == 3 and stats

    with outbox.relay(), rival.relay():
        stats = wait_until(settled)
    assert stats.contested == {"mail.news": ["mailer", "newsletter"]}
    assert (stats.topics[0].consumers, stats.unhandled) == (["mailer"], [])
    assert [(use.throttle, use.used, use.limit) for use in stats.throttles] == [("smtp", 2, 2)]


@pytest.mark.databases("sqlite")
def test_a_timed_out_sync_handler_fails_the_health_check(outbox, engine):
    release = threading.Event()
    outbox.handler("a", lambda message: release.wait(60), timeout=0.05)
    (id_,) = send(engine, [("a", 1)])
    assert outbox.admin.health().problems == ["messages are waiting and no relay is running"]
    with outbox.relay():
        try:
            wait_until(lambda: not outbox.admin.health(local=True))
            assert "past the timeout" in outbox.admin.health().problems[0]
            assert outbox.admin.message(id_).state == "in_flight"
        finally:
            release.set()
        wait_until(outbox.admin.health)


def test_an_outage_or_a_missing_schema_is_a_result_of_the_health_check(tmp_path):
    unreachable = Outbox(create_engine(f"sqlite:///{tmp_path}/no/such.db")).admin
    assert "unable to open" in unreachable.health().problems[0]
    unmigrated = Outbox(create_engine("sqlite://")).admin
    assert "migrate()" in unmigrated.health().problems[0]
    with pytest.raises(SchemaError, match="unmigrated"):
        unmigrated.stats()


@pytest.mark.databases("sqlite")
def test_reading_does_not_wait_for_sqlites_writer(outbox, engine):
    send(engine, [("a", 1)])
    with engine.begin() as writer:
        writer.execute(text("DELETE FROM outbox_messages"))
        assert outbox.admin.stats().total.ready == len(outbox.admin.messages().messages) == 1


@pytest.mark.databases("postgres")
def test_the_doctor_finds_an_old_transaction_and_an_unhandled_topic(outbox, engine):
    send(engine, [("a", 1)])
    with engine.begin() as old:
        pid = old.execute(text("SELECT pg_backend_pid(), txid_current()")).scalar()
        findings = outbox.admin.doctor(old_transaction=0)
    warnings = " ".join(finding.detail for finding in findings if finding.level == "warning")
    assert f"pg_terminate_backend({pid})" in warnings
    assert "no running relay handles a" in warnings


async def test_the_async_admin_is_the_same_awaited(async_outbox, engine):
    send(engine, [("a", 1)])
    admin = async_outbox.admin
    await admin.pause("a")
    await admin.set_lease("a", 90)
    (topic,) = (await admin.stats()).topics
    assert (topic.ready, topic.paused, topic.lease) == (1, True, 90)
    assert "error" not in {finding.level for finding in await admin.doctor()}
    assert await admin.within("a").purge(pending=True, topic="**") == 1
