"""A framework's thread as a series of commits to a history: some entries, and then a record."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from enum import Enum, auto
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeVar

from cachetools import LRUCache

from ebbstore import AsyncStore, Conversation, Entry, Meta, NewEntry, NotFound, Ref, Value
from ebbstore.toolkit import Bridge, Histories, History, check_duration, thread_of, value_size
from ebbstore.toolkit.entries import newest_first, value_of

J = TypeVar("J", bound="Journal")

_FOREIGN = 100_000
_NAMES, _THREADS = 8192, 1024  # conversations that are listed, and then read, at once
_TAILS = (1, 16)  # how many entries a listing reads of all conversations at once


class MarkedEntry(NamedTuple):
    """`name` is the entry's role or its tool, and `note` is what its meta has under the mark."""

    id: str
    name: str
    ref: Ref
    at: datetime
    note: Meta
    turn: str | None
    is_output: bool


class EntrySpec(NamedTuple):
    """An entry to write. `name` is a message's role, or an output's tool."""

    name: str
    value: Value
    note: Meta
    is_output: bool = False
    until: datetime | None = None  # a deadline that a copy inherits
    repeats: str | None = None


class Last(NamedTuple):
    """A thread's last record."""

    id: str
    at: datetime
    record: Meta


class RunState(Enum):
    """Where a commit leaves the framework's run. That decides whether the thread is paused."""

    WAITING = auto()  # for an answer from outside
    UNFINISHED = auto()  # it can go on: it is under way, at a breakpoint, failed or killed
    OVER = auto()


@cache
def _records_of(mark: str) -> Callable[[Entry], bool]:
    return lambda entry: "commit" in (entry.meta or {}).get(mark, ())


class Journal(History, ABC):
    ROLE: ClassVar[str]  # of the records
    IS_THREAD = True
    keep: timedelta | None = None  # in place of Retention.outputs

    def reset(self) -> None:
        super().reset()
        self._has_paused = False  # by the last record. Any other pause is the host's

    @property
    def wanted(self) -> Callable[[Entry], bool]:
        return _records_of(self.MARK)

    @abstractmethod
    def add_entry(self, item: MarkedEntry) -> None: ...

    @abstractmethod
    def add_record(self, item: MarkedEntry, record: Any) -> None: ...

    def add(self, entry: Entry) -> None:
        assert entry.ref and entry.meta
        name, note = entry.tool or entry.role or "", entry.meta[self.MARK]
        item = MarkedEntry(
            entry.id, name, entry.ref, entry.at, note, entry.submission, bool(entry.tool)
        )
        if "commit" not in note:
            self.add_entry(item)
            return
        self.add_record(item, entry.value)
        if (has_paused := note.get("paused", False)) is not None:
            self._has_paused = has_paused

    async def commit(
        self,
        specs: Sequence[EntrySpec],
        record: Meta,
        retract: Sequence[str] = (),
        state: RunState | None = None,
    ) -> None:
        """With no `state`, the thread stays paused or not as it is."""
        had, has = self.conversation.paused and self._has_paused, self._pauses(state, specs)
        note = {"commit": True} | ({"paused": True} if has else {})
        entries = [*map(self._new, specs), NewEntry(record, self.ROLE, meta={self.MARK: note})]
        await self.append(entries, retract=retract, paused=None if has == had else has)

    def _new(self, spec: EntrySpec) -> NewEntry:
        meta = {self.MARK: spec.note}
        if not spec.is_output:
            return NewEntry(spec.value, spec.name, meta=meta, repeats=spec.repeats)
        return NewEntry(spec.value, None, spec.name, meta, keep=self.keep, expires_at=spec.until)

    def _pauses(self, state: RunState | None, specs: Sequence[EntrySpec]) -> bool:
        """Whether the thread has a pause of its own after this commit."""
        found, retention = self.conversation, self.store.retention
        if found.paused and not self._has_paused:
            return False
        if state is RunState.UNFINISHED and not found.paused:
            # Every turn passes through this state, so only a thread with something to lose pays.
            dated = retention.outputs is not None or self.keep is not None
            outputs = (spec.value for spec in specs if spec.is_output and (dated or spec.until))
            is_large = any(value_size(value) > retention.expire_over for value in outputs)
            idle_limit = found.erase_at if found.token else retention.conversations
            return bool(self.expiring or is_large or idle_limit)
        return state is RunState.WAITING or (found.paused and state is not RunState.OVER)


class Journals(Histories[J]):
    """One adapter's threads."""

    def __init__(
        self, kind: type[J], bridge: Bridge, keep: timedelta | None, **shared: object
    ) -> None:
        """Each of them gets the attributes in `shared`."""
        shared["keep"] = None if keep is None else check_duration(keep, "keep")

        def make(bridge: Bridge, id: str) -> J:
            vars(journal := kind(bridge, id)).update(shared)
            return journal

        super().__init__(bridge, make)
        self._kind = kind
        self._foreign = LRUCache[int, tuple[int, datetime]](_FOREIGN)

    async def last_records(self, prefix: str = "") -> AsyncIterator[Last]:
        """Each thread whose id has the prefix, with its last record."""
        async for page in _with_prefix(self.bridge.store, prefix):
            for last in (await self.last_records_of(page)).values():
                yield last

    async def last_records_of(self, conversations: Iterable[Conversation]) -> dict[str, Last]:
        """By name. A record ends each commit, so only the host's own entries can follow it."""
        store, mark, found = self.bridge.store, self._kind.MARK, dict[str, Last]()

        is_record = _records_of(mark)
        with self._mutex:
            left = [each for each in conversations if self._foreign.get(each.token) != _state(each)]
        left = [each for each in left if thread_of(each.id)]
        for limit in _TAILS:
            tails = (
                await store.conversations.latest(left, limit=limit, load=is_record) if left else []
            )
            for each, tail in zip(left, tails, strict=True):
                for entry in filter(is_record, tail):
                    found[each.id] = _last(each, entry.at, entry.value)
                if each.id not in found and len(tail) < limit:
                    self._note_foreign(each)
            left = [
                each
                for each, tail in zip(left, tails, strict=True)
                if each.id not in found and len(tail) == limit
            ]
        for each in left:
            with suppress(NotFound):  # erased meanwhile
                async for item in newest_first(store, each.id):
                    if item.ref and is_record(item):
                        found[each.id] = _last(each, item.at, await value_of(store, item.ref))
                        break
                else:
                    self._note_foreign(each)
        return found

    def _note_foreign(self, conversation: Conversation) -> None:
        """One with no record is read to its start, but not again until it changes."""
        with self._mutex:
            self._foreign[conversation.token] = _state(conversation)


async def _with_prefix(store: AsyncStore, prefix: str) -> AsyncIterator[list[Conversation]]:
    """Pages of the conversations with the prefix. Names are encrypted, so it reads them all."""
    last = None
    while page := await store.conversations.list(after=last, limit=_NAMES):
        last, chosen = page[-1], [each for each in page if each.id.startswith(prefix)]
        for start in range(0, len(chosen), _THREADS):
            yield chosen[start : start + _THREADS]
        if len(page) < _NAMES:
            return


def _state(conversation: Conversation) -> tuple[int, datetime]:
    return conversation.entries, conversation.active_at


def _last(conversation: Conversation, at: datetime, record: Any) -> Last:
    return Last(thread_of(conversation.id) or "", at, record)
