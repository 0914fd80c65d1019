"""What a bucket's owner can read, before and after an erasure."""

import hashlib
import os
import re

import pytest
import zstandard

from tests.bucket.places import admit
from tests.harness.internals import AESGCM, decrypt, derive
from tests.support import noise, raw

DIGEST = re.compile("[0-9a-f]{64}")


def opened(store, url, objects, known=()):
    """The objects that open with any wrapped key, under any digest in the log or in `known`."""
    digests = {*known, *(d for each in store.audit.replay() for d in DIGEST.findall(repr(each)))}
    with raw(url) as run:
        ((salt,),) = run("SELECT wrapped FROM secrets WHERE token = 0")
        cells = [cell for row in run("SELECT * FROM blobs") for cell in row if type(cell) is bytes]
    salt = decrypt(AESGCM(derive(b"", b"ebbstore key wrapping")), salt, b"0")
    wrappers = [AESGCM(derive(salt + each.encode(), b"ebbstore value")) for each in digests]
    keys = filter(None, (decrypt(wrapper, cell, b"") for wrapper in wrappers for cell in cells))
    found = (decrypt(AESGCM(key), data, b"", bytes(12)) for key in keys for data in objects)
    return set(filter(None, found))


def digests(*values):
    return [hashlib.sha256(value).hexdigest() for value in values]


def test_objects_hold_no_plain_text_compressed_or_not(store, bucket):
    data, text = os.urandom(50_000), noise(50_000).encode()
    admit(store, data, text)
    objects = list(map(bucket.read, bucket.keys()))
    assert len(objects) == 2
    for secret in (data, text, zstandard.compress(text, 1)):
        pieces = [secret[start : start + 16] for start in range(0, len(secret) - 16, 500)]
        assert not any(piece in each for piece in pieces for each in objects)


def test_what_an_unreachable_bucket_keeps_cannot_be_read_after_an_erasure(
    store, bucket, url, no_rest
):
    erased, shared = os.urandom(1000), os.urandom(1000)
    admit(store, erased, shared)
    kept = admit(store, shared, conversation="other").attachments[0]
    objects = list(map(bucket.read, bucket.keys()))
    assert opened(store, url, objects) == {erased, shared}
    with bucket.down():
        assert store.conversations.erase("chat").pending
        assert opened(store, url, objects, digests(erased)) == {shared}
    assert len(bucket.keys()) == 2
    assert store.values.read(kept) == shared


class TestVersioned:
    @pytest.fixture
    def bucket(self, fake_s3):
        fake_s3.versioning = fake_s3.keeps_versions = True
        return fake_s3

    def test_versions_that_stay_cannot_be_read_after_an_erasure(self, store, bucket, url):
        admit(store, secret := os.urandom(1000))
        assert opened(store, url, [data for _, data in bucket.objects.values()]) == {secret}
        assert store.conversations.erase("chat").pending
        left = list(filter(None, bucket.noncurrent.values()))
        assert any(len(data) > len(secret) for data in left)
        assert opened(store, url, left, digests(secret)) == set()
