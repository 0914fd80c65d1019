"""A submission at each of its changes, until it settles."""

import time
from collections.abc import Iterator

from ebbstore.application.reading import records
from ebbstore.application.runtime import Feed, Runtime
from ebbstore.domain.errors import WaitTimeout
from ebbstore.domain.records import Submission
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.projections import queue


class SubmissionFeed(Feed[Submission]):
    def __init__(self, runtime: Runtime, id: str, timeout: float | None) -> None:
        self._runtime = runtime
        self._id = id
        self._give_up = None if timeout is None else time.monotonic() + timeout
        self._seen: queue.Status | None = None
        self._settled = False

    async def next_page(self) -> Iterator[Submission] | None:
        while not self._settled:
            found, entry, progress = await self._runtime.read(self._read)
            if progress != self._seen:
                self._seen, self._settled = progress, found.state.settled
                return iter([found])
            left = None if self._give_up is None else self._give_up - time.monotonic()
            if left is not None and left <= 0:
                raise WaitTimeout(f"Submission {self._id} is still {found.state}.")
            changed = self._runtime.transactions.watcher.watch(queue.statuses, entry, progress)
            await self._runtime.wait(changed, left)
        return None

    def _read(self, sql: Connection) -> tuple[Submission, int, queue.Status]:
        found = Repository(sql).entry(self._id, "submission")
        entry = found.origin.entry
        return records.of_submissions(sql, [found])[0], entry, queue.statuses(sql, [entry])[entry]
