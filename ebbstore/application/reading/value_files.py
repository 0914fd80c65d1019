"""Values as files whose reads are awaited, and many values a page at a time."""

import io
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO, Self, TypeAlias, TypeVar

from ebbstore.application.runtime import Feed, Runtime
from ebbstore.application.values import reading, search
from ebbstore.domain import checks
from ebbstore.domain.errors import EbbstoreError, NotFound, ValueCorrupt
from ebbstore.domain.refs import PART_BYTES, ValueExpired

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


class ValueFeed(Feed[T | Unreadable]):
    def __init__(self, runtime: Runtime, refs: object, use: Callable[[reading.Owned], T]) -> None:
        given = checks.several(refs, "refs", "refs or ids", checks.MAX_FETCHED)
        self._ids = list(map(reading.id_of, given))
        self._runtime, self._use, self._done = runtime, use, 0

    async def next_page(self) -> Iterator[T | Unreadable] | None:
        if not (ids := self._ids[self._done : self._done + reading.PAGE]):
            return None
        found = await self._runtime.call(lambda: list(self._outcomes(ids)))
        self._done += len(found)
        return iter(found)

    def _outcomes(self, ids: list[str]) -> Iterator[T | Unreadable]:
        """A page ends early once it holds as many matches as one search may give."""
        room = search.MAX_RESULTS
        for found in self._runtime.engine.values.page(ids):
            try:
                if isinstance(found, EbbstoreError):
                    raise found
                yield (outcome := self._use(found))
            except (NotFound, ValueExpired, ValueCorrupt) as error:
                yield error
            else:
                if isinstance(outcome, list) and (room := room - len(outcome)) <= 0:
                    return
