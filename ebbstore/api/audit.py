"""`store.audit`"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from ebbstore.api.bridge import Blocking, Feed, Section, blocking, blocking_feed
from ebbstore.application.maintenance import verify
from ebbstore.application.maintenance.rebuild import rebuild_views
from ebbstore.application.progress import Access, Progress, guarded, silent
from ebbstore.application.reading import replay
from ebbstore.application.reading.past_states import PastStates
from ebbstore.application.runtime import Runtime
from ebbstore.domain import checks
from ebbstore.domain.records import ConversationState, LogEntry, Verification
from ebbstore.infrastructure.eventlog.log import Logged, last_position
from ebbstore.infrastructure.eventlog.tail import Tail

T = TypeVar("T")


def _after(after: int | LogEntry | None) -> int | LogEntry:
    return after if isinstance(after, LogEntry) else checks.position(after, "after", 0)


class _Past(Feed[LogEntry]):
    def __init__(self, runtime: Runtime, replay: replay.Replay) -> None:
        self._runtime = runtime
        self._replay = replay

    async def next_page(self) -> Iterator[LogEntry] | None:
        rows = await self._runtime.read(self._replay.page)
        if not rows:
            return None
        self._replay.after = rows[-1].position
        return map(replay.log_entry, rows)


class LiveLog(Feed[T]):
    """The log and then what is added to it, until `stop` is called or the store is closed."""

    def __init__(
        self,
        runtime: Runtime,
        after: int | LogEntry,
        topics: Sequence[str],
        convert: Callable[[Logged], T],
    ) -> None:
        self._runtime = runtime
        self._tail = Tail(runtime.transactions, partial(replay.resume, after=after), topics)
        self._convert = convert

    async def next_page(self) -> Iterator[T] | None:
        rows = await self._tail.next_rows(self._runtime.read, self._runtime.wait)
        return map(self._convert, rows) if rows else None

    def stop(self) -> None:
        self._page = iter(())
        self._tail.stop()

    async def __aenter__(self) -> "LiveLog[T]":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()


class AsyncAudit(Section):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._states = PastStates(runtime.transactions)

    def replay(
        self,
        conversation: str | None = None,
        *,
        after: int | LogEntry | None = None,
        until: int | None = None,
    ) -> Feed[LogEntry]:
        """The events after position `after`, up to and with `until`. Loads no sidecar."""
        name = checks.optional_name(conversation, "conversation")
        replay = replay.Replay(name, _after(after), checks.last_position(until, "until"))
        return _Past(self._runtime, replay)

    def follow(self, *, after: int | LogEntry | None = None) -> LiveLog[LogEntry]:
        """Like `replay`, and then live, until the store is closed."""
        return LiveLog(self._runtime, _after(after), (), replay.log_entry)

    async def position(self) -> int:
        """The position of the log's last event, or 0."""
        return await self._runtime.read(last_position)

    async def history(self, id: str, *, newest: bool = False, limit: int = 100) -> list[LogEntry]:
        """The first or the newest events of one entry, oldest first. Loads no sidecar."""
        chosen = checks.record_id(id, "entry"), checks.flag(newest, "newest")
        limit = checks.count(limit, "limit")
        return await self._runtime.read(lambda sql: replay.of_entry(sql, *chosen, limit))

    async def state_at(
        self,
        conversation: str,
        position: int,
        *,
        after: int | None = None,
        limit: int | None = None,
    ) -> ConversationState:
        """The conversation's records as they stood just after this position, all or a page.

        The records include retracted ones. To bound memory, give a `limit` of entries, and pass
        `more_after` as `after`. A stream that had not ended has a `chunk_count` of 0.
        """
        read = partial(
            self._states.at,
            checks.name(conversation, "conversation"),
            checks.count(position, "position"),
            checks.position(after, "after", 0),
            checks.last_position(limit, "limit"),
        )
        return await self._runtime.call(read)

    async def verify(self, seal: str | None = None, *, progress: Progress = silent) -> Verification:
        """Check the chain, the views and the values, and that the log still holds an old seal.

        A fault in the chain itself has the first of the 26 positions that share its row. A read
        transaction is held while the file is checked, and another while the views are compared.
        """
        checks.function(progress, "progress")
        return await self._runtime.call(
            partial(verify.verify, self._engine.values, self._engine.uploads, seal, progress)
        )

    async def rebuild(self, *, progress: Progress = silent) -> None:
        """Make every view anew from the log. Writers wait until it is done."""
        checks.function(progress, "progress")
        progress = guarded(progress, self._engine.database, "rebuild", Access.READ)
        await self._runtime.maintain(
            partial(self._runtime.transactions.maintain, partial(rebuild_views, progress=progress))
        )


class Audit(Blocking[AsyncAudit]):
    replay = blocking_feed(AsyncAudit.replay)
    follow = blocking_feed(AsyncAudit.follow)
    position = blocking(AsyncAudit.position)
    history = blocking(AsyncAudit.history)
    state_at = blocking(AsyncAudit.state_at)
    verify = blocking(AsyncAudit.verify)
    rebuild = blocking(AsyncAudit.rebuild)
