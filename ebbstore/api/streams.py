"""`store.streams`"""

from collections.abc import Iterable, Iterator
from functools import partial

from ebbstore.api.bridge import Blocking, BlockingContext, Opening, Section, blocking, drain, finish
from ebbstore.application.reading import answers, records
from ebbstore.application.reading.chunk_feed import ChunkFeed
from ebbstore.application.streams import chunk_pages
from ebbstore.application.writing import stream_writer
from ebbstore.application.writing.stream_writer import AsyncStreamWriter
from ebbstore.domain import checks
from ebbstore.domain.records import Chunk, Stream
from ebbstore.domain.refs import Meta
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection


class StreamWriter(BlockingContext[AsyncStreamWriter]):
    """Leaving its block completes the stream, or fails it on an exception."""

    @property
    def id(self) -> str:
        return self._inner.id

    def append(self, text: str) -> None:
        """Buffer a chunk. It is durable, and seen by readers, a few milliseconds later."""
        inner = self._inner
        if not inner._buffer.offer(inner._chunks, text):  # the common case needs no coroutine
            finish(inner.append(text))

    emit = blocking(AsyncStreamWriter.emit)
    flush = blocking(AsyncStreamWriter.flush)
    complete = blocking(AsyncStreamWriter.complete)
    fail = blocking(AsyncStreamWriter.fail)


class AsyncStreams(Section):
    def start(self, conversation: str, *, meta: Meta | None = None) -> Opening[AsyncStreamWriter]:
        """Start a stream that belongs to no attempt."""
        return Opening(stream_writer.start(self._runtime, conversation, meta))

    async def get(self, id: str) -> Stream:
        """The stream's record, without its chunks."""
        return await self._runtime.load(
            lambda loaded: records.of_streams(loaded, [loaded.entry(id, "stream")])[0],
            records.needs_of_stream(id),
        )

    async def fetch(self, streams: Iterable[str]) -> list[tuple[Stream, list[Chunk] | None]]:
        """Each of these ids' record, and its stored chunks or None if they have expired."""
        ids = _ids(streams)
        return await self._runtime.read(lambda sql: chunk_pages.fetch(sql, ids, self._engine.now()))

    async def parts(self, streams: Iterable[str]) -> list[tuple[Stream, list[Chunk]]]:
        """Like `fetch`, but each run of text or reasoning is one chunk, and they never expire.

        A chunk's `seq` is that of its run's last. Once the stored chunks have gone, data is cut
        to a preview past Retention.expire_over, and a tool's result also past 8 KiB. Calls,
        requests for approval and reasoning stay whole. Text is left out if the stream's message has
        expired, or was given to `complete` after typed chunks.
        """
        read = partial(answers.parts_of, self._engine.reader, _ids(streams))
        return await self._runtime.call(read)

    async def get_many(self, ids: Iterable[str]) -> dict[str, Stream]:
        """By id, those of these streams that exist."""
        chosen = checks.record_ids(ids, "stream")

        def read(sql: Connection) -> list[Stream]:
            repository = Repository(sql)
            return records.of_streams(repository, repository.find_many(chosen, "stream"))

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
    parts = blocking(AsyncStreams.parts)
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


def _ids(streams: object) -> list[str]:
    given = checks.several(streams, "streams", "ids", checks.MAX_FETCHED)
    return [checks.record_id(id, "stream") for id in given]


def _opened(feed: ChunkFeed) -> Iterator[Chunk]:
    finish(feed.open())
    return drain(feed)
