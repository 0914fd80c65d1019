"""A clock that steps back, and readers that stop in the middle."""

import os
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from ebbstore import LeaseLost, StreamExpired, ValueExpired
from tests.servers import eventually
from tests.support import START, drain, noise

MIB = 2**20
WAL_BOUND = 24 * MIB


def test_order_follows_the_log_when_the_clock_steps_back(store, clock):
    ids = []
    for name in ("a", "a", "b", "a"):
        ids.append(store.submissions.admit(name, "go").id)
        clock.advance(days=-1)
    assert [entry.id for entry in store.conversations.timeline("a")] == [*ids[:2], ids[3]]
    for id in ids:
        attempt = store.submissions.claim("worker")
        assert attempt.submission.id == id
        attempt.complete()
        clock.advance(days=-1)
    assert store.audit.verify().problems == ()


def test_what_a_tick_removed_stays_expired_when_the_clock_steps_back(store, clock):
    output = store.outputs.record("c", noise(40_000), tool="t")
    with store.streams.start("c") as writer:
        writer.append("text")
    clock.advance(days=8)
    assert drain(store) == (1, 1)
    clock.now = START
    for _ in ("as it is", "after a rebuild"):
        with pytest.raises(ValueExpired):
            store.values.read(output.ref)
        with pytest.raises(StreamExpired):
            store.streams.read(writer.id)
        assert store.next_due() is None
        assert store.audit.verify().problems == ()
        store.audit.rebuild()


def test_a_step_back_delays_expiry_and_moves_no_deadline(store, clock):
    output = store.outputs.record("c", value := noise(40_000), tool="t")
    clock.advance(days=8)
    clock.advance(days=-30)
    assert drain(store) == (0, 0)
    assert store.values.read(output.ref) == value
    assert store.next_due() == START + timedelta(days=7)


def test_a_step_back_does_not_return_a_submission_to_a_superseded_attempt(store, clock):
    store.submissions.admit("c", "go")
    first = store.submissions.claim("worker")
    clock.advance(minutes=1)
    assert store.submissions.reconcile().requeued == 1
    clock.now = START - timedelta(hours=1)
    second = store.submissions.claim("worker")
    with pytest.raises(LeaseLost):
        first.complete()
    second.complete()
    assert store.submissions.get(second.submission.id).attempts == 2


def test_a_stream_that_spans_a_step_back_keeps_every_chunk(store, clock):
    with store.streams.start("c") as writer:
        for chunk in "abc":
            writer.append(chunk)
            writer.flush()
            clock.advance(hours=-2)
            drain(store)
    assert [chunk.data for chunk in store.streams.read(writer.id)] == list("abc")


def test_the_scheduler_meets_a_deadline_written_after_a_step_back(open_store, clock):
    store = open_store(scheduler=True)
    store.outputs.record("c", noise(40_000), tool="t")
    clock.advance(days=-100)
    store.outputs.record("c", noise(40_000), tool="t")
    clock.advance(days=7)
    eventually(lambda: store.stats().values == 1)


def write_heavily(store, url, clock, megabytes):
    """Returns the greatest size that the WAL had."""
    greatest = 0
    for _ in range(megabytes):
        store.outputs.record("load", os.urandom(MIB), tool="t")
        greatest = max(greatest, os.path.getsize(f"{url}-wal"))
        clock.advance(seconds=5)
    return greatest


@pytest.mark.sqlite_only
def test_readers_paused_for_minutes_do_not_let_the_wal_grow(store, open_store, url, clock):
    output = store.outputs.record("c", value := os.urandom(5 * MIB), tool="t")
    with store.batch():
        for number in range(600):
            store.messages.append("c", "user", str(number))
    with store.streams.start("c") as writer:
        for _ in range(20):
            writer.append(noise(100_000))
    reader = open_store(read_only=True)
    file, replay = reader.values.open(output.ref), reader.audit.replay("c")
    chunks, log = reader.streams.follow(writer.id), reader.audit.follow()
    with reader.subscribe() as subscription:
        start, *_ = file.read(10), next(replay), next(chunks), next(log), next(subscription)
        assert write_heavily(store, url, clock, 64) < WAL_BOUND
        assert next(subscription)[1].notification_id == next(log).position == 2
    assert start + file.read() == value
    assert len(list(replay)) == 602
    assert [chunk.seq for chunk in chunks] == list(range(1, 20))


@pytest.mark.sqlite_only
def test_a_verify_paused_in_its_progress_callback_does_not_let_the_wal_grow(store, url, clock):
    store.outputs.record("c", noise(50_000), tool="t")
    sizes = {}

    def pause(stage, done, total):
        if stage not in sizes:
            sizes[stage] = write_heavily(store, url, clock, 26)

    assert store.audit.verify(progress=pause).ok
    assert max(sizes.values()) < WAL_BOUND


@pytest.mark.sqlite_only
def test_the_wal_shrinks_once_another_programs_snapshot_ends(store, url, clock):
    with closing(sqlite3.connect(url, isolation_level=None)) as foreign:
        foreign.execute("BEGIN")
        foreign.execute("SELECT count(*) FROM events").fetchall()
        assert write_heavily(store, url, clock, 26) > WAL_BOUND
    for _ in range(3):
        store.messages.append("c", "user", "x")
    assert os.path.getsize(f"{url}-wal") < WAL_BOUND
