"""Tick and erasure delete objects, and retry until they have."""

import os
from datetime import timedelta

import pytest

from ebbstore import Retention, Store, ValueExpired
from tests.bucket.places import (
    MIB,
    admit,
    before_next_put,
    contents,
    let_leases_lapse,
    spooled_parts,
)
from tests.harness.faults import inject, real
from tests.harness.internals import BucketDown
from tests.support import drain, noise, sql


def test_objects_go_with_their_last_owner(store, bucket, clock):
    data = os.urandom(4 * MIB + 1)
    first = store.outputs.record("a", data, tool="t", keep=timedelta(days=1))
    second = store.outputs.record("b", data, tool="t", keep=timedelta(days=2))
    clock.advance(days=1)
    drain(store)
    assert len(bucket.keys()) == 2
    with pytest.raises(ValueExpired):
        store.values.read(first.ref)
    assert store.values.read(second.ref) == data
    clock.advance(days=1)
    drain(store)
    assert (bucket.keys(), store.next_due()) == (set(), None)


def test_attachments_expire_from_the_bucket(open_store, bucket, clock):
    store = open_store(retention=Retention(attachments=timedelta(days=1)))
    admit(store)
    store.submissions.claim("w").complete()
    assert len(bucket.keys()) == 1
    clock.advance(days=1)
    assert drain(store) == (1, 0)
    assert bucket.keys() == set()


def test_erasure_returns_with_its_objects_gone_and_no_others(store, bucket):
    admit(store, b"private", b"shared")
    kept = admit(store, b"shared", conversation="other")
    store.conversations.erase("chat")
    assert contents(bucket) == [b"shared"]
    assert store.values.read(kept.attachments[0]) == b"shared"


def test_deletions_that_an_outage_stopped_survive_a_restart(open_store, bucket, clock, url):
    store = open_store()
    store.outputs.record("expiring", noise(50_000), tool="t")
    admit(store)
    with bucket.down():
        admit(store, b"still in the spool")
        clock.advance(days=7)
        assert store.tick().values == 1
        assert store.conversations.erase("chat").values == 2
        assert spooled_parts(url) == 0
        store.close()
    assert len(bucket.keys()) == 2
    store = open_store()
    assert store.next_due() <= clock()
    drain(store)
    assert bucket.keys() == set()
    let_leases_lapse(store, clock)
    assert sql(url, "SELECT * FROM blobs") == []


def test_a_late_deletion_cannot_hit_a_new_upload_of_equal_content(
    store, bucket, clock, monkeypatch
):
    text, delete, again = noise(50_000), real("bucket delete"), []
    store.outputs.record("chat", text, tool="t")
    old = bucket.keys()

    def late(*args):
        again.append(store.outputs.record("chat", text, tool="t"))
        delete(*args)

    inject(monkeypatch, "bucket delete", late)
    clock.advance(days=7)
    store.tick()
    assert len(bucket.keys() - old) == 1
    assert not bucket.keys() & old
    assert store.values.read(again[0].ref) == text


def test_erasure_during_an_upload_leaves_no_object(store, bucket, monkeypatch):
    before_next_put(monkeypatch, lambda: store.conversations.erase("chat"))
    admit(store)
    drain(store)
    assert bucket.keys() == set()


def test_an_object_that_lands_after_its_erasure_goes_though_its_uploader_dies(
    store, bucket, clock, monkeypatch
):
    put = real("bucket put")
    admit(store)

    def land_and_die(*args):
        store.conversations.erase("chat")
        put(*args)
        raise SystemExit

    inject(monkeypatch, "bucket put", land_and_die)
    with pytest.raises(SystemExit):
        admit(store)
    assert len(bucket.keys()) == 1
    let_leases_lapse(store, clock)
    assert (bucket.keys(), store.next_due()) == (set(), None)


def test_a_read_that_races_with_expiry_says_expired(store, clock, monkeypatch):
    ref, get = store.outputs.record("chat", noise(50_000), tool="t").ref, real("bucket get")

    def late(*args):
        clock.advance(days=7)
        drain(store)
        return get(*args)

    inject(monkeypatch, "bucket get", late)
    with pytest.raises(ValueExpired):
        store.values.read(ref)


def test_two_stores_share_a_prefix_and_touch_only_their_own(store, bucket, tmp_path):
    with Store(tmp_path / "second.db", values=bucket.url) as second:
        admit(store, b"equal")
        theirs = admit(second, b"equal")
        bucket.write("notes.txt", b"somebody else's")
        store.conversations.erase("chat")
        assert second.values.read(theirs.attachments[0]) == b"equal"
        second.conversations.erase("chat")
    assert bucket.keys() == {"notes.txt"}


@pytest.mark.sqlite_only
def test_an_object_that_cannot_be_deleted_holds_up_no_other_work(store, bucket):
    admit(store, conversation="stuck")
    (stuck,) = bucket.keys()
    bucket.remove(stuck)
    (bucket.root / stuck).mkdir()
    store.conversations.erase("stuck")
    assert admit(store).state == "queued"
    store.conversations.erase("chat")
    for _ in range(40):
        admit(store, conversation=f"next {_}")
        store.conversations.erase(f"next {_}")
    assert len(bucket.keys()) < 20


@pytest.mark.sqlite_only
def test_a_bucket_that_refuses_uploads_still_loses_what_expires(store, bucket, clock, monkeypatch):
    def full(*_):
        raise BucketDown("The bucket is full.")

    store.outputs.record("chat", noise(50_000), tool="t")
    inject(monkeypatch, "bucket put", full)
    assert admit(store).state == "unready"
    clock.advance(days=7)
    store.tick()
    assert bucket.keys() == set()
