"""The example application's Alembic environment. The outbox adds one line: `include_object`."""

from alembic import context
from sqlalchemy import Column, Integer, MetaData, NullPool, String, Table, engine_from_config

from sa_outbox.migrations import autogenerate_filter

# An application would import this from its models.
metadata = MetaData()
Table(
    "orders",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("item", String(100), nullable=False),
)

options = {"target_metadata": metadata, "include_object": autogenerate_filter()}
settings = context.config.get_section(context.config.config_ini_section, {})

if context.is_offline_mode():
    context.configure(url=settings["sqlalchemy.url"], literal_binds=True, **options)
    with context.begin_transaction():
        context.run_migrations()
else:
    with engine_from_config(settings, poolclass=NullPool).connect() as connection:
        context.configure(connection=connection, **options)
        with context.begin_transaction():
            context.run_migrations()
