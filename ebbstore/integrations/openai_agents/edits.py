"""Writes a history. Each method joins the caller's batch."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from ebbstore import AsyncAttempt, AsyncStore, Message, Meta, Output, Value
from ebbstore.integrations import session_items
from ebbstore.integrations.openai_agents import results
from ebbstore.integrations.openai_agents.history import (
    REMOVED,
    WRITER,
    History,
    ItemEntry,
    Unfinished,
)
from ebbstore.integrations.session_items import MARK, STANDS_FOR, Item, Packed
from ebbstore.integrations.withheld import UNTIL_PASSED

_RECENT = 16


class Edits:
    def __init__(
        self,
        store: AsyncStore,
        conversation: str,
        attempt: AsyncAttempt | None,
        keep: timedelta | None,
    ) -> None:
        self._store, self._conversation = store, conversation
        self._attempt, self._keep = attempt, keep
        self._history = History(store, conversation)
        self._writer: Meta = {WRITER: [attempt.submission.id, attempt.number]} if attempt else {}
        self._read: dict[str, str] = {}  # the tools of the last calls that were read
        self._writes = attempt or _Unfenced(store, conversation)

    def saw(self, items: Sequence[Item]) -> None:
        """Saves looking for the call of a result. A retry must look, for an earlier result."""
        if self._attempt is None or self._attempt.number == 1:
            calls = map(session_items.call_made, items[-_RECENT:])
            self._read = dict(filter(None, calls))

    async def add(self, items: Sequence[Packed]) -> list[ItemEntry]:
        tools, self._read = self._read, {}
        added = []
        for packed in items:
            if made := session_items.call_in(packed.meta):
                tools[made.id] = made.tool
            elif call := session_items.answered_in(packed.meta):
                tool = tools.get(call) or await self._answer(call)
                packed = replace(packed, name=tool or packed.name)
            written = await self._write(packed)
            if packed.stand_in:
                await self.retract(written.id)
                meta = {MARK: {}, STANDS_FOR: written.id}
                written = await self._write(Packed(False, "session", packed.stand_in, meta))
            added.append(written)
        return added

    async def remove(self, items: Sequence[ItemEntry], key: str | None = None) -> None:
        """Leaves a note, from which a retry can put back what was there before its submission."""
        submission = self._attempt.submission.id if self._attempt else None
        older = [s for s in items if submission and s.submission != submission]
        places = [[s.kind, s.id] for s in older]
        # The random id makes a second note under the same key a Conflict, not a repeat.
        value = {"id": secrets.token_hex(16), "items": places}
        meta = {REMOVED: True, **self._writer}
        note = await self._writes.append("session", value, key=key, meta=meta)
        await self.retract(*[s.id for s in items], *([] if self._attempt else [note.id]))

    async def close_notes(self, after: int) -> None:
        """What others removed from here on is now removed for good: no retry may put it back."""
        own = self._attempt and await self._history.unfinished(self._attempt, own=True)
        notes = await self._history.notes_after(after)
        await self.retract(*[id for id in notes if not (own and id in own.ids)])

    async def undo(self, unfinished: Unfinished) -> None:
        """A rewind reverses an attempt's edits, and must not bring a failed turn's items back."""
        attempt, conversations = self._attempt, self._store.conversations
        assert attempt
        inherited, removed = unfinished.inherited, {item.id for item in unfinished.removed}
        await attempt.retract(*unfinished.ids - inherited)
        await attempt.restore(*removed - inherited)
        await conversations.retract(self._conversation, *unfinished.ids & inherited)
        await conversations.restore(self._conversation, *removed & inherited)

    async def note(self, value: Value, meta: Meta) -> None:
        """For the log alone."""
        await self.retract((await self._writes.append("session", value, meta=meta)).id)

    async def retract(self, *ids: str) -> None:
        if ids:
            await self._writes.retract(*ids)

    async def _answer(self, call_id: str) -> str | None:
        """The tool of a stored call. Models refuse two results, so a retry's replaces one."""
        call, attempt = await self._history.call(call_id), self._attempt
        if attempt and call.since_result:
            submission, number = call.since_result[-1].meta.get(WRITER, (None, 0))
            if submission == attempt.submission.id and number < attempt.number:
                await self.retract(*[s.id for s in call.since_result if s.submission == submission])
        return call.tool

    async def _write(self, packed: Packed) -> ItemEntry:
        name, value, meta = packed.name, packed.value, packed.meta | self._writer
        if packed.stand_in:
            meta[UNTIL_PASSED] = True
        if packed.is_output:
            meta = results.with_outline(meta, value)
            output = await self._writes.record(value, tool=name, meta=meta, keep=self._keep)
            return ItemEntry("output", output.id, name, meta, output.ref)
        message = await self._writes.append(name, value, meta=meta)
        return ItemEntry("message", message.id, name, meta, message.ref)


class _Unfenced:
    """An attempt's writes, for a session that has none."""

    def __init__(self, store: AsyncStore, conversation: str) -> None:
        self._store, self._conversation = store, conversation

    async def append(self, role: str, value: Value, **options: Any) -> Message:
        return await self._store.messages.append(self._conversation, role, value, **options)

    async def record(self, value: Value, **options: Any) -> Output:
        return await self._store.outputs.record(self._conversation, value, **options)

    async def retract(self, *ids: str) -> None:
        await self._store.conversations.retract(self._conversation, *ids)
