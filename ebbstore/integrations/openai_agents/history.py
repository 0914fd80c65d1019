"""Reads an Agents SDK history from a timeline, which may hold other entries too."""

import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from ebbstore import AsyncAttempt, AsyncStore, Entry, Meta, Ref, Submission, Value
from ebbstore.integrations import session_items
from ebbstore.integrations.entries import newest_first, no_sidecars
from ebbstore.integrations.session_items import MARK
from ebbstore.toolkit import check_count

# Keys of meta: the submission and attempt that wrote an entry, and the mark of a removal's note.
WRITER = "openai_writer"
REMOVED = "openai_removed"

_PAGE = 200
_CALL_SEARCH_LIMIT = 1000


@dataclass(frozen=True)
class ItemEntry:
    """An item's entry. `value` is None unless the event holds it. `turn` is right in a fork too."""

    kind: str
    id: str
    name: str
    meta: Meta
    ref: Ref
    position: int = 0
    turn: str | None = None
    value: Value | None = None

    @property
    def submission(self) -> str | None:
        id: str | None = self.meta.get(WRITER, [None])[0]
        return id

    @property
    def is_question(self) -> bool:
        return "question" in self.meta[MARK]

    @property
    def is_bare(self) -> bool:
        """A question that is its submission's message alone."""
        return bool(self.meta[MARK].get("bare"))


@dataclass(frozen=True)
class Unfinished:
    """What earlier tries at a submission wrote, and the older items that they removed.

    `inherited` are the ids that come from the failed submissions that it succeeds.
    `is_intact` says that they removed nothing, and that nobody has added an item since.
    """

    ids: frozenset[str]
    items: tuple[ItemEntry, ...]
    removed: tuple[ItemEntry, ...]
    inherited: frozenset[str]
    is_intact: bool


@dataclass(frozen=True)
class Call:
    """`since_result` is its result, if it has one, and the items after that, newest first."""

    tool: str | None
    since_result: list[ItemEntry]


class History:
    def __init__(self, store: AsyncStore, conversation: str) -> None:
        self._store = store
        self._conversation = conversation

    async def last(
        self, limit: int | None, without: Unfinished | None = None, *, finished: bool = False
    ) -> list[ItemEntry]:
        """Oldest first. Loads no sidecar of an item.

        `finished` leaves out the edits of a submission that has not settled, as a fork does.
        """
        if limit == 0:
            return []
        wanted, found = sys.maxsize if is_unlimited(limit) else check_count(limit, "limit"), []
        removed, unsettled = list(without.removed if without else ()), None
        async for entry in self.newest_first(min(wanted + 8, _PAGE)):
            turn = writer(entry)
            if turn and finished:  # turns take their turn, so only the newest can be unsettled
                finished, unsettled = False, turn if await self.is_unsettled(turn) else None
            if turn and turn == unsettled:
                if REMOVED in (entry.meta or {}):
                    removed += await self._taken(entry)
            elif (item := item_entry(entry)) and not (without and item.id in without.ids):
                found.append(item)
                if len(found) >= wanted:
                    break
        found += reversed(removed)
        once = {item.id: item for item in reversed(found)}
        return sorted(once.values(), key=lambda item: item.position)[-wanted:]

    async def is_unsettled(self, turn: str) -> bool:
        return not (await self._store.submissions.get(turn)).state.settled

    async def has_unsettled_edits(self) -> bool:
        conversation = await self._store.conversations.get(self._conversation)
        if not (conversation and conversation.unsettled):
            return False
        async for entry in self.newest_first():
            if turn := writer(entry):
                return await self.is_unsettled(turn)
        return False

    async def call(self, call_id: str) -> Call:
        """After an approval, a result is saved apart from its call."""
        later: list[ItemEntry] = []
        answered, left = 0, _CALL_SEARCH_LIMIT
        async for entry in self.newest_first():
            made = session_items.call_in(entry.meta or {})
            if made and made.id == call_id:
                return Call(made.tool, later[:answered])
            if item := item_entry(entry):
                later.append(item)
                if session_items.answered_in(item.meta) == call_id:
                    answered = len(later)
            if not (left := left - 1):
                break
        return Call(None, later[:answered])

    async def output_id(self, call_id: str) -> str | None:
        """The newest that is shown, or else the newest that compaction has retracted."""
        for hidden in False, True:
            async for entry in self.newest_first(hidden=hidden):
                if session_items.result_of(entry.meta or {}) == call_id:
                    return entry.id
        return None

    async def notes_after(self, position: int) -> list[str]:
        """The notes of removals, from which a retry would put older items back."""
        notes = []
        async for entry in self.newest_first(_PAGE, after=position):
            if REMOVED in (entry.meta or {}):
                notes.append(entry.id)
        return notes

    async def tries(self, submission: Submission) -> list[Submission]:
        """The submission, and then the failed ones that it succeeds."""
        tries = [submission]
        while earlier := tries[-1].retry_of:
            tries.append(await self._store.submissions.get(earlier))
        return tries

    async def unfinished(self, attempt: AsyncAttempt, *, own: bool = False) -> Unfinished | None:
        """None once this attempt has written, unless its `own` writes count, as after a wait.

        It is read from the store each time, so that any number of session objects agree.
        """
        current = attempt.submission
        if attempt.number == 1 and not current.retry_of and not own:
            return None
        tries = await self.tries(current)
        ids, inherited, writers = set(), set(), {each.id for each in tries}
        items: list[ItemEntry] = []
        removed: list[ItemEntry] = []
        is_intact, is_followed = True, False
        async for entry in self.newest_first(after=tries[-1].position):
            meta, item = entry.meta or {}, item_entry(entry)
            submission, number = meta.get(WRITER, (None, 0))
            if submission not in writers:
                is_followed = is_followed or item is not None
                continue
            if submission == current.id and number >= attempt.number and not own:
                return None
            is_intact = is_intact and item is not None and not is_followed
            taken = await self._taken(entry) if REMOVED in meta else []
            ids.add(entry.id)
            items += [item] if item else []
            removed += taken
            if submission != current.id:
                inherited |= {entry.id, *(each.id for each in taken)}
        if not ids:
            return None
        older = tuple(each for each in removed if each.submission not in writers)
        is_intact = is_intact and not inherited
        return Unfinished(
            frozenset(ids), tuple(items[::-1]), older, frozenset(inherited), is_intact
        )

    async def _taken(self, note: Entry) -> list[ItemEntry]:
        assert note.ref
        value: Any = await self._store.values.read(note.ref)
        ids = [id for _, id, *_ in value["items"]]
        entries = await self._store.conversations.fetch(self._conversation, ids, load=no_sidecars)
        return [item for entry in entries if (item := item_entry(entry))]

    def newest_first(self, size: int = 16, **options: Any) -> AsyncIterator[Entry]:
        return newest_first(self._store, self._conversation, size, **options)


def is_unlimited(limit: object) -> bool:
    return limit is None or (isinstance(limit, int) and limit < 0)  # as in SQLiteSession


def writer(entry: Entry) -> str | None:
    """The submission whose attempt made this edit of the history."""
    return entry.submission if entry.meta and WRITER in entry.meta else None


def item_entry(entry: Entry) -> ItemEntry | None:
    name = entry.tool or entry.role
    if name and entry.ref and entry.meta and MARK in entry.meta:
        place = entry.position, entry.submission
        return ItemEntry(entry.kind, entry.id, name, entry.meta, entry.ref, *place, entry.value)
    return None
