import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebbstore import Conflict
from tests.support import drain
from tests.values.uploads import MIB, PART, Upload, sidecars


def record(store, value):
    return store.outputs.record("chat", value, tool="download").ref


def test_other_writers_go_on_while_an_upload_waits_for_its_file(store, open_store, url):
    waiting, go_on = threading.Event(), threading.Event()

    def block(offset):
        if offset == 5 * MIB:
            waiting.set()
            go_on.wait()

    upload = Upload(6 * MIB, block)
    with ThreadPoolExecutor(2) as pool:
        try:
            uploading = pool.submit(record, store, upload)
            assert waiting.wait(60)
            assert sidecars(url)[1] > 0
            for writer in (store, open_store()):
                pool.submit(writer.messages.append, "chat", "user", "meanwhile").result(60)
                pool.submit(writer.tick).result(60)
            assert [e.kind for e in store.conversations.timeline("chat")] == ["message"] * 2
            assert store.audit.verify().ok
        finally:
            go_on.set()
    assert store.values.read(uploading.result()) == upload.getvalue()


@pytest.mark.parametrize("error", [ConnectionResetError, KeyboardInterrupt])
def test_a_file_that_fails_midway_raises_its_own_error_and_leaves_nothing(store, url, error):
    def fail(offset):
        if offset == 3 * MIB:
            assert sidecars(url)[1] > 0
            raise error

    with pytest.raises(error):
        record(store, Upload(4 * MIB, fail))
    assert (store.stats().events, sidecars(url)) == (0, (0, 0))


@pytest.mark.parametrize("size", [3 * MIB, 6 * MIB], ids=["at its end", "midway"])
def test_an_upload_that_stalls_past_its_lease_fails_and_stores_no_gap(store, clock, url, size):
    def stall(offset):
        if offset == 3 * MIB:
            clock.advance(hours=2)
            drain(store)
            assert sidecars(url) == (0, 0)

    with pytest.raises(Conflict, match="stalled"):
        record(store, Upload(size, stall))
    assert (store.stats().events, sidecars(url)) == (0, (0, 0))


def test_an_upload_that_is_slow_but_moving_keeps_its_lease(store, clock):
    def crawl(offset):
        clock.advance(minutes=10)
        drain(store)

    upload = Upload(5 * MIB, crawl)
    assert store.values.read(record(store, upload)) == upload.getvalue()


def test_a_file_is_written_and_read_without_being_held_in_memory(store):
    upload = Upload(40 * MIB, lambda _: None)
    tracemalloc.start()
    try:
        ref = record(store, upload)
        assert ref.matches(store.values.open(ref))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert ref.size == 160 * PART
    assert peak < 20 * MIB


@pytest.mark.sqlite_only
def test_a_file_that_compresses_to_almost_nothing_is_not_held_either(store, tmp_path):
    with open(tmp_path / "zeros", "wb+") as file:
        file.truncate(100 * MIB)
        tracemalloc.start()
        try:
            assert record(store, file).size == 100 * MIB
            assert tracemalloc.get_traced_memory()[1] < 20 * MIB
        finally:
            tracemalloc.stop()
