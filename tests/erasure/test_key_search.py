"""When erase returns, no file of the store holds the conversation's key."""

import contextlib
import os
import signal
import subprocess

import pytest

from ebbstore import Erased, Store, StoreCorrupt
from tests.erasure.crowd import RETENTION, Crowd
from tests.erasure.keys import files_of, key_of, left
from tests.erasure.search import Secrets
from tests.harness.faults import inject
from tests.support import drain, noise, python, sql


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


def say(store):
    name = noise(20)
    store.messages.append(name, "user", noise(300))
    store.outputs.record(name, os.urandom(300_000), tool="read")
    with store.streams.start(name) as writer:
        writer.append(noise(3000))
    return name


def sidecars(url):
    """A piece of each sealed part."""
    return [data[-64:] for (data,) in sql(url, "SELECT data FROM parts")]


def test_the_search_finds_every_fragment_of_sixteen_bytes_at_any_alignment():
    secrets = Secrets()
    secret = secrets.data("bytes", 40)
    for start in range(25):
        for lead in range(8):
            fragment = secret[start : start + 16]
            assert secrets.found_in(bytes(lead) + fragment + bytes(8)) == {"bytes": 1}
    assert not secrets.found_in(secret[:15] + bytes([secret[15] ^ 1]) + bytes(8))


def test_no_key_remains_of_conversations_erased_among_thousands(open_store, clock, url):
    store = open_store(retention=RETENTION)
    crowd = Crowd(store, clock, conversations=1200, doomed=40)
    with held_open(url):
        crowd.fill()
        keys = [key_of(store, url, name) for name in crowd.doomed]
        assert left(url, *keys) == len(keys)
        for name in crowd.doomed:
            assert store.conversations.erase(name).pending == ()
        assert left(url, *keys) == 0
        assert crowd.secrets.found_in(files_of(url)) == {}
    assert store.stats().conversations == len(crowd.others)
    assert store.audit.verify().problems == ()


def test_the_search_finds_the_key_if_the_files_are_not_scrubbed(store, url, monkeypatch):
    key = key_of(store, url, name := say(store))
    for scrub in ("sqlite scrub", "postgres scrub"):
        inject(monkeypatch, scrub, lambda self, wait: None)
    store.conversations.erase(name)
    assert (key,) not in sql(url, "SELECT wrapped FROM secrets")
    assert left(url, key) == 1


@pytest.mark.sqlite_only
@pytest.mark.parametrize("rewritten", ["compacted", "rebuilt", "rekeyed", "restored"])
def test_no_key_remains_in_a_file_that_was_rewritten_before(store, url, tmp_path, rewritten):
    names = [say(store) for _ in range(3)]
    with store.batch():
        for number in range(200):
            names.append(store.messages.append(f"c{number}", "user", "hello").conversation)
    with contextlib.ExitStack() as stack:
        if rewritten == "restored":
            (tmp_path / "elsewhere").mkdir()
            store.backup(url := tmp_path / "elsewhere" / "copy.db")
            store = stack.enter_context(Store(url, scheduler=False))
        elif rewritten == "rekeyed":
            store.rekey(os.urandom(32))
        else:
            (store.compact if rewritten == "compacted" else store.audit.rebuild)()
        keys = [key_of(store, url, name) for name in names[::10]]
        assert left(url, *keys) == len(keys)
        for name in names[::10]:
            store.conversations.erase(name)
        assert left(url, *keys) == 0


@pytest.mark.parametrize(("step", "size"), [(1, 2**12), (3, 2**20)])
def test_an_erasure_killed_halfway_is_finished_by_the_next_opening(
    open_store, url, database, step, size
):
    with open_store() as store:
        key = key_of(store, url, name := say(store))
        for _ in range(10):
            store.outputs.record(name, os.urandom(size), tool="read")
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
    assert left(url, key) == 1 or (database, step) == ("sqlite", 3)  # a checkpoint may come first
    store = open_store()
    assert left(url, key) == 0
    assert sql(url, "SELECT 1 FROM parts UNION SELECT 1 FROM scrubs") == []
    assert database == "postgres" or len(files_of(url)) < 2**20
    assert store.audit.verify().ok
    with pytest.raises(Erased):
        store.messages.append(name, "user", "late")


def test_paused_readers_do_not_keep_the_key_in_the_files(store, url):
    key = key_of(store, url, name := say(store))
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
    assert left(url, key) == 0


@pytest.mark.sqlite_only
def test_erase_waits_for_a_foreign_read_transaction_to_end(store, url):
    key = key_of(store, url, name := say(store))
    code = """
        import sqlite3, sys, time
        snapshot, probe = (sqlite3.connect(sys.argv[1], isolation_level=None) for _ in range(2))
        snapshot.execute("BEGIN")
        print(snapshot.execute("SELECT count(*) FROM events").fetchall(), flush=True)
        while not probe.execute("SELECT 1 FROM conversations WHERE erased").fetchall():
            time.sleep(0.01)
        time.sleep(0.3)
        snapshot.execute("COMMIT")
        sys.stdin.read()
    """
    with python(code, url, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline()
        store.conversations.erase(name)
        assert left(url, key) == 0


@pytest.mark.sqlite_only
def test_a_shared_value_leaves_the_files_with_its_last_owner(store, url):
    key = key_of(store, url, name := say(store))
    store.conversations.fork(name, "copy")
    shared = [key_of(store, url, "copy"), *sidecars(url)]
    store.conversations.erase(name)
    assert (left(url, key), left(url, *shared)) == (0, len(shared))
    store.conversations.erase("copy")
    assert left(url, *shared) == 0


def test_a_write_refused_after_the_erasure_leaves_nothing(store, url):
    writer = store.streams.start(name := say(store))
    store.conversations.erase(name)
    secrets = Secrets()
    with pytest.raises(Erased):
        store.outputs.record(name, secrets.data("late", 200) + os.urandom(3 * 2**20), tool="read")
    with pytest.raises(Erased):
        writer.append(secrets.text("late", 100))
        writer.flush()
    assert sql(url, "SELECT 1 FROM parts UNION SELECT 1 FROM segments") == []
    assert secrets.found_in(files_of(url)) == {}


@pytest.mark.sqlite_only
def test_equal_events_have_different_hashes_so_a_kept_hash_confirms_no_guess(store, url):
    store.conversations.pin("c")
    store.conversations.unpin("c")
    store.conversations.pin("c")
    ((row,),) = sql(url, "SELECT digests FROM events")
    assert len({row[start + 5 : start + 37] for start in range(0, len(row), 37)}) == 3


@pytest.mark.parametrize("damage", [["key"], ["pages"], ["key", "pages"]], ids="+".join)
def test_events_that_were_removed_do_not_pass_for_erased(store, open_store, url, damage):
    store.messages.append("other", "user", "hello")
    token = store.conversations.get(say(store)).token
    if "key" in damage:
        sql(url, "UPDATE secrets SET wrapped = ? WHERE token = ?", bytes(60), token)
    if "pages" in damage:
        sql(url, "DELETE FROM pages WHERE token = ?", token)
    problems = open_store().audit.verify().problems
    assert [problem for problem in problems if problem.kind == "chain"], problems


def test_nothing_is_written_under_a_key_that_was_zeroed(store, url):
    store.messages.append("c", "user", "hello")
    sql(url, "UPDATE secrets SET wrapped = ? WHERE token = 1", bytes(60))
    with pytest.raises(StoreCorrupt, match="is gone"):
        store.messages.append("c", "user", "for anybody to read")
    assert sql(url, "SELECT count(*) FROM pages") == [(1,)]


@pytest.mark.sqlite_only
def test_the_space_comes_back_with_no_compact(open_store, url):
    open_store().close()
    empty, names = os.path.getsize(url), [f"c{number}" for number in range(40)]
    with open_store() as store:
        for _ in range(10):
            with store.batch():
                for name in names * 10:
                    store.messages.append(name, "user", noise(1000), key=noise(10))
        seal = store.audit.verify().seal
    assert os.path.getsize(url) > 2_000_000
    with open_store() as store:
        for name in names:
            store.conversations.erase(name)
        drain(store)
        assert store.audit.verify(seal).ok
    assert os.path.getsize(url) - empty <= 4000 * 64 + len(names) * 300
