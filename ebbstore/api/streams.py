"""`store.streams`"""

from collections.abc import Iterable, Iterator
from itertools import count

from ebbstore.api import stream_writer
from ebbstore.api.bridge import Blocking, Feed, Opening, Section, blocking, drain, finish
from ebbstore.api.stream_writer import AsyncStreamWriter, StreamWriter
from ebbstore.application.reading import records
from ebbstore.application.runtime import Runtime
from ebbstore.application.streams import chunk_pages
from ebbstore.domain import checks
from ebbstore.domain.chunks import decode
from ebbstore.domain.records import Chunk, Stream, StreamBroken, StreamState
from ebbstore.domain.refs import Meta
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.projections.view import Sql


class ChunkFeed(Feed[Chunk]):
    def __init__(self, runtime: Runtime, id: str, after: int | Chunk | None, live: bool) -> None:
        after = after.seq if isinstance(after, Chunk) else after
        self._runtime = runtime
        self._id = id
        self._seq = 0 if after is None else checks.count(after, "after", -1) + 1
        self._live = live
        self._started: StreamStarted | None = None
        self._stop: int | None = None  # the seq at which to end, once it is known
        self._idle: segments.Progress | None = None  # the state in which it caught up
        self._broken = False

    async def open(self) -> StreamStarted:
        """Raises NotFound or StreamExpired."""

        def read(sql: Sql) -> tuple[StreamStarted, Stream]:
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
                    runtime.transactions.watcher.watch(segments.progress, started.entry, self._idle)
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
            self._idle = segments.Progress(state, stored) if self._seq >= stored else None
            if chunks:
                return map(decode, count(first), chunks)
        if self._broken:
            ended = await runtime.read(lambda sql: Repository(sql).find(self._id))
            raise StreamBroken(ended.record()) if ended else started.refusal(None)
        return None


class AsyncStreams(Section):
    def start(self, conversation: str, *, meta: Meta | None = None) -> Opening[AsyncStreamWriter]:
        """Start a stream that belongs to no attempt."""
        return Opening(stream_writer.start(self._runtime, conversation, meta))

    async def get(self, id: str) -> Stream:
        """The stream's record, without its chunks."""
        return await self._runtime.read(
            lambda sql: records.of_streams(sql, [Repository(sql).entry(id, "stream")])[0]
        )

    async def fetch(self, streams: Iterable[str]) -> list[tuple[Stream, list[Chunk] | None]]:
        """Each of these ids' record, and its stored chunks or None if they have expired."""
        given = checks.several(streams, "streams", "ids", checks.MAX_FETCHED)
        ids = [checks.record_id(id, "stream") for id in given]
        return await self._runtime.read(lambda sql: chunk_pages.fetch(sql, ids, self._engine.now()))

    async def get_many(self, ids: Iterable[str]) -> dict[str, Stream]:
        """By id, those of these streams that exist."""
        chosen = checks.record_ids(ids, "stream")

        def read(sql: Sql) -> list[Stream]:
            return records.of_streams(sql, Repository(sql).find_many(chosen, "stream"))

        return {each.id: each for each in await self._runtime.read(read)} if chosen else {}

    def read(self, id: str, *, after: int | Chunk | None = None) -> ChunkFeed:
        """The chunks after seq `after` that are stored now."""
        return ChunkFeed(self._runtime, id, after, live=False)

    def follow(self, id: str, *, after: int | Chunk | None = None) -> ChunkFeed:
        """The chunks after seq `after`, stored and then live, to the end or to StreamBroken."""
        return ChunkFeed(self._runtime, id, after, live=True)


class Streams(Blocking[AsyncStreams]):
    get = blocking(AsyncStreams.get)
    fetch = blocking(AsyncStreams.fetch)
    get_many = blocking(AsyncStreams.get_many)

    def start(self, conversation: str, *, meta: Meta | None = None) -> StreamWriter:
        """Start a stream that belongs to no attempt."""
        return StreamWriter(finish(self._inner.start(conversation, meta=meta)))

    def read(self, id: str, *, after: int | Chunk | None = None) -> Iterator[Chunk]:
        """The chunks after seq `after` that are stored now."""
        return _opened(self._inner.read(id, after=after))

    def follow(self, id: str, *, after: int | Chunk | None = None) -> Iterator[Chunk]:
        """The chunks after seq `after`, stored and then live, to the end or to StreamBroken."""
        return _opened(self._inner.follow(id, after=after))


def _opened(feed: ChunkFeed) -> Iterator[Chunk]:
    finish(feed.open())
    return drain(feed)
