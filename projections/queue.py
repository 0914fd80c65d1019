"""Each submission's state, and its place in its conversation's line.

A row is also its aggregate's snapshot, so loading one costs the same after any number of renewals.

`lane` is null if it is settled, joined, waiting, delayed or behind another. `guests` counts the
submissions that have joined it. `abort_at` is when its attempt was asked to stop. `not_before` is
when its delay or its wait ends. `queue` is 0 for the default queue, and else a salted hash. `place`
orders its conversation's line, and is negative until a delayed one is due. `claimed` is the version
of its last claim. `outcome` and `suspension` are the positions of the events that settled it and
that last made it wait. `spared` counts the attempts that do not count. The first in line has its
conversation's share as `owner`, and a `ticket` while it is runnable. `checksum` lets a read tell
that the row is damaged.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from ebbstore.domain import submission_events as events
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation_events import (
    ConversationCondemned,
    ConversationErased,
    ConversationUpdated,
)
from ebbstore.domain.records import DEFAULT_QUEUE
from ebbstore.domain.records import SubmissionState as State
from ebbstore.domain.rota import POSITION
from ebbstore.domain.submission import Submission, lane
from ebbstore.projections import shares
from ebbstore.projections.aggregates import packed
from ebbstore.projections.bulk import Insert, Update
from ebbstore.projections.timeline import IN_CONVERSATION
from ebbstore.projections.view import (
    Answer,
    Deferred,
    Query,
    Row,
    Sql,
    View,
    marks,
    micros,
    numbers,
    optional_moment,
    salted,
    scalar,
)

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
        outcome INTEGER,
        checksum INTEGER NOT NULL,
        queue INTEGER NOT NULL,
        place INTEGER NOT NULL,
        claimed INTEGER,
        suspension INTEGER,
        spared INTEGER,
        priority INTEGER NOT NULL,
        owner INTEGER,
        ticket INTEGER
    );
    -- Of the queued, only a conversation's first has a lane, and only if it is not delayed.
    CREATE INDEX submissions_by_lane ON submissions (lane, position) WHERE lane IS NOT NULL;
    -- Each conversation's unsettled submissions, in order.
    CREATE INDEX submissions_in_line ON submissions (token, place) WHERE outcome IS NULL;
    -- So that a claim steps over no other's work, and the alarm over nothing.
    CREATE INDEX submissions_to_claim ON submissions (queue, owner, ticket)
        WHERE ticket IS NOT NULL;
    CREATE INDEX submissions_by_alarm ON submissions (not_before, position)
        WHERE not_before IS NOT NULL;
    -- For listing. Split, so that the default queue's writes pay for one index.
    CREATE INDEX submissions_default ON submissions (state, position) WHERE queue = 0;
    CREATE INDEX submissions_named ON submissions (state, position) WHERE queue <> 0;
    CREATE INDEX submissions_by_queue ON submissions (queue, state, position) WHERE queue <> 0;
    """,
)

# `checksum` has four bits for each of these, so that an update needs no other column's value.
_CHECKED = (
    *("version", "state", "attempts", "lease_until", "deadline", "abort_at", "not_before"),
    *("stream_id", "joined_to", "outcome", "queue", "place", "claimed", "suspension", "spared"),
)
_SHIFTS = {column: 4 * place for place, column in enumerate(_CHECKED)}
# Its three highest bits count the guests, modulo seven.
_GUEST = 1 << 4 * len(_CHECKED)
_LANES = {
    state.value: {lane(state, first_in_line=first) for first in (False, True)} for state in State
}


def queue_hash(sql: Sql, name: str) -> int:
    """A queue's name is users' text."""
    return 0 if name == DEFAULT_QUEUE else int.from_bytes(salted(sql, name)[:7]) + 1


def _checksum(columns: Iterable[str], values: Iterable[object]) -> int:
    """A flipped bit changes a number by a power of two, and so its remainder by any odd divisor."""
    checksum = 0
    for column, value in zip(columns, values, strict=True):
        if value is not None and column in _SHIFTS:
            number = value if type(value) is int else int.from_bytes(str(value).encode())
            checksum |= number % 13 + 1 << _SHIFTS[column]
    return checksum


@cache
def _insert(columns: tuple[str, ...]) -> Insert:
    named = (*columns, "checksum", "position")
    return Insert(f"INSERT INTO submissions ({', '.join(named)}) VALUES {{{marks(named)}}}")


@cache
def _update(columns: tuple[str, ...]) -> Update:
    kept = 7 * _GUEST + sum(
        15 << shift for column, shift in _SHIFTS.items() if column not in columns
    )
    sets = "".join(f"{column} = v.{column}, " for column in columns)
    sets += f"checksum = checksum & {kept} | v.checksum"
    names, texts = f"{' '.join(columns)} checksum position", "state lane stream_id joined_to"
    return Update("submissions", names, sets, "position = v.position", texts)


_LEAVING = Deferred[int](lambda sql, tokens: shares.leave(sql, [*tokens]))


@Deferred
def _write_changes(sql: Sql, changed: dict[int, dict[str, Any]]) -> None:
    """One statement for each set of columns."""
    rows: dict[tuple[str, ...], list[Row]] = {}
    for position, changes in changed.items():
        values = [micros(v) if type(v) is datetime else v for v in changes.values()]
        row = *values, _checksum(changes, values), position
        rows.setdefault(tuple(changes), []).append(row)
    for columns, some in rows.items():
        (_insert if "id" in columns else _update)(columns).run(sql, some)


_GUESTS = Update(
    "submissions",
    "position more",
    f"guests = guests + v.more, checksum = checksum % {_GUEST}"
    f" + (checksum / {_GUEST} + v.more) % 7 * {_GUEST}",
    "position = v.position",
)
_CAN_RUN = "state || '' = 'queued' AND not_before IS NULL"
# The highest of its line, so that nothing urgent waits behind it for long.
_PRIORITY = (
    "CASE WHEN (SELECT ranked FROM conversations c WHERE c.token = v.token) = 1 THEN"
    " (SELECT max(priority) FROM submissions o WHERE o.token = v.token AND outcome IS NULL"
    " AND place > 0) ELSE 0 END"
)
# Restates `lane` for whichever is first in line now.
_FIRST_IN_LINE = Update(
    "submissions",
    "token",
    "owner = (SELECT share FROM conversations c WHERE c.token = v.token),"
    f" lane = CASE WHEN {_CAN_RUN} THEN 'runnable' ELSE lane END,"
    f" ticket = CASE WHEN {_CAN_RUN} THEN position - {_PRIORITY} * {POSITION + 1} END",
    f"position = {shares.FIRST_IN_LINE.format('v.token')}"
    " AND NOT EXISTS (SELECT 1 FROM conversations c WHERE c.token = v.token AND condemned + 0 = 1)",
)
_SHARES = Deferred[Row](shares.refresh)
_TURNS = Deferred[Row](shares.serve)


def _review_line(sql: Sql, token: int) -> None:
    _FIRST_IN_LINE.add(sql, token, token)
    sql.pending(_SHARES)[token, None] = token, None, 0


def skip_review(sql: Sql, token: int) -> None:
    """For a writer who knows that the line is empty now."""
    sql.pending(_FIRST_IN_LINE).pop(token, None)
    sql.pending(_SHARES).pop((token, None), None)


@view.on(events.SubmissionEvent)
def _changed(sql: Sql, position: int, event: events.SubmissionEvent) -> None:
    changes = event.changes()
    state = changes.get("state")
    if state:
        changes["state"], changes["lane"] = state.value, lane(state, first_in_line=False)
        changes["ticket"] = None
    if isinstance(event, events.SubmissionSettled):
        changes["outcome"], changes["owner"] = position, None
    elif isinstance(event, events.SubmissionSuspended):
        changes["suspension"] = position
    elif isinstance(event, events.SubmissionAdmitted):
        changes["id"], changes["token"] = event.originator_id, event.token
        changes["queue"], changes["attempts"] = queue_hash(sql, event.queue), 0
        changes["priority"] = event.priority or 0
    changes["version"] = event.originator_version
    sql.pending(_write_changes).setdefault(event.entry, {}).update(changes)
    if state is State.QUEUED or "outcome" in changes or "place" in changes:
        _review_line(sql, event.token)
    if state is State.RUNNING:
        sql.pending(_SHARES)[event.token, event.entry] = event.token, event.entry, position
        for name in getattr(event, "beside", None) or ():
            sql.pending(_TURNS)[event.token, name] = queue_hash(sql, name), position, event.token
    elif "outcome" in changes and (state is not State.COMPLETED or event.originator_version == 2):
        # It may have been runnable. A fork's copy is completed with no claim before.
        touched = event.token, event.entry
        sql.pending(_SHARES).setdefault(touched, (*touched, 0))


@view.on(ConversationUpdated)
def _updated(sql: Sql, position: int, event: ConversationUpdated) -> None:
    if position != event.token:
        sql.pending(_LEAVING)[event.token] = 0
        _review_line(sql, event.token)


@view.on(events.SubmissionJoined)
def _joined(sql: Sql, position: int, event: events.SubmissionJoined) -> None:
    hosts, host = sql.pending(_GUESTS), event.host_entry
    hosts[host] = host, hosts.get(host, (host, 0))[1] + 1


@view.on(ConversationCondemned)
def _condemned(sql: Sql, position: int, event: ConversationCondemned) -> None:
    """Its work must not reach a handler while the erasure waits its turn, or after a crash."""
    line = "token = ? AND outcome IS NULL AND state || '' = 'queued'"
    shares.leave(sql, [event.token])
    sql.run(f"UPDATE submissions SET lane = NULL, ticket = NULL WHERE {line}", (event.token,))


@view.on(ConversationErased)
def _erased(sql: Sql, position: int, event: ConversationErased) -> None:
    shares.leave(sql, [event.token])
    sql.run(f"DELETE FROM submissions WHERE {IN_CONVERSATION}", (event.token,))


class Snapshot(NamedTuple):
    """A row, then its first event, then its outcome's or else its last suspension's, or nulls."""

    position: int
    token: int
    joined: int
    lane: str | None
    checksum: int
    is_awaited: bool
    version: int
    state: str
    attempts: int
    lease_until: int | None
    deadline: int | None
    abort_at: int | None
    not_before: int | None
    stream_id: str | None
    joined_to: str | None
    outcome: int | None
    queue: int
    place: int
    claimed: int | None
    suspension: int | None
    spared: int | None
    id: str
    first_version: int
    topic: str
    content: bytes
    last_id: str
    last_version: int
    last_topic: str
    last_content: bytes

    @property
    def is_sound(self) -> bool:
        if type(self.joined) is not int or self.lane not in _LANES.get(self.state, ()):
            return False
        columns = _checksum(_CHECKED, self[6 : 6 + len(_CHECKED)])
        return self.checksum == self.joined % 7 * _GUEST + columns


_COLUMNS = (
    "s.position, s.token, guests, lane, checksum,"
    f" EXISTS (SELECT 1 FROM waiters WHERE awaited = s.id), {', '.join(_CHECKED)}"
)
_POINTERS = "s.position", "COALESCE(s.outcome, s.suspension)"


def snapshots(where: str, *params: object) -> Query:
    return Query(_COLUMNS, "submissions s", "s.token", _POINTERS, where, params)


def at(positions: Sequence[int]) -> Query:
    return snapshots(f"s.position IN ({marks(positions)})", *positions)


def of_many(ids: Sequence[str]) -> Query:
    positions = f"SELECT position FROM aggregates WHERE id IN ({marks(ids)})"
    return snapshots(f"s.position IN ({positions})", *map(packed, ids))


def line(token: int, after: int, limit: int) -> Query:
    """A conversation's unsettled submissions by place. Those not yet in line come before 0."""
    where = "s.token = ? AND outcome IS NULL AND s.place > ? ORDER BY s.place LIMIT ?"
    return snapshots(where, token, after, limit)


def fronts(tokens: Sequence[int], count: int) -> Query:
    """The first few of each conversation's line, in order."""
    lined = "FROM submissions o WHERE o.token = w.column1 AND o.outcome IS NULL AND o.place > 0"
    edge = f"COALESCE((SELECT o.place {lined} ORDER BY o.place LIMIT 1 OFFSET ?), {LARGEST})"
    # The LIMIT keeps a planner from finding the edge again for each row.
    edges = f"(SELECT w.column1, {edge} AS edge FROM {numbers(len(tokens))} LIMIT ?) w"
    chosen = f"SELECT o.position FROM {edges} CROSS JOIN {lined[5:]} AND o.place < w.edge"
    return snapshots(f"s.position IN ({chosen})", count, *tokens, len(tokens))


def waiting_for(positions: Sequence[int]) -> Query:
    awaited = f"SELECT id FROM submissions WHERE position IN ({marks(positions)})"
    waiters = f"SELECT waiter FROM waiters WHERE awaited IN ({awaited})"
    return snapshots(f"s.position IN ({waiters})", *positions)


def once_joined(token: int, host: str) -> Query:
    """The follow-ups of a host that has settled, and so has no line any more."""
    return snapshots(f"s.{IN_CONVERSATION} AND joined_to = ? ORDER BY s.place", token, host)


def last_settled(token: int) -> Query:
    where = f"s.{IN_CONVERSATION} AND outcome IS NOT NULL ORDER BY outcome DESC LIMIT 1"
    return snapshots(where, token)


def due_to_enter(token: int, now: datetime) -> Query:
    """A conversation's delayed submissions whose time has come, in that order."""
    where = "s.token = ? AND outcome IS NULL AND s.place < 0 AND not_before + 0 <= ?"
    return snapshots(f"{where} ORDER BY not_before + 0, s.position", token, micros(now))


def due(now: datetime, limit: int) -> Query:
    """Those whose delay or wait is over, earliest first."""
    return snapshots("not_before <= ? ORDER BY not_before, s.position LIMIT ?", micros(now), limit)


NEXT_DUE = "SELECT not_before FROM submissions WHERE not_before IS NOT NULL ORDER BY 1 LIMIT 1"


def next_due(sql: Sql) -> datetime | None:
    return optional_moment(scalar(sql, NEXT_DUE))


def unsettled(sql: Sql, token: int) -> dict[str, int]:
    """Their positions, by id."""
    query = "SELECT id, position FROM submissions WHERE token = ? AND outcome IS NULL"
    return dict(sql.all(query, (token,)))


def turns_from(sql: Sql, token: int, place: int) -> dict[str, int]:
    """The same for those from this place on. One that is not in line yet goes by its position."""
    query = f"SELECT id, position FROM submissions WHERE {IN_CONVERSATION} AND abs(place) >= ?"
    return dict(sql.all(query, (token, abs(place))))


class Status(NamedTuple):
    """All that a waiter cares for. A renewal changes none of it."""

    state: str
    claimed: int | None
    stream_id: str | None
    abort_at: int | None


def ask_statuses(sql: Sql, positions: Sequence[int]) -> Answer[dict[int, Status]]:
    answer = sql.ask(
        "SELECT position, state, claimed, stream_id, abort_at FROM submissions"
        f" WHERE position IN ({marks(positions)})",
        positions,
    )
    return lambda: {position: Status(*row) for position, *row in answer()}


def statuses(sql: Sql, positions: list[int]) -> dict[int, Status]:
    return ask_statuses(sql, positions)()


def status_of(it: Submission) -> Status:
    return Status(it.state.value, it.claimed, it.stream_id, micros(it.abort_at))
