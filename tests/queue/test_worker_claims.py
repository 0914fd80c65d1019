"""A worker claims for all of its free slots at once, and again with each outcome."""

import asyncio
import threading
from queue import SimpleQueue

import pytest

from ebbstore import AsyncStore, Store, StoreCorrupt, Worker
from tests.harness import inside
from tests.harness.faults import inject, real
from tests.queue.steps import PATIENCE, admit


@pytest.fixture
def commits(store, monkeypatch):
    """The topics of each commit's events."""
    found, last = [], [store.stats().events]

    def noting():
        entries = list(store.audit.replay(after=last[0]))
        last[0] += len(entries)
        found.append([entry.topic.rpartition(".")[2] for entry in entries])

    inside.after_each_commit(monkeypatch, store, noting)
    return found


def test_free_slots_are_filled_in_one_commit_and_no_more_handlers_run(store, commits):
    ids, together = admit(store, *"abcdefgh"), threading.Barrier(4, timeout=30)
    running = threading.BoundedSemaphore(4)

    def handler(attempt):
        assert running.acquire(blocking=False)
        together.wait()
        running.release()

    with Worker(store, handler, concurrency=4):
        assert {store.submissions.wait(id, 30).state for id in ids} == {"completed"}
    assert commits[1] == ["claimed"] * 4


def test_an_outcome_and_the_next_claim_share_a_commit(store, commits):
    ids = admit(store, *["chat"] * 3)
    with Worker(store, lambda attempt: None):
        store.submissions.wait(ids[-1], 30)
    assert commits[1:] == [["claimed"], *[["completed", "claimed"]] * 2, ["completed"]]


def test_a_claim_that_fails_does_not_take_the_outcome_with_it(store, monkeypatch):
    def damaged(*_):
        raise StoreCorrupt("The queue is damaged.")

    (id,) = admit(store, "chat")
    with Worker(store, lambda attempt: inject(monkeypatch, "claim", damaged)):
        assert store.submissions.wait(id, 30).state == "completed"


def waiting(store):
    return [(each.state, each.attempts) for each in store.submissions.list()]


def test_ctrl_c_ends_the_claims_that_go_with_outcomes(store, monkeypatch):
    admit(store, *"abc")
    worker = Worker(store, lambda attempt: draining.wait(PATIENCE))
    runtime = inside.runtime(worker)
    draining, wait = threading.Event(), runtime.wait

    async def interrupted(*args):
        monkeypatch.setattr(runtime, "wait", lambda *args: draining.set() or wait(*args))
        raise KeyboardInterrupt

    monkeypatch.setattr(runtime, "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        worker.run()
    assert waiting(store) == [("completed", 1), ("queued", 0), ("queued", 0)]


def test_an_exit_ends_them_too_although_it_waits_for_no_handler(store, monkeypatch):
    admit(store, *"abc")
    threads, exited = SimpleQueue(), threading.Event()

    def handler(attempt):
        threads.put(threading.current_thread())
        exited.wait(PATIENCE)

    async def exiting(*args):  # as a handler of SIGTERM may
        raise SystemExit

    worker = Worker(store, handler)
    monkeypatch.setattr(inside.runtime(worker), "wait", exiting)
    with pytest.raises(SystemExit):
        worker.run()
    exited.set()
    threads.get(timeout=PATIENCE).join(PATIENCE)
    assert waiting(store) == [("completed", 1), ("queued", 0), ("queued", 0)]


def test_claims_that_get_no_thread_spend_no_attempt(store, monkeypatch):
    admit(store, *"abc", max_attempts=1)
    start = threading.Thread.start

    def refusing(thread):
        if thread.name == "ebb-run":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refusing)
    with pytest.raises(RuntimeError, match="new thread"):
        Worker(store, print, concurrency=3).run()
    assert waiting(store) == [("queued", 0)] * 3


def test_a_stop_during_a_claim_gives_all_of_it_back_in_one_commit(store, commits, monkeypatch):
    admit(store, *"abc")
    claim, worker = real("claim"), Worker(store, print, concurrency=3)
    inject(monkeypatch, "claim", lambda *args: worker.stop() or claim(*args))
    worker.run()
    assert commits[1:] == [["claimed"] * 3, ["released"] * 3]


@pytest.mark.parametrize("moment", ["in the commit", "before the task begins"])
def test_a_loop_that_shuts_down_spends_no_attempt_of_the_next_claim(url, monkeypatch, moment):
    claim, ran = real("claim"), []

    async def handler(attempt):
        ran.append(attempt.submission.conversation)

    async def main(store):
        loop, me, cancelled = asyncio.get_running_loop(), asyncio.current_task(), threading.Event()

        def cancel_all():
            for task in asyncio.all_tasks() - {me}:
                task.cancel()
            loop.call_soon(cancelled.set)

        def claiming(*args):
            if ran and not cancelled.is_set():
                loop.call_soon_threadsafe(cancel_all)
                assert cancelled.wait(PATIENCE)
            return claim(*args)

        def starting(work):
            task = loop.create_task(work)
            if ran:
                cancel_all()
            return task

        async with store:
            for name in "ab":
                await store.submissions.admit(name, "work", max_attempts=1)
            serving = loop.create_task(Worker(store, handler).run())
            if moment == "in the commit":
                inject(monkeypatch, "claim", claiming)
            else:
                monkeypatch.setattr(asyncio, "create_task", starting)
            await asyncio.wait([serving])

    asyncio.run(main(AsyncStore(url, scheduler=False)))
    with Store(url, scheduler=False) as store:
        assert (ran, waiting(store)) == (["a"], [("completed", 1), ("queued", 0)])
