"""Reads a file of an older format without touching it, from a migrated copy that has no name."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from ebbstore.infrastructure.database import schema
from ebbstore.infrastructure.database.interface import Migrate
from ebbstore.infrastructure.database.sqlite import files, reading
from ebbstore.infrastructure.database.sqlite.pool import Pool
from ebbstore.infrastructure.database.sqlite.session import Copying, Session
from ebbstore.projections.view import T

_REST = 10  # times as long as a copy took, so that a busy writer cannot make every read wait


class MigratedCopy:
    def __init__(self, pool: Pool, migrate: Migrate, copying: Copying) -> None:
        self._pool, self._migrate, self._copying = pool, migrate, copying
        self._using = threading.RLock()
        self._readers = 0  # more than one where a progress callback reads too
        self._session: Session | None = None
        self._state: object = None
        self._renewable_at = 0.0
        self._is_needed = True

    def read(self, work: Callable[[Session], T]) -> T:
        """The file itself, once another process has migrated it."""
        with self._using:
            if self._is_needed and not self._readers:
                self._renew()
            if self._session:
                self._readers += 1
                try:
                    return work(self._session)
                finally:
                    self._readers -= 1
        return reading.snapshot(self._pool, work)

    def close(self) -> None:
        with self._using:
            self._is_needed = False
            self._replace(None)

    def _replace(self, session: Session | None) -> None:
        if self._session:
            self._session.close()
        self._session = session

    def _renew(self) -> None:
        if (state := files.state_of(self._pool.path)) == self._state:
            return
        start, copy = time.monotonic(), Session(None)
        is_rested = start >= self._renewable_at

        def copy_if_older(file: Session) -> int:
            version: int = file.pragma("user_version")
            if version < schema.current_format() and is_rested:
                file.copy_to(copy, self._copying)
            return version

        with ExitStack() as unused:
            unused.callback(copy.close)
            if (version := reading.snapshot(self._pool, copy_if_older)) >= schema.current_format():
                self.close()
            elif is_rested:
                copy.script("PRAGMA journal_mode = OFF; BEGIN")
                self._migrate(copy, version)
                unused.pop_all()
                self._replace(copy)
                self._state = state
                self._renewable_at = start + (1 + _REST) * (time.monotonic() - start)
