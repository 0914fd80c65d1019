"""Reading a page of a timeline. This is the hottest read, so it builds no event objects."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any, TypeAlias

from ebbstore.application.values import deadlines
from ebbstore.application.values.reading import Owned, Values, checked
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.errors import NotFound, StoreCorrupt
from ebbstore.domain.event import EVENT_TYPES
from ebbstore.domain.records import Entry, amend, assemble
from ebbstore.domain.refs import PART_BYTES, Ref, ValueExpired, deserialise
from ebbstore.domain.text import from_json, to_bytes
from ebbstore.infrastructure.blobs import parts
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import REBUILD_OR_RESTORE
from ebbstore.infrastructure.eventlog import log, mapper
from ebbstore.infrastructure.threads.pool import Pool, Task, collect
from ebbstore.projections import timeline_page
from ebbstore.projections.view import Query, Row, Sql, moment, slices

_BATCH = 100
_DECODED_BYTES = 1200  # in memory, beside its text
_PER_TASK = 6
_parse_time = datetime.fromisoformat
_KINDS = {topic: getattr(event, "KIND", None) for topic, event in EVENT_TYPES.items()}


def read(
    values: Values,
    pool: Pool,
    conversation: str,
    bounds: tuple[int, int],
    limit: int,
    *,
    newest: bool,
    budget: int | None,
) -> list[Entry]:
    """`budget` is None for a plain read."""
    now = values.now()

    def page(sql: Sql) -> Callable[[], list[Entry]]:
        query = timeline_page.query(sql, conversation, now, bounds, limit, newest)
        entries = entries_of(sql, conversation, query)[0][:: -1 if newest else 1]
        is_whole = bounds == (0, LARGEST) and len(entries) < limit
        if is_whole and len(entries) != Repository(sql).conversation(conversation).entries:
            raise _damaged(conversation)
        previous = bounds[0]
        for entry in entries:
            if not previous < entry.position < bounds[1]:
                raise _damaged(conversation)
            previous = entry.position
        deadlines.confirm_page(sql, entries, now)
        if budget is None:
            return lambda: entries
        return loading(sql, values, pool, entries, budget)

    try:
        return values.transactions.read(page)()
    except NotFound:
        return []  # the conversation was erased meanwhile


def loading(
    sql: Sql,
    values: Values,
    pool: Pool,
    entries: list[Entry],
    budget: int = LARGEST,
    wanted: Callable[[Entry], object] | None = None,
) -> Callable[[], list[Entry]]:
    """Call the result after the transaction, for the entries with their values."""
    tasks, large = _fetch_small(sql, pool, entries, list(_within(entries, budget, wanted)))

    def finish() -> list[Entry]:
        collect(tasks)
        for index, ref in large:
            entry = entries[index]
            try:
                entries[index] = amend(entry, value=Owned(values, entry.position, 0, ref).value())
            except ValueExpired:
                entries[index] = amend(entry, expired=True)
        return entries

    return finish


def _damaged(conversation: str) -> StoreCorrupt:
    return StoreCorrupt(f"The timeline of {conversation!r} is damaged. {REBUILD_OR_RESTORE}")


_Decoded: TypeAlias = tuple[object, dict[str, Any], bytes | None, bytes | None]
"""An entry's place, fields, meta and JSON. The last two stay bytes, so each reader gets a copy."""


def entries_of(sql: Sql, conversation: str, query: Query) -> tuple[list[Entry], list[Row]]:
    """The entries, and their rows."""
    rows, (firsts, messages), pointer = log.pointed_at(sql, query)
    return entries_in(sql, conversation, zip(rows, firsts, messages, strict=True), pointer), rows


def entries_in(
    sql: Sql,
    conversation: str,
    pointed: Iterable[tuple[Row, bytes | None, bytes | None]],
    pointer: int,
) -> list[Entry]:
    found, cache = [], sql.keyring.cache
    for row, first, message in pointed:
        kind, expired, due, position, kept_at = row[pointer - 3 : pointer + 2]
        # By the events' own bytes, which the cache of pages keeps, and so hashes only once.
        if (decoded := cache.get(key := (first, message))) is None:
            decoded = _decode(position, first, message)
            cache.put(key, decoded, _DECODED_BYTES + len(message or first or b""))
        place, fields, meta, json = decoded
        if place != (conversation, position, position, kind) or (kept_at and not message):
            raise mapper.unreadable(f"Position {position}")  # the view points at another event
        made = fields.copy()
        if expired:
            made["expired"] = True
        if due is not None:
            made["expires_at"] = moment(due)
        if meta:
            made["meta"] = from_json(meta)
        if json:
            made["value"] = from_json(json)
        found.append(assemble(Entry, made))
    return found


def _decode(position: int, first: bytes | None, message: bytes | None) -> _Decoded:
    try:
        id, _, topic, content = log.fields(first or b"")
        fields = carrier = mapper.fields_of(topic, content, with_meta=False)
        if message and "ref" not in (carrier := mapper.fields_of(*log.fields(message)[2:])):
            raise KeyError
        kind, ref, value, json = _KINDS[topic], None, None, None
        if "ref" in carrier:
            ref = mapper.make_ref(carrier["ref"])
            if not ref.truncated or "exact" in carrier:
                text = carrier.get("exact", ref.preview)
                value, json = (text, None) if ref.kind == "text" else (None, to_bytes(text))
        made = {
            "position": fields["entry"],
            "kind": kind,
            "id": id,
            "at": _parse_time(fields["at"]),
            "role": fields.get("role"),
            "tool": fields.get("tool"),
            "meta": None,
            "ref": ref,
            "expired": False,
            "value": value,
            "submission": id if kind == "submission" else fields.get("submission"),
            "expires_at": None,
        }
        place = fields["conversation"], fields["entry"], carrier["entry"], kind
        return place, made, fields["meta"].encode() if "meta" in fields else None, json
    except mapper.UNREADABLE as error:
        raise mapper.unreadable(f"Position {position}") from error


def _within(
    entries: list[Entry], budget: int, wanted: Callable[[Entry], object] | None
) -> Iterator[tuple[int, Ref]]:
    """Choose by size alone. What does not fit is skipped, and holds nothing back."""
    for index, entry in enumerate(entries):
        ref = entry.ref
        if ref and entry.value is None and not entry.expired and ref.size <= budget:
            if ref.kind == "json" and not ref.truncated:
                continue  # it is a step's None, which the event holds
            if not wanted or wanted(entry):
                budget -= ref.size
                yield index, ref


def _fetch_small(
    sql: Sql, pool: Pool, entries: list[Entry], chosen: list[tuple[int, Ref]]
) -> tuple[list[Task[None]], list[tuple[int, Ref]]]:
    """Start to fill in the values that a batch can fetch. Also returns the rest."""
    small = [(index, ref) for index, ref in chosen if ref.size <= PART_BYTES]
    rest = [(index, ref) for index, ref in chosen if ref.size > PART_BYTES]
    tasks = []
    for batch in slices(small, _BATCH):
        rows = blobs.first_parts(sql, [ref.sha256 for _, ref in batch])
        rest += [(index, ref) for index, ref in batch if ref.sha256 not in rows]
        found = [(entries[i], ref, rows[ref.sha256]) for i, ref in batch if ref.sha256 in rows]
        for some in slices(found, _PER_TASK):
            tasks.append(pool.start(partial(_fill, some), len(found) > _PER_TASK))
    return tasks, rest


def _fill(found: list[tuple[Entry, Ref, Row]]) -> None:
    for entry, ref, stored in found:
        raw = parts.unpack(ref.id, ref.size, *stored)
        vars(entry)["value"] = deserialise(ref.kind, checked(ref, raw))
