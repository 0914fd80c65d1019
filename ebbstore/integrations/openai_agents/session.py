"""A session for the OpenAI Agents SDK, in place of its `SQLiteSession`."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ebbstore import (
    AsyncAttempt,
    AsyncStore,
    Conflict,
    Entry,
    InvalidInput,
    NewEntry,
    NotFound,
    Output,
)
from ebbstore.integrations.core import session_items
from ebbstore.integrations.core.session_items import Item, is_encrypted, not_encrypted, pack
from ebbstore.integrations.openai_agents import results, saved_states, sdk
from ebbstore.integrations.openai_agents.compaction import Compactable
from ebbstore.integrations.openai_agents.edits import Edit
from ebbstore.integrations.openai_agents.items import Items, Unfinished, items_under, meta_of
from ebbstore.integrations.openai_agents.question import question
from ebbstore.toolkit import (
    Bridge,
    Histories,
    check_count,
    check_duration,
    check_name,
    value_size,
    wrong_type,
)

if TYPE_CHECKING:
    from agents import RunState, SessionSettings, TResponseInputItem
    from agents.run_config import CallModelData, ModelInputData

T = TypeVar("T")
_RECENT = 16
_WHOLE = results.Form(None)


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
        self._histories = Histories(self._bridge, items_under(self._over))
        self._resumes = self._may_lack_question = bool(resume)
        self._reads: list[int | None] = []  # the limit of the first
        self._question: Item | None = None  # given to the model, and not stored yet
        self._tools: dict[str, str] = {}  # of the last calls that it read or wrote, by their ids
        self._results: dict[str, Entry] = {}  # the large ones that it wrote, by the same
        if self._over is not None:
            self._read_compaction_items = self._read_afresh

    async def get_items(self, limit: int | None = None) -> "list[TResponseInputItem]":
        """The history, or its last `limit` items, oldest first."""
        self._reads = self._reads or [limit]
        if limit is None and self.session_settings and self.session_settings.limit is not None:
            limit = self.session_settings.limit
            sdk.report_window(self.get_items, limit)

        async def read(items: Items) -> list[Item]:
            found = await self._load(items, await self._last(items, limit))
            if self._attempt is None or self._attempt.number == 1:  # a retry looks for a result too
                self._tools = dict(filter(None, map(session_items.call_made, found[-_RECENT:])))
            if limit != 0 and (missing := await self._missing_question(items, found)):
                return [*found, missing][-limit if limit and limit > 0 else 0 :]
            return found

        return cast("list[TResponseInputItem]", await self._reading(read))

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
            await self._writing(partial(self._add, new=cast(list[Item], items)))

    async def pop_item(self) -> "TResponseInputItem | None":
        """Retract the last item, and give it."""
        return cast("TResponseInputItem | None", await self._editing(self._pop))

    async def clear_session(self) -> None:
        """Retract every item. They stay in the log: to delete a chat, erase its conversation."""

        async def clear(items: Items) -> None:
            await self._replace(items, await items.last(None), [], 0)

        await self._editing(clear)

    async def output(self, call_id: str) -> Output:
        """The output that holds the whole result of a call, also after compaction."""
        check_name(call_id, "call_id")
        if id := await self._reading(lambda items: items.output_id(call_id)):
            return await self._store.outputs.get(id)
        await self._reading(partial(_require_readable, what="Finding a call's output"))
        raise NotFound(f"Conversation {self.session_id!r} has no result of a call {call_id!r}.")

    async def preview_results(self, data: "CallModelData[Any]") -> "ModelInputData":
        """A `call_model_input_filter`, which applies `preview_over` to the run's own results."""
        if not self._results:
            return data.model_data
        items = [self._previewed(cast(Item, item)) for item in data.model_data.input]
        return replace(data.model_data, input=cast("list[TResponseInputItem]", items))

    async def resume_from(
        self, state: "RunState[Any]"
    ) -> "RunState[Any] | list[TResponseInputItem]":
        """The input with which to go on from a saved state, without running a tool again.

        That is the state, unless a result of the calls that it waits on was stored already. Then
        the input is empty, and the run goes on from the history. It raises Conflict if only some
        were, or if the conversation has moved on.
        """
        await self._reading(partial(_require_readable, what="Resuming a RunState"))
        self._resumes, self._may_lack_question = True, False
        waiting = [item.call_id for item in state.get_interruptions() if item.call_id]
        if not waiting:
            return state
        if await saved_states.were_acted_on(self._store, self.session_id, waiting):
            return []
        await saved_states.require_current(self._store, self.session_id, sdk.last_calls(state))
        note = NewEntry(waiting, "session", meta=saved_states.mark(waiting), hidden=True)
        await self._writing(lambda it: it.append([note], if_unchanged=False, attempt=self._attempt))
        return state

    def close(self) -> None:
        """For code that closes a `SQLiteSession`. The store, which others share, stays open."""

    async def _reading(self, work: Callable[[Items], Awaitable[T]]) -> T:
        return await self._histories.use(self.session_id, work, read="revision")

    async def _writing(self, work: Callable[[Items], Awaitable[T]]) -> T:
        """After a cancelled write the SDK reads the history, so the outcome must be final."""
        return await self._bridge.finishing(
            self._histories.use(self.session_id, work, read="nothing")
        )

    async def _editing(self, work: Callable[[Items], Awaitable[T]]) -> T:
        async def edit(items: Items) -> T:
            await self._start_again(items)
            return await work(items)

        return await self._bridge.finishing(self._reading(edit))

    def _edit(self, items: Items) -> Edit:
        return Edit(items, self._attempt, self._keep)

    async def _add(self, items: Items, new: list[Item]) -> None:
        edit, attempt = self._edit(items), self._attempt
        if self._question and not any(item.get("role") == "user" for item in new):
            new = [self._question, *new]
        if attempt and (attempt.number > 1 or attempt.submission.retry_of):
            await items.check()
            unfinished = await self._unfinished(items)
            if unfinished and await self._starts_again(items, unfinished, new):
                edit.undo(unfinished)
        await edit.add(map(pack, new), self._tools)
        self._remember(items, await edit.commit())
        self._question, self._may_lack_question = None, False

    async def _pop(self, items: Items) -> Item | None:
        if not (last := await self._last(items, 1)):
            return None
        if await self._is_in_a_turn(items):
            raise Conflict(
                f"A turn that has not settled is editing the history of {self.session_id!r}. "
                "Pop through its attempt's session, or after it has settled."
            )
        (item,) = await items.items(last, _WHOLE)
        (edit := self._edit(items)).remove(last)
        await edit.commit(if_unchanged=True)  # so that only one of several callers has this item
        return item

    async def _last(self, items: Items, limit: int | None) -> list[Entry]:
        """Until a retry first writes, it sees the history without its earlier attempts' edits."""
        edits = self._unfinished(items) if self._attempt else items.unsettled_edits()
        return await items.last(limit, await edits)

    async def _is_in_a_turn(self, items: Items) -> bool:
        return not self._attempt and await items.unsettled_edits() is not None

    async def _unfinished(self, items: Items) -> Unfinished | None:
        if self._attempt is None or self._resumes:
            return None
        return await items.unfinished(self._attempt)

    async def _load(self, items: Items, chosen: Sequence[Entry]) -> list[Item]:
        return await items.items(chosen)

    def _remember(self, items: Items, added: Sequence[Entry]) -> None:
        for entry in added:
            if id := session_items.result_of(meta_of(entry)):
                self._tools.pop(id, None)
                self._results.pop(id, None)
                self._results |= {id: entry} if items.form.is_large(entry) else {}

    def _previewed(self, item: Item) -> Item:
        """A model may use an id again, so the size must agree too."""
        stored = self._results.get(session_items.call_id(item) or str(item.get("id")))
        if not (stored and stored.ref and value_size(value := pack(item).value) == stored.ref.size):
            return item
        return results.Form(self._over).item(replace(stored, value=value))

    async def _missing_question(self, items: Items, history: list[Item]) -> Item | None:
        """A retry that resumes has no input, yet the first attempt may have saved nothing."""
        attempt = self._attempt
        if not (attempt and self._may_lack_question):
            return None
        submission = attempt.submission
        is_retry = attempt.number > 1 or submission.retry_of
        awaits_result = history and session_items.call_in(pack(history[-1]).meta)
        if not is_retry or awaits_result or submission.message.kind == "json":
            return None
        if await items.unfinished(attempt, own=True):
            return None
        await _require_readable(items, "resume=True")
        self._question = await question(self._store, submission)
        return self._question

    async def _starts_again(self, items: Items, unfinished: Unfinished, new: list[Item]) -> bool:
        """A new run reads the history and saves its input. A resumed one saves what came next.

        That may be a user's message too, but it comes with no read.
        """
        if is_encrypted(new[0]):  # a resumed run reads only the end
            if self._reads and self._reads[0] is not None:
                raise not_encrypted("A retry with a limit, or from a RunState,")
            return bool(self._reads)
        roles = ("system", "developer", "user") if self._reads else ("system", "developer")
        if not unfinished.items or any(item.get("role") in roles for item in new):
            return True
        (first,) = await items.items(unfinished.items[:1], _WHOLE)
        if session_items.call_id(first):
            return all(first.get(name) == new[0].get(name) for name in ("type", "call_id"))
        return first == new[0]

    async def _start_again(self, items: Items) -> None:
        if unfinished := await self._unfinished(items):
            (edit := self._edit(items)).undo(unfinished)
            await edit.commit()
            await items.check()

    def _transforms_items(self) -> bool:
        return type(self).add_items is not EbbSession.add_items

    def _allow_encrypted(self) -> None:
        if self._keep is not None or self._over is not None:
            raise not_encrypted("Telling results from messages, for keep or preview_over,")
        if self._question:
            raise not_encrypted("resume=True")


async def _require_readable(items: Items, what: str) -> None:
    last = [entry for entry in await items.last(1) if entry.kind == "message"]
    if any(map(is_encrypted, await items.items(last, _WHOLE))):
        raise not_encrypted(what)
