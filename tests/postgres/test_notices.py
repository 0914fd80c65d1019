"""LISTEN/NOTIFY wakes waiters, and nothing depends on it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebbstore import WaitTimeout, Worker
from tests.harness.faults import set_limit
from tests.servers import PgBouncer, eventually
from tests.support import sql

pytestmark = pytest.mark.postgres_only


@pytest.fixture
def url(url):
    """Only a direct connection listens."""
    return PgBouncer.bypass(url)


@pytest.fixture
def listeners(url):
    """The backends that began to listen during the test."""
    query = "SELECT pid FROM pg_stat_activity WHERE query LIKE 'LISTEN%%' AND state = 'idle'"
    earlier = set(sql(url, query))
    return lambda: set(sql(url, query)) - earlier


def test_a_notice_alone_wakes_a_worker(remote, store, listeners, monkeypatch):
    set_limit(monkeypatch, "watcher unprompted", 3600)
    done = threading.Semaphore(0)
    with Worker(remote, lambda attempt: done.release(), concurrency=2):
        eventually(listeners)
        for n in range(3):
            store.submissions.admit(f"chat {n}", "hello")
            assert done.acquire(timeout=30)


def test_followers_and_workers_wake_when_every_notice_is_lost(remote, store, proxy, listeners):
    proxy.drop_notices = True
    follower = remote.audit.follow()
    with ThreadPoolExecutor() as pool, Worker(remote, lambda attempt: None):
        first = pool.submit(next, follower)
        eventually(listeners)
        submission = store.submissions.admit("chat", "hello")
        assert first.result(30).position == 1
        assert store.submissions.wait(submission.id, 30).state == "completed"


def test_a_follower_listens_again_after_its_connection_is_cut(remote, store, proxy, listeners):
    follower = remote.audit.follow()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(next, follower)
        old = eventually(listeners)
        proxy.cut_all()
        eventually(lambda: listeners() - old)
        store.messages.append("chat", "user", "hello")
        assert first.result(30).position == 1


def test_a_store_that_stops_waiting_stops_listening(store, listeners):
    submission = store.submissions.admit("chat", "hello")

    def listens():
        with pytest.raises(WaitTimeout):
            store.submissions.wait(submission.id, 0.05)
        return listeners()

    eventually(listens)
    eventually(lambda: not listeners())
