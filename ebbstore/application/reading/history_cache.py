"""Many of a conversation's entries at once, and a cache of what a function makes of them."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypeAlias

from ebbstore.application.reading import following, reader
from ebbstore.application.values import deadlines
from ebbstore.application.values.reading import Values
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.errors import NotFound
from ebbstore.domain.records import Entry
from ebbstore.domain.text import INLINE_BYTES
from ebbstore.infrastructure.commit import described
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.eventlog import log
from ebbstore.infrastructure.eventlog.chain import Place
from ebbstore.infrastructure.threads.pool import Pool
from ebbstore.projections import aggregates, timeline_page
from ebbstore.projections.view import Sql, slices

Load: TypeAlias = Callable[[Entry], object] | None
_CACHE_BYTES = 64 * 2**20
_OVERHEAD = 1024  # of an entry, in memory
_PER_QUERY = 4096


class _Mapped(NamedTuple):
    """A conversation as it stood at a place, by position. Readers share it, so none changes it."""

    place: Place
    results: dict[int, Any]
    sizes: dict[int, int]
    deadlines: dict[int, tuple[datetime, bool]]  # and whether the value had expired


class _Cache:
    def __init__(self) -> None:
        self._kept: OrderedDict[object, tuple[_Mapped, int]] = OrderedDict()
        self._bytes = 0
        self._mutex = threading.Lock()

    def get(self, key: object) -> _Mapped | None:
        return self._kept.get(key, (None,))[0]

    def put(self, key: object, mapped: _Mapped) -> None:
        size = _OVERHEAD + sum(mapped.sizes.values())
        with self._mutex:
            self._bytes -= self._kept.pop(key, (None, 0))[1]
            if size <= _CACHE_BYTES // 2:  # one conversation must not drive out all the others
                self._kept[key] = mapped, size
                self._bytes += size
            while self._bytes > _CACHE_BYTES:
                self._bytes -= self._kept.popitem(last=False)[1][1]


def mapped(
    values: Values, pool: Pool, name: str, function: Callable[[Entry], Any], load: Load
) -> list[Any]:
    # Among the decrypted pages, so that whatever drops those drops this, as an erasure does.
    decrypted = values.transactions.database.keyring.cache
    if (cache := decrypted.get(_Cache)) is None:
        decrypted.put(_Cache, cache := _Cache(), 0)
    key, now = (name, function, load), values.now()
    before = cache.get(key)

    def read(sql: Sql) -> tuple[_Mapped, Callable[[], list[Entry]]]:
        conversation, end = Repository(sql).conversation(name), log.end(sql)
        if before and before.results and conversation.erased:
            decrypted.clear()
        caught_up = before and _catch_up(sql, conversation, before, end, now)
        kept, entries = caught_up or (_Mapped(end, {}, {}, {}), _all(sql, conversation, now))
        return kept, reader.loading(sql, values, pool, entries, wanted=load)

    kept, loaded = values.transactions.read(read)
    try:
        entries = loaded()
    except NotFound:
        return []  # the conversation was erased meanwhile
    cache.put(key, kept := _with(kept, entries, function))
    return list(kept.results.values())


def copied(
    values: Values, pool: Pool, name: str, function: Callable[[Entry], Any], load: Load
) -> list[Any]:
    return copy.deepcopy(mapped(values, pool, name, function, load))


def fetch(values: Values, pool: Pool, name: str, ids: Sequence[str], load: Load) -> list[Entry]:
    now, asked, ids = values.now(), ids, list(dict.fromkeys(ids))  # a repeated one is loaded once

    def read(sql: Sql) -> Callable[[], list[Entry]]:
        conversation, positions = Repository(sql).conversation(name), []
        for some in slices(ids, _PER_QUERY):
            found = aggregates.shown(sql, some).values()
            positions += [first.position for first, _ in found]
        by_id = {entry.id: entry for entry, _ in _at(sql, conversation, positions, now)}
        for id in ids:
            if id not in by_id:
                raise NotFound(f"Conversation {name!r} has no entry with the id {id!r}.")
        return reader.loading(sql, values, pool, [by_id[id] for id in ids], wanted=load)

    loaded = dict(zip(ids, values.transactions.read(read)(), strict=True))
    return [loaded[id] for id in asked]


def _all(sql: Sql, conversation: Conversation, now: datetime) -> list[Entry]:
    query = timeline_page.query(sql, conversation.id, now, (0, LARGEST), LARGEST, False)
    entries, _ = reader.entries_of(sql, conversation.id, query)
    if len({entry.position for entry in entries}) != conversation.entries:
        raise described.damaged(conversation)
    for some in slices(entries, _PER_QUERY):
        deadlines.confirm_page(sql, some, now)
    return entries


def _at(
    sql: Sql, conversation: Conversation, positions: list[int], now: datetime
) -> list[tuple[Entry, bool]]:
    found = []
    for some in slices(positions, _PER_QUERY):
        found += following.entries_at(sql, conversation.id, conversation.token, some, now)
    return found


def _catch_up(
    sql: Sql, conversation: Conversation, before: _Mapped, end: Place, now: datetime
) -> tuple[_Mapped, list[Entry]] | None:
    """What still holds, and the entries that are new or changed. None to read it all again."""
    changed = set() if before.place == end else following.changed(sql, conversation, before.place)
    if changed is None:
        return None
    # No event tells that a deadline has passed, or that the clock has gone back.
    doubtful = {p for p, (due, expired) in before.deadlines.items() if expired != (due <= now)}
    shown = []
    for entry, retracted in _at(sql, conversation, list(changed | doubtful), now):
        if entry.position in changed or entry.expired != before.deadlines[entry.position][1]:
            changed.add(entry.position)
            shown += [] if retracted else [entry]
    kept = _Mapped(end, before.results.copy(), before.sizes.copy(), before.deadlines.copy())
    for position in changed:
        for table in kept[1:]:
            table.pop(position, None)
    if len(kept.results) + len(shown) != conversation.entries:
        return None
    return kept, sorted(shown, key=lambda entry: entry.position)


def _with(kept: _Mapped, entries: list[Entry], function: Callable[[Entry], Any]) -> _Mapped:
    _, results, sizes, due = kept
    is_in_order = not (results and entries) or entries[0].position > next(reversed(results))
    for entry in entries:
        position, ref = entry.position, entry.ref
        size = 0 if ref is None else INLINE_BYTES if entry.value is None else ref.size
        sizes[position] = _OVERHEAD + size
        if ref and ref.expires_at:
            due[position] = ref.expires_at, entry.expired
        results[position] = function(entry)
    return kept if is_in_order else kept._replace(results={p: results[p] for p in sorted(results)})
