"""When each stream's chunks are next looked at. A row lives as long as the chunks do."""

from datetime import datetime

from ebbstore.domain.conversation_events import (
    ConversationPinned,
    ConversationUnpinned,
)
from ebbstore.domain.retention import ChunkLifetime
from ebbstore.domain.stream_events import (
    ChunksExpired,
    StreamEvent,
    StreamMessageKept,
    StreamStarted,
)
from ebbstore.projections.bulk import Insert, Update
from ebbstore.projections.conversations import IS_PINNED
from ebbstore.projections.timeline import IN_CONVERSATION
from ebbstore.projections.view import (
    Answer,
    Row,
    Sql,
    View,
    marks,
    micros,
    moment,
    optional_moment,
    scalar,
)

# A pin delays the removal of chunks, but not the marking and salvage that come before it.
_ARMED = "(pinned = 0 OR has_message = 0)"
# Restates ChunkLifetime.is_over.
_EXPIRED = "(has_message = 1 AND pinned = 0 AND due <= ?)"

view = View(
    {"stream_retention": ("position",)},
    f"""
    CREATE TABLE stream_retention (
        position INTEGER PRIMARY KEY,
        id TEXT NOT NULL,
        token INTEGER NOT NULL,
        due INTEGER NOT NULL,
        has_message INTEGER NOT NULL,
        pinned INTEGER NOT NULL
    );
    CREATE INDEX stream_retention_by_due ON stream_retention (due) WHERE {_ARMED};
    """,
)
view.erases("stream_retention", IN_CONVERSATION)
_STARTED = Insert(f"INSERT INTO stream_retention VALUES {{?, ?, ?, ?, 0, {IS_PINNED}}}")
_CHANGED = Update(
    "stream_retention",
    "position due kept",
    "due = COALESCE(v.due, due), has_message = has_message | v.kept",
    "position = v.position",
)


@view.on(StreamEvent)
def _changed(sql: Sql, position: int, event: StreamEvent) -> None:
    due = micros(event.changes().get("due"))
    if isinstance(event, StreamStarted):
        row = (position, event.originator_id, event.token, due, event.token)
        _STARTED.add(sql, row)
    elif due is not None or isinstance(event, StreamMessageKept):
        _, before, kept = sql.pending(_CHANGED).get(event.entry, (0, None, 0))
        kept |= isinstance(event, StreamMessageKept)
        _CHANGED.add(sql, event.entry, event.entry, before if due is None else due, kept)


@view.on(ChunksExpired)
def _expired(sql: Sql, position: int, event: ChunksExpired) -> None:
    sql.run("DELETE FROM stream_retention WHERE position = ?", (event.entry,))


@view.on(ConversationPinned)
def _pinned(sql: Sql, position: int, event: ConversationPinned) -> None:
    sql.run(
        f"UPDATE stream_retention SET pinned = 1 WHERE {IN_CONVERSATION} AND NOT {_EXPIRED}",
        (event.token, micros(event.timestamp)),
    )


@view.on(ConversationUnpinned)
def _unpinned(sql: Sql, position: int, event: ConversationUnpinned) -> None:
    if not event.remaining:
        sql.run(f"UPDATE stream_retention SET pinned = 0 WHERE {IN_CONVERSATION}", (event.token,))


def of_conversation(sql: Sql, token: int) -> list[Row]:
    """The positions and ids of its streams that still have chunks."""
    return sql.all(f"SELECT position, id FROM stream_retention WHERE {IN_CONVERSATION}", (token,))


def ask_lifetimes(sql: Sql, positions: list[int]) -> Answer[dict[int, ChunkLifetime]]:
    """Of those that still have chunks."""
    query = "SELECT position, due, has_message, pinned FROM stream_retention WHERE position IN"
    answer = sql.ask(f"{query} ({marks(positions)})", positions)
    return lambda: {
        position: ChunkLifetime(moment(due), bool(has_message), bool(pinned))
        for position, due, has_message, pinned in answer()
    }


def kept(sql: Sql, positions: list[int], now: datetime) -> set[int]:
    """Those whose chunks have not expired."""
    return {at for at, it in ask_lifetimes(sql, positions)().items() if not it.is_over(now)}


def is_expired(sql: Sql, position: int, now: datetime) -> bool:
    return not kept(sql, [position], now)


def row_of(position: str) -> str:
    """A query for the row at this position, which is an expression."""
    return f"SELECT 1 FROM stream_retention WHERE position = {position}"


def due(sql: Sql, now: datetime, limit: int) -> list[str]:
    query = f"SELECT id FROM stream_retention WHERE {_ARMED} AND due <= ? ORDER BY due LIMIT ?"
    return [id for (id,) in sql.all(query, (micros(now), limit))]


def next_due(sql: Sql) -> datetime | None:
    query = f"SELECT due FROM stream_retention WHERE {_ARMED} ORDER BY due LIMIT 1"
    return optional_moment(scalar(sql, query))


def without_message(sql: Sql, token: int) -> list[str]:
    query = f"SELECT id FROM stream_retention WHERE {IN_CONVERSATION} AND has_message = 0"
    return [id for (id,) in sql.all(query, (token,))]
