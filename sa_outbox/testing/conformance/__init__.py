"""The tests that every store must pass. They need pytest, and an `engine` fixture."""

from pkgutil import iter_modules

import pytest

pytest.register_assert_rewrite(*(module.name for module in iter_modules(__path__, f"{__name__}.")))

from sa_outbox.testing.conformance.suite import StoreConformance  # noqa: E402

__all__ = ["StoreConformance"]
