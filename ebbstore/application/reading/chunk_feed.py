"""A stream's chunks, stored and then live."""

from collections.abc import Iterator
from functools import partial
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
from ebbstore.infrastructure.commit.transaction import Transaction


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
        self._since = 0  # the watcher's count of commits, as of that
        self._broken = False

    async def open(self) -> StreamStarted:
        """Raises NotFound or StreamExpired."""

        def load(repository: Repository) -> tuple[StreamStarted, Stream]:
            stream = repository.entry(self._id, "stream")
            chunk_pages.require_chunks(repository, stream.origin, runtime.engine.now())
            (record,) = records.of_streams(repository, [stream])
            chunk_pages.require_viewed(repository, record, stream.origin.entry)
            return stream.origin, record

        runtime = self._runtime
        self._since = runtime.transactions.watcher.commits
        self._started, stream = await runtime.load(load, records.needs_of_stream(self._id))
        if not self._live:
            self._stop = stream.chunk_count
        elif stream.state == StreamState.STREAMING and self._seq >= stream.chunk_count:
            self._idle = segments.Extent(stream.state.value, stream.chunk_count)
        return self._started

    async def next_page(self) -> Iterator[Chunk] | None:
        runtime, watcher = self._runtime, self._runtime.transactions.watcher
        started = self._started or await self.open()
        while self._stop is None or self._seq < self._stop:
            first, page = self._seq, None
            if self._idle:
                watched = segments.extents, started.entry, self._idle
                waiter = watcher.watch(*watched, partial(_hear, started, first), self._since)
                await runtime.wait(waiter)
                page, self._since = waiter.news, waiter.told
            if not page:
                self._since, now = watcher.commits, runtime.engine.now()
                page = await runtime.read(
                    partial(chunk_pages.page, started=started, seq=first, now=now)
                )
            chunks, (state, stored) = page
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


def _hear(started: StreamStarted, seq: int, tx: Transaction) -> chunk_pages.ChunkPage | None:
    """What a commit has added, if a follower who is at `seq` lacks nothing else."""
    tail: segments.Tail | None = tx.tails.get(started.entry)
    if tail and tail.stored - len(tail.added) == seq:
        return chunk_pages.ChunkPage(tail.added.copy(), segments.Extent(tail.state, tail.stored))
    return None
