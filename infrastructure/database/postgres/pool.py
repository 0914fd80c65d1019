"""The connections of one store.

psycopg's pool takes back no connection that has an answer under way, as ours have after a read.
It also lends each in turn, so that all of them must prepare every statement.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ebbstore.domain.errors import EbbstoreError, StoreClosed
from ebbstore.infrastructure.database.postgres.errors import Unreachable
from ebbstore.infrastructure.database.postgres.session import Session
from ebbstore.projections.view import T

_CONNECTIONS = 10
_PAUSE = 0.25  # seconds between tries to connect
_UNUSED = 600.0  # seconds after which a spare connection is closed


class Pool:
    """Reads reuse connections from one end, and writes from the other."""

    def __init__(self, name: str, connect: Callable[[], Session]) -> None:
        self._name, self._connect = name, connect
        self._mutex = threading.Lock()
        self._returned = threading.Condition(self._mutex)
        self._idle = deque[Session]()
        self._lent: set[object] = set()
        self._line = deque[object]()  # first come, first served, so that none starves
        self._connect_at = 0.0
        self._closed = False

    def lend(self, work: Callable[[Session], T], *, writes: bool) -> T:
        """`work` ends its transaction, unless it raises."""
        session, loan, end, is_clean = None, object(), 0 if writes else -1, False
        try:
            with self._mutex:
                self._line.append(loan)
                while not (self._closed or (self._line[0] is loan and self._can_lend())):
                    self._returned.wait(_PAUSE)
                if self._closed:
                    raise StoreClosed(f"{self._name} is closed. Open a new Store.")
                self._lent.add(loan)
                self._leave_line(loan)
                # No call comes between taking a connection and naming it, so no Ctrl-C can.
                if self._idle:
                    session = self._idle[end]
                    del self._idle[end]
            session = session or self._open()
            try:
                result = work(session)
            except Exception:
                with suppress(EbbstoreError):
                    if not session.closed:
                        session.abort()
                        is_clean = True
                raise
            is_clean = True
            return result
        finally:
            try:
                self._take_back(loan, session, is_clean, writes)
            except KeyboardInterrupt:
                self._take_back(loan, session, is_clean, writes)
                raise

    def _can_lend(self) -> bool:
        may_connect = len(self._lent) < _CONNECTIONS and time.monotonic() >= self._connect_at
        return bool(self._idle) or may_connect

    def _open(self) -> Session:
        try:
            return self._connect()
        except Unreachable:  # it may only be full, and then those that are lent must do
            self._connect_at = time.monotonic() + _PAUSE
            raise

    def _leave_line(self, loan: object) -> None:
        if loan in self._line:
            self._line.remove(loan)
        self._returned.notify_all()

    def _take_back(self, loan: object, session: Session | None, keep: bool, writes: bool) -> None:
        with self._mutex:
            if loan in self._lent and session and session not in self._idle:
                if keep and not session.closed:
                    session.returned_at = time.monotonic()
                    self._idle.insert(0 if writes else len(self._idle), session)
                else:
                    session.close()
            self._close_unused()
            self._leave_line(loan)
            self._lent.discard(loan)

    def _close_unused(self) -> None:
        since = float("inf") if self._closed else time.monotonic() - _UNUSED
        for session in [each for each in self._idle if each.returned_at < since]:
            self._idle.remove(session)
            session.close()

    def close(self) -> None:
        with self._mutex:
            self._closed = True
            self._returned.notify_all()
            self._close_unused()
