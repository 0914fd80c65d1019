"""Spare cores for zstd, which releases the GIL."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")


class Errand(Generic[T]):
    """Work that a spare thread may do early. Its owner never waits for one to become free."""

    __slots__ = ("_future", "_work")

    def __init__(self, work: Callable[[], T], future: Future[T] | None) -> None:
        self._work = work
        self._future = future

    def result(self) -> T:
        if self._future is None or self._future.cancel():
            return self._work()
        return self._future.result()


class Crew:
    def __init__(self) -> None:
        self.size = min(3, (os.cpu_count() or 1) - 1)
        self._pool = ThreadPoolExecutor(max(1, self.size), "ebb-zstd")

    def start(self, work: Callable[[], T], worthwhile: bool = True) -> Errand[T]:
        try:
            return Errand(work, self._pool.submit(work) if worthwhile and self.size else None)
        except RuntimeError:  # the interpreter is exiting, and starts no more threads
            return Errand(work, None)

    def close(self) -> None:
        self._pool.shutdown(wait=False)


def collect(errands: list[Errand[T]]) -> list[T]:
    """Last first, so that the caller and the crew work from opposite ends."""
    return [errand.result() for errand in reversed(errands)][::-1]
