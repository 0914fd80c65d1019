"""`store.audit`"""

from functools import partial

from ebbstore.api.bridge import Blocking, Section, blocking, blocking_feed
from ebbstore.application.maintenance import verify
from ebbstore.application.maintenance.rebuild import rebuild_views
from ebbstore.application.progress import Access, Progress, guarded, silent
from ebbstore.application.reading import replay
from ebbstore.application.reading.replay import LiveLog
from ebbstore.application.runtime import Feed
from ebbstore.domain import checks
from ebbstore.domain.records import ConversationState, LogEntry, Verification
from ebbstore.infrastructure.eventlog.log import last_position


def _after(after: int | LogEntry | None) -> int | LogEntry:
    return after if isinstance(after, LogEntry) else checks.position(after, "after", 0)


class AsyncAudit(Section):
    def replay(
        self,
        conversation: str | None = None,
        *,
        after: int | LogEntry | None = None,
        until: int | None = None,
    ) -> Feed[LogEntry]:
        """The events after position `after`, up to and with `until`. Loads no sidecar."""
        name = checks.optional_name(conversation, "conversation")
        return replay.Replay(
            self._runtime, name, _after(after), checks.last_position(until, "until")
        )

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
            self._engine.past_states.at,
            checks.name(conversation, "conversation"),
            checks.count(position, "position"),
            checks.position(after, "after", 0),
            checks.last_position(limit, "limit"),
        )
        return await self._runtime.call_slow(read)

    async def verify(self, seal: str | None = None, *, progress: Progress = silent) -> Verification:
        """Check the chain, the views and the values, and that the log still holds an old seal.

        A fault in the chain itself has the first of the 26 positions that share its row. A read
        transaction is held while the file is checked, and another while the views are compared.
        """
        checks.function(progress, "progress")
        return await self._runtime.call_slow(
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
