"""Disk space that is held in the lock file, because deleting from a SQLite file takes room too."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ebbstore.domain.refs import PART_BYTES
from ebbstore.infrastructure.database import schema, tables
from ebbstore.infrastructure.database.interface import DiskFull
from ebbstore.infrastructure.database.sqlite.files import beside, locked, open_lock_file, size_of
from ebbstore.infrastructure.database.sqlite.session import (
    PAGE_BYTES,
    Session,
    disk_full,
    immutable,
)
from ebbstore.infrastructure.database.sqlite.wal import WAIT_MS, Wal
from ebbstore.projections.view import Sql

_INDEX_BYTES = 64 * 1024  # for a new WAL index
_COMMIT_BYTES = 96 * 1024  # for a commit that touches a page or two of each table and index
_BLOCK = 4096
_SCANNED_BYTES = 16 * 2**20


def _for_recovery(store_bytes: int, largest_part: int = PART_BYTES) -> int:
    """What the smallest steps of the tick need, and a share that lets larger erasures through."""
    step = _COMMIT_BYTES + largest_part  # zeroing a part writes it to the WAL
    return _INDEX_BYTES + min(step, store_bytes) + store_bytes // 64


def _for_closed_store(sql: Sql, store_bytes: int) -> int:
    """A small store is looked into, so that its reserve is no larger than its contents need."""
    if store_bytes > _SCANNED_BYTES:
        return _for_recovery(store_bytes)
    largest = tables.longest(sql, "parts", "data")
    if largest is None and tables.is_empty(sql, "events"):
        return 0
    return _for_recovery(store_bytes, largest or 0)


class Reserve:
    def __init__(self, store: Path, wal: Wal) -> None:
        self._store = store
        self._path = beside(store, "lock")
        self._wal = wal
        self._whole_at = 0  # the store's count of pages when the reserve was last found whole

    def require(self, session: Session) -> None:
        """Before a commit. Raises DiskFull if the reserve cannot grow with the store."""
        if (pages := session.pragma("page_count")) != self._whole_at:
            self._grow(self._needed(pages))
            self._whole_at = pages

    @contextmanager
    def released(self, session: Session, keep: int = 0) -> Iterator[None]:
        """The room is taken back under the same write lock, so no other write can use it."""
        self._whole_at = 0
        self._shrink(keep)
        try:
            with suppress(DiskFull):
                self._wal.checkpoint(session)
            yield
        finally:
            session.rollback()
            with suppress(DiskFull):
                self._wal.checkpoint(session)
            self._resize(self._needed(session.pragma("page_count")))

    def release_for_index(self) -> None:
        self._shrink(size_of(self._path) - _INDEX_BYTES)

    def free_wal(self, session: Session) -> bool:
        """Empty the WAL with the part of the reserve that is for that. True if it gave room."""
        if not self._wal.size():
            return False
        with self.released(session, _for_recovery(session.pragma("page_count") * PAGE_BYTES)):
            return not self._wal.size()

    def empty_wal(self, session: Session, wait_ms: int = WAIT_MS) -> bool:
        """With the whole reserve if need be. False if a reader is in the way."""
        try:
            emptied = self._wal.checkpoint(session, wait_ms)
        except DiskFull:
            with self.released(session):
                return self._wal.checkpoint(session, wait_ms)
        self._shrink(self._needed(session.pragma("page_count")))
        return emptied

    def fit_closed_store(self) -> None:
        if self._wal.path.exists() or not size_of(self._store):
            return
        with locked(self._store, wait=False), immutable(self._store) as session:
            if not self._wal.path.exists():
                schema.check_format(str(self._store), session.pragma("user_version"))
                self._resize(_for_closed_store(session, size_of(self._store)))

    def _needed(self, pages: int) -> int:
        """The WAL cannot be emptied until the file has grown by the new pages that are in it."""
        size = pages * PAGE_BYTES
        return _for_recovery(size) + max(0, size - size_of(self._store))

    def _grow(self, size: int) -> None:
        """Raises DiskFull, having taken what room there is, if that is less than `size`."""
        # A little more than is lacking, so that few commits need to allocate.
        step = max(0, size - size_of(self._path)) + _INDEX_BYTES
        while (held := size_of(self._path)) < size:
            try:
                self._allocate(held, step)
            except OSError as error:
                if step <= _BLOCK:
                    raise disk_full(self._store, error.strerror) from error
                step //= 2

    def _allocate(self, start: int, length: int) -> None:
        file = open_lock_file(self._store)
        try:
            if hasattr(os, "posix_fallocate"):
                try:
                    return os.posix_fallocate(file, start, length)
                except OSError as error:
                    # Only glibc stands in for a file system that lacks the call.
                    if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                        raise
            os.pwrite(file, bytes(length), start)
        finally:
            os.close(file)

    def _shrink(self, keep: int) -> None:
        keep = max(keep, 1)  # an empty lock file says that there is no store yet
        if size_of(self._path) > keep:
            os.truncate(self._path, keep)

    def _resize(self, size: int) -> None:
        """As far as there is room."""
        with suppress(DiskFull):
            self._grow(size)
        self._shrink(size)
