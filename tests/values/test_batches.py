import contextlib
import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebbstore import Conflict, Erased, InvalidInput, LeaseLost, LimitExceeded, Limits, NotFound
from tests.support import noise
from tests.values.uploads import MIB, sidecars


class Abandon(Exception):
    pass


def say(store, value, **options):
    return store.messages.append("chat", "user", value, **options)


def said(store):
    return [e.value for e in store.conversations.timeline("chat", full=True, budget=None)]


def test_a_batch_returns_its_records_at_once_and_shows_them_at_its_end(store):
    large = noise(40_000)
    with store.batch():
        message = say(store, "hi")
        output = store.outputs.record("chat", large, tool="read")
        submission = store.submissions.admit("chat", "go")
        assert said(store) == store.submissions.runnable() == []
        with pytest.raises(NotFound):
            store.values.read(output.ref)
    assert said(store) == ["hi", large, "go"]
    assert store.messages.get(message.id) == message
    assert store.outputs.get(output.id) == output
    assert store.submissions.get(submission.id) == submission


def test_an_exception_in_a_batch_keeps_nothing(store, url):
    with pytest.raises(Abandon), store.batch():
        say(store, "hi", key="k")
        say(store, os.urandom(3 * MIB))
        raise Abandon
    assert (store.stats().events, sidecars(url)) == (0, (0, 0))
    say(store, "other", key="k")
    assert said(store) == ["other"]


def test_a_batch_that_fails_at_its_end_keeps_nothing(open_store, url):
    store, other = open_store(), open_store()
    store.messages.append("doomed", "user", "hi")
    with pytest.raises(Erased), store.batch():
        say(store, os.urandom(3 * MIB))
        store.messages.append("doomed", "user", "late")
        other.conversations.erase("doomed")
    assert (said(store), sidecars(url)) == ([], (0, 0))


def test_an_attempts_outcome_commits_with_its_outputs_or_not_at_all(open_store, clock):
    store, other = open_store(), open_store()
    submission = store.submissions.admit("chat", "go")
    stale = store.submissions.claim("worker")
    with pytest.raises(LeaseLost), store.batch():
        say(store, "stale")
        stale.complete()
        clock.advance(minutes=1)
        other.submissions.reconcile()
    clock.advance(minutes=10)
    attempt = store.submissions.claim("worker")
    with store.batch():
        attempt.record("fresh", tool="read")
        attempt.complete()
        assert store.submissions.get(submission.id).state == "running"
    assert store.submissions.get(submission.id).state == "completed"
    assert said(store) == ["go", "fresh"]


def test_a_batch_holds_no_lock_and_takes_no_write_of_another_thread(store, open_store):
    with pytest.raises(Abandon), ThreadPoolExecutor(1) as pool, store.batch():
        say(store, os.urandom(3 * MIB))
        pool.submit(say, store, "another thread").result(60)
        say(open_store(), "another store")
        raise Abandon
    assert said(store) == ["another thread", "another store"]


def test_keys_work_inside_a_batch(store):
    stored = say(store, "before", key="old")
    with store.batch():
        assert say(store, "before", key="old") == stored
        assert say(store, "new", key="new") == say(store, "new", key="new")
        for key in ("old", "new"):
            with pytest.raises(Conflict):
                say(store, "other", key=key)
    assert said(store) == ["before", "new"]


@pytest.mark.parametrize("theirs", ["mine", "other"])
def test_a_batch_whose_key_was_taken_meanwhile_is_a_conflict(open_store, theirs):
    store, other = open_store(), open_store()
    with pytest.raises(Conflict, match="'k'"), store.batch():
        say(store, "first")
        say(store, "mine", key="k")
        say(other, theirs, key="k")
    assert said(store) == [theirs]


def test_a_nested_batch_that_fails_drops_only_its_own_writes(store, url):
    with store.batch():
        say(store, "outer")
        with contextlib.suppress(Abandon), store.batch():
            say(store, os.urandom(3 * MIB), key="k")
            raise Abandon
        with store.batch():
            say(store, "inner", key="k")
        assert said(store) == []
    assert (said(store), sidecars(url)) == (["outer", "inner"], (0, 0))


def test_a_batch_goes_on_after_a_write_that_was_refused(open_store):
    store = open_store(limits=Limits(value=3 * MIB))
    before, after = os.urandom(MIB), os.urandom(3 * MIB)
    with store.batch():
        say(store, before)
        with pytest.raises(LimitExceeded):
            say(store, io.BytesIO(os.urandom(4 * MIB)))
        say(store, after)
    assert said(store) == [before, after]
    assert store.audit.verify().ok
    assert store.stats().pending_bytes == 0


def test_equal_values_in_one_batch_are_stored_once(store, url):
    value = os.urandom(3 * MIB)
    with store.batch():
        say(store, value)
        say(store, io.BytesIO(value))
    assert (said(store), sidecars(url)) == ([value, value], (1, 12))


@pytest.mark.sqlite_only
def test_a_batch_keeps_values_as_they_were_when_written(store):
    items, buffer, meta = [1], bytearray(b"a"), {"tags": ["a"]}
    with store.batch():
        say(store, items)
        message = say(store, buffer, meta=meta)
        items[0], buffer[0], meta["tags"][0] = 2, 0, "b"
    assert said(store) == [[1], b"a"]
    assert store.messages.get(message.id).meta == {"tags": ["a"]}


@pytest.mark.sqlite_only
def test_a_batch_object_that_is_entered_again_does_not_repeat_its_writes(store):
    batch = store.batch()
    for text in "ab":
        with batch:
            say(store, text)
    assert said(store) == ["a", "b"]


@pytest.mark.sqlite_only
def test_an_erasure_is_refused_inside_a_batch(store):
    say(store, "hi")
    with store.batch(), pytest.raises(InvalidInput, match="batch"):
        store.conversations.erase("chat")
    assert said(store) == ["hi"]
