"""An Agents SDK history: its items, and what a submission's tries have done to them."""

import marshal
import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress, filterfalse
from operator import attrgetter, call
from typing import Any

from ebbstore import AsyncAttempt, Entry
from ebbstore.integrations.core import session_items
from ebbstore.integrations.core.session_items import MARK, Item
from ebbstore.integrations.openai_agents import question, results
from ebbstore.toolkit import Bridge, History, check_count
from ebbstore.toolkit.entries import newest_first, no_sidecars
from ebbstore.toolkit.turn import tries_of

# Keys of meta: for an attempt's edit, which a retry replaces, and for the note of a removal.
WRITER = "openai_writer"
REMOVED = "openai_removed"

_PAGE = 200
_CALL_SEARCH_LIMIT = 1000
_ID = attrgetter("id")
_NESTED = frozenset((dict, list))


@dataclass(frozen=True)
class Unfinished:
    """What earlier tries at a submission wrote, and the older items that they removed.

    `inherited` are the ids that come from the failed submissions that it succeeds.
    `is_intact` says that they removed nothing, and that nobody has added an item since.
    """

    ids: frozenset[str]
    items: tuple[Entry, ...] = ()
    removed: tuple[Entry, ...] = ()
    inherited: frozenset[str] = frozenset()
    is_intact: bool = True


@dataclass(frozen=True)
class Call:
    """`since_result` is its result, if it has one, and the items after that, newest first."""

    tool: str | None
    since_result: list[Entry]


def meta_of(entry: Entry) -> dict[str, Any]:
    return entry.meta or {}


def writer(entry: Entry) -> str | None:
    """The submission whose attempt made this edit of the history."""
    return entry.submission if WRITER in meta_of(entry) else None


@cache
def items_under(over: int | None) -> "Callable[[Bridge, str], Items]":
    """The store caches by this, so all sessions with one `preview_over` share a history."""
    return partial(Items, form=results.Form(over))


class Items(History):
    MARK = MARK

    def __init__(self, bridge: Bridge, id: str, form: results.Form) -> None:
        self.form = form
        self._ready: dict[str, Callable[[], Item]] = {}  # by entry, what gives a copy of its item
        super().__init__(bridge, id)

    def reset(self) -> None:
        super().reset()
        self._items: list[Entry] = []  # less the notes

    def add(self, entry: Entry) -> None:
        if _is_item(entry):
            self._items.append(entry)

    def owns(self, entry: Entry) -> bool:
        meta = entry.meta
        return bool(meta and (MARK in meta or REMOVED in meta) and (entry.tool or entry.role))

    @property
    def wanted(self) -> Callable[[Entry], bool]:
        return self.form.needs_value

    async def load(self) -> None:
        if not self.is_loaded:
            await super().load()
            self._items = [*filter(_is_item, self.entries)]  # some may have expired
            lasting = (
                e.id for e in self.entries if not (e.expired or e.redacted or question.is_marker(e))
            )
            self._ready = {id: self._ready[id] for id in lasting if id in self._ready}

    async def last(self, limit: int | None, without: Unfinished | None = None) -> list[Entry]:
        """The items' entries, oldest first. With a limit, a history that is not loaded stays so."""
        hidden = without.ids if without else frozenset()
        found: list[Entry] = []
        if limit is None or (isinstance(limit, int) and limit < 0):  # as in SQLiteSession
            await self.load()
            found = [e for e in self._items if e.id not in hidden] if hidden else self._items.copy()
            limit = sys.maxsize
        elif check_count(limit, "limit"):
            async for entry in self.newest_first(min(limit + 8, _PAGE)):
                if _is_item(entry) and entry.id not in hidden:
                    found.insert(0, entry)
                    if len(found) == limit:
                        break
        if without and without.removed and limit:
            once = {entry.id: entry for entry in (*found, *without.removed)}
            return sorted(once.values(), key=lambda entry: entry.position)[-limit:]
        return found

    async def items(self, chosen: Sequence[Entry], form: results.Form | None = None) -> list[Item]:
        """What the model reads of these entries, as new objects. `form` replaces its own."""
        ready = self._ready if self.is_loaded and not form else {}
        ids = list(map(_ID, chosen))
        if lacking := set(filterfalse(ready.__contains__, ids)):
            unread = compress(chosen, map(lacking.__contains__, ids))
            ready = await self._prepare(list(unread), form or self.form, ready)
        return list(map(call, map(ready.__getitem__, ids)))  # a long history spends its time here

    async def _prepare(
        self, entries: list[Entry], form: results.Form, kept: dict[str, Callable[[], Item]]
    ) -> dict[str, Callable[[], Item]]:
        """What is sure to last until the history is next loaded is `kept` too."""
        markers = [entry for entry in entries if question.is_marker(entry)]
        passing: dict[str, Callable[[], Item]] = {}
        for marker, item in zip(markers, await question.recall(self, markers), strict=True):
            (kept if isinstance(item["content"], str) else passing)[marker.id] = _copier(item)
        rest = [entry for entry in entries if not question.is_marker(entry)]
        lacking = [e.id for e in rest if e.value is None and not e.expired and form.needs_value(e)]
        found = await self.store.conversations.fetch(self.name, lacking) if lacking else []
        fetched = {entry.id: entry for entry in found}
        for entry in rest:
            kept[entry.id] = _copier(form.item(fetched.get(entry.id, entry)))
        return kept | passing if passing else kept

    def know(self, entry: Entry, item: Item) -> None:
        """Spares a read of the question that a new entry stands for."""
        if isinstance(item["content"], str):
            self._ready[entry.id] = _copier(item)

    async def unsettled_edits(self) -> Unfinished | None:
        """Those of a submission that has not settled, which other sessions do not see yet."""
        if self.conversation.unsettled:
            async for entry in self.newest_first():
                if turn := writer(entry):  # turns take their turn, so only the newest can be
                    found = await self.store.submissions.get(turn)
                    return (
                        None if found.state.settled else await self._edits({turn}, found.position)
                    )
        return None

    async def unfinished(self, attempt: AsyncAttempt, *, own: bool = False) -> Unfinished | None:
        """None once this attempt has written, unless its `own` writes count, as after a wait."""
        current = attempt.submission
        if attempt.number == 1 and not current.retry_of and not own:
            return None
        tries = await tries_of(self.store, current)
        if not own:
            async for entry in self.newest_first(after=current.position):
                if writer(entry) == current.id and (entry.attempt or 0) >= attempt.number:
                    return None
        return await self._edits({each.id for each in tries}, tries[-1].position, current.id)

    async def _edits(
        self, writers: Container[str | None], after: int, current: str | None = None
    ) -> Unfinished | None:
        ids, inherited = set[str](), set[str]()
        items: list[Entry] = []
        removed: list[Entry] = []
        is_intact, is_followed = True, False
        async for entry in self.newest_first(after=after):
            if (submission := writer(entry)) not in writers:
                is_followed = is_followed or _is_item(entry)
                continue
            is_intact = is_intact and _is_item(entry) and not is_followed
            taken = [] if _is_item(entry) else await self._taken(entry)
            ids.add(entry.id)
            items += [entry] if _is_item(entry) else []
            removed += taken
            if submission != current:
                inherited |= {entry.id, *(each.id for each in taken)}
        older = tuple(each for each in removed if writer(each) not in writers)
        edits = frozenset(ids), tuple(items[::-1]), older, frozenset(inherited)
        return Unfinished(*edits, is_intact and not inherited) if ids else None

    async def _taken(self, note: Entry) -> list[Entry]:
        ids = [id for _, id, *_ in (await self.read(note))["items"]]
        return await self.store.conversations.fetch(self.name, ids, load=no_sidecars)

    async def call(self, call_id: str) -> Call:
        """After an approval, a result is saved apart from its call."""
        later: list[Entry] = []
        answered = 0
        async for entry in self.newest_first():
            made = session_items.call_in(meta := meta_of(entry))
            if made and made.id == call_id:
                return Call(made.tool, later[:answered])
            later += [entry] if _is_item(entry) else []
            answered = len(later) if session_items.answered_in(meta) == call_id else answered
            if len(later) == _CALL_SEARCH_LIMIT:
                break
        return Call(None, later[:answered])

    async def output_id(self, call_id: str) -> str | None:
        """The newest that is shown, or else the newest that compaction has retracted."""
        for entries in self.newest_first(), newest_first(self.store, self.name, hidden=True):
            async for entry in entries:
                if session_items.result_of(meta_of(entry)) == call_id:
                    return entry.id
        return None


def _is_item(entry: Entry) -> bool:
    return MARK in entry.meta  # type: ignore[operator]


def _copier(item: Item) -> Callable[[], Item]:
    if _NESTED.isdisjoint(map(type, item.values())):
        return item.copy
    # Faster than parsing JSON, and exact for NaN, huge integers and lone surrogates.
    return partial(marshal.loads, marshal.dumps(item))
