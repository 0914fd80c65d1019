"""Verify lists the objects that the database does not know of, and no others."""

import tracemalloc

import pytest

from tests.bucket.places import MIB, admit
from tests.harness.faults import inject, real


def test_verify_names_strays_in_the_stores_own_folder(store, bucket):
    admit(store)
    (key,) = bucket.keys()
    folder = key.partition("/")[0]
    strays = {f"{folder}/{'0' * 32}.0", f"{folder}/notes.txt", key.replace(".0", ".1")}
    for stray in (*strays, f"{folder}-neighbour"):
        bucket.write(stray, b"stray")
    problems = store.audit.verify().problems
    assert {(p.kind, p.detail.split()[-1]) for p in problems} == {("stray", s) for s in strays}


def test_an_upload_in_flight_and_a_pending_deletion_are_no_strays(store, bucket, monkeypatch):
    seen, put, delete = [], real("bucket put"), real("bucket delete")

    def verify():
        seen.append((len(bucket.keys()), store.audit.verify().problems))

    inject(monkeypatch, "bucket put", lambda *args: (put(*args), verify())[0])
    inject(monkeypatch, "bucket delete", lambda *args: (verify(), delete(*args)))
    admit(store)
    store.conversations.erase("chat")
    assert seen == [(1, ()), (1, ())]


def test_an_object_deleted_during_the_listing_is_no_stray(store, bucket, monkeypatch):
    admit(store)
    recorded = real("bucket recorded")

    def late(*args):
        store.conversations.erase("chat")
        return recorded(*args)

    inject(monkeypatch, "bucket recorded", late)
    assert store.audit.verify().problems == ()
    assert bucket.keys() == set()


@pytest.mark.sqlite_only
def test_a_large_bucket_is_listed_in_pages(store, bucket):
    admit(store)
    folder = bucket.keys().pop().partition("/")[0]
    for n in range(20_000):
        bucket.write(f"{folder}/{n:032x}.0", b"")
    tracemalloc.start()
    try:
        assert len(store.audit.verify().problems) == 1000
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()
