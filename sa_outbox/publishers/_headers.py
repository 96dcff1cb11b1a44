"""The headers that travel with a message, CloudEvents' binary mode included."""

import re
import string
from urllib.parse import quote

from sa_outbox.errors import ConfigurationError
from sa_outbox.message import Message
from sa_outbox.signals import Reject

_UNESCAPED = string.punctuation.replace('"', "").replace("%", "")
_NEEDS_ESCAPE = re.compile(r"[^!#$&-~]")
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


def escaped(text: str) -> str:
    """Percent-encode what a header line would lose, as CloudEvents does over HTTP and NATS."""
    return quote(text, safe=_UNESCAPED) if _NEEDS_ESCAPE.search(text) else text


class Headers:
    """Merges a message's headers with the publisher's own, which win in any letter case.

    `lines` is for protocols that write headers as lines of text.
    """

    def __init__(self, source: str | None, *, prefix: str = "ce-", lines: bool = False) -> None:
        if source is not None and not (isinstance(source, str) and source):
            raise ConfigurationError(
                f"cloudevents_source must name the sender, such as '/shop/orders', not {source!r}"
            )
        self._source, self._prefix, self._lines = source, prefix, lines

    def of(self, message: Message, own: dict[str, str]) -> dict[str, str]:
        if self._source is not None:
            own = own | self._cloudevent(message, self._source)
        if not message.headers:
            return own
        taken = {name.lower() for name in own}
        kept = {name: value for name, value in message.headers.items() if name.lower() not in taken}
        if self._lines:
            for name, value in kept.items():
                if not _TOKEN.fullmatch(name) or _CONTROL.search(value):
                    raise Reject(
                        f"the header {name[:80]!r} does not fit on a header line: use letters, "
                        "digits and hyphens in its name, and no control character in its value"
                    )
        return kept | own

    def _cloudevent(self, message: Message, source: str) -> dict[str, str]:
        attributes = {
            "specversion": "1.0",
            "id": message.id,
            "source": source,
            "type": message.topic,
            "time": message.created_at.isoformat().replace("+00:00", "Z"),
        }
        if message.ordering_key:
            attributes["partitionkey"] = message.ordering_key
        return {
            self._prefix + name: escaped(value) if self._lines else value
            for name, value in attributes.items()
        }
