"""Turns stored entries into the items that the model reads, in few round trips."""

import marshal
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from ebbstore import AsyncStore, Entry
from ebbstore.integrations import session_items
from ebbstore.integrations.openai_agents import question, results
from ebbstore.integrations.openai_agents.history import History, ItemEntry, item_entry, writer
from ebbstore.integrations.session_items import MARK, Item

_NESTED = frozenset((dict, list))


class _Ready(NamedTuple):
    """An entry as it is cached. `copy` gives its item, or the question of a bare submission."""

    id: str
    is_item: bool
    writer: str | None
    copy: Callable[[], Item] | None
    question: ItemEntry | None = None


class _Form:
    """How entries read under one `preview_over`."""

    def __init__(self, over: int | None) -> None:
        self._over = over

    def needs_value(self, entry: Entry) -> bool:
        meta, ref = entry.meta, entry.ref
        if not (meta and ref and MARK in meta):
            return False
        return not self._is_large(entry) or results.may_have_media(meta, ref)

    def item(self, entry: Entry | ItemEntry) -> Item:
        meta, ref, value = entry.meta, entry.ref, entry.value
        assert meta and ref
        if isinstance(entry, Entry) and entry.expired:
            return results.expired(meta, ref)
        whole = None if value is None else session_items.unpack(meta, value)
        if self._over is not None and self._is_large(entry):
            return results.previewed(meta, ref, entry.id, self._over, whole)
        assert whole is not None
        return whole

    def ready(self, entry: Entry) -> _Ready:
        meta, turn = entry.meta, writer(entry)
        if entry.kind == "submission" and entry.value is not None:
            return _Ready(entry.id, False, None, question.bare(entry).copy)
        if not (meta and MARK in meta and entry.ref and (entry.tool or entry.role)):
            return _Ready(entry.id, False, turn, None)
        if "question" in meta[MARK]:
            return _Ready(entry.id, True, turn, None, item_entry(entry))
        item = self.item(entry)
        if _NESTED.isdisjoint(map(type, item.values())):
            return _Ready(entry.id, True, turn, item.copy)
        # Faster than parsing JSON, and exact for NaN, huge integers and lone surrogates.
        return _Ready(entry.id, True, turn, partial(marshal.loads, marshal.dumps(item)))

    def _is_large(self, entry: Entry | ItemEntry) -> bool:
        assert entry.meta and entry.ref
        tool = entry.name if isinstance(entry, ItemEntry) else entry.tool or ""
        return results.is_large(tool, entry.meta, entry.ref, self._over)


_form = lru_cache(maxsize=64)(_Form)  # the store caches by function, so sessions must share one


class Loader:
    def __init__(self, store: AsyncStore, conversation: str, over: int | None = None) -> None:
        self._store, self._conversation, self._form = store, conversation, _form(over)

    async def all(self, hidden: frozenset[str], *, finished: bool) -> list[Item] | None:
        """The history, from the store's cache. None if it must be `finished`, and is not."""
        form, history = self._form, History(self._store, self._conversation)
        found = await self._store.conversations.map(
            self._conversation, form.ready, load=form.needs_value, shared=True
        )
        turn = next((each.writer for each in reversed(found) if each.writer), None)
        if finished and turn and await history.is_unsettled(turn):
            return None
        shown = [each for each in found if each.is_item and each.id not in hidden]
        asked = {each.id: each.question for each in shown if each.question}
        copies = {each.id: each.copy for each in found if each.copy} if asked else {}
        questions = {
            id: copy()
            for id, item in asked.items()
            if item.is_bare and (copy := copies.get(item.turn or ""))
        }
        rest = [item for id, item in asked.items() if id not in questions]
        questions |= zip([item.id for item in rest], await self.load(rest), strict=True)
        return [each.copy() if each.copy else questions[each.id] for each in shown]

    async def load(self, chosen: Sequence[ItemEntry]) -> list[Item]:
        form = self._form
        lacking = [s.id for s in chosen if s.value is None and not s.is_question]
        turns = {s.turn for s in chosen if s.is_bare and s.turn}

        def load(entry: Entry) -> bool:
            return entry.id in turns or form.needs_value(entry)

        fetch, ids = self._store.conversations.fetch, [*lacking, *turns]
        found = {e.id: e for e in await fetch(self._conversation, ids, load=load)} if ids else {}
        return [
            await self._question(s, found) if s.is_question else form.item(found.get(s.id, s))
            for s in chosen
        ]

    async def one(self, item: ItemEntry) -> Item:
        return (await self.load([item]))[0]

    async def _question(self, item: ItemEntry, found: dict[str, Entry]) -> Item:
        entry = found.get(item.turn or "")
        if item.is_bare and entry and entry.value is not None:
            return question.bare(entry)
        return await question.recall(self._store, item.turn, item.meta[MARK])
