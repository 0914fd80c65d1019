"""A stream's chunks, stored and then live."""

from collections.abc import Iterator
from itertools import count

from ebbstore.application.reading import records
from ebbstore.application.runtime import Feed, Runtime
from ebbstore.application.streams import chunk_pages
from ebbstore.domain import checks
from ebbstore.domain.chunks import decode
from ebbstore.domain.records import Chunk, Stream, StreamBroken, StreamState
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection


class ChunkFeed(Feed[Chunk]):
    def __init__(self, runtime: Runtime, id: str, after: int | Chunk | None, live: bool) -> None:
        after = after.seq if isinstance(after, Chunk) else after
        self._runtime = runtime
        self._id = id
        self._seq = 0 if after is None else checks.count(after, "after", -1) + 1
        self._live = live
        self._started: StreamStarted | None = None
        self._stop: int | None = None  # the seq at which to end, once it is known
        self._idle: segments.Extent | None = None  # the state in which it caught up
        self._broken = False

    async def open(self) -> StreamStarted:
        """Raises NotFound or StreamExpired."""

        def read(sql: Connection) -> tuple[StreamStarted, Stream]:
            stream = Repository(sql).entry(self._id, "stream")
            chunk_pages.require_chunks(sql, stream.origin, self._runtime.engine.now())
            (record,) = records.of_streams(sql, [stream])
            chunk_pages.require_viewed(sql, record, stream.origin.entry)
            return stream.origin, record

        self._started, stream = await self._runtime.read(read)
        self._stop = None if self._live else stream.chunk_count
        return self._started

    async def next_page(self) -> Iterator[Chunk] | None:
        runtime, engine = self._runtime, self._runtime.engine
        started = self._started or await self.open()
        while self._stop is None or self._seq < self._stop:
            if self._idle:
                await runtime.wait(
                    runtime.transactions.watcher.watch(segments.extents, started.entry, self._idle)
                )
            first = self._seq
            chunks, (state, stored) = await runtime.read(
                lambda sql: chunk_pages.page(sql, started, first, engine.now())  # noqa: B023
            )
            if self._stop is not None:
                if not chunks:  # a damaged index counted more at the start than it does now
                    raise segments.missing(started, first)
                del chunks[self._stop - first :]
            elif state != StreamState.STREAMING:
                self._stop, self._broken = stored, state != StreamState.COMPLETED
            self._seq += len(chunks)
            self._idle = segments.Extent(state, stored) if self._seq >= stored else None
            if chunks:
                return map(decode, count(first), chunks)
        if self._broken:
            ended = await runtime.read(lambda sql: Repository(sql).find(self._id))
            raise StreamBroken(ended.record()) if ended else started.refusal(None)
        return None
