import pickle
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebbstore import (
    Erased,
    InvalidInput,
    NotFound,
    StoreClosed,
    StreamBroken,
    StreamExpired,
    ValueCorrupt,
)
from tests.harness.faults import inject
from tests.plans import Probe
from tests.queue.steps import PATIENCE, emit, texts, together
from tests.servers import eventually
from tests.support import drain, python, sql
from tests.test_docs import examples

LONG = [f"{n:03}" * 10_000 for n in range(100)]  # several pages


def test_a_cursor_gives_each_later_chunk_once_wherever_it_falls(store):
    words = [str(n) for n in range(9)]
    with store.streams.start("chat") as writer:
        for start in (0, 3, 6):
            emit(writer, *words[start : start + 3])
    for read in (store.streams.read, store.streams.follow):
        for after in range(-1, 11):
            chunks = [(chunk.seq, chunk.data) for chunk in read(writer.id, after=after)]
            assert chunks == [*enumerate(words)][after + 1 :]
        assert texts(read(writer.id, after=next(read(writer.id)))) == words[1:]


def test_read_gives_what_is_stored_now_and_ends(store):
    writer = emit(store.streams.start("chat"), "a", "b")
    chunks = store.streams.read(writer.id)
    emit(writer, "c")
    assert texts(chunks) == ["a", "b"]
    stream = store.streams.get(writer.id)
    assert (stream.state, stream.chunk_count) == ("streaming", 3)


@pytest.mark.sqlite_only
def test_a_bad_id_or_cursor_is_refused_at_the_call(store):
    writer = store.streams.start("chat")
    for read in (store.streams.read, store.streams.follow):
        with pytest.raises(NotFound):
            read(store.messages.append("chat", "user", "hello").id)
        with pytest.raises(InvalidInput, match="after"):
            read(writer.id, after="3")


def test_readers_that_drop_and_resume_while_it_is_written_see_each_chunk_once(open_store):
    store, other = open_store(), open_store()
    writer, words = store.streams.start("chat"), [str(n) for n in range(300)]

    def produce():
        with writer:
            for start in range(0, 300, 5):
                emit(writer, *words[start : start + 5])

    def resume(store, patience):
        seen = []
        while True:
            chunks = store.streams.follow(writer.id, after=seen[-1].seq if seen else None)
            taken = [chunk for _, chunk in zip(range(patience), chunks, strict=False)]
            if not taken:
                return texts(seen)
            seen += taken

    readers = [lambda s=s, n=n: resume(s, n) for s in (store, other) for n in (7, 1000)]
    assert together(produce, *readers) == [None] + [words] * 4


def test_a_follower_gets_live_chunks_from_another_process(store, url):
    code = """
        import sys
        from ebbstore import Store
        from tests.support import Clock

        with Store(sys.argv[1], clock=Clock()) as store, store.streams.start("chat") as writer:
            print(writer.id, flush=True)
            for line in sys.stdin:
                writer.append(line.strip())
    """
    with python(code, url, stdin=subprocess.PIPE) as process:
        chunks = store.streams.follow(process.stdout.readline().strip())
        for word in ("one", "two", "three"):
            print(word, file=process.stdin, flush=True)
            assert next(chunks).data == word
        process.stdin.close()
        assert list(chunks) == []


def waiting_follower(pool, store, writer):
    """A follower that has caught up, and has had time to start waiting."""
    chunks = store.streams.follow(emit(writer, "seen").id)
    next(chunks)
    rest = pool.submit(texts, chunks)
    with pytest.raises(TimeoutError):
        rest.result(0.05)
    return rest


@pytest.mark.parametrize("state", ["completed", "failed", "interrupted"])
def test_a_follower_ends_cleanly_only_if_the_stream_completes(store, clock, state):
    writer = store.streams.start("chat")
    with ThreadPoolExecutor() as pool:
        rest = waiting_follower(pool, store, writer)
        if state == "interrupted":
            store.conversations.pin("chat")
            clock.advance(hours=1)
            drain(store)
        else:
            writer.complete() if state == "completed" else writer.fail("boom")
        if state == "completed":
            assert rest.result(PATIENCE) == []
        else:
            assert rest.exception(PATIENCE).stream.state == state
    assert store.streams.get(writer.id).state == state


@pytest.mark.parametrize("after", [None, 49, 99, 500])
def test_a_failed_stream_is_broken_after_its_last_chunk_for_a_follower_only(store, after):
    failed = emit(store.streams.start("chat"), *LONG).fail("the model died")
    seen, rest = [], LONG if after is None else LONG[after + 1 :]
    with pytest.raises(StreamBroken, match="failed") as caught:
        seen.extend(chunk.data for chunk in store.streams.follow(failed.id, after=after))
    assert seen == rest == texts(store.streams.read(failed.id, after=after))
    assert caught.value.stream == pickle.loads(pickle.dumps(caught.value)).stream == failed


def test_a_failed_stream_that_is_erased_after_its_last_chunk_is_erased(store):
    chunks = store.streams.follow(emit(store.streams.start("chat"), "a").fail("boom").id)
    next(chunks)
    store.conversations.erase("chat")
    with pytest.raises(Erased):
        next(chunks)


@pytest.mark.parametrize("minutes", [0, 120])
def test_the_manuals_text_of_gives_no_partial_text_as_the_answer(store, clock, minutes):
    manual = {"store": store}
    exec(
        next(code for code in examples("stream-answers.md") if "def text_of" in code).split(
            "assert"
        )[0],
        manual,
    )
    completed, failed, abandoned = (emit(store.streams.start("chat"), "Half") for _ in range(3))
    clock.advance(minutes=50)
    emit(completed, " and half").complete()
    failed.fail("boom")
    clock.advance(minutes=minutes)
    drain(store)
    assert manual["text_of"](completed.id) == "Half and half"
    for writer in [failed, abandoned] if minutes else [failed]:
        with pytest.raises(StreamBroken):
            manual["text_of"](writer.id)


@pytest.mark.parametrize("error", [StoreClosed, Erased])
def test_closing_or_erasing_under_a_follower_is_no_clean_end(store, error):
    with ThreadPoolExecutor() as pool:
        rest = waiting_follower(pool, store, store.streams.start("chat"))
        store.close() if error is StoreClosed else store.conversations.erase("chat")
        assert isinstance(rest.exception(PATIENCE), error)


@pytest.mark.sqlite_only
def test_a_follower_ends_although_every_notice_is_lost(store, monkeypatch):
    inject(monkeypatch, "watcher hint", lambda *_: None)
    inject(monkeypatch, "sqlite changed", lambda self: False)
    writer = store.streams.start("chat")
    with ThreadPoolExecutor() as pool:
        rest = waiting_follower(pool, store, writer)
        emit(writer, "last").complete()
        assert rest.result(PATIENCE) == ["last"]


@pytest.mark.sqlite_only
def test_a_thousand_followers_are_not_a_thousand_polling_loops(url, open_store):
    with Probe(url) as probe, ThreadPoolExecutor(1000) as pool:
        store = open_store()
        with store.streams.start("chat") as writer:
            followers = [pool.submit(texts, store.streams.follow(writer.id)) for _ in range(1000)]

            def quiet():
                began = time.monotonic()
                statements = probe.watch(lambda: time.sleep(0.5)).statements
                return 0 < len(statements) / (time.monotonic() - began) < 200

            eventually(quiet, PATIENCE)
            writer.append("for all")
        assert [follower.result(PATIENCE) for follower in followers] == [["for all"]] * 1000


@pytest.mark.sqlite_only
def test_a_paused_follower_holds_no_transaction(store, url):
    with store.streams.start("chat") as writer:
        chunks = store.streams.follow(emit(writer, *LONG[:50]).id)
        next(chunks)
        emit(writer, *LONG[50:])
    assert sql(url, "PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)]
    assert texts(chunks) == LONG[1:]


@pytest.mark.parametrize("ticked", [False, True])
def test_chunks_that_expire_under_a_slow_follower_raise_and_leave_no_gap(store, clock, ticked):
    with store.streams.start("chat") as writer:
        emit(writer, *LONG)
    chunks = store.streams.follow(writer.id)
    seen = [next(chunks).data]
    clock.advance(minutes=10)
    if ticked:
        drain(store)
    with pytest.raises(StreamExpired) as caught:
        seen.extend(chunk.data for chunk in chunks)
    assert seen == LONG[: len(seen)] != LONG
    assert store.values.read(caught.value.stream.message) == "".join(LONG)


@pytest.mark.parametrize("lost", [1, 2, 3])
def test_a_missing_segment_is_an_error_and_never_a_gap(store, url, lost):
    with store.streams.start("chat") as writer:
        for word in "abc":
            emit(writer, word)
    sql(url, "DELETE FROM segments WHERE next_seq = ?", lost)
    seen = []
    with pytest.raises(ValueCorrupt, match=f"Chunk {lost - 1} "):
        seen.extend(chunk.data for chunk in store.streams.follow(writer.id))
    assert seen == list("abc")[: lost - 1]
