"""A submission at each of its changes, until it settles."""

import time
from collections.abc import Iterator
from functools import partial

from ebbstore.application.reading import records
from ebbstore.application.runtime import Feed, Runtime
from ebbstore.domain import submission
from ebbstore.domain.errors import WaitTimeout
from ebbstore.domain.records import Submission
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.projections import queue


class SubmissionFeed(Feed[Submission]):
    def __init__(self, runtime: Runtime, id: str, timeout: float | None) -> None:
        self._runtime = runtime
        self._id = id
        self._give_up = None if timeout is None else time.monotonic() + timeout
        self._seen: queue.Status | None = None
        self._last: submission.Submission | None = None
        self._since = 0  # the watcher's count of commits, as of `_last`

    async def next_page(self) -> Iterator[Submission] | None:
        watcher = self._runtime.transactions.watcher
        while not ((last := self._last) and last.settled):
            told = None
            if last:
                left = None if self._give_up is None else self._give_up - time.monotonic()
                if left is not None and left <= 0:
                    raise WaitTimeout(f"Submission {self._id} is still {last.state}.")
                watched = queue.statuses, last.origin.entry, self._seen
                waiter = watcher.watch(*watched, partial(_hear, last), self._since)
                await self._runtime.wait(waiter, left)
                told, self._since = waiter.news, waiter.told
            if told:
                self._last, record = told, told.record()
            else:
                self._since = watcher.commits
                self._last, record = await records.submission(self._runtime, self._id)
            if (status := queue.status_of(self._last)) != self._seen:
                self._seen = status
                return iter([record])
        return None


def _hear(last: submission.Submission, tx: Transaction) -> object:
    found = tx.known.entries.get(last.origin.entry)
    # Only the log has the error that a delayed retry shows.
    if not isinstance(found, submission.Submission) or (found.not_before and found.attempts):
        return None
    is_news = found.version > last.version and queue.status_of(found) != queue.status_of(last)
    return is_news and found.branch()
