"""The state of each stream: what fences its writer and ends its followers."""

from ebbstore.domain.stream_events import StreamEnded, StreamStarted
from ebbstore.projections.bulk import Insert, Update
from ebbstore.projections.timeline import IN_CONVERSATION
from ebbstore.projections.view import Answer, Row, Sql, View, marks

view = View(
    {"streams": ("position",)},
    """
    CREATE TABLE streams (
        position INTEGER PRIMARY KEY,
        id TEXT NOT NULL,
        token INTEGER NOT NULL,
        state TEXT NOT NULL,
        chunk_count INTEGER
    );
    -- A conversation with a live stream is not idle.
    CREATE INDEX streams_live ON streams (token) WHERE state = 'streaming';
    """,
)
view.erases("streams", IN_CONVERSATION)
_STARTED = Insert("INSERT INTO streams VALUES {?, ?, ?, ?, NULL}")
_ENDED = Update(
    "streams",
    "position state chunks",
    "state = v.state, chunk_count = v.chunks",
    "position = v.position",
    texts="state",
)


@view.on(StreamStarted)
def _started(sql: Sql, position: int, event: StreamStarted) -> None:
    row = (position, event.originator_id, event.token, event.changes()["state"].value)
    _STARTED.add(sql, row)


@view.on(StreamEnded)
def _ended(sql: Sql, position: int, event: StreamEnded) -> None:
    _ENDED.add(sql, event.entry, event.entry, event.STATE.value, event.chunk_count)


def token_of(position: str) -> str:
    """A query for the conversation of the stream at this position, which is an expression."""
    return f"SELECT s.token FROM streams s WHERE s.position = {position}"


def any_live(sql: Sql, token: int) -> bool:
    query = "SELECT 1 FROM streams WHERE token = ? AND state = 'streaming' LIMIT 1"
    return sql.one(query, (token,)) is not None


def ask_progress(sql: Sql, positions: list[int], live_count: str, *also: str) -> Answer[list[Row]]:
    """Position, state and count of chunks. Only the chunks' own table can count a live one's."""
    columns = ", ".join(("position, state", f"COALESCE(chunk_count, {live_count}, 0)", *also))
    return sql.ask(
        f"SELECT {columns} FROM streams WHERE position IN ({marks(positions)})", positions
    )
