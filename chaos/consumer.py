"""A process that reads the broker's stream and applies each message once, through an inbox."""

import json
import logging
import time

import redis
from sqlalchemy import insert
from sqlalchemy.orm import sessionmaker

from chaos.shop import OUTAGES, STREAM, effects, engine_for
from sa_outbox import Inbox, Outbox

_OFFSET = "offset"

log = logging.getLogger("chaos")


def consume(post, stopping):
    engine = engine_for(post.url)
    sessions, inbox = sessionmaker(engine), Inbox(Outbox(engine), "feed reader")
    broker = redis.Redis.from_url(post.broker_url)
    while not stopping():
        try:
            if entries := _after(broker, broker.get(_OFFSET), 1000):
                with sessions.begin() as session:
                    are_new = inbox.record_many(session, [fields[b"id"] for _, fields in entries])
                    new = [e for e, is_new in zip(entries, are_new, strict=True) if is_new]
                    if new:
                        session.execute(insert(effects), [{"fact": _fact(f)} for _, f in new])
                broker.set(_OFFSET, entries[-1][0])
        except (*OUTAGES, redis.RedisError) as error:
            log.warning("a batch failed: %s", str(error).partition("\n")[0][:200])
        time.sleep(0.1)


def unread(broker):
    return len(_after(broker, broker.get(_OFFSET), 100_000))


def published(broker):
    """The stream as deliveries: fact, message id and time."""
    offset = None
    while entries := _after(broker, offset, 10_000):
        for offset, fields in entries:
            yield _fact(fields), fields[b"id"].decode(), int(offset.split(b"-")[0]) / 1000


def _after(broker, offset, most):
    return broker.xrange(STREAM, b"(" + offset if offset else "-", count=most)


def _fact(fields):
    return json.loads(fields[b"body"])["fact"]
