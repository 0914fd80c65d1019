"""Whatever goes wrong in a background thread fails its callers, and never hangs them."""

import threading
from datetime import timedelta

import pytest

from ebbstore import AsyncStore, StorageError
from tests.harness.faults import inject, set_limit
from tests.servers import eventually
from tests.support import noise

pytestmark = pytest.mark.sqlite_only


class Fatal(BaseException):
    pass


def die(*_):
    raise Fatal


@pytest.mark.anyio
async def test_a_fault_in_the_writer_fails_the_write_and_the_next_goes_through(url, monkeypatch):
    async with AsyncStore(url) as store:
        with monkeypatch.context() as broken:
            inject(broken, "commit", die)
            with pytest.raises(StorageError, match="Fatal"):
                await store.messages.append("chat", "user", "lost")
        await store.messages.append("chat", "user", "kept")
        assert [entry.value for entry in await store.conversations.timeline("chat")] == ["kept"]


def test_a_waiter_gets_its_answer_although_the_watcher_fails(store, monkeypatch):
    inject(monkeypatch, "watcher look", die)
    writer = store.streams.start("chat")
    follower = store.streams.follow(writer.id)
    writer.append("text")
    assert next(follower).data == "text"


def test_the_scheduler_outlives_a_clock_that_raises_anything(open_store, clock, monkeypatch):
    set_limit(monkeypatch, "scheduler retry", timedelta(0))
    failed = threading.Event()

    def failing_once():
        if threading.current_thread().name == "ebb-scheduler" and not failed.is_set():
            failed.set()
            raise Fatal
        return clock()

    store = open_store(clock=failing_once, scheduler=True)
    store.outputs.record("chat", noise(40_000), tool="read", keep=timedelta(0))
    eventually(lambda: failed.is_set() and store.stats().values == 0)


def test_a_thread_that_cannot_start_is_an_error_to_its_caller(store, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    writer = store.streams.start("chat")
    with monkeypatch.context() as exhausted:
        exhausted.setattr(threading.Thread, "start", refuse)
        with pytest.raises(StorageError, match="thread"):
            writer.append("refused")
    writer.append("kept")
    assert store.values.read(writer.complete().message) == "kept"
