"""From `enqueue` to the INSERT that runs just before the caller's COMMIT."""
