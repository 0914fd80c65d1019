"""Pages of the queue's view: the first rows of a few ranges, which indexes hold in order."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, TypeAlias

from ebbstore.domain.records import SubmissionState as State
from ebbstore.projections import shares
from ebbstore.projections.queue import next_due, queue_hash, snapshots
from ebbstore.projections.view import Params, Query, Sql, micros

Listing: TypeAlias = Literal["unready", "runnable", "running", "expired"]
_Range: TypeAlias = tuple[str, Params]  # a query for positions, as `p`, that ends in its WHERE

_ROWS = "SELECT position AS p FROM submissions d WHERE"
_IN_QUEUE = f"queue = {shares.NUMBER}"
# Its time has come and it will be first in line, but no claim or tick has recorded that yet.
# `+ 0` keeps a planner from walking the table in order.
DUE_AND_FIRST = (
    "SELECT position + 0 AS p FROM submissions d WHERE not_before <= ? AND state <> 'unready'"
    " AND (place > 0 OR position = (SELECT position FROM submissions o WHERE o.token = d.token"
    " AND outcome IS NULL AND (place > 0 OR not_before + 0 <= ?)"
    " ORDER BY place < 0, not_before, position LIMIT 1))"
)


def _ranges(sql: Sql, name: Listing, now: datetime) -> list[_Range]:
    if name == "expired":
        return [(f"{_ROWS} lane = 'running' AND lease_until <= ?", [micros(now)])]
    is_any_due = name == "runnable" and (alarm := next_due(sql)) and alarm <= now
    due: list[_Range] = [(DUE_AND_FIRST, [micros(now)] * 2)] if is_any_due else []
    return [(f"{_ROWS} lane = '{name}'", []), *due]


def _first(ranges: Sequence[_Range], after: int, limit: int) -> _Range:
    pages = [f"SELECT p FROM ({rows}) r WHERE p > ? ORDER BY p LIMIT ?" for rows, _ in ranges]
    params = [param for _, own in ranges for param in (*own, after, limit)]
    if len(pages) == 1:
        return pages[0], params
    union = " UNION ALL ".join(f"SELECT p FROM ({page}) r" for page in pages)
    return f"SELECT p FROM ({union}) u ORDER BY p LIMIT ?", [*params, limit]


def _page(positions: str, params: Params) -> Query:
    return snapshots(f"s.position IN ({positions}) ORDER BY s.position", *params)


def listing(sql: Sql, name: Listing, now: datetime, after: int, limit: int) -> Query:
    return _page(*_first(_ranges(sql, name, now), after, limit))


def positions(sql: Sql, name: Listing, now: datetime, after: int, limit: int) -> list[int]:
    """Like `listing`, but it reads no event, so a damaged one cannot spoil the page."""
    return [position for (position,) in sql.all(*_first(_ranges(sql, name, now), after, limit))]


def count(sql: Sql, name: Listing, now: datetime) -> int:
    counts = [
        sql.all(f"SELECT count(*) FROM ({rows}) r", own) for rows, own in _ranges(sql, name, now)
    ]
    return sum(int(rows[0][0]) for rows in counts)


def claimable(sql: Sql, queue: str, size: int) -> Query:
    return _page(*shares.likely(queue_hash(sql, queue), size))


def matching(
    sql: Sql, state: State | None, token: int | None, queue: str | None, after: int, limit: int
) -> Query:
    hashed = None if queue is None else queue_hash(sql, queue)
    if token is not None:
        return _page(*_first(_in_conversation(token, state, hashed), after, limit))
    if state is None and hashed is None:
        return snapshots("s.position > ? ORDER BY s.position LIMIT ?", after, limit)
    queues: list[_Range] = [("queue = 0", []), ("queue <> 0", [])]
    if hashed is not None:
        queues = [(f"queue <> 0 AND {_IN_QUEUE}", [hashed])] if hashed else queues[:1]
    ranges = [
        (f"{_ROWS} state = '{each.value}' AND {where}", params)
        for each in ([state] if state else State)
        for where, params in queues
    ]
    return _page(*_first(ranges, after, limit))


def _in_conversation(token: int, state: State | None, queue: int | None) -> list[_Range]:
    wanted = {"state": state and state.value, "queue": queue}
    wanted = {column: value for column, value in wanted.items() if value is not None}
    matches = " AND ".join(f"{column} = ?" for column in wanted) or "TRUE"
    rows = (
        "SELECT position AS p FROM timeline t WHERE token = ? AND retracted = ?"
        f" AND (SELECT {matches} FROM submissions d WHERE d.position = t.position)"
    )
    return [(rows, [token, retracted, *wanted.values()]) for retracted in (0, 1)]
