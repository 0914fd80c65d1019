"""Erasure and expiry in a versioned bucket, on SeaweedFS."""

import json
import os
import signal
from itertools import count

import pytest

from ebbstore import StorageError
from tests.bucket.conftest import aim_at
from tests.bucket.places import MIB, admit, without_markers
from tests.support import drain, python, sql

ERASER = """
    import os, signal, sys
    from botocore.client import BaseClient
    from ebbstore import Store
    from tests.harness import inside

    url, values, left = sys.argv[1], sys.argv[2], int(sys.argv[3])
    store = Store(url, values=values, scheduler=False)
    transactions, bucket = inside.transactions(store), inside.bucket(store)

    def then_step(call):
        def stepping(*args):
            global left
            result = call(*args)
            if (left := left - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return result
        return stepping

    transactions.write = then_step(transactions.write)
    bucket.delete = then_step(bucket.delete)
    BaseClient._make_api_call = then_step(BaseClient._make_api_call)
    store.conversations.erase(sys.argv[3])
"""


class OwnBucket:
    def __init__(self, server):
        from botocore.session import Session

        self.name = f"test-{os.urandom(6).hex()}"
        self.url = f"s3://{self.name}/my värden"
        self.endpoint = server.environment["AWS_ENDPOINT"]
        self.client = Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id="owner",
            aws_secret_access_key=server.SECRET,
        )
        self.client.create_bucket(Bucket=self.name)

    def call(self, operation, **options):
        return getattr(self.client, operation)(Bucket=self.name, **options)

    def set_versioning(self, status="Enabled"):
        self.call("put_bucket_versioning", VersioningConfiguration={"Status": status})

    def versions(self):
        """The key of each version and each delete marker."""
        listing = self.call("list_object_versions")
        keys = [each["Key"] for k in ("Versions", "DeleteMarkers") for each in listing.get(k, [])]
        return sorted(key for key in keys if without_markers([key]))

    def upload_again(self, keys):
        for key in keys:
            self.call("put_object", Key=key, Body=self.call("get_object", Key=key)["Body"].read())


@pytest.fixture(scope="module")
def server(seaweed_server):
    """With a second user, who may make buckets. The store's own may not."""
    path = seaweed_server.folder / "s3.json"
    keys = [{"accessKey": "owner", "secretKey": seaweed_server.SECRET}]
    owner = {"name": "owner", "credentials": keys, "actions": ["Admin"]}
    path.write_text(
        json.dumps({"identities": [json.loads(path.read_text())["identities"][0], owner]})
    )
    seaweed_server.stop()
    seaweed_server.start()
    return seaweed_server


@pytest.fixture
def bucket(server, monkeypatch):
    bucket = OwnBucket(aim_at(server, monkeypatch))
    yield bucket
    listing = bucket.call("list_object_versions")
    for each in listing.get("Versions", []) + listing.get("DeleteMarkers", []):
        bucket.call("delete_object", Key=each["Key"], VersionId=each["VersionId"])
    bucket.call("delete_bucket")  # which frees its volumes


@pytest.mark.parametrize("history", ["on", "turned on later", "suspended"])
def test_erasure_deletes_every_version_and_no_other(store, bucket, url, history):
    if history != "turned on later":
        bucket.set_versioning()
    kept = admit(store, b"kept", conversation="other").attachments[0]
    others = bucket.versions()
    admit(store, os.urandom(4 * MIB + 1), b"retried", b"hidden")
    *retried, hidden = sorted(set(bucket.versions()) - set(others))
    bucket.set_versioning("Suspended" if history == "suspended" else "Enabled")
    bucket.upload_again(retried[1:])
    bucket.call("delete_object", Key=hidden)
    assert store.conversations.erase("chat").pending == ()
    assert bucket.versions() == others
    assert store.values.read(kept) == b"kept"
    assert len(sql(url, "SELECT * FROM blobs")) == 1


def test_expiry_deletes_versions(store, bucket, clock):
    bucket.set_versioning()
    store.outputs.record("chat", os.urandom(50_000), tool="t")
    bucket.upload_again(bucket.versions())
    assert len(bucket.versions()) == 2
    clock.advance(days=8)
    drain(store)
    assert bucket.versions() == []


def test_a_locked_version_is_pending_until_it_is_released(store, bucket):
    bucket.set_versioning()
    lock = {"ObjectLockEnabled": "Enabled"}
    bucket.call("put_object_lock_configuration", ObjectLockConfiguration=lock)
    admit(store, b"one", b"two")
    key = bucket.versions()[0]
    held = {"Key": key, "VersionId": bucket.call("head_object", Key=key)["VersionId"]}
    bucket.call("put_object_legal_hold", **held, LegalHold={"Status": "ON"})
    assert "object lock" in store.conversations.erase("chat").pending[0]
    with pytest.raises(StorageError, match="old versions"):
        store.compact()
    assert bucket.versions() == [key, key]  # the version, still under its delete marker
    bucket.call("put_object_legal_hold", **held, LegalHold={"Status": "OFF"})
    assert store.conversations.erase("chat").pending == ()
    assert bucket.versions() == []


@pytest.mark.sqlite_only
def test_an_endpoint_may_be_the_buckets_own_address(open_store, bucket, monkeypatch):
    bucket.set_versioning()
    monkeypatch.setenv("AWS_ENDPOINT", f"{bucket.endpoint}/{bucket.name}")
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    store = open_store()
    assert admit(store).state == "queued"
    assert store.conversations.erase("chat").pending == ()
    assert bucket.versions() == []


@pytest.mark.sqlite_only
def test_the_tick_finishes_an_erasure_killed_at_any_step(store, bucket, url):
    bucket.set_versioning()
    left = set()
    for step in count():
        admit(store, conversation=str(step))
        bucket.upload_again(bucket.versions())
        with python(ERASER, url, bucket.url, step) as eraser:
            assert eraser.wait() in (0, -signal.SIGKILL)
        left.add(len(bucket.versions()))
        drain(store)
        assert (bucket.versions(), sql(url, "SELECT id FROM blobs")) == ([], [])
        if eraser.returncode == 0:
            break
    assert left == {0, 1, 2, 3}
