"""Where each aggregate's events are in the log."""

from collections.abc import Sequence
from typing import NamedTuple

from ebbstore.domain import checks
from ebbstore.domain.entry import EntryEvent
from ebbstore.projections.bulk import Insert
from ebbstore.projections.timeline import ENTRIES
from ebbstore.projections.view import Answer, Query, Sql, View, marks, slices

view = View(
    {"aggregates": ("position",), "versions": ("entry", "version")},
    """
    CREATE TABLE aggregates (
        position INTEGER PRIMARY KEY,
        token INTEGER NOT NULL,
        id BLOB NOT NULL,
        version INTEGER NOT NULL
    );
    CREATE UNIQUE INDEX aggregates_by_id ON aggregates (id);
    -- The events after the first. Its key refuses two events of one version.
    CREATE TABLE versions (
        entry INTEGER NOT NULL,
        version INTEGER NOT NULL,
        position INTEGER NOT NULL,
        PRIMARY KEY (entry, version)
    ) WITHOUT ROWID;
    """,
)
view.erases("versions", f"entry IN ({ENTRIES})")
view.erases("aggregates", f"position IN ({ENTRIES})")
_AGGREGATES = Insert("INSERT INTO aggregates VALUES {?, ?, ?, ?}")
_VERSIONS = Insert("INSERT INTO versions VALUES {?, ?, ?}")


class First(NamedTuple):
    position: int
    token: int
    kind: str = ""


def packed(id: str) -> bytes:
    return bytes.fromhex(id) if checks.ID.fullmatch(id) else id.encode()


def add(sql: Sql, position: int, token: int, id: str, version: int, entry: int) -> None:
    if entry == position:
        _AGGREGATES.add(sql, (entry, token, packed(id), version))
    else:
        _VERSIONS.add(sql, (entry, version, position))


@view.on(EntryEvent)
def _happened(sql: Sql, position: int, event: EntryEvent) -> None:
    add(sql, position, event.token, event.originator_id, event.originator_version, event.entry)


def first(sql: Sql, id: str) -> First | None:
    """Where an aggregate begins, unless it was erased."""
    row = sql.one("SELECT position, token FROM aggregates WHERE id = ?", (packed(id),))
    return First(*row) if row else None


def ask_shown(sql: Sql, ids: Sequence[str]) -> Answer[dict[str, tuple[First, bool]]]:
    """Where these entries are, and whether their timelines show them."""
    answer = sql.ask(
        "SELECT id, a.position, a.token, kind, retracted FROM aggregates a LEFT JOIN timeline t"
        " ON t.token = a.token AND retracted IN (0, 1) AND t.position = a.position"
        f" WHERE id IN ({marks(ids)})",
        list(map(packed, ids)),
    )
    return lambda: {id.hex(): (First(*first), hidden == 0) for id, *first, hidden in answer()}


def shown(sql: Sql, ids: Sequence[str]) -> dict[str, tuple[First, bool]]:
    return {id: found for some in slices(ids) for id, found in ask_shown(sql, some)().items()}


def _events(which: str, where: str, chosen: Sequence[object], *params: object) -> Query:
    tables = (
        f"(SELECT token, id, version, position FROM aggregates a WHERE {which} UNION ALL"
        " SELECT token, id, v.version, v.position FROM aggregates a CROSS JOIN versions v"
        f" WHERE {which} AND v.entry = a.position) h"
    )
    return Query(
        "h.id, h.version", tables, "h.token", ("h.position",), where, (*chosen, *chosen, *params)
    )


def history(id: str, after: int, until: int, limit: int, order: str) -> Query:
    where = f"h.version > ? AND h.version <= ? ORDER BY h.version {order} LIMIT ?"
    return _events("a.id = ?", where, [packed(id)], after, until, limit)


def firsts(ids: Sequence[str]) -> Query:
    where, params = f"a.id IN ({marks(ids)})", list(map(packed, ids))
    return Query("a.id, a.version", "aggregates a", "a.token", ("a.position",), where, params)


def lasts(entries: Sequence[int]) -> Query:
    version = "(SELECT max(version) FROM versions WHERE entry = a.position)"
    position = f"(SELECT position FROM versions WHERE entry = a.position AND version = {version})"
    where = f"a.position IN ({marks(entries)})"
    return Query(f"a.id, {version}", "aggregates a", "a.token", (position,), where, entries)


def histories(entries: Sequence[int], until: int) -> Query:
    where = "h.position <= ? ORDER BY h.position"
    return _events(f"a.position IN ({marks(entries)})", where, entries, until)


def histories_of(ids: Sequence[str]) -> Query:
    return _events(f"a.id IN ({marks(ids)})", "TRUE ORDER BY h.position", list(map(packed, ids)))


def unqueued_histories(entries: Sequence[int]) -> Query:
    """Less those of submissions, which may be long."""
    queued = "SELECT 1 FROM submissions s WHERE s.position = a.position"
    which = f"a.position IN ({marks(entries)}) AND NOT EXISTS ({queued})"
    return _events(which, "TRUE ORDER BY h.position", entries)
