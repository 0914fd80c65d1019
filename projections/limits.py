"""The queues that have been set, and the claims that still count against a rate.

`starts` numbers a queue's claims, so that counting them takes two lookups. An erasure does not take
them back.
"""

from datetime import datetime

from ebbstore.domain.queues import QueueSet
from ebbstore.domain.submission_events import SubmissionClaimed
from ebbstore.projections.queue import queue_hash
from ebbstore.projections.shares import NUMBER
from ebbstore.projections.view import Answer, Deferred, Query, Row, Sql, View, micros

view = View(
    {"queues": ("queue",), "starts": ("queue", "number")},
    """
    CREATE TABLE queues (queue INTEGER PRIMARY KEY, position INTEGER NOT NULL, per_owner INTEGER);
    CREATE TABLE starts (
        queue INTEGER NOT NULL,
        number INTEGER NOT NULL,
        until INTEGER NOT NULL,
        PRIMARY KEY (queue, number)
    ) WITHOUT ROWID;
    """,
    compared={"starts": "SELECT queue, number FROM starts WHERE FALSE"},
)

_QUEUE_OF = "(SELECT queue FROM submissions WHERE position = ?)"


@view.on(QueueSet)
def _set(sql: Sql, position: int, event: QueueSet) -> None:
    queue = queue_hash(sql, event.queue)
    sql.run(
        "INSERT INTO queues VALUES (?, ?, ?) ON CONFLICT (queue)"
        " DO UPDATE SET position = excluded.position, per_owner = excluded.per_owner",
        (queue, position, event.per_owner),
    )
    if event.period:  # counting them needs their ends in order, also after a longer period
        end = micros(event.timestamp + event.period)
        sql.run("UPDATE starts SET until = ? WHERE queue = ? AND until > ?", (end, queue, end))


@Deferred
def _write_starts(sql: Sql, starts: dict[int, Row]) -> None:
    number = "COALESCE((SELECT max(number) FROM starts WHERE queue = s.queue), 0) + 1"
    sql.many(
        f"INSERT INTO starts SELECT queue, {number}, ? FROM submissions s WHERE position = ?",
        [(until, entry) for entry, _, until in starts.values()],
    )
    live = f"SELECT number FROM starts WHERE queue = {_QUEUE_OF} AND until > ? ORDER BY 1 LIMIT 1"
    sql.many(
        f"DELETE FROM starts WHERE queue = {_QUEUE_OF} AND number < ({live})",
        [(entry, entry, at) for entry, at, _ in starts.values()],
    )


@view.on(SubmissionClaimed)
def _claimed(sql: Sql, position: int, event: SubmissionClaimed) -> None:
    if event.counts_until:
        start = event.entry, micros(event.timestamp), micros(event.counts_until)
        sql.pending(_write_starts)[position] = start


def settings(queue: int | None = None) -> Query:
    where, params = ("TRUE", ()) if queue is None else ("u.queue = ?", (queue,))
    return Query("u.position", "queues u", "u.position", ("u.position",), where, params)


def ask_running(sql: Sql, queue: int) -> Answer[list[Row]]:
    """Positions and owners, if the queue has been set."""
    return sql.ask(
        "SELECT r.position, r.owner FROM queues q CROSS JOIN submissions r"
        f" WHERE q.queue = {NUMBER} AND r.lane = 'running' AND r.queue + 0 = q.queue",
        (queue,),
    )


def ask_started(sql: Sql, queue: int, now: datetime) -> Answer[list[Row]]:
    """How many claims count, and when the first of them stops. No row if none does."""
    last = "(SELECT max(number) FROM starts WHERE queue = ?)"
    return sql.ask(
        f"SELECT {last} - number + 1, until FROM starts WHERE queue = ? AND until > ?"
        " ORDER BY number LIMIT 1",
        (queue, queue, micros(now)),
    )
