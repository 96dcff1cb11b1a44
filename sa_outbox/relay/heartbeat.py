"""Tells operators and other relays that this relay runs, and what it has declared."""

import os
import socket
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace
from sqlalchemy import Connection

from sa_outbox.capture.drafts import new_id
from sa_outbox.relay.shared import Shared
from sa_outbox.store import presence
from sa_outbox.store.presence import HEARTBEAT, RelayReport


class Heartbeat:
    def __init__(self, shared: Shared, problems: Callable[[], list[str]]) -> None:
        self._shared, self._problems = shared, problems
        self._store = shared.database.store
        consumers = [lane.consumer for lane in shared.lanes]
        self._report = RelayReport(
            id=new_id(),
            host=socket.gethostname(),
            pid=os.getpid(),
            started_at=0,
            consumers={consumer.pattern.text: consumer.name for consumer in consumers},
            throttles=list({t: None for consumer in consumers for t in consumer.throttles}),
        )
        self._written: RelayReport | None = None
        self._gone: list[RelayReport] = []

    def join(self, connection: Connection) -> None:
        """Refuse to start beside a relay that means something else by a throttle's name."""
        self._report.started_at = self._store.now(connection)
        live, self._gone = presence.roll_call(self._store, connection)
        for relay in live:
            where = f"by the running relay on {relay.host} (process {relay.pid})"
            for theirs in relay.throttles:
                for ours in self._report.throttles:
                    ours.require_same(theirs, where)

    async def beat(self) -> float:
        tally = self._shared.tally
        report = replace(
            self._report,
            delivered=tally.delivered,
            failed=tally.failed,
            dead=tally.dead,
            problems=self._problems(),
        )
        if report != self._written or not self._store.single_writer:
            await self._shared.database.run(
                partial(self._write, report), writes=True, durable=False
            )
            self._written, self._gone = report, []
        return HEARTBEAT

    async def leave(self) -> None:
        forget = partial(presence.forget, self._store, relay_id=self._report.id)
        await self._shared.database.run(forget, writes=True, durable=False)

    def _write(self, report: RelayReport, connection: Connection) -> None:
        for relay in self._gone:
            presence.forget(self._store, connection, relay.id)
        presence.report(self._store, connection, report)
