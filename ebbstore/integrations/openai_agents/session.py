"""A session for the OpenAI Agents SDK, in place of its `SQLiteSession`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

from ebbstore import AsyncAttempt, AsyncStore, Conflict, InvalidInput, NotFound, Output
from ebbstore.integrations import session_items
from ebbstore.integrations.openai_agents import saved_states, sdk
from ebbstore.integrations.openai_agents.compaction import Compactable
from ebbstore.integrations.openai_agents.edits import Edits
from ebbstore.integrations.openai_agents.history import History, ItemEntry, Unfinished, is_unlimited
from ebbstore.integrations.openai_agents.loading import Loader
from ebbstore.integrations.openai_agents.question import question
from ebbstore.integrations.session_items import Item, is_encrypted, not_encrypted, pack
from ebbstore.toolkit import Bridge, check_count, check_duration, check_name, wrong_type

if TYPE_CHECKING:
    from agents import RunState, SessionSettings, TResponseInputItem
    from agents.run_config import CallModelData, ModelInputData

_POP_TRIES = 1000


class EbbSession(Compactable):
    """Tool results are stored as outputs, and so expire if large. Other items are messages.

    With `attempt`, writes are fenced, and a retry that starts the run again replaces what the
    submission's earlier attempts did to the history. `resume=True` builds on it instead.
    `keep` replaces Retention.outputs. A result of more than `preview_over` bytes is read as its
    preview and a handle.

    Each item is one entry with `openai_item` in its meta, and other entries are left alone. Each
    write commits before it returns, also inside a batch. Compaction is one commit, and gives way if
    another writer has added an item. It is not atomic in a subclass that overrides `add_items`.

    An attempt's edits are its own until its submission settles, and stay if that fails or is
    aborted. Until then, a session with no attempt reads the history without them, may add or clear,
    gets Conflict from `pop_item`, and compacts nothing. A retry that resumes a RunState keeps the
    earlier attempts' items. With `resume=True`, run with `[]` as the input.
    """

    def __init__(
        self,
        store: AsyncStore,
        conversation: str,
        *,
        attempt: AsyncAttempt | None = None,
        keep: timedelta | None = None,
        resume: bool = False,
        session_settings: "SessionSettings | dict[str, Any] | None" = None,
        preview_over: int | None = None,
    ) -> None:
        # After a cancelled write the SDK reads the history to learn the outcome: see `to_the_end`.
        self._bridge = Bridge(store)
        self.session_id = check_name(conversation, "conversation")
        if attempt is not None and not isinstance(attempt, AsyncAttempt):
            raise wrong_type("attempt", "an attempt of an AsyncStore", attempt)
        if attempt and attempt.submission.conversation != conversation:
            raise InvalidInput(
                f"The attempt belongs to conversation {attempt.submission.conversation!r}, "
                f"not to {conversation!r}."
            )
        self.session_settings = sdk.settings(session_settings)
        self._store, self._attempt = store, attempt
        self._keep = None if keep is None else check_duration(keep, "keep")
        self._over = None if preview_over is None else check_count(preview_over, "preview_over")
        self._history = History(store, conversation)
        self._whole = Loader(store, conversation)
        self._loader = Loader(store, conversation, self._over)
        self._edits = Edits(store, conversation, attempt, self._keep)
        self._resumes = self._may_lack_question = bool(resume)
        self._reads: list[int | None] = []  # the limit of the first
        self._question: Item | None = None  # given to the model, and not stored yet
        self._results: dict[str, ItemEntry] = {}  # those that it wrote, by the id of the call
        if self._over is not None:
            self._read_compaction_items = self._read_afresh

    async def get_items(self, limit: int | None = None) -> "list[TResponseInputItem]":
        """The history, or its last `limit` items, oldest first."""
        self._reads = self._reads or [limit]
        if limit is None and self.session_settings and self.session_settings.limit is not None:
            limit = self.session_settings.limit
            sdk.report_window(self.get_items, limit)
        items = await self._items(limit)
        self._edits.saw(items)
        if limit != 0 and (missing := await self._missing_question(items)):
            items = [*items, missing][-limit if limit and limit > 0 else 0 :]
        return cast("list[TResponseInputItem]", items)

    async def add_items(self, items: "list[TResponseInputItem]") -> None:
        """Add all of the items, or none."""
        if not isinstance(items, list | tuple):
            raise wrong_type("items", "a list", items)
        for item in items:
            if not isinstance(item, dict):
                raise wrong_type("Each item", "a dict", item)
            if is_encrypted(item):
                self._allow_encrypted()
        if items:
            await self._bridge.to_the_end(self._add(cast(list[Item], items)))

    async def pop_item(self) -> "TResponseInputItem | None":
        """Retract the last item, and give it."""
        return cast("TResponseInputItem | None", await self._bridge.to_the_end(self._pop()))

    async def clear_session(self) -> None:
        """Retract every item. They stay in the log: to delete a chat, erase its conversation."""
        await self._bridge.to_the_end(self._clear())

    async def output(self, call_id: str) -> Output:
        """The output that holds the whole result of a call, also after compaction."""
        if id := await self._history.output_id(check_name(call_id, "call_id")):
            return await self._store.outputs.get(id)
        await self._require_readable("Finding a call's output")
        raise NotFound(f"Conversation {self.session_id!r} has no result of a call {call_id!r}.")

    async def preview_results(self, data: "CallModelData[Any]") -> "ModelInputData":
        """A `call_model_input_filter`, which applies `preview_over` to the run's own results."""
        items = [await self._previewed(cast(Item, item)) for item in data.model_data.input]
        return replace(data.model_data, input=cast("list[TResponseInputItem]", items))

    async def resume_from(
        self, state: "RunState[Any]"
    ) -> "RunState[Any] | list[TResponseInputItem]":
        """The input with which to go on from a saved state, without running a tool again.

        That is the state, unless a result of the calls that it waits on was stored already. Then
        the input is empty, and the run goes on from the history. It raises Conflict if only some
        were, or if the conversation has moved on.
        """
        await self._require_readable("Resuming a RunState")
        self._resumes, self._may_lack_question = True, False
        waiting = [item.call_id for item in state.get_interruptions() if item.call_id]
        if not waiting:
            return state
        if await saved_states.were_acted_on(self._store, self.session_id, waiting):
            return []
        await saved_states.require_current(self._store, self.session_id, sdk.last_calls(state))
        await self._bridge.to_the_end(self._note_resuming(waiting))
        return state

    def close(self) -> None:
        """For code that closes a `SQLiteSession`. The store, which others share, stays open."""

    async def _add(self, items: list[Item]) -> None:
        unfinished = await self._unfinished()
        if self._question and not any(item.get("role") == "user" for item in items):
            items = [self._question, *items]
        async with self._store.batch():
            if unfinished and await self._starts_again(unfinished, items):
                await self._edits.undo(unfinished)
            added = await self._edits.add([pack(item) for item in items])
        self._question, self._may_lack_question = None, False
        self._remember(added)

    async def _clear(self) -> None:
        await self._start_again()
        await self._replace(await self._history.last(None), [], 0)

    async def _pop(self) -> Item | None:
        await self._start_again()
        taken = Counter[str]()  # an item that is still there was restored after each of these pops
        while last := await self._last(1):
            if taken.total() == _POP_TRIES:
                raise Conflict(
                    f"Other callers took the last item of {self.session_id!r} first, "
                    f"{_POP_TRIES} times in a row. Pop again when it is less busy."
                )
            item, id = await self._whole.one(last[0]), last[0].id
            if await self._is_in_a_turn():
                raise Conflict(
                    f"A turn that has not settled is editing the history of {self.session_id!r}. "
                    "Pop through its attempt's session, or after it has settled."
                )
            try:
                async with self._store.batch():
                    # The key lets only one of several callers have this item.
                    await self._edits.remove(last, key=f"pop:{id}:{taken[id]}")
            except Conflict:
                taken[id] += 1
            else:
                return item
        return None

    async def _note_resuming(self, waiting: list[str]) -> None:
        async with self._store.batch():
            await self._edits.note(waiting, saved_states.mark(waiting))

    async def _last(self, limit: int | None) -> list[ItemEntry]:
        """Until a retry first writes, it sees the history without its earlier attempts' edits."""
        return await self._history.last(limit, await self._unfinished(), finished=not self._attempt)

    async def _items(self, limit: int | None) -> list[Item]:
        without, finished = await self._unfinished(), not self._attempt
        if is_unlimited(limit) and not (without and without.removed):
            hidden = without.ids if without else frozenset()
            if (items := await self._loader.all(hidden, finished=finished)) is not None:
                return items
        return await self._load(await self._history.last(limit, without, finished=finished))

    async def _is_in_a_turn(self) -> bool:
        return not self._attempt and await self._history.has_unsettled_edits()

    async def _unfinished(self) -> Unfinished | None:
        if self._attempt is None or self._resumes:
            return None
        return await self._history.unfinished(self._attempt)

    async def _load(self, chosen: Sequence[ItemEntry]) -> list[Item]:
        return await self._loader.load(chosen)

    def _remember(self, added: Sequence[ItemEntry]) -> None:
        self._results |= {id: s for s in added if (id := session_items.result_of(s.meta))}

    async def _previewed(self, item: Item) -> Item:
        """A model may use an id again, so the size must agree too."""
        stored = self._results.get(session_items.call_id(item) or str(item.get("id")))
        if self._over is None or stored is None or stored.ref.size <= self._over:
            return item
        if session_items.size(pack(item).value) != stored.ref.size:
            return item
        return await self._loader.one(stored)

    async def _missing_question(self, history: list[Item]) -> Item | None:
        """A retry that resumes has no input, yet the first attempt may have saved nothing."""
        attempt = self._attempt
        if not (attempt and self._may_lack_question):
            return None
        submission = attempt.submission
        is_retry = attempt.number > 1 or submission.retry_of
        awaits_result = history and session_items.call_in(pack(history[-1]).meta)
        if not is_retry or awaits_result or submission.message.kind == "json":
            return None
        if await self._history.unfinished(attempt, own=True):
            return None
        await self._require_readable("resume=True")
        self._question = await question(self._store, submission)
        return self._question

    async def _starts_again(self, unfinished: Unfinished, items: list[Item]) -> bool:
        """A new run reads the history and saves its input. A resumed one saves what came next.

        That may be a user's message too, but it comes with no read.
        """
        if is_encrypted(items[0]):  # a resumed run reads only the end
            if self._reads and self._reads[0] is not None:
                raise not_encrypted("A retry with a limit, or from a RunState,")
            return bool(self._reads)
        roles = ("system", "developer", "user") if self._reads else ("system", "developer")
        if not unfinished.items or any(item.get("role") in roles for item in items):
            return True
        first = await self._whole.one(unfinished.items[0])
        if session_items.call_id(first):
            return all(first.get(name) == items[0].get(name) for name in ("type", "call_id"))
        return first == items[0]

    async def _start_again(self) -> None:
        if unfinished := await self._unfinished():
            async with self._store.batch():
                await self._edits.undo(unfinished)

    def _transforms_items(self) -> bool:
        return type(self).add_items is not EbbSession.add_items

    def _allow_encrypted(self) -> None:
        if self._keep is not None or self._over is not None:
            raise not_encrypted("Telling results from messages, for keep or preview_over,")
        if self._question:
            raise not_encrypted("resume=True")

    async def _require_readable(self, what: str) -> None:
        for stored in await self._history.last(1):
            if stored.kind == "message" and is_encrypted(await self._whole.one(stored)):
                raise not_encrypted(what)
