from tests.relay.harness import no_polling, program, rig, statements  # noqa: F401
