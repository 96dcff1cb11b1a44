"""Help for tests: of applications that use the outbox, and of stores."""
