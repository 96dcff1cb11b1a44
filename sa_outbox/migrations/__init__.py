"""Creates and upgrades the outbox's tables. Alembic is imported only when there is work for it."""

from sa_outbox.migrations.autogenerate import autogenerate_filter
from sa_outbox.migrations.manual import downgrade_to, upgrade_sql, upgrade_to
from sa_outbox.migrations.revisions import SCHEMA_VERSION
from sa_outbox.migrations.startup import AlembicConfig, check, upgrade, upgrade_async

__all__ = [
    "SCHEMA_VERSION",
    "AlembicConfig",
    "autogenerate_filter",
    "check",
    "downgrade_to",
    "upgrade",
    "upgrade_async",
    "upgrade_sql",
    "upgrade_to",
]
