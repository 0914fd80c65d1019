"""Commands on streams."""

from datetime import datetime

from ebbstore.application.values import deadlines
from ebbstore.domain.stream import Kept, Stream
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.domain.submission import Submission
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.blobs.table import Prepared
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.projections import stream_retention


def _author(tx: Transaction, stream: Stream) -> Submission | None:
    return tx.repository.entry(stream.author, "submission") if stream.author else None


def end(tx: Transaction, started: StreamStarted, kept: list[Prepared], error: str | None) -> Stream:
    stream: Stream | None = tx.repository.find(started.originator_id)
    if stream is None:
        raise started.refusal(None)
    count = segments.tail(tx, started).stored
    if error is None:
        stream.complete(tx.now, count, _keep(tx, kept))
    else:
        stream.fail(tx.now, count, _keep(tx, kept), error, _holder(tx, stream))
    tx.save(stream)
    return stream


def _keep(tx: Transaction, kept: list[Prepared]) -> Kept:
    for value in kept:
        blobs.keep(tx, value)
    return [value.measure for value in kept]


def _holder(tx: Transaction, stream: Stream) -> str | None:
    author = _author(tx, stream)
    return author.id if author and not author.settled else None


def interrupt(tx: Transaction, id: str) -> None:
    if (stream := tx.repository.find(id)) and not stream.settled:
        tail = segments.tail(tx, stream.origin)
        stream.interrupt(tx.now, tail.stored, tail.written_at)
        tx.save(stream)


def review(tx: Transaction, ids: list[str]) -> None:
    for stream in tx.repository.find_many(ids, "stream"):
        if not stream.settled:
            author = _author(tx, stream)
            tail, lease = segments.tail(tx, stream.origin), author.lease_until if author else None
            stream.review(tx.now, tail.stored, tail.written_at, lease)
            tx.save(stream)


def salvage(tx: Transaction, id: str, kept: list[Prepared]) -> None:
    if (stream := tx.repository.find(id)) and stream.needs_salvage:
        stream.salvage(tx.now, _keep(tx, kept), _holder(tx, stream))
        tx.save(stream)


def with_expired_chunks(sql: Connection, streams: list[Stream], now: datetime) -> list[Stream]:
    if due := [stream for stream in streams if stream.can_expire_chunks(now)]:
        kept = stream_retention.kept(sql, [stream.origin.entry for stream in due], now)
        due = [stream for stream in due if stream.origin.entry not in kept]
        deadlines.confirm_chunks(sql, due, now)
    return due


def _expiring(tx: Transaction, ids: list[str]) -> list[Stream]:
    return with_expired_chunks(tx.sql, tx.repository.find_many(ids, "stream"), tx.now)


def delete_some_chunks(tx: Transaction, ids: list[str]) -> bool:
    """No reader misses them, since chunks count as expired from their deadline on."""
    return any(segments.delete_first(tx.sql, each.origin.entry) for each in _expiring(tx, ids))


def expire_chunks(tx: Transaction, ids: list[str]) -> int:
    due = _expiring(tx, ids)
    for stream in due:
        stream.expire_chunks(tx.now)
        tx.save(stream)
        segments.delete(tx.sql, stream.origin.entry)
    return len(due)


def require_stored(tx: Transaction, started: StreamStarted, appended: int) -> None:
    """Refuse an attempt's success if its stream ended before some of its chunks were stored."""
    if (tail := segments.tail(tx, started)).stored < appended:
        raise started.refusal(tail.state)
