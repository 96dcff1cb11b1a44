"""One history for everything, scripts for a DBA, and the autogenerate filter."""

from io import StringIO

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, inspect, text

from sa_outbox import ConfigurationError, Outbox
from sa_outbox.migrations import SCHEMA_VERSION, autogenerate_filter, upgrade_sql, upgrade_to


def delivers(engine, **names):
    outbox = Outbox(engine, **names)
    outbox.handler("orders.*", lambda message: None)
    with engine.begin() as connection:
        outbox.enqueue(connection, "orders.placed", 1, ordering_key="7")
    return outbox.drain() == 1


def run_script(engine, script):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        for statement in script.replace("\nGO\n", "").split(";"):
            if statement.strip():
                connection.exec_driver_sql(statement)


def test_a_revision_of_the_application_goes_up_and_down(empty_database, blank, project):
    project.add_revision(
        f"upgrade_to({SCHEMA_VERSION}, table_prefix='mail_')",
        "downgrade_to(0, table_prefix='mail_')",
    )
    project.add_revision(f"upgrade_to({SCHEMA_VERSION}, table_prefix='mail_')")
    config = project.command_line(empty_database.url())
    command.upgrade(config, "head")
    assert delivers(blank, table_prefix="mail_")
    command.downgrade(config, "base")
    assert inspect(blank).get_table_names() == ["alembic_version"]


@pytest.mark.databases("postgres")
def test_that_revision_also_works_offline(empty_database, blank, project):
    project.add_revision(f"upgrade_to({SCHEMA_VERSION})")
    script = StringIO()
    command.upgrade(project.command_line("postgresql://", output_buffer=script), "head", sql=True)
    run_script(blank, script.getvalue())
    assert delivers(blank)


def test_the_script_for_a_dba_builds_a_working_outbox(empty_database, blank):
    run_script(blank, upgrade_sql(empty_database.dialect, table_prefix="mail_"))
    assert delivers(blank, table_prefix="mail_")


def test_a_script_with_nothing_to_do_is_empty():
    assert upgrade_sql("PostgreSQL", start=SCHEMA_VERSION) == ""


@pytest.mark.parametrize("version", [SCHEMA_VERSION + 1, -1, "head", True])
def test_an_unknown_version_is_refused(version):
    with pytest.raises(ConfigurationError, match="no schema version"):
        upgrade_sql("sqlite", version)


def test_upgrade_to_outside_a_revision_names_migrate():
    with pytest.raises(ConfigurationError, match=r"migrate\(\)"):
        upgrade_to(1)


@pytest.mark.databases("postgres")
def test_the_filter_hides_one_schema_and_keeps_the_users_filter(blank):
    outbox = Outbox(blank, schema="mail")
    outbox.migrate()
    with blank.begin() as connection:
        connection.execute(text("CREATE SCHEMA other"))
        for table in ("other.outbox_messages", "mail.outbox_notes", "legacy"):
            connection.execute(text(f"CREATE TABLE {table} (id INTEGER)"))
        include = autogenerate_filter(schema="mail", also=lambda _, name, *rest: name != "legacy")
        options = {"include_schemas": True, "include_object": include}
        context = MigrationContext.configure(connection, opts=options)
        for metadata in (MetaData(), outbox.store.tables.metadata):
            dropped = {table.fullname for _, table in compare_metadata(context, metadata)}
            assert dropped == {"other.outbox_messages", "mail.outbox_notes"}
