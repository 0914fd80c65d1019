"""`store.values`"""

import io
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import BinaryIO, Self, TypeAlias, TypeVar

from ebbstore.api.bridge import (
    Blocking,
    Feed,
    Opening,
    Section,
    blocking,
    blocking_feed,
    drain,
    finish,
)
from ebbstore.application.runtime import Runtime
from ebbstore.application.values import bulk, reading, search
from ebbstore.domain import checks
from ebbstore.domain.errors import NotFound, ValueCorrupt
from ebbstore.domain.match import Match
from ebbstore.domain.refs import PART_BYTES, Ref, Value, ValueExpired

T = TypeVar("T")
Unreadable: TypeAlias = NotFound | ValueExpired | ValueCorrupt


class AsyncValueFile:
    """A seekable binary file whose reads are awaited. `async for` gives it in pieces."""

    def __init__(self, runtime: Runtime, file: BinaryIO) -> None:
        self._runtime = runtime
        self.file = file
        self._position = 0
        self._busy = threading.Lock()

    async def read(self, size: int = -1) -> bytes:
        return await self._step(partial(self.file.read, size))

    async def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return await self._step(partial(self.file.seek, offset, whence))

    async def tell(self) -> int:
        return await self._step(self.file.tell)

    async def _step(self, work: Callable[[], T]) -> T:
        """A cancelled call runs on in its thread, so only one that returns moves the position."""
        file, start = self.file, self._position

        def run() -> tuple[T, int]:
            with self._busy:
                file.seek(start)
                return work(), file.tell()

        result, self._position = await self._runtime.call(run)
        return result

    async def close(self) -> None:
        """The file holds only memory, so this is optional."""
        self.file = io.BytesIO()
        self.file.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if piece := await self.read(PART_BYTES):
            return piece
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _Each(Feed[T | Unreadable]):
    def __init__(self, runtime: Runtime, refs: object, use: Callable[[reading.Owned], T]) -> None:
        given = checks.several(refs, "refs", "refs or ids", checks.MAX_FETCHED)
        self._ids = list(map(reading.id_of, given))
        self._runtime, self._use, self._done = runtime, use, 0

    async def next_page(self) -> Iterator[T | Unreadable] | None:
        if not (ids := self._ids[self._done : self._done + bulk.PAGE]):
            return None
        found = await self._runtime.call(lambda: list(self._outcomes(ids)))
        self._done += len(found)
        return iter(found)

    def _outcomes(self, ids: list[str]) -> Iterator[T | Unreadable]:
        """A page ends early once it holds as many matches as one search may give."""
        room = search.MAX_RESULTS
        for resolve in bulk.page(self._runtime.engine.values, ids):
            yield (outcome := self._outcome(resolve))
            if isinstance(outcome, list) and (room := room - len(outcome)) <= 0:
                return

    def _outcome(self, resolve: bulk.Resolve) -> T | Unreadable:
        try:
            return self._use(resolve())
        except (NotFound, ValueExpired, ValueCorrupt) as error:
            return error


class AsyncValues(Section):
    async def read(self, ref: Ref | str) -> Value:
        """The exact value of a ref, or of its id. Raises ValueExpired, ValueCorrupt or NotFound."""
        return await self._runtime.call(lambda: self._load(ref).value())

    async def lines(self, ref: Ref | str, start: int, count: int) -> list[str]:
        """Up to `count` lines from `start`, the first being 1. A long one is cut and marked.

        Lines end at LF or CRLF, which is left off. JSON is one line. The mark of a cut gives the
        offset from which to `open` and read on. Bytes that are not UTF-8 are shown as U+FFFD.
        """
        span = checks.count(start, "start", 1), checks.count(count, "count")
        return await self._runtime.call(lambda: search.lines(self._load(ref), *span))

    async def grep(self, ref: Ref | str, text: str, *, limit: int = 100) -> list[Match]:
        """The first `limit` occurrences of a literal text, several in one line too.

        Case counts, and matches do not overlap. An excerpt has up to 100 bytes of the line on each
        side. In JSON, the text is also found as a JSON string would escape it.
        """
        search = search.sought(text), checks.count(limit, "limit")
        return await self._runtime.call(lambda: search.grep(self._load(ref), *search))

    def grep_many(
        self, refs: Iterable[Ref | str], text: str, *, limit: int = 100
    ) -> Feed[list[Match] | Unreadable]:
        """For each in turn, what `grep` gives, or its NotFound, ValueExpired or ValueCorrupt."""
        search = search.sought(text), checks.count(limit, "limit")
        return _Each(self._runtime, refs, lambda owned: search.grep(owned, *search))

    def open(self, ref: Ref | str) -> Opening[AsyncValueFile]:
        """The value's bytes as a seekable file, in constant memory."""
        return Opening(self._open(ref))

    def open_many(self, refs: Iterable[Ref | str]) -> Feed[AsyncValueFile | Unreadable]:
        """For each in turn, what `open` gives, or its error. Small values are read in pages."""
        return _Each(self._runtime, refs, self._file)

    async def _open(self, ref: Ref | str) -> AsyncValueFile:
        return self._file(await self._runtime.call(partial(self._engine.values.resolve, ref)))

    def _load(self, ref: Ref | str) -> reading.Owned:
        return self._engine.values.resolve(ref, load=True)

    def _file(self, owned: reading.Owned) -> AsyncValueFile:
        return AsyncValueFile(self._runtime, io.BufferedReader(reading.ValueFile(owned)))


class Values(Blocking[AsyncValues]):
    read = blocking(AsyncValues.read)
    lines = blocking(AsyncValues.lines)
    grep = blocking(AsyncValues.grep)
    grep_many = blocking_feed(AsyncValues.grep_many)

    def open(self, ref: Ref | str) -> BinaryIO:
        """The value's bytes as a seekable file, in constant memory."""
        return finish(self._inner.open(ref)).file

    def open_many(self, refs: Iterable[Ref | str]) -> Iterator[BinaryIO | Unreadable]:
        """For each in turn, what `open` gives, or its error. Small values are read in pages."""
        opened = drain(self._inner.open_many(refs))
        return (each.file if isinstance(each, AsyncValueFile) else each for each in opened)
