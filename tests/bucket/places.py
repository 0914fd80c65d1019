"""A bucket as its owner sees it, from outside the store."""

import contextlib
import os

from ebbstore import Attachment
from tests.harness.faults import inject, real
from tests.support import drain, sql

MIB = 2**20
SEALED = {}  # what this test's process has put into each small part


def without_markers(keys):
    return {key for key in keys if not key.endswith("/marker")}


class FolderPlace:
    def __init__(self, root):
        self.root = root
        self.url = root.as_uri()

    def keys(self):
        return without_markers(
            str(p.relative_to(self.root)) for p in self.root.rglob("*") if p.is_file()
        )

    def read(self, key):
        return (self.root / key).read_bytes()

    def write(self, key, data):
        (self.root / key).write_bytes(data)

    def remove(self, key):
        (self.root / key).unlink()

    @contextlib.contextmanager
    def down(self):
        self.root.mkdir(parents=True, exist_ok=True)
        away = self.root.rename(self.root.with_name("away"))
        self.root.touch()
        yield
        self.root.unlink()
        away.rename(self.root)


class S3Place:
    def __init__(self, server):
        from obstore.store import S3Store

        self.url = server.new_url()
        self._server = server
        self._client = S3Store.from_url(self.url)

    def keys(self):
        return without_markers(found["path"] for found in self._client.list().collect())

    def read(self, key):
        return bytes(self._client.get(key).bytes())

    def write(self, key, data):
        self._client.put(key, data)

    def remove(self, key):
        self._client.delete(key)

    @contextlib.contextmanager
    def down(self):
        self._server.stop()
        yield
        self._server.start()


def admit(store, *data, conversation="chat"):
    attachments = [Attachment(each) for each in data or [os.urandom(1000)]]
    return store.submissions.admit(conversation, "look", attachments=attachments)


def forget_marker(url):
    """Leaves the settings as 0.1.0 wrote them."""
    sql(url, "DELETE FROM settings WHERE name IN ('place', 'has_marker')")


def spooled_parts(url):
    return sql(url, "SELECT count(*) FROM parts")[0][0]


def let_leases_lapse(store, clock):
    for _ in range(3):
        clock.advance(hours=1, seconds=1)
        drain(store)


def before_next_put(monkeypatch, action):
    """Run `action` once, when an upload has read the spool and is about to send an object."""
    put = real("bucket put")

    def late(*args):
        inject(monkeypatch, "bucket put", put)
        action()
        return put(*args)

    inject(monkeypatch, "bucket put", late)


def plain(data):
    """What an object of one small part holds, even after its key is gone."""
    return SEALED.get(data, data)


def contents(bucket):
    return sorted(plain(bucket.read(key)) for key in bucket.keys())  # noqa: SIM118
