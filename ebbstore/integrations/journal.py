"""A framework's thread as a series of commits to a conversation, each a compare-and-swap.

A commit is some entries and then a record, whose key is the commit's number. Of two writers that
read the same state, one therefore gets a Conflict, reads again and decides again.
"""

import secrets
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from ebbstore import (
    AsyncStore,
    Conflict,
    Conversation,
    Entry,
    Erased,
    Message,
    Meta,
    NotFound,
    Output,
    Value,
    ValueExpired,
)
from ebbstore.integrations.entries import (
    MarkedEntry,
    marked_entry,
    marked_newest_first,
    no_sidecars,
    value_of,
)
from ebbstore.toolkit import Bridge, Operation, check_duration, thread_of

T = TypeVar("T")
J = TypeVar("J", bound="Journal")

_CACHED_THREADS = 256
_CACHED_BYTES = 128 * 2**20
_FOREIGN = 100_000
_PAGE = 4096
_NAMES, _THREADS = 8192, 1024  # conversations that are listed, and then read, at once
_TRIES = 4096  # each is lost to another writer's commit, or to the key of a retracted record
_TAILS = (1, 16)  # how many entries a listing reads of all conversations at once
_ENTRY_BYTES = 2000  # about what an entry takes in memory, beside its text


class EntrySpec(NamedTuple):
    """An entry to write. `name` is a message's role, or an output's tool."""

    name: str
    value: Value
    note: Meta
    is_output: bool = False
    until: datetime | None = None  # a deadline that a copy inherits. It cannot be the first.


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


class Stale(Exception):
    """The conversation has changed since it was read."""


def _tries(thread: str) -> Iterator[int]:
    """Counts the tries of a loop, and raises Conflict after the last."""
    yield from range(_TRIES)
    raise Conflict(
        f"Thread {thread!r} changed during each of {_TRIES} tries to use it. "
        "Try again, with fewer writers at once."
    )


class Journal(ABC):
    """One thread's entries in memory. It ignores those whose meta lacks MARK."""

    MARK: ClassVar[str]
    ROLE: ClassVar[str]  # of the records

    def __init__(self, bridge: Bridge, id: str, keep: timedelta | None) -> None:
        self.id, self.store, self._bridge, self._keep = id, bridge.store, bridge, keep
        self.name = id if thread_of(id) == id else ""  # of its conversation, until `refresh` knows
        self._restores = 0
        self._is_paused = self._is_erased_when_idle = False
        self.ahead: dict[str, Value | None] = {}
        self.last_user: Future[None] | None = None
        self.reset()

    def reset(self) -> None:
        self._position = self._entries = self._commits = self.weight = 0
        self._own: set[str] = set()  # entries that it has added, and not yet read back
        self.expiring: set[str] = set()  # outputs with a deadline, unless known to have expired
        self.is_warm = False
        self._has_paused = False  # by the last record. Any other pause is the host's

    def on_erased(self) -> None:
        self.reset()

    @abstractmethod
    def add_entry(self, item: MarkedEntry) -> None: ...

    @abstractmethod
    def add_record(self, item: MarkedEntry, record: Meta) -> None: ...

    async def read_ahead(self, items: Iterable[MarkedEntry]) -> None:
        """Fetch sidecars together, for `read` to hand out. What is missing, it meets by itself."""
        if ids := {item.id for item in items if item.ref.truncated} - self.ahead.keys():
            with suppress(NotFound):
                found = await self.store.conversations.fetch(self.name, ids)
                self.ahead |= {entry.id: entry.value for entry in found}

    async def read(self, item: MarkedEntry) -> Any:
        """The value, as a new object."""
        if (value := self.ahead.get(item.id)) is not None:
            return value if isinstance(value, str | bytes) else self.ahead.pop(item.id)
        try:
            if item.id in self.ahead:
                raise ValueExpired(item.ref)
            return await value_of(self.store, item.ref)
        except ValueExpired:
            self.expiring.discard(item.id)
            raise
        except NotFound:
            if await self.store.conversations.get(self.name):
                raise
            raise Stale from None

    async def deadlines(self, items: Iterable[MarkedEntry]) -> dict[str, datetime | None]:
        """By id, the deadline that a copy inherits. A copy of what is held counts its own."""
        ids = [item.id for item in items if item.ref.expires_at]
        try:
            fetch = self.store.conversations.fetch
            found = await fetch(self.name, ids, load=no_sidecars) if ids else []
        except NotFound:  # erased meanwhile
            raise Stale from None
        return {entry.id: entry.at if entry.expired else entry.expires_at for entry in found}

    def _note(self, found: Conversation | None) -> None:
        self._is_paused = bool(found and found.paused)
        idle_limit = found.erase_at if found else self.store.retention.conversations
        self._is_erased_when_idle = bool(idle_limit)

    async def refresh(self) -> None:
        """Counts first and reads second, so that a new entry cannot hide a retraction."""
        conversations = self.store.conversations
        for _ in _tries(self.id):
            found = await conversations.get(self.name) if self.name else None
            self._note(found)
            if found is None:
                if (name := await conversations.of_thread(self.id)) != self.name:
                    self.name = name
                    self.on_erased()
                    continue
                if not (self._entries or self._own):
                    return
            elif found.restores != self._restores:
                self._restores = found.restores
                self.reset()
            has_grown = await self._read_on()
            if found and found.entries == self._entries and not self._own:
                self.is_warm = True
                return
            if not has_grown:
                self.reset()  # entries were retracted

    async def _read_on(self) -> bool:
        start, timeline = self._position, self.store.conversations.timeline
        while True:
            page = await timeline(self.name, after=self._position, limit=_PAGE)
            new = [
                item
                for entry in page
                if entry.id not in self._own and (item := marked_entry(entry, self.MARK))
            ]
            await self.read_ahead([item for item in new if "commit" in item.note])
            for entry in page:
                if entry.id in self._own:
                    self._own.remove(entry.id)
                elif item := marked_entry(entry, self.MARK):
                    self._add(item, await self.read(item) if "commit" in item.note else None)
                if entry.expired:
                    self.expiring.discard(entry.id)
                self._position, self._entries = entry.position, self._entries + 1
            if len(page) < _PAGE:
                return self._position > start

    def _add(self, item: MarkedEntry, record: Meta | None) -> None:
        if item.ref.expires_at:
            self.expiring.add(item.id)
        if record is None:
            self.add_entry(item)
        else:
            self.add_record(item, record)
            self._commits = max(self._commits, item.note["commit"])
            if (has_paused := item.note.get("paused", False)) is not None:
                self._has_paused = has_paused
        self.weight += _ENTRY_BYTES + len(item.ref.preview)

    async def commit(
        self,
        specs: Sequence[EntrySpec],
        record: Meta,
        retract: Sequence[str] = (),
        state: RunState | None = None,
    ) -> None:
        """Writes all or nothing. With no `state`, the thread stays paused or not as it is."""
        number, self.is_warm = self._commits + 1, False
        try:
            written, paused = await self._send(self._write(specs, record, retract, number, state))
        except Conflict:
            self._commits = number  # a retracted record keeps its key, but no read would find it
            raise Stale from None
        for each in written:
            name = each.tool if isinstance(each, Output) else each.role
            item = MarkedEntry(each.id, name, each.ref, each.at, (each.meta or {})[self.MARK])
            self._add(item, record if each is written[-1] else None)
            self._own.add(each.id)
        self._is_paused = paused
        self.is_warm = not retract

    def _pauses(self, state: RunState | None, written: Iterable[Message | Output] = ()) -> bool:
        """Whether the thread has a pause of its own after this commit."""
        if self._is_paused and not self._has_paused:
            return False
        if state is RunState.UNFINISHED and not self._is_paused:
            # Every turn passes through this state, so only a thread with something to lose pays.
            can_expire = self.expiring or any(each.ref.expires_at for each in written)
            return bool(can_expire or self._is_erased_when_idle)
        return state is RunState.WAITING or (self._is_paused and state is not RunState.OVER)

    async def _send(self, write: Operation[T]) -> T:
        """Runs a write. A deleted thread goes on elsewhere, but any other erasure is final."""
        try:
            return await self._bridge.outside_batch(write)
        except Erased:
            if await self.store.conversations.of_thread(self.id) == self.name:
                raise
            raise Stale from None

    async def _write(
        self,
        specs: Sequence[EntrySpec],
        record: Meta,
        retract: Sequence[str],
        number: int,
        state: RunState | None,
    ) -> tuple[list[Message | Output], bool]:
        """Also gives whether the thread is then paused, by anyone."""
        store, name = self.store, self.name
        written: list[Message | Output] = []
        had = self._is_paused and self._has_paused
        is_hosts = self._is_paused and not had
        is_one_write = not (specs or retract) and self._pauses(state) == had
        async with nullcontext() if is_one_write else store.batch():
            for role, value, note, is_output, until in specs:
                meta = {self.MARK: note}
                if is_output:
                    keep = max(until - written[0].at, timedelta()) if until else self._keep
                    output = store.outputs.record(name, value, tool=role, meta=meta, keep=keep)
                    written.append(await output)
                else:
                    written.append(await store.messages.append(name, role, value, meta=meta))
            if retract:
                await store.conversations.retract(name, *retract)
            if (has := self._pauses(state, written)) and not had:
                found = await store.conversations.get(name)  # the host may have, in mid-run
                has = not (is_hosts := bool(found and found.paused))
            written.append(await self._append_record(record, number, has))
            if has != had:
                await (store.conversations.pause if has else store.conversations.resume)(name)
        return written, has or is_hosts

    async def _append_record(self, record: Meta, number: int, paused: bool | None) -> Message:
        """`paused` says that the thread's pause is its own. None leaves that as it was."""
        # The nonce makes an equal record under the same key a Conflict, and not a repeat.
        value = {**record, "nonce": secrets.token_urlsafe(6)}
        note = {"commit": number, **({} if paused is False else {"paused": paused})}
        key, meta = f"{self.MARK}:{number}", {self.MARK: note}
        return await self.store.messages.append(self.name, self.ROLE, value, key=key, meta=meta)

    async def fork_from(self, source: str) -> None:
        """A fork has no keys, so this takes the first, from any writer that found it empty."""

        async def write() -> None:
            async with self.store.batch():
                await self.store.conversations.fork(source, self.name)
                await self._append_record({}, 1, None)

        if (found := await self.store.conversations.get(self.name)) and found.entries:
            raise Conflict(f"Conversation {self.name!r} exists already. Copy to a new id.")
        await self._send(write())

    async def descend_from(self, source: str) -> None:
        """For a fork that its framework copies. It starts as an empty fork of the store's own.

        So it has its source's owner and retention, and the source's erasure names it.
        """
        conversations = self.store.conversations

        async def write() -> None:
            if not (found := await conversations.get(source)):
                return
            with suppress(Conflict):  # the host, or another writer, has made it already
                await conversations.fork(source, self.name, until=0)
            if found.owner and (own := await conversations.get(self.name)) and not own.owner:
                await conversations.update(self.name, owner=found.owner)

        await self._send(write())

    async def erase(self) -> None:
        """Deletes the thread, which may then begin anew with the same owner and retention."""
        await self._bridge.outside_batch(self.store.conversations.delete_thread(self.id))
        await self.refresh()


class Journals(Generic[J]):
    """The journals that were used last. Each use first checks its journal against the store."""

    def __init__(self, kind: type[J], bridge: Bridge, keep: timedelta | None) -> None:
        self._kind, self._bridge = kind, bridge
        self._keep = None if keep is None else check_duration(keep, "keep")
        self._cached = OrderedDict[str, J]()
        self._foreign: dict[int, tuple[int, datetime]] = {}
        self._mutex = threading.Lock()

    async def use(self, id: str, work: Callable[[J], Awaitable[T]], *, read: bool = True) -> T:
        """Runs `work` on the current state, and again if another writer gets in before it.

        Work that ends in a commit can do without the `read`, as the commit checks the state.
        Users of one journal take turns, in order, whatever thread or event loop they are on.
        """
        done = Future[None]()
        done.set_running_or_notify_cancel()  # so that a cancelled waiter cannot cancel it
        with self._mutex:
            journal = self._take(id)
            before, journal.last_user = journal.last_user, done
        try:
            if before and not before.done():
                await self._bridge.wait(before)
            for _ in _tries(id):
                with suppress(Stale):
                    if read or not journal.is_warm:
                        await journal.refresh()
                    return await work(journal)
                read, journal.ahead = True, {}
            raise AssertionError("The last try raises.")
        finally:
            journal.ahead = {}
            if before:
                before.add_done_callback(lambda _: done.set_result(None))
            else:
                done.set_result(None)

    def _take(self, id: str) -> J:
        journal = self._cached.pop(id, None) or self._kind(self._bridge, id, self._keep)
        weight = sum([other.weight for other in self._cached.values()])
        count, unwanted = len(self._cached), []
        for other in self._cached.values():
            if count < _CACHED_THREADS and weight <= _CACHED_BYTES:
                break
            if not other.last_user or other.last_user.done():  # or a thread would have two
                unwanted.append(other.id)
                count, weight = count - 1, weight - other.weight
        for each in unwanted:
            del self._cached[each]
        self._cached[id] = journal
        return journal

    async def last_records(self, prefix: str = "") -> AsyncIterator[Last]:
        """Each thread whose id has the prefix, with its last record."""
        async for page in _with_prefix(self._bridge.store, prefix):
            for last in (await self.last_records_of(page)).values():
                yield last

    async def last_records_of(self, conversations: Iterable[Conversation]) -> dict[str, Last]:
        """By name. A record ends each commit, so only the host's own entries can follow it."""
        store, mark, found = self._bridge.store, self._kind.MARK, dict[str, Last]()

        def is_record(entry: Entry) -> bool:
            return "commit" in (entry.meta or {}).get(mark, ())

        left = [
            each
            for each in conversations
            if thread_of(each.id) and self._foreign.get(each.token) != _state(each)
        ]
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
                async for item in marked_newest_first(store, each.id, mark):
                    if "commit" in item.note:
                        found[each.id] = _last(each, item.at, await value_of(store, item.ref))
                        break
                else:
                    self._note_foreign(each)
        return found

    def _note_foreign(self, conversation: Conversation) -> None:
        """One with no record is read to its start, but not again until it changes."""
        if len(self._foreign) < _FOREIGN:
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
