"""Payloads to JSON and back. Pydantic is recognised, never imported unless a user's type is one."""

import math
from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Any, Protocol, Union, get_args, get_origin

import msgspec

from sa_outbox.errors import ConfigurationError, InvalidMessage

Decoder = Callable[[bytes], Any]


class Event(Protocol):
    """A payload whose class names its topic: `__topic__ = "orders.placed"`."""

    @property
    def __topic__(self) -> str: ...


class SeveralEvents(ConfigurationError):
    """A payload type is a union of event classes, which only the topic could tell apart."""


def _is_model(type_: object) -> bool:
    return hasattr(type_, "__pydantic_serializer__")


def _plain(value: Any) -> Any:
    if _is_model(type(value)):
        # A SQLModel row would be written without the attributes that are not loaded.
        if getattr(getattr(value, "_sa_instance_state", None), "expired_attributes", None):
            raise ValueError(f"a {type(value).__qualname__} has expired attributes: refresh it")
        return value.__pydantic_serializer__.to_python(value, mode="json", by_alias=True)
    raise TypeError(f"it holds a {type(value).__qualname__}")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode
decode_any: Decoder = msgspec.json.Decoder().decode


def encode(payload: Any) -> bytes:
    try:
        body = _encode(payload)
        if b"null" in body:  # which is also what NaN and infinity turn into
            _require_finite(msgspec.to_builtins(payload, enc_hook=_plain))
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        reason = "it holds a lone surrogate" if isinstance(error, UnicodeError) else error
        raise InvalidMessage(
            f"the payload cannot be written as JSON ({reason}): pass JSON values, a dataclass, "
            "a Pydantic model, a msgspec struct or bytes"
        ) from None
    return body


def _require_finite(value: Any) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON has no {value}")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _require_finite(item)


def decoder_for(type_: Any) -> Decoder:
    """A decoder that returns validated instances of the type."""
    if type_ is Any:
        return decode_any
    if type_ is bytes:
        return bytes
    members = get_args(type_)
    if (
        get_origin(type_) in (Union, UnionType)
        and sum(hasattr(m, "__topic__") for m in members) > 1
    ):
        raise SeveralEvents(
            f"a body does not say which of {type_} it is: register the handler once for each "
            "class, as in handler(OrderPlaced)"
        )
    try:
        if any(map(_is_model, (type_, *members))):
            return _pydantic_decoder(type_)
        return msgspec.json.Decoder(type_, dec_hook=_model).decode
    except (TypeError, NameError) as error:
        raise ConfigurationError(f"{type_} cannot be read from JSON: {error}") from None


@cache
def _pydantic_decoder(type_: Any) -> Decoder:
    from pydantic import TypeAdapter, ValidationError

    validate = TypeAdapter(type_).validate_json

    def decode(body: bytes) -> Any:
        try:
            return validate(body)
        except ValidationError as error:  # whose text quotes the payload
            faults = (
                f"{e['msg']} at {'.'.join(map(str, ('$', *e['loc'])))}" for e in error.errors()
            )
            raise ValueError("; ".join(faults)) from None

    return decode


def _model(type_: Any, value: Any) -> Any:
    if _is_model(type_):
        return _pydantic_decoder(type_)(_encode(value))
    raise TypeError(f"{type_.__qualname__} cannot be read from JSON")
