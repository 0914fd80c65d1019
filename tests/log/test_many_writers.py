import contextlib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebbstore import Conflict, NotFound, Store
from tests.support import python, sql

WRITES = 10


def require_every_write_once_and_in_order(url, writers):
    with Store(url, read_only=True) as store:
        said = [entry.value for entry in store.conversations.timeline("chat", limit=10_000)]
        assert sorted(said, key=lambda pair: pair[0]) == [
            [writer, n] for writer in range(writers) for n in range(WRITES)
        ]
        assert [e.position for e in store.audit.replay()] == list(range(1, len(said) + 1))
        assert store.audit.verify().ok


def write(store, writer):
    for n in range(WRITES):
        store.messages.append("chat", "user", [writer, n])


def test_threads_share_one_store(store, url):
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(write, [store] * 16, range(16)))
    require_every_write_once_and_in_order(url, 16)


def test_threads_that_all_create_one_store_at_once_all_write_to_it(url):
    ready = threading.Barrier(8)

    def create_and_write(writer):
        ready.wait(60)
        with Store(url) as store:
            write(store, writer)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(create_and_write, range(8)))
    require_every_write_once_and_in_order(url, 8)


def test_processes_that_all_create_one_store_at_once_all_write_to_it(url, database):
    code = """
        import sys, ebbstore
        print("ready", flush=True)
        for url in sys.stdin:
            with ebbstore.Store(url.strip()) as store:
                for n in range(int(sys.argv[2])):
                    store.messages.append("chat", "user", [int(sys.argv[1]), n])
            print("done", flush=True)
    """
    urls = [f"{url}{n}" for n in range(12 if database == "sqlite" else 2)]
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(python(code, n, WRITES, stdin=subprocess.PIPE)) for n in range(4)
        ]
        assert [child.stdout.readline() for child in children] == ["ready\n"] * 4
        for each in urls:
            for child in children:
                print(each, file=child.stdin, flush=True)
            assert [child.stdout.readline() for child in children] == ["done\n"] * 4
    for each in urls:
        require_every_write_once_and_in_order(each, 4)


def test_a_write_that_fails_takes_none_of_its_neighbours_with_it(store, url):
    store.messages.append("other", "user", "first", key="taken")

    def fail_after_writing(_):
        for _ in range(WRITES):
            with pytest.raises(NotFound, match="no entry"), store.batch():
                store.messages.append("other", "user", b"never kept")
                store.conversations.retract("other", "0" * 32)
            with pytest.raises(Conflict):
                store.messages.append("other", "user", "second", key="taken")

    with ThreadPoolExecutor(8) as pool:
        failing = pool.map(fail_after_writing, range(4))
        list(pool.map(write, [store] * 4, range(4)))
        list(failing)
    assert store.stats().events == 4 * WRITES + 1
    assert sql(url, "SELECT count(*) FROM blobs") == [(0,)]
    assert store.audit.verify().ok
