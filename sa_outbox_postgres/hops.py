"""Loose index scans as recursive queries: one index probe for each topic or fairness key."""

from typing import Any

from sqlalchemy import ColumnElement, Integer, bindparam, select, true, tuple_

from sa_outbox.store.base import RelationalOutboxStore
from sa_outbox.store.statements import Query, built_once


def _first(store: RelationalOutboxStore, *where: ColumnElement[bool]) -> Query:
    messages, key = store.tables.messages, store.tables.queue_index.columns
    return select(*key, messages.c.weight).where(*where, store.unclaimed()).order_by(*key).limit(1)


def _hopping(start: Query, step: Any) -> Any:
    """The rows reached from `start` by applying `step` to each row found."""
    hop = select(start.subquery("start")).cte("hop", recursive=True)
    following = step(hop.c).correlate(hop).lateral("following")
    return hop.union_all(select(following).select_from(hop.join(following, true())))


@built_once
def queues(store: RelationalOutboxStore) -> Query:
    c = store.tables.messages.c
    within = c.state <= bindparam("highest")
    hop = _hopping(
        _first(store, c.state >= bindparam("lowest"), within),
        lambda last: _first(
            store, tuple_(c.state, c.topic) > tuple_(last.state, last.topic), within
        ),
    )
    later = _first(
        store, c.state == hop.c.state, c.topic == hop.c.topic, c.fairness_key > hop.c.fairness_key
    )
    return select(hop, later.with_only_columns(c.seq).scalar_subquery().is_not(None))


@built_once
def fronts(store: RelationalOutboxStore, from_start: bool) -> Query:
    c = store.tables.messages.c
    queue = (c.state == bindparam("state")) & (c.topic == bindparam("topic"))
    after = bindparam("after", type_=c.fairness_key.type)
    hop = _hopping(
        _first(store, queue, c.fairness_key >= after if from_start else c.fairness_key > after),
        lambda last: _first(store, queue, c.fairness_key > last.fairness_key),
    )
    return select(hop).limit(bindparam("limit", type_=Integer))
