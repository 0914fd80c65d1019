"""Store and AsyncStore."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import datetime
from functools import partial
from typing import Any, ClassVar, Self
from weakref import WeakSet

from eventsourcing.persistence import Tracking
from eventsourcing.projection import ApplicationSubscription, Projection

from ebbstore.api.audit import AsyncAudit, Audit
from ebbstore.api.bridge import BlockingContext, Opening, blocking, finish
from ebbstore.api.conversations import AsyncConversations, Conversations
from ebbstore.api.messages import AsyncMessages, Messages
from ebbstore.api.outputs import AsyncOutputs, Outputs
from ebbstore.api.queues import AsyncQueues, Queues
from ebbstore.api.schedules import AsyncSchedules, Schedules
from ebbstore.api.streams import AsyncStreams, Streams
from ebbstore.api.submissions import AsyncSubmissions, Submissions
from ebbstore.api.values import AsyncValues, Values
from ebbstore.application.conversations import usage
from ebbstore.application.engine import Engine, new_backup, new_store
from ebbstore.application.maintenance.compact import compact
from ebbstore.application.maintenance.copy import copy
from ebbstore.application.maintenance.rekey import rekey
from ebbstore.application.progress import Access, Progress, guarded, silent
from ebbstore.application.reading.read_models import (
    AsyncProjectionRun,
    known_topics,
    start_run,
)
from ebbstore.application.reading.replay import LiveLog
from ebbstore.application.runtime import AsyncRuntime, Runtime
from ebbstore.application.writing.batches import Batch, BlockingBatch, open_batch, require_no_batch
from ebbstore.domain import checks
from ebbstore.domain.event import Event
from ebbstore.domain.policies import Limits, Retention
from ebbstore.domain.records import Stats, TickReport
from ebbstore.domain.usage import Usage
from ebbstore.infrastructure.eventlog.log import Logged

_stores = WeakSet["AsyncStore"]()
_inherited: list[Engine] = []  # freeing the parent's connections would end them for it too


def _after_fork() -> None:
    for store in list(_stores):
        store._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class ProjectionRun(BlockingContext[AsyncProjectionRun]):
    """A projection at work in a thread of its own. Leaving its block stops it."""

    wait = blocking(AsyncProjectionRun.wait)
    run_forever = blocking(AsyncProjectionRun.run_forever)
    stop = blocking(AsyncProjectionRun.stop)


class AsyncStore:
    """The store for asyncio. It opens when its block is entered, or else on first use.

    If opening fails, the next call tries again. Entering the block of a closed store opens it anew,
    but the attempts, writers and iterators from before stay closed. An iterator raises for a
    missing or expired record at its first step. Up to 32 files that are given as values are read at
    once, and more wait their turn.
    """

    _runtime_type: ClassVar[type[Runtime]] = AsyncRuntime

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        values: str | None = None,
        retention: Retention = Retention(),
        limits: Limits = Limits(),
        clock: Callable[[], datetime] | None = None,
        scheduler: bool = True,
        read_only: bool = False,
        key: bytes | None = None,
        progress: Progress = silent,
    ) -> None:
        if not isinstance(retention, Retention):
            raise checks.wrong_type("retention", "a Retention", retention)
        if not isinstance(limits, Limits):
            raise checks.wrong_type("limits", "a Limits", limits)
        if clock is not None:
            checks.function(clock, "clock")
        checks.flag(scheduler, "scheduler")
        checks.flag(read_only, "read_only")
        self._key, progress = checks.key(key), checks.function(progress, "progress")
        options = values, retention, limits, clock, scheduler, read_only
        engine = Engine(url, *options, self._key, progress)
        # A relative path means what it meant at first, whatever the working folder is later.
        self._new_engine = partial(Engine, getattr(engine.database, "path", url), *options)
        self._assemble(engine)
        _stores.add(self)

    def _after_fork(self) -> None:
        """A child gets connections and threads of its own, at its first call."""
        if self._runtime.transactions.inherited and not self._runtime.transactions.closed:
            outer = self._runtime.store
            _inherited.append(self._engine)
            self._assemble(self._new_engine(self._key, silent))
            if outer is not self:
                outer._assemble()

    def _assemble(self, engine: Engine) -> None:
        self._engine = engine
        self._runtime = runtime = self._runtime_type(self._engine)
        runtime.store = self
        self.name = self._engine.database.name  # for messages: it never holds a password
        self.retention = self._engine.retention
        self.values = AsyncValues(runtime, engine)
        self.outputs = AsyncOutputs(runtime, engine)
        self.messages = AsyncMessages(runtime, engine)
        self.conversations = AsyncConversations(runtime, engine)
        self.submissions = AsyncSubmissions(runtime, engine)
        self.queues = AsyncQueues(runtime, engine)
        self.schedules = AsyncSchedules(runtime, engine)
        self.streams = AsyncStreams(runtime, engine)
        self.audit = AsyncAudit(runtime, engine)

    def batch(self) -> AbstractAsyncContextManager[object, None]:
        """The writes of the block, and of tasks started in it, commit together, or not at all.

        When the block ends, the commit waits for a task's write that is under way, and a nested
        batch that is still open commits by itself later, as do a task's later writes. After a
        rollback, all of those raise Conflict. A worker's handlers never join a batch.
        """
        return open_batch(self._runtime) or Batch(self._runtime)

    async def tick(self) -> TickReport:
        """Do one bounded batch of due expiry and of merging. `more` says whether to call again.

        It also runs schedules, erases idle conversations, removes the parts of uploads whose writer
        died, and gives a SQLite file's free pages back. It merges about 4 MiB at most. If it meets
        damage, it does the rest of its batch and then raises StoreCorrupt.
        """
        self._runtime.transactions.require_writable()
        return await self._runtime.call_slow(self._engine.ticks.tick, Access.WRITE)

    async def next_due(self) -> datetime | None:
        """When `tick` next has work, which may be in the past."""
        return await self._runtime.call(self._engine.ticks.next_due)

    async def stats(self) -> Stats:
        """Counts and sizes."""
        return await self._runtime.call(self._engine.stats)

    async def usage(
        self,
        *,
        owner: str | None = None,
        conversation: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Usage]:
        """The calls and tokens of each model, from `since` and before `until`.

        An erased conversation's still count for its owner, until `erase_owner`.
        """
        whose = (
            checks.optional_name(owner, "owner"),
            checks.optional_name(conversation, "conversation"),
        )
        start = None if since is None else checks.moment(since, "since")
        end = None if until is None else checks.moment(until, "until")
        return await self._runtime.read(lambda sql: usage.sums(sql, *whose, start, end))

    async def backup(self, path: str | os.PathLike[str], *, progress: Progress = silent) -> None:
        """Copy the live store, with its values, to a new SQLite file.

        Only its owner can read the file. Damage to the log, a value or a chunk stops the backup. On
        Linux a killed backup leaves nothing. Where files cannot be nameless, as on macOS and NFS,
        it leaves a hidden folder, which the next backup there removes, as does an erasure in a
        SQLite store there.
        """
        checks.function(progress, "progress")
        target = new_backup(path), None
        await self._runtime.call_slow(
            partial(copy, self._engine.values, *target, "backup", progress)
        )

    async def copy(
        self,
        url: str | os.PathLike[str],
        *,
        values: str | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Copy the live store to a new one, which `Store(url, values=values)` then opens.

        Raises Conflict if the file exists or the schema has a table. Unready submissions stay so
        until a worker or `reconcile` takes them up, and live streams are interrupted in time. In
        PostgreSQL the copy is one transaction: until it ends, whoever opens the new store waits,
        and an erasure in another store on that server is pending.
        """
        report = silent if progress is None else checks.function(progress, "progress")
        target = new_store(url, values)
        await self._runtime.call_slow(partial(copy, self._engine.values, *target, "copy", report))

    async def compact(self, *, progress: Progress = silent) -> None:
        """Rewrite the whole store. Writers wait until it is done."""
        checks.function(progress, "progress")
        self._runtime.transactions.require_writable()
        await self._runtime.maintain(
            partial(compact, self._runtime.transactions, self._engine.uploads, progress)
        )

    async def rekey(self, key: bytes | None, *, progress: Progress = silent) -> None:
        """Set, change or remove the key. Other users of the store must then open it anew.

        Each conversation then gets a fresh key too. If that is cut short, a tick finishes it.
        """
        engine, new = self._engine, checks.key(key)
        progress = guarded(
            checks.function(progress, "progress"), engine.database, "rekey", Access.READ
        )
        require_no_batch(self._runtime, "A rekey")
        engine.transactions.require_writable()
        parts = engine.transactions, engine.erasure, engine.old_objects
        remember = partial(setattr, self, "_key", new)  # for the next time that it is entered
        await self._runtime.maintain(partial(rekey, *parts, new, progress, remember))

    async def adopt(self, *, progress: Progress = silent) -> None:
        """Make this copy of the database the original: the only one that deletes objects.

        It also encrypts the objects that release 0.1.0 uploaded, and deletes the plain ones.
        """
        checks.function(progress, "progress")
        self._runtime.transactions.require_writable()
        await self._runtime.call_slow(partial(self._engine.adopt, progress), Access.WRITE)

    def subscribe(
        self, *, after: int | None = None, topics: Sequence[str] = ()
    ) -> LiveLog[tuple[Event, Tracking]]:
        """Events with their positions, past and then live."""

        def convert(row: Logged) -> tuple[Event, Tracking]:
            return row.decode(), Tracking(self._runtime.transactions.application.name, row.position)

        position = checks.position(after, "after", 0)
        return LiveLog(self._runtime, position, known_topics(topics), convert)

    def project(self, projection: Projection[Any]) -> Opening[AsyncProjectionRun]:
        """Run an `eventsourcing` projection, from the position that its view has recorded."""
        return Opening(start_run(self._runtime, projection))

    async def close(self) -> None:
        """Flush open streams and stop the threads. Closing twice is fine."""
        await self._runtime.close()

    async def __aenter__(self) -> Self:
        if self._runtime.transactions.closed:  # a module's store meets each lifespan of its app
            self._assemble(self._new_engine(self._key, silent))
        await self._runtime.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<AsyncStore {self.name}>"


class _Unsuspending(AsyncStore):
    _runtime_type = Runtime

    async def __aenter__(self) -> Self:
        self._runtime.transactions.require_open()
        return self


class Store(BlockingContext[AsyncStore]):
    """An ebbstore in a file or in PostgreSQL. Safe across threads and processes."""

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        values: str | None = None,
        retention: Retention = Retention(),
        limits: Limits = Limits(),
        clock: Callable[[], datetime] | None = None,
        scheduler: bool = True,
        read_only: bool = False,
        key: bytes | None = None,
        progress: Progress = silent,
    ) -> None:
        inner = _Unsuspending(
            url,
            values=values,
            retention=retention,
            limits=limits,
            clock=clock,
            scheduler=scheduler,
            read_only=read_only,
            key=key,
            progress=progress,
        )
        super().__init__(inner)
        finish(inner._runtime.open())
        self._assemble()

    def _assemble(self) -> None:
        inner = self._inner
        self._twin: AsyncStore | None = None
        self.name, inner._runtime.store = inner.name, self
        self.retention = inner.retention
        self.values = Values(inner.values)
        self.outputs = Outputs(inner.outputs)
        self.messages = Messages(inner.messages)
        self.conversations = Conversations(inner.conversations)
        self.submissions = Submissions(inner.submissions)
        self.queues = Queues(inner.queues)
        self.schedules = Schedules(inner.schedules)
        self.streams = Streams(inner.streams)
        self.audit = Audit(inner.audit)

    def _for_a_loop(self) -> AsyncStore:
        """The same open store, for work that has to wait for several things at once."""
        if not (twin := self._twin):
            (twin := object.__new__(AsyncStore))._assemble(self._inner._engine)
        self._twin = twin
        return twin

    tick = blocking(AsyncStore.tick)
    next_due = blocking(AsyncStore.next_due)
    stats = blocking(AsyncStore.stats)
    usage = blocking(AsyncStore.usage)
    backup = blocking(AsyncStore.backup)
    copy = blocking(AsyncStore.copy)
    compact = blocking(AsyncStore.compact)
    rekey = blocking(AsyncStore.rekey)
    adopt = blocking(AsyncStore.adopt)
    close = blocking(AsyncStore.close)

    def batch(self) -> AbstractContextManager[object, None]:
        """The writes of the block, and of tasks started in it, commit together, or not at all."""
        return BlockingBatch(open_batch(self._inner._runtime) or Batch(self._inner._runtime))

    def subscribe(
        self, *, after: int | None = None, topics: Sequence[str] = ()
    ) -> ApplicationSubscription[str]:
        """Events with their positions, past and then live."""
        transactions = self._inner._runtime.transactions
        transactions.require_open()
        position = checks.position(after, "after", 0)
        return ApplicationSubscription(transactions.application, position, known_topics(topics))

    def project(self, projection: Projection[Any]) -> ProjectionRun:
        """Run an `eventsourcing` projection, from the position that its view has recorded."""
        return ProjectionRun(finish(self._inner.project(projection)))

    def __repr__(self) -> str:
        return f"<Store {self.name}>"
