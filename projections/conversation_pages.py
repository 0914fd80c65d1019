"""Queries for conversations, each with its first event and its details, which hold users' text."""

from datetime import datetime

from ebbstore.domain import records
from ebbstore.domain.checks import LARGEST
from ebbstore.projections import schedules
from ebbstore.projections.conversations import COLUMNS, owner_hash
from ebbstore.projections.view import Query, Sql, marks, micros, salted

# Restates Conversation.is_idle.
_IDLE = (
    "active_at <= ? AND unsettled = 0 AND paused = 0"
    " AND NOT EXISTS (SELECT 1 FROM streams s WHERE s.token = c.token AND s.state = 'streaming')"
    f" AND NOT {schedules.ANY_IN.format('c.token')}"
)
_SPAWNED = "EXISTS (SELECT 1 FROM lineage l WHERE l.token = c.token AND forked = 0)"


def _where(where: str, *params: object) -> Query:
    columns, pointers = f"{COLUMNS}, {_SPAWNED}, restores", ("c.token", "c.details")
    return Query(columns, "conversations c", "c.token", pointers, where, params)


def named(sql: Sql, *names: str) -> Query:
    hashes = [salted(sql, name) for name in names]
    return _where(f"erased = 0 AND name_hash IN ({marks(names)})", *hashes)


def at(tokens: list[int]) -> Query:
    return _where(f"erased = 0 AND c.token IN ({marks(tokens)}) ORDER BY c.token", *tokens)


def due(now: datetime, limit: int) -> Query:
    return _where("due <= ? ORDER BY due LIMIT ?", micros(now), limit)


def condemned(limit: int) -> Query:
    return _where("condemned = 1 ORDER BY c.token LIMIT ?", limit)


def owned(sql: Sql, owner: str) -> Query:
    """All of an owner's, with the reserved ones that a page leaves out."""
    return _where("owner_hash = ? AND erased = 0 ORDER BY c.token", owner_hash(sql, owner))


def tokens(sql: Sql, owner: str | None, name: str | None, after: int, limit: int) -> list[int]:
    """Of those that match, and are neither erased nor about to be."""
    chosen: dict[str, object] = {"token > ?": after}
    if owner is not None:
        chosen["owner_hash = ?"] = owner_hash(sql, owner)
    if name is not None:
        chosen["name_hash = ?"] = salted(sql, name)
    where = f"{' AND '.join(chosen)} AND erased + condemned = 0 ORDER BY token LIMIT ?"
    rows = sql.all(f"SELECT token FROM conversations WHERE {where}", (*chosen.values(), limit))
    return [token for (token,) in rows]


def page(
    sql: Sql,
    owner: str | None,
    recent: bool,
    idle_since: datetime | None,
    after: records.Conversation | None,
    limit: int,
) -> Query:
    """In order of their start, unless they are the idle or the recent ones."""
    chosen: dict[str, object] = {"reserved = ?": 0}
    if owner is not None:
        chosen["owner_hash = ?"] = owner_hash(sql, owner)
    if idle_since:
        chosen[_IDLE] = micros(idle_since)
    where, token = "".join(f"{each} AND " for each in chosen), after.token if after else 0
    if not (recent or idle_since):
        where += "erased = 0 AND c.token > ? ORDER BY c.token LIMIT ?"
        return _where(where, *chosen.values(), token, limit)
    beyond, order, edge = ("<", "DESC", LARGEST) if recent else (">", "ASC", -LARGEST)
    where += f"(active_at, c.token) {beyond} (?, ?) ORDER BY active_at {order}, c.token {order}"
    active_at = micros(after.active_at) if after else edge
    return _where(f"{where} LIMIT ?", *chosen.values(), active_at, token, limit)
