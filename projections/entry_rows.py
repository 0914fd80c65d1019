"""Selects entries for the reader: what the timeline and the retention of values say of each.

A row is the token, position and kind, whether it is retracted, whether it is expired, its deadline,
and the positions of a stream's message and of its notes.
"""

from collections.abc import Sequence
from datetime import datetime

from ebbstore.projections.value_retention import DEADLINE, IS_EXPIRED
from ebbstore.projections.view import Row, Sql, marks, micros, slices

_STATE = f"retracted, {IS_EXPIRED}, {DEADLINE}"
_SELECT = f"SELECT t.token, t.position, kind, {_STATE}, message, notes FROM"
_ROWS = "timeline t LEFT JOIN value_retention v ON v.position = t.position AND slot = 0 WHERE"
_RANGE = f"{_SELECT} {_ROWS} t.token = ? AND retracted = ? AND t.position > ? AND t.position < ?"


def between(
    sql: Sql,
    now: datetime,
    token: int,
    bounds: tuple[int, int],
    limit: int,
    *,
    newest: bool = False,
    hidden: bool = False,
) -> list[Row]:
    """The first or the newest entries between two positions, in order."""
    query = f"{_RANGE} ORDER BY t.position {'DESC' if newest else 'ASC'} LIMIT ?"
    rows = sql.all(query, (micros(now), token, 0, *bounds, limit))
    if hidden:  # the view keeps them apart, so that a page never steps over them
        rows += sql.all(query, (micros(now), token, 1, *bounds, limit))
        rows.sort(key=lambda row: row[1], reverse=newest)
    return rows[:limit][:: -1 if newest else 1]


def at(sql: Sql, now: datetime, token: int, positions: Sequence[int]) -> list[Row]:
    """These entries, shown or not, in order."""
    rows = []
    for some in slices(positions):
        where = f"t.token = ? AND retracted IN (0, 1) AND t.position IN ({marks(some)})"
        rows += sql.all(f"{_SELECT} {_ROWS} {where}", (micros(now), token, *some))
    return sorted(rows, key=lambda row: row[1])


def latest(sql: Sql, now: datetime, tokens: Sequence[int], limit: int) -> list[Row]:
    """These conversations' last entries, by token and then in order."""
    edge = (
        "SELECT position FROM timeline n WHERE n.token = conversations.token AND n.retracted = 0"
        " ORDER BY position DESC LIMIT 1 OFFSET ?"
    )
    rows = []
    for some in slices(tokens):
        # The LIMIT keeps a planner from finding the edge again for each entry.
        chosen = (
            f"SELECT token, COALESCE(({edge}), 0) AS edge FROM conversations"
            f" WHERE token IN ({marks(some)}) LIMIT ?"
        )
        where = "t.token = c.token AND retracted = 0 AND t.position > c.edge"
        query = f"{_SELECT} ({chosen}) c CROSS JOIN {_ROWS} {where}"
        rows += sql.all(query, (micros(now), limit, *some, len(some)))
    return sorted(rows, key=lambda row: row[:2])
