"""The session of a turn that is replayed from its start after each wait or retry."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ebbstore import Entry, Meta, Submission
from ebbstore.integrations.core import session_items
from ebbstore.integrations.core.session_items import MARK, STANDS_FOR, Item, Packed, not_encrypted
from ebbstore.integrations.openai_agents import question, stand_ins, untold
from ebbstore.integrations.openai_agents.edits import Edit
from ebbstore.integrations.openai_agents.guardrails import Guardrails
from ebbstore.integrations.openai_agents.items import Items, Unfinished, meta_of
from ebbstore.integrations.openai_agents.session import EbbSession
from ebbstore.toolkit import Turn, json_size
from ebbstore.toolkit.withheld import UNTIL_PASSED

T = TypeVar("T")
RESPONSE = "openai_response"  # in the meta of a response's first item: the rest of that response
# In the meta of a notice, which stays only if the turn gets no further: the id of its call.
_UNTIL = "openai_until"
_MAX_ABOUT = 2048


class TurnSession(EbbSession):
    """Items are stored ahead of the run: by an earlier replay, or as their steps end.

    The run does not see those until it adds them, and then they are not written again.

    What an output guardrail has yet to pass has a stand-in, so that the history is safe however
    the turn ends. The run itself reads the real items.
    """

    def __init__(self, turn: Turn, guardrails: Guardrails, over: int | None) -> None:
        attempt, name = turn.attempt, turn.attempt.submission.conversation
        super().__init__(turn.store, name, attempt=attempt, keep=turn.keep, preview_over=over)
        self._turn, self._guardrails = turn, guardrails
        self._asked: list[tuple[Item, Packed]] = []  # and not added yet
        self._waiting: list[tuple[Item, Packed]] = []  # added, and to go with the next commit
        self._ahead: list[Entry] = []
        self._added: list[Entry] = []  # since the current response began
        self._is_caught_up = False  # all that is ahead belongs to the current response
        self._withheld: dict[str, Packed] = {}  # by the id of its stand-in
        self._is_fresh = False  # `begin` has just checked the history

    async def begin(self) -> None:
        async def begin(items: Items) -> None:
            if told := await untold.entries(self._turn, items, self._edit(items)):
                await items.append(told, attempt=self._attempt)
                await items.check()
            if earlier := await items.unfinished(self._turn.attempt, own=True):
                await self._go_on_from(items, earlier)

        await self._histories.use(self.session_id, begin)
        self._is_fresh = not self._turn.is_replay

    async def _go_on_from(self, items: Items, earlier: Unfinished) -> None:
        # Someone may have cleared the start of the turn. It would be written again out of order.
        kept = [*earlier.items] if earlier.items and question.is_marker(earlier.items[0]) else []
        if kept and earlier.is_intact:
            self._ahead = kept
        else:  # in one commit, since this try may fail before it has replayed a finished call
            (edit := self._edit(items)).undo(earlier)
            await edit.add(await self._copies(items, kept, {}), {})
            self._ahead = [*await self._commit(items, edit)]

    async def _copies(
        self, items: Items, entries: Sequence[Entry], real: dict[str, Packed]
    ) -> list[Packed]:
        copies = []
        for entry in await items.store.conversations.fetch(items.name, entries):
            meta, repeats = meta_of(entry), entry.repeats
            if "bare" in meta[MARK]:  # which format 2 did not link
                repeats = repeats or "question"
            if entry.id in real:
                copies.append(real[entry.id])
            elif entry.value is not None:  # or it has expired
                name = entry.tool or entry.role or ""
                copies.append(Packed(entry.kind == "output", name, entry.value, meta, repeats))
        return copies

    def next_response(self) -> None:
        self._added, self._is_caught_up, self._is_fresh = [], False, False

    async def ask(self, submissions: list[Submission]) -> list[Item]:
        """The input of the next run."""
        self._asked = [
            (await question.question(self._store, each), question.marker(each))
            for each in submissions
        ]
        return [item for item, _ in self._asked]

    async def add_response(self, response: list[Item], step: str, saved: Item) -> None:
        """Record a response. Its items stand for it, unless they are withheld or do not suit."""
        new = [self._pack(item) for item in response]
        about = saved | {"response": {k: v for k, v in saved["response"].items() if k != "output"}}
        is_held = self._guardrails.holds_text
        is_merged = new and not (is_held or new[0].is_output) and json_size(about) < _MAX_ABOUT
        if is_merged:
            new[0] = replace(new[0], meta=new[0].meta | {RESPONSE: about})
        record: Any = {"step": step, "result": None if is_merged else saved, "withheld": is_held}
        await self._writing(partial(self._write_ahead, new=new, stale=[], **record))

    async def replay_response(self, response: list[Item]) -> None:
        """Format 2 stored one only with its first result, and anyone may have removed an item."""
        new = [self._pack(item) for item in response]
        if not all(self._find(packed, self._ahead) for packed in new):
            await self._writing(partial(self._write_ahead, new=new, stale=[*self._ahead]))

    async def drop_response(self, dropped: list[Item], **record: Any) -> None:
        """Take out what the SDK has refused of the last response."""
        stale = [e for item in dropped if (e := self._find(self._pack(item), self._ahead))]
        await self._writing(partial(self._write_ahead, new=[], stale=stale, **record))

    async def add_result(self, item: Item, failed: bool, **record: Any) -> None:
        """The SDK saves results only once all of a response's tools have ended."""
        packed = self._pack(item)
        if failed:  # the item does not say so, and the report marks failed calls
            packed = replace(packed, meta={**packed.meta, "is_error": True})
        if record and self._guardrails.holds_results:
            record["withheld"] = True
        elif record.get("result") == packed.value and not (failed or "whole" in packed.meta[MARK]):
            record["result"] = None  # the item stands for it
        await self._writing(partial(self._answer, call=item["call_id"], new=packed, **record))

    async def add_notice(self, item: Item, **record: Any) -> None:
        """Store what later turns read of a call, unless its result comes to replace that."""
        meta = {MARK: {}, _UNTIL: item["call_id"], "is_error": True}
        notice = Packed(False, "session", item, meta)
        await self._writing(partial(self._answer, call=item["call_id"], new=notice, **record))

    async def _answer(self, items: Items, call: str, new: Packed, **record: Any) -> None:
        answered = [e for e in self._added + self._ahead if _UNTIL not in meta_of(e)]
        if record or call not in map(self._answers, answered):
            await self._write_ahead(items, [new], self._until(call), **record)

    async def release(self) -> None:
        """Put what the run has added in the place of its stand-ins, now that it has passed.

        Entries keep their order, so all that has come since the first is written again.
        """

        async def release(items: Items) -> None:
            own, ahead = await items.unfinished(self._turn.attempt, own=True), self._ahead_ids()
            tail = [each for each in (own.items if own else ()) if each.id not in ahead]
            while tail and tail[0].id not in self._withheld:
                del tail[0]
            (edit := self._edit(items)).retract.extend(each.id for each in tail)
            await edit.add(await self._copies(items, tail, self._withheld), {})
            if tail:
                self._remember(items, await self._commit(items, edit))

        if self._withheld:
            await self._bridge.finishing(self._reading(release))

    async def flush(self) -> None:
        """Store a question that is still waiting for a commit to go with."""
        if self._waiting:
            await self._writing(partial(self._write_ahead, new=[], stale=[]))

    async def finish(self) -> None:
        """What the run has not added by its end is no part of it."""
        if self._waiting or self._ahead:
            await self._writing(self._start_again)

    async def _add(self, items: Items, new: list[Item]) -> None:
        ahead, asked, known, rest = list(self._ahead), list(self._asked), [], list[Packed]()
        is_in_order = True  # results may come in any order, but only after their calls
        for item in new:
            pair = next((each for each in asked if each[0] == item), None)
            packed = asked.pop(asked.index(pair))[1] if pair else self._pack(item)
            if is_in_order and (same := self._find(packed, ahead)):
                ahead.remove(same)
                known.append(same)
            elif pair and not (ahead or rest):
                self._waiting.append(pair)
            else:
                rest.append(packed)
                is_in_order = is_in_order and bool(session_items.answered_in(packed.meta))
        if rest:
            stale = ahead
            # When a tool fails the SDK saves the finished calls alone, and the rest must stay.
            if is_in_order and self._is_caught_up:
                calls = {session_items.answered_in(packed.meta) for packed in rest}
                stale = [entry for entry in ahead if self._answers(entry) in calls]
            known += await self._write(items, rest, stale)
            ahead = [entry for entry in ahead if entry not in stale]
        self._ahead, self._added, self._asked = ahead, self._added + known, asked
        self._remember(items, known)

    async def _write_ahead(
        self, items: Items, new: list[Packed], stale: list[Entry], **record: Any
    ) -> None:
        added, gone = await self._write(items, new, stale, **record), {each.id for each in stale}
        self._ahead = [entry for entry in self._ahead if entry.id not in gone] + added
        self._is_caught_up = True

    async def _write(
        self, items: Items, new: list[Packed], stale: list[Entry], **record: Any
    ) -> list[Entry]:
        shown = [stand_ins.guarded(packed, self._guardrails) for packed in new]
        (edit := self._edit(items)).retract.extend(entry.id for entry in stale)
        await edit.add(shown, self._tools)
        # The model may get a large result as a preview, whose handle must lead to the whole.
        held = [p for p, s in zip(new, shown, strict=True) if p is not s and p.is_output]
        for packed in held:
            entry = edit.new(replace(packed, meta=packed.meta | {UNTIL_PASSED: True}))
            edit.entries += [replace(entry, hidden=True)] if self._is_large(packed) else []
        added = await self._commit(items, edit, **record)
        self._remember(items, added[len(new) :])
        pairs = zip(added, new, shown, strict=False)
        self._withheld |= {entry.id: real for entry, real, stored in pairs if real is not stored}
        return [*added[: len(new)]]

    async def _commit(self, items: Items, edit: Edit, **record: Any) -> Sequence[Entry]:
        waiting = self._waiting
        written = await self._turn.write(
            edit.entries,
            before=[edit.new(marker) for _, marker in waiting],
            history=items,
            retract=edit.retract,
            restore=edit.restore,
            unsigned=edit.unsigned,
            **record,
        )
        for entry, (item, _) in zip(written, waiting, strict=False):
            items.know(entry, item)
        self._waiting = []
        return written[len(waiting) :]

    def _is_large(self, packed: Packed) -> bool:
        return self._over is not None and json_size([packed.value]) > self._over

    def _until(self, call: str) -> list[Entry]:
        return [entry for entry in self._ahead if meta_of(entry).get(_UNTIL) == call]

    def _answers(self, entry: Entry) -> str:
        """The id of the call of which it is the result, or stands for that."""
        meta, value = meta_of(entry), entry.value
        if STANDS_FOR in meta and isinstance(value, dict):
            return session_items.call_id(value)
        return meta.get(_UNTIL) or session_items.answered_in(meta)

    def _find(self, packed: Packed, among: list[Entry]) -> Entry | None:
        """The entry that is this item, or that stands for it."""
        for entry in among:
            meta: Meta = meta_of(entry)
            if STANDS_FOR in meta:
                if meta[STANDS_FOR] == stand_ins.digest(packed):
                    self._withheld[entry.id] = packed
                    return entry
            elif meta[MARK] == packed.meta[MARK] and entry.ref and entry.ref.matches(packed.value):
                return entry
        return None

    def _pack(self, item: Item) -> Packed:
        """The stream shows the answer, so this does not."""
        packed = session_items.pack(item)
        return replace(packed, name="session") if packed.name == "assistant" else packed

    def _ahead_ids(self) -> frozenset[str]:
        return frozenset(entry.id for entry in self._ahead)

    async def _reading(self, work: Callable[[Items], Awaitable[T]]) -> T:
        await self.flush()
        is_fresh, self._is_fresh = self._is_fresh, False
        read: Any = "if new" if is_fresh else "revision"
        return await self._histories.use(self.session_id, work, read=read)

    async def _load(self, items: Items, chosen: Sequence[Entry]) -> list[Item]:
        found = await items.items(chosen)
        for index, entry in enumerate(chosen if self._withheld else ()):
            if real := self._withheld.get(entry.id):
                found[index] = self._previewed(session_items.unpack(real.meta, real.value))
        return found

    async def _unfinished(self, items: Items) -> Unfinished | None:
        return Unfinished(self._ahead_ids()) if self._ahead else None

    async def _start_again(self, items: Items) -> None:
        if self._waiting or self._ahead:
            await self._write_ahead(items, [], [*self._ahead])
            await items.check()

    def _allow_encrypted(self) -> None:
        raise not_encrypted("run_turn")
