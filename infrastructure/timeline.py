"""Reading a page of a timeline. This is the hottest read, so it builds no event objects."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from ebbstore.domain.errors import NotFound, ValueExpired
from ebbstore.domain.records import Entry, amend, assemble
from ebbstore.domain.refs import PART_BYTES, Ref, deserialise
from ebbstore.domain.text import to_bytes
from ebbstore.infrastructure import codec, values
from ebbstore.infrastructure.crew import Crew, Errand, collect
from ebbstore.projections.value_retention import IS_EXPIRED
from ebbstore.projections.view import Row, Sql, micros, salted

if TYPE_CHECKING:
    from ebbstore.infrastructure.engine import Engine

_BATCH = 100
_ERRAND = 6
_parse_time = datetime.fromisoformat
_PAGE = f"""
    SELECT t.position, kind, aggregate, content,
        CASE WHEN message IS NOT NULL
            THEN (SELECT content FROM events WHERE position = message) END,
        {IS_EXPIRED}
    FROM timeline t CROSS JOIN events e
        LEFT JOIN value_retention v ON v.position = e.position AND slot = 0
    WHERE e.position = t.position AND retracted = 0 AND t.position > ? AND t.position < ?
        AND t.token = (SELECT token FROM conversations WHERE name_hash = ?)
    ORDER BY t.position
"""
_OLDEST, _NEWEST = f"{_PAGE} LIMIT ?", f"{_PAGE} DESC LIMIT ?"


def read(
    engine: "Engine",
    conversation: str,
    bounds: tuple[int, int],
    limit: int,
    *,
    newest: bool,
    budget: int | None,
) -> list[Entry]:
    """`budget` is None for a plain read."""
    now = micros(engine.now())

    def page(sql: Sql) -> tuple[list[Entry], list[Errand[None]], list[int]]:
        params = (now, *bounds, salted(sql, conversation), limit)
        entries = sql.map(_entry, _NEWEST if newest else _OLDEST, params)[:: -1 if newest else 1]
        if budget is None:
            return entries, [], []
        return entries, *_fetch_small(sql, engine.crew, entries, budget)

    entries, errands, large = engine.read(page)
    collect(errands)
    for index in large:
        entry = entries[index]
        assert entry.ref
        try:
            value = values.Share(engine, entry.position, 0, entry.ref).value()
            entries[index] = amend(entry, value=value)
        except ValueExpired:
            entries[index] = amend(entry, expired=True)
        except NotFound:
            return []  # the conversation was erased meanwhile
    return entries


def _entry(row: Row) -> Entry:
    position, kind, id, content, message, expired = row
    try:
        fields = codec.split(content)
        carrier = codec.split(message) if message else fields
        ref = value = None
        if "ref" in carrier:
            ref = codec.make_ref(carrier["ref"])
            if not ref.truncated or "exact" in carrier:
                data = values.checked(ref, to_bytes(carrier.get("exact", ref.preview)))
                value = deserialise(ref.kind, data)
        made = {
            "position": position,
            "kind": kind,
            "id": id,
            "at": _parse_time(fields["at"]),
            "role": fields.get("role"),
            "tool": fields.get("tool"),
            "meta": fields.get("meta"),
            "ref": ref,
            "expired": bool(expired),
            "value": value,
        }
    except codec.UNREADABLE as error:
        raise codec.unreadable(f"Position {position}") from error
    return assemble(Entry, made)


def _within(entries: list[Entry], budget: int) -> Iterator[tuple[int, Ref]]:
    """Choose by size alone. What does not fit is skipped, and holds nothing back."""
    for index, entry in enumerate(entries):
        if entry.ref and entry.value is None and not entry.expired and entry.ref.size <= budget:
            budget -= entry.ref.size
            yield index, entry.ref


def _fetch_small(
    sql: Sql, crew: Crew, entries: list[Entry], budget: int
) -> tuple[list[Errand[None]], list[int]]:
    """Start to fill in the values that a batch can fetch. Also returns the indexes of the rest."""
    chosen = list(_within(entries, budget))
    small = [(index, ref) for index, ref in chosen if ref.size <= PART_BYTES]
    rest = [index for index, ref in chosen if ref.size > PART_BYTES]
    errands = []
    for start in range(0, len(small), _BATCH):
        batch = small[start : start + _BATCH]
        rows = values.fetch_small(sql, [ref for _, ref in batch])
        rest += [index for index, ref in batch if ref.sha256 not in rows]
        found = [
            (entries[index], ref, rows[ref.sha256]) for index, ref in batch if ref.sha256 in rows
        ]
        for first in range(0, len(found), _ERRAND):
            fill = partial(_fill, found[first : first + _ERRAND])
            errands.append(crew.start(fill, len(found) > _ERRAND))
    return errands, rest


def _fill(found: list[tuple[Entry, Ref, Row]]) -> None:
    for entry, ref, row in found:
        vars(entry)["value"] = values.unpack_small(ref, *row)
