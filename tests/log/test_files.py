import contextlib
import os
import shutil
import sqlite3
import stat

import pytest

from ebbstore import InvalidInput, NotFound, StorageError, Store, UnsupportedFormat
from tests.support import output_of, raw, sql

pytestmark = pytest.mark.sqlite_only


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def require_refused_untouched(path, message):
    before, mode = contents(path.parent), path.stat().st_mode
    for read_only in (False, True):
        with pytest.raises(UnsupportedFormat, match=message):
            Store(path, read_only=read_only)
        assert (contents(path.parent), path.stat().st_mode) == (before, mode)


def database_with(*statements):
    def make(path):
        with raw(path) as run:
            for statement in statements:
                run(statement)

    return make


def left_by_a_crash(path):
    """Another program's database, with its only table still in the WAL."""
    live = path.with_name("live")
    with raw(live) as run:
        run("PRAGMA journal_mode = WAL")
        run("CREATE TABLE notes (text)")
        for suffix in ("", "-wal"):
            shutil.copy(f"{live}{suffix}", f"{path}{suffix}")


def with_its_own_lock_file(path):
    """LMDB, for one, names its lock file as we do."""
    path.write_bytes(os.urandom(8192))
    path.with_name(f"{path.name}-lock").write_bytes(b"theirs")


FOREIGN = {
    "text": lambda path: path.write_text("Dear diary,\n" * 1000),
    "one byte": lambda path: path.write_text("\n"),
    "zeros": lambda path: path.write_bytes(bytes(8192)),
    "a database": database_with("CREATE TABLE notes (text)"),
    "a database with our table names": database_with("CREATE TABLE events (position)"),
    "a database in WAL mode": database_with("PRAGMA journal_mode = WAL", "CREATE TABLE t (x)"),
    "an empty database of another program": database_with("PRAGMA application_id = 7"),
    "a database left by a crash": left_by_a_crash,
    "a file with its own lock file": with_its_own_lock_file,
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_file_that_is_not_ours_is_refused_untouched(tmp_path, kind):
    FOREIGN[kind](tmp_path / "theirs")
    require_refused_untouched(tmp_path / "theirs", "theirs is not an ebbstore file")


@pytest.mark.parametrize("moved", [False, True], ids=["in place", "without its lock file"])
def test_a_file_of_a_newer_format_is_refused_untouched(tmp_path, moved):
    path = tmp_path / "store.db"
    Store(path).close()
    sql(path, "PRAGMA user_version = 999")
    if moved:
        os.remove(f"{path}-lock")
    require_refused_untouched(path, "format 999.*Upgrade")


def test_a_newer_format_that_is_still_in_the_wal_is_refused_too(open_store, url):
    open_store()
    sql(url, "PRAGMA user_version = 999")
    with pytest.raises(UnsupportedFormat, match="format 999"):
        open_store()


def test_a_path_that_is_no_regular_file_is_refused_untouched(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    before = {path: path.stat().st_mode for path in tmp_path.iterdir()}
    for path in before:
        with pytest.raises(InvalidInput, match="path of a file"):
            Store(path)
    assert {path: path.stat().st_mode for path in tmp_path.iterdir()} == before


def test_a_mistyped_path_makes_no_folder_and_reading_makes_no_store(tmp_path):
    with pytest.raises(StorageError, match="No such file"):
        Store(tmp_path / "missing" / "store.db")
    with pytest.raises(NotFound, match="no store"):
        Store(tmp_path / "store.db", read_only=True)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("name", ["a b?mode=ro#c%41.db", "file:é🙂.db", "\udcff.db", "it's.db"])
def test_a_store_is_made_under_exactly_the_name_given(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with Store(name) as store:
        message = store.messages.append("chat", "user", "hi")
    assert set(os.listdir()) == {name, f"{name}-lock"}
    with Store(name, read_only=True) as store:
        assert store.messages.get(message.id) == message


@pytest.mark.parametrize("premade", [False, True], ids=["new", "an empty file"])
def test_a_new_stores_files_are_for_their_owner_alone(open_store, tmp_path, premade):
    before = os.umask(0)
    try:
        if premade:
            (tmp_path / "store.db").touch()
        open_store().messages.append("chat", "user", "hi")
    finally:
        os.umask(before)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {f"store.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm", "-lock")}


def test_opening_keeps_a_mode_that_the_owner_has_chosen(open_store, url):
    open_store().close()
    os.chmod(url, 0o640)
    open_store().messages.append("chat", "user", "hi")
    assert stat.S_IMODE(os.stat(url).st_mode) == 0o640


def test_every_connection_uses_the_wal_and_syncs_in_full(open_store, monkeypatch):
    connections, connect = [], sqlite3.connect

    def careless(*args, **options):
        """As in a build of SQLite whose default is not to sync."""
        connections.append(connection := connect(*args, **options))
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    monkeypatch.setattr(sqlite3, "connect", careless)
    store = open_store()
    store.messages.get(store.messages.append("chat", "user", "hi").id)
    settings = []
    for connection in connections:
        with contextlib.suppress(sqlite3.ProgrammingError):  # closed again
            query = "SELECT * FROM pragma_journal_mode, pragma_synchronous"
            settings += connection.execute(query).fetchall()
    assert len(settings) >= 2 and set(settings) == {("wal", 2)}


def test_a_write_that_returned_outlives_its_process(open_store, url):
    code = """
        import os, sys, ebbstore
        store = ebbstore.Store(sys.argv[1])
        print(store.messages.append("chat", "user", b"x" * 40_000).ref.id, flush=True)
        os._exit(0)
    """
    ref = output_of(code, url).strip()
    assert open_store().values.read(ref) == b"x" * 40_000
