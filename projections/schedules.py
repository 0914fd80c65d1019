"""The schedules. `position` is the event that set one, and `last` the id of its last submission."""

from datetime import datetime

from ebbstore.domain.conversation_events import ConversationCondemned, ConversationErased
from ebbstore.domain.event import Event
from ebbstore.domain.schedules import ScheduleDeleted, ScheduleFired, ScheduleSet
from ebbstore.projections.view import Query, Sql, View, micros, optional_moment, salted, scalar

view = View(
    {"schedules": ("name_hash",)},
    """
    CREATE TABLE schedules (
        name_hash BLOB PRIMARY KEY,
        token INTEGER NOT NULL,
        position INTEGER NOT NULL,
        due INTEGER,
        last TEXT
    );
    CREATE INDEX schedules_by_time ON schedules (due);
    CREATE INDEX schedules_by_conversation ON schedules (token);
    """,
)
ANY_IN = "EXISTS (SELECT 1 FROM schedules WHERE schedules.token = {})"


def _hash(sql: Sql, name: str) -> bytes:
    return salted(sql, f"schedule:{name}")


@view.on(ScheduleSet)
def _set(sql: Sql, position: int, event: ScheduleSet) -> None:
    sql.run(
        "INSERT INTO schedules VALUES (?, ?, ?, ?, NULL) ON CONFLICT (name_hash)"
        " DO UPDATE SET position = excluded.position, due = excluded.due",
        (_hash(sql, event.name), event.token, position, micros(event.due)),
    )


@view.on(ScheduleFired)
def _fired(sql: Sql, position: int, event: ScheduleFired) -> None:
    sql.run(
        "UPDATE schedules SET due = ?, last = COALESCE(?, last) WHERE name_hash = ?",
        (micros(event.due), event.submission, _hash(sql, event.name)),
    )


@view.on(ScheduleDeleted)
def _deleted(sql: Sql, position: int, event: ScheduleDeleted) -> None:
    sql.run("DELETE FROM schedules WHERE name_hash = ?", (_hash(sql, event.name),))


def _erased(sql: Sql, position: int, event: Event) -> None:
    sql.run("DELETE FROM schedules WHERE token = ?", (event.token,))


for _kind in ConversationCondemned, ConversationErased:
    view.on(_kind)(_erased)


def _where(where: str, *params: object) -> Query:
    return Query("s.due, s.last", "schedules s", "s.token", ("s.position",), where, params)


def every() -> Query:
    return _where("TRUE")


def named(sql: Sql, name: str) -> Query:
    return _where("s.name_hash = ?", _hash(sql, name))


def due(now: datetime, limit: int) -> Query:
    return _where("s.due <= ? ORDER BY s.due LIMIT ?", micros(now), limit)


def any_in(sql: Sql, token: int) -> bool:
    return bool(scalar(sql, f"SELECT {ANY_IN.format('?')}", (token,)))


def next_due(sql: Sql) -> datetime | None:
    return optional_moment(scalar(sql, "SELECT min(due) FROM schedules"))
