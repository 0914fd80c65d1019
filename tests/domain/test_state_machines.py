"""The rules of submissions and streams, with no database."""

from datetime import timedelta
from itertools import product

import pytest

from ebbstore import Conflict, LeaseLost, StreamClosed
from ebbstore.domain.refs import Measure
from ebbstore.domain.stream import Stream
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.domain.submission import Submission
from ebbstore.domain.submission_events import SubmissionAdmitted, SubmissionSettled
from tests.support import START

MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)
FIRST = {"originator_id": "0" * 32, "conversation": "chat", "timestamp": START, "at": START}


def text(size):
    measure = Measure("text")
    measure.update(b"x" * size)
    return [measure]


def admitted(**fields):
    ref, _ = text(1)[0].describe("ref")
    return Submission.begin(
        SubmissionAdmitted(**FIRST, ref=ref, max_attempts=2, timeout=HOUR, **fields)
    )


def started():
    retention = {"keep_finished": MINUTE, "keep_abandoned": HOUR, "keep_partial": 24 * HOUR}
    return Stream.begin(StreamStarted(**FIRST, **retention, expire_over=5000))


def test_no_order_of_commands_overspends_attempts_or_settles_twice():
    commands = {
        "claim": lambda s, now: s.state == "queued" and s.claim(now, "worker", MINUTE),
        "requeue": lambda s, now: s.state == "running" and s.requeue(now),
        "complete": lambda s, now: s.state == "running" and s.complete(now),
        "reconcile": Submission.reconcile,
        "abort": Submission.abort,
    }
    reached = set()
    for order in product(commands, repeat=5):
        submission = admitted()
        for step, name in enumerate(order):
            commands[name](submission, START + step * MINUTE)
        events = submission.collect_events()
        assert submission.attempts <= 2, order
        assert not any(isinstance(event, SubmissionSettled) for event in events[:-1]), order
        replayed = None
        for event in events:
            replayed = event.mutate(replayed)
        assert replayed.record() == submission.record(), order
        reached.add(submission.state)
    assert reached == {"queued", "running", "completed", "failed", "aborted"}


def test_an_unready_submission_cannot_be_claimed_until_it_is_ready():
    submission = admitted(ready=False)
    with pytest.raises(Conflict, match="unready"):
        submission.claim(START, "worker", MINUTE)
    submission.ready(START)
    assert submission.claim(START, "worker", MINUTE)


def test_an_upload_that_finishes_after_an_abort_revives_nothing():
    submission = admitted(ready=False)
    submission.abort(START)
    submission.ready(START)
    assert submission.state == "aborted"


def test_only_the_latest_attempt_owns_a_submission():
    submission = admitted()
    submission.claim(START, "worker", MINUTE)
    first = submission.fence
    submission.reconcile(START + MINUTE)
    submission.claim(START + MINUTE, "worker", MINUTE)
    submission.require_owner(submission.fence)
    with pytest.raises(LeaseLost):
        submission.require_owner(first)


def test_releasing_a_retry_uncounts_it_but_keeps_the_first_deadline():
    submission = admitted()
    submission.claim(START, "worker", MINUTE)
    submission.requeue(START)
    submission.claim(START + MINUTE, "worker", MINUTE)
    submission.release(START + MINUTE)
    assert (submission.state, submission.attempts) == ("queued", 1)
    assert submission.deadline == START + HOUR


def test_at_its_deadline_a_stream_is_extended_by_newer_chunks_or_else_interrupted():
    stream, last_chunk = started(), START + MINUTE
    stream.review(START + HOUR, 3, last_chunk, None)
    assert (stream.state, stream.due) == ("streaming", last_chunk + HOUR)
    stream.review(last_chunk + HOUR, 3, last_chunk, None)
    assert (stream.state, stream.chunk_count, stream.needs_salvage) == ("interrupted", 3, True)
    with pytest.raises(StreamClosed):
        stream.complete(last_chunk + HOUR, 3, text(3))


def test_a_finished_stream_cannot_be_interrupted():
    stream = started()
    stream.complete(START, 1, text(1))
    stream.interrupt(START, 1, START)
    assert (stream.state, stream.due) == ("completed", START + MINUTE)


@pytest.mark.parametrize(("size", "expires_at"), [(5000, None), (5001, START + 24 * HOUR)])
def test_only_a_large_partial_text_gets_a_deadline(size, expires_at):
    stream = started()
    stream.fail(START, 1, text(size), "boom", None)
    assert stream.message.expires_at == expires_at


ATTEMPTS_COMMANDS = {
    "complete": lambda s: s.complete(START),
    "fail": lambda s: s.fail(START, "boom"),
    "requeue": lambda s: s.requeue(START),
    "release": lambda s: s.release(START),
    "renew": lambda s: s.renew(START, MINUTE),
    "stream": lambda s: s.stream(START, "stream"),
    "take in": lambda s: s.take_in(START, [admitted()]),
}


@pytest.mark.parametrize("command", ATTEMPTS_COMMANDS)
@pytest.mark.parametrize("state", ["queued", "completed"])
def test_only_a_running_submission_takes_an_attempts_commands(command, state):
    submission = admitted()
    if state == "completed":
        submission.claim(START, "worker", MINUTE)
        submission.complete(START)
    version = submission.version
    with pytest.raises(Conflict, match=state):
        ATTEMPTS_COMMANDS[command](submission)
    assert submission.version == version


def test_a_joined_submission_shares_one_outcome():
    host, follow_up = admitted(), admitted()
    host.claim(START, "worker", MINUTE)
    joined = host.take_in(START, [follow_up, admitted(ready=False), admitted()])
    host.complete(START)
    host.share_outcome(START, joined)
    assert [each.state for each in joined] == ["completed"]
    with pytest.raises(Conflict, match="completed"):
        host.share_outcome(START, joined)


def test_a_submission_cannot_be_claimed_before_its_delay():
    submission = admitted()
    submission.claim(START, "worker", MINUTE)
    submission.requeue(START, MINUTE)
    with pytest.raises(Conflict, match="before"):
        submission.claim(START + MINUTE - timedelta(microseconds=1), "worker", MINUTE)
    assert submission.claim(START + MINUTE, "worker", MINUTE)


def test_a_streams_chunks_go_once_and_only_after_its_message_is_kept():
    stream = started()
    with pytest.raises(Conflict):
        stream.salvage(START, text(1), None)
    stream.interrupt(START, 1, START)
    due = stream.due
    with pytest.raises(Conflict):
        stream.expire_chunks(due)
    stream.salvage(START, text(1), None)
    with pytest.raises(Conflict):
        stream.expire_chunks(due - timedelta.resolution)
    stream.expire_chunks(due)
    with pytest.raises(Conflict):
        stream.expire_chunks(due)
