"""The producer's side of an outbox."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, Unpack

from sqlalchemy import Connection

from sa_outbox.capture import ledger, sessions
from sa_outbox.capture.drafts import Draft, EnqueueOptions, Sealed, seal
from sa_outbox.capture.fanout import Fanout, expand
from sa_outbox.capture.registration import Registration, SessionSource, Writer, unwrap
from sa_outbox.errors import ConfigurationError, InvalidMessage, TransactionError
from sa_outbox.facade.binding import Bindable

Hook = TypeVar("Hook", bound=Callable[..., Any])


def plain_hook(hook: Hook, name: str) -> Hook:
    if not callable(hook) or inspect.iscoroutinefunction(hook):
        raise ConfigurationError(f"an {name} hook must be a plain `def`: it is never awaited")
    return hook


class Producing(Bindable):
    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self._registration = Registration()
        self._fanouts: list[Fanout] = []
        self._enqueue_hooks: list[Callable[[Draft], object]] = []

    def register(self, sessions: SessionSource) -> None:
        """Let these sessions enqueue: a factory, a scoped session, a Session class or a session."""
        self._registration.add(sessions)

    def enqueue(
        self, session: Writer, topic: str, payload: Any, **options: Unpack[EnqueueOptions]
    ) -> str:
        """Send a message if the session's or connection's transaction commits. Returns its id."""
        return self._enqueue(session, [_draft({"topic": topic, "payload": payload, **options})])[0]

    def enqueue_many(
        self, session: Writer, messages: Iterable[Draft | Mapping[str, Any] | tuple[str, Any]]
    ) -> list[str]:
        """Enqueue all or none of: drafts, dicts of `enqueue`'s arguments, or (topic, payload)s."""
        return self._enqueue(session, map(_draft, messages))

    def fanout(self, pattern: str, to: Sequence[str], *, keep_original: bool = True) -> None:
        """Write a copy of each matching message under each topic in `to`."""
        self._fanouts.append(Fanout(pattern, to, keep_original=keep_original))

    def on_enqueue(self, hook: Hook) -> Hook:
        """Have `hook(draft)` see each message first: it may change it, or raise to refuse."""
        self._enqueue_hooks.append(plain_hook(hook, "on_enqueue"))
        return hook

    def _enqueue(self, given: Writer, drafts: Iterable[Draft]) -> list[str]:
        binding, writer = self._bound, unwrap(given)
        if not isinstance(writer, Connection) and writer not in self._registration:
            raise TransactionError(
                "this session is not registered with the outbox: at startup, call "
                "outbox.register(Session) with the factory or class that made it"
            )
        bind = binding.home.bind_of(writer)
        messages = [self._seal(draft) for draft in drafts]
        ids = [message.id for message in messages]
        if self._fanouts:
            messages = [copy for message in messages for copy in expand(message, self._fanouts)]
        if messages:
            entry = ledger.Entry(binding.destination, messages)
            if isinstance(writer, Connection):
                ledger.add(writer, entry)
            else:
                sessions.add(writer, bind, entry)
        return ids

    def _seal(self, draft: Draft) -> Sealed:
        if self._enqueue_hooks and isinstance(draft.headers or {}, Mapping):
            draft = replace(draft, headers=dict(draft.headers or {}))  # the caller's stay as given
            for hook in self._enqueue_hooks:
                hook(draft)
        return seal(draft)


def _draft(item: Draft | Mapping[str, Any] | tuple[str, Any]) -> Draft:
    try:
        if isinstance(item, Draft):
            return item
        return Draft(*item) if isinstance(item, tuple) else Draft(**item)
    except TypeError as error:
        options = ", ".join(EnqueueOptions.__annotations__)
        raise InvalidMessage(
            f"a message is a topic and a payload, with any of {options}: {error}"
        ) from None
