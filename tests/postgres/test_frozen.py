"""A client that stops, at any point, loses its locks."""

import contextlib
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.harness import inside
from tests.harness.faults import set_limit
from tests.servers import PgBouncer, eventually
from tests.support import sql

pytestmark = pytest.mark.postgres_only
WAITING = "SELECT query_start FROM pg_stat_activity WHERE wait_event_type = 'Lock'"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    set_limit(monkeypatch, "postgres lock wait", 0.05)


@pytest.fixture
def impatient(monkeypatch):
    set_limit(monkeypatch, "postgres frozen after", 0.5)


@pytest.fixture
def thaw():
    return threading.Event()


@pytest.fixture
def threads(thaw, proxy):
    with ThreadPoolExecutor() as pool:
        yield pool
        thaw.set()
        proxy.reading.set()


def freeze_in_mid_request(proxy, thaw):
    """The server gets the first message of the next commit, and no more."""
    frozen = threading.Event()

    def freeze(link):
        cut = 1 + int.from_bytes(link.batch[1:5])
        link.server.sendall(link.batch[:cut])
        link.batch = link.batch[cut:]
        frozen.set()
        thaw.wait()

    proxy.at_commit(freeze)
    return frozen


def texts(store):
    return [entry.value for entry in store.conversations.timeline("chat")]


def test_a_writer_frozen_in_mid_request_is_ended(remote, store, proxy, threads, thaw, impatient):
    frozen = freeze_in_mid_request(proxy, thaw)
    late = threads.submit(remote.messages.append, "chat", "user", "frozen")
    assert frozen.wait(30)
    threads.submit(store.messages.append, "chat", "user", "healthy").result(30)
    thaw.set()
    late.result(30)
    assert texts(store) == ["healthy", "frozen"]


def test_an_upload_frozen_in_mid_request_is_ended(remote, store, proxy, threads, thaw, impatient):
    data, frozen = os.urandom(5 * 2**20), freeze_in_mid_request(proxy, thaw)
    late = threads.submit(remote.outputs.record, "chat", io.BytesIO(data), tool="t")
    assert frozen.wait(30)
    threads.submit(store.audit.rebuild).result(30)
    thaw.set()
    assert store.values.read(late.result(30).ref) == data


def test_a_writer_that_is_only_slow_is_waited_for(remote, store, proxy, url, threads, thaw):
    frozen = freeze_in_mid_request(proxy, thaw)
    slow = threads.submit(remote.messages.append, "chat", "user", "slow")
    assert frozen.wait(30)
    quick, tries = threads.submit(store.messages.append, "chat", "user", "quick"), set()
    eventually(lambda: tries.update(sql(url, WAITING)) or len(tries) > 3)
    thaw.set()
    slow.result(30), quick.result(30)
    assert texts(store) == ["slow", "quick"]


def test_the_server_alone_ends_a_writer_frozen_after_sending_early(
    open_store, threads, thaw, monkeypatch
):
    """So it goes even if no waiter has the right to end it."""
    store, frozen = open_store(), threading.Event()
    for n in range(40):
        store.messages.append("old", "user", f"message {n}")
    set_limit(monkeypatch, "postgres idle limit", 1)
    late = threads.submit(
        open_store().audit.rebuild, progress=lambda *_: (frozen.set(), thaw.wait())
    )
    assert frozen.wait(30)
    threads.submit(store.messages.append, "chat", "user", "healthy").result(30)
    thaw.set()
    late.result(30)
    assert store.audit.verify().problems == ()


def test_a_reader_that_takes_no_answer_is_ended_for_a_rebuild(
    remote, store, proxy, url, threads, impatient
):
    def read_much(session):
        session.all("SELECT 1")
        if not stalled:
            stalled.append(proxy.reading.clear())
        return len(session.all("SELECT repeat('x', 1000000) FROM generate_series(1, 50)"))

    stalled = []
    late = threads.submit(inside.read, remote, read_much)
    eventually(lambda: sql(url, "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'ClientWrite'"))
    threads.submit(store.audit.rebuild).result(30)
    proxy.reading.set()
    assert late.result(30) == 50


def test_a_stalled_session_that_is_not_the_stores_is_left_alone(
    store, url, schema, threads, impatient
):
    address = PgBouncer.bypass(url).partition("?")[0]
    with contextlib.closing(psycopg.connect(address)) as other:
        other.execute(f"LOCK {schema}.events")
        connection = other.pgconn
        connection.enter_pipeline_mode()
        connection.send_query_params(b"SELECT 1", None)
        connection.send_flush_request()
        connection.flush()
        write = threads.submit(store.messages.append, "chat", "user", "hello")
        stalled = (
            "SELECT 1 FROM pg_stat_activity WHERE pid = ? AND state = 'active'"
            " AND state_change < now() - interval '1.5 s'"
        )
        eventually(lambda: write.done() or sql(url, stalled, connection.backend_pid))
        assert not write.done()
    write.result(30)
