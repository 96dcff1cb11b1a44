"""Waiting for a condition, with a deadline that is generous enough for a loaded machine."""

import asyncio
import inspect
import time

_INTERVAL = 0.01


def wait_until(predicate, timeout=30):
    """Return the predicate's first true result."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        _check(deadline, predicate, timeout, result)
        time.sleep(_INTERVAL)
    return result


async def eventually(predicate, timeout=30):
    """`wait_until` on an event loop. The predicate may return an awaitable."""
    deadline = time.monotonic() + timeout
    while True:
        result = predicate()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        _check(deadline, predicate, timeout, result)
        await asyncio.sleep(_INTERVAL)


def _check(deadline, predicate, timeout, result):
    if time.monotonic() > deadline:
        raise AssertionError(f"{predicate} still gives {result!r} after {timeout} s")
