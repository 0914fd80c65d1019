"""The ways into the database: a snapshot to read, or a transaction to write in."""

import os
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, TypeVar

from ebbstore.domain.errors import EbbstoreError, ReadOnly, StorageError, StoreClosed
from ebbstore.infrastructure.commit.needs import NOTHING, Needs, together
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.commit.writer import Command, Job, Writer
from ebbstore.infrastructure.database.interface import Connection, Database, DiskFull
from ebbstore.infrastructure.database.watcher import Watcher
from ebbstore.infrastructure.eventlog.recorder import EbbApplication, Recorder
from ebbstore.infrastructure.telemetry import meters

T = TypeVar("T")
_forks = 0


def _forked() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)


class Transactions:
    """Everything here blocks. The API decides on which thread."""

    def __init__(self, database: Database, now: Callable[[], datetime], read_only: bool) -> None:
        self.database, self.now, self.read_only = database, now, read_only
        self.closed = False
        self.labels = {"db.system.name": database.SYSTEM, "db.namespace": database.name}
        self.watcher = Watcher(database)
        self.writer = Writer(database, self._begin, self._committed)
        self.application = EbbApplication(Recorder(self.read, self))
        self.notice: Callable[[datetime | None, bool], None] = lambda deadline, freed: None
        """Tells the scheduler, if there is one, of a new deadline or of a hold that ended."""
        self._forks: int | None = None

    def bind_to_process(self) -> None:
        self._forks = _forks

    @property
    def inherited(self) -> bool:
        return self._forks not in (_forks, None)

    def require_open(self) -> None:
        if self.closed:
            raise StoreClosed(f"{self.database.name} is closed. Open a new Store.")
        if self._forks not in (_forks, None):
            raise StoreClosed("This was made before fork(). Get it from the store again.")

    def require_writable(self) -> None:
        self.require_open()
        if self.read_only:
            raise ReadOnly(f"{self.database.name} was opened with read_only=True.")

    def read(self, work: Callable[[Connection], T]) -> T:
        self.require_open()
        return self.database.read(work)

    def write(self, command: Command[T], needs: Needs = NOTHING) -> T:
        self.require_writable()
        return self.writer.run(command, needs)

    def load_each(self, jobs: Sequence[Job[Any]]) -> None:
        """Give each job a repository on one snapshot, with all that they need fetched at once."""

        def load(sql: Connection) -> None:
            (repository := Repository(sql)).fetch(together([job.needs for job in jobs]))
            for job in jobs:
                try:
                    job.value, job.error = job.command(repository), None
                except StorageError:
                    raise
                except EbbstoreError as error:
                    job.error = error

        self.read(load)

    def write_each(self, commands: Sequence[Command[T]], needs: Needs = NOTHING) -> list[Job[T]]:
        """Commit together commands that may fail one by one."""
        self.require_writable()
        jobs = self.writer.submit(
            *[Job(each, needs if not n else NOTHING) for n, each in enumerate(commands)]
        )
        for job in jobs:
            job.wait()
        return jobs

    def write_beside(self, work: Callable[[Connection], None]) -> None:
        """Write bulk that no event depends on yet."""
        self.require_writable()
        if not self.database.write_beside(work):
            self.writer.run(lambda tx: work(tx.sql))

    def reclaim(self, command: Command[T], smaller: Command[T] | None = None) -> T:
        """Write a step towards free space. On a full disk it, or `smaller`, uses the reserve."""

        def work(sql: Connection) -> tuple[Transaction, T]:
            result = (smaller or command)(tx := self._begin(sql, NOTHING, lambda: NOTHING))
            tx.finish()
            return tx, result

        try:
            return self.write(command)
        except DiskFull:
            tx, result = self.database.write_from_reserve(work)
        self._committed(tx)
        return result

    def maintain(self, work: Callable[[Connection], None]) -> None:
        """Write at length, in the caller's thread and in a transaction that nobody shares."""
        self.require_writable()
        self.database.write(work)
        self.database.trim()
        self.notice(self.now(), True)

    def close(self) -> None:
        self.closed = True
        self.writer.close()
        self.watcher.loop.close()
        self.database.close()

    def _begin(self, sql: Connection, needs: Needs, late: Callable[[], Needs]) -> Transaction:
        return Transaction(self.application, self.database, sql, self.now, needs, late)

    def _committed(self, tx: Transaction) -> None:
        for action in tx.after:
            action()
        if tx.follows_others:
            self.watcher.note_others()
        self.watcher.tell(tx.touched, tx)
        self.notice(tx.earliest, tx.freed)
        if tx.saved is not None:
            meters.committed(self.labels, tx.saved, time.perf_counter() - tx.began)
