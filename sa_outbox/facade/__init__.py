"""`Outbox` and `AsyncOutbox`: what they share, and the few calls in which they differ."""
