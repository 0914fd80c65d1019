"""Where the engine's blocking work is done: in the caller's thread, or off its event loop."""

import asyncio
import inspect
import threading
import types
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, Protocol, TypeVar

from ebbstore.application.progress import Access, in_the_way
from ebbstore.application.values.reading import Values
from ebbstore.application.values.staging import Staging
from ebbstore.application.values.uploads import Uploads
from ebbstore.domain.errors import InvalidInput, StoreClosed
from ebbstore.domain.policies import Limits, Retention
from ebbstore.infrastructure.chunks.buffer import Buffer
from ebbstore.infrastructure.commit.needs import NOTHING, Needs
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.commit.writer import Command, Job, Writer, fail
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.threads.signal import Signal

T = TypeVar("T")
REACTION = 0.02  # seconds for a handler to act on what another of its threads or tasks was told
_REACTION_TURNS = 16  # of an event loop. Each `wait`, `gather` or task group takes two or three
_UPLOADS = 32
_CALLBACK_GRACE = 1.0  # seconds, after which a callback is taken to wait for the call that it made


class Services(Protocol):
    """What a call needs of the engine."""

    transactions: Transactions
    values: Values
    uploads: Uploads | None
    buffer: Buffer
    limits: Limits
    retention: Retention
    now: Callable[[], datetime]
    opened: bool

    def staging(self, *, batched: bool = False) -> Staging: ...

    def open(self) -> None: ...

    def close(self) -> None: ...


class Feed(AsyncIterator[T], ABC):
    """An iterator that fetches a page at a time, and holds nothing open between pages."""

    _page: Iterator[T] = iter(())

    @abstractmethod
    async def next_page(self) -> Iterator[T] | None:
        """None at the end."""

    async def __anext__(self) -> T:
        while True:
            for item in self._page:
                return item
            page = await self.next_page()
            if page is None:
                raise StopAsyncIteration
            self._page = page


class Runtime:
    """Blocks the calling thread."""

    store: Any  # its owner, whose module imports this one

    def __init__(self, engine: Services) -> None:
        self.engine, self.transactions = engine, engine.transactions

    async def open(self) -> None:
        await self._allow_opening()
        self.engine.open()

    async def read(self, work: Callable[[Connection], T]) -> T:
        await self._enter(Access.READ)
        return self.transactions.read(work)

    async def load(self, work: Callable[[Repository], T], needs: Needs) -> T:
        """A short read. Those of an event loop's turn share a snapshot and their round trips."""
        await self._enter(Access.READ)
        self.transactions.load_each([job := Job(work, needs)])
        return job.result()

    async def write(
        self, command: Command[T], undo: Callable[[T], None] | None = None, needs: Needs = NOTHING
    ) -> T:
        """`undo` gets the result of a write that committed although its caller was cancelled."""
        await self._enter(Access.WRITE)
        return self.transactions.write(command, needs)

    async def call(self, work: Callable[[], T]) -> T:
        """For work that never waits for the write lock."""
        await self._enter(Access.READ)
        return work()

    async def call_writing(
        self, work: Callable[[], T], stop: Callable[[], None] | None = None, *, upload: bool = False
    ) -> T:
        """With `stop`, a cancelled caller calls it and waits for the work to end.

        An `upload` is large, or reads the host's file, and so may take any time.
        """
        await self._enter(Access.WRITE)
        return work()

    async def maintain(self, work: Callable[[], T]) -> T:
        """For work that waits for readers as well as for the write lock."""
        return await self.call_slow(work, Access.MAINTAIN)

    async def call_slow(self, work: Callable[[], T], access: Access = Access.READ) -> T:
        """For work that may take any time, such as an audit."""
        await self._enter(access)
        return work()

    async def wait(self, signal: Signal, timeout: float | None = None) -> None:
        """Leaves the signal fired, whatever ends the wait, so that nothing goes on watching."""
        try:
            await self._allow(Access.WRITE)  # what is waited for is somebody's write
            await self._wait(signal, timeout)
        finally:
            signal.fire()

    async def give_way(self) -> None:
        """Let the caller's other threads or tasks act on what has just happened."""
        await self.wait(Signal(), REACTION)

    async def close(self) -> None:
        await self._allow(Access.MAINTAIN)
        self.engine.close()

    async def outcome(self, result: object) -> object:
        """What a user's function gave, awaited if this runtime can."""
        if inspect.iscoroutine(result):
            result.close()
            raise InvalidInput("An `async def` step needs an AsyncStore.")
        return result

    async def to_the_end(self, work: Coroutine[Any, Any, T]) -> T:
        """A cancellation takes effect only after this work."""
        return await work

    def submit(self, *commands: Command[Any]) -> None:
        """Write without waiting, as a cancelled caller must."""
        self.transactions.writer.submit(*map(Job, commands))

    def caller(self) -> object:
        """The running task, or else the thread."""
        with suppress(RuntimeError):
            if task := asyncio.current_task():
                return task
        return threading.get_ident()

    async def _wait(self, signal: Signal, timeout: float | None) -> None:
        signal.wait(timeout)

    async def _enter(self, access: Access) -> None:
        await self._allow(access)
        self.transactions.require_open()
        if not self.engine.opened:
            await self.open()

    async def _allow(self, access: Access) -> None:
        """Refuse what would wait for the progress callback that is itself waiting for it."""
        for call in in_the_way(self.transactions.database, access):
            if call.thread != threading.get_ident():
                await self._wait(call.returned.copy(), _CALLBACK_GRACE)
            if not call.returned.fired:
                raise call.refusal()

    async def _allow_opening(self) -> None:
        await self._allow(Access.READ if self.transactions.read_only else Access.WRITE)


class _Link:
    """Carries jobs from one event loop to the writer, and notices back, many at a time."""

    def __init__(self, loop: asyncio.AbstractEventLoop, writer: Writer) -> None:
        self.loop = loop
        self.uploads = asyncio.Semaphore(_UPLOADS)
        self._writer = writer
        self._outbox: list[Job[Any]] = []
        self.loads: list[Job[Any]] = []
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
            self._writer.submit(*jobs)

    def future(self, signal: Signal) -> asyncio.Future[None]:
        future = self.loop.create_future()
        signal.then(partial(self._post, future))
        return future

    def ended(self, work: Future[Any]) -> asyncio.Future[None]:
        future = self.loop.create_future()
        work.add_done_callback(lambda _: self._post(future))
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

    def __init__(self, engine: Services) -> None:
        super().__init__(engine)
        # Apart, so that stalled writes hold up no read, and long audits no short one. Each has few
        # threads, since more would only fight for the interpreter lock, unless it waits for others.
        self._readers = ThreadPoolExecutor(self.transactions.database.READERS, "ebb-read")
        self._callers = ThreadPoolExecutor(_UPLOADS if engine.uploads else 4, "ebb-call")
        self._writers = ThreadPoolExecutor(_UPLOADS if engine.uploads else 2, "ebb-stage")
        self._audits = ThreadPoolExecutor(_UPLOADS, "ebb-audit")
        self._slow = ThreadPoolExecutor(2 * _UPLOADS, "ebb-slow")  # uploads never take them all
        self._local = threading.local()

    def _link(self) -> _Link:
        loop = asyncio.get_running_loop()
        link: _Link | None = getattr(self._local, "link", None)
        if link is None or link.loop is not loop:
            link = self._local.link = _Link(loop, self.transactions.writer)
        return link

    async def open(self) -> None:
        self.transactions.require_open()
        if not self.engine.opened:
            await self._allow_opening()
            await asyncio.wrap_future(self._slow.submit(self.engine.open))

    async def read(self, work: Callable[[Connection], T]) -> T:
        await self._enter(Access.READ)
        return await self._result(self._readers.submit(partial(self.transactions.read, work)))

    async def load(self, work: Callable[[Repository], T], needs: Needs) -> T:
        await self._enter(Access.READ)
        job, link = Job(work, needs), self._link()
        if not link.loads:
            link.loop.call_soon(self._send_loads, link)
        link.loads.append(job)
        await link.future(job)
        return job.result()

    def _send_loads(self, link: _Link) -> None:
        """They go on in one turn of the loop too, so that their next calls share a commit."""
        jobs, link.loads = link.loads, []

        def ended(_: object) -> None:
            for job in jobs:
                job.error = running.exception() or job.error
                job.fire()

        try:
            running = self._readers.submit(self.transactions.load_each, jobs)
        except RuntimeError:
            fail(jobs, StoreClosed("The store is closed. Open a new one."))
        else:
            link.ended(running).add_done_callback(ended)

    async def write(
        self, command: Command[T], undo: Callable[[T], None] | None = None, needs: Needs = NOTHING
    ) -> T:
        await self._enter(Access.WRITE)
        self.transactions.require_writable()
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

    async def call(self, work: Callable[[], T]) -> T:
        await self._enter(Access.READ)
        return await self._result(self._callers.submit(work))

    async def call_slow(self, work: Callable[[], T], access: Access = Access.READ) -> T:
        await self._enter(access)
        pool = self._audits if access is Access.READ else self._slow
        return await self._result(pool.submit(work))

    async def call_writing(
        self, work: Callable[[], T], stop: Callable[[], None] | None = None, *, upload: bool = False
    ) -> T:
        await self._enter(Access.WRITE)
        if not upload:
            return await self._result(self._writers.submit(work), stop)
        link = self._link()
        await link.uploads.acquire()
        try:
            self.transactions.require_open()
            running = self._slow.submit(work)
        except BaseException:
            link.uploads.release()
            raise
        # Freed when the thread is, which a cancel scope does not wait for.
        link.ended(running).add_done_callback(lambda _: link.uploads.release())
        return await self._result(running, stop)

    async def give_way(self) -> None:
        for _ in range(_REACTION_TURNS):
            await asyncio.sleep(0)

    async def outcome(self, result: object) -> object:
        return await result if inspect.isawaitable(result) else result

    async def to_the_end(self, work: Coroutine[Any, Any, T]) -> T:
        return await _uncancelled(work)

    async def _result(self, running: Future[T], stop: Callable[[], None] | None = None) -> T:
        """Not through asyncio.shield, which since Python 3.14 logs the error of stopped work."""
        try:
            await self._link().ended(running)
        except asyncio.CancelledError:
            if stop:
                stop()
                await self._link().ended(running)
            else:
                running.cancel()
            raise
        return running.result()

    async def _wait(self, signal: Signal, timeout: float | None) -> None:
        link = self._link()
        timer = None if timeout is None else link.loop.call_later(timeout, signal.fire)
        try:
            await link.future(signal)
        finally:
            if timer:
                timer.cancel()

    async def close(self) -> None:
        def close() -> None:
            self.engine.close()
            for pool in (self._readers, self._callers, self._writers, self._audits, self._slow):
                pool.shutdown(wait=False)

        await self._allow(Access.MAINTAIN)
        self._link().flush()
        await asyncio.shield(asyncio.to_thread(close))


@types.coroutine
def _uncancelled(work: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
    """Drives the work in the caller's task, since a task of its own costs more than a commit."""
    cancelled = None
    try:
        while True:
            awaited = work.send(None)  # a future, or None to give way
            while True:
                try:
                    yield from asyncio.sleep(0).__await__() if awaited is None else _end_of(awaited)
                    break
                except asyncio.CancelledError as error:
                    cancelled = error
    except StopIteration as done:
        result: T = done.value
    except Exception as error:
        if cancelled:
            raise cancelled from error
        raise
    finally:
        work.close()
    if cancelled:
        raise cancelled
    return result


def _end_of(future: asyncio.Future[Any]) -> Iterable[Any]:
    """Ends with the future. Cancelling it leaves the future as it is."""
    future._asyncio_future_blocking = False  # as a task does with what it is given
    ended = future.get_loop().create_future()
    future.add_done_callback(lambda _: None if ended.done() else ended.set_result(None))
    return ended.__await__()
