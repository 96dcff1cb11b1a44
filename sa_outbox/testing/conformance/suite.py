"""All subjects in one class."""

from collections.abc import Iterator

import pytest
from sqlalchemy import Engine

from sa_outbox.testing.conformance.claims import Claims
from sa_outbox.testing.conformance.contention import Contention
from sa_outbox.testing.conformance.dialect import Dialect
from sa_outbox.testing.conformance.leases import Leases
from sa_outbox.testing.conformance.ordering import Ordering
from sa_outbox.testing.conformance.rig import Rig
from sa_outbox.testing.conformance.scheduling import Scheduling
from sa_outbox.testing.conformance.values import Values


class StoreConformance(Dialect, Values, Claims, Leases, Ordering, Scheduling, Contention):
    """Subclass it under a name that starts with `Test`, beside an `engine` fixture.

    The engine is a synchronous one for a database that the tests may migrate and write to.
    """

    @pytest.fixture
    def rig(self, engine: Engine) -> Iterator[Rig]:
        rig = Rig(engine)
        rig.outbox.migrate()
        if rig.rows():
            pytest.fail("this database holds messages: give the suite one of its own")
        yield rig
        rig.empty()
