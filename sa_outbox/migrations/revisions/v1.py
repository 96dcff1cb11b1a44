"""The first tables."""

from typing import TYPE_CHECKING, Any

from sqlalchemy import BigInteger, Boolean, Column, Integer, SmallInteger, false, text

if TYPE_CHECKING:
    from sa_outbox.migrations.editor import Editor

TABLES: tuple[str, ...] = (
    "messages",
    "locks",
    "dedupe",
    "buckets",
    "topics",
    "relays",
    "inbox",
    "api_keys",
)
OLDEST_CODE = 1


def upgrade(editor: "Editor") -> None:
    store = editor.store
    name, blob = store.text_type(255), store.bytes_type()
    now, zero = text(f"({store.clock_sql})"), text("0")

    editor.create_table(
        "messages",
        Column("seq", store.serial_type(), primary_key=True),
        _required("state", BigInteger),
        _required("created_at", BigInteger, now),
        Column("due_at", BigInteger),
        Column("order_hash", BigInteger),
        Column("token", BigInteger),
        Column("lease_until", BigInteger),
        _required("attempts", Integer, zero),
        _required("crashes", SmallInteger, zero),
        _required("weight", SmallInteger),
        _required("id", name),
        _required("topic", name),
        _required("fairness_key", name),
        Column("error", store.text_type(2000)),
        Column("envelope", blob),
        _required("body", blob),
        **store.serial_options,
    )
    editor.tune_for_churn("messages")
    editor.create_index("queue", "messages", ["state", "topic", "fairness_key", "seq"])
    editor.create_index("order", "messages", ["order_hash", "seq"], "order_hash IS NOT NULL")
    editor.create_index("due", "messages", ["state", "due_at", "seq"], "due_at IS NOT NULL")
    editor.create_index("id", "messages", ["id"], "state <> 2")

    editor.create_table("locks", _key("id", Integer))
    editor.add_locks(range(193))

    editor.create_table(
        "dedupe",
        _key("digest", store.text_type(32)),
        _required("seq", BigInteger),
        Column("expires_at", BigInteger),
    )
    editor.create_index("dedupe_seq", "dedupe", ["seq"])
    editor.create_index("dedupe_expiry", "dedupe", ["expires_at"])

    editor.create_table(
        "buckets",
        _key("id", BigInteger),
        _required("expires_at", BigInteger),
        _required("throttle", name),
        _required("label", name),
        _required("grants", blob),
    )
    editor.create_index("buckets_expiry", "buckets", ["expires_at"])

    editor.create_table(
        "topics",
        _key("topic", name),
        _required("paused", Boolean, false()),
        Column("lease", BigInteger),
        _required("duplicates", BigInteger, zero),
    )
    editor.create_table(
        "relays", _key("id", name), _required("seen_at", BigInteger), _required("report", blob)
    )

    editor.create_table(
        "inbox",
        _key("consumer", name),
        _key("message_id", name),
        _required("nonce", BigInteger),
        _required("created_at", BigInteger, now),
    )
    editor.create_index("inbox_age", "inbox", ["consumer", "created_at"])

    editor.create_table(
        "api_keys",
        _key("id", name),
        _required("name", name),
        _required("digest", name),
        _required("grants", blob),
        _required("created_at", BigInteger, now),
        Column("expires_at", BigInteger),
        Column("revoked_at", BigInteger),
    )


def downgrade(editor: "Editor") -> None:
    for table in TABLES:
        editor.drop_table(table)


def _key(name: str, type_: Any) -> Column[Any]:
    return Column(name, type_, primary_key=True, autoincrement=False)


def _required(name: str, type_: Any, default: Any = None) -> Column[Any]:
    return Column(name, type_, nullable=False, server_default=default)
