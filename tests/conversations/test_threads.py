"""A framework's thread goes on after its own deletion, and after no other erasure."""

import pytest

from ebbstore import Conflict, Erased, InvalidInput, NotFound, Pinned, Retention
from ebbstore.toolkit import thread_of
from tests.conversations.support import names
from tests.runs.conftest import verified  # noqa: F401
from tests.runs.support import DAY, start
from tests.support import drain


def say(store, thread="chat"):
    return store.messages.append(store.conversations.of_thread(thread), "user", "hi").conversation


@pytest.mark.parametrize("thread", ["chat", "chat~1"])
def test_a_deleted_thread_goes_on_in_a_new_conversation(store, thread):
    used = []
    for _ in range(12):
        assert store.conversations.delete_thread(thread) is None
        used.append(say(store, thread))
        assert store.conversations.delete_thread(thread).entries == 1
    assert len(set(used)) == 12 and set(map(thread_of, used)) == {thread}
    assert store.stats().conversations == 0


@pytest.mark.parametrize("keep", [30 * DAY, None])
def test_a_deleted_thread_keeps_its_owner_and_retention(open_store, clock, keep):
    store = open_store(retention=Retention(conversations=DAY))
    store.conversations.update("chat", owner="ada", title="Private")
    store.conversations.retain("chat", keep)
    for _ in range(2):
        store.conversations.delete_thread("chat")
        assert store.conversations.list() == store.conversations.list(owner="ada") == []
        assert store.conversations.delete_thread("chat") is None
        name = say(store)
        (found,) = store.conversations.list(owner="ada")
        assert (found.id, found.title, found.erase_at) == (name, None, keep and clock() + keep)
    with pytest.raises(Conflict, match="chat~2"):
        store.conversations.erase("chat")
    assert store.audit.verify().ok


@pytest.mark.parametrize("erasure", ["erase", "owner", "owner, before it went on", "idle"])
def test_any_other_erasure_ends_the_thread(store, clock, erasure):
    store.conversations.update("chat", owner="ada")
    store.conversations.retain("chat", DAY)
    store.conversations.delete_thread("chat")
    if "before" not in erasure:
        say(store)
    if erasure == "erase":
        store.conversations.erase(store.conversations.of_thread("chat"))
    elif erasure == "idle":
        clock.advance(days=1)
        drain(store)
    else:
        store.conversations.erase_owner("ada")
    assert store.conversations.delete_thread("chat") is None
    with pytest.raises(Erased):
        say(store)
    assert store.stats().conversations == 0


def test_a_fork_may_take_the_place_of_a_deleted_thread(store):
    store.conversations.update("chat", owner="ada")
    store.conversations.delete_thread("chat")
    store.conversations.fork(say(store, "other"), store.conversations.of_thread("chat"))
    assert [(c.id, c.entries) for c in store.conversations.list(owner="ada")] == [("chat~1", 1)]


def test_a_hold_refuses_a_deletion(store):
    store.conversations.pin(say(store))
    with pytest.raises(Pinned):
        store.conversations.delete_thread("chat")
    assert names(store.conversations.list()) == ["chat"]


def test_erasing_an_id_that_was_never_used_is_an_error_and_bars_nothing(store):
    with pytest.raises(NotFound, match="Nothing was erased"):
        store.conversations.erase("chat")
    assert (store.stats().events, say(store)) == (0, "chat")


def test_never_to_erase_holds_from_the_start_and_is_inherited(open_store, clock):
    store = open_store(retention=Retention(conversations=DAY))
    store.conversations.retain("chat", None)
    attempt = start(store)
    store.submissions.abort(attempt.spawn("helper", "child", "go").id)
    attempt.complete()
    store.conversations.fork("chat", "fork")
    store.conversations.fork("fork", "fork of fork")
    say(store, "ordinary")
    store.audit.rebuild()
    clock.advance(days=2)
    drain(store)
    assert names(store.conversations.list()) == ["chat", "child", "fork", "fork of fork"]


def test_a_retention_of_centuries_verifies(store):
    store.conversations.retain(say(store), 300_000 * DAY + 123_457 * DAY.resolution)
    assert store.audit.verify().problems == ()


def test_nobody_takes_a_threads_later_generation_ahead_of_it(store):
    store.conversations.take("chat", "ada")
    with pytest.raises(InvalidInput, match="kept for the thread"):
        store.conversations.take("chat~1", "bob")
    store.conversations.delete_thread("chat")
    with pytest.raises(Conflict):
        store.conversations.take("chat~1", "bob")
    store.conversations.take(store.conversations.of_thread("chat"), "ada")


def test_a_child_is_not_spawned_into_another_owners_conversation(store):
    store.conversations.take("chat", "ada")
    store.conversations.take("side", "bob")
    store.submissions.admit("chat", "go")
    with pytest.raises(Conflict, match="another owner"):
        store.submissions.claim("worker").spawn("child", "side", "secret")
    assert store.conversations.timeline("side") == []
