"""Chunks on disk, packed into segments."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, cast

from ebbstore.domain.errors import StoreCorrupt, ValueCorrupt, ValueMissing
from ebbstore.domain.retention import ChunkLifetime
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.infrastructure.database import tables
from ebbstore.infrastructure.database.interface import Connection, Write
from ebbstore.infrastructure.encryption import AESGCM, decrypt, encrypt
from ebbstore.projections import stream_retention, streams
from ebbstore.projections.bulk import Insert
from ebbstore.projections.timeline import ENTRIES
from ebbstore.projections.view import Answer, Row, marks, micros, numbers, optional_moment, scalar

TABLES = ("segments",)
SEPARATOR = b"\xff"  # never part of UTF-8
_SEGMENT_BYTES = 64 * 1024
_PAGE_BYTES = 2**20
_PAGE_SEGMENTS = 256
_STEP_BYTES = 16 * 1024
_STEP_SEGMENTS = 8  # each may lie on a page of its own, among other streams' segments
_LIVE_COUNT = "(SELECT max(next_seq) FROM segments WHERE stream = position)"
_WRITTEN_AT = (
    "(SELECT written_at FROM segments WHERE stream = position ORDER BY next_seq DESC LIMIT 1)"
)
ROWS = Insert("INSERT INTO segments VALUES {?, ?, ?, ?, ?}", most=256)

ORPHANS = {
    "there are chunks of no retained stream, for position {}": "SELECT DISTINCT stream"
    f" FROM segments WHERE NOT EXISTS ({stream_retention.row_of('stream')})"
}


class Extent(NamedTuple):
    state: str
    stored: int  # how many chunks


class Progress(NamedTuple):
    """How far a stream has come, by each of the tables that tell of it."""

    viewed: Extent | None
    stored: int  # by the chunks' own table
    lifetime: ChunkLifetime | None

    def is_expired(self, now: datetime) -> bool:
        return self.lifetime is None or self.lifetime.is_over(now)


@dataclass(slots=True)
class Tail:
    """A stream's end, as the open transaction leaves it."""

    state: str
    stored: int
    written_at: datetime | None
    wrapped: bytes | None  # its conversation's key
    added: list[bytes] = field(default_factory=list)  # the last chunks, which it wrote


def extents(sql: Connection, entries: list[int]) -> dict[int, Extent]:
    return _ask_extents(sql, entries)()


def _ask_extents(sql: Connection, entries: list[int]) -> Answer[dict[int, Extent]]:
    answer = streams.ask_progress(sql, entries, _LIVE_COUNT)
    return lambda: {entry: Extent(state, _counted(stored)) for entry, state, stored in answer()}


def ask_progress(sql: Connection, entries: list[int]) -> Answer[dict[int, Progress]]:
    newest = "SELECT max(next_seq) FROM segments WHERE stream = w.column1"
    query = f"SELECT w.column1, COALESCE(({newest}), 0) FROM {numbers(len(entries))}"
    answers = _ask_extents(sql, entries), stream_retention.ask_lifetimes(sql, entries)
    counts = sql.ask(query, entries)

    def take() -> dict[int, Progress]:
        viewed, lifetimes = answers[0](), answers[1]()
        return {at: Progress(viewed.get(at), _counted(n), lifetimes.get(at)) for at, n in counts()}

    return take


def ask_tails(tx: Write, entries: list[int]) -> Answer[None]:
    key = tx.sql.keyring.wrapped_of("streams.token")
    answer = streams.ask_progress(tx.sql, entries, _LIVE_COUNT, _WRITTEN_AT, key)

    def note() -> None:
        found = {
            entry: Tail(state, _counted(stored), optional_moment(at), wrapped)
            for entry, state, stored, at, wrapped in answer()
        }
        tx.tails.update({entry: found.get(entry) for entry in entries})

    return note


def tail(tx: Write, stream: StreamStarted) -> Tail:
    """Raises if it was erased."""
    if stream.entry not in tx.tails:
        ask_tails(tx, [stream.entry])()
    if found := tx.tails[stream.entry]:
        return cast(Tail, found)
    raise stream.refusal(None)


def append(tx: Write, stream: StreamStarted, chunks: list[bytes]) -> None:
    end = tail(tx, stream)
    cipher = cipher_of(tx.sql, stream, end.wrapped)
    for row in pack(cipher, stream.entry, end.stored, chunks, tx.now):
        ROWS.add(tx.sql, row)
    end.stored, end.written_at = end.stored + len(chunks), tx.now
    end.added += chunks
    tx.touched.add(stream.entry)


def _counted(stored: object) -> int:
    if not isinstance(stored, int):
        raise StoreCorrupt("A stream's count of chunks is damaged. Run `ebbstore verify`.")
    return stored


def cipher_of(sql: Connection, stream: StreamStarted, wrapped: bytes | None) -> AESGCM:
    """It comes from the conversation's key, and so goes with an erasure."""
    cipher: AESGCM = sql.keyring.stream_cipher(sql, stream.token, wrapped, stream.originator_id)
    return cipher


def encrypt_segment(cipher: AESGCM, next_seq: int, plain: bytes) -> bytes:
    return encrypt(cipher, plain, b"%d" % next_seq)


def _decrypt_segment(cipher: AESGCM, next_seq: int, data: bytes) -> bytes | None:
    return decrypt(cipher, data, str(next_seq).encode())


def pack(
    cipher: AESGCM, entry: int, seq: int, chunks: Sequence[bytes], now: datetime
) -> Iterator[Row]:
    """The rows for chunks that start at `seq`."""
    data = SEPARATOR.join(chunks)
    start, written_at = 0, micros(now)
    while start <= len(data):
        end = data.find(SEPARATOR, start + _SEGMENT_BYTES)
        plain = data[start:] if end < 0 else data[start:end]
        seq += plain.count(SEPARATOR) + 1
        yield entry, seq, written_at, len(plain), encrypt_segment(cipher, seq, plain)
        start += len(plain) + 1


def page(sql: Connection, stream: StreamStarted, seq: int) -> list[bytes]:
    """About a MiB of chunks from `seq` on, stopping short of any damage that follows some."""
    following = "FROM segments WHERE stream = ? AND next_seq > ?"
    room, end = _PAGE_BYTES, seq
    query = f"SELECT next_seq, size {following} ORDER BY next_seq LIMIT {_PAGE_SEGMENTS}"
    for end, size in sql.all(query, (stream.entry, seq)):  # noqa: B007
        if (room := room - size) <= 0:
            break
    chunks: list[bytes] = []
    columns = f"next_seq, data, {sql.keyring.wrapped_of('?')}"
    query = f"SELECT {columns} {following} AND next_seq <= ? ORDER BY next_seq"
    rows = sql.all(query, (stream.token, stream.entry, seq, end)) if end > seq else ()
    for next_seq, data, wrapped in rows:
        plain = _decrypt_segment(cipher_of(sql, stream, wrapped), next_seq, data)
        sound, run = plain is not None, (plain or b"").split(SEPARATOR)
        wanted = _counted(next_seq) - seq - len(chunks)
        if not sound or wanted > len(run):
            if chunks:
                break
            raise missing(stream, seq) if sound else _damaged(stream, seq)
        chunks += run[-wanted:]
    return chunks


def sizes(sql: Connection, entries: list[int]) -> dict[int, int]:
    """About the bytes that reading each takes, for those that fit in a page."""
    query = f"SELECT stream, sum(size + 256) FROM segments WHERE stream IN ({marks(entries)})"
    rows = sql.all(f"{query} GROUP BY stream", entries)
    return {entry: int(size) for entry, size in rows if size <= _PAGE_BYTES}


def whole(sql: Connection, started: Sequence[StreamStarted]) -> dict[int, list[bytes]]:
    """All of these streams' chunks, by position."""
    by_entry = {stream.entry: stream for stream in started}
    chunks: dict[int, list[bytes]] = {entry: [] for entry in by_entry}
    key = sql.keyring.wrapped_of(f"({streams.token_of('stream')})")
    query = f"SELECT stream, next_seq, data, {key} FROM segments WHERE stream IN ({marks(started)})"
    rows = sql.all(f"{query} ORDER BY 1, 2", [*by_entry]) if started else ()
    for entry, next_seq, data, wrapped in rows:
        stream, seq = by_entry[entry], len(chunks[entry])
        if (plain := _decrypt_segment(cipher_of(sql, stream, wrapped), next_seq, data)) is None:
            raise _damaged(stream, seq)
        chunks[entry] += plain.split(SEPARATOR)
        if len(chunks[entry]) != next_seq:
            raise missing(stream, seq)
    return chunks


def _damaged(stream: StreamStarted, seq: int) -> ValueCorrupt:
    return ValueCorrupt(f"Chunk {seq} of stream {stream.originator_id} is damaged.")


def missing(stream: StreamStarted, seq: int) -> ValueMissing:
    return ValueMissing(f"Chunk {seq} of stream {stream.originator_id} is missing.")


def delete(sql: Connection, entry: int) -> None:
    sql.run("DELETE FROM segments WHERE stream = ?", (entry,))


def count_in(sql: Connection, token: int) -> int:
    """A conversation's chunks."""
    counts = f"SELECT max(next_seq) AS chunks FROM segments WHERE stream IN ({ENTRIES})"
    query = f"SELECT sum(chunks) FROM ({counts} GROUP BY stream) c"
    return int(scalar(sql, query, (token,)) or 0)


def erase(sql: Connection, token: int) -> None:
    sql.run(f"DELETE FROM segments WHERE stream IN ({ENTRIES})", (token,))


def reseal(sql: Connection, token: int, old: bytes | None, new: bytes) -> None:
    """Move a conversation's chunks from one wrapped key to another. Damaged ones stay damaged."""
    query = (
        "SELECT next_seq, data FROM segments WHERE stream = ? AND next_seq > ? ORDER BY 1 LIMIT 64"
    )
    update = "UPDATE segments SET data = ? WHERE stream = ? AND next_seq = ?"
    for entry, id in stream_retention.of_conversation(sql, token):
        before, after = [sql.keyring.stream_cipher(sql, token, key, id) for key in (old, new)]
        seq = 0
        while rows := sql.all(query, (entry, seq)):
            for seq, data in rows:
                if (plain := _decrypt_segment(before, seq, data)) is not None:
                    sql.run(update, (encrypt_segment(after, seq, plain), entry, seq))


def total_bytes(sql: Connection) -> int:
    return int(scalar(sql, "SELECT sum(size) FROM segments") or 0)


def copy(sql: Connection, out: Connection) -> None:
    deque(tables.copy(sql, out, "segments", ("stream", "next_seq"), 4), 0)


def delete_first(sql: Connection, entry: int) -> bool:
    """Delete a few segments, and one at least. True if more are left."""
    query = "SELECT next_seq, size FROM segments WHERE stream = ? ORDER BY next_seq LIMIT ?"
    first, room = sql.all(query, (entry, _STEP_SEGMENTS)), _STEP_BYTES
    for next_seq, size in first:
        sql.run("DELETE FROM segments WHERE stream = ? AND next_seq = ?", (entry, next_seq))
        if (room := room - size) <= 0:
            break
    return sql.all(query, (entry, 1)) not in ([], first[:1])  # a damaged index may delete none
