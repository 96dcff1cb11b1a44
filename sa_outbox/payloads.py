"""Payloads to JSON and back. Pydantic is recognised, never imported unless a user's type is one."""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from sa_outbox.errors import InvalidMessage

Decoder = Callable[[bytes], Any]


def _is_model(type_: object) -> bool:
    return hasattr(type_, "__pydantic_serializer__")


def _plain(value: Any) -> Any:
    if _is_model(type(value)):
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
    if any(map(_is_model, (type_, *getattr(type_, "__args__", ())))):
        from pydantic import TypeAdapter

        return TypeAdapter(type_).validate_json
    return msgspec.json.Decoder(type_, dec_hook=_model).decode


def _model(type_: Any, value: Any) -> Any:
    if _is_model(type_):
        return type_.__pydantic_validator__.validate_json(_encode(value))
    raise TypeError(f"{type_.__qualname__} cannot be read from JSON")
