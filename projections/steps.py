"""Where a run's finished work is in the log, by name, and who waits for which submission.

`submission` and `waiter` are positions, and `awaited` is an id. `position` is the event that holds
the answer, or else the one that began the step or the wait.
"""

from collections.abc import Sequence

from ebbstore.domain import submission_events as events
from ebbstore.domain.entry import Mark, Marking
from ebbstore.projections import prefixes
from ebbstore.projections.aggregates import packed
from ebbstore.projections.bulk import Insert
from ebbstore.projections.timeline import ENTRIES
from ebbstore.projections.view import Deferred, Query, Row, Sql, View, marks, salted

view = View(
    {"steps": ("submission", "kind", "name_hash"), "waiters": ("awaited", "waiter")},
    """
    CREATE TABLE steps (
        submission INTEGER NOT NULL,
        kind TEXT NOT NULL,
        name_hash BLOB NOT NULL,
        position INTEGER NOT NULL,
        PRIMARY KEY (submission, kind, name_hash)
    ) WITHOUT ROWID;
    CREATE TABLE waiters (
        awaited TEXT NOT NULL,
        waiter INTEGER NOT NULL,
        PRIMARY KEY (awaited, waiter)
    ) WITHOUT ROWID;
    CREATE INDEX waiters_by_waiter ON waiters (waiter);
    """,
)
view.erases("steps", f"submission IN ({ENTRIES})")
view.erases("waiters", f"waiter IN ({ENTRIES})")
_SUBMISSION = "(SELECT position FROM aggregates WHERE id = ?)"
_STEPS = f"INSERT INTO steps VALUES {{{_SUBMISSION}, ?, ?, ?}} ON CONFLICT"
# A wait keeps its first deadline, and never hides its answer.
_WAITS = Insert(f"{_STEPS} DO NOTHING")
_ANSWERS = Insert(
    f"{_STEPS} (submission, kind, name_hash) DO UPDATE SET position = excluded.position"
)


@Deferred
def _write_waiters(sql: Sql, awaited: dict[int, set[str]]) -> None:
    sql.run(f"DELETE FROM waiters WHERE waiter IN ({marks(waiters := list(awaited))})", waiters)
    _WAITERS.run(sql, [(id, waiter) for waiter, ids in awaited.items() for id in ids])


_WAITERS = Insert("INSERT INTO waiters VALUES {?, ?}")


def _key(sql: Sql, mark: Mark) -> tuple[bytes, str, bytes]:
    return packed(mark.submission), mark.kind, salted(sql, ":".join(mark))[:16]


@view.on(Marking)
def _marked(sql: Sql, position: int, event: Marking) -> None:
    for mark in event.marks():
        if isinstance(event, events.SubmissionSuspended):
            _WAITS.add(sql, (*(key := _key(sql, mark)), position))
        else:
            _ANSWERS.add(sql, (*(key := _key(sql, mark)), position), key)
        prefixes.add(sql, event.token, key[-1])


@view.on(events.SubmissionSuspended)
def _suspended(sql: Sql, position: int, event: events.SubmissionSuspended) -> None:
    if awaited := {wait.name for wait in event.waits if wait.kind == "submission"}:
        sql.pending(_write_waiters)[event.entry] = awaited


def _stopped_waiting(sql: Sql, position: int, event: events.SubmissionEvent) -> None:
    sql.pending(_write_waiters)[event.entry] = set()


view.on(events.SubmissionWoken)(_stopped_waiting)
view.on(events.SubmissionAborted)(_stopped_waiting)


def _events(where: str, *params: object) -> Query:
    token = "(SELECT token FROM aggregates a WHERE a.position = t.submission)"
    return Query("t.position", "steps t", token, ("t.position",), where, params)


def hashed(sql: Sql, mark: Mark) -> bytes:
    return _key(sql, mark)[-1]


def named(sql: Sql, wanted: Sequence[Mark]) -> Query:
    """A row for each, with its number. Its position is null if there is no such event."""
    row = (
        f"(CAST(? AS BIGINT), {_SUBMISSION}, (SELECT position FROM steps"
        f" WHERE submission = {_SUBMISSION} AND kind = ? AND name_hash = ?))"
    )
    keys = [_key(sql, mark) for mark in wanted]
    params = [param for n, key in enumerate(keys) for param in (n, key[0], *key)]
    token = "(SELECT token FROM aggregates a WHERE a.position = w.column2)"
    tables = f"(VALUES {','.join([row] * len(keys))}) w"
    return Query("w.column1, w.column3", tables, token, ("w.column3",), "TRUE", params)


def page(submission: int, after: Row, limit: int) -> Query:
    """By kind and hash, which lead each row."""
    where = "t.submission = ? AND (t.kind, t.name_hash) > (?, ?) ORDER BY t.kind, t.name_hash"
    query = _events(f"{where} LIMIT ?", submission, *after, limit)
    return query._replace(columns="t.kind, t.name_hash")


def of(submission: int, kind: str | None = None) -> Query:
    """In the order of the log."""
    if kind:
        return _events("t.submission = ? AND t.kind = ? ORDER BY t.position", submission, kind)
    return _events("t.submission = ? ORDER BY t.position", submission)


def waiters_in(sql: Sql, token: int) -> list[int]:
    """Those that wait for any submission of this conversation."""
    unsettled = "SELECT id FROM submissions WHERE token = ? AND outcome IS NULL"
    query = f"SELECT DISTINCT waiter FROM waiters WHERE awaited IN ({unsettled}) ORDER BY waiter"
    return [waiter for (waiter,) in sql.all(query, (token,))]
