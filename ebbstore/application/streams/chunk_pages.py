"""Reading streams' chunks."""

from datetime import datetime
from typing import NamedTuple

from ebbstore.application.values import deadlines
from ebbstore.domain import checks, records
from ebbstore.domain.chunks import decode
from ebbstore.domain.records import StreamExpired
from ebbstore.domain.records import StreamState as State
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection, damaged_view
from ebbstore.projections import stream_retention
from ebbstore.projections.view import slices


class ChunkPage(NamedTuple):
    chunks: list[bytes]
    progress: segments.Extent


def page(sql: Connection, started: StreamStarted, seq: int, now: datetime) -> ChunkPage:
    progress = segments.extent_of(sql, started)
    if progress.state != State.STREAMING:
        require_chunks(sql, started, now)
    elif seq >= progress.stored:
        return ChunkPage([], progress)
    chunks = segments.page(sql, started, seq)
    if not chunks and seq < progress.stored:
        raise segments.missing(started, seq)
    return ChunkPage(chunks, progress)


def fetch(
    sql: Connection, ids: list[str], now: datetime
) -> list[tuple[records.Stream, list[records.Chunk] | None]]:
    found: dict[str, tuple[records.Stream, list[records.Chunk] | None]] = {}
    for streams in slices(Repository(sql).find_many(list(set(ids)), "stream")):
        kept = stream_retention.kept(sql, [each.origin.entry for each in streams], now)
        stored = segments.whole(sql, [each.origin for each in streams if each.origin.entry in kept])
        deadlines.confirm_chunks(sql, [s for s in streams if s.origin.entry not in stored], now)
        for stream in streams:
            if (chunks := stored.get(stream.origin.entry)) is None:
                found[stream.id] = stream.record(), None
            elif stream.settled and len(chunks) != stream.chunk_count:
                raise segments.missing(stream.origin, len(chunks))
            else:
                counted = records.amend(stream.record(), chunk_count=len(chunks))
                found[stream.id] = counted, [decode(*each) for each in enumerate(chunks)]
    for id in ids:
        if id not in found:
            raise checks.no_such("stream", id)
    return [found[id] for id in ids]


def require_viewed(sql: Connection, stream: records.Stream, entry: int) -> None:
    """Readers go by the view for where a stream ends, and how."""
    if segments.extents(sql, [entry]).get(entry) != (stream.state, stream.chunk_count):
        raise damaged_view(f"stream {stream.id}")


def require_chunks(sql: Connection, started: StreamStarted, now: datetime) -> None:
    if stream_retention.is_expired(sql, started.entry, now):
        stream = Repository(sql).entry(started.originator_id, "stream")
        deadlines.confirm_chunks(sql, [stream], now)
        raise StreamExpired(stream.record())
