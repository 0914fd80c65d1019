import contextlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebbstore import (
    EbbstoreError,
    InvalidInput,
    LimitExceeded,
    Limits,
    StoreClosed,
    StreamClosed,
)
from tests.awkward import AWKWARD
from tests.harness.internals import Buffer, Wakeup
from tests.plans import Probe
from tests.queue.steps import PATIENCE, emit, texts, together
from tests.servers import eventually
from tests.support import drain, noise, raw, sql

MIB = 2**20


def result(store, id):
    stream = store.streams.get(id)
    return stream.state, stream.error, store.values.read(stream.message)


def stored(store, writer):
    return texts(store.streams.read(writer.id))


@contextlib.contextmanager
def out_of_order(url, table):
    sql(url, f"ALTER TABLE {table} RENAME TO away")
    try:
        yield
    finally:
        sql(url, f"ALTER TABLE away RENAME TO {table}")


def test_chunk_boundaries_and_any_text_survive(store):
    chunks = ["", "", "\ud83d", "\ude42", "ÿ", "x" * 65536, ""]
    chunks += [value for value in AWKWARD.values() if isinstance(value, str)] + [""]
    with store.streams.start("chat", meta={"model": "m"}) as writer:
        emit(writer, chunks[0])
        emit(writer, *chunks[1:])
    assert [(chunk.seq, chunk.data) for chunk in store.streams.read(writer.id)] == [
        *enumerate(chunks)
    ]
    assert result(store, writer.id) == ("completed", None, "🙂" + "".join(chunks[4:]))
    stream = store.streams.get(writer.id)
    assert (stream.chunk_count, stream.meta) == (len(chunks), {"model": "m"})


HIGH, LOW = "\ud83c", "\udf0a"
SPLITS = {
    "in one segment": ([[f"Surf {HIGH}", f"{LOW} today"]], "Surf 🌊 today"),
    "over segments and empty chunks": ([[HIGH, ""], [""], ["", LOW]], "🌊"),
    "over pages": ([["x" * MIB + HIGH], [LOW + HIGH], [LOW]], "x" * MIB + "🌊🌊"),
    "over an empty page": ([[HIGH], *[[""]] * 520, [LOW]], "🌊"),
    "beside lone ones": (
        [[LOW, HIGH, HIGH], [LOW, LOW, "한", HIGH]],
        f"{LOW}{HIGH}🌊{LOW}한{HIGH}",
    ),
}


@pytest.mark.sqlite_only
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("end", ["complete", "fail", "salvage"])
def test_an_emoji_split_over_chunks_is_whole_in_the_message(store, clock, split, end):
    flushes, whole = SPLITS[split]
    writer = store.streams.start("chat")
    for chunks in flushes:
        emit(writer, *chunks)
    assert stored(store, writer) == [chunk for chunks in flushes for chunk in chunks]
    if end == "salvage":
        clock.advance(hours=1)
        drain(store)
    else:
        writer.complete() if end == "complete" else writer.fail("boom")
    message = store.streams.get(writer.id).message
    assert store.values.read(message) == whole
    assert message.matches(whole)
    assert message.preview.count("🌊") == whole.count("🌊")


def test_a_stream_with_no_chunks_completes_with_an_empty_message(store):
    with store.streams.start("chat") as writer:
        assert store.streams.get(writer.id).message is None
    assert result(store, writer.id) == ("completed", None, "")
    assert list(store.streams.follow(writer.id)) == []


def test_a_given_message_replaces_the_joined_chunks(store):
    with store.streams.start("chat") as writer:
        writer.append("draft")
        with pytest.raises(InvalidInput):
            writer.complete(object())
        writer.append(" two")
        assert writer.complete({"text": "final"}) == store.streams.get(writer.id)
    assert result(store, writer.id) == ("completed", None, {"text": "final"})
    assert stored(store, writer) == ["draft", " two"]


@pytest.mark.parametrize("error", [TimeoutError("model"), KeyboardInterrupt("model")])
def test_an_exception_or_a_cancellation_keeps_the_partial_text_as_the_message(store, error):
    with pytest.raises(type(error)), store.streams.start("chat") as writer:
        emit(writer, "seen, ").append("buffered")
        raise error
    expected = ("failed", f"{type(error).__name__}: model", "seen, buffered")
    assert result(store, writer.id) == expected


@pytest.mark.sqlite_only
@pytest.mark.parametrize("ending", ["complete", "fail"])
def test_a_finished_stream_refuses_every_write(store, ending):
    writer = store.streams.start("chat")
    getattr(writer, ending)("first")
    ended = store.streams.get(writer.id)
    for write in (writer.append, writer.complete, writer.fail):
        with pytest.raises(StreamClosed, match=ended.state):
            write("late")
    assert store.streams.get(writer.id) == ended


def test_an_append_that_races_the_end_is_either_kept_or_refused(store):
    writer, accepted = store.streams.start("chat"), []

    def produce():
        for n in range(10**7):
            writer.append(f"{n} ")
            accepted.append(f"{n} ")

    refusal, _ = together(produce, lambda: eventually(lambda: accepted) and writer.complete())
    assert isinstance(refusal, StreamClosed)
    assert stored(store, writer) == accepted
    assert result(store, writer.id)[2] == "".join(accepted)


def test_threads_that_append_and_flush_at_once_lose_and_repeat_nothing(store):
    def produce(name):
        for n in range(0, 200, 10):
            emit(writer, *(f"{name}{n + i}" for i in range(10)))

    with store.streams.start("chat") as writer:
        assert together(*(lambda name=name: produce(name) for name in "abcd")) == [None] * 4
    chunks = stored(store, writer)
    for name in "abcd":
        assert [c for c in chunks if c[0] == name] == [f"{name}{n}" for n in range(200)]


def test_chunks_are_packed_and_the_log_holds_only_the_start_and_the_end(store, url):
    with store.streams.start("chat") as writer:
        for _ in range(5):
            emit(writer, *["token "] * 2000)
    topics = [entry.topic for entry in store.audit.replay()]
    assert topics == ["ebb.stream.started", "ebb.stream.completed"]
    assert 5 <= sql(url, "SELECT count(*) FROM segments")[0][0] < 500


@pytest.mark.sqlite_only
def test_many_streams_share_a_commit(url, open_store):
    with Probe(url) as probe:
        store = open_store()
        writers = [store.streams.start(f"chat {n}") for n in range(100)]

        def one_chunk_each():
            for writer in writers:
                writer.append("x")
            eventually(lambda: store.stats().chunk_bytes == 100)

        assert 0 < probe.watch(one_chunk_each).statements.count("BEGIN IMMEDIATE") < 25


def test_a_pause_leaves_no_chunk_unsaved(open_store):
    writer, reader = open_store().streams.start("chat"), open_store()
    for count in (1, 2, 3):
        writer.append("x")
        eventually(lambda count=count: reader.streams.get(writer.id).chunk_count == count)
    assert stored(reader, writer) == ["x"] * 3


@pytest.mark.sqlite_only
def test_a_producer_that_is_preempted_still_has_its_chunk_flushed(store):
    """The flusher wakes and finds what to do, all before the producer takes its next step."""
    flushed, woken, decided = (threading.Event() for _ in range(3))

    def flusher(frame, event, _):
        if (event, frame.f_code) == ("call", Wakeup.wait.__code__) and not flushed.is_set():
            flushed.set()
            woken.wait(PATIENCE)
        elif woken.is_set() and event == "call" and frame.f_code in next_steps:
            decided.set()

    def producer(frame, event, _):
        if (event, frame.f_code) == ("return", Wakeup.set.__code__):
            woken.set()
            decided.wait(PATIENCE)

    next_steps = (Wakeup.wait.__code__, Buffer.take.__code__)
    writer = store.streams.start("chat")
    threading.setprofile(flusher)
    try:
        writer.append("first")
        assert flushed.wait(PATIENCE)
        sys.setprofile(producer)
        writer.append("second")
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert decided.is_set(), "the hooks no longer meet the buffer's code"
    eventually(lambda: stored(store, writer) == ["first", "second"], 10)


def test_closing_the_store_flushes_first(open_store):
    store = open_store()
    writer = store.streams.start("chat")
    writer.append("last words")
    store.close()
    assert stored(open_store(), writer) == ["last words"]
    with pytest.raises(StoreClosed):
        writer.append("too late")


@pytest.mark.sqlite_only
def test_a_producer_that_outruns_the_disk_waits_and_nobody_sees_its_chunks(store, url):
    writer, accepted = store.streams.start("chat"), []

    def produce():
        for n in range(48):
            writer.append(f"{n:02}" * (MIB // 8))
            accepted.append(n)

    with ThreadPoolExecutor() as pool, raw(url) as run:
        run("BEGIN IMMEDIATE")
        producing = pool.submit(produce)
        eventually(lambda: len(accepted) >= 16)
        with pytest.raises(TimeoutError):
            producing.result(0.2)
        assert len(accepted) == 16
        assert stored(store, writer) == []
        run("ROLLBACK")
        producing.result(PATIENCE)
    writer.flush()
    assert [int(chunk[:2]) for chunk in stored(store, writer)] == accepted


def test_a_failed_background_write_raises_at_the_next_call_and_leaves_no_gap(store, url):
    writer, accepted = store.streams.start("chat"), []

    def refused():
        try:
            writer.append(chunk := str(len(accepted)))
        except EbbstoreError:
            return True
        accepted.append(chunk)
        return False

    with out_of_order(url, "segments"):
        eventually(refused)
    eventually(lambda: stored(store, writer) == accepted)
    eventually(lambda: not refused())
    writer.complete()
    assert stored(store, writer) == accepted


@pytest.mark.sqlite_only
def test_a_block_whose_completion_raises_still_ends_the_stream(url, open_store):
    with Probe(url) as probe:
        store = open_store()
        with pytest.raises(EbbstoreError), store.streams.start("chat") as writer:
            refuse = "BEFORE INSERT ON segments BEGIN SELECT RAISE(ABORT, 'fault'); END"
            sql(url, f"CREATE TRIGGER fault {refuse}")
            work = probe.watch(lambda: (writer.append("kept"), time.sleep(0.05)))
            while "ROLLBACK" not in work.statements:
                work = probe.watch(lambda: time.sleep(0.1))
            sql(url, "DROP TRIGGER fault")
            eventually(lambda: stored(store, writer))
    stream = store.streams.get(writer.id)
    assert stream.state == "failed"
    assert store.values.read(stream.message) == "kept"


def test_the_end_and_the_message_commit_together_or_not_at_all(store, url):
    text = noise(50_000)
    writer = emit(store.streams.start("chat"), text)
    for table in ("parts", "value_retention"):
        with out_of_order(url, table), pytest.raises(EbbstoreError):
            writer.complete()
        stream = store.streams.get(writer.id)
        assert (stream.state, stream.message, store.stats().values) == ("streaming", None, 0)
    writer.complete()
    assert result(store, writer.id) == ("completed", None, text)


def test_the_largest_chunk_is_stored_whole_and_a_larger_one_is_refused(store):
    largest = "é" * (8 * MIB)
    writer = store.streams.start("chat")
    with pytest.raises(LimitExceeded, match=r"Limits\.chunk"):
        writer.append(largest + "!")
    emit(writer, "before", largest, "after")
    assert stored(store, writer) == ["before", largest, "after"]


@pytest.mark.sqlite_only
def test_a_refused_chunk_leaves_the_stream_usable(open_store):
    store = open_store(limits=Limits(stream=10))
    with store.streams.start("chat") as writer:
        emit(writer, "12345678")
        with pytest.raises(LimitExceeded, match=r"Limits\.stream"):
            writer.append("9ab")
        with pytest.raises(InvalidInput, match="str"):
            writer.append(b"9")
        writer.append("90")
    assert result(store, writer.id) == ("completed", None, "1234567890")
