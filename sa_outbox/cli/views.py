"""How the admin's records look on a terminal."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from sa_outbox.admin import BlockedKey, Cause, FairnessKey, MessageDetail, Page, Stats, TopicStats
from sa_outbox.admin.records import Counts
from sa_outbox.cli.output import first_line, span, table, text

_COUNTS = ("Ready>", "In flight>", "Delayed>", "Held>", "Dead>", "Oldest>")


def overview(
    stats: Stats, blocked: list[BlockedKey], tenants: list[FairnessKey]
) -> Iterator[RenderableType]:
    if stats.topics:
        rows = ([t.topic, *_counts(t), _status(t, stats)] for t in stats.topics)
        yield table(None, ("Topic", *_COUNTS, "Status"), rows)
    else:
        yield "No messages are waiting."
    if failing := [(t.topic, first_line(t.error)) for t in stats.topics if t.error]:
        yield table("Errors", ("Topic", "Error"), failing)
    if blocked:
        yield table(
            "Blocked ordering keys",
            ("Key", "Behind>", "Head is", "Head", "Error"),
            (
                (k.head.ordering_key, k.waiting, k.reason, k.head.id, first_line(k.head.error))
                for k in blocked
            ),
        )
    if tenants:
        rows = ([key.fairness_key, key.topic, *_counts(key)] for key in tenants)
        yield table("Fairness keys", ("Key", "Topic", *_COUNTS), rows)
    if stats.throttles:
        yield table(
            "Throttles",
            ("Throttle", "Key", "Used>", "Limit>", "Per>", "Waiting>"),
            ((t.throttle, t.key, t.used, t.limit, span(t.per), t.waiting) for t in stats.throttles),
        )
    if stats.relays:
        yield table(
            "Relays",
            ("Relay", "Up>", "Delivered>", "Failed>", "Handles", "Status"),
            (
                (
                    f"{relay.host}:{relay.pid}",
                    span((stats.at - relay.started_at).total_seconds()),
                    relay.delivered,
                    relay.failed,
                    " ".join(relay.consumers),
                    text("\n".join(relay.problems), "red") or Text("healthy", "green"),
                )
                for relay in stats.relays
            ),
        )
    else:
        yield Text("\nNo relay is running.", "yellow")
    for topic, names in stats.contested.items():
        yield text(f"\n{' and '.join(names)} compete for {topic}.", "yellow")


def page(found: Page) -> Iterator[RenderableType]:
    if not found.messages:
        yield "No messages match."
        return
    yield table(
        None,
        ("Id", "Topic", "State", "Tries>", "Written", "Error"),
        (
            (m.id, m.topic, m.state, m.attempts, m.created_at, first_line(m.error))
            for m in found.messages
        ),
    )
    if found.next is not None:
        yield f"\nThere are more: add --after {found.next}"


def causes(groups: list[Cause]) -> RenderableType:
    rows = [(group.count, group.topic, group.last_at, group.cause) for group in groups]
    return table(None, ("Dead>", "Topic", "Latest", "Error"), rows) if rows else "No dead letters."


def message(found: MessageDetail) -> RenderableType:
    due = {"dead": "died", "delivered": "kept until"}.get(found.state, "due")
    fields = {
        **{name: getattr(found, name) for name in ("id", "topic", "state", "attempts")},
        "written": found.created_at,
        due: found.due_at,
        "stream": found.stream,
        "ordering key": found.ordering_key,
        "fairness key": found.fairness_key,
        "dedupe key": found.dedupe_key,
        "content type": found.content_type,
        **{f"header {name}": value for name, value in found.headers.items()},
        "error": found.error,
    }
    sheet = table(None, ("", ""), (field for field in fields.items() if field[1] is not None))
    sheet.show_header = False
    return sheet


def _counts(counts: Counts) -> list[object]:
    dead = Text(f"{counts.dead:,}", "red") if counts.dead else 0
    waiting = counts.ready, counts.in_flight, counts.delayed, counts.held
    return [*waiting, dead, span(counts.oldest_age)]


def _status(topic: TopicStats, stats: Stats) -> Text:
    notes = {
        "paused": topic.paused,
        "unhandled": topic.topic in stats.unhandled,
        "contested": len(topic.consumers) > 1,
        f"lease {span(topic.lease)}": topic.lease,
    }
    return Text(", ".join(note for note, holds in notes.items() if holds), "yellow")
