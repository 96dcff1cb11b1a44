"""All of the outbox's SQL: synchronous, on a `Connection` that the caller supplies."""
