"""Group commit: concurrent commands share a transaction, and a lone one waits for nobody."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from ebbstore.domain.errors import EbbstoreError, StorageError, StoreClosed, StoreCorrupt
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.commit.needs import NOTHING, Needs, together
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.database.interface import Connection, Database
from ebbstore.infrastructure.threads.loop import Loop
from ebbstore.infrastructure.threads.signal import Signal

T = TypeVar("T")
Command: TypeAlias = Callable[[Transaction], T]
"""May be run more than once, so it must change nothing outside its transaction."""

_MAX_GROUP = 256


class Job(Signal, Generic[T]):
    __slots__ = ("command", "error", "needs", "value")

    def __init__(self, command: Callable[[Any], T], needs: Needs = NOTHING) -> None:
        super().__init__()
        self.command = command
        self.needs = needs
        self.error: BaseException | None = None
        self.value: T

    def result(self) -> T:
        if self.error:
            raise self.error
        return self.value


class _Spoiled(Exception):
    """A command failed after writing. Redoing the others is cheaper than a savepoint for each."""


class Writer:
    def __init__(
        self,
        database: Database,
        begin: Callable[[Connection, Needs, Callable[[], Needs]], Transaction],
        on_commit: Callable[[Transaction], None],
    ) -> None:
        self._database = database
        self._begin = begin
        self._on_commit = on_commit
        self._queue: deque[Job[Any]] = deque()
        self._committing = threading.Lock()
        self._queueing = threading.Lock()
        self._group: list[Job[Any]] = []
        self._loop = Loop("writer", self._step, self._failed)
        self._closed = False

    def run(self, command: Command[T], needs: Needs = NOTHING) -> T:
        job = Job(command, needs)
        if self._queue or self._committing.locked():
            self.submit(job)
            job.wait()
        else:
            # Only its own command runs in the caller's thread, so Ctrl-C can fail no other.
            with self._committing:
                self._commit([job], Exception)
        return job.result()

    def submit(self, *jobs: Job[T]) -> list[Job[T]]:
        """Each job fires when it is committed or has failed."""
        try:
            with self._queueing:
                # While it drains, a job may still queue the one that undoes it.
                if self._closed and threading.current_thread() is not self._loop.thread:
                    raise StoreClosed(f"{self._database.name} is closed. Open a new Store.")
                self._loop.start()
                self._queue.extend(jobs)
                self._loop.wake()
        except EbbstoreError as error:
            fail(jobs, error)
        return list(jobs)

    def close(self) -> None:
        with self._queueing:
            self._closed = True
        self._loop.close()

    def _step(self) -> float | None:
        if not self._queue:
            return None
        with self._committing:
            self._group = [self._queue.popleft() for _ in range(min(len(self._queue), _MAX_GROUP))]
            # Users' code runs in here, and whatever it raises belongs to its caller.
            self._commit(self._group, BaseException)
        jobs, self._group = self._group, []
        for job in jobs:
            _notify(job.fire, BaseException)
        return 0

    def _failed(self, error: BaseException) -> float:
        jobs, self._group = self._group, []
        fail(jobs, StorageError(f"The writer failed, and may or may not have committed: {error!r}"))
        return 0

    def _commit(self, jobs: list[Job[Any]], caught: type[BaseException]) -> None:
        is_group, jobs = jobs is self._group, jobs.copy()

        def take_late() -> Needs:
            """Those that came while it waited for the lock. A key would take one trip more."""
            late, queue = [], self._queue
            while is_group and queue and len(self._group) < _MAX_GROUP and not queue[0].needs.keys:
                self._group.append(job := queue.popleft())
                late.append(job)
            jobs.extend(late)
            return together([job.needs for job in late])

        def work(sql: Connection) -> tuple[Transaction, bool]:
            tx = self._begin(sql, together([job.needs for job in jobs]), take_late)
            start = sql.writes
            for job in jobs:
                before = sql.writes
                try:
                    job.value, job.error = job.command(tx), None
                except StorageError:
                    raise
                except caught as error:
                    job.error = error
                    if sql.writes != before or not isinstance(error, EbbstoreError):
                        jobs.remove(job)
                        raise _Spoiled from None
            tx.finish()
            return tx, sql.writes != start

        while jobs:
            try:
                tx, wrote = self._database.write(work)
            except _Spoiled:
                continue
            except caught as error:
                for job in jobs:
                    job.error = error
                    if isinstance(error, StoreCorrupt) and jobs[1:]:  # a bad row blocks no other
                        self._commit([job], caught)
            else:
                if wrote:
                    _notify(partial(self._on_commit, tx), caught)
                tx.keep_known()
            return


def _notify(notify: Callable[[], None], caught: type[BaseException]) -> None:
    """The commit stands, and the writer's thread must live on for the jobs that wait for it."""
    try:
        notify()
    except caught:
        logger.exception("A step after a commit failed")


def fail(jobs: Sequence[Job[Any]], error: BaseException) -> None:
    for job in jobs:
        job.error = error
        job.fire()
