"""A test that takes `bucket` runs on SQLite with a folder, and on PostgreSQL with S3.

Parametrize `kind` to choose the bucket yourself.
"""

import functools
import importlib.util
import os

import pytest

from tests.bucket.fake_s3 import FakeS3
from tests.bucket.places import SEALED, FolderPlace, S3Place
from tests.conftest import require
from tests.harness.faults import inject, real, set_limit
from tests.servers import Seaweed


@pytest.fixture(autouse=True)
def note_what_is_sealed(monkeypatch):
    """Lets a test tell objects apart by their content."""
    pack = real("pack part")

    def noting(blob, cipher, number, raw):
        part = pack(blob, cipher, number, raw)
        if len(raw) < 1000:
            SEALED[part.data] = raw
        return part

    SEALED.clear()
    inject(monkeypatch, "pack part", noting)


@pytest.fixture(scope="session")
def seaweed_server():
    require(Seaweed.program() and importlib.util.find_spec("obstore"), "SeaweedFS (weed)")
    server = Seaweed()
    yield server
    server.close()


def aim_at(server, monkeypatch):
    """Sets the only AWS settings that this test and its processes can see."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def seaweed(seaweed_server, monkeypatch):
    seaweed_server.start()
    return aim_at(seaweed_server, monkeypatch)


@pytest.fixture
def new_fake_s3(request):
    require(importlib.util.find_spec("obstore"), "obstore")

    def new_fake_s3():
        server = FakeS3()
        request.addfinalizer(server.server_close)
        request.addfinalizer(server.shutdown)
        return server

    return new_fake_s3


@pytest.fixture
def fake_s3(new_fake_s3, monkeypatch):
    return aim_at(new_fake_s3(), monkeypatch)


@pytest.fixture
def kind(database):
    return "file" if database == "sqlite" else "s3"


@pytest.fixture
def bucket(kind, tmp_path, request):
    if kind == "file":
        return FolderPlace(tmp_path / "disk" / "values")
    return S3Place(request.getfixturevalue("seaweed"))


@pytest.fixture
def open_store(bucket, open_store):
    return functools.partial(open_store, values=bucket.url)


@pytest.fixture
def no_rest(monkeypatch):
    """The pause after a failure runs on real time, which a test's clock cannot move."""
    set_limit(monkeypatch, "bucket retry", 0)
