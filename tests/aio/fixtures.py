"""An AsyncStore on the test's database, and ways to hold it up."""

import asyncio
import contextlib
import io
import sqlite3
import threading

import pytest

from ebbstore import AsyncStore


@pytest.fixture
async def astore(url, clock):
    async with AsyncStore(url, clock=clock, scheduler=False) as store:
        yield store


async def until(condition):
    """Wait for other tasks or threads. Returns the condition's first true result."""
    async with asyncio.timeout(20):
        while not (result := await condition()):
            await asyncio.sleep(0.002)
    return result


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@contextlib.contextmanager
def locked(path):
    """Hold SQLite's write lock, as another program would."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None, timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


class StalledFile(io.BytesIO):
    """Its reads block from the offset `at`, until `go` is set."""

    def __init__(self, data, at=0):
        super().__init__(data)
        self.at, self.reached, self.go = at, threading.Event(), threading.Event()

    def read(self, size=-1):
        if self.tell() >= self.at:
            self.reached.set()
            assert self.go.wait(20)
        return super().read(size)

    async def stalled(self):
        assert await asyncio.to_thread(self.reached.wait, 20)


class CancelAt:
    """Runs a coroutine in a task, and cancels that at the coroutine's nth suspension.

    `late` cancels when what it waits for has already happened. `again` goes on cancelling at
    every later suspension, as a cancel scope of AnyIO, and so of Starlette, does.
    """

    def __init__(self, coroutine, n, late=False, again=False):
        self._coroutine, self._n, self._late, self._again = coroutine, n, late, again
        self._reached = False

    async def run(self):
        """False once `n` is past the last suspension."""

        async def drive():
            await self

        task = asyncio.create_task(drive())
        await asyncio.wait([task])
        if not self._reached:
            task.result()
            return False
        assert task.cancelled(), task.exception()
        return True

    def __await__(self):
        task, step, count = asyncio.current_task(), lambda: self._coroutine.send(None), 0
        while True:
            try:
                awaited = step()
            except StopIteration:
                return
            if count == self._n or (self._reached and self._again):
                if self._late and awaited is not None and not self._reached:
                    awaited.add_done_callback(lambda _: task.cancel())
                else:
                    task.get_loop().call_soon(task.cancel)
                self._reached = True
            count += 1
            try:
                yield awaited
                step = lambda: self._coroutine.send(None)  # noqa: E731
            except BaseException as error:
                step = lambda error=error: self._coroutine.throw(error)  # noqa: E731
