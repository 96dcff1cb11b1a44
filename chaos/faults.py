"""The faults. Each takes the stage and its own random numbers, and returns once it has ended."""

import signal
import time
from contextlib import contextmanager

from chaos import duels


class Missed(Exception):
    """The fault found nothing to hit, and is tried again."""


def kill_relay(stage, pick):
    with _one_of(stage.relays, pick) as relay:
        relay.signal(signal.SIGKILL)


def kill_producer(stage, pick):
    with _one_of(stage.producers, pick) as producer:
        producer.signal(signal.SIGKILL)


def kill_consumer(stage, pick):
    with _one_of([stage.consumer], pick) as consumer:
        consumer.signal(signal.SIGKILL)


def restart_relay(stage, pick):
    with _one_of(stage.relays, pick) as relay:
        relay.signal(signal.SIGTERM)


def freeze_relay(stage, pick):
    with _one_of(stage.relays, pick) as relay, _frozen(relay):
        stage.sleep(_duration(stage, pick))


def freeze_producer(stage, pick):
    with _one_of(stage.producers, pick) as producer, _frozen(producer):
        stage.sleep(pick.uniform(0.5, 1.5) * stage.plan.lease)


def poison(stage, pick):
    """A message that kills every process that handles it, among others or ahead of them."""
    topic = pick.choice(["clicks.seen", "orders.placed", "orders.paid"])
    roles = ["bystander", "poison", "bystander", "bystander"]
    stage.enqueue(topic, roles, ordered=topic != "clicks.seen")


def stale_owner(stage, pick):
    (fact,) = stage.enqueue("duels.begun", ["duel"], ordered=pick.random() < 0.5)
    while not (pid := duels.holder_of(stage.folder, fact)):
        stage.sleep(0.05)
    # In rounds, as it may freeze with a lock that the takeover needs. A server frees that in time.
    patience = stage.plan.lease + 2
    if stage.plan.database != "sqlite":
        patience = max(patience, stage.plan.longest_fault)
    for relay in stage.relays:
        while relay.pid == pid and not duels.is_taken_over(stage.folder, fact):
            with relay.target, _frozen(relay):
                until = time.monotonic() + patience
                while time.monotonic() < until and not duels.is_taken_over(stage.folder, fact):
                    stage.sleep(0.05)
            stage.sleep(pick.uniform(0.1, 0.3))


def crash_broker(stage, pick):
    _crash(stage, stage.broker, pick)


def freeze_broker(stage, pick):
    with stage.server_targets[stage.broker], _frozen(stage.broker):
        stage.sleep(pick.uniform(0.5, 2.5) * stage.plan.lease)


def crash_database(stage, pick):
    _crash(stage, stage.database, pick)


def cut_connections(stage, pick):
    with _one_of(stage.workers, pick) as worker:
        if not worker.proxy.connections():
            raise Missed
        worker.proxy.refuse()
        stage.sleep(pick.choice([0, pick.uniform(0, 1.5) * stage.plan.lease]))
        worker.proxy.restore()


def black_hole(stage, pick):
    """Silence a process's connections. They end up cut, or what was held back arrives late."""
    with _one_of(stage.workers, pick) as worker:
        worker.proxy.black_hole(pick.choice([None, b""]))  # with new connections, or without
        stage.sleep(_duration(stage, pick) if worker in stage.relays else stage.plan.lease)
        if pick.random() < 0.5:
            worker.proxy.cut()
        worker.proxy.restore()


def lose_commit_reply(stage, pick):
    with _one_of(stage.workers, pick) as worker:
        # A relay's transactions mostly read; these words pick a claim or a settlement.
        after = pick.choice([b"UPDATE", b"DELETE"]) if worker in stage.relays else b""
        worker.proxy.drop_commit_reply(after)
        dropped = worker.proxy.reply_dropped.wait(1)
        if not dropped:  # a prepared statement is sent without its text
            worker.proxy.drop_commit_reply()
            dropped = worker.proxy.reply_dropped.wait(2)
        worker.proxy.restore()
        if not dropped:
            raise Missed


# With how often each comes.
PROCESS_FAULTS = {
    kill_relay: 5,
    kill_producer: 2,
    kill_consumer: 1,
    restart_relay: 1,
    freeze_relay: 3,
    freeze_producer: 1,
    poison: 1,
    stale_owner: 1,
    crash_broker: 1,
    freeze_broker: 1,
}
SERVER_FAULTS = {crash_database: 1, cut_connections: 3, black_hole: 2, lose_commit_reply: 4}


def schedule(plan, pick):
    """The plan's faults in order, with every kind among them if there is room."""
    weights = PROCESS_FAULTS | ({} if plan.database == "sqlite" else SERVER_FAULTS)
    kinds = [kind for kind in weights if not plan.only or kind.__name__ in plan.only]
    deck = [kind for kind in kinds for _ in range(weights[kind])]
    chosen = list(kinds)
    while len(chosen) < plan.faults:
        chosen += pick.sample(deck, len(deck))
    return pick.sample(chosen[: plan.faults], plan.faults)


def _duration(stage, pick):
    """Mostly around a lease, and now and then long enough for every timeout."""
    longest = stage.plan.longest_fault
    if pick.random() < 0.15:
        return pick.uniform(0.5, 1) * longest
    return min(pick.uniform(0.5, 2) * stage.plan.lease, longest)


def _crash(stage, server, pick):
    with stage.server_targets[server]:
        server.crash()
        stage.sleep(pick.uniform(0, 1.5) * stage.plan.lease)
        server.start()


@contextmanager
def _one_of(workers, pick):
    worker = pick.choice(workers)
    if not worker.target.acquire(blocking=False):
        raise Missed
    try:
        yield worker
    finally:
        worker.target.release()


@contextmanager
def _frozen(process):
    process.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.signal(signal.SIGCONT)
