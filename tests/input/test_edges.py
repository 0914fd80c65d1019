"""A value at its limit is stored, and a second store reads it back, under a cap."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from ebbstore import (
    LimitExceeded,
    Retention,
    Retry,
    Store,
    Suspended,
    Worker,
)
from tests.input.arguments import nested
from tests.input.cap import LIMITS, MIB, under_a_cap
from tests.support import START, Clock, drain

NAME, OTHER = "🙂" * 256, "🙃" * 256
META = {"a": "é" * 2044}
LONGEST, LARGEST = timedelta(days=365_000), 2**62
FIRST, LAST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
QUEUES = [chr(0x1F600 + number) * 256 for number in range(100)]


def conversations(write, read, clock):
    write.conversations.update(NAME, owner=NAME, title="🙂" * 1024, meta=META)
    assert read.conversations.get(NAME).erase_at == START + LONGEST
    write.conversations.retain(NAME, timedelta.resolution)
    assert read.conversations.get(NAME).erase_at == START + timedelta.resolution
    write.conversations.retain(NAME, timedelta.max)
    write.conversations.pin(NAME, NAME)
    (found,) = read.conversations.list(owner=NAME, order="recent", limit=10**30)
    assert (found.title, found.meta, found.holds) == ("🙂" * 1024, META, (NAME,))
    assert found.erase_at == START + LONGEST
    write.conversations.unpin(NAME, NAME)
    assert len(write.conversations.erase_owner(NAME)) == 1


def queues(write, read, clock):
    never = write.submissions.admit("never", "go", queue=QUEUES[0], not_before=LAST)
    due = write.submissions.admit("due", "go", queue=QUEUES[-1], not_before=FIRST)
    assert [each.not_before for each in read.submissions.list(queue=QUEUES[0])] == [LAST]
    assert [each.id for each in read.submissions.counted_as("delayed", limit=10**30)] == [never.id]
    assert {each.name for each in read.stats().queues} >= {QUEUES[0], QUEUES[-1]}
    attempt = write.submissions.claim("worker", queues=QUEUES)
    assert attempt.submission.id == due.id
    assert write.submissions.claim("worker", queues=QUEUES) is None
    attempt.complete()
    assert len(read.audit.history(due.id, limit=10**30)) == 3


def retries(write, read, clock):
    def fail(attempt):
        worker.stop()
        raise KeyError

    forever = timedelta.max
    id = write.submissions.admit("retried", "go", queue=NAME, timeout=forever).id
    retry = Retry([*[OSError] * 99, KeyError], first=LONGEST / 2, factor=1000, longest=forever)
    (worker := Worker(write, fail, queues=[NAME], retry=retry)).run()
    assert LONGEST / 4 <= read.submissions.get(id).not_before - clock() <= LONGEST / 2
    assert LONGEST / 2 <= retry.wait(KeyError(), 10**30, START) <= LONGEST


def steps(write, read, clock):
    id = write.submissions.admit("run", "go").id
    write.submissions.signal(id, NAME, "s" * MIB)
    write.submissions.signal(id, "deep", nested(200))
    attempt = write.submissions.claim("worker")
    attempt.step(NAME, lambda: "r" * MIB, once=True, keep=timedelta.max)
    attempt.step("deep", lambda: nested(200), hidden=True)
    for past in ("r" * (MIB + 1), nested(201)):
        with pytest.raises(LimitExceeded):
            attempt.step("past", lambda past=past: past)
        with pytest.raises(LimitExceeded):
            write.submissions.signal(id, "past", past)
    terms = {"max_attempts": 10**30, "timeout": timedelta.max, "queue": OTHER, "not_before": LAST}
    child = attempt.spawn(NAME, OTHER, "m" * MIB, key=NAME, meta=META, **terms)
    child = read.submissions.get(child.id)
    assert (child.max_attempts, child.queue, child.not_before) == (LARGEST, OTHER, LAST)
    assert (child.meta, read.values.read(child.message)) == (META, "m" * MIB)
    with suppress(Suspended):
        attempt.sleep(NAME, timedelta.max)
    assert [(w.name, w.until) for w in read.submissions.get(id).waits] == [(NAME, START + LONGEST)]

    clock.now += LONGEST
    attempt = write.submissions.claim("worker")
    assert [attempt.step(name, pytest.fail) for name in (NAME, "deep")] == ["r" * MIB, nested(200)]
    assert [attempt.wait_for(name) for name in (NAME, "deep")] == ["s" * MIB, nested(200)]
    attempt.sleep(NAME, timedelta.max)
    with suppress(Suspended):
        attempt.wait_for(OTHER, timeout=timedelta.max)
    assert [wait.until for wait in read.submissions.get(id).waits] == [START + 2 * LONGEST]


def typed_chunks(write, read, clock):
    largest = "c" * (MIB - len(b'\xfe["t",""]'))
    with write.streams.start("stream") as writer:
        writer.emit(NAME, nested(199))
        writer.emit("t", largest)
        with pytest.raises(LimitExceeded, match=r"Limits\.chunk"):
            writer.emit("t", largest + "c")
    chunks = [(chunk.type, chunk.data) for chunk in read.streams.read(writer.id)]
    assert chunks == [(NAME, nested(199)), ("t", largest)]


def searching(write, read, clock):
    text = "🙂" * 1024
    ref = write.outputs.record("searched", f"a\n{text}\nb\n{text}", tool="read").ref
    assert [match.line for match in read.values.grep(ref, text, limit=10**30)] == [2, 4]
    assert read.values.lines(ref, 1, 10**30) == ["a", text, "b", text]
    assert read.values.lines(ref, 10**30, 10**30) == []


def at_their_limits(url):
    clock, retention = Clock(), Retention(conversations=timedelta.max)
    options = {"clock": clock, "scheduler": False, "limits": LIMITS}
    with Store(url, retention=retention, **options) as write, Store(url, **options) as read:
        for check in (conversations, queues, retries, typed_chunks, searching, steps):
            check(write, read, clock)
        drain(write)
        assert read.audit.verify().problems == ()


def test_values_at_their_limits_are_stored_and_read_back(url):
    under_a_cap(at_their_limits, url)


def test_a_conversation_takes_a_hundred_holds(store):
    with store.batch():
        for name in (*QUEUES, QUEUES[0]):
            store.conversations.pin("chat", name)
    with pytest.raises(LimitExceeded, match="100 holds"):
        store.conversations.pin("chat")
    assert store.conversations.get("chat").holds == tuple(QUEUES)
    store.conversations.unpin("chat", QUEUES[0])
    store.conversations.pin("chat")
    assert store.conversations.get("chat").holds == ("default", *QUEUES[1:])


def vast_results(url):
    with Store(url, scheduler=False) as store:
        full, vast = (
            store.outputs.record("chat", "\n" * size, tool="read").ref
            for size in (100_000, 64 * MIB)
        )
        for read in (
            lambda ref: store.values.lines(ref, 1, 10**30),
            lambda ref: store.values.grep(ref, "\n", limit=10**30),
        ):
            assert len(read(full)) == 100_000
            with pytest.raises(LimitExceeded, match="100,000"):
                read(vast)
        assert len(store.values.lines(vast, 1, 100_000)) == 100_000
        # Dozens of these fit in one page, which must not hold the matches of them all.
        assert len(next(store.values.grep_many([full] * 100, "\n", limit=10**30))) == 100_000


@pytest.mark.sqlite_only
def test_lines_and_grep_give_a_hundred_thousand_results(url):
    under_a_cap(vast_results, url)


def a_million_fetched(url):
    with Store(url, scheduler=False) as store:
        ids = [store.outputs.record("chat", bytes(MIB), tool="read").id] * 1_000_000
        entries = store.conversations.fetch("chat", ids)
        assert (len(entries), entries[-1].value) == (1_000_000, bytes(MIB))
        with pytest.raises(LimitExceeded, match="1,000,000"):
            store.conversations.fetch("chat", [*ids, ids[0]])
        streams = [store.streams.start("chat").complete("done").id] * 1_000_000
        for read, given in (
            (store.streams.fetch, streams),
            (store.conversations.latest, ["chat"] * 1_000_000),
        ):
            assert len(found := read(given)) == 1_000_000 and found[-1]
            with pytest.raises(LimitExceeded, match="1,000,000"):
                read([*given, given[0]])


@pytest.mark.sqlite_only
def test_fetch_takes_a_million_ids_and_loads_a_repeated_one_once(url):
    under_a_cap(a_million_fetched, url)
