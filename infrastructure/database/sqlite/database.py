"""The store in a SQLite file."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ebbstore.domain.errors import EbbstoreError, InvalidInput, StorageError
from ebbstore.infrastructure.database import schema, settings
from ebbstore.infrastructure.database.interface import (
    Connection,
    Database,
    DiskFull,
    Migrate,
    ReaderInTheWay,
    Sizes,
)
from ebbstore.infrastructure.database.sqlite import files, opening, reading
from ebbstore.infrastructure.database.sqlite.backup_file import remove_leftovers
from ebbstore.infrastructure.database.sqlite.migrated_copy import MigratedCopy
from ebbstore.infrastructure.database.sqlite.pool import Pool
from ebbstore.infrastructure.database.sqlite.reserve import Reserve
from ebbstore.infrastructure.database.sqlite.session import Copying, Session, damaged
from ebbstore.infrastructure.database.sqlite.wal import Wal
from ebbstore.projections.view import T

_SCRUB_SECONDS = 3


class SqliteDatabase(Database):
    SYSTEM = "sqlite"
    READERS = 2

    def __init__(self, path: str, read_only: bool, copying: Copying = lambda *_: None) -> None:
        if path == ":memory:":
            raise InvalidInput(f"{path!r} is not a file path. A store lives in a file.")
        files.require_locks()
        self.name = path
        self.path = Path(os.path.realpath(path))
        self._read_only, self._copying = read_only, copying
        self._is_open = False
        self._copy: MigratedCopy | None = None
        self._watched: object = None
        self._checked_epoch = -1
        self._wal = Wal(self.path)
        self._reserve = Reserve(self.path, self._wal)
        self._opened = ExitStack()

    def open(self, migrate_tables: Migrate, /) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise StorageError(f"SQLite {sqlite3.sqlite_version} is too old; 3.35 is needed.")

        def migrate(sql: Connection, version: int) -> None:
            sql.keyring = self.keyring
            migrate_tables(sql, version)

        self._copy = None
        self._pool = Pool(self.path, self._read_only, self._reserve.release_for_index)
        self._opened.callback(self._pool.close)
        try:
            opening.check_file(self.name, self.path, self._read_only)
            if not self._read_only:
                opening.create_or_migrate(
                    self.name,
                    self._pool,
                    self._wal,
                    self._reserve,
                    migrate,
                    self.keyring.require_right_key,
                )
        except OSError as error:
            raise StorageError(f"Cannot open {self.name}: {error.strerror}.") from error
        if self._read_only:
            version = reading.snapshot(self._pool, partial(opening.format_of, self.name))
            if 0 < version < schema.current_format():
                self._copy = MigratedCopy(self._pool, migrate, self._copying)
                self._opened.callback(self._copy.close)
        self.settings = self.read(
            settings.read if self._copy else partial(opening.read_settings, self.name)
        )
        self._is_open = True

    def read(self, work: Callable[[Session], T]) -> T:
        def with_keys(session: Session) -> T:
            session.keyring = self.keyring
            return work(session)

        try:
            if self._copy:
                return self._copy.read(with_keys)
            return reading.snapshot(self._pool, with_keys)
        except EbbstoreError:
            raise
        except (TypeError, KeyError, AttributeError) as error:
            # A damaged b-tree can give NULLs and wrong rows, with no error from SQLite.
            if faults := self.damage():
                raise damaged(self.path, faults[0]) from error
            raise

    def write(self, work: Callable[[Connection], T]) -> T:
        def commit(session: Session) -> T:
            try:
                result = self._commit(session, work, reserving=True)
            except DiskFull:
                session.rollback()
                if not self._reserve.free_wal(session):
                    raise
                result = self._commit(session, work, reserving=True)
            self._wal.cap(session)
            return result

        return self._pool.exclusively(commit)

    def write_from_reserve(self, work: Callable[[Connection], T]) -> T:
        def commit(session: Session) -> T:
            with self._reserve.released(session):
                return self._commit(session, work, reserving=False)

        return self._pool.exclusively(commit)

    def _commit(self, session: Session, work: Callable[[Connection], T], *, reserving: bool) -> T:
        session.keyring = self.keyring
        self.begun += 1
        session.run("BEGIN IMMEDIATE")
        self._check_format(session)
        before = session.writes
        result = work(session)
        session.write_pending()
        if reserving and session.writes != before:
            self._reserve.require(session)
        session.run("COMMIT")
        return result

    def _check_format(self, session: Session) -> None:
        """Another process may have migrated the store since it was opened."""
        self._note_others(session)
        if self._checked_epoch != self.epoch:
            schema.check_format(self.name, session.pragma("user_version"))
            self._checked_epoch = self.epoch

    def _note_others(self, writer: Session) -> None:
        """The version that a connection sees stays the same across its own commits."""
        before, writer.data_version = writer.data_version, writer.pragma("data_version")
        self.epoch += writer.data_version != before

    def place(self) -> str:
        return files.place_of(self.path)

    def changed(self) -> bool:
        before = self._watched
        if not self._pool.lacks_wal:
            self._pool.unless_writing(self._note_others)  # a write looks for itself
        self._watched = files.state_of(self.path) if self._pool.lacks_wal else self.epoch
        return self._watched != before

    def damage(self) -> list[str]:
        rows = self.read(lambda sql: sql.all("PRAGMA integrity_check(20)"))
        return [" ".join(line.split()) for (line,) in rows if line != "ok"]

    def shrink(self) -> bool:
        def vacuum(session: Session) -> bool:
            self._check_format(session)
            before = session.pragma("freelist_count")
            # execute() would free one page only on Python 3.11.
            try:
                session.script("PRAGMA incremental_vacuum(2560)")
            except DiskFull:
                with self._reserve.released(session):
                    try:
                        session.script("PRAGMA incremental_vacuum(128)")
                    except DiskFull:
                        session.script("PRAGMA incremental_vacuum(8)")
            return bool(0 < session.pragma("freelist_count") < before)

        return self._pool.exclusively(vacuum)

    def trim(self) -> None:
        self._pool.exclusively(partial(self._reserve.empty_wal, wait_ms=20))

    def scrub(self, *, wait: bool = True) -> None:
        remove_leftovers(self.path.parent)
        deadline = time.monotonic() + _SCRUB_SECONDS
        while not self._pool.exclusively(self._reserve.empty_wal):
            if not wait or time.monotonic() > deadline:
                raise ReaderInTheWay(
                    f"An open read transaction on {self.name} keeps old bytes in its files. "
                    "They go at the first tick or opening after it ends."
                )
            time.sleep(0.1)

    def compact(self) -> None:
        def vacuum(session: Session) -> None:
            self._check_format(session)
            session.run("VACUUM")

        self._pool.exclusively(vacuum)
        self.scrub()

    def sizes(self) -> Sizes:
        def used(session: Session) -> int:
            pages = session.pragma("page_count") - session.pragma("freelist_count")
            return int(pages * session.pragma("page_size"))

        in_use, total = self.read(used), self.path.stat().st_size + self._wal.size()
        return Sizes(total, max(total - in_use, 0), {})

    def close(self) -> None:
        self._opened.close()
        if self._is_open and not self._read_only:
            with suppress(EbbstoreError, OSError):  # it is in use, gone or damaged
                self._reserve.fit_closed_store()
