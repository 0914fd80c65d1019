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
    (progress,) = (repository := Repository(sql)).progress([started.entry])
    if not (extent := progress.viewed):
        raise started.refusal(None)
    if extent.state != State.STREAMING:
        require_chunks(repository, started, now)
    chunks = segments.page(sql, started, seq) if seq < extent.stored else []
    if not chunks and seq < extent.stored:
        raise segments.missing(started, seq)
    return ChunkPage(chunks, extent)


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


def require_viewed(repository: Repository, stream: records.Stream, entry: int) -> None:
    """Readers go by the view for where a stream ends, and how."""
    if repository.progress([entry])[0].viewed != (stream.state, stream.chunk_count):
        raise damaged_view(f"stream {stream.id}")


def require_chunks(repository: Repository, started: StreamStarted, now: datetime) -> None:
    if repository.progress([started.entry])[0].is_expired(now):
        stream = repository.entry(started.originator_id, "stream")
        deadlines.confirm_chunks(repository.sql, [stream], now)
        raise StreamExpired(stream.record())
