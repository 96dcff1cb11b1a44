"""A registration: which topics go where, and under what policies."""

import inspect
import typing
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypedDict

from sa_outbox import payloads
from sa_outbox.errors import ConfigurationError
from sa_outbox.message import Message
from sa_outbox.options import Duration, count, seconds
from sa_outbox.policies import Retry, Throttle
from sa_outbox.topics import Pattern

MOST_PER_CLAIM = 2000


class Policies(TypedDict, total=False):
    """The options that every kind of consumer takes."""

    name: str
    retry: Retry
    lease: Duration
    throttles: Throttle | Sequence[Throttle]
    max_per_fairness_key: int | None
    skip_dead: bool


@dataclass(frozen=True)
class Consumer:
    pattern: Pattern
    name: str
    retry: Retry
    lease: float
    throttles: tuple[Throttle, ...]
    max_per_fairness_key: int | None
    skip_dead: bool
    call: Callable[[Any], Any] | None = None
    """Takes a message or, with a `batch_size`, a list. None for a subscription."""
    decode: payloads.Decoder = payloads.decode_any
    concurrency: int = 1
    batch_size: int | None = None
    runs: bool = False
    timeout: float | None = None
    timeout_is_outage: bool = False
    close: Callable[[], Awaitable[None]] | None = None

    def __post_init__(self) -> None:
        count(self.concurrency, "concurrency", most=10_000)


def consumer(pattern: str, default_name: str, policies: Policies, **fields: Any) -> Consumer:
    """Check a user's options and fill in the defaults."""
    if unknown := sorted(policies.keys() - Policies.__annotations__.keys()):
        known = ", ".join(Policies.__annotations__)
        raise ConfigurationError(f"unknown option {unknown[0]!r}: the policies are {known}")
    retry, cap = policies.get("retry", Retry()), policies.get("max_per_fairness_key")
    if not isinstance(retry, Retry):
        raise ConfigurationError(
            f"retry must be a Retry, such as Retry(max_attempts=5), not {retry!r}"
        )
    given = policies.get("throttles") or ()
    throttles = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(throttle, Throttle) for throttle in throttles):
        raise ConfigurationError(f"throttles must be a list of Throttle, not {given!r}")
    name = policies.get("name", default_name)
    if not isinstance(name, str) or not name:
        raise ConfigurationError(f"name must be a non-empty str, not {name!r}")
    if "batch_size" in fields:
        count(fields["batch_size"], "batch_size", most=10_000)
    if fields.get("timeout") is not None:
        fields["timeout"] = seconds(fields["timeout"], "timeout")
    return Consumer(
        pattern=Pattern(pattern),
        name=name,
        retry=retry,
        lease=seconds(policies.get("lease", 30), "lease"),
        throttles=tuple(dict.fromkeys(typing.cast("tuple[Throttle, ...]", throttles))),
        max_per_fairness_key=None if cap is None else count(cap, "max_per_fairness_key"),
        skip_dead=bool(policies.get("skip_dead")),
        **fields,
    )


def is_async(call: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(call) or inspect.iscoroutinefunction(type(call).__call__)


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def inspect_handler(function: Callable[..., Any], arguments: int) -> payloads.Decoder:
    """Check that a handler can be called, and return the decoder that its annotation asks for."""
    if not callable(function):
        raise ConfigurationError(f"a handler must be a function, not {function!r}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(f"{name_of(function)} yields, so calling it would do no work")
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in that declares none
        return payloads.decode_any
    try:
        first = next(iter(signature.bind(*[None] * arguments).arguments))
    except TypeError:
        takes = "the message" if arguments == 1 else "the message and the session"
        raise ConfigurationError(f"{name_of(function)}{signature} must take {takes}") from None
    return payloads.decoder_for(_payload_type(function, signature.parameters[first].annotation))


def _payload_type(function: Callable[..., Any], annotation: Any) -> Any:
    inner = inspect.unwrap(getattr(function, "func", function))
    scope = getattr(inner, "__globals__", None) or vars(inspect.getmodule(inner) or typing)
    try:
        hints = typing.get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), scope)
    except NameError as error:
        if "Message[" not in str(annotation):
            return Any
        raise ConfigurationError(
            f"the annotation of {name_of(function)} names the payload's type, but {error}: "
            "define or import it at module level, above the handler"
        ) from None
    hint = hints["it"]
    for candidate in (hint, *typing.get_args(hint)):  # Message[T], or a list of them
        if typing.get_origin(candidate) is Message:
            return typing.get_args(candidate)[0]
    return Any
