"""Spool, upload, check, shed."""

import io
import os
import socket
import tracemalloc
from datetime import timedelta

import pytest

from ebbstore import Attachment, StorageError, Worker
from tests.bucket.places import (
    MIB,
    admit,
    before_next_put,
    contents,
    let_leases_lapse,
    plain,
    spooled_parts,
)
from tests.harness.faults import inject, real
from tests.servers import eventually
from tests.support import drain, noise


@pytest.mark.parametrize("kind", ["file", "s3"])
def test_admit_returns_with_its_attachments_in_the_bucket_alone(store, bucket, url):
    data = [b"", b"x", os.urandom(4 * MIB + 1)]
    submission = admit(store, *data)
    assert submission.state == "queued"
    assert len(bucket.keys()) == 3
    assert spooled_parts(url) == 0
    assert [store.values.read(ref) for ref in submission.attachments] == data
    with store.values.open(submission.attachments[2]) as file:
        file.seek(4 * MIB - 5)
        assert file.read() == data[2][-6:]
    assert store.next_due() is None
    assert store.audit.verify().problems == ()


def test_a_submission_is_unready_and_readable_while_it_uploads(store, monkeypatch):
    seen = []

    def look():
        (waiting,) = store.submissions.unready()
        seen.extend([store.values.read(waiting.attachments[0]), store.submissions.claim("w")])

    before_next_put(monkeypatch, look)
    assert admit(store, b"picture").state == "queued"
    assert seen == [b"picture", None]


def test_large_outputs_take_the_same_road_and_small_ones_stay(store, bucket, url):
    large, small = noise(32 * 1024 + 1), noise(32 * 1024)
    refs = [store.outputs.record("chat", text, tool="t").ref for text in (large, small)]
    assert (len(bucket.keys()), spooled_parts(url)) == (1, 1)
    assert [store.values.read(ref) for ref in refs] == [large, small]
    assert [e.value for e in store.conversations.timeline("chat", full=True)] == [large, small]


def test_a_batch_uploads_at_its_end(store, bucket):
    with store.batch():
        submission = admit(store)
        store.outputs.record("chat", noise(50_000), tool="t")
        assert bucket.keys() == set()
    assert store.submissions.get(submission.id).state == "queued"
    assert len(bucket.keys()) == 2


def test_writes_succeed_in_an_outage_and_reconcile_finishes_them(store, bucket, url):
    text = noise(100_000)
    with bucket.down():
        first = admit(store, b"one", b"two")
        twin = admit(store, b"one", conversation="other")
        behind = store.submissions.admit("chat", "and then")
        output = store.outputs.record("chat", text, tool="t")
        assert store.values.read(output.ref) == text
        assert store.submissions.reconcile().readied == 0
        assert store.submissions.unready() == [first, twin]
        assert store.submissions.claim("w") is None
        assert store.stats().spooled_bytes > 0
        assert store.audit.verify().ok
    assert store.submissions.reconcile().readied == 2
    assert [s.id for s in store.submissions.runnable()] == [first.id, twin.id]
    assert store.submissions.get(behind.id).state == "queued"
    assert (len(bucket.keys()), spooled_parts(url), store.stats().spooled_bytes) == (3, 0, 0)
    assert store.values.read(output.ref) == text


def test_an_unready_submission_can_be_aborted_and_frees_its_conversation(store, bucket, url):
    with bucket.down():
        stuck = admit(store, b"picture")
        behind = store.submissions.admit("chat", "never mind")
        store.submissions.abort(stuck.id)
        assert store.submissions.claim("w").submission.id == behind.id
    assert store.submissions.reconcile().readied == 0
    assert store.submissions.get(stuck.id).state == "aborted"
    assert store.values.read(stuck.attachments[0]) == b"picture"
    assert spooled_parts(url) == 0


@pytest.mark.sqlite_only
def test_an_unready_submission_outwaits_its_timeout_and_the_tick_readies_it(
    store, bucket, clock, no_rest
):
    with bucket.down():
        waiting = admit(store)
        clock.advance(days=30)
        store.tick()
        store.submissions.reconcile()
        assert store.submissions.unready() == [waiting]
    clock.advance(seconds=11)
    drain(store)
    assert store.submissions.get(waiting.id).state == "queued"


@pytest.mark.sqlite_only
def test_a_worker_finishes_what_another_process_left_unready(open_store, bucket, clock):
    with bucket.down():
        waiting = admit(open_store())
    clock.advance(seconds=11)
    store = open_store()
    with Worker(store, lambda attempt: None):
        assert store.submissions.wait(waiting.id, 30).state == "completed"


@pytest.mark.sqlite_only
def test_an_outage_neither_spins_the_tick_nor_holds_back_local_expiry(store, bucket, clock):
    with bucket.down():
        admit(store)
        with store.streams.start("chat") as writer:
            writer.append("hello")
        clock.advance(minutes=11)
        assert drain(store) == (0, 1)
        assert store.next_due() > clock()


@pytest.mark.sqlite_only
def test_reconcile_uploads_in_constant_memory(store, bucket):
    with bucket.down():
        for n in range(2):
            admit(store, io.BytesIO(os.urandom(48 * MIB)), conversation=f"chat {n}")
    tracemalloc.start()
    try:
        assert store.submissions.reconcile().readied == 2
        assert tracemalloc.get_traced_memory()[1] < 24 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.sqlite_only
def test_an_upload_that_reads_back_wrong_is_not_shed(store, bucket, clock, monkeypatch):
    put = real("folder put")

    def garble(self, key, data):
        put(self, key, data[::-1] if plain(data) == b"picture" else data)

    with monkeypatch.context() as patch:
        inject(patch, "folder put", garble)
        submission = admit(store, b"picture")
    assert submission.state == "unready"
    assert store.submissions.reconcile().readied == 1
    let_leases_lapse(store, clock)
    assert contents(bucket) == [b"picture"]


def test_two_uploaders_of_one_value_leave_one_object(open_store, bucket, clock, monkeypatch):
    store, rival = open_store(), open_store()
    before_next_put(monkeypatch, rival.submissions.reconcile)
    submission = admit(store, b"picture")
    assert submission.state == "queued"
    drain(store)
    assert len(bucket.keys()) == 1
    let_leases_lapse(store, clock)
    assert store.values.read(submission.attachments[0]) == b"picture"
    assert store.audit.verify().problems == ()


@pytest.mark.sqlite_only
def test_an_uploader_that_outlasts_its_lease_sheds_nothing(store, bucket, clock, monkeypatch):
    data, put = os.urandom(4 * MIB + 1), real("folder put")

    def stall(self, key, piece):
        if key.endswith(".1"):
            inject(monkeypatch, "folder put", put)
            with monkeypatch.context() as patch:  # a tick that deletes, and uploads nothing
                inject(patch, "list spooled", lambda *_: [])
                clock.advance(minutes=16)
                store.tick()
            assert bucket.keys() == set()
        put(self, key, piece)

    inject(monkeypatch, "folder put", stall)
    submission = admit(store, data)
    assert submission.state == "unready"
    let_leases_lapse(store, clock)
    assert store.values.read(submission.attachments[0]) == data
    assert len(bucket.keys()) == 2


@pytest.mark.sqlite_only
@pytest.mark.parametrize("kind", ["s3"])
def test_only_one_writer_waits_for_a_bucket_that_hangs(open_store, monkeypatch, no_rest):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{mute.getsockname()[1]}")
        monkeypatch.setenv("AWS_TIMEOUT", "200ms")
        store = open_store()
        assert admit(store).state == "unready"
        puts = []
        before_next_put(monkeypatch, lambda: puts.append("put"))
        assert admit(store).state == "unready"
        assert puts == []


@pytest.mark.sqlite_only
def test_the_scheduler_uploads_and_deletes_with_no_traffic(open_store, bucket, clock, no_rest):
    with bucket.down():
        open_store().outputs.record("chat", noise(50_000), tool="t", keep=timedelta(days=1))
    open_store(scheduler=True)
    clock.advance(seconds=11)
    eventually(bucket.keys)
    clock.advance(days=1)
    eventually(lambda: not bucket.keys())


@pytest.mark.sqlite_only
def test_an_unmounted_folder_is_an_outage_and_takes_no_uploads(store, bucket):
    before = admit(store, b"before")
    mounted = bucket.root.rename(bucket.root.with_name("mounted"))
    bucket.root.mkdir()
    with pytest.raises(StorageError, match="No such file"):
        store.values.read(before.attachments[0])
    during = store.submissions.admit("other", "look", attachments=[Attachment(b"during")])
    store.conversations.erase("chat")
    assert store.submissions.reconcile().readied == 0
    bucket.root.rmdir()
    mounted.rename(bucket.root)
    assert store.submissions.reconcile().readied == 1
    drain(store)
    assert contents(bucket) == [b"during"]
    assert store.values.read(during.attachments[0]) == b"during"


def test_a_join_stops_at_a_follow_up_that_is_unready(store, monkeypatch):
    store.submissions.admit("talk", "first")
    attempt = store.submissions.claim("worker")
    second = store.submissions.admit("talk", "second")
    joined = []

    def join():
        store.submissions.admit("talk", "fourth")
        joined.extend(attempt.join())

    before_next_put(monkeypatch, join)
    store.submissions.admit("talk", "third", attachments=[Attachment(b"picture")])
    assert [follow_up.id for follow_up in joined] == [second.id]
    assert [follow_up.message.preview for follow_up in attempt.join()] == ["third", "fourth"]


@pytest.mark.parametrize("size", [100, 3 * MIB])
def test_writing_a_value_again_replaces_an_object_that_was_lost(store, bucket, size):
    first = admit(store, data := os.urandom(size))
    bucket.remove(*bucket.keys())
    second = admit(store, data)
    assert [store.values.read(s.attachments[0]) for s in (first, second)] == [data] * 2
    assert len(bucket.keys()) == 1
    assert store.audit.verify().ok


@pytest.mark.parametrize("size", [100, 3 * MIB])
def test_writing_a_value_again_leaves_a_sound_object_alone(store, bucket, size):
    admit(store, data := os.urandom(size))
    keys = bucket.keys()
    assert admit(store, data).state == "queued"
    assert bucket.keys() == keys
    assert store.stats().pending_bytes == 0


@pytest.mark.sqlite_only
def test_an_equal_large_value_does_not_cancel_the_upload_in_flight(store, bucket, monkeypatch):
    data = os.urandom(3 * MIB)

    def again():
        with bucket.down():
            assert admit(store, data).state == "unready"

    before_next_put(monkeypatch, again)
    assert admit(store, data).state == "queued"
    assert store.submissions.unready() == []


@pytest.mark.sqlite_only
def test_a_value_whose_twin_is_out_of_reach_keeps_its_own_bytes(store, bucket):
    first = admit(store, b"picture")
    bucket.write(*bucket.keys(), b"damaged")
    with bucket.down():
        second = admit(store, b"picture", conversation="other")
        assert second.state == "unready"
        assert store.values.read(second.attachments[0]) == b"picture"
    assert store.submissions.reconcile().readied == 1
    assert store.values.read(first.attachments[0]) == b"picture"


@pytest.mark.sqlite_only
def test_a_repeat_under_a_key_reads_nothing_from_the_bucket(store, monkeypatch):
    def send():
        return store.submissions.admit("chat", "look", attachments=[Attachment(b"p")], key="k")

    first = send()
    inject(monkeypatch, "folder get", lambda *_: pytest.fail("It read the bucket."))
    assert send() == first


@pytest.mark.sqlite_only
@pytest.mark.parametrize("ending", ["complete", "attempt", "silence"])
def test_a_streams_message_is_not_given_up_for_a_damaged_object(store, bucket, clock, ending):
    text = noise(50_000)
    output = store.outputs.record("other", text, tool="t")
    bucket.write(*bucket.keys(), b"damaged")
    store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker")
    writer = attempt.stream() if ending == "attempt" else store.streams.start("chat")
    writer.append(text)
    writer.flush()
    if ending != "silence":
        (attempt if ending == "attempt" else writer).complete()
    let_leases_lapse(store, clock)
    assert store.values.read(store.streams.get(writer.id).message) == text
    assert store.values.read(output.ref) == text
    assert store.audit.verify().problems == ()
