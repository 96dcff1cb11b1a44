"""The hints that locking on SQL Server depends on, and how its errors are read."""

from unittest.mock import MagicMock

import pytest
from sqlalchemy.exc import DBAPIError

from sa_outbox import SchemaError
from sa_outbox.store import admission, moves, ordering
from sa_outbox.store.statements import Fetch
from sa_outbox_mssql import SQLServerStore
from tests.mssql.stand_in import dialect, tsql

store = SQLServerStore()


def sent(work, *arguments):
    """The first statement that `work` runs, on one line."""
    connection = MagicMock()
    connection.dialect.detect_autocommit_setting.return_value = False
    connection.execute.side_effect = InterruptedError
    with pytest.raises(InterruptedError):
        work(connection, *arguments)
    return " ".join(tsql(connection.execute.call_args.args[0]).split())


def test_a_fetch_passes_over_locked_rows_in_index_order():
    sql = sent(store.fetch, [Fetch(0, "orders.placed", "", 0, 10)])
    assert "FROM outbox_messages WITH (INDEX([outbox_queue]), UPDLOCK, READPAST, ROWLOCK)" in sql
    assert "ORDER BY outbox_messages.fairness_key, outbox_messages.seq" in sql
    assert sql.count("READPAST") == 1


def test_due_messages_are_taken_by_their_index():
    sql = sent(lambda connection: admission.promote(store, connection))
    assert "WITH (INDEX([outbox_due]), UPDLOCK, READPAST, ROWLOCK)" in sql


def test_a_lock_row_is_waited_for():
    assert "FROM outbox_locks WITH (INDEX(1), UPDLOCK, ROWLOCK) WHERE" in sent(store.lock, [1])


def test_the_check_for_an_earlier_message_passes_over_none():
    sql = sent(lambda connection: ordering.next_in_line(store, connection, {1: [1]}, []))
    assert "WITH (INDEX([outbox_order]))" in sql
    assert "ORDER BY other.order_hash, other.seq" in sql
    assert "READPAST" not in sql


def test_changes_lock_rows_and_name_no_index():
    update = sent(lambda connection: moves.move(store, connection, [1], 0))
    assert update.startswith("UPDATE outbox_messages WITH (ROWLOCK) SET")
    assert tsql(store.deleting()).startswith("DELETE FROM outbox_messages WITH (ROWLOCK) WHERE")


def test_an_insert_of_a_missing_row_locks_its_range():
    sql = sent(store.insert_missing, store.tables.topics, [{"topic": "a"}])
    assert "NOT (EXISTS (SELECT 1 FROM outbox_topics WITH (UPDLOCK, HOLDLOCK) WHERE" in sql


def test_many_messages_get_their_seq_in_order():
    columns = ["state", "weight", "id", "topic", "fairness_key", "body"]
    sql = str(
        store.inserting().compile(dialect=dialect(), column_keys=columns, for_executemany=True)
    )
    assert sql.endswith("ORDER BY sen_counter")


@pytest.mark.parametrize(
    ("sqlstate", "message", "transient", "unmigrated"),
    [
        ("40001", "chosen as the deadlock victim. Rerun the transaction. (1205)", True, False),
        ("42000", "Lock request time out period exceeded. (1222)", True, False),
        ("42S02", "Invalid object name 'outbox_messages'. (208)", False, True),
        ("23000", "The duplicate key value is (1222). (2627)", False, False),
    ],
)
def test_errors(sqlstate, message, transient, unmigrated):
    error = DBAPIError("", None, Exception(sqlstate, message))
    assert (store.is_transient(error), store.is_missing_schema(error)) == (transient, unmigrated)


@pytest.mark.parametrize(
    ("sqlstate", "number", "ends"),
    [("40001", 1205, True), ("42000", 3960, True), ("42000", 1222, False)],
)
def test_which_errors_roll_the_transaction_back(sqlstate, number, ends):
    assert store.ends_transaction(DBAPIError("", None, Exception(sqlstate, f"({number})"))) == ends


def test_a_refused_migration_lock_is_an_error():
    connection = MagicMock()
    connection.dialect.is_async = False
    connection.exec_driver_sql().scalar_one.side_effect = [-1, -999]
    with pytest.raises(SchemaError, match="-999"), store.migration_lock(connection):
        pass
