"""Keeps several relay processes running."""

import multiprocessing
import signal
import sys
import time
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from sa_outbox.cli import running
from sa_outbox.cli.failures import NO, exit_code
from sa_outbox.cli.running import STOP_SIGNALS, Job, log

_RESTART_AFTER = 1.0


def supervise(job: Job, count: int) -> int:
    """Replace a relay that dies. If none could start, it is the set-up that is wrong: give up."""
    running.start_logging(job.log_level)
    # A fork would share the connections that the application opened on import.
    context = multiprocessing.get_context("spawn")
    started, tell_started = context.Pipe(duplex=False)
    children: list[BaseProcess] = []
    stops, code, restarts = 0, 0, [0.0] * count
    has_run = False

    def stop(*_: object) -> None:
        nonlocal stops
        stops += 1

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    while children or (restarts and not stops):
        while restarts and restarts[0] <= time.monotonic() and not stops:
            restarts.pop(0)
            children.append(context.Process(target=_child, args=(job, tell_started)))
            children[-1].start()
        for child in children if stops else ():
            child.kill() if stops > 1 else child.terminate()
        wait([child.sentinel for child in children], timeout=0.2)
        ended = [child for child in children if not child.is_alive()]
        while started.poll():
            has_run = started.recv()
        for child in ended:
            children.remove(child)
            if stops:
                code = code or (NO if stops > 1 else 0)
            elif has_run:
                log.error(
                    "relay %s ended with code %s: starting another", child.pid, child.exitcode
                )
                restarts.append(time.monotonic() + _RESTART_AFTER)
            elif child.exitcode:
                code, stops = max(child.exitcode, NO), 1
    return code


def _child(job: Job, tell_started: "Connection[bool, bool]") -> None:
    sys.exit(exit_code(lambda: running.run(job, lambda: tell_started.send(True))))
