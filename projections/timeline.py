"""Each conversation's entries in order. Rows point at events, so a preview is stored once.

`message` is, for a stream, the position of the event that holds its message, and `notes` is that of
an entry's last annotation.
"""

from ebbstore.domain.conversation_events import (
    EntryAnnotated,
    VisibilityChanged,
)
from ebbstore.domain.entry import EntryAdded
from ebbstore.domain.stream_events import StreamMessageKept
from ebbstore.projections.bulk import Insert, Update
from ebbstore.projections.view import Sql, View, scalar

view = View(
    {"timeline": ("token", "retracted", "position")},
    """
    -- `retracted` is in the key, so that a page never steps over hidden entries.
    CREATE TABLE timeline (
        token INTEGER NOT NULL,
        retracted INTEGER NOT NULL,
        position INTEGER NOT NULL,
        kind TEXT NOT NULL,
        message INTEGER,
        notes INTEGER,
        PRIMARY KEY (token, retracted, position)
    ) WITHOUT ROWID;
    """,
)
view.erases("timeline")
_ADDED = Insert("INSERT INTO timeline VALUES {?, 0, ?, ?, NULL, NULL}")
_MESSAGES = Update(
    "timeline",
    "token position message",
    "message = v.message",
    "token = v.token AND retracted IN (0, 1) AND position = v.position",
)
_NOTES = Update(
    "timeline",
    "token position notes",
    "notes = v.notes",
    "token = v.token AND retracted IN (0, 1) AND position = v.position",
)
_HIDDEN = Update(
    "timeline",
    "token position hidden",
    "retracted = v.hidden",
    "token = v.token AND retracted = 1 - v.hidden AND position = v.position",
)

# Lets another view reach one conversation's rows without an index of its own.
ENTRIES = "SELECT position FROM timeline WHERE token = ?"
IN_CONVERSATION = f"position IN ({ENTRIES})"


@view.on(EntryAdded)
def _added(sql: Sql, position: int, event: EntryAdded) -> None:
    _ADDED.add(sql, (event.token, position, event.KIND))


@view.on(StreamMessageKept)
def _message_kept(sql: Sql, position: int, event: StreamMessageKept) -> None:
    _MESSAGES.add(sql, event.entry, event.token, event.entry, position)


@view.on(EntryAnnotated)
def _annotated(sql: Sql, position: int, event: EntryAnnotated) -> None:
    _NOTES.add(sql, event.entry, event.token, event.entry, position)


@view.on(VisibilityChanged)
def _visibility_changed(sql: Sql, position: int, event: VisibilityChanged) -> None:
    for entry in event.entries:
        _HIDDEN.add(sql, entry, event.token, entry, int(event.HIDES))


def positions(sql: Sql, token: int, after: int, until: int, limit: int) -> list[int]:
    rows = sql.all(
        "SELECT position FROM timeline WHERE token = ? AND retracted = 0"
        " AND position > ? AND position <= ? ORDER BY position LIMIT ?",
        (token, after, until, limit),
    )
    return [position for (position,) in rows]


def count(sql: Sql, token: int) -> int:
    return int(scalar(sql, "SELECT count(*) FROM timeline WHERE token = ?", (token,)))


def has_entries(sql: Sql, token: int) -> bool:
    """Hidden ones count."""
    return sql.one("SELECT 1 FROM timeline WHERE token = ? LIMIT 1", (token,)) is not None
