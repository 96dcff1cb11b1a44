"""Binary column types, because no collation is exact on both MySQL and MariaDB."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Dialect, TypeDecorator
from sqlalchemy.dialects.mysql import LONGBLOB, VARBINARY


class ExactText(TypeDecorator[str]):
    """Text that differs whenever its bytes do: by case, accent or a trailing space."""

    impl = VARBINARY
    cache_ok = True

    def bind_processor(self, dialect: Dialect) -> Callable[[Any], Any]:
        literal = _binary(dialect)
        return lambda value: None if value is None else literal(value.encode())

    def result_processor(self, dialect: Dialect, coltype: Any) -> Callable[[Any], Any]:
        return lambda value: None if value is None else value.decode()


class Blob(TypeDecorator[bytes]):
    impl = LONGBLOB
    cache_ok = True

    def bind_processor(self, dialect: Dialect) -> Callable[[Any], Any]:
        literal = _binary(dialect)
        return lambda value: None if value is None else literal(value)

    def result_processor(self, dialect: Dialect, coltype: Any) -> None:
        return None


@dataclass(slots=True)
class _Hex:
    value: bytes


def _binary(dialect: Dialect) -> Callable[[bytes], object]:
    if dialect.driver != "aiomysql":
        return bytes
    # aiomysql 0.3 cannot bind `bytes` with PyMySQL 1.2, but leaves other types to these encoders.
    from pymysql.converters import encoders

    encoders[_Hex] = lambda wrapped, _mapping=None: f"X'{wrapped.value.hex()}'"
    return _Hex
