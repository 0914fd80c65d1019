"""A cap on the size of files stands in for a full disk: writes past it fail in the same calls."""

import io
import os
import resource
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from ebbstore import Attachment, StorageError, Store, ValueExpired, Worker
from tests.faults.child import in_child
from tests.servers import eventually
from tests.support import Clock, drain, noise

MIB = 2**20


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def refused():
    return pytest.raises(StorageError, match="disk is full")


def values_of(store, conversation="c"):
    entries = store.conversations.timeline(conversation, limit=10**6, full=True, budget=None)
    return [entry.value for entry in entries]


def writes(path):
    def batch(value):
        with store.batch():
            store.messages.append("c", "user", value)
            store.outputs.record("other", os.urandom(3 * MIB), tool="t")

    def admit(value):
        store.submissions.admit("c", value, attachments=[Attachment(os.urandom(MIB))])

    ways = [
        (3000, lambda value: store.messages.append("c", "user", value)),
        (400_000, lambda value: store.outputs.record("c", value, tool="t")),
        (10 * MIB, lambda value: store.outputs.record("c", value, tool="t")),
        (10, batch),
        (10, admit),
    ]
    kept, clock = [], Clock()
    with Store(path, clock=clock, scheduler=False) as store:
        for size, write in ways:
            store.compact()
            with room_for(store.stats().file_bytes + MIB // 2), refused():
                for _ in range(10_000):
                    write(value := noise(size))
                    kept.append(value)
            assert values_of(store) == kept
            write(value)
            kept.append(value)
        clock.advance(hours=2)
        drain(store)
        assert store.stats().pending_bytes == 0
    with Store(path, clock=clock, scheduler=False) as store:
        assert values_of(store) == kept
        assert store.audit.verify().problems == ()


def reads(path):
    with Store(path) as store:
        store.outputs.record("c", value := noise(MIB), tool="t")
        with room_for(0):
            with refused():
                store.messages.append("c", "user", "no room")
            assert values_of(store) == [value]
            assert store.audit.verify().problems == ()


def streams(path):
    with Store(path) as store, store.streams.start("c") as writer:
        writer.append("one ")
        writer.flush()
        with room_for(0):
            writer.append("two ")
            with refused():
                writer.flush()
            with refused():
                writer.complete()
            assert [chunk.data for chunk in store.streams.read(writer.id)] == ["one "]
        eventually(lambda: store.streams.get(writer.id).chunk_count == 2)
        with suppress(StorageError):
            writer.flush()  # reports a background write that failed since the last call, if one did
        writer.append("three")
        assert store.values.read(writer.complete().message) == "one two three"


def upkeep(path):
    clock, secret, copy = Clock(), noise(40), f"{path}.copy"
    with Store(path, clock=clock, scheduler=False) as store:
        output = store.outputs.record("old", io.BytesIO(os.urandom(MIB)), tool="t")
        store.messages.append("private", "user", secret)
        store.messages.append("c", "user", "kept")
        clock.advance(days=8)
        for job in (
            store.tick,
            store.audit.rebuild,
            store.compact,
            lambda: store.conversations.fork("c", "fork"),
            lambda: store.conversations.erase("private"),
            lambda: store.backup(copy),
        ):
            with room_for(0), refused():
                job()
            assert store.audit.verify().problems == ()
            job()
        with pytest.raises(ValueExpired):
            store.values.read(output.ref)
        assert values_of(store) == values_of(store, "fork") == ["kept"]
    files = list(Path(path).parent.iterdir())
    assert sorted(file.name for file in files) == ["s.db", "s.db-lock", "s.db.copy"]
    assert not any(secret.encode() in file.read_bytes() for file in files)


def creation(path):
    for room in (0, 2000, 4096, 20_000, 50_000):
        with room_for(room), refused():
            Store(f"{path}{room}")
        with Store(f"{path}{room}") as store:
            store.messages.append("c", "user", "hello")
            assert store.audit.verify().problems == ()


def work(path):
    limit, runs = room_for(0), []

    def handle(attempt):
        runs.append(attempt.number)
        limit.__enter__()

    with Store(path) as store:
        submission = store.submissions.admit("c", "go")
        with Worker(store, handle):
            eventually(lambda: resource.getrlimit(resource.RLIMIT_FSIZE)[0] == 0)
            with refused():
                store.messages.append("c", "user", "no room")
            limit.__exit__(None, None, None)
            assert store.submissions.wait(submission.id, 60).state == "completed"
    assert runs == [1]


@pytest.mark.parametrize("scene", [writes, reads, streams, upkeep, creation, work])
def test_a_full_disk_is_a_clear_error_loses_nothing_and_passes(scene, tmp_path):
    in_child(scene, tmp_path / "s.db")
