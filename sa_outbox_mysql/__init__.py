"""The MySQL and MariaDB store, for aiomysql, asyncmy and PyMySQL."""

from sa_outbox_mysql.store import MySQLStore

__all__ = ["MySQLStore"]
