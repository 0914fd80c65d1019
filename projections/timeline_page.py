"""The query for a page of a timeline, which spans three views."""

from datetime import datetime

from ebbstore.projections.value_retention import DEADLINE, IS_EXPIRED
from ebbstore.projections.view import Query, Sql, marks, micros, salted

_TABLES = "timeline t LEFT JOIN value_retention v ON v.position = t.position AND slot = 0"
_COLUMNS, _POINTERS = f"t.kind, {IS_EXPIRED}, {DEADLINE}", ("t.position", "t.message")
_WHERE = (
    "retracted = 0 AND t.position > ? AND t.position < ?"
    " AND t.token = (SELECT token FROM conversations WHERE name_hash = ?) ORDER BY t.position"
)


def query(
    sql: Sql, conversation: str, now: datetime, bounds: tuple[int, int], limit: int, newest: bool
) -> Query:
    """Kind, whether it is expired and its deadline, with its first event and a stream's message."""
    where = f"{_WHERE} {'DESC' if newest else 'ASC'} LIMIT ?"
    params = (micros(now), *bounds, salted(sql, conversation), limit)
    return Query(_COLUMNS, _TABLES, "t.token", _POINTERS, where, params)


def at(token: int, positions: list[int], now: datetime) -> Query:
    """The same for these entries, shown or not, each led by whether it is retracted."""
    where = f"t.token = ? AND retracted IN (0, 1) AND t.position IN ({marks(positions)})"
    params = (micros(now), token, *positions)
    return Query(f"retracted, {_COLUMNS}", _TABLES, "t.token", _POINTERS, where, params)


def latest(name_hashes: list[bytes], now: datetime, limit: int) -> Query:
    """The same for these conversations' last entries, in no order, each led by its name's hash."""
    edge = (
        "SELECT position FROM timeline n WHERE n.token = conversations.token AND n.retracted = 0"
        " ORDER BY position DESC LIMIT 1 OFFSET ?"
    )
    # The LIMIT keeps a planner from finding the edge again for each entry.
    chosen = (
        f"SELECT name_hash, token, COALESCE(({edge}), 0) AS edge FROM conversations"
        f" WHERE name_hash IN ({marks(name_hashes)}) LIMIT ?"
    )
    where = "t.token = c.token AND retracted = 0 AND t.position > c.edge"
    tables, params = (
        f"({chosen}) c CROSS JOIN {_TABLES}",
        (micros(now), limit, *name_hashes, len(name_hashes)),
    )
    return Query(f"c.name_hash, {_COLUMNS}", tables, "t.token", _POINTERS, where, params)
