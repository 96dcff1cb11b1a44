"""The PostgreSQL store, for asyncpg, psycopg and psycopg2."""

from sa_outbox_postgres.store import PostgresStore

__all__ = ["PostgresStore"]
