"""The messages that a lane has leased, from claim to settlement.

Workers on any thread take from `ready` and report back. Deques make that safe without a lock,
which threads would queue up on; only ordering keys need one.
"""

import threading
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress

from sa_outbox.relay.jobs import Job, Lease, Run
from sa_outbox.store.settlement import RELEASED, Outcome


class Holdings:
    def __init__(self) -> None:
        self.ready: deque[Job] = deque()
        self.runs: dict[int, Run] = {}
        self.leases: dict[int, Lease] = {}
        self.unsettled = 0
        self.bytes = 0
        self._uncollected = 0
        self._delivered: deque[Job] = deque()
        self._returned: deque[tuple[Job, Outcome]] = deque()
        self._ordering = threading.RLock()

    @property
    def unfinished(self) -> int:
        """Those that are waiting or running."""
        return self._uncollected - len(self._delivered) - len(self._returned)

    @property
    def finished(self) -> int:
        return len(self._delivered) + len(self._returned)

    @property
    def has_waiting(self) -> bool:
        return bool(self.ready) or (bool(self.runs) and self.unfinished > len(self.runs))

    def run_length(self, key: int) -> int:
        return run.length if (run := self.runs.get(key)) else 0

    def add(self, jobs: list[Job], leases: Iterable[Lease], known: Mapping[int, Run]) -> None:
        """Take in a claim. `known` holds the runs as they were before it began."""
        self.leases.update((lease.token, lease) for lease in leases)
        self.unsettled += len(jobs)
        self._uncollected += len(jobs)
        self.bytes += sum([job.size for job in jobs])
        ready, runs = self.ready, self.runs
        with self._ordering:
            for job in jobs:
                if not (key := job.order_hash):
                    ready.append(job)
                    continue
                # A run that closed meanwhile sent back a message that this one must not pass.
                run = job.run = runs[key] = runs.get(key) or known.get(key) or Run()
                run.unsettled += 1
                run.length += 1
                if run.closed:
                    self._returned.append((job, RELEASED))
                elif run.followers:
                    run.followers.append(job)
                elif run.active:
                    run.followers = deque([job])
                else:
                    run.active = 1
                    ready.append(job)

    def take_follower(self, run: Run) -> Job | None:
        """One more of a key, for a batch that keeps them in order."""
        with self._ordering:
            if not run.followers:
                return None
            run.active += 1
            return run.followers.popleft()

    def put_back_follower(self, job: Job) -> None:
        assert job.run is not None
        with self._ordering:
            job.run.active -= 1
            assert job.run.followers is not None
            job.run.followers.appendleft(job)
            if job.run.closed:
                self._close(job.run)

    def deliver(self, job: Job) -> None:
        if run := job.run:
            with self._ordering:
                run.active -= 1
                if not run.active and run.followers:
                    run.active = 1
                    self.ready.append(run.followers.popleft())
        self._delivered.append(job)

    def give_back(self, job: Job, outcome: Outcome) -> None:
        """Return a job that was ready or running, and with it all that follow on its key."""
        if run := job.run:
            with self._ordering:
                run.active -= 1
                run.failed = True
                self._close(run)
        self._returned.append((job, outcome))

    def release_waiting(self) -> None:
        """Give back everything that has not started."""
        with self._ordering:
            for run in self.runs.values():
                if run.followers:
                    self._close(run)
        with suppress(IndexError):
            while True:
                self.give_back(self.ready.popleft(), RELEASED)

    def waiting_since(self) -> float | None:
        """When the job that has waited longest to start was claimed."""
        with self._ordering:
            firsts = [run.followers[0] for run in self.runs.values() if run.followers]
        with suppress(IndexError):
            firsts.append(self.ready[0])
        return min((job.lease.taken_at for job in firsts), default=None)

    def collect(self) -> tuple[list[Job], list[tuple[Job, Outcome]]]:
        """Hand over the finished jobs, to be settled and then forgotten."""
        delivered = [self._delivered.popleft() for _ in range(len(self._delivered))]
        returned = [self._returned.popleft() for _ in range(len(self._returned))]
        self._uncollected -= len(delivered) + len(returned)
        return delivered, returned

    def forget(self, jobs: list[Job]) -> None:
        self.unsettled -= len(jobs)
        self.bytes -= sum([job.size for job in jobs])
        for job in jobs:
            job.lease.seqs.discard(job.seq)
            if run := job.run:
                run.unsettled -= 1
                if not run.unsettled:
                    del self.runs[job.order_hash or 0]
        self.leases = {token: lease for token, lease in self.leases.items() if lease.seqs}

    def _close(self, run: Run) -> None:
        run.closed = True
        self._returned.extend([(job, RELEASED) for job in run.followers or ()])
        run.followers = deque()
