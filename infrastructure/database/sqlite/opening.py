"""Tells a store from a new file, an emptied one and another program's, and creates or migrates it.

The lock file is empty until the store has been created, and never afterwards. An empty file that
is no newer than its empty lock file is a creation that got no further.
"""

import os
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from ebbstore.domain.errors import (
    EbbstoreError,
    InvalidInput,
    NotFound,
    StorageError,
    StoreCorrupt,
    UnsupportedFormat,
)
from ebbstore.infrastructure.database import schema, settings
from ebbstore.infrastructure.database.interface import DiskFull, Migrate
from ebbstore.infrastructure.database.sqlite.files import beside, locked, size_of
from ebbstore.infrastructure.database.sqlite.pool import Pool
from ebbstore.infrastructure.database.sqlite.reserve import Reserve
from ebbstore.infrastructure.database.sqlite.session import (
    PAGE_BYTES,
    Session,
    error_name,
    immutable,
)
from ebbstore.infrastructure.database.sqlite.wal import Wal
from ebbstore.infrastructure.folders import sync_path

APPLICATION_ID = int.from_bytes(b"ebbs")
_YEARS = 10 * 365 * 86_400


def check_file(name: str, path: Path, read_only: bool) -> None:
    """Refuse another program's file without leaving a lock file or a WAL beside it."""
    if not path.exists():
        if read_only:
            raise NotFound(f"There is no store at {name}. Check the path.")
        _create_empty(path)
    elif not path.is_file():
        raise InvalidInput(f"{name} is a folder or a device. Give the path of a file.")
    try:
        _check_header(name, path, is_locked=False)
    except EbbstoreError:
        # With no lock, a store may be seen half created or half checkpointed.
        if not (lock := beside(path, "lock")).exists():
            raise
        can_lock = os.access(lock, os.R_OK)  # a reader may be another user
        with locked(path, shared=True) if can_lock else nullcontext():
            _check_header(name, path, is_locked=True)
    if not read_only and not (os.access(path.parent, os.W_OK) and os.access(path, os.W_OK)):
        raise StorageError(f"{name} cannot be written. Open it with read_only=True.")


def _create_empty(path: Path) -> None:
    """Also clears what a deleted store of this name has left."""
    with locked(path):
        if not path.exists():
            for suffix in ("wal", "shm"):
                beside(path, suffix).unlink(missing_ok=True)
            os.truncate(beside(path, "lock"), 0)
            _postdate(beside(path, "lock"))
            sync_path(path.parent)
            path.touch(0o600)  # the WAL inherits this mode


def _postdate(lock: Path) -> None:
    """So that a file which a failure or a power cut leaves empty still counts as new."""
    os.utime(lock, (time.time() + _YEARS,) * 2)
    sync_path(lock)


def _check_header(name: str, path: Path, *, is_locked: bool) -> None:
    lock = beside(path, "lock")
    if not path.stat().st_size:  # SQLite would delete an empty file's WAL on opening it
        # Stores of ebbstore 0.1.0 have empty lock files, which date from their creation.
        written_since = lock.exists() and path.stat().st_mtime_ns > lock.stat().st_mtime_ns
        if written_since or size_of(beside(path, "wal")) or size_of(lock):
            raise _emptied(path)
        return
    try:
        with immutable(path) as session:
            if not (is_locked and _is_unmarked(session)):
                format_of(name, session)
    except StoreCorrupt as error:
        is_unfinished = is_locked and not size_of(lock) and beside(path, "journal").exists()
        if error_name(error) == "SQLITE_NOTADB" and not is_unfinished:
            raise _foreign(name) from None
        if not is_locked:  # else a crash may have left the rest in a journal, which opening mends
            raise


def create_or_migrate(
    name: str, pool: Pool, wal: Wal, reserve: Reserve, migrate: Migrate, check: Migrate
) -> None:
    """`check` may refuse a backup before it is given a WAL, which changes its header."""
    lock = beside(pool.path, "lock")

    def write_format(session: Session, version: int) -> None:
        session.run("BEGIN IMMEDIATE")
        migrate(session, version)
        session.run(f"PRAGMA user_version = {schema.current_format()}")
        if version:
            reserve.require(session)  # or the disk might have no room to apply the WAL
        session.run("COMMIT")

    def prepare(session: Session) -> None:
        if not session.pragma("user_version") and size_of(lock):
            raise _emptied(pool.path)
        if _is_unmarked(session):
            _postdate(lock)
            _mark(session)
        version = format_of(name, session)
        if session.pragma("journal_mode") != "wal":
            if version:
                check(session, version)
            # One sector changes. A journal that a crash left would shut read-only openings out.
            session.pragma("journal_mode = MEMORY")
            session.pragma("journal_mode = WAL")
        pool.guarded(session)
        wal.sync()
        if not version:
            write_format(session, version)
            wal.checkpoint(session, wait_ms=0)
        elif version < schema.current_format():
            try:
                write_format(session, version)
            finally:  # a migration that failed gives its room back too
                session.rollback()
                with suppress(DiskFull):
                    reserve.empty_wal(session, wait_ms=0)
        with suppress(OSError):  # on a full disk, the next opening tries again
            if not size_of(lock):
                os.truncate(lock, 1)

    pool.exclusively(prepare)


def read_settings(name: str, session: Session) -> dict[str, str]:
    schema.check_format(name, format_of(name, session), read_only=True)
    return settings.read(session)


def _is_unmarked(session: Session) -> bool:
    """Whether the file is empty, or its creation got no further than the header."""
    return not session.pragma("application_id") and not session.all("SELECT 1 FROM sqlite_master")


def _mark(session: Session) -> None:
    """Done before there is a WAL, which would hide the mark from `check_file`."""
    session.path.chmod(0o600)
    session.script(
        f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL;"
        f" PRAGMA application_id = {APPLICATION_ID};"
    )


def format_of(name: str, session: Session) -> int:
    if session.pragma("application_id") != APPLICATION_ID:
        raise _foreign(name)
    version: int = session.pragma("user_version")
    schema.check_format(name, version)
    return version


def _foreign(name: str) -> UnsupportedFormat:
    return UnsupportedFormat(f"{name} is not an ebbstore file. Check the path.")


def _emptied(path: Path) -> StoreCorrupt:
    return StoreCorrupt(
        f"{path} is empty, but the files beside it show that it was a store. "
        "Restore a backup, or delete it to start a new store."
    )
