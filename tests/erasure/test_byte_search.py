"""When erase returns, no file of the store holds a fragment of the conversation."""

import contextlib
import signal
import subprocess

import pytest

from ebbstore import Erased, Store
from tests.erasure.crowd import RETENTION, Crowd
from tests.erasure.search import Secrets, contents
from tests.support import python, sql

pytestmark = pytest.mark.sqlite_only

KINDS = {
    *("id", "key", "meta", "tool", "role", "owner", "error", "media type", "file name", "mask"),
    *("bytes", "text", "text, compressed", "json", "attachment", "chunk", "digest in hex"),
}


@contextlib.contextmanager
def held_open(url):
    """Another process with the store open, so that the WAL is never removed by a last close."""
    code = """
        import sys
        from ebbstore import Store
        with Store(sys.argv[1], scheduler=False) as store:
            print(store.stats().events, flush=True)
            sys.stdin.read()
    """
    with python(code, url, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
        assert process.poll() is None


def say(store, secrets):
    name = secrets.text("id")
    secrets.digests(
        store.messages.append(name, "user", secrets.text("text", 300)).ref,
        store.outputs.record(name, secrets.data("bytes", 300_000), tool="read").ref,
    )
    with store.streams.start(name) as writer:
        writer.append(secrets.text("chunk", 3000))
    return name


def test_the_search_finds_every_fragment_of_sixteen_bytes_at_any_alignment():
    secrets = Secrets()
    secret = secrets.data("bytes", 40)
    for start in range(25):
        for lead in range(8):
            fragment = secret[start : start + 16]
            assert secrets.found_in(bytes(lead) + fragment + bytes(8)) == {"bytes": 1}
    assert not secrets.found_in(secret[:15] + bytes([secret[15] ^ 1]) + bytes(8))


def test_nothing_remains_of_conversations_erased_among_thousands(open_store, clock, url, tmp_path):
    store = open_store(retention=RETENTION)
    crowd = Crowd(store, clock, conversations=2000, doomed=200)
    with held_open(url):
        crowd.fill()
        assert set(crowd.secrets.found_in(contents(tmp_path))) >= KINDS
        for name in crowd.doomed:
            store.conversations.erase(name)
        assert crowd.secrets.found_in(contents(tmp_path), most=20) == {}
    assert store.stats().conversations == len(crowd.others)
    assert store.audit.verify().problems == ()


@pytest.mark.parametrize("rewritten", ["compacted", "rebuilt", "restored"])
def test_nothing_remains_in_a_file_that_was_rewritten_before(store, tmp_path, rewritten):
    secrets, folder = Secrets(), tmp_path
    names = [say(store, source) for source in (secrets, Secrets()) * 3]
    with contextlib.ExitStack() as stack:
        if rewritten == "restored":
            (folder := tmp_path / "elsewhere").mkdir()
            store.backup(folder / "copy.db")
            store = stack.enter_context(Store(folder / "copy.db", scheduler=False))
        else:
            (store.compact if rewritten == "compacted" else store.audit.rebuild)()
        assert secrets.found_in(contents(folder))
        for name in names[::2]:
            store.conversations.erase(name)
        assert secrets.found_in(contents(folder)) == {}


@pytest.mark.parametrize("step", [1, 3])
def test_an_erasure_killed_halfway_is_finished_by_the_next_opening(open_store, url, tmp_path, step):
    secrets = Secrets()
    with open_store() as store:
        name = say(store, secrets)
        for _ in range(10):
            store.outputs.record(name, secrets.data("bytes", 200) + bytes(2**20), tool="read")
            store.outputs.record(name, Secrets().data("", 2**20), tool="read")
    code = """
        import os, signal, sys
        from ebbstore import Store
        def die(stage, done, total):
            if stage == "sidecars" and done == int(sys.argv[3]):
                os.kill(os.getpid(), signal.SIGKILL)
        Store(sys.argv[1], scheduler=False).conversations.erase(sys.argv[2], progress=die)
    """
    with python(code, url, name, step) as process:
        assert process.wait() == -signal.SIGKILL
    assert secrets.found_in(contents(tmp_path))
    store = open_store()
    assert secrets.found_in(left := contents(tmp_path)) == {}
    assert len(left) < 2**20
    assert store.audit.verify().ok
    with pytest.raises(Erased):
        store.messages.append(name, "user", "late")


def test_paused_readers_do_not_keep_erased_bytes_in_the_files(store, tmp_path):
    secrets = Secrets()
    name = say(store, secrets)
    _, output, stream = store.conversations.timeline(name)
    readers = [
        store.audit.replay(),
        store.audit.follow(),
        store.subscribe(),
        store.streams.read(stream.id),
        store.values.open(output.ref),
    ]
    for reader in readers:
        next(reader)
    store.conversations.erase(name)
    assert secrets.found_in(contents(tmp_path)) == {}


def test_erase_waits_for_a_foreign_read_transaction_to_end(store, url, tmp_path):
    secrets = Secrets()
    name = say(store, secrets)
    code = """
        import sqlite3, sys, time
        snapshot, probe = (sqlite3.connect(sys.argv[1], isolation_level=None) for _ in range(2))
        snapshot.execute("BEGIN")
        print(snapshot.execute("SELECT count(*) FROM events").fetchall(), flush=True)
        while not probe.execute("SELECT 1 FROM events WHERE blank").fetchall():
            time.sleep(0.01)
        time.sleep(0.3)
        snapshot.execute("COMMIT")
        sys.stdin.read()
    """
    with python(code, url, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline()
        store.conversations.erase(name)
        assert secrets.found_in(contents(tmp_path)) == {}


def test_a_shared_value_leaves_the_files_with_its_last_owner(store, tmp_path):
    secrets = Secrets()
    name = say(store, secrets)
    store.conversations.fork(name, "copy")
    store.conversations.erase(name)
    found = secrets.found_in(contents(tmp_path))
    assert "bytes" in found
    assert "id" not in found
    store.conversations.erase("copy")
    assert secrets.found_in(contents(tmp_path)) == {}


def test_a_write_refused_after_the_erasure_leaves_nothing_in_the_files(store, tmp_path):
    secrets = Secrets()
    name = say(store, secrets)
    writer = store.streams.start(name)
    store.conversations.erase(name)
    with pytest.raises(Erased):
        store.outputs.record(name, secrets.data("late", 3 * 2**20), tool="read")
    with pytest.raises(Erased):
        writer.append(secrets.text("late", 100))
        writer.flush()
    assert secrets.found_in(contents(tmp_path)) == {}


def test_equal_events_have_different_hashes_so_a_kept_hash_confirms_no_guess(store, url):
    store.conversations.pin("c")
    store.conversations.unpin("c")
    store.conversations.pin("c")
    assert sql(url, "SELECT count(DISTINCT digest) FROM events") == [(3,)]


def test_no_row_that_can_move_ever_holds_a_secret(open_store, clock, url):
    """A stale copy of a view's row is too rare for the search of the files to be sure of one."""
    crowd = Crowd(open_store(retention=RETENTION), clock, conversations=12, doomed=4)
    crowd.fill()
    tables = {name for (name,) in sql(url, "SELECT name FROM sqlite_master WHERE type = 'table'")}

    def found_in(tables):
        cells = [
            cell for name in tables for row in sql(url, f"SELECT * FROM {name}") for cell in row
        ]
        data = b"".join(cell if isinstance(cell, bytes) else str(cell).encode() for cell in cells)
        return set(crowd.secrets.found_in(data))

    assert found_in({"events"}) >= {"id", "key", "meta", "tool", "digest in hex"}
    assert found_in(tables - {"events", "parts", "segments"}) == set()
