"""A new store's file: one connection and no journal, as it may have no name."""

import os
from collections.abc import Callable
from contextlib import closing

from ebbstore.domain.errors import Conflict
from ebbstore.infrastructure.database import settings
from ebbstore.infrastructure.database.interface import Connection, Migrate, NewStore, taken
from ebbstore.infrastructure.database.sqlite.backup_file import backup_file
from ebbstore.infrastructure.database.sqlite.database import SqliteDatabase
from ebbstore.infrastructure.database.sqlite.session import Session
from ebbstore.infrastructure.folders import sync_path
from ebbstore.projections.view import T


class NewSqliteStore(SqliteDatabase, NewStore):
    def __init__(self, path: str) -> None:
        super().__init__(path, read_only=False)

    def open(self, migrate: Migrate, /) -> None:
        # SQLite would apply a WAL left by an earlier file of this name to the copy.
        for path in (self.name, self.path, f"{self.path}-wal"):
            if os.path.lexists(path):
                raise taken(path)
        self._file = file = self._opened.enter_context(backup_file(self.path))
        with closing(SqliteDatabase(str(file.path), read_only=False)) as empty:
            empty.keyring = self.keyring
            empty.open(migrate)
        self._session = self._opened.enter_context(closing(Session(file.path, "mode=rw")))
        self._session.keyring = self.keyring
        self._session.script("PRAGMA journal_mode = OFF; PRAGMA secure_delete = ON")
        synced = "OFF" if file.drop_name() else "FULL"  # a nameless one is synced as it is named
        self._session.script(f"PRAGMA synchronous = {synced}; PRAGMA fullfsync = ON")
        self.settings = settings.read(self._session)

    def write(self, work: Callable[[Connection], T]) -> T:
        self._session.run("BEGIN")
        result = work(self._session)
        self._session.run("COMMIT")
        return result

    def read(self, work: Callable[[Session], T]) -> T:
        return work(self._session)

    def publish(self) -> None:
        self._session.close()
        self._file.finish()
        self.may_be_published = True
        try:
            self._file.publish()
        except Conflict:
            self.may_be_published = False
            raise
        sync_path(self.path.parent)
