"""One commit to an Agents SDK history, as it is put together."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from ebbstore import AsyncAttempt, Entry, Meta, NewEntry
from ebbstore.integrations.core import session_items
from ebbstore.integrations.core.session_items import Packed
from ebbstore.integrations.openai_agents import results
from ebbstore.integrations.openai_agents.items import REMOVED, WRITER, Items, Unfinished, writer


class Edit:
    def __init__(self, items: Items, attempt: AsyncAttempt | None, keep: timedelta | None) -> None:
        self._items, self._attempt, self._keep = items, attempt, keep
        self._writer: Meta = {WRITER: True} if attempt else {}
        self.entries: list[NewEntry] = []
        self.retract: list[str] = []
        self.restore: list[str] = []
        self.unsigned = frozenset[str]()

    async def add(self, items: Iterable[Packed], tools: dict[str, str]) -> None:
        """`tools` are those of the calls that are known already, by their ids."""
        for packed in items:
            tool = None
            if made := session_items.call_in(packed.meta):
                tools[made.id] = made.tool
            elif call := session_items.answered_in(packed.meta):
                tool = tools.get(call) or await self._answer(call)
            self.entries.append(self.new(packed, tool))

    def new(self, packed: Packed, tool: str | None = None) -> NewEntry:
        meta, value = packed.meta | self._writer, packed.value
        if not packed.is_output:
            return NewEntry(value, packed.name, meta=meta, repeats=packed.repeats)
        meta = results.with_outline(meta, value)
        return NewEntry(value, tool=tool or packed.name, meta=meta, keep=self._keep)

    def remove(self, items: Sequence[Entry]) -> None:
        """Leaves a note, from which a retry can put back what was there before its submission."""
        own = self._attempt and self._attempt.submission.id
        older = [[each.kind, each.id] for each in items if own and writer(each) != own]
        meta = {REMOVED: True, **self._writer}
        self.entries.append(NewEntry({"items": older}, "session", meta=meta, hidden=not own))
        self.retract += [each.id for each in items]

    async def close_notes(self, after: int) -> None:
        """What others removed from here on is now removed for good: no retry may put it back."""
        own = self._attempt and await self._items.unfinished(self._attempt, own=True)
        async for entry in self._items.newest_first(after=after):
            if REMOVED in (entry.meta or {}) and not (own and entry.id in own.ids):
                self.retract.append(entry.id)

    def undo(self, unfinished: Unfinished) -> None:
        """A rewind reverses an attempt's edits, and must not bring a failed turn's items back."""
        self.retract += unfinished.ids
        self.restore += {item.id for item in unfinished.removed}
        self.unsigned = unfinished.inherited

    async def commit(self, *, if_unchanged: bool = False) -> Sequence[Entry]:
        return await self._items.append(
            self.entries,
            retract=self.retract,
            restore=self.restore,
            if_unchanged=if_unchanged,
            attempt=self._attempt,
            unsigned=self.unsigned,
        )

    async def _answer(self, call_id: str) -> str | None:
        """The tool of a stored call. Models refuse two results, so a retry's replaces one."""
        await self._items.check()
        call, attempt = await self._items.call(call_id), self._attempt
        if attempt and call.since_result:
            first, own = call.since_result[-1], attempt.submission.id
            if writer(first) == own and (first.attempt or 0) < attempt.number:
                self.retract += [each.id for each in call.since_result if writer(each) == own]
        return call.tool
