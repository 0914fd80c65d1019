"""Where in the log each pause begins and ends, so that a deadline can be confirmed there."""

from ebbstore.domain.conversation_events import (
    ConversationPaused,
    ConversationResumed,
)
from ebbstore.domain.event import Event
from ebbstore.projections.view import Query, Sql, View, marks

view = View(
    {"pauses": ("token", "position")},
    """
    CREATE TABLE pauses (
        token INTEGER NOT NULL,
        position INTEGER NOT NULL,
        PRIMARY KEY (token, position)
    ) WITHOUT ROWID;
    """,
)
view.erases("pauses")


def _changed(sql: Sql, position: int, event: Event) -> None:
    sql.run("INSERT INTO pauses VALUES (?, ?)", (event.token, position))


view.on(ConversationPaused)(_changed)
view.on(ConversationResumed)(_changed)


def since(tokens: list[int], position: int) -> Query:
    """These conversations' events after a position, and the last one before it, in order."""
    before = "SELECT max(position) FROM pauses b WHERE b.token = c.token AND b.position < ?"
    where = (
        f"c.token IN ({marks(tokens)}) AND h.token = c.token"
        f" AND h.position >= COALESCE(({before}), 0) ORDER BY h.position"
    )
    tables = "conversations c CROSS JOIN pauses h"
    return Query("h.position", tables, "h.token", ("h.position",), where, (*tokens, position))
