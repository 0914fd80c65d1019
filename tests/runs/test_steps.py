import io
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from enum import IntEnum

import pytest

from ebbstore import Conflict, InvalidInput, LeaseLost, StepInDoubt, StorageError, ValueExpired
from tests.harness import inside
from tests.runs.support import DAY, again, claim, never, start
from tests.support import drain, noise, python, sql

LARGE = noise(100_000)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        *((each, each) for each in (None, True, 0, 2**80, -1.5, math.inf, "", "\udc80", b"", [])),
        ({1: (2, 3)}, {"1": [2, 3]}),
        (IntEnum("Kind", "ONE").ONE, 1),
        (bytearray(b"bytes"), b"bytes"),
        pytest.param(LARGE, LARGE, id="large text"),
        pytest.param((LARGE,), [LARGE], id="large JSON"),
        (io.BytesIO, b""),
    ],
)
def test_the_first_run_returns_exactly_what_a_replay_does(store, result, expected):
    attempt = start(store)
    first = attempt.step("work", result if result is io.BytesIO else lambda: result)
    replayed = again(store, attempt).step("work", never)
    assert repr(first) == repr(replayed) == repr(expected)


def test_a_result_is_an_output_that_is_held_until_the_submission_settles(store, clock):
    attempt = start(store, timeout=30 * DAY)
    attempt.step("read", lambda: LARGE, keep=DAY)
    entry = store.conversations.timeline("chat")[-1]
    assert (entry.kind, entry.tool, entry.ref.truncated) == ("output", "read", True)
    clock.advance(days=2)
    drain(store)
    attempt = again(store, attempt)
    assert attempt.step("read", never) == LARGE
    attempt.complete()
    assert store.values.read(entry.ref) == LARGE
    clock.advance(days=1)
    with pytest.raises(ValueExpired):
        store.values.read(entry.ref)


def test_a_step_that_raises_records_nothing_and_may_be_tried_again(store):
    attempt, before = start(store), store.stats().events
    with pytest.raises(ZeroDivisionError):
        attempt.step("divide", lambda: 1 / 0)
    with pytest.raises(InvalidInput, match="not object"):
        attempt.step("divide", object)
    assert store.stats().events == before
    assert attempt.step("divide", lambda: 1 / 2) == 0.5


def test_a_name_that_is_used_twice_is_an_error_also_in_a_replay(store):
    attempt = start(store)
    for _ in range(2):
        assert attempt.step("send", lambda: 1) == 1
        with pytest.raises(Conflict, match="already used the step name 'send'"):
            attempt.step("send", never)
        with pytest.raises(Conflict):
            attempt.step("outer", lambda: attempt.step("outer", never))  # noqa: B023
        attempt = again(store, attempt)


def test_steps_run_side_by_side(store):
    attempt, together = start(store), threading.Barrier(4, timeout=30)
    with ThreadPoolExecutor(4) as pool:
        first = list(pool.map(lambda name: attempt.step(name, together.wait), "abcd"))
    attempt = again(store, attempt)
    assert [attempt.step(name, never) for name in "dcba"] == first[::-1]


def test_names_belong_to_their_submission(store):
    for number in range(2):
        attempt = start(store)
        assert attempt.step("same", number.__int__) == number
        attempt.complete()


def test_an_attempt_that_lost_its_submission_starts_no_step(store, clock):
    attempt = start(store)
    clock.advance(minutes=1)
    store.submissions.reconcile()
    with pytest.raises(LeaseLost):
        attempt.step("send", never)


def test_a_step_in_a_batch_that_is_rolled_back_stays_recorded(store):
    attempt = start(store)
    with pytest.raises(KeyError), store.batch():
        attempt.step("send", lambda: "sent")
        raise KeyError
    assert again(store, attempt).step("send", never) == "sent"


def test_a_once_step_whose_process_died_is_in_doubt(store, url, clock):
    store.submissions.admit("chat", "go")
    code = """
        import os, sys
        from ebbstore import Store
        from tests.support import Clock
        attempt = Store(sys.argv[1], clock=Clock(), scheduler=False).submissions.claim("doomed")
        attempt.step("first", lambda: "done", once=True)
        attempt.step("pay", lambda: os._exit(7), once=True)
    """
    with python(code, url) as process:
        assert process.wait() == 7
    clock.advance(minutes=1)
    store.submissions.reconcile()
    store.audit.rebuild()
    attempt = claim(store)
    assert attempt.step("first", never, once=True) == "done"
    for once in (True, False):
        with pytest.raises(StepInDoubt, match="'pay'"):
            attempt.step("pay", never, once=once)


def test_a_once_step_that_raised_is_in_doubt_too_and_cannot_wait(store):
    attempt = start(store)
    with pytest.raises(InvalidInput, match="cannot wait"):
        attempt.step("pay", lambda: attempt.sleep("nap", timedelta(1)), once=True)
    with pytest.raises(StepInDoubt):
        attempt.step("pay", never, once=True)


def test_a_replay_loads_only_its_own_step(open_store, url):
    attempt = start(store := open_store())
    attempt.step("small", lambda: b"small")
    attempt.step("large", lambda: LARGE)
    sql(url, "DELETE FROM parts WHERE length(data) > 1000")
    assert again(store, attempt).step("small", never) == b"small"


def test_an_async_function_needs_an_async_store(store):
    async def send():
        never()

    with pytest.raises(InvalidInput, match="AsyncStore"):
        start(store).step("send", send)


def test_a_step_that_returns_nothing_is_no_damage_to_a_full_timeline(store):
    start(store).step("send", lambda: None)
    assert [e.value for e in store.conversations.timeline("chat", full=True)] == ["go", None]


def test_a_result_is_recorded_although_the_first_write_of_it_fails(store, monkeypatch):
    attempt, database = start(store), inside.database(store)

    def fail_once(work):
        monkeypatch.undo()
        raise StorageError("The disk is full.")

    assert attempt.step("send", lambda: monkeypatch.setattr(database, "write", fail_once)) is None
    assert again(store, attempt).step("send", never) is None
