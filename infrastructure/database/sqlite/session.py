"""One SQLite connection behind the Connection seam, raising our errors."""

import re
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

from ebbstore.domain.errors import EbbstoreError, StorageError, StoreCorrupt
from ebbstore.infrastructure.database.deferring import Deferring
from ebbstore.infrastructure.database.interface import REBUILD_OR_RESTORE, DiskFull
from ebbstore.projections.view import Answer, Params, Row, T

BUSY_SECONDS = 30
# Half the default: a commit writes a page for each index it touches.
PAGE_BYTES = 2048
WAL_BYTES = 8 * 2**20
_COPIED_PAGES = 4096
# No cell that we write comes near SQLite's limit, so one that is too big has a damaged length.
_DAMAGE = {"SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_TOOBIG"}
# SQLite's message about a damaged schema quotes its bytes, which may not be UTF-8.
_ERRORS = (sqlite3.Error, UnicodeDecodeError)

Copying: TypeAlias = Callable[[int, int], None]
"""Called with the pages that are copied, and the pages in all."""


def damaged(path: Path, cause: object) -> StoreCorrupt:
    return StoreCorrupt(f"{path} is damaged ({cause}). Restore a backup.")


def disk_full(path: Path, cause: object) -> DiskFull:
    return DiskFull(f"{path}: {cause}. If the disk is full, make room and try again.")


def translate(path: Path, error: Exception) -> EbbstoreError:
    code = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
    if code in _DAMAGE or isinstance(error, UnicodeDecodeError) or "Could not decode" in str(error):
        return damaged(path, error)
    if code == "SQLITE_CONSTRAINT" or str(error).startswith(("no such table", "no such column")):
        return StoreCorrupt(f"A table of {path} is damaged ({error}). {REBUILD_OR_RESTORE}")
    if code in ("SQLITE_FULL", "SQLITE_IOERR"):
        return disk_full(path, error)
    return StorageError(f"{path}: {error}.")


def error_name(error: EbbstoreError) -> str:
    """SQLite's own name for what `translate` made this error from."""
    return getattr(error.__cause__, "sqlite_errorname", "")


class Session(Deferring):
    IS_LOCAL = True

    def __init__(self, path: Path | None, options: str = "") -> None:
        self.path = path or Path("A temporary database")
        self.data_version: int | None = None  # as last seen
        self.check: Callable[[], None] | None = None
        """Called after each query, to raise if its rows, or its error, cannot be trusted."""
        try:
            self.connection = sqlite3.connect(
                f"{path.as_uri()}?{options}" if path else "",
                uri=True,
                timeout=BUSY_SECONDS,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=512,
            )
        except _ERRORS as error:
            raise translate(self.path, error) from error
        self._cursor: Any = self.connection.cursor()

    def all(self, query: str, params: Params = (), /) -> list[Row]:
        if self._pending:
            self.write_pending()
        try:
            rows: list[Row] = self._cursor.execute(query, params).fetchall()
            return rows
        except _ERRORS as error:
            raise translate(self.path, error) from error
        finally:
            if self.check:
                self.check()

    def map(self, convert: Callable[[Row], T], query: str, params: Params, /) -> list[T]:
        if self._pending:
            self.write_pending()
        try:
            # Held before it has a statement, so that Ctrl-C cannot leave its snapshot open.
            with closing(self.connection.cursor()) as cursor:
                return list(map(convert, cursor.execute(query, params)))
        except _ERRORS as error:
            raise translate(self.path, error) from error
        finally:
            if self.check:
                self.check()

    def ask(self, query: str, params: Params = (), /) -> Answer[list[Row]]:
        rows = self.all(query, params)
        return lambda: rows

    def one(self, query: str, params: Params = (), /) -> Row | None:
        rows = self.all(query, params)
        return rows[0] if rows else None

    def run(self, statement: str, params: Params = (), /) -> None:
        if self._pending:
            self.write_pending()
        self.writes += 1
        try:
            self._cursor.execute(statement, params)
        except _ERRORS as error:
            raise translate(self.path, error) from error

    def many(self, statement: str, rows: Iterable[Params], /) -> None:
        if self._pending:
            self.write_pending()
        self.writes += 1
        try:
            self._cursor.executemany(statement, rows)
        except _ERRORS as error:
            raise translate(self.path, error) from error

    def has_table(self, table: str, /) -> bool:
        return bool(self.all("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)))

    def define(self, script: str, /) -> None:
        # executescript would commit the transaction that this is part of.
        for statement in re.sub(r"--.*", "", script).split(";"):
            self.run(" ".join(statement.split()))  # SQLite stores the text

    def script(self, script: str) -> None:
        try:
            self._cursor.executescript(script)
        except _ERRORS as error:
            raise translate(self.path, error) from error

    def copy_to(self, other: "Session", copying: Copying) -> None:
        try:
            self.connection.backup(
                other.connection,
                pages=_COPIED_PAGES,
                progress=lambda _, left, total: copying(total - left, total),
            )
        except _ERRORS as error:
            raise translate(self.path, error) from error

    def pragma(self, pragma: str) -> Any:
        return self.all(f"PRAGMA {pragma}")[0][0]

    def rollback(self) -> None:
        self.check = None
        self.forget_pending()
        if self.connection.in_transaction:
            self.connection.rollback()

    def close(self) -> None:
        self.connection.close()


def connect(path: Path, read_only: bool) -> Session:
    session = Session(path, "mode=ro" if read_only else "mode=rw")
    try:
        session.script(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;"
            f" PRAGMA journal_size_limit = {WAL_BYTES}; PRAGMA trusted_schema = OFF;"
            f" PRAGMA wal_autocheckpoint = {WAL_BYTES // 2 // PAGE_BYTES};"
        )
    except EbbstoreError:
        session.close()
        raise
    return session


def immutable(path: Path) -> closing[Session]:
    """Takes no lock and makes no file. It never notices a change, so it serves one read."""
    return closing(Session(path, "immutable=1"))
