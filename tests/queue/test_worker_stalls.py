"""A time in which nobody can write takes no attempt from a healthy worker."""

import contextlib
import threading
from datetime import timedelta

import pytest

from ebbstore import StorageError, Worker
from tests.harness import inside
from tests.harness.faults import inject, set_limit
from tests.queue.steps import PATIENCE, admit, states
from tests.servers import eventually


class Writes:
    """Counts a store's tries to write, and holds them back or fails them on demand."""

    def __init__(self, store):
        self.tries, self.failing, self.open = 0, False, threading.Event()
        self.open.set()
        database = inside.database(store)
        self._write, database.write = database.write, self

    def __call__(self, work):
        self.tries += 1
        assert self.open.wait(PATIENCE)
        if self.failing:
            raise StorageError("The database is away.")
        return self._write(work)


@contextlib.contextmanager
def busy(store, count):
    """A worker with this many attempts in hand, each the only one that it will get."""
    release = threading.Event()
    made = admit(store, *map(str, range(count)), max_attempts=1)
    with Worker(store, lambda attempt: release.wait(PATIENCE), concurrency=count):
        try:
            eventually(lambda: len(store.submissions.running()) == count)
            yield made
        finally:
            release.set()


def test_a_rival_that_is_first_to_write_after_a_stall_takes_nothing(open_store, clock):
    owner, rival, admin = open_store(), open_store(), open_store()
    owners, rivals = Writes(owner), Writes(rival)
    with busy(owner, 4) as made, contextlib.ExitStack() as stack:

        def stall(*_):
            owners.open.clear()
            clock.advance(minutes=5)
            stack.enter_context(Worker(rival, lambda attempt: None))
            eventually(lambda: rivals.tries)
            threading.Event().wait(2.5)  # a grace that ran by the clock would be over

        admin.audit.rebuild(progress=stall)
        eventually(lambda: rivals.tries >= 3 or not admin.submissions.running())
        owners.open.set()
        eventually(lambda: not admin.submissions.expired())
    assert states(admin, made) == ["completed"] * 4


@pytest.mark.sqlite_only
def test_an_outage_starts_the_grace_anew(open_store, clock):
    owner, rival = open_store(), open_store()
    owners, rivals = Writes(owner), Writes(rival)
    with busy(owner, 1) as made, Worker(rival, lambda attempt: None):
        eventually(lambda: rivals.tries)
        owners.failing = rivals.failing = True
        clock.advance(minutes=5)
        eventually(lambda: rivals.tries >= 3)
        rivals.failing, before = False, rivals.tries
        eventually(lambda: rivals.tries >= before + 3 or not rival.submissions.running())
        owners.failing = False
        eventually(lambda: not rival.submissions.expired())
    assert states(rival, made) == ["completed"]


@pytest.mark.sqlite_only
def test_an_outcome_outlasts_a_long_outage(store, monkeypatch):
    set_limit(monkeypatch, "worker retry", 0.001)
    writes, (id,) = Writes(store), admit(store, "chat", max_attempts=1)
    with Worker(store, lambda attempt: setattr(writes, "failing", True)):
        eventually(lambda: writes.tries > 60, 10)
        writes.failing = False
        assert store.submissions.wait(id, PATIENCE).state == "completed"


@pytest.mark.sqlite_only
def test_a_worker_can_stop_in_an_outage(store, monkeypatch):
    set_limit(monkeypatch, "worker retry", 0.001)
    writes, made = Writes(store), admit(store, "chat")
    with Worker(store, lambda attempt: setattr(writes, "failing", True)):
        eventually(lambda: writes.failing)
    writes.failing = False
    assert states(store, made) == ["running"]


def test_a_dead_worker_is_recovered_on_a_busy_store_while_uploads_hang(
    open_store, clock, monkeypatch
):
    store, other, done = open_store(), open_store(), threading.Event()
    inject(monkeypatch, "make ready", lambda *_, **__: done.wait(PATIENCE))
    (id,) = admit(store, "chat")
    store.submissions.claim("dead", lease=timedelta(seconds=1))
    clock.advance(seconds=1)

    def completed():
        other.messages.append("busy", "user", "hello")
        other.audit.rebuild()
        return states(store, [id]) == ["completed"]

    with Worker(store, lambda attempt: None):
        try:
            eventually(completed)
        finally:
            done.set()
    assert store.audit.verify().ok
