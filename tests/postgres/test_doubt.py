"""The connection is cut at COMMIT. The write is neither doubled nor reported as lost."""

import io
import os

import pytest

from ebbstore import StorageError
from tests.harness.faults import set_limit
from tests.servers import eventually
from tests.support import sql

pytestmark = pytest.mark.postgres_only
cuts = pytest.mark.parametrize("cut", ["lose_request", "lose_answer"])
WAITING = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"


def texts(store):
    return [entry.value for entry in store.conversations.timeline("chat")]


@cuts
def test_a_write_without_a_key_is_stored_once(remote, store, proxy, cut):
    proxy.at_commit(getattr(proxy, cut))
    message = remote.messages.append("chat", "user", "hello")
    assert proxy.fired
    assert store.messages.get(message.id) == message
    assert texts(store) == ["hello"]


@cuts
def test_a_claim_is_counted_once_and_returned(remote, store, proxy, cut):
    first = store.submissions.admit("a", "one")
    second = store.submissions.admit("b", "two")
    proxy.at_commit(getattr(proxy, cut))
    attempt = remote.submissions.claim("worker")
    proxy.at_commit(getattr(proxy, cut))
    attempt.complete()
    assert proxy.fired
    assert (attempt.submission.id, attempt.number) == (first.id, 1)
    assert store.submissions.get(first.id).state == "completed"
    assert store.submissions.runnable() == [second]


@cuts
def test_staged_parts_are_stored_once(remote, store, proxy, cut):
    data = os.urandom(5 * 2**20)
    proxy.at_commit(getattr(proxy, cut))
    output = remote.outputs.record("chat", io.BytesIO(data), tool="t")
    assert proxy.fired
    assert store.values.read(output.ref) == data
    assert store.audit.verify().problems == ()


@cuts
def test_chunks_are_stored_once(remote, store, proxy, cut):
    with remote.streams.start("chat") as writer:
        proxy.at_commit(getattr(proxy, cut))
        writer.append("one")
        writer.flush()
        assert proxy.fired
        writer.append("two")
    assert [chunk.data for chunk in store.streams.read(writer.id)] == ["one", "two"]


def test_a_repeat_that_is_cut_too_is_stored_once(remote, store, proxy):
    for cut in (proxy.lose_request, proxy.lose_request, proxy.lose_answer):
        proxy.at_commit(cut)
    remote.messages.append("chat", "user", "hello")
    assert proxy.fired
    assert texts(store) == ["hello"]


def test_a_commit_that_arrives_after_the_reconnection_is_waited_for(remote, store, proxy, url):
    def deliver_late(link):
        link.cut_client()
        eventually(lambda: sql(url, WAITING))
        proxy.lose_answer(link)

    proxy.at_commit(deliver_late)
    message = remote.messages.append("chat", "user", "hello")
    assert [entry.id for entry in store.conversations.timeline("chat")] == [message.id]
    assert sum("INSERT INTO events" in each for trip in proxy.trips for each in trip) == 1


def test_a_doubt_that_cannot_be_settled_is_reported_as_one(remote, store, proxy, monkeypatch):
    def commit_and_vanish(link):
        proxy.refusing = True
        proxy.lose_answer(link)
        proxy.cut_all()

    proxy.at_commit(commit_and_vanish)
    with monkeypatch.context() as patch:
        set_limit(patch, "postgres reconnect", 0.1)
        with pytest.raises(StorageError, match="not known whether"):
            remote.messages.append("chat", "user", "hello", key="k")
    proxy.refusing = False
    remote.messages.append("chat", "user", "hello", key="k")
    assert texts(store) == ["hello"]
