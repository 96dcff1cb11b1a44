"""Runs a relay for its caller: on the caller's event loop, or on a loop in a background thread."""

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeVar

from sa_outbox.relay.relay import Relay, Setup

T = TypeVar("T")


@asynccontextmanager
async def on_this_loop(setup: Setup) -> AsyncIterator[Relay]:
    relay = Relay(setup)
    try:
        await relay.start()
        yield relay
    except (asyncio.CancelledError, KeyboardInterrupt):
        relay.hurry()
        raise
    finally:
        # No cancellation may leave a transaction or a connection behind.
        stopping = asyncio.ensure_future(relay.stop())
        cancelled = None
        while not stopping.done():
            try:
                await asyncio.wait([stopping])
            except asyncio.CancelledError as error:
                cancelled = error
                relay.hurry()
        stopping.result()
        if cancelled:
            raise cancelled


class LoopThread:
    """An event loop in the background, for synchronous callers."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="sa-outbox-relay", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        """False once closed, and in a forked child, which has no such thread."""
        return self._pid == os.getpid() and self._thread.is_alive()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        if self.loop.is_closed():
            return run_to_end(lambda: work)  # which can then tell the caller what has ended
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # when the caller was interrupted

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()

    def _serve(self) -> None:
        # On its way out, the runner cancels what is left and waits for it.
        with asyncio.Runner(loop_factory=lambda: self.loop):
            self.loop.run_forever()


@contextmanager
def in_background(setup: Setup) -> Iterator[tuple[Relay, LoopThread]]:
    thread, context = LoopThread(), on_this_loop(setup)

    async def leave(hurried: bool) -> None:
        if hurried:
            relay.hurry()
        await context.__aexit__(None, None, None)

    def stop(hurried: bool) -> None:
        if thread.is_running:
            try:
                thread.call(leave(hurried))
            finally:
                thread.close()

    try:
        relay = thread.call(context.__aenter__())
    except BaseException:
        thread.close()
        raise
    # For a block that is never left: once the interpreter finalizes, the thread cannot run.
    at_exit = atexit.register(partial(stop, hurried=True))
    try:
        yield relay, thread
    finally:
        atexit.unregister(at_exit)
        stop(hurried=isinstance(sys.exception(), KeyboardInterrupt))


def run_to_end(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run on a new event loop: in this thread, unless a loop is running here already."""

    def run() -> T:
        # With a factory, the runner leaves the thread's current loop as it is.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(work())

    if asyncio._get_running_loop() is None:
        return run()
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(run).result()
