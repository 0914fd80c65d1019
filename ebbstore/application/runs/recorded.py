"""What a run had recorded when it was claimed, read in pages so that its replay reads nothing."""

from functools import partial
from typing import TypeVar

from ebbstore.application.queue import submissions
from ebbstore.application.runtime import Runtime
from ebbstore.application.values.reading import PAGE, Owned
from ebbstore.domain.entry import Mark, Marking, Written
from ebbstore.domain.errors import EbbstoreError
from ebbstore.domain.refs import is_inline
from ebbstore.domain.submission import Fence, Submission
from ebbstore.domain.submission_events import (
    SubmissionSpawned,
    SubmissionStepStarted,
    SubmissionWaitElapsed,
)
from ebbstore.infrastructure.commit.needs import Needs
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.threads.signal import Signal
from ebbstore.projections.view import Row

T = TypeVar("T")
_KEPT = Written, SubmissionSpawned, SubmissionWaitElapsed, SubmissionStepStarted


class Recorded:
    """It has only what no other writer can change. For a signal it lacks, ask the store."""

    def __init__(self, runtime: Runtime, fence: Fence) -> None:
        self._runtime, self._fence = runtime, fence
        self._events: dict[Mark, Marking] = {}
        self._children: dict[str, Submission] = {}
        self._loaded_at = self._checked_at = 0  # the watcher's counts of commits
        self._is_loaded = fence.is_first
        self._loading: dict[str, Signal] = {}
        self._unread: list[str] = []  # the refs of results with a sidecar, in order
        self._ahead: dict[str, Owned | EbbstoreError] = {}

    async def event(self, kind: str, name: str) -> Marking | None:
        await self._load()
        return await self._fenced(
            self._events.get(Mark(self._fence.admitted.originator_id, kind, name))
        )

    def note(self, event: Marking) -> None:
        """What the attempt has itself written since."""
        self._events |= dict.fromkeys(event.marks(), event)

    async def child(self, id: str) -> Submission | None:
        """As it stood, unless this store has written to its conversation since."""
        await self._load()
        child, watcher = self._children.get(id), self._runtime.transactions.watcher
        if child and watcher.has_touched(child.origin.token, self._loaded_at):
            return None
        return await self._fenced(child)

    async def _fenced(self, found: T) -> T:
        """Look again only after a commit that this store has made or has noticed."""
        watcher, fence = self._runtime.transactions.watcher, self._fence
        if found and watcher.may_have_changed(fence.admitted.token, self._checked_at):
            commits, check = watcher.commits, partial(submissions.owned_in, fence=fence)
            await self._runtime.load(check, Needs(submissions=[fence.entry]))
            self._checked_at = commits
        return found

    def read(self, event: Written) -> object:
        """A result's value. The small ones that follow it are fetched with it."""
        values, id = self._runtime.engine.values, event.ref.id
        if (found := self._ahead.pop(id, None)) is None:
            unread = self._unread
            start = unread.index(id) if id in unread else len(unread)
            ids = [id, *unread[start + 1 : start + PAGE]]
            found, *rest = values.page(ids)
            self._ahead = dict(zip(ids[1:], rest, strict=False))
        if isinstance(found, EbbstoreError):
            raise found
        return found.value()

    async def _load(self) -> None:
        """Once, however many tasks or threads ask."""
        while not self._is_loaded:
            if (loading := self._loading.setdefault("", own := Signal())) is not own:
                await self._runtime.wait(loading.copy())
                continue
            try:
                self._loaded_at = self._checked_at = self._runtime.transactions.watcher.commits
                entry = self._fence.entry
                after: Row | None = ("", b"")
                while after:
                    needs = Needs(submissions=[entry], records=[(entry, after)])
                    after = await self._runtime.load(partial(self._page, after=after), needs)
                outputs = [e for e in self._events.values() if isinstance(e, Written)]
                refs = [event.ref for event in sorted(outputs, key=lambda event: event.entry)]
                self._unread = [ref.id for ref in refs if not is_inline(ref.kind, ref.size)]
                self._is_loaded = True
            finally:
                self._loading.clear()
                own.fire()

    def _page(self, repository: Repository, after: Row) -> Row | None:
        submissions.owned_in(repository, self._fence)
        events, end = repository.records(self._fence.entry, after)
        final = [event for event in events if isinstance(event, _KEPT)]
        self._events |= {mark: event for event in final for mark in event.marks()}
        ids = [event.child for event in final if isinstance(event, SubmissionSpawned)]
        self._children |= {each.id: each for each in repository.find_many(ids, "submission")}
        return end
