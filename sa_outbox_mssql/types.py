"""Text as binary, because every collation ignores trailing spaces."""

from sqlalchemy import Dialect, TypeDecorator
from sqlalchemy.dialects.mssql import VARBINARY


class ExactText(TypeDecorator[str]):
    """UTF-8, which differs whenever the text does: by case, accent or a trailing space."""

    impl = VARBINARY
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> bytes | None:
        return None if value is None else value.encode()

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> str | None:
        return None if value is None else value.decode()
