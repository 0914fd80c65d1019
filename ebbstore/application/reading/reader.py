"""The one reader of entries.

A view selects their positions. One scan then fetches the pages that hold those, and a fold makes
each entry from its events. Timelines, followers and histories are all uses of that.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeAlias

from ebbstore.application.values import deadlines
from ebbstore.application.values.reading import Owned, Values, with_small_parts
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.errors import NotFound
from ebbstore.domain.records import Entry, assemble
from ebbstore.domain.refs import Ref, ValueExpired
from ebbstore.domain.text import from_json
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection, damaged_view
from ebbstore.infrastructure.eventlog import log, mapper, pages
from ebbstore.infrastructure.threads.pool import Pool, collect
from ebbstore.projections import aggregates, entry_rows
from ebbstore.projections.view import Row, moment, slices

Load: TypeAlias = Callable[[Entry], object] | None
"""Chooses the entries whose sidecars are read. None chooses all."""
Select: TypeAlias = Callable[[Connection, datetime], list[Entry]]
_PER_TASK = 6  # small values that a spare thread unpacks at a time


@dataclass(frozen=True)
class Reader:
    values: Values
    pool: Pool

    def timeline(
        self, name: str, bounds: tuple[int, int], limit: int, budget: int, **options: bool
    ) -> list[Entry]:
        """A page, with sidecars up to `budget` bytes, or -1. See `entry_rows.between`."""

        def select(sql: Connection, now: datetime) -> list[Entry]:
            found = Repository(sql).conversation(name)
            rows = entry_rows.between(sql, now, found.token, bounds, limit, **options)
            previous, shown = bounds[0], 0
            for row in rows:
                if not (type(row[1]) is int and previous < row[1] < bounds[1]):
                    raise damaged_view(repr(name))
                previous, shown = row[1], shown + (not row[3])
            if bounds == (0, LARGEST) and len(rows) < limit and shown != found.entries:
                raise damaged_view(repr(name))
            return fold(sql, now, {found.token: name}, rows)

        return self.read(select, budget=budget)

    def fetch(self, name: str, ids: Sequence[str], load: Load) -> list[Entry]:
        def select(sql: Connection, now: datetime) -> list[Entry]:
            positions = [first.position for first, _ in aggregates.shown(sql, ids).values()]
            return at(sql, now, Repository(sql).conversation(name), positions)

        found = {entry.id: entry for entry in self.read(select, load)}
        for id in ids:
            if id not in found:
                raise NotFound(f"Conversation {name!r} has no entry with the id {id!r}.")
        return [found[id] for id in ids]

    def latest(self, names: Sequence[str], limit: int, load: Load) -> list[list[Entry]]:
        owners: dict[int, str] = {}

        def select(sql: Connection, now: datetime) -> list[Entry]:
            tokens = {each.token: each.id for each in Repository(sql).conversations(names)}
            rows = entry_rows.latest(sql, now, list(tokens), limit)
            entries = fold(sql, now, tokens, rows)
            owners.update((row[1], tokens[row[0]]) for row in rows)
            return entries

        found: dict[str, list[Entry]] = {name: [] for name in names}
        for entry in self.read(select, load):
            found[owners[entry.position]].append(entry)
        return [found[name] for name in names]

    def read(self, select: Select, load: Load = None, budget: int = LARGEST) -> list[Entry]:
        """What `select` gives in one snapshot, with the values that `load` and `budget` allow."""

        def read(sql: Connection) -> tuple[list[Entry], list[tuple[Entry, Owned]]]:
            entries = select(sql, self.values.now())
            chosen = _within(entries, budget, load) if budget >= 0 else []
            owned = [Owned(self.values, entry.position, 0, ref) for entry, ref in chosen]
            found = zip(chosen, with_small_parts(sql, owned), strict=True)
            return entries, [(entry, each) for (entry, _), each in found]

        entries, wanted = self.values.transactions.read(read)
        small = [pair for pair in wanted if pair[1].loaded]
        groups = list(slices(small, _PER_TASK))
        collect([self.pool.start(partial(_fill, some), len(groups) > 1) for some in groups])
        try:
            _fill([pair for pair in wanted if not pair[1].loaded])
        except NotFound:  # a conversation was erased meanwhile, and the next snapshot lacks it
            return self.read(select, load, budget)
        return entries


def at(
    sql: Connection, now: datetime, conversation: Conversation, positions: Sequence[int]
) -> list[Entry]:
    """A conversation's entries at these positions, shown or not, in order."""
    rows = entry_rows.at(sql, now, conversation.token, positions)
    return fold(sql, now, {conversation.token: conversation.id}, rows)


def fold(sql: Connection, now: datetime, names: Mapping[int, str], rows: list[Row]) -> list[Entry]:
    """The entries of rows from `entry_rows`. `names` are their conversations' ids, by token."""
    entries: list[Entry] = []
    position, summary = 0, mapper.summary
    try:
        events = log.events_in(sql, _spans(rows))
        for token, position, kind, retracted, expired, due, message, noted in rows:
            first = carrier = summary(events[position])
            if message and not (carrier := summary(events[message])).ref:
                raise KeyError
            is_own = first.entry == position == carrier.entry and first.kind == kind
            if not is_own or first.conversation != names[token]:
                raise KeyError  # the view points at another event
            notes = noted and summary(events[noted])
            if notes and notes.entry != position:
                raise KeyError
            ref: Any = carrier.ref
            text, meta = carrier.text, first.meta
            fields = {
                "position": position,
                "kind": kind,
                "id": first.id,
                "at": first.at or first.timestamp,
                "role": first.role,
                "tool": first.tool,
                "meta": meta and from_json(meta),
                "ref": ref and assemble(Ref, ref),
                "expired": expired == 1,
                "value": text if text is None or ref["kind"] == "text" else from_json(text),
                "submission": first.id if kind == "submission" else first.submission,
                "expires_at": due and moment(due),
                "retracted": retracted == 1,
                "purpose": first.purpose,
                "attempt": first.attempt,
                "repeats": first.repeats,
                "notes": notes and notes.meta and from_json(notes.meta),
                "redacted": first.redacted,
            }
            entries.append(assemble(Entry, fields))
    except mapper.UNREADABLE as error:
        raise mapper.unreadable(f"Position {position}") from error
    deadlines.confirm_page(sql, entries, now)
    return entries


def _spans(rows: list[Row]) -> list[pages.Span]:
    spans = []
    for token, group in groupby(rows, itemgetter(0)):
        own = list(group)
        positions = [row[1] for row in own] + [at for row in own for at in row[-2:] if at]
        spans += pages.spans_of(token, sorted(positions))
    return spans


def _within(entries: list[Entry], budget: int, load: Load) -> list[tuple[Entry, Ref]]:
    """Choose by size alone. What does not fit is skipped, and holds nothing back."""
    chosen = []
    for entry in entries:
        ref = entry.ref
        is_lacking = ref and ref.truncated and entry.value is None and not entry.expired
        if ref and is_lacking and ref.size <= budget and (not load or load(entry)):
            budget -= ref.size
            chosen.append((entry, ref))
    return chosen


def _fill(wanted: list[tuple[Entry, Owned]]) -> None:
    for entry, owned in wanted:
        try:
            vars(entry)["value"] = owned.value()
        except ValueExpired:
            vars(entry)["expired"] = True
