"""What a framework's model reads of a conversation, kept in memory and in step with the store."""

import marshal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar
from weakref import WeakValueDictionary

from ebbstore.api.attempt import AsyncAttempt
from ebbstore.application.runs.appending import Append, Change, current_author
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.errors import Conflict, Erased, NotFound, Stale
from ebbstore.domain.generations import thread_of
from ebbstore.domain.records import Appended, Entry, NewEntry, amend
from ebbstore.domain.refs import ValueExpired
from ebbstore.domain.text import compact_json, from_json
from ebbstore.infrastructure.commit.needs import Needs
from ebbstore.toolkit.bridge import Bridge, Operation
from ebbstore.toolkit.entries import newest_first, no_sidecars, value_of

T = TypeVar("T")
H = TypeVar("H", bound="History")

_TRIES = 4096  # each is lost to another writer's commit
_ENTRY_BYTES = 2000  # about what an entry takes in memory, beside its text
_VERSION = attrgetter("id", "redacted")
_NEVER = datetime.max.replace(tzinfo=UTC)
_in_use = WeakValueDictionary[Hashable, Any]()  # so that no conversation has two at once


class Stored(Protocol):
    """An entry, or what an adapter has kept of one."""

    @property
    def id(self) -> str: ...
    @property
    def ref(self) -> Any: ...


class History:
    """The shown entries of one conversation whose meta has MARK. Get one from `Histories.use`.

    A subclass folds them into its framework's shapes, in `reset` and `add`. With IS_THREAD, `id` is
    a thread's, which goes on in another conversation once it has been deleted.
    """

    MARK: ClassVar[str]
    IS_THREAD: ClassVar[bool] = False

    def __init__(self, bridge: Bridge, id: str) -> None:
        self.id, self.store, self.bridge = id, bridge.store, bridge
        self.name = id if not self.IS_THREAD or thread_of(id) == id else ""  # until `check` knows
        self.conversation = Conversation(self.name)  # as of the last `check` or write
        self.last_user: Future[None] | None = None
        self._loaded: object = None  # the state of the conversation that `entries` are of
        self._due = _NEVER  # when the next value may expire
        self.is_reviewed = False  # for turns that were stopped
        self.timeline: Sequence[Entry] = ()  # all that showed at the last `load`
        self._expired: set[str] = set()
        self.expiring: set[str] = set()  # outputs that have a deadline, and have not expired
        self.reset()

    def reset(self) -> None:
        """Forget all entries."""
        self.entries: list[Entry] = []
        self._values: dict[str, tuple[bool, Any]] = {}  # of sidecars, with whether it is JSON
        self.weight = 16 * _ENTRY_BYTES  # its bytes in memory, roughly

    def add(self, entry: Entry) -> None:
        """Take in the next entry. Others share it, so change no part of it."""

    def owns(self, entry: Entry) -> bool:
        return entry.meta is not None and self.MARK in entry.meta

    @property
    def wanted(self) -> Callable[[Entry], object]:
        """Chooses the entries that come with their sidecars. It must be the same each time."""
        return no_sidecars

    @property
    def is_loaded(self) -> bool:
        """Whether `entries` are those of the conversation as it was last seen."""
        if self._loaded != _state(self.conversation):
            return False
        return self._due is _NEVER or self.store._engine.now() < self._due

    @property
    def is_in_a_turn(self) -> bool:
        """Whether the caller works on a submission of this conversation."""
        return current_author(self.name) is not None

    async def check(self) -> None:
        """Learn how the conversation stands, in one small read."""
        name = self.name
        found = await self._conversation(name) if name else None
        if self.IS_THREAD and (not found or found.erased or not (found.token or name == self.id)):
            self.name = await self.store.conversations.of_thread(self.id)
        self.conversation = found if found and name == self.name else await self._conversation()

    async def _conversation(self, name: str = "") -> Conversation:
        name = name or self.name
        return await self.store._runtime.load(lambda it: it.conversation(name), Needs([name]))

    async def load(self) -> None:
        """Bring `entries` up to the last `check`, or further. It reads only what has changed."""
        if self.is_loaded:
            return
        state, self._loaded = _state(self.conversation), None
        load = _with_stand_ins(self.wanted)
        shown = await self.store.conversations.map(self.name, _imported, load=load, shared=True)
        own, known = [entry for entry in shown if self.owns(entry)], len(self.entries)
        if list(map(_VERSION, own[:known])) != list(map(_VERSION, self.entries)):
            self.reset()
        self.timeline, self.is_reviewed, known = shown, False, len(self.entries)
        self._expired, self.expiring, self._due = set(), set(), _NEVER
        self.entries = own[:known]
        for entry in own:
            self._note_deadline(entry)
        self._take(own[known:])
        self._loaded = state

    def _note_deadline(self, entry: Entry) -> None:
        if entry.expired:
            self._expired.add(entry.id)
            self._values.pop(entry.id, None)
        elif entry.ref and entry.ref.expires_at:  # a hold can only move it later
            self.expiring.add(entry.id)
            self._due = min(self._due, entry.expires_at or entry.ref.expires_at)

    def _take(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            ref: Any = entry.ref
            self.weight += _ENTRY_BYTES + (len(ref.preview) if entry.value is None else ref.size)
            self.entries.append(entry)
            self.add(entry)

    async def newest_first(self, size: int = 16, after: int = 0) -> AsyncIterator[Entry]:
        """Its entries after a position: from memory if it is loaded, and else a page at a time."""
        if self.is_loaded:
            for entry in reversed(self.entries):
                if entry.position <= after:
                    return
                yield entry
        else:
            async for entry in newest_first(self.store, self.name, size, after=after):
                if self.owns(entry):
                    yield entry

    async def read_ahead(self, entries: Iterable[Stored]) -> None:
        """Fetch sidecars together, for `read` to hand out. What is missing, it meets by itself."""
        ids = {each.id for each in entries if each.ref.truncated}
        if ids := ids - self._values.keys() - self._expired:
            with suppress(NotFound):
                for entry in await self.store.conversations.fetch(self.name, ids):
                    self._keep(entry, entry.value)

    async def read(self, entry: Stored) -> Any:
        """Its value, as a new object. Raises ValueExpired."""
        if entry.id in self._expired:
            raise ValueExpired(entry.ref)
        if kept := self._values.get(entry.id):
            return marshal.loads(kept[1]) if kept[0] else kept[1]
        try:
            value = await value_of(self.store, entry.ref)
        except ValueExpired:
            self._keep(entry, None)
            raise
        except NotFound:
            if await self.store.conversations.get(self.name):
                raise
            raise Stale(f"Conversation {self.name!r} was erased.") from None
        if entry.ref.truncated:
            self._keep(entry, value)
        return value

    def _keep(self, entry: Stored, value: Any) -> None:
        if value is None:
            self._expired.add(entry.id)
            self.expiring.discard(entry.id)
        else:
            # Faster than parsing JSON, and exact for NaN, huge integers and lone surrogates.
            is_json = entry.ref.kind == "json"
            self._values[entry.id] = is_json, marshal.dumps(value) if is_json else value
            self.weight += entry.ref.size

    async def deadlines(self, entries: Iterable[Stored]) -> dict[str, datetime | None]:
        """By id, the deadline that a copy inherits. A copy of what is held counts its own."""
        ids = [each.id for each in entries if each.ref.expires_at]
        try:
            fetch = self.store.conversations.fetch
            found = await fetch(self.name, ids, load=no_sidecars) if ids else []
        except NotFound:
            raise Stale(f"Conversation {self.name!r} was erased.") from None
        return {entry.id: entry.at if entry.expired else entry.expires_at for entry in found}

    async def append(
        self,
        entries: Sequence[NewEntry] = (),
        *,
        retract: Sequence[str] = (),
        restore: Sequence[str] = (),
        if_unchanged: bool = True,
        paused: bool | None = None,
        attempt: AsyncAttempt | None = None,
        unsigned: frozenset[str] = frozenset(),
    ) -> Sequence[Entry]:
        """Write all or nothing. `paused` begins or ends the conversation's pause too.

        If it has changed since the last `check`, this raises Stale, and `use` runs its work again.
        With `attempt` the write is fenced. Rewinding that turn undoes it, but for `unsigned` ids.
        """
        revision = self.conversation.revision if if_unchanged else None
        change = Change(entries, retract, restore, revision, paused, None, unsigned)
        write = Append(self.store._runtime, self.name, change, attempt._fence if attempt else None)
        try:
            appended = await self.writing(write())
        except BaseException:
            self._loaded = None  # it may have committed
            raise
        return self.notice(change, appended)

    def notice(self, change: Change, appended: Appended) -> Sequence[Entry]:
        """Follow a write of this process without reading it back, unless another came between."""
        before, gone = self.conversation, set(change.retract)
        kept = [entry for entry in self.entries if entry.id not in gone] if gone else self.entries
        is_whole = len(kept) + len(gone) == len(self.entries) and not change.restore
        if not (is_whole and self.is_loaded and appended.before == before.revision):
            self._loaded = None
            return appended.entries
        last = self.entries[-1].position if self.entries else 0  # a key may repeat an older one
        paused = before.paused if change.paused is None else change.paused
        self.conversation = amend(before, revision=appended.revision, paused=paused)
        self._loaded = None
        if gone:
            self.reset()
            self.expiring -= gone
            self._take(kept)
        for entry, new in zip(appended.entries, change.entries, strict=True):
            if self.owns(entry) and not entry.retracted and entry.position > last:
                if entry.value is None and self.wanted(entry):
                    if not isinstance(value := new.value, str | dict | list):
                        return appended.entries  # a file, which only the store has now
                    copy = value if isinstance(value, str) else from_json(compact_json(value))
                    entry = amend(entry, value=copy)
                self._note_deadline(entry)
                self._take([entry])
        self._loaded = _state(self.conversation)
        return appended.entries

    async def writing(self, write: Operation[T]) -> T:
        """A deleted thread goes on elsewhere, but any other erasure is final."""
        try:
            return await write
        except Erased:
            if self.IS_THREAD and await self.store.conversations.of_thread(self.id) != self.name:
                raise Stale(f"Thread {self.id!r} was deleted.") from None
            raise

    async def fork_from(self, source: str) -> None:
        """Make it a copy of another conversation. Raises Conflict unless it is new."""
        if self.conversation.entries:
            raise Conflict(f"Conversation {self.name!r} exists already. Copy to a new id.")
        fork = self.store.conversations.fork(source, self.name)
        await self.writing(self.bridge.outside_batch(fork))

    async def descend_from(self, source: str) -> None:
        """For a fork that its framework copies. It starts as an empty fork of the store's own.

        So it has its source's owner and retention, and the source's erasure names it.
        """
        conversations, before = self.store.conversations, len(self.entries)

        async def write() -> None:
            if not (found := await conversations.get(source)):
                return
            with suppress(Conflict):  # the host, or another writer, has made it already
                await conversations.fork(source, self.name, until=0)
            if found.owner and (own := await conversations.get(self.name)) and not own.owner:
                await conversations.update(self.name, owner=found.owner)

        await self.writing(self.bridge.outside_batch(write()))
        await self.check()
        await self.load()
        if len(self.entries) != before:
            raise Stale(f"Another writer has begun {self.id!r}.")

    async def erase(self) -> None:
        """Erase it for good. A thread may then begin anew, with the same owner and retention."""
        conversations = self.store.conversations
        erase = conversations.delete_thread if self.IS_THREAD else conversations.erase
        await self.bridge.outside_batch(erase(self.id))
        await self.check()
        await self.load()


def _state(conversation: Conversation) -> object:
    return conversation.id, conversation.erased, conversation.revision


@cache
def _with_stand_ins(wanted: Callable[[Entry], object]) -> Callable[[Entry], object]:
    return lambda entry: wanted(entry) or "preview_only" in (entry.meta or {})


def _imported(entry: Entry) -> Entry:
    """An import by 0.2.0 left a notice for what had expired. It reads as expired still."""
    left: Any = entry.value
    if entry.meta and "preview_only" in entry.meta and isinstance(left, dict) and "sha256" in left:
        names = "kind", "media_type", "name", "size", "sha256", "preview"
        ref = amend(entry.ref, truncated=True, **{name: left[name] for name in names})
        return amend(entry, ref=ref, value=None, expired=True)
    return entry


class Histories(Generic[H]):
    """A store's histories of one kind. `make` gives a new one, from a bridge and an id.

    They are cached with the store, and an erasure clears them. All with an equal `make` share them.
    """

    _mutex = threading.Lock()

    def __init__(self, bridge: Bridge, make: Callable[[Bridge, str], H]) -> None:
        self.bridge, self._make = bridge, make

    async def use(
        self,
        id: str,
        work: Callable[[H], Awaitable[T]],
        *,
        read: Literal["all", "revision", "if new", "nothing"] = "all",
    ) -> T:
        """Run `work` on the current history, and again each time that it raises Stale.

        Work that ends in an `append` may read only "if new", since that checks the revision. Users
        of one history take turns, in order, whatever thread or event loop they are on.
        """
        caches = self.bridge.store._engine.database.keyring.caches
        key, done = (caches, self._make, id), Future[None]()
        done.set_running_or_notify_cancel()  # so that a cancelled waiter cannot cancel it
        with self._mutex:
            clearings, history = caches.clearings, caches.threads.get(key)
            if history is None and not _is_busy(history := _in_use.get(key)):
                history = _in_use[key] = self._make(self.bridge, id)
            assert history
            before, history.last_user = history.last_user, done
        try:
            if before and not before.done():
                await self.bridge.wait(before)
            for tries in range(_TRIES):
                with suppress(Stale):
                    is_new = read == "if new" and not history.is_loaded
                    if tries or is_new or read in ("all", "revision"):
                        await history.check()
                    if read in ("all", "if new"):
                        await history.load()
                    return await work(history)
            raise Conflict(
                f"{id!r} changed during each of {_TRIES} tries to use it. "
                "Try again, with fewer writers at once."
            )
        finally:
            if clearings == caches.clearings:
                caches.threads.put(key, history, history.weight)
            if before:
                before.add_done_callback(lambda _: done.set_result(None))
            else:
                done.set_result(None)


def _is_busy(history: History | None) -> bool:
    return bool(history and history.last_user and not history.last_user.done())
