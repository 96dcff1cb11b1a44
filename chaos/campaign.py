"""A campaign from start to verdict: load with faults, then calm, then the evidence."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import redis

from chaos import consumer, duels, faults
from chaos.checker import Evidence, Fact, check
from chaos.relay import ANTIDOTE
from chaos.report import Report, figures
from chaos.shop import Journal
from chaos.stage import Stage
from sa_outbox.store.tables import DEAD, PARKED

_MOST_BACKLOG = 4
"""Producers pause while the outbox holds more than this many seconds of their load."""


def run(plan, folder, say=lambda _: None):
    started = time.monotonic()
    with Stage(plan, folder) as stage:
        endings = _storm(stage, say)
        report = conclude(stage, say, endings)
    report.figures["seconds"] = round(time.monotonic() - started)
    return report


def conclude(stage, say, endings=()):
    """Let the relays finish, redrive the poison once it is harmless, and judge."""
    stage.retire(stage.producers)
    say(f"calm: backlog {stage.backlog()}")
    _await_zero(stage, lambda: stage.backlog(f"state NOT IN ({DEAD}, {PARKED})"))
    dead = stage.query(f"SELECT id, topic, error FROM outbox_messages WHERE state = {DEAD}")
    (stage.folder / "dead.log").write_text("".join(f"{row}\n" for row in dead))
    say(f"{len(dead)} dead")
    (stage.folder / ANTIDOTE).touch()
    if dead:
        stage.outbox.admin.redrive()
    _await_zero(stage, stage.backlog)
    stage.retire(stage.relays)
    say("checking")
    with redis.Redis.from_url(stage.broker.url) as broker:
        _await_zero(stage, lambda: consumer.unread(broker))
        stage.retire([stage.consumer])
        evidence = _gather(stage, broker, [_text(row.id) for row in dead])
    version = ".".join(map(str, stage.reader.dialect.server_version_info[:3]))
    return Report(
        check(evidence),
        {
            "database": f"{stage.plan.database} {version}, seed {stage.plan.seed}",
            **figures(evidence, endings),
            "processes killed, poison included": sum(worker.deaths for worker in stage.workers),
            "verdicts of stale owners": duels.stale_verdicts(stage.folder),
        },
    )


def _storm(stage, say):
    """Start each fault when its time has come and its share of the messages is written."""
    plan, pick = stage.plan, random.Random(stage.plan.seed)
    counted_at, backlog = 0, None

    def wait(seconds, messages, running=()):
        nonlocal counted_at, backlog
        until = time.monotonic() + seconds
        while (
            time.monotonic() < until
            or sum(stage.committed) < messages
            or not all(fault.done() for fault in running)
        ):
            stage.supervise(0.05)
            if time.monotonic() > counted_at + 1:
                backlog, counted_at = stage.backlog(), time.monotonic()
            is_done = running and sum(stage.committed) >= messages
            stage.producing.value = not is_done and (backlog or 0) < _MOST_BACKLOG * plan.pace

    with ThreadPoolExecutor(max(plan.faults, 1)) as threads:
        try:
            running = []
            for number, kind in enumerate(faults.schedule(plan, pick), 1):
                wait(pick.uniform(0, 2 * plan.gap), plan.messages * number // (plan.faults + 1))
                say(f"{number} {kind.__name__}: {sum(stage.committed):,} sent, backlog {backlog}")
                running.append(threads.submit(_inflict, stage, kind, random.Random(pick.random())))
            wait(0, plan.messages, running)
            return [fault.result() for fault in running]
        except BaseException:
            stage.over.set()
            raise


def _inflict(stage, kind, pick):
    while True:
        with suppress(faults.Missed):
            kind(stage, pick)
            return kind.__name__, time.time()
        stage.sleep(0.2)


def _await_zero(stage, measure):
    """Give up when the number has not fallen for a while; the checker then finds what is left."""
    least, fell_at = float("inf"), time.monotonic()
    while (now := measure()) != 0 and time.monotonic() - fell_at < stage.plan.patience:
        if now is not None and now < least:
            least, fell_at = now, time.monotonic()
        stage.supervise(0.2)


def _gather(stage, broker, dead):
    facts = stage.query(f"SELECT id, {', '.join(Fact._fields)} FROM facts")
    mishaps = [mishap for worker in stage.workers for mishap in worker.mishaps]
    for worker in stage.workers:
        log = stage.folder / f"{worker.post.name}.log"
        lines = log.read_text().splitlines() if log.exists() else []
        mishaps += [line for line in lines if " CRITICAL " in line]
        if worker in stage.producers:  # each locks one row, so only a relay could deadlock it
            mishaps += [line for line in lines if "deadlock" in line.lower()]
    return Evidence(
        facts={row[0]: Fact(*row[1:]) for row in facts},
        deliveries=[*Journal(stage.folder).read(), *consumer.published(broker)],
        effects=[fact for (fact,) in stage.query("SELECT fact FROM effects ORDER BY id")],
        dead=dead,
        left=stage.query(
            "SELECT seq, state, topic, order_hash, token, attempts, crashes "
            "FROM outbox_messages ORDER BY seq"
        ),
        mishaps=mishaps,
    )


def _text(value):
    return value.decode() if isinstance(value, bytes) else value  # as MySQL stores ids
