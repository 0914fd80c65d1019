"""Copies a live store, from any database and bucket, into one self-contained SQLite file."""

import os
import shutil
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from ebbstore.domain.errors import Conflict, StorageError, ValueCorrupt, ValueMissing
from ebbstore.infrastructure import blobs, log, parts, tables, verify
from ebbstore.infrastructure.bucket import sync_folder
from ebbstore.infrastructure.engine import Engine
from ebbstore.infrastructure.objects import PARTS_PER_OBJECT
from ebbstore.infrastructure.rebuild import Progress, rebuild_views
from ebbstore.infrastructure.schema import salt_of
from ebbstore.infrastructure.sqlite import SqliteDatabase
from ebbstore.projections.view import Sql, marks, scalar

_COPIED = {"events": ("position",), "segments": ("stream", "next_seq"), "usage": ("id",)}
_TRIES = 5


def backup(engine: Engine, target: Path, progress: Progress) -> None:
    engine.require_open()
    # SQLite would apply a WAL left by an earlier file of this name to the copy.
    for taken in (str(target), f"{target}-wal"):
        if os.path.lexists(taken):
            raise Conflict(f"{taken} exists already. Back up to a new path.")
    try:
        folder = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
        try:
            with closing(SqliteDatabase(str(folder / "copy"), read_only=False)) as copy:
                copy.open(None)
                copy.fill(_Backup(engine, copy, progress).write)
            _require_sound(engine, folder / "copy", progress)
            os.rename(folder / "copy", target)
            sync_folder(target.parent)
        finally:
            shutil.rmtree(folder)
    except OSError as error:
        raise StorageError(f"Cannot write the backup {target}: {error.strerror}.") from error


def _require_sound(engine: Engine, path: Path, progress: Progress) -> None:
    """Whoever rotates backups must not give up a good one for a bad one."""
    copy = Engine(path, None, engine.retention, engine.limits, engine.now, False, read_only=True)
    with closing(copy):
        copy.open()
        found = verify.verify(copy, None, lambda name, *done: progress(f"copy's {name}", *done))
        if problems := found.problems:
            raise ValueCorrupt(f"The store is damaged: {problems[0].detail}. No backup was made.")


class _Backup:
    def __init__(self, engine: Engine, copy: SqliteDatabase, progress: Progress) -> None:
        self._engine = engine
        self._copy = copy
        self._progress = progress

    def write(self, out: Sql) -> None:
        settings = self._engine.database.settings
        out.run("UPDATE settings SET value = ? WHERE name = 'salt'", (settings["salt"],))
        out.salt = salt_of(settings)
        # Objects are outside the snapshot. If one goes before it is fetched, a later snapshot no
        # longer needs it, and the objects fetched so far are kept.
        for _ in range(_TRIES):
            self._engine.read(partial(self._snapshot, out))
            if not (lost := self._fetch_objects(out)):
                break
        else:
            raise ValueMissing(f"The bucket has no sound copy of {lost}. Run `ebbstore verify`.")
        out.run("DELETE FROM parts WHERE blob NOT IN (SELECT id FROM blobs)")
        out.run("UPDATE blobs SET state = 'kept', bucket = 0, due = NULL, layout = NULL")
        rebuild_views(out, self._progress)

    def _snapshot(self, out: Sql, sql: Sql) -> None:
        for table in (*_COPIED, "blobs"):
            out.run(f"DELETE FROM {table}")
        total = log.last_position(sql)
        for table, key in _COPIED.items():
            for page in tables.pages(sql, table, key, 4 if table == "segments" else log.PAGE):
                out.many(f"INSERT INTO {table} VALUES ({marks(page[0])})", page)
                if table == "events":
                    self._progress("log", page[-1][0], total)
        done, total = 0, scalar(sql, "SELECT blobs FROM usage")
        for page in tables.pages(sql, "blobs", ("id",), 64):
            for row in (row for row in page if row[2] is not None):
                out.run(f"INSERT INTO blobs VALUES ({marks(row)})", row)
                if row[1] != "uploaded":
                    self._copy_parts(out, sql, row[0], parts.count(row[3]))
                self._progress("values", done := done + 1, total)

    def _copy_parts(self, out: Sql, sql: Sql, blob: str, total: int) -> None:
        for first in range(self._have(out, blob), total, PARTS_PER_OBJECT):
            count = min(PARTS_PER_OBJECT, total - first)
            run = blobs.read_parts(sql, blob, first, count)
            if not parts.are_sound(blob, run, count):
                raise ValueCorrupt(f"Blob {blob} is damaged. Run `ebbstore verify`.")
            blobs.insert_parts(out, self._copy, blob, run)

    def _fetch_objects(self, out: Sql) -> str | None:
        """Returns the last blob that was missing or damaged, if any."""
        lost = None
        for page in tables.pages(out, "blobs", ("id",), 64):
            for blob, _, _, size, *_, layout in page:
                while layout and (first := self._have(out, blob)) < parts.count(size):
                    run = self._engine.objects.get(blob, layout, first, PARTS_PER_OBJECT)
                    if not parts.are_sound(blob, run, 1):
                        lost = blob
                        break
                    blobs.insert_parts(out, self._copy, blob, run)
        return lost

    def _have(self, out: Sql, blob: str) -> int:
        last = scalar(out, "SELECT max(number) FROM parts WHERE blob = ?", (blob,))
        return 0 if last is None else int(last) + 1
