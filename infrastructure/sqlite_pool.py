"""The connections and the write lock of one SQLite file, and how they meet fork()."""

import fcntl
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ebbstore.domain.errors import StorageError, StoreClosed
from ebbstore.infrastructure.sqlite_session import Session

T = TypeVar("T")
_MAX_READERS = 16
_FORK_WAIT = 10.0


def lock_path(path: Path) -> Path:
    return path.with_name(path.name + "-lock")


class Pool:
    """Lends connections, each for one call, so that no transaction can outlive a call."""

    def __init__(self, path: Path, connect: Callable[[], Session]) -> None:
        if path in _inherited:
            raise StorageError(
                f"This process was forked while {path} was in use, and cannot use it safely. "
                "Start processes with the 'spawn' method."
            )
        self.path = path
        self._connect = connect
        self._mutex = threading.Lock()
        self._returned = threading.Condition(self._mutex)
        self._idle: list[Session] = []
        self._named: dict[str, Session] = {}
        self._lent: set[object] = set()
        self._pauses = 0  # counted, because several threads may fork at once
        self._closed = False
        self._turn = threading.Lock()
        self._lock_file: int | None = None
        _pools.add(self)

    @property
    def _room(self) -> int:
        return 0 if self._pauses else _MAX_READERS

    def lend(self, work: Callable[[Session], T], name: str | None = None) -> T:
        """Without a name, any connection. A named one must have one user at a time."""
        session, loan = None, object()
        try:
            with self._mutex:
                # Readers never keep the writer waiting. Only a pause does.
                while not self._closed and (0 if name else len(self._lent)) >= self._room:
                    self._returned.wait()
                if self._closed:
                    raise StoreClosed(f"{self.path} is closed. Open a new Store.")
                self._lent.add(loan)
                # No call comes between taking a connection and naming it, so no Ctrl-C can.
                if name in self._named:
                    session = self._named[name]
                    del self._named[name]
                elif self._idle and not name:
                    session = self._idle[-1]
                    del self._idle[-1]
            session = session or self._connect()
            return work(session)
        finally:
            try:
                self._take_back(loan, session, name)
            except KeyboardInterrupt:
                self._take_back(loan, session, name)
                raise

    def _take_back(self, loan: object, session: Session | None, name: str | None) -> None:
        """Safe to repeat."""
        try:
            if session and loan in self._lent:
                session.rollback()
        except Exception:
            session = None  # it is closed when it is dropped
        with self._mutex:
            if loan in self._lent:
                self._lent -= {loan}
                if session and name:
                    self._named[name] = session
                elif session:
                    self._idle += [session]
            if len(self._lent) + 1 >= self._room:
                self._returned.notify_all()

    def exclusively(self, work: Callable[[Session], T]) -> T:
        """Run `work` on the writing connection, with every other writer shut out.

        SQLite's own lock is not enough. It is polled for, which starves writers, and it lets a
        checkpoint overlap a commit, which can lose data in versions before 3.51.3.
        """

        def locked(session: Session) -> T:
            if self._lock_file is None:
                self._lock_file = os.open(lock_path(self.path), os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(self._lock_file, fcntl.LOCK_EX)
                return work(session)
            finally:
                try:
                    session.rollback()
                finally:
                    fcntl.flock(self._lock_file, fcntl.LOCK_UN)

        with self._turn:
            return self.lend(locked, "writer")

    def close(self) -> None:
        with self._mutex:
            self._closed = True
            self._returned.notify_all()
        self.pause()

    def pause(self) -> None:
        """Lend no more, and close every connection once all are back."""
        with self._mutex:
            self._pauses += 1
            if self._returned.wait_for(lambda: not self._lent, _FORK_WAIT):
                # The writer goes last, because the last to close tidies the WAL away.
                writer = self._named.pop("writer", None)
                for session in filter(None, (*self._idle, *self._named.values(), writer)):
                    session.close()
                self._idle.clear()
                self._named.clear()
                self._close_lock_file()

    def resume(self) -> None:
        with self._mutex:
            self._pauses -= 1
            self._returned.notify_all()

    def orphan(self) -> None:
        if self._lent or self._idle or self._named:
            _inherited[self.path] = self
        self._close_lock_file()

    def _close_lock_file(self) -> None:
        if self._lock_file is not None:
            os.close(self._lock_file)
            self._lock_file = None


# A child that inherits an open connection believes that it holds the parent's file locks, even
# through new connections, and loses its writes when the parent closes. So none is open at a fork.
_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_inherited: dict[Path, Pool] = {}
_paused: dict[int, list[Pool]] = {}  # by each thread that is forking


def _before_fork() -> None:
    paused = _paused[threading.get_ident()] = []
    for pool in list(_pools):
        paused.append(pool)
        pool.pause()


def _in_parent() -> None:
    for pool in _paused.pop(threading.get_ident()):
        pool.resume()


def _in_child() -> None:
    for pool in list(_pools):
        pool.orphan()
    _pools.clear()
    _paused.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
