"""Finds the store for a SQLAlchemy dialect."""

from functools import cache
from importlib.metadata import entry_points

from sa_outbox.errors import ConfigurationError
from sa_outbox.store.base import RelationalOutboxStore

GROUP = "sa_outbox.stores"


@cache
def store_class(dialect: str) -> type[RelationalOutboxStore]:
    """The store registered under a dialect name such as `postgresql`."""
    stores = entry_points(group=GROUP)
    if dialect not in stores.names:
        raise ConfigurationError(
            f"no outbox store for the {dialect!r} dialect: use one of "
            f"{', '.join(sorted(stores.names))}, or install a package that adds it to the "
            f"{GROUP!r} entry-point group"
        )
    found: type[RelationalOutboxStore] = stores[dialect].load()
    return found
