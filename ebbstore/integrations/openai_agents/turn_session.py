"""The session of a turn that is replayed from its start after each wait or retry."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from ebbstore import AsyncAttempt, Submission
from ebbstore.integrations import session_items
from ebbstore.integrations.openai_agents import question
from ebbstore.integrations.openai_agents.guardrails import Guardrails
from ebbstore.integrations.openai_agents.history import ItemEntry, Unfinished, item_entry
from ebbstore.integrations.openai_agents.session import EbbSession
from ebbstore.integrations.session_items import MARK, STANDS_FOR, Item, Packed, not_encrypted

WITHHELD_RESULT = "This call has ended. Its result is withheld, since no guardrail has passed it."
_WITHHELD_TEXT = "[This text is withheld, since no guardrail has passed it.]"
# In the meta of an item that stays only if the turn gets no further: the id of the call that it is
# a notice for, or "" for text that was cut short.
_UNTIL = "openai_until"


class TurnSession(EbbSession):
    """Some items are stored ahead of the run: by an earlier replay, or the moment a tool ended.

    The run does not see those until it adds them, and then they are not written again.

    What an output guardrail has yet to pass is stored retracted, behind a stand-in, so that the
    history is safe however the turn ends. The run itself reads the real items.
    """

    def __init__(
        self,
        attempt: AsyncAttempt,
        guardrails: Guardrails,
        keep: timedelta | None,
        over: int | None,
    ) -> None:
        conversation = attempt.submission.conversation
        super().__init__(attempt.store, conversation, attempt=attempt, keep=keep, preview_over=over)
        self._guardrails = guardrails
        self._asked: list[tuple[Item, Packed]] = []  # and not added yet
        self._ahead: list[ItemEntry] = []
        self._added: list[ItemEntry] = []  # since the current response began
        self._is_caught_up = False  # all that is ahead belongs to the current response
        self._withheld: dict[str, ItemEntry] = {}  # by the id of its stand-in
        self._lock = asyncio.Lock()

    async def begin(self) -> None:
        assert self._attempt
        if not (earlier := await self._history.unfinished(self._attempt, own=True)):
            return
        # Someone may have cleared the start of the turn. It would be written again out of order.
        items = list(earlier.items) if earlier.items and earlier.items[0].is_question else []
        await self._find_withheld(items)
        if items and earlier.is_intact:
            self._ahead = items
            return
        # They move in one commit, since this try may fail before it has replayed a finished call.
        copies = await self._copies(items)
        async with self._store.batch():
            await self._edits.undo(earlier)
            self._ahead = await self._edits.add(copies)
        await self._find_withheld(self._ahead)

    async def _copies(self, items: list[ItemEntry]) -> list[Packed]:
        ids = {each.id for item in items for each in (item, self._real(item))}
        found = await self._store.conversations.fetch(self.session_id, list(ids))
        values: dict[str, Any] = {entry.id: entry.value for entry in found}
        copies = []
        for item in items:
            real = self._real(item)
            stand_in = None if real is item else values[item.id]
            if (value := values[real.id]) is not None:  # or it has expired
                copies.append(Packed(real.kind == "output", real.name, value, real.meta, stand_in))
        return copies

    def next_response(self) -> None:
        self._added, self._is_caught_up = [], False

    async def ask(self, submissions: list[Submission]) -> list[Item]:
        """The input of the next run."""
        assert self._attempt
        self._asked = []
        for each in submissions:
            item = await question.question(self._store, each)
            is_own = each.id == self._attempt.submission.id
            self._asked.append((item, question.packed(each, item, is_own=is_own)))
        return [item for item, _ in self._asked]

    async def release(self) -> None:
        """Put what the run has added in the place of its stand-ins, now that it has passed."""
        assert self._attempt
        own = self._withheld and await self._history.unfinished(self._attempt, own=True)
        shown = [s for s in own.items if s.id in self._withheld] if own else []
        if passed := {s.id for s in shown} - {s.id for s in self._ahead}:
            async with self._store.batch():
                await self._attempt.retract(*passed)
                await self._attempt.restore(*[self._withheld[id].id for id in passed])

    async def finish(self) -> None:
        """What the run has not added by its end is no part of it."""
        await self._edits.retract(*[item.id for item in self._ahead])

    async def add_ahead(self, response: list[Item], result: Item, failed: bool) -> None:
        """The SDK saves results only once all of a response's tools have ended."""
        packed = self._pack(result, [])
        if failed:  # the item does not say so, and the report marks failed calls
            packed = replace(packed, meta={**packed.meta, "is_error": True})
        await self._bridge.to_the_end(self._add_ahead(response, result["call_id"], packed))

    async def add_notice(self, response: list[Item], result: Item) -> None:
        """Store what later turns read of a call, unless its result comes to replace that."""
        meta = {MARK: {}, _UNTIL: result["call_id"], "is_error": True}
        notice = Packed(False, "session", result, meta)
        await self._bridge.to_the_end(self._add_ahead(response, result["call_id"], notice))

    async def keep_text(self, response: list[Item]) -> None:
        """Store a response that the run was stopped in, since the page shows its text."""
        if any(item.get("role") == "assistant" for item in response):
            await self._bridge.to_the_end(
                self._keep_text([self._pack(item, []) for item in response])
            )

    async def _keep_text(self, response: list[Packed]) -> None:
        async with self._lock:
            is_ahead = any(self._is(s, packed) for s in self._ahead for packed in response)
            if not (self._added or is_ahead):
                if not any(session_items.call_in(packed.meta) for packed in response):
                    response = [replace(p, meta={**p.meta, _UNTIL: ""}) for p in response]
                await self._write_ahead(response, self._until(""))

    async def _add_ahead(self, response: list[Item], call: str, result: Packed) -> None:
        async with self._lock:
            metas = [self._real(item).meta for item in self._added + self._ahead]
            if call in map(session_items.answered_in, metas):
                return
            is_made = any(made and made.id == call for made in map(session_items.call_in, metas))
            before = [] if is_made else [self._pack(item, []) for item in response]
            await self._write_ahead([*before, result], self._until("", call))
            self._is_caught_up = True

    async def _write_ahead(self, new: list[Packed], stale: list[ItemEntry]) -> None:
        added = await self._write(new, stale)
        self._ahead = [item for item in self._ahead if item not in stale] + added

    async def _add(self, items: list[Item]) -> None:
        async with self._lock:
            ahead, known, new = list(self._ahead), [], []
            is_in_order = True  # results may come in any order, but only after their calls
            asked = list(self._asked)
            for packed in [self._pack(item, asked) for item in items]:
                if is_in_order and (same := next((s for s in ahead if self._is(s, packed)), None)):
                    ahead.remove(same)
                    known.append(same)
                else:
                    new.append(packed)
                    is_in_order = is_in_order and bool(session_items.answered_in(packed.meta))
            if new:
                stale = ahead
                # When a tool fails the SDK saves the finished calls alone, and the rest must stay.
                if is_in_order and self._is_caught_up:
                    calls = {session_items.answered_in(packed.meta) for packed in new}
                    stale = [item for item in ahead if self._answers(item) in calls]
                known += await self._write(new, stale)
                ahead = [item for item in ahead if item not in stale]
            self._ahead, self._added, self._asked = ahead, self._added + known, asked
            self._remember([self._real(item) for item in known])

    async def _write(self, new: list[Packed], stale: list[ItemEntry]) -> list[ItemEntry]:
        async with self._store.batch():
            await self._edits.retract(*[item.id for item in stale])
            added = await self._edits.add([self._guarded(packed) for packed in new])
        await self._find_withheld(added)
        return added

    def _until(self, *calls: str) -> list[ItemEntry]:
        return [item for item in self._ahead if item.meta.get(_UNTIL) in calls]

    def _answers(self, item: ItemEntry) -> str:
        return item.meta.get(_UNTIL) or session_items.answered_in(self._real(item).meta)

    def _is(self, item: ItemEntry, packed: Packed) -> bool:
        real = self._real(item)
        return real.meta[MARK] == packed.meta[MARK] and real.ref.matches(packed.value)

    def _guarded(self, packed: Packed) -> Packed:
        """With a stand-in if it needs one. Providers refuse a history that has lost an item."""
        guardrails = self._guardrails
        if not guardrails.holds_text or "question" in packed.meta[MARK]:
            return packed
        item = session_items.unpack(packed.meta, packed.value)
        if item.get("role") == "assistant":
            text = {"type": "output_text", "text": _WITHHELD_TEXT, "annotations": []}
            return replace(packed, stand_in={**item, "content": [text]})
        if item.get("type") == "reasoning":
            kept = {k: v for k, v in item.items() if k in ("id", "type", "encrypted_content")}
            return replace(packed, stand_in={**kept, "summary": []})
        is_result = packed.is_output and item["type"] == "function_call_output"
        # The SDK has itself replaced a result that was blocked.
        if is_result and guardrails.holds_results and not guardrails.has_blocked_output:
            return replace(packed, stand_in={**item, "output": WITHHELD_RESULT})
        return packed

    async def _find_withheld(self, items: list[ItemEntry]) -> None:
        if ids := {item.meta[STANDS_FOR]: item.id for item in items if STANDS_FOR in item.meta}:
            found = await self._store.conversations.fetch(self.session_id, list(ids))
            self._withheld |= {ids[e.id]: item for e in found if (item := item_entry(e))}

    def _real(self, item: ItemEntry) -> ItemEntry:
        return self._withheld.get(item.id, item)

    async def _items(self, limit: int | None) -> list[Item]:
        if self._withheld:  # the store's cache has their stand-ins
            return await self._load(await self._last(limit))
        return await super()._items(limit)

    async def _load(self, chosen: Sequence[ItemEntry]) -> list[Item]:
        return await super()._load([self._real(item) for item in chosen])

    def _pack(self, item: Item, asked: list[tuple[Item, Packed]]) -> Packed:
        """The submission shows the question and the stream the answer, so these do not."""
        for index, (same, _) in enumerate(asked):
            if item == same:
                return asked.pop(index)[1]
        packed = session_items.pack(item)
        return replace(packed, name="session") if packed.name == "assistant" else packed

    async def _unfinished(self) -> Unfinished | None:
        ids = frozenset(item.id for item in self._ahead)
        return Unfinished(ids, (), (), frozenset(), True) if ids else None

    async def _start_again(self) -> None:
        await self.finish()
        self._ahead = []

    def _allow_encrypted(self) -> None:
        raise not_encrypted("run_turn")
