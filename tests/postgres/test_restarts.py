"""The server goes away and comes back."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest

from ebbstore import StorageError, Store
from tests.harness.faults import set_limit
from tests.servers import eventually


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_writers_and_a_follower_carry_on_through_a_restart(own_server, mode):
    url, stop, written = own_server.new_url(), threading.Event(), ([], [], [])

    def write(store, ids):
        for n in count():
            ids.append(store.messages.append("chat", "user", f"message {n}").id)
            if stop.wait(0.002):
                return

    with Store(url) as one, Store(url) as other, ThreadPoolExecutor(4) as pool:
        follower = other.audit.follow()
        followed = pool.submit(lambda: [entry.position for entry in islice(follower, 40)])
        writers = [
            pool.submit(write, *pair) for pair in zip((one, one, other), written, strict=True)
        ]
        try:
            eventually(lambda: all(written))
            own_server.stop(mode)
            before = max(map(len, written))
            own_server.start()
            eventually(lambda: min(map(len, written)) > before + 20)
        finally:
            stop.set()
        for writer in writers:
            writer.result()
        stored = [entry.id for entry in one.conversations.timeline("chat", limit=100_000)]
        assert sorted(stored) == sorted(id for ids in written for id in ids)
        assert followed.result(30) == list(range(1, 41))
        assert [entry.position for entry in islice(follower, len(stored) - 40)][-1] == len(stored)
        assert one.audit.verify().problems == ()


def test_a_long_outage_is_an_error_that_names_its_cause_and_passes(own_server, monkeypatch):
    with Store(own_server.new_url(), scheduler=False) as store:
        own_server.stop()
        try:
            with monkeypatch.context() as patch:
                set_limit(patch, "postgres reconnect", 0.1)
                with pytest.raises(StorageError, match="Connection refused"):
                    store.messages.append("chat", "user", "lost")
        finally:
            own_server.start()
        store.messages.append("chat", "user", "kept")
        assert [entry.value for entry in store.conversations.timeline("chat")] == ["kept"]


def test_acknowledged_writes_survive_a_crash_where_commits_are_set_not_to_wait(own_server):
    url = f"{own_server.new_url()}&options=-csynchronous_commit%3Doff"
    with Store(url, scheduler=False) as store:
        for n in range(20):
            store.messages.append("chat", "user", f"message {n}")
        own_server.stop("immediate")
        own_server.start()
        assert len(store.conversations.timeline("chat")) == 20
