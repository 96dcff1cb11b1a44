"""Puts an outbox into the states that an operator meets."""

from sa_outbox import Outbox, Reject


def send(engine, drafts):
    with engine.begin() as connection:
        return Outbox(engine).enqueue_many(connection, drafts)


def kill(engine, drafts, **policies):
    """Each message dies with its payload as the reason, unless it waits behind another."""
    ids, outbox = send(engine, drafts), Outbox(engine)

    async def reject(message):
        raise Reject(message.payload)

    outbox.handler("**", reject, **policies)
    outbox.drain()
    return ids


def deliver(engine, **options):
    seen, outbox = [], Outbox(engine, **options)

    async def note(message):
        seen.append(message)

    outbox.handler("**", note)
    outbox.drain()
    return seen
