"""What happens to a test whose server or tool is not there."""

import os

import pytest


def missing(what):
    """Skip the test, naming what it lacks; with SA_OUTBOX_REQUIRE=1, fail it."""
    if os.environ.get("SA_OUTBOX_REQUIRE") == "1":
        pytest.fail(f"{what}, and SA_OUTBOX_REQUIRE is set", pytrace=False)
    pytest.skip(what)
