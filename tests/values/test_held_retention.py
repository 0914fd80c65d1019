"""Retention does not run while a run, or a pause, holds a value."""

from contextlib import suppress
from datetime import timedelta

import pytest

from ebbstore import Conflict, Retention, StoreCorrupt, ValueExpired
from tests.runs.conftest import verified  # noqa: F401
from tests.runs.support import DAY, claim, fail, never, park, start
from tests.support import drain, noise, sql

LARGE, TICK = noise(40_000), timedelta.resolution


def is_whole(store, ref):
    drain(store)
    with suppress(ValueExpired):
        return bool(store.values.read(ref))
    return False


def lasts(store, clock, ref, duration):
    """Whether it has exactly this long left."""
    clock.now += duration - TICK
    before = is_whole(store, ref)
    clock.now += TICK
    return before and not is_whole(store, ref)


def failed_after_eight_days(store, clock):
    attempt = start(store)
    attempt.step("report", lambda: LARGE)
    park(attempt.wait_for, "approval")
    clock.advance(days=8)
    store.submissions.signal(attempt.submission.id, "approval", True)
    return fail(claim(store))


def result(store, conversation="chat"):
    return next(e for e in store.conversations.timeline(conversation) if e.tool == "report")


def test_a_run_that_fails_after_a_long_wait_can_be_retried_for_the_whole_retention(store, clock):
    id = failed_after_eight_days(store, clock)
    for _ in range(2):
        assert result(store).expires_at == clock() + 7 * DAY
        clock.advance(days=6)
        drain(store)
        id = store.submissions.retry(id).id
        attempt = claim(store)
        assert attempt.step("report", never) == LARGE
        assert result(store).expires_at is None
        fail(attempt)
    assert lasts(store, clock, result(store).ref, 7 * DAY)
    with pytest.raises(ValueExpired, match="find out which of them have had their effect"):
        store.submissions.retry(id)


def test_a_fork_has_the_deadline_that_the_run_left(store, clock):
    failed_after_eight_days(store, clock)
    clock.advance(days=2)
    store.conversations.fork("chat", "fork")
    assert lasts(store, clock, result(store, "fork").ref, 5 * DAY)


def test_a_pause_stops_the_time_of_what_has_not_expired(store, clock):
    def record():
        return store.outputs.record("chat", noise(40_000), tool="cat").ref

    gone = record()
    clock.advance(days=3)
    before = record()
    clock.advance(days=4)
    store.conversations.pause("chat")
    clock.advance(days=1)
    during = record()
    for _ in range(2):
        store.conversations.pause("chat")
        clock.advance(days=30)
        assert [is_whole(store, ref) for ref in (gone, before, during)] == [False, True, True]
        assert store.conversations.get("chat").paused
        store.conversations.resume("chat")
        store.audit.rebuild()
        clock.advance(days=1)
    assert lasts(store, clock, before, DAY)
    assert lasts(store, clock, during, 4 * DAY)


def test_a_whole_fork_is_paused_too_and_revives_nothing(store, clock):
    store.outputs.record("chat", LARGE + "old", tool="cat")
    clock.advance(days=7)
    store.outputs.record("chat", LARGE, tool="cat")
    store.conversations.pause("chat")
    clock.advance(days=30)
    store.conversations.fork("chat", "fork")
    store.conversations.fork("chat", "start", until=1)
    clock.advance(days=30)
    gone, held = store.conversations.timeline("fork")
    assert (gone.expired, held.expired, store.conversations.get("start").paused) == (1, 0, 0)
    store.conversations.resume("fork")
    assert lasts(store, clock, held.ref, 7 * DAY)


def test_a_paused_conversation_is_not_idle_but_can_be_erased(open_store, clock):
    store = open_store(retention=Retention(conversations=30 * DAY))
    for name in ("a", "b"):
        store.conversations.pause(name)
    clock.advance(days=60)
    drain(store)
    assert store.conversations.list(idle_since=clock()) == []
    with pytest.raises(Conflict, match="no longer idle"):
        store.conversations.erase("a", idle_since=clock())
    store.conversations.erase("a")
    store.conversations.resume("b")
    assert store.conversations.get("b").erase_at == clock() + 30 * DAY
    clock.advance(days=30)
    drain(store)
    assert store.conversations.list() == []


@pytest.mark.parametrize("holder", ["run", "pause"])
def test_a_view_that_forgets_the_hold_expires_nothing(open_store, url, clock, holder):
    store = open_store()
    if holder == "run":
        failed_after_eight_days(store, clock)
    else:
        store.outputs.record("chat", LARGE, tool="report")
        store.conversations.pause("chat")
        clock.advance(days=8)
    ref = result(store).ref
    first = int(ref.expires_at.timestamp() * 10**6)
    sql(url, "UPDATE value_retention SET expires_at = ?, paused_at = NULL", first)
    for use in (store.tick, lambda: store.values.read(ref)):
        with pytest.raises(StoreCorrupt):
            use()
    store.audit.rebuild()
    assert store.values.read(ref) == LARGE
