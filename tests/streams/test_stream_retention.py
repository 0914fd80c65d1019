from datetime import timedelta

import pytest

from ebbstore import Attachment, LeaseLost, Retention, StreamClosed, StreamExpired, ValueExpired
from tests.queue.steps import admit, emit, lapse, texts
from tests.support import START, drain, noise, sql


def message_of(store, writer):
    return store.values.read(store.streams.get(writer.id).message)


def expired(store, writer):
    """The stream that both ways of reading report as expired."""
    for read in (store.streams.read, store.streams.follow):
        with pytest.raises(StreamExpired) as caught:
            read(writer.id)
        assert caught.value.stream == store.streams.get(writer.id)
    return caught.value.stream


@pytest.mark.parametrize("state", ["completed", "failed"])
def test_chunks_go_ten_minutes_after_the_end_and_the_message_stays(store, clock, state):
    writer = emit(store.streams.start("chat"), "a", "b")
    clock.advance(minutes=55)
    writer.complete() if state == "completed" else writer.fail("boom")
    assert store.next_due() == clock.now + timedelta(minutes=10)
    clock.advance(minutes=10, microseconds=-1)
    assert drain(store) == (0, 0)
    assert texts(store.streams.read(writer.id)) == ["a", "b"]
    clock.advance(microseconds=1)
    before_the_tick = expired(store, writer)
    assert drain(store) == (0, 1)
    assert expired(store, writer) == before_the_tick
    assert (before_the_tick.state, before_the_tick.chunk_count) == (state, 2)
    assert (store.stats().chunk_bytes, store.next_due()) == (0, None)
    assert message_of(store, writer) == "ab"


@pytest.mark.parametrize("chunks", [[], ["half ", "an answer"]])
def test_an_hour_after_its_last_chunk_a_stream_is_interrupted_and_its_text_kept(
    store, clock, chunks
):
    writer = store.streams.start("chat")
    for chunk in chunks:
        clock.advance(minutes=20)
        emit(writer, chunk)
    clock.advance(hours=1, microseconds=-1)
    assert drain(store) == (0, 0)
    assert store.streams.get(writer.id).state == "streaming"
    assert texts(store.streams.read(writer.id)) == chunks
    clock.advance(microseconds=1)
    assert drain(store) == (0, 1)
    assert expired(store, writer).state == "interrupted"
    assert message_of(store, writer) == "".join(chunks)
    with pytest.raises(StreamClosed, match="interrupted"):
        emit(writer, "back again")
    assert (store.stats().chunk_bytes, store.next_due()) == (0, None)


def test_a_stream_that_still_emits_is_never_swept_however_old(store, clock):
    writer = store.streams.start("chat")
    for _ in range(30):
        emit(writer, "x")
        clock.advance(minutes=59)
        assert drain(store) == (0, 0)
    writer.complete()
    assert texts(store.streams.read(writer.id)) == ["x"] * 30


def test_a_dead_writers_stream_is_readable_for_its_hour_even_once_reconciled(store, clock):
    admit(store, "chat")
    writer = emit(store.submissions.claim("worker").stream(), "a", "b")
    clock.advance(minutes=30)
    lapse(store, clock)
    assert drain(store) == (0, 0)
    assert store.streams.get(writer.id).state == "interrupted"
    assert texts(store.streams.read(writer.id)) == ["a", "b"]
    assert store.next_due() == START + timedelta(hours=1)
    clock.advance(days=1)
    assert texts(store.streams.read(writer.id)) == ["a", "b"]  # the only copy, until a tick
    assert drain(store) == (0, 1)
    assert message_of(store, writer) == "ab"


def test_a_pin_delays_the_removal_but_never_the_marking(store, clock):
    finished = emit(store.streams.start("chat"), "whole")
    finished.complete()
    store.conversations.pin("chat")
    abandoned = emit(store.streams.start("chat"), "part")
    clock.advance(hours=1)
    assert drain(store) == (0, 0)
    assert store.streams.get(abandoned.id).state == "interrupted"
    assert message_of(store, abandoned) == "part"
    assert [texts(store.streams.read(w.id)) for w in (finished, abandoned)] == [["whole"], ["part"]]
    assert store.next_due() is None
    store.conversations.unpin("chat")
    assert drain(store) == (0, 2)


def test_a_pin_does_not_bring_back_chunks_that_had_expired(store, clock):
    writer = emit(store.streams.start("chat"), "a")
    writer.complete()
    clock.advance(minutes=10)
    store.conversations.pin("chat")
    assert expired(store, writer).state == "completed"
    assert drain(store) == (0, 1)


def test_a_large_partial_text_expires_like_an_output_and_a_complete_one_stays(store, clock):
    large = [noise(40_000) for _ in range(3)]
    completed, failed, interrupted, small = (
        emit(store.streams.start("chat"), text) for text in (*large, noise(32 * 1024))
    )
    clock.advance(minutes=59)
    completed.complete()
    small.fail("boom")
    clock.advance(minutes=1)
    failed.fail("boom")
    drain(store)
    clock.advance(days=7, microseconds=-1)
    assert drain(store) == (0, 3)
    assert [message_of(store, writer) for writer in (completed, failed, interrupted)] == large
    clock.advance(microseconds=1)
    assert drain(store) == (2, 0)
    for writer in (failed, interrupted):
        with pytest.raises(ValueExpired):
            message_of(store, writer)
    assert [len(message_of(store, writer)) for writer in (completed, small)] == [40_000, 32 * 1024]


def test_an_unsettled_submission_holds_all_that_its_attempts_need(open_store, clock):
    store = open_store(retention=Retention(attachments=timedelta(days=1)))
    made = store.submissions.admit(
        "chat", "look", attachments=[Attachment(b"photo")], timeout=timedelta(days=365)
    )
    attempt = store.submissions.claim("worker")
    output = attempt.record(noise(40_000), tool="shell")
    writer = emit(attempt.stream(), noise(40_000))
    attempt.requeue()
    for _ in range(2):
        clock.advance(days=30)
        assert drain(store)[0] == 0
    refs = (made.attachments[0], output.ref, store.streams.get(writer.id).message)
    assert [len(store.values.read(ref)) for ref in refs] == [5, 40_000, 40_000]
    assert store.next_due() is None
    store.submissions.claim("worker").complete()
    assert drain(store) == (0, 0)
    assert store.next_due() == clock.now + timedelta(days=1)  # the attachment's
    clock.advance(days=7)
    assert drain(store) == (3, 0)


def test_a_younger_buffer_that_survives_one_tick_is_taken_by_a_later_one(store, clock):
    for _ in ("older", "younger"):
        writer = emit(store.streams.start("chat"), "text")
        writer.complete()
        clock.advance(minutes=5)
    assert drain(store) == (0, 1)
    assert texts(store.streams.read(writer.id)) == ["text"]
    clock.now = store.next_due()
    assert drain(store) == (0, 1)
    assert store.stats().chunk_bytes == 0


def test_neither_other_settings_nor_a_rebuild_move_a_streams_deadline(open_store, clock):
    brief = Retention(finished_streams=timedelta(minutes=1), abandoned_streams=timedelta(minutes=2))
    store, sweeper = open_store(retention=brief), open_store()
    emit(store.streams.start("chat"), "finished").complete()
    emit(store.streams.start("chat"), "abandoned")
    sweeper.audit.rebuild()
    for _ in range(2):
        clock.advance(minutes=1)
        assert sweeper.next_due() == clock.now
        assert drain(sweeper) == (0, 1)


def test_a_damaged_abandoned_stream_keeps_its_sound_beginning_and_is_swept(store, url, clock):
    writer = store.streams.start("chat")
    for word in "abc":
        emit(writer, word)
    sql(url, "UPDATE segments SET data = ? WHERE next_seq = 2", b"junk")
    clock.advance(hours=1)
    assert drain(store) == (0, 1)
    assert message_of(store, writer) == "a"


@pytest.mark.sqlite_only
def test_sidecar_bytes_level_off_under_thirty_days_of_steady_load(store, url, clock):
    days = []
    for day in range(30):
        for _ in range(3):
            drain(store)
            store.outputs.record(f"day {day}", noise(60_000), tool="shell")
            emit(store.streams.start(f"day {day}"), noise(1000), noise(1000)).complete()
            emit(store.streams.start(f"day {day}"), noise(20_000), noise(20_000))
            clock.advance(hours=8)
        sizes = [
            sql(url, f"SELECT sum(length(data)) FROM {t}")[0][0] for t in ("parts", "segments")
        ]
        days.append(sum(sizes))
    assert days[0] * 4 < days[7]
    assert max(days[8:]) < days[8] * 1.02
    clock.advance(days=8)
    drain(store)
    clock.advance(days=8)
    drain(store)
    assert (store.stats().stored_bytes, store.stats().chunk_bytes) == (0, 0)
    assert store.audit.verify().ok


def test_an_attempts_stream_may_be_silent_while_it_holds_its_lease(store, clock):
    store.submissions.admit("chat", "go", timeout=timedelta(hours=5))
    attempt = store.submissions.claim("worker", lease=timedelta(minutes=45))
    writer = emit(attempt.stream(), "Let me check. ")
    for _ in range(5):
        clock.advance(minutes=40)
        attempt.renew()
        assert drain(store) == (0, 0)
    writer.append("It is 42.")
    attempt.complete()
    assert message_of(store, writer) == "Let me check. It is 42."


def test_an_attempt_whose_chunks_were_refused_cannot_complete(store, clock):
    submission = store.submissions.admit("chat", "go", timeout=timedelta(hours=5))
    attempt = store.submissions.claim("worker")
    writer = emit(attempt.stream(), "Let me check. ")
    clock.advance(hours=1)
    assert drain(store) == (0, 1)
    writer.append("It is 42.")
    with pytest.raises(LeaseLost, match="interrupted"):
        attempt.complete()
    store.submissions.reconcile()
    assert store.submissions.get(submission.id).state == "queued"


def test_a_silent_stream_outlives_a_lease_that_lapsed_in_a_stall(store, clock):
    store.submissions.admit("chat", "work", timeout=timedelta(days=1))
    attempt = store.submissions.claim("worker")
    writer = attempt.stream()
    clock.advance(minutes=55)
    attempt.renew()
    clock.advance(minutes=10)
    store.tick()
    assert store.streams.get(writer.id).state == "streaming"


def test_a_tick_killed_among_expired_chunks_leaves_a_sound_store(store, url, clock, tmp_path):
    with store.streams.start("chat") as writer:
        for text in "abc":
            writer.append(text)
            writer.flush()
    sql(url, "DELETE FROM segments WHERE next_seq = 1")  # the first step on a full disk
    assert [problem.kind for problem in store.audit.verify().problems] == ["missing"]
    clock.advance(days=1)
    assert store.audit.verify().problems == ()
    store.backup(tmp_path / "copy.db")
    assert drain(store) == (0, 1)
