"""How a store uses its connections."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebbstore import Store
from tests.harness.faults import set_limit
from tests.servers import eventually
from tests.support import sql

pytestmark = pytest.mark.postgres_only


@pytest.fixture
def url(database, postgres):
    """Never through a pooler, whose own connections the server would show."""
    return postgres.new_url(direct=True)


@pytest.fixture
def named(url, schema):
    with Store(f"{url}&application_name={schema}", scheduler=False) as store:
        store.messages.append("chat", "user", "hi")
        yield store


@pytest.fixture
def states(url, schema):
    query = "SELECT state FROM pg_stat_activity WHERE application_name = ?"
    return lambda: [state for (state,) in sql(url, query, schema)]


def read_at_once(store, threads=30):
    with ThreadPoolExecutor(threads) as pool:
        assert all(pool.map(lambda _: store.conversations.timeline("chat"), range(10 * threads)))


def test_a_read_does_not_wait_for_the_end_of_its_transaction(remote, proxy):
    remote.messages.append("chat", "user", "hi")
    proxy.delays_lone_commits = True
    assert len(remote.conversations.timeline("chat")) == 1
    remote.messages.append("chat", "user", "again")
    assert len(remote.conversations.timeline("chat")) == 2


def test_a_first_history_takes_three_round_trips(store, remote, proxy):
    for number in range(50):
        store.messages.append("chat", "user", str(number))
    remote.conversations.get("chat")
    proxy.delays_lone_commits = True
    proxy.trips.clear()
    assert len(remote.conversations.map("chat", repr)) == 50
    assert sum("COMMIT" not in trip for trip in proxy.trips) == 3


def test_reads_leave_no_transaction_open_and_at_most_ten_connections(named, states):
    read_at_once(named)
    eventually(lambda: set(states()) == {"idle"})
    assert 1 < len(states()) <= 10
    named.close()
    eventually(lambda: not states())


def test_spare_connections_are_closed_in_time(named, states, monkeypatch):
    read_at_once(named)
    set_limit(monkeypatch, "postgres unused", 0.2)
    eventually(lambda: named.conversations.get("chat") and len(states()) == 1)


def test_threads_share_the_few_connections_that_a_role_may_have(store, url, role, as_writer):
    store.messages.append("chat", "user", "hi")
    sql(url, f"ALTER ROLE {role} CONNECTION LIMIT 2")
    done, reads = threading.Event(), [0] * 8

    def read(thread):
        while not done.is_set():
            reads[thread] += len(limited.conversations.timeline("chat"))

    with Store(as_writer, scheduler=False) as limited, ThreadPoolExecutor(len(reads)) as pool:
        readers = pool.map(read, range(len(reads)))
        try:
            for _ in range(50):
                limited.messages.append("other", "user", "hi")
            eventually(lambda: min(reads) >= 50)
        finally:
            done.set()
        list(readers)
    assert max(reads) < 20 * min(reads)
