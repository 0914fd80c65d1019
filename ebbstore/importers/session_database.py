"""The database of an Agents SDK `SQLiteSession`, read without changing or adding a file.

The table of messages may have any name. Skipped and counted are rows that hold no JSON object,
sessions whose conversation was erased, and the branches of an `AdvancedSQLiteSession` but `main`.
"""

import json
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from ebbstore import InvalidInput, StorageError
from ebbstore.importers.parsing import Calls, ParsedEntry, ParseState
from ebbstore.integrations.core import session_items

_COPIES = 5
# The SDK lets its user name the table.
_TABLES = """
    SELECT t.name FROM sqlite_master t WHERE t.type = 'table' AND t.rootpage > 0 AND 4 = (
        SELECT count(*) FROM pragma_table_info(t.name) c
        WHERE c.name IN ('id', 'session_id', 'message_data', 'created_at')
    )
"""
# AdvancedSQLiteSession keeps the items of all its branches in the one table.
_ON_OTHER_BRANCH = """
    id IN (SELECT message_id FROM message_structure GROUP BY 1 HAVING NOT max(branch_id = 'main'))
"""


def is_database(path: Path) -> bool:
    """Asks SQLite, because closing a file by other means drops this process's locks on it."""
    try:
        with _connect(path.resolve(), "immutable=1") as database:
            return bool(database.execute("PRAGMA page_count").fetchone()[0])
    except sqlite3.Error as error:
        return error.sqlite_errorcode not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN)
    except UnicodeDecodeError:  # SQLite's message quotes a damaged schema
        return True


def entries(
    path: Path, state: ParseState, advance: Callable[[int], None]
) -> Iterator[tuple[str, ParsedEntry]]:
    """Each item with its session's id, a session at a time."""
    try:
        with _snapshot(path.resolve()) as database:
            yield from _entries(_rows(database), state, advance)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise InvalidInput(f"SQLite cannot read this database: {str(error)!r}.") from None


def _entries(
    rows: sqlite3.Cursor, state: ParseState, advance: Callable[[int], None]
) -> Iterator[tuple[str, ParsedEntry]]:
    current, calls = None, Calls()
    for done, row in enumerate(rows, 1):
        session, state.place = row["session"], f"row {row['id']!r}"
        advance(done)
        if session != current:
            current, calls = session, Calls()
        if row["on_other_branch"]:
            state.skip("item of a branch other than main")
        elif session is None or (item := _item(row["message_data"])) is None:
            state.skip("row that holds no item")  # the SDK passes over these too
        else:
            packed = session_items.pack(item)
            name = packed.name
            if call := session_items.call_in(packed.meta):
                calls.made(call.id, call.tool, turn=done)
            elif packed.is_output:
                name = calls.answered(session_items.call_id(item), name)
            at = _time(row["created"])
            entry = ParsedEntry(packed.is_output, name, packed.value, at, packed.meta)
            if packed.is_output:  # 0.1.0 kept some kinds of result whole, as messages
                whole = ParsedEntry(False, item["type"], item, at, {session_items.MARK: {}})
                entry = replace(entry, former=whole)
            yield session.decode(), entry


def _rows(database: sqlite3.Connection) -> sqlite3.Cursor:
    tables = [name for (name,) in database.execute(_TABLES)]
    if not tables:
        raise InvalidInput("This SQLite database has no table of SQLiteSession messages.")
    if len(tables) > 1:
        raise InvalidInput(f"This database has several tables of messages: {tables}. Keep one.")
    table = tables[0].replace('"', '""')
    branched = database.execute("PRAGMA table_info(message_structure)").fetchall()
    database.text_factory = bytes  # so that one damaged row does not end the query
    database.row_factory = sqlite3.Row
    return database.execute(
        "SELECT id, CAST(session_id AS TEXT) AS session, message_data,"
        f" CAST(created_at AS TEXT) AS created, {_ON_OTHER_BRANCH if branched else 0}"
        f' AS on_other_branch FROM "{table}" ORDER BY session_id, id'
    )


def _item(data: bytes) -> session_items.Item | None:
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(item := json.loads(data), dict):
            return item
    return None


def _time(created: bytes | None) -> datetime | None:
    try:
        moment = datetime.fromisoformat((created or b"").decode())
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC)  # CURRENT_TIMESTAMP is in UTC


@contextmanager
def _snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """Even a read-only connection makes side files, and an immutable one misses the WAL."""
    if all(Path(f"{path}{suffix}").exists() for suffix in ("-wal", "-shm")):
        with _connect(path, "mode=ro&readonly_shm=1") as database:
            yield database
        return
    for _ in range(_COPIES):
        with TemporaryDirectory(prefix="ebbstore-import-") as folder:
            copy, before = Path(folder, "copy"), _versions(path)
            for suffix in before:
                with suppress(FileNotFoundError):
                    shutil.copyfile(f"{path}{suffix}", f"{copy}{suffix}")
            if _versions(path) == before:
                with _connect(copy, "mode=rw") as database:
                    yield database
                return
    raise StorageError("The database kept changing while it was copied. Try again.")


def _versions(path: Path) -> dict[str, tuple[int, int]]:
    versions = {}
    for suffix in ("", "-wal", "-journal"):
        with suppress(FileNotFoundError):
            status = Path(f"{path}{suffix}").stat()
            versions[suffix] = (status.st_size, status.st_mtime_ns)
    return versions


def _connect(path: Path, options: str) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{path.as_uri()}?{options}", uri=True, timeout=30))
