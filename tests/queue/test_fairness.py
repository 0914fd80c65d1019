"""Owners take turns, priorities go first, and limits hold."""

import threading
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from itertools import count

import pytest

from ebbstore import AsyncStore, Queue, Suspended, Worker
from tests.servers import eventually

MINUTE = timedelta(minutes=1)


@pytest.fixture
def send(store):
    numbers = count()

    def send(owner, times=1, **options):
        for _ in range(times):
            name = f"{owner}{next(numbers)}"
            if owner != "-":
                store.conversations.update(name, owner=owner)
            sent = store.submissions.admit(name, "go", **options)
        return sent

    yield send
    assert store.audit.verify().problems == ()


def claims(store, most=100, *, complete=False, **options):
    found = []
    while len(found) < most and (attempt := store.submissions.claim("worker", **options)):
        found.append(attempt)
        if complete:
            attempt.complete()
    return found


def names(attempts):
    return " ".join(each.submission.conversation for each in attempts)


def held_by(store):
    return [queue.held_by for queue in store.stats().queues]


@pytest.mark.parametrize("complete", [False, True])
def test_owners_take_turns_and_each_one_s_oldest_goes_first(store, send, complete):
    send("a", 3), send("-", 2), send("b", 2)
    assert names(claims(store, complete=complete)) == "a0 -3 b5 a1 -4 b6 a2"


def test_a_worker_s_one_claim_for_all_its_slots_is_as_fair(store, send):
    send("a", 20), send("b", 2), send("c")
    started, all_in = [], threading.Barrier(6)

    def handle(attempt):
        started.append(attempt.submission.conversation)
        worker.stop() if all_in.wait(20) == 0 else None
        all_in.wait(20)

    (worker := Worker(store, handle, concurrency=6)).run()
    assert sorted(started) == ["a0", "a1", "a2", "b20", "b21", "c22"]


def test_without_owners_the_oldest_goes_first_across_queues(store, send):
    send("-", 2, queue="x"), send("-", queue="y"), send("-", queue="x"), send("-", queue="y")
    assert names(claims(store, queues=["y", "x"])) == "-0 -1 -2 -3 -4"


def test_a_message_beside_a_flood_takes_the_next_slot(store, send):
    send("a", 30)
    for number in 30, 31:
        claims(store, 3, complete=True)
        send("b")
        assert names(claims(store, 1, complete=True)) == f"b{number}"


def test_it_does_so_too_when_the_flood_s_waits_time_out(store, send, clock):
    send("a", 120)
    for attempt in claims(store, 120):
        with suppress(Suspended):
            attempt.sleep("nap", MINUTE)
    clock.advance(minutes=2)
    send("b")
    assert names(claims(store, 2)) == "b120 a0"


def test_work_follows_its_conversation_to_a_new_owner(store, send):
    send("a", 3)
    store.conversations.update("a2", owner="b")
    store.conversations.update("a0", owner=None)
    store.conversations.erase("a1")
    assert names(claims(store)) == "a0 a2"
    send("c", 2), store.conversations.erase_owner("c")
    assert not claims(store)


def test_higher_priority_goes_first(store, send):
    send("a"), send("b", priority=-1), send("a", 2, priority=5), send("c", priority=5)
    assert names(claims(store)) == "a2 c4 a3 a0 b1"


def test_urgent_work_hurries_the_turn_that_it_is_behind(store, send):
    send("a", 2), send("a", priority=-5)
    urgent = store.submissions.admit("a2", "now", priority=1)
    found = claims(store, complete=True)
    assert names(found) == "a2 a2 a0 a1" and found[1].submission.id == urgent.id
    send("a"), send("a", priority=-5)
    store.submissions.abort(store.submissions.admit("a4", "now", priority=1).id)
    assert names(claims(store)) == "a3 a4"


def test_children_and_retries_inherit_priority_and_owner(store, send):
    store.queues.set("default", per_owner=1)
    sent = send("a", priority=3)
    (parent,) = claims(store)
    assert parent.spawn("other", "calm", "go", priority=0).priority == 0
    child = parent.spawn("child", "sub", "go")
    assert child.priority == 3 and not claims(store)
    with pytest.raises(Suspended):
        parent.wait_settled(child.id)
    assert names(claims(store, complete=True)) == "sub a0 calm"
    send("b", priority=3)
    (failing,) = claims(store)
    failing.fail("oops")
    assert store.submissions.retry(failing.submission.id).priority == sent.priority


def test_concurrency_holds_across_stores_and_a_rebuild(store, open_store, send):
    assert store.queues.set("default", concurrency=2) == Queue("default", 2)
    send("a", 2), send("b", 2), send("a", queue="other")
    first, other = claims(store, 1), open_store()
    assert len(claims(other)) == 1 and held_by(store) == ["concurrency", None]
    store.audit.rebuild()
    before = store.audit.position()
    assert not claims(store) and not claims(other) and store.audit.position() == before
    assert names(claims(store, queues=["default", "other"])) == "a4"
    first[0].complete()
    assert names(claims(other)) == "b3"  # that was a's turn in both queues


def test_an_owner_at_its_limit_holds_up_nobody_else(store, send):
    store.queues.set("default", per_owner=2)
    send("a", 5), send("b"), send("-", 3)
    found = claims(store)
    assert names(found) == "a0 b5 -6 a1 -7" and held_by(store) == ["per_owner"]
    found[0].requeue(MINUTE)
    assert names(claims(store)) == "a2"


def test_no_period_has_more_starts_than_the_rate(store, open_store, send, clock):
    store.queues.set("default", rate=(3, MINUTE))
    send("a", 9)
    assert len(claims(store, 2, complete=True)) == 2
    clock.advance(seconds=40)
    assert len(claims(store, complete=True)) == 1 and held_by(store) == ["rate"]
    store.conversations.erase("a0")
    clock.advance(seconds=19)
    assert not claims(open_store())
    clock.advance(seconds=1)
    assert len(claims(store, complete=True)) == 2
    store.audit.rebuild()
    clock.advance(seconds=40)
    assert len(claims(store, complete=True)) == 1


def test_a_pause_spends_no_attempt_and_no_deadline(store, send, clock):
    send("a", 2, timeout=10 * MINUTE)
    claims(store, 1)[0].requeue(MINUTE)
    store.queues.set("default", paused=True)
    clock.advance(days=1)
    assert not claims(store) and held_by(store) == ["paused"]
    store.queues.set("default")
    retry, fresh = [each.submission for each in claims(store)]
    assert (retry.attempts, retry.deadline) == (2, clock() + 9 * MINUTE)
    assert (fresh.attempts, fresh.deadline) == (1, clock() + 10 * MINUTE)


def test_setting_a_queue_again_writes_nothing(store):
    for _ in range(2):
        queue = store.queues.set("'; --", per_owner=1, rate=(5, MINUTE))
        store.queues.set("plain")
    assert store.queues.list() == [queue] and store.audit.position() == 1
    assert [event.data["queue"] for event in store.audit.replay()] == ["'; --"]
    assert store.conversations.list() == [] and store.audit.verify().ok
    store.queues.set("'; --")
    assert store.queues.list() == []


def test_an_attempt_that_is_not_spent_does_not_count(store, send):
    sent = send("a", max_attempts=2)
    for number in range(1, 5):
        (attempt,) = claims(store)
        assert attempt.number == number
        attempt.requeue(spend=number == 2)
    assert store.submissions.get(sent.id).max_attempts == 5
    claims(store)[0].requeue()
    assert store.submissions.get(sent.id).state == "failed"


@pytest.mark.parametrize("lift", ["complete", "wait", "set", "erase"])
@pytest.mark.parametrize("is_same_store", [True, False])
def test_a_worker_wakes_when_a_limit_lifts(store, open_store, send, lift, is_same_store):
    store.queues.set("default", concurrency=1)
    send("a")
    (first,) = claims(store)
    with Worker(store if is_same_store else open_store(), lambda _: None):
        second = send("a")
        with suppress(Suspended):
            {
                "complete": first.complete,
                "wait": lambda: first.wait_for("never"),
                "set": lambda: store.queues.set("default"),
                "erase": lambda: store.conversations.erase("a0"),
            }[lift]()
        assert store.submissions.wait(second.id, 20).state == "completed"


def test_a_worker_wakes_when_the_rate_frees(store, send, clock):
    store.queues.set("default", rate=(2, MINUTE))
    last = send("a", 3)
    with Worker(store, lambda _: None):
        eventually(lambda: len(store.submissions.list(state="completed")) == 2)
        assert held_by(store) == ["rate"]
        clock.advance(minutes=1)
        assert store.submissions.wait(last.id, 20).state == "completed"


def test_workers_that_share_commits_exceed_no_limit(store, open_store, send):
    store.queues.set("default", concurrency=5, per_owner=2)
    last = [send(owner, 25) for owner in "abc-"]
    with (
        Worker(store, lambda _: None, concurrency=8),
        Worker(open_store(), lambda _: None, concurrency=8),
    ):
        assert all(store.submissions.wait(each.id, 30).state == "completed" for each in last)
    running = Counter()
    for event in store.audit.replay():
        change = {"ebb.submission.claimed": 1, "ebb.submission.completed": -1}.get(event.topic, 0)
        running[(event.conversation or "")[:1]] += change
        assert max(running.values()) <= 2 and running.total() <= 5


def test_drain_works_until_nothing_can_be_claimed(store, send):
    def handle(attempt):
        if attempt.submission.conversation == "a0":
            attempt.wait_settled(attempt.spawn("child", "sub", "go").id)
            attempt.wait_for("yes")

    worker, sent = Worker(store, handle, concurrency=3), send("a")
    worker.drain()
    assert [each.state for each in store.submissions.list()] == ["waiting", "completed"]
    store.submissions.signal(sent.id, "yes", True)
    worker.drain()
    assert store.submissions.get(sent.id).state == "completed"


@pytest.mark.anyio
async def test_an_async_worker_drains_too(url):
    async def handle(attempt):
        await attempt.append("assistant", "Done.")

    async with AsyncStore(url) as store:
        sent = [await store.submissions.admit("chat", "go") for _ in range(3)]
        await Worker(store, handle).drain()
        assert [await store.submissions.answer(each.id) for each in sent] == ["Done."] * 3
