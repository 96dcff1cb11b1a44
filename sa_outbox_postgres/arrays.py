"""Lists bound as one array parameter, so that a statement's text does not depend on their size."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import TableValuedAlias, bindparam, func
from sqlalchemy.dialects.postgresql import ARRAY


class Array(ARRAY[Any]):
    """An array of plain values, which need no pass over them in Python."""

    cache_ok = True

    def bind_processor(self, dialect: object) -> None:
        return None


def unnest(types: Mapping[str, Any], prefix: str = "") -> TableValuedAlias:
    """A table whose columns are bound as arrays, and whose rows are numbered by `position`."""
    arrays = [bindparam(prefix + name, type_=Array(type_)) for name, type_ in types.items()]
    rows = func.unnest(*(array.cast(array.type) for array in arrays))
    return rows.table_valued(*types, with_ordinality="position").render_derived("given")
