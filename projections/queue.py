"""Submissions, and the four views of the queue: unready, runnable, running and expired.

A row is also its aggregate's snapshot, so loading one costs the same after any number of renewals.
"""

from datetime import datetime
from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias

from ebbstore.domain import submission_events as events
from ebbstore.domain.conversation import ConversationErased
from ebbstore.domain.records import SubmissionState as State
from ebbstore.projections.timeline import IN_CONVERSATION
from ebbstore.projections.view import Params, Row, Sql, View, marks, micros, optional_moment

view = View(
    {"submissions": ("position",)},
    """
    CREATE TABLE submissions (
        position INTEGER PRIMARY KEY,
        id TEXT NOT NULL,
        token INTEGER NOT NULL,
        version INTEGER NOT NULL,
        state TEXT NOT NULL,
        lane TEXT,
        attempts INTEGER NOT NULL DEFAULT 0,
        guests INTEGER NOT NULL DEFAULT 0,
        lease_until INTEGER,
        deadline INTEGER,
        abort_at INTEGER,
        not_before INTEGER,
        stream_id TEXT,
        joined_to TEXT,
        outcome INTEGER
    );
    -- Settled submissions, and queued ones behind their conversation's first, have no lane.
    CREATE INDEX submissions_by_lane ON submissions (lane, position) WHERE lane IS NOT NULL;
    -- Each conversation's unsettled submissions, in order.
    CREATE INDEX submissions_in_line ON submissions (token, position) WHERE outcome IS NULL;
    """,
)

Listing: TypeAlias = Literal["unready", "runnable", "running", "expired"]
_LISTINGS: dict[Listing, str] = {
    "unready": "lane = 'unready'",
    "runnable": "lane = 'runnable' AND (not_before IS NULL OR not_before <= ?)",
    "running": "lane = 'running'",
    "expired": "lane = 'running' AND lease_until <= ?",
}
_LANES = {State.UNREADY: "unready", State.RUNNING: "running"}
_STATES = {state.value: state for state in State}


@cache
def _update(columns: tuple[str, ...]) -> str:
    assignments = "".join(f"{column} = ?, " for column in columns)
    return f"UPDATE submissions SET {assignments}version = ? WHERE position = ?"


@view.on(events.SubmissionEvent)
def _changed(sql: Sql, position: int, event: events.SubmissionEvent) -> None:
    changes = event.changes()
    state = changes.get("state")
    if state:
        changes["state"], changes["lane"] = state.value, _LANES.get(state)
    if isinstance(event, events.SubmissionSettled):
        changes["outcome"] = position
    if event.originator_version == 1:
        sql.run(
            "INSERT INTO submissions (position, id, token, version, state, lane)"
            " VALUES (?, ?, ?, 1, ?, ?)",
            (position, event.originator_id, event.token, changes["state"], changes["lane"]),
        )
    else:
        values = [micros(v) if type(v) is datetime else v for v in changes.values()]
        sql.run(_update(tuple(changes)), (*values, event.originator_version, event.entry))
    if state is State.QUEUED or "outcome" in changes:
        # Only a conversation's oldest unsettled submission can be runnable.
        sql.run(
            "UPDATE submissions SET lane = 'runnable' WHERE position = (SELECT position"
            " FROM submissions WHERE token = ? AND outcome IS NULL ORDER BY position LIMIT 1)"
            " AND state = 'queued' AND lane IS NULL",
            (event.token,),
        )


@view.on(events.SubmissionJoined)
def _joined(sql: Sql, position: int, event: events.SubmissionJoined) -> None:
    sql.run("UPDATE submissions SET guests = guests + 1 WHERE position = ?", (event.host_entry,))


@view.on(ConversationErased)
def _erased(sql: Sql, position: int, event: ConversationErased) -> None:
    sql.run(f"DELETE FROM submissions WHERE {IN_CONVERSATION}", (event.token,))


class Snapshot(NamedTuple):
    position: int
    id: str
    version: int
    state: dict[str, Any]
    admitted: bytes
    outcome_topic: str | None
    outcome: bytes | None
    token: int


def _snapshots(sql: Sql, where: str, params: Params) -> list[Snapshot]:
    rows = sql.all(
        "SELECT s.position, s.id, s.version, state, attempts, lease_until, deadline, abort_at,"
        " stream_id, joined_to, guests,"
        " (SELECT content FROM events WHERE position = s.position), o.topic, o.content, s.token"
        f" FROM submissions s LEFT JOIN events o ON o.position = s.outcome WHERE {where}",
        params,
    )
    return [_snapshot(row) for row in rows]


def _snapshot(row: Row) -> Snapshot:
    state = {
        "state": _STATES.get(row[3]),
        "attempts": row[4],
        "lease_until": optional_moment(row[5]),
        "deadline": optional_moment(row[6]),
        "abort_at": optional_moment(row[7]),
        "stream_id": row[8],
        "joined_to": row[9],
        "guests": row[10],
    }
    return Snapshot(row[0], row[1], row[2], state, row[11], row[12], row[13], row[14])


def at(sql: Sql, position: int) -> Snapshot | None:
    return next(iter(_snapshots(sql, "s.position = ?", (position,))), None)


def at_all(sql: Sql, positions: list[int]) -> list[Snapshot]:
    return _snapshots(sql, f"s.position IN ({marks(positions)})", positions)


def _filter(name: Listing, now: datetime) -> tuple[str, Params]:
    where = _LISTINGS[name]
    return where, (micros(now),) if "?" in where else ()


def listing(sql: Sql, name: Listing, now: datetime, after: int, limit: int) -> list[Snapshot]:
    where, params = _filter(name, now)
    where += " AND s.position > ? ORDER BY s.position LIMIT ?"
    return _snapshots(sql, where, (*params, after, limit))


def positions(sql: Sql, name: Listing, now: datetime, after: int, limit: int) -> list[int]:
    """Like `listing`, but it reads no event, so a damaged one cannot spoil the page."""
    where, params = _filter(name, now)
    query = f"SELECT position FROM submissions WHERE {where} AND position > ? ORDER BY position"
    return [position for (position,) in sql.all(f"{query} LIMIT ?", (*params, after, limit))]


def line(sql: Sql, token: int, after: int, limit: int) -> list[Snapshot]:
    """A conversation's unsettled submissions, in order."""
    where = "s.token = ? AND outcome IS NULL AND s.position > ? ORDER BY s.position LIMIT ?"
    return _snapshots(sql, where, (token, after, limit))


def count(sql: Sql, name: Listing, now: datetime) -> int:
    where, params = _filter(name, now)
    return int(sql.all(f"SELECT count(*) FROM submissions WHERE {where}", params)[0][0])


Progress: TypeAlias = tuple[str, int, str | None, bool]


def progress(sql: Sql, positions: list[int]) -> dict[int, Progress]:
    """All that a waiter cares for: state, attempts, stream and abort. A renewal changes none."""
    rows = sql.all(
        "SELECT position, state, attempts, stream_id, abort_at FROM submissions"
        f" WHERE position IN ({marks(positions)})",
        positions,
    )
    return {row[0]: (row[1], row[2], row[3], row[4] is not None) for row in rows}
