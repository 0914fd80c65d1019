"""Damaged and missing objects, and backups that need no bucket."""

import os

import pytest

from ebbstore import StorageError, Store, ValueCorrupt, ValueExpired
from tests.bucket.places import MIB, admit, contents
from tests.harness.faults import inject, real
from tests.support import drain, noise, sql

DAMAGE = {
    "a flipped bit": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "cut short": lambda data: data[:1000],
    "emptied": lambda data: b"",
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_object_is_never_returned_or_backed_up(store, bucket, tmp_path, how):
    ref = store.outputs.record("chat", os.urandom(600_000), tool="t").ref
    (key,) = bucket.keys()
    bucket.write(key, DAMAGE[how](bucket.read(key)))
    with pytest.raises(ValueCorrupt):
        store.values.read(ref)
    with pytest.raises(ValueCorrupt), store.values.open(ref) as file:
        file.seek(599_000)
        file.read()
    assert [(p.kind, p.ref) for p in store.audit.verify().problems] == [("corrupt", ref.id)]
    with pytest.raises(ValueCorrupt):
        store.backup(tmp_path / "backup.db")
    assert not list(tmp_path.glob("*backup*"))


def test_a_missing_object_is_reported_and_can_be_erased(store, bucket, tmp_path):
    ref = admit(store).attachments[0]
    bucket.remove(*bucket.keys())
    with pytest.raises(ValueCorrupt, match=r"missing|no sound copy"):
        store.values.read(ref)
    assert [(p.kind, p.ref) for p in store.audit.verify().problems] == [("missing", ref.id)]
    with pytest.raises(ValueCorrupt, match=r"missing|no sound copy"):
        store.backup(tmp_path / "backup.db")
    store.conversations.erase("chat")
    assert (store.audit.verify().problems, store.next_due()) == ((), None)


def test_an_outage_is_not_mistaken_for_a_loss(store, bucket, tmp_path):
    ref = admit(store, b"picture").attachments[0]
    with bucket.down():
        for call in (
            lambda: store.values.read(ref),
            store.audit.verify,
            lambda: store.backup(tmp_path / "backup.db"),
        ):
            with pytest.raises(StorageError, match="The bucket"):
                call()
        assert len(store.conversations.timeline("chat")) == 1
    assert store.values.read(ref) == b"picture"


@pytest.mark.sqlite_only
def test_a_damaged_spool_is_not_uploaded_and_holds_back_no_other(store, bucket, url, caplog):
    with bucket.down():
        damaged = admit(store, b"damaged", conversation="a")
        sql(url, "UPDATE parts SET data = ?", b"dam4ged")
        admit(store, b"sound", conversation="b")
    assert store.submissions.reconcile().readied == 1
    assert store.submissions.unready() == [damaged]
    assert contents(bucket) == [b"sound"]
    assert "ebbstore verify" in caplog.text


def test_an_equal_write_replaces_an_object_whose_key_is_damaged(store, bucket, url):
    old = admit(store, b"picture").attachments[0]
    sql(url, "UPDATE blobs SET wrapped = ?", os.urandom(60))
    with pytest.raises(ValueCorrupt):
        store.values.read(old)
    new = admit(store, b"picture", conversation="other").attachments[0]
    assert store.values.read(new) == store.values.read(old) == b"picture"
    drain(store)
    assert (contents(bucket), store.audit.verify().problems) == ([b"picture"], ())


def test_a_backup_needs_neither_the_server_nor_the_bucket(store, bucket, clock, tmp_path):
    data = os.urandom(4 * MIB + 1)
    uploaded = admit(store, data)
    with bucket.down():
        spooled = admit(store, b"spooled", conversation="other")
    seal = store.audit.verify().seal
    store.backup(tmp_path / "backup.db")
    store.conversations.erase("chat")
    assert bucket.keys() == set()
    with Store(tmp_path / "backup.db", clock=clock, scheduler=False) as copy:
        assert copy.audit.verify(seal).problems == ()
        assert copy.values.read(uploaded.attachments[0]) == data
        assert copy.values.read(spooled.attachments[0]) == b"spooled"
        assert copy.submissions.reconcile().readied == 1


def test_a_backup_survives_an_expiry_in_its_middle(store, clock, tmp_path, monkeypatch):
    expiring = store.outputs.record("chat", noise(50_000), tool="t")
    kept, get = admit(store, b"picture"), real("bucket get")

    def late(*args):
        clock.advance(days=7)
        drain(store)
        return get(*args)

    inject(monkeypatch, "bucket get", late)
    store.backup(tmp_path / "backup.db")
    with Store(tmp_path / "backup.db", clock=clock, scheduler=False) as copy:
        assert copy.audit.verify().problems == ()
        assert copy.values.read(kept.attachments[0]) == b"picture"
        with pytest.raises(ValueExpired):
            copy.values.read(expiring.ref)
