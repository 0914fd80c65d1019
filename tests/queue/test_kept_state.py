"""What a store keeps in memory between commits never outlasts the truth."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest

from ebbstore import (
    Conflict,
    Erased,
    LeaseLost,
    LimitExceeded,
    Limits,
    StorageError,
    StreamClosed,
    Suspended,
    Worker,
)
from tests.harness import inside
from tests.harness.faults import set_limit
from tests.servers import eventually
from tests.support import output_of, raw


def test_another_stores_commits_are_seen(store, open_store, clock):
    other = open_store()
    first = store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker")
    other.submissions.abort(first.id)
    attempt.renew()
    assert attempt.abort_requested
    late = other.submissions.admit("other", "go", not_before=clock() + timedelta(hours=1))
    assert store.submissions.claim("worker") is None
    clock.advance(hours=2)
    assert store.submissions.claim("worker").submission.id == late.id
    other.submissions.reconcile()
    with pytest.raises(LeaseLost):
        attempt.complete()
    other.conversations.erase("chat")
    with pytest.raises(Erased):
        store.messages.append("chat", "user", "hello")


_OTHER = """
import sys
from ebbstore import Store
with Store(sys.argv[1], scheduler=False) as store:
    store.submissions.claim("other").complete()
    store.submissions.admit("chat", sys.argv[2])
"""


def test_processes_that_alternate_keep_one_line(url, open_store):
    store, done = open_store(clock=None), []
    store.submissions.admit("chat", "0")
    for n in range(1, 7, 2):
        output_of(_OTHER, url, str(n))
        store.submissions.admit("chat", str(n + 1))
        (attempt := store.submissions.claim("own")).complete()
        done.append(attempt.submission.message.preview)
    assert done == ["1", "3", "5"]
    assert store.conversations.get("chat").unsettled == 1


def test_a_batch_that_fails_at_its_commit_leaves_nothing_in_memory(open_store):
    store = open_store(limits=Limits(queued=2))
    store.submissions.admit("chat", "first")
    attempt = store.submissions.claim("worker")
    with pytest.raises(LimitExceeded), store.batch():
        attempt.complete()
        store.messages.append("new", "user", "lost")
        for _ in range(3):
            store.submissions.admit("chat", "lost")
    store.messages.append("other", "user", "takes the token")
    store.messages.append("new", "user", "kept")
    store.submissions.admit("chat", "second")
    attempt.complete()
    assert [entry.value for entry in store.conversations.timeline("new")] == ["kept"]
    assert store.submissions.claim("worker").submission.message.preview == "second"


def test_a_commit_that_fails_after_its_work_leaves_nothing_in_memory(store, monkeypatch):
    store.submissions.admit("chat", "go")
    database = inside.database(store)
    write = database.write

    def failing(work):
        def then_fail(sql):
            work(sql)
            raise StorageError("The disk failed.")

        return write(then_fail)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(database, "write", failing)
        store.submissions.claim("worker")
    assert store.submissions.claim("worker").number == 1


def test_a_record_that_its_caller_changes_changes_no_other(store):
    store.submissions.admit("chat", "go", meta={"tags": ["a"]}).meta["tags"].append("b")
    attempt = store.submissions.claim("worker")
    attempt.submission.meta["tags"].append("c")
    attempt.requeue()
    assert store.submissions.claim("worker").submission.meta == {"tags": ["a"]}


def test_details_that_their_caller_changes_change_no_others(store):
    store.conversations.update("chat", meta=(meta := {"tags": ["a"]}))
    meta["tags"].append("b")
    store.conversations.update("chat", title="Title")
    assert store.conversations.get("chat").meta == {"tags": ["a"]}


def walk(store, clock, seed):
    """What a random run of queue commands gives, with ids left out."""
    choose, sent, runs, seen = random.Random(seed), [], [], []
    for n in range(400):
        action, name = choose.random(), f"{seed} chat {choose.randrange(8)}"
        with suppress(Suspended, LeaseLost):
            if action < 0.22 or not sent:
                later = clock() + timedelta(seconds=choose.choice([0, 0, 0, 3]))
                sent.append(store.submissions.admit(name, str(n), not_before=later).id)
            elif action < 0.55 or not runs:
                if attempt := store.submissions.claim("worker", lease=timedelta(hours=1)):
                    runs.append(attempt)
                seen.append(attempt and (attempt.submission.message.preview, len(attempt.joined)))
            elif action < 0.57:
                store.submissions.abort(choose.choice(sent))
            elif action < 0.67:
                seen.append(len(choose.choice(runs).join()))
            elif action < 0.72:
                clock.advance(seconds=2)
            else:
                attempt = runs.pop(choose.randrange(len(runs)))
                if action < 0.8:
                    with suppress(Conflict):  # it could never end
                        attempt.wait_settled(choose.choice(sent[-6:]))
                attempt.requeue(timedelta(seconds=1)) if action > 0.95 else attempt.complete()
    return seen, [each.state for each in store.submissions.get_many(sent).values()]


@pytest.mark.parametrize("seed", range(3))
def test_a_store_that_keeps_nothing_decides_the_same(store, clock, monkeypatch, tmp_path, seed):
    kept = walk(store, clock, seed)
    set_limit(monkeypatch, "known aggregates", -1)
    with type(store)(tmp_path / "forgetful.db", clock=clock, scheduler=False) as forgetful:
        assert walk(forgetful, clock, seed) == kept
    assert kept[1].count("completed") > 10


def test_an_erasure_leaves_nothing_of_its_conversation_in_memory(store):
    store.submissions.admit("chat", "secret")
    attempt = store.submissions.claim("worker")
    store.conversations.erase("chat")
    with pytest.raises(Erased):
        attempt.renew()
    assert not inside.caches(store).known.entries


def test_a_settlement_makes_room_in_a_full_queue(open_store):
    store = open_store(limits=Limits(queued=1))
    for _ in range(2):
        store.submissions.admit("chat", "go")
        store.submissions.claim("worker").complete()


def test_a_command_that_fails_after_its_decision_changes_nothing(store, clock):
    store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker", lease=timedelta(minutes=1))
    (writer := attempt.stream()).append("stored")
    writer.flush()
    clock.advance(hours=2)
    store.tick()  # which interrupts the stream
    writer.append("refused")
    with pytest.raises(StreamClosed):
        attempt.complete()
    attempt.fail("The stream was cut short.")
    assert store.submissions.get(attempt.submission.id).state == "failed"


def test_the_claim_in_an_outcomes_commit_takes_the_oldest(store):
    sent = [store.submissions.admit(name, "go").id for name in ("a", "a", "b", "a")]
    handled = []
    with Worker(store, lambda attempt: handled.append(attempt.submission.id)):
        store.submissions.wait(sent[-1], 30)
        store.submissions.wait(sent[-2], 30)
    assert handled == sent


@pytest.mark.sqlite_only
def test_a_write_behind_an_erasure_in_its_commit_is_refused(store, url):
    store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker")
    with ThreadPoolExecutor() as pool, raw(url) as run:
        run("BEGIN IMMEDIATE")
        pool.submit(store.submissions.claim, "worker")
        eventually(lambda: inside.waiting_writes(store) == 1)
        pool.submit(store.conversations.erase, "chat")
        eventually(lambda: inside.waiting_writes(store) == 2)
        renewal = pool.submit(attempt.renew)
        eventually(lambda: inside.waiting_writes(store) == 3)
    assert isinstance(renewal.exception(), Erased)


def test_a_replay_gives_nothing_once_its_store_has_seen_the_erasure(store, open_store):
    store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker")
    for name in "ab":
        attempt.step(name, name.upper)
    attempt.requeue()
    attempt = store.submissions.claim("worker")
    assert attempt.step("a", str) == "A"
    open_store().conversations.erase("chat")
    store.messages.append("other", "user", "hello")
    with pytest.raises(Erased):
        attempt.step("b", str)


def test_a_change_of_key_between_two_commits_is_seen(store, open_store):
    store.messages.append("before", "user", "one")
    store.messages.append("before", "user", "two")
    store.rekey(key := bytes(range(32)))
    store.messages.append("after", "user", "three")
    reopened = open_store(key=key)
    assert reopened.conversations.timeline("after")[0].value == "three"
    assert reopened.audit.verify().ok
