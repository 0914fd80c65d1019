"""The connections and the write lock of one SQLite file, and how they meet fork()."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from ebbstore.domain.errors import EbbstoreError, StorageError, StoreClosed
from ebbstore.infrastructure.database.interface import DiskFull
from ebbstore.infrastructure.database.sqlite import descriptors
from ebbstore.infrastructure.database.sqlite.files import open_lock_file
from ebbstore.infrastructure.database.sqlite.guard import Guard, ReadMarksLost
from ebbstore.infrastructure.database.sqlite.session import Session, connect
from ebbstore.projections.view import T

with suppress(ImportError):  # no SQLite store is opened without it
    import fcntl

_MAX_READERS = 16
_FORK_WAIT = 10.0
_ARMING_WAIT = 0.05
_ARMING_RETRY = 1.0


class Pool:
    """Lends connections, each for one call, so that no transaction can outlive a call."""

    def __init__(self, path: Path, read_only: bool, make_room: Callable[[], None]) -> None:
        if path in _inherited:
            raise StorageError(
                f"This process was forked while {path} was in use, and cannot use it safely. "
                "Start processes with the 'spawn' method."
            )
        self.path = path
        self._read_only = read_only
        self._make_room = make_room
        self._mutex = threading.Lock()
        self._returned = threading.Condition(self._mutex)
        # By role. The writer comes last, because the last to close tidies the WAL away.
        self._idle: dict[str, list[Session]] = {"reader": [], "writer": []}
        self._lent: set[object] = set()
        self._pauses = 0  # counted, because several threads may fork at once
        self._closed = False
        self._write_lock = threading.Lock()
        self._lock_file: int | None = None
        self._next_arming = 0.0
        self.guard = Guard(path)
        self._finalizer = weakref.finalize(self, self.guard.release)
        self._finalizer.atexit = False
        _pools[id(self)] = self

    @property
    def lacks_wal(self) -> bool:
        """Whether this is a reader that has not been able to use a WAL so far."""
        return self._read_only and not self.guard.uses_wal

    def _must_wait(self, role: str) -> bool:
        """Readers never keep the writer waiting. Only a pause does."""
        return self._pauses > 0 or (role == "reader" and len(self._lent) >= _MAX_READERS)

    def lend(self, work: Callable[[Session], T], role: str = "reader") -> T:
        """Each role but the reader's has one connection, and must have one user at a time."""
        session, loan, guard = None, object(), self.guard
        if not guard.holds:
            self._reconnect_if_detached()
        try:
            with self._mutex:
                while not self._closed and self._must_wait(role):
                    self._returned.wait()
                if self._closed:
                    raise StoreClosed(f"{self.path} is closed. Open a new Store.")
                self._lent.add(loan)
                # No call comes between taking a connection and naming it, so no Ctrl-C can.
                if idle := self._idle[role]:
                    session = idle[-1]
                    del idle[-1]
            session = (session or self._connect()) if guard.complete else self.guarded(session)
            result = work(session)
            self._require_attached()
            return result
        finally:
            try:
                self._take_back(loan, session, role)
            except KeyboardInterrupt:
                self._take_back(loan, session, role)
                raise

    def _connect(self) -> Session:
        try:
            return connect(self.path, self._read_only)
        except DiskFull:
            if self._read_only:
                raise
            self._make_room()  # the first connection creates the WAL index
            return connect(self.path, self._read_only)

    def guarded(self, session: Session | None) -> Session:
        """This connection or a new one, with the guard taken if the file is in WAL mode."""
        try:
            return self.guard.take(lambda: session or self._connect())
        except OSError as error:
            raise StorageError(f"Cannot open {self.path}: {error.strerror}.") from error

    def read(self, work: Callable[[Session], T]) -> T:
        """Run `work` on one snapshot, and again if this process loses its locks meanwhile."""
        guard = self.guard

        def snapshot(session: Session) -> T:
            session.run("BEGIN")
            if guard.armed:
                session.check = guard.check_marks
                try:
                    return work(session)
                except ReadMarksLost:
                    session.rollback()
                    session.run("BEGIN")
            if not guard.holds:
                return work(session)
            with guard.no_checkpoints():
                return work(session)

        if not guard.armed and guard.holds and time.monotonic() >= self._next_arming:
            self._arm()
        return self.lend(snapshot)

    def _siblings(self) -> list["Pool"]:
        """This process's pools on this file. SQLite shares locks and the WAL index among them."""
        return [pool for pool in _all_pools() if pool.path == self.path]

    def _arm(self) -> None:
        self._next_arming = time.monotonic() + _ARMING_RETRY
        with ExitStack() as paused:
            for pool in self._siblings():
                with pool._mutex:
                    paused.callback(pool.resume)
                    if not pool._drain(_ARMING_WAIT):
                        return
            self.guard.arm()
            self._next_arming = 0.0

    def _reconnect_if_detached(self) -> None:
        suspects = [self] if self.guard.complete else self._siblings()
        if any(pool.guard.is_detached() for pool in suspects):
            with ExitStack() as paused:
                for pool in self._siblings():
                    paused.callback(pool.resume)
                    pool.pause()

    def _require_attached(self) -> None:
        if self.guard.only_detects and self.guard.is_detached():
            raise StorageError(
                f"This process lost its locks on {self.path} by opening one of its files, and "
                "another process then removed the write-ahead log. Try again."
            )

    def _take_back(self, loan: object, session: Session | None, role: str) -> None:
        """Safe to repeat."""
        try:
            if session and loan in self._lent:
                session.rollback()
        except Exception:
            session = None  # it is closed when it is dropped
        with self._mutex:
            if loan in self._lent:
                self._lent -= {loan}
                if session:
                    self._idle[role] += [session]
            if self._pauses or len(self._lent) + 1 >= _MAX_READERS:
                self._returned.notify_all()

    def exclusively(self, work: Callable[[Session], T]) -> T:
        """Run `work` on the writing connection, with every other writer shut out.

        SQLite's own lock is not enough. It is polled for, which starves writers, and it lets a
        checkpoint overlap a commit, which can lose data in versions before 3.51.3.
        """

        def locked(session: Session) -> T:
            if self._lock_file is None:
                self._lock_file = open_lock_file(self.path)
            try:
                fcntl.flock(self._lock_file, fcntl.LOCK_EX)
                self._require_attached()
                return work(session)
            finally:
                try:
                    session.rollback()
                finally:
                    fcntl.flock(self._lock_file, fcntl.LOCK_UN)

        with self._write_lock:
            return self.lend(locked, "writer")

    def unless_writing(self, work: Callable[[Session], None]) -> None:
        """Run `work` on the writing connection, if that is free."""
        if self._write_lock.acquire(blocking=False):
            try:
                self.lend(work, "writer")
            finally:
                self._write_lock.release()

    def close(self) -> None:
        with self._mutex:
            self._closed = True
            self._returned.notify_all()
        self.pause()

    def pause(self) -> None:
        """Lend no more, and close every connection once all are back."""
        with self._mutex:
            if self._drain(_FORK_WAIT):
                self._disconnect()
        descriptors.close_unused()

    def _drain(self, timeout: float) -> bool:
        self._pauses += 1
        return self._returned.wait_for(lambda: not self._lent, timeout)

    def _disconnect(self) -> None:
        with ExitStack() as last:
            if self.guard.is_detached():
                # Unless it is read-only, the last to close deletes the WAL, now another process's.
                with suppress(EbbstoreError):
                    reader = last.enter_context(closing(Session(self.path, "mode=ro")))
                    reader.pragma("schema_version")
            self.guard.release()
            for idle in self._idle.values():
                while idle:
                    idle.pop().close()
        self._close_lock_file()

    def resume(self) -> None:
        with self._mutex:
            self._pauses -= 1
            self._returned.notify_all()

    def orphan(self) -> None:
        if self._lent or any(self._idle.values()):
            _inherited[self.path] = self
        self._finalizer.detach()  # the locks are the parent's
        self._close_lock_file()

    def _close_lock_file(self) -> None:
        if self._lock_file is not None:
            os.close(self._lock_file)
            self._lock_file = None


# A child that inherits an open connection believes that it holds the parent's file locks, even
# through new connections, and loses its writes when the parent closes. So none is open at a fork.
_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()
_inherited: dict[Path, Pool] = {}
_paused: dict[int, list[Pool]] = {}  # by each thread that is forking


def _all_pools() -> list[Pool]:
    # Unlike iterating, valuerefs is safe while another thread opens a store.
    return [pool for reference in _pools.valuerefs() if (pool := reference())]


def _before_fork() -> None:
    paused = _paused[threading.get_ident()] = []
    for pool in _all_pools():
        paused.append(pool)
        pool.pause()


def _in_parent() -> None:
    for pool in _paused.pop(threading.get_ident()):
        pool.resume()


def _in_child() -> None:
    for pool in _all_pools():
        pool.orphan()
    descriptors.close_inherited()
    _pools.clear()
    _paused.clear()


@atexit.register
def _before_exit() -> None:
    """The interpreter would close detached connections without the care that they need."""
    for pool in _all_pools():
        pool._reconnect_if_detached()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
