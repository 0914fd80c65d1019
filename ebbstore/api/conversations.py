"""`store.conversations`"""

import builtins
import inspect
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from copy import deepcopy
from datetime import datetime, timedelta
from functools import partial
from types import EllipsisType
from typing import Literal, TypeVar

from ebbstore.api.bridge import Blocking, Section, blocking, blocking_feed
from ebbstore.application.conversations import changes, fork, turns, visibility
from ebbstore.application.progress import Access, Progress, guarded, silent
from ebbstore.application.queue import submissions
from ebbstore.application.reading import following, history_cache
from ebbstore.application.reading.reader import Load
from ebbstore.application.reading.searching import Search
from ebbstore.application.retention.redacting import Plan
from ebbstore.application.runs import appending
from ebbstore.application.runtime import Feed
from ebbstore.application.values.search import sought
from ebbstore.application.writing.batches import require_no_batch, unit
from ebbstore.domain import checks, generations
from ebbstore.domain import conversation as aggregate
from ebbstore.domain.conversation_events import DEFAULT_HOLD
from ebbstore.domain.errors import InvalidInput
from ebbstore.domain.records import Appended, Change, Conversation, Entry, Hit, NewEntry, Receipt
from ebbstore.domain.refs import Meta
from ebbstore.domain.stream import NotSalvaged
from ebbstore.infrastructure.commit.needs import NOTHING, Needs
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.commit.writer import Command
from ebbstore.projections import conversation_pages as pages

T = TypeVar("T")


def _name(conversation: object) -> str:
    return checks.name(conversation, "conversation")


def _require_plain(function: object, name: str) -> None:
    checks.function(function, name)
    if inspect.iscoroutinefunction(function) or not isinstance(function, Hashable):
        raise InvalidInput(f"{name} must be a plain function: hashable, and not async.")


def _load(load: Load) -> Load:
    if load is not None:
        _require_plain(load, "load")
    return load


class AsyncConversations(Section):
    async def list(
        self,
        *,
        owner: str | None = None,
        order: Literal["started", "recent"] = "started",
        idle_since: datetime | None = None,
        after: Conversation | None = None,
        limit: int = 100,
    ) -> builtins.list[Conversation]:
        """Oldest or most recently active first. With `idle_since`, those idle since then.

        Activity is the last entry, so an `update` moves nothing. An idle conversation has no later
        entry and no live work. The longest idle come first, unless the order is "recent".
        """
        if not isinstance(order, str) or order not in ("started", "recent"):
            raise InvalidInput('order must be "started" or "recent".')
        chosen = checks.optional_name(owner, "owner"), order == "recent"
        since = None if idle_since is None else checks.moment(idle_since, "idle_since")
        if after is not None and not isinstance(after, Conversation):
            raise checks.wrong_type("after", "the last Conversation of the page before", after)
        limit = checks.count(limit, "limit")
        return await self._runtime.read(
            lambda sql: changes.listed(sql, pages.page(sql, *chosen, since, after, limit))
        )

    async def get(self, conversation: str) -> Conversation | None:
        """None before its first write, and after it is erased."""
        return await self._runtime.read(partial(changes.get, name=_name(conversation)))

    async def timeline(
        self,
        conversation: str,
        *,
        after: int | Entry | None = None,
        before: int | Entry | None = None,
        limit: int = 100,
        full: bool = False,
        budget: int | None = 4 * 2**20,
        hidden: bool = False,
    ) -> builtins.list[Entry]:
        """A page of entries, oldest first. `before` alone gives the newest page before it.

        `full` also loads values from sidecars, up to `budget` bytes of them. `hidden` includes the
        retracted entries, among which are a run's signals, tracebacks and hidden steps.
        """
        low, high = (edge.position if isinstance(edge, Entry) else edge for edge in (after, before))
        room = checks.last_position(budget, "budget")
        read = partial(
            self._engine.reader.timeline,
            _name(conversation),
            (checks.position(low, "after", 0), checks.last_position(high, "before")),
            checks.count(limit, "limit"),
            room if checks.flag(full, "full") else -1,
            newest=after is None and before is not None,
            hidden=checks.flag(hidden, "hidden"),
        )
        return await self._runtime.call(read)

    async def fetch(
        self,
        conversation: str,
        entries: Iterable[Entry | str],
        *,
        load: Callable[[Entry], object] | None = None,
    ) -> builtins.list[Entry]:
        """These entries, or those with these ids, as they now stand, retracted or not.

        Each has its value. With `load`, only the sidecars that it chooses are read.
        """
        given = checks.several(entries, "entries", "entries or ids", checks.MAX_FETCHED)
        ids = [e.id if isinstance(e, Entry) else checks.record_id(e, "entry") for e in given]
        fetch = partial(self._engine.reader.fetch, _name(conversation), ids, _load(load))
        return await self._runtime.call(fetch)

    async def latest(
        self,
        conversations: Iterable[Conversation | str],
        *,
        limit: int = 1,
        load: Callable[[Entry], object] | None = None,
    ) -> builtins.list[builtins.list[Entry]]:
        """The last entries of each, oldest first, in one read. `load` is as for `fetch`."""
        given = checks.several(
            conversations, "conversations", "conversations or ids", checks.MAX_FETCHED
        )
        names = [each.id if isinstance(each, Conversation) else _name(each) for each in given]
        latest = partial(
            self._engine.reader.latest, names, checks.count(limit, "limit"), _load(load)
        )
        return await self._runtime.call(latest)

    async def map(
        self,
        conversation: str,
        function: Callable[[Entry], T],
        *,
        load: Callable[[Entry], object] | None = None,
        shared: bool = False,
    ) -> builtins.list[T]:
        """What `function` makes of each entry of the timeline. `load` is as for `fetch`.

        The results are cached: with the same functions, only new and changed entries are read
        again. Each caller gets deep copies, or with `shared` the cached objects, not to be changed.
        """
        _require_plain(function, "function")
        reader, is_shared = self._engine.reader, checks.flag(shared, "shared")
        mapped = partial(history_cache.mapped, reader, _name(conversation), function, _load(load))
        return await self._runtime.call(mapped if is_shared else lambda: deepcopy(mapped()))

    async def search(
        self,
        text: str,
        *,
        owner: str | None = None,
        conversation: str | None = None,
        outputs: bool = False,
        after: Hit | None = None,
        limit: int = 100,
    ) -> builtins.list[Hit]:
        """The messages, questions and answers that have this text in any case, newest first.

        With `outputs`, tools' results too. What is hidden, expired or redacted is not searched, and
        nor are attachments. It keeps no index, so each call reads all that it is asked to search.
        """
        search = Search(self._engine.reader, sought(text), checks.flag(outputs, "outputs"))
        whose = (
            checks.optional_name(owner, "owner"),
            checks.optional_name(conversation, "conversation"),
        )
        if after is not None and not isinstance(after, Hit):
            raise checks.wrong_type("after", "the last Hit of the page before", after)
        before = checks.count(after.cursor, "after.cursor") if after else checks.LARGEST
        page = before, checks.count(limit, "limit")
        return await self._runtime.call_slow(partial(search.hits, *whose, *page))

    def follow(self, conversation: str, *, after: int | Entry | None = None) -> Feed[Change]:
        """Its entries, and then each new or changed one, until it is erased.

        An entry comes again when its state changes, when the tick expires its value, and when it is
        hidden or restored. The conversation need not exist yet. A cursor past the end of the log,
        as after a restore, raises Conflict.
        """
        if isinstance(after, Entry):
            after = after.cursor if isinstance(after, Change) else after.position
        position = checks.position(after, "after", 0)
        return following.ChangeFeed(self._runtime, _name(conversation), position)

    async def append(
        self,
        conversation: str,
        entries: Iterable[NewEntry],
        *,
        retract: Iterable[str] = (),
        restore: Iterable[str] = (),
        if_revision: int | None = None,
    ) -> Appended:
        """Hide and restore some entries and add others, all in one commit, even inside a batch.

        With `if_revision`, it raises Stale unless the conversation still has that revision, which
        is 0 before its first write. Under an attempt that the caller has claimed for this
        conversation, they belong to its turn. In a worker's handler they are fenced too.
        """
        change = appending.Change(
            checks.several(entries, "entries", "NewEntry", checks.MAX_FETCHED),
            checks.several(retract, "retract", "ids", checks.MAX_FETCHED),
            checks.several(restore, "restore", "ids", checks.MAX_FETCHED),
            None if if_revision is None else checks.count(if_revision, "if_revision"),
        )
        return await appending.Append(self._runtime, _name(conversation), change)()

    async def update(
        self,
        conversation: str,
        *,
        owner: str | EllipsisType | None = ...,
        title: str | EllipsisType | None = ...,
        meta: Meta | EllipsisType | None = ...,
    ) -> None:
        """Set those that are given. None removes one.

        `meta` is replaced whole. An owner also reaches the forks and sub-agents' conversations that
        have none, and a sub-agent's conversation changes owner with its parent's.
        """
        given = {
            "owner": owner if owner is ... else checks.optional_name(owner, "owner"),
            "title": title if title is ... else checks.title(title),
            "meta": meta if meta is ... else checks.meta(meta),
        }
        changes = {field: value for field, value in given.items() if value is not ...}
        await self._change(conversation, partial(aggregate.Conversation.update, changes=changes))

    async def take(self, conversation: str, owner: str) -> None:
        """Make sure that it is this owner's, creating it if it is new. Of two who race, one wins.

        Raises Conflict if it has another owner, or has entries and no owner. Call it before you
        let a user read or write an id that they chose. Only the first call writes.
        """
        name, owner = _name(conversation), checks.name(owner, "owner")
        require_no_batch(self._runtime, "`take`")
        needs = Needs(details=[name])
        if not await self._runtime.load(partial(changes.is_owned, name=name, owner=owner), needs):
            keep_idle = self._engine.retention.conversations
            await self._runtime.write(
                lambda tx: changes.take(tx, name, owner, keep_idle), None, needs
            )

    async def retain(self, conversation: str, keep: timedelta | None) -> None:
        """Have the tick erase it once it has been idle this long, or with None never.

        It counts from the last entry or outcome. A fork and a sub-agent's conversation inherit it.
        A pin, a pause or an unsettled submission spares the conversation. If it is due while it has
        a live stream, or a child whose parent is unsettled, it is kept for that long again.
        """
        keep = None if keep is None else checks.duration(keep, "keep", zero=False)
        await self._run(partial(changes.retain, name=_name(conversation), keep=keep))

    async def rewind(self, conversation: str, *, to: str) -> None:
        """Hide a submission, all that it wrote and all later turns, and abort the unsettled.

        Entries of no turn are hidden if they come after it. What those turns retracted or restored
        is put back. A delayed submission takes its turn when it is due. If one has joined an
        earlier turn, that run is aborted too, but its entries stay. `restore` undoes no abort.
        """
        name, id = _name(conversation), checks.record_id(to, "submission")
        await self._run(partial(turns.rewind, name=name, to=id))

    async def retract(self, conversation: str, *ids: str) -> None:
        """Hide entries from the timeline. They stay in the log, and `get` still finds them.

        With a submission or a stream, it hides the copies of its words that a history has.
        """
        name = _name(conversation)
        await self._run(
            lambda tx: visibility.show(tx, name, ids, visible=False),
            visibility.to_show(name, ids),
        )

    async def restore(self, conversation: str, *ids: str) -> None:
        """Show retracted entries again, in their old places."""
        name = _name(conversation)
        await self._run(
            lambda tx: visibility.show(tx, name, ids, visible=True),
            visibility.to_show(name, ids),
        )

    async def annotate(self, conversation: str, id: str, notes: Meta | None) -> None:
        """Replace an entry's `notes`, such as a rating. That is no activity. No model reads it."""
        name, id, notes = _name(conversation), checks.record_id(id, "entry"), checks.meta(notes)
        annotate = partial(changes.annotate, name=name, id=id, notes=notes)
        await self._run(annotate, visibility.to_show(name, [id]))

    async def redact(self, conversation: str, *ids: str) -> Receipt:
        """Remove these entries' content for good, with the copies that their turns made of it.

        Each reads as a placeholder from then on. It rewrites the whole conversation under a fresh
        key. Raises Pinned under a hold, and Conflict while a run may need the content.
        """
        name, engine = _name(conversation), self._engine
        chosen = [checks.record_id(id, "entry") for id in ids]
        if not chosen:
            raise InvalidInput("Give the id of at least one entry to redact.")

        def plan() -> Plan:
            engine.ticks.salvage_all(name)
            return Plan(engine.reader, name, chosen)

        return await self._erase(partial(engine.erasure.redact, plan), silent)

    async def abort(self, conversation: str) -> None:
        """Abort all of the conversation's unsettled submissions."""
        await self._run(partial(submissions.abort_all, name=_name(conversation)))

    async def fork(
        self,
        source: str,
        target: str,
        *,
        until: int | None = None,
        before: str | None = None,
        progress: Progress = silent,
    ) -> None:
        """Copy the settled entries to a new conversation.

        `before` leaves out what a rewind to that submission would hide. `until` is a last position.

        Each entry is copied as it stands now. Raises Conflict if the target exists, NotFound if the
        source does not, and Erased if either was erased.
        """
        before = None if before is None else checks.record_id(before, "submission")
        source, target = checks.name(source, "source"), checks.name(target, "target")
        checks.function(progress, "progress")
        last = checks.last_position(until, "until")
        progress = guarded(progress, self._engine.database, "fork", Access.WRITE)
        salvage = partial(self._engine.ticks.salvage_all, source)
        check = partial(fork.check_source, self._runtime.transactions, source)
        keep_idle = self._engine.retention.conversations

        def command(sources: builtins.list[int], tx: Transaction) -> None:
            fork.fork(tx, source, target, last, before, sources, keep_idle, progress)

        while True:
            with suppress(NotSalvaged):
                async with unit(self._runtime) as work:
                    sources = await self._runtime.call_slow(check)
                    await self._runtime.call_writing(salvage)
                    return await work.run(partial(command, sources))

    async def pin(self, conversation: str, name: str = DEFAULT_HOLD) -> None:
        """Put a legal hold on it: nothing more expires, and it cannot be erased."""
        name = checks.name(name, "name")
        await self._change(conversation, partial(aggregate.Conversation.pin, name=name))

    async def unpin(self, conversation: str, name: str = DEFAULT_HOLD) -> None:
        """Lift the hold of this name. After the last, the original deadlines apply again."""
        name = checks.name(name, "name")
        await self._change(conversation, partial(aggregate.Conversation.unpin, name=name))

    async def pause(self, conversation: str) -> None:
        """Say that a run outside the store, such as a framework's, is unfinished.

        Until `resume`, none of its outputs expires and it is not idle. It still takes writes, and
        can be erased. A fork of all of it is paused too.
        """
        await self._change(conversation, aggregate.Conversation.pause)

    async def resume(self, conversation: str) -> None:
        """End a pause. Each output has as much time left as it had when the pause began."""
        await self._change(conversation, aggregate.Conversation.resume)

    async def erase(
        self, conversation: str, *, idle_since: datetime | None = None, progress: Progress = silent
    ) -> Receipt:
        """Remove all that it holds, for good. With `idle_since`, only if it is still idle.

        Raises NotFound for an id that was never used. Erasing again gives the same position and
        time, with counts of 0, or raises Conflict if a deleted thread of this id has gone on in a
        later conversation, such as `chat~1`.
        """
        since = None if idle_since is None else checks.moment(idle_since, "idle_since")
        name, erasure = _name(conversation), self._engine.erasure
        return await self._erase(partial(erasure.erase, name, since), progress)

    async def of_thread(self, thread: str) -> str:
        """The id of the conversation that holds a framework's thread now, or will hold it.

        That is `chat` at first, and `chat~1` after `delete_thread`. After any other erasure it
        stays the erased one, so that the thread's writes raise Erased.
        """
        thread = generations.check_thread_id(thread, "thread")
        return await self._runtime.read(partial(changes.of_thread, thread=thread))

    async def delete_thread(self, thread: str, *, progress: Progress = silent) -> Receipt | None:
        """Erase a thread's conversation, and let the thread go on with its owner and retention.

        Gives None, and does nothing, if the thread holds nothing.
        """
        thread = generations.check_thread_id(thread, "thread")
        return await self._erase(partial(self._engine.erasure.delete_thread, thread), progress)

    async def erase_owner(
        self, owner: str, *, progress: Progress = silent
    ) -> builtins.list[Receipt]:
        """Erase all of an owner's conversations, or none if one is pinned.

        One transaction closes them all to writes. After a crash, the next writable opening or tick
        erases the rest. A fork that was given to someone else stays. The owner is not barred.
        """
        owner, erasure = checks.name(owner, "owner"), self._engine.erasure
        return await self._erase(partial(erasure.erase_owner, owner), progress)

    async def _erase(self, erase: Callable[[Progress], T], progress: Progress) -> T:
        checks.function(progress, "progress")
        require_no_batch(self._runtime, "An erasure")
        return await self._runtime.maintain(partial(erase, progress))

    async def _change(
        self, conversation: str, command: Callable[[aggregate.Conversation, datetime, str], None]
    ) -> None:
        name, keep_idle = _name(conversation), self._engine.retention.conversations
        await self._run(
            lambda tx: changes.change(tx, name, command, keep_idle), Needs(details=[name])
        )

    async def _run(self, command: Command[object], needs: Needs = NOTHING) -> None:
        async with unit(self._runtime) as work:
            await work.run(command, needs)


class Conversations(Blocking[AsyncConversations]):
    list = blocking(AsyncConversations.list)
    get = blocking(AsyncConversations.get)
    timeline = blocking(AsyncConversations.timeline)
    fetch = blocking(AsyncConversations.fetch)
    latest = blocking(AsyncConversations.latest)
    map = blocking(AsyncConversations.map)
    follow = blocking_feed(AsyncConversations.follow)
    append = blocking(AsyncConversations.append)
    update = blocking(AsyncConversations.update)
    take = blocking(AsyncConversations.take)
    retain = blocking(AsyncConversations.retain)
    rewind = blocking(AsyncConversations.rewind)
    erase_owner = blocking(AsyncConversations.erase_owner)
    retract = blocking(AsyncConversations.retract)
    restore = blocking(AsyncConversations.restore)
    search = blocking(AsyncConversations.search)
    annotate = blocking(AsyncConversations.annotate)
    redact = blocking(AsyncConversations.redact)
    abort = blocking(AsyncConversations.abort)
    fork = blocking(AsyncConversations.fork)
    pin = blocking(AsyncConversations.pin)
    unpin = blocking(AsyncConversations.unpin)
    pause = blocking(AsyncConversations.pause)
    resume = blocking(AsyncConversations.resume)
    erase = blocking(AsyncConversations.erase)
    of_thread = blocking(AsyncConversations.of_thread)
    delete_thread = blocking(AsyncConversations.delete_thread)
