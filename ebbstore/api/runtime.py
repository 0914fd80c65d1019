"""Where the engine's blocking work is done: in the caller's thread, or off its event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from ebbstore.infrastructure.engine import Engine
from ebbstore.infrastructure.lookahead import NOTHING, Needs
from ebbstore.infrastructure.signal import Signal
from ebbstore.infrastructure.writer import Command, Job
from ebbstore.projections.view import Sql

if TYPE_CHECKING:
    from ebbstore.api.batch import Batch

T = TypeVar("T")


class Runtime:
    """Blocks the calling thread."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.batches: dict[object, Batch] = {}

    async def open(self) -> None:
        self.engine.open()

    async def read(self, work: Callable[[Sql], T]) -> T:
        return self.engine.read(work)

    async def write(
        self, command: Command[T], undo: Callable[[T], None] | None = None, needs: Needs = NOTHING
    ) -> T:
        """`undo` gets the result of a write that committed although its caller was cancelled."""
        return self.engine.write(command, needs)

    async def call(
        self, work: Callable[[], T], stop: Callable[[], None] | None = None, *, upload: bool = False
    ) -> T:
        """With `stop`, a cancelled caller calls it and waits for the work to end.

        An `upload` reads the host's file, which may stall for any time.
        """
        self.engine.require_open()
        return work()

    async def wait(self, signal: Signal, timeout: float | None = None) -> None:
        """Leaves the signal fired, whatever ends the wait, so that nothing goes on watching."""
        try:
            signal.wait(timeout)
        finally:
            signal.fire()

    async def close(self) -> None:
        self.engine.close()

    def caller(self) -> object:
        """Who a batch belongs to. Child tasks do not inherit it, as they would a ContextVar."""
        with suppress(RuntimeError):
            if task := asyncio.current_task():
                return task
        return threading.get_ident()


class _Link:
    """Carries jobs from one event loop to the writer, and notices back, many at a time."""

    def __init__(self, loop: asyncio.AbstractEventLoop, engine: Engine) -> None:
        self.loop = loop
        self._engine = engine
        self._outbox: list[Job[Any]] = []
        self._inbox: deque[asyncio.Future[None]] = deque()
        self._delivering = False

    def send(self, job: Job[Any]) -> None:
        # Every task that is ready in this turn of the loop gets into the same commit.
        if not self._outbox:
            self.loop.call_soon(self.flush)
        self._outbox.append(job)

    def flush(self) -> None:
        jobs, self._outbox = self._outbox, []
        if jobs:
            self._engine.writer.submit(jobs)

    def future(self, signal: Signal) -> asyncio.Future[None]:
        future = self.loop.create_future()
        signal.then(partial(self._post, future))
        return future

    def _post(self, future: asyncio.Future[None]) -> None:
        self._inbox.append(future)
        if not self._delivering:
            self._delivering = True
            with suppress(RuntimeError):  # the loop has closed, and nobody is waiting
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._delivering = False
        while self._inbox:
            if not (future := self._inbox.popleft()).done():
                future.set_result(None)


class AsyncRuntime(Runtime):
    """Never blocks the event loop. Waiting takes no thread."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        # Apart, so that stalled uploads hold up no other call, and long audits no short read.
        self._uploaders = ThreadPoolExecutor(32, "ebb-upload")
        self._readers = ThreadPoolExecutor(4, "ebb-read")
        self._callers = ThreadPoolExecutor(32, "ebb-call")
        self._local = threading.local()

    def _link(self) -> _Link:
        loop = asyncio.get_running_loop()
        link: _Link | None = getattr(self._local, "link", None)
        if link is None or link.loop is not loop:
            link = self._local.link = _Link(loop, self.engine)
        return link

    async def open(self) -> None:
        self.engine.require_open()
        if not self.engine.opened:
            await asyncio.wrap_future(self._callers.submit(self.engine.open))

    async def read(self, work: Callable[[Sql], T]) -> T:
        await self.open()
        return await asyncio.wrap_future(self._readers.submit(self.engine.read, work))

    async def write(
        self, command: Command[T], undo: Callable[[T], None] | None = None, needs: Needs = NOTHING
    ) -> T:
        if not self.engine.opened:
            await self.open()
        self.engine.require_writable()
        job, link = Job(command, needs), self._link()
        done = link.future(job)
        link.send(job)
        try:
            await done
        except asyncio.CancelledError:
            link.flush()  # so that the caller's clean-up queues behind the job
            if undo:
                job.then(lambda: job.error or undo(job.value))
            raise
        return job.result()

    async def call(
        self, work: Callable[[], T], stop: Callable[[], None] | None = None, *, upload: bool = False
    ) -> T:
        await self.open()
        queued = (self._uploaders if upload else self._callers).submit(work)
        running = asyncio.wrap_future(queued)
        if stop is None:
            return await running
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            stop()
            if upload:
                queued.cancel()  # if it has not started, it may be behind stalled ones
            # Shielded, because a cancel scope cancels this await too.
            await asyncio.shield(asyncio.gather(running, return_exceptions=True))
            raise

    async def wait(self, signal: Signal, timeout: float | None = None) -> None:
        link = self._link()
        timer = None if timeout is None else link.loop.call_later(timeout, signal.fire)
        try:
            await link.future(signal)
        finally:
            signal.fire()
            if timer:
                timer.cancel()

    async def close(self) -> None:
        self._link().flush()
        await asyncio.shield(asyncio.to_thread(self.engine.close))
        for pool in (self._readers, self._callers, self._uploaders):
            pool.shutdown(wait=False)
