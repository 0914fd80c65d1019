from datetime import timedelta
from email.utils import format_datetime
from types import SimpleNamespace

import pytest

from ebbstore import (
    Attachment,
    Conflict,
    Limits,
    Retention,
    Retry,
    StepInDoubt,
    ValueExpired,
    WaitTimeout,
    Worker,
)
from tests.runs.support import DAY, claim, fail, never, now, park, start
from tests.servers import eventually
from tests.support import START, drain, noise

SECOND = timedelta(seconds=1)


def test_a_matching_error_is_retried_with_backoff_and_repeats_no_step(store, clock):
    sent, delays = [], []

    def handler(attempt):
        attempt.step("email", lambda: sent.append(attempt.number))
        raise ConnectionError("429")

    id = store.submissions.admit("chat", "go", max_attempts=4).id
    with Worker(store, handler, retry=Retry(ConnectionError, 10 * SECOND, 3, 60 * SECOND)):
        for number in (1, 2, 3):
            eventually(lambda: (s := store.submissions.get(id)).not_before and s.attempts == number)  # noqa: B023
            delays.append(store.submissions.get(id).not_before - clock())
            clock.now += delays[-1]
        failed = store.submissions.wait(id, 30)
    for delay, most in zip(delays, (10, 30, 60), strict=True):
        assert most * SECOND / 2 <= delay <= most * SECOND
    assert (failed.state, failed.attempts, failed.error) == ("failed", 4, "ConnectionError: 429")
    assert "in handler" in store.values.read(failed.traceback)
    assert sent == [1]


@pytest.mark.parametrize(
    ("retry", "error", "attempts"),
    [
        (None, ConnectionError(), 1),
        (Retry(KeyError, first=0 * SECOND), ConnectionError(), 1),
        (Retry(first=0 * SECOND), SystemExit(), 1),
        (Retry(first=0 * SECOND), ExceptionGroup("", [StepInDoubt()]), 1),
        (Retry(KeyError, first=0 * SECOND), ExceptionGroup("", [KeyError(), OSError()]), 1),
        (Retry(KeyError, first=0 * SECOND), ExceptionGroup("", [KeyError()]), 3),
        (Retry(first=DAY, longest=DAY), ConnectionError(), 1),  # past the deadline
    ],
)
def test_which_errors_are_retried(store, retry, error, attempts):
    def handler(attempt):
        raise error

    with Worker(store, handler, retry=retry):
        failed = store.submissions.wait(store.submissions.admit("c", "go", max_attempts=3).id, 30)
    assert (failed.attempts, failed.error.split(":")[0]) == (attempts, type(error).__name__)


def test_delays_have_jitter_and_never_overflow():
    assert len({Retry().wait(KeyError(), 1, START) for _ in range(20)}) > 10
    assert (
        Retry(factor=1000, longest=timedelta.max).wait(KeyError(), 2**62, START) > 100 * 365 * DAY
    )


def test_a_traceback_is_off_the_timeline_and_expires_like_an_output(store, clock):
    failed = store.submissions.get(fail(start(store), noise(50_000)))
    assert store.values.read(failed.traceback).startswith("Traceback")
    assert len(store.conversations.timeline("chat")) == 1
    store.conversations.fork("chat", "copy")
    assert store.submissions.list(conversation="copy")[0].traceback is None
    clock.advance(days=7)
    assert drain(store) == (1, 0)
    with pytest.raises(ValueExpired):
        store.values.read(failed.traceback)


def test_a_traceback_past_the_limit_does_not_hide_the_failure(open_store):
    store = open_store(limits=Limits(value=10))
    failed = store.submissions.get(fail(start(store)))
    assert (failed.error, failed.traceback) == ("ConnectionError: 429", None)


def test_a_successor_has_the_message_attachments_and_finished_steps(open_store, clock):
    store = open_store(retention=Retention(attachments=DAY))
    attempt = start(store, attachments=[Attachment(b"plan", name="a")], key="k", meta={"a": 1})
    large = attempt.step("read", lambda: noise(50_000))
    attempt.step("email", lambda: "sent", once=True)
    old = fail(attempt)
    new = store.submissions.retry(old)
    assert store.submissions.retry(old) == new
    assert (new.state, new.attempts, new.retry_of, new.meta) == ("queued", 0, old, {"a": 1})
    clock.advance(days=30)
    drain(store)
    store.audit.rebuild()
    attempt = claim(store)
    assert store.values.read(attempt.submission.attachments[0]) == b"plan"
    assert (attempt.step("read", never), attempt.step("email", never, once=True)) == (large, "sent")
    attempt.complete()
    entries = store.conversations.timeline("chat")
    assert [e.tool or e.id for e in entries] == [new.id, "read", "email"]
    assert store.submissions.get(old).state == "failed"
    assert store.audit.verify().ok


def test_what_a_successor_keeps_of_waits_children_and_doubt(store, clock):
    attempt = start(store)
    store.submissions.signal(attempt.submission.id, "approval", True)
    attempt.sleep("nap", 0 * DAY)
    with pytest.raises(WaitTimeout):
        attempt.wait_for("second", timeout=0 * DAY)
    with pytest.raises(ZeroDivisionError):
        attempt.step("pay", lambda: 1 / 0, once=True)
    good, bad = (attempt.spawn(name, name, "help") for name in ("good", "bad"))
    claim(store).complete()
    claim(store).fail("no")
    store.submissions.retry(fail(attempt))
    second = claim(store)
    claim(store).complete()
    store.submissions.retry(fail(second))
    attempt = claim(store)
    assert attempt.wait_for("approval") is True
    attempt.sleep("nap", DAY)
    with pytest.raises(StepInDoubt):
        attempt.step("pay", never, once=True)
    assert attempt.spawn("good", "good", "help").id == good.id
    assert attempt.spawn("bad", "bad", "help").retry_of == bad.id
    park(attempt.wait_for, "second")
    assert len(store.conversations.timeline("chat")) == 1


@pytest.mark.parametrize("ticked", [False, True])
@pytest.mark.parametrize("needed", ["attachment", "step"])
def test_a_retry_is_refused_if_something_that_it_needs_has_expired(
    open_store, clock, needed, ticked
):
    store = open_store(retention=Retention(attachments=DAY if needed == "attachment" else None))
    attempt = start(store, attachments=[Attachment(b"plan")])
    attempt.step("read", lambda: noise(50_000), keep=DAY if needed == "step" else None)
    id = fail(attempt)
    clock.advance(days=1)
    assert not ticked or drain(store) == (1, 0)
    before = store.stats().events
    with pytest.raises(
        ValueExpired, match="attachment" if needed == "attachment" else "'read'"
    ) as refusal:
        store.submissions.retry(id)
    assert refusal.value.ref.size == (4 if needed == "attachment" else 50_000)
    assert store.stats().events == before


def test_only_an_original_that_failed_or_was_aborted_is_retried(store):
    attempt = start(store)
    with pytest.raises(Conflict, match="is running"):
        store.submissions.retry(attempt.submission.id)
    store.submissions.abort(attempt.submission.id)
    attempt.requeue()
    store.conversations.fork("chat", "copy")
    with pytest.raises(Conflict, match="copy"):
        store.submissions.retry(store.conversations.timeline("copy")[0].id)
    assert now(store, store.submissions.retry(attempt.submission.id)).state == "queued"


@pytest.mark.parametrize("by_hand", [False, True])
def test_retrying_a_parent_repeats_no_step_of_its_child(store, by_hand):
    parent = start(store)
    child = parent.spawn("helper", "side", "help", queue="gpu")
    attempt = claim(store, "gpu")
    attempt.step("pay", lambda: "paid", once=True)
    store.submissions.abort(parent.submission.id)
    with pytest.raises(Conflict, match="still stopping"):
        store.submissions.retry(fail(parent))
    fail(attempt)
    if by_hand:
        store.submissions.retry(child.id)
    new = store.submissions.retry(parent.submission.id)
    second = claim(store).spawn("helper", "side", "help", queue="gpu")
    assert (second.retry_of, second.parent) == (child.id, None if by_hand else new.id)
    assert claim(store, "gpu").step("pay", never, once=True) == "paid"
    assert len(store.submissions.list()) == 4


@pytest.mark.parametrize("asked", [0, 1], ids=["the host", "a follow-up"])
def test_follow_ups_that_had_joined_a_run_join_its_retry(store, asked):
    old = [store.submissions.admit("chat", text).id for text in ("Book a table", "For four")]
    attempt = claim(store)
    attempt.join()
    attempt.step("look", lambda: "free")
    fail(attempt)
    new = store.submissions.retry(old[asked])
    attempt = claim(store)
    successors = [attempt.submission, *attempt.joined]
    assert ([each.retry_of for each in successors], new.id) == (old, successors[asked].id)
    assert attempt.step("look", never) == "free"
    attempt.complete()
    assert [e.value for e in store.conversations.timeline("chat")] == [
        "Book a table",
        "free",
        "For four",
    ]
    assert store.submissions.retry(old[1]).state == "completed"


def refusal(**headers):
    error = ConnectionError("429")
    error.response = SimpleNamespace(headers={k.replace("_", "-"): v for k, v in headers.items()})
    return error


def wrapped(error):
    outer = ConnectionError("The model failed.")
    outer.__cause__ = error
    return ExceptionGroup("", [outer])


@pytest.mark.parametrize(
    ("error", "delay", "seconds"),
    [
        (refusal(Retry_After="20"), None, 20),
        (refusal(retry_after_ms="20500"), None, 20.5),
        (refusal(retry_after=format_datetime(START + 90 * SECOND, usegmt=True)), None, 90),
        (wrapped(refusal(retry_after="600")), None, 600),
        (refusal(retry_after="20"), lambda error: 30 * SECOND, 30),
        (refusal(retry_after="20"), lambda error: SECOND, 20),
        (refusal(retry_after="soon"), lambda error: 3 * SECOND, 3),
        (refusal(retry_after="-5"), lambda error: 3 * SECOND, 3),
    ],
)
def test_a_retry_waits_as_long_as_the_provider_asks(store, error, delay, seconds):
    def handle(attempt):
        raise error

    id = store.submissions.admit("chat", "go").id
    Worker(store, handle, retry=Retry(delay=delay)).drain()
    assert store.submissions.get(id).not_before == START + seconds * SECOND


def test_a_delay_that_is_no_duration_fails_the_run_with_its_own_error(store):
    id = store.submissions.admit("chat", "go").id
    Worker(store, lambda attempt: 1 / 0, retry=Retry(delay=lambda error: 5)).drain()
    assert store.submissions.get(id).error.startswith("ZeroDivisionError")
