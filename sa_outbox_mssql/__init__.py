"""The SQL Server store, for pyodbc and aioodbc. Syntax-checked, not yet run against a server."""

from sa_outbox_mssql.store import SQLServerStore

__all__ = ["SQLServerStore"]
