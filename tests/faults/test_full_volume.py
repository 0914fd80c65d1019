"""A small volume that really fills up. Each scene mounts its own, in a mount namespace."""

import errno
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from ebbstore import StorageError, Store
from tests.conftest import require
from tests.erasure.search import contents
from tests.faults.test_processes import forked, texts
from tests.servers import eventually
from tests.support import ROOT, Clock, drain, noise

MIB = 2**20
UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]


def free(folder):
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize


def fill_with_junk(folder):
    with suppress(OSError), open(folder / "junk", "ab", buffering=0) as junk:
        while True:
            junk.write(bytes(4096))
    assert free(folder) == 0


def fill_with_writes(store, size):
    """Returns the messages that were acknowledged."""
    kept = []
    with pytest.raises(StorageError, match="disk is full"):
        for number in range(10_000):
            store.outputs.record(f"c{number % 4}", os.urandom(size), tool="t")
    with pytest.raises(StorageError, match="disk is full"):
        for _ in range(10_000):
            store.messages.append("c", "user", text := noise(2000))
            kept.append(text)
    return kept


def long_ago():
    return Clock(datetime.now(UTC) - timedelta(days=30))


def record_outputs(path, count, size):
    store = Store(path, clock=long_ago(), scheduler=False)
    for number in range(count):
        store.outputs.record(f"c{number % 4}", os.urandom(size), tool="t")
    return store


def cli(*args):
    subprocess.run([sys.executable, "-m", "ebbstore", *map(str, args)], check=True)


def require_recovered(path, room):
    assert free(path.parent) > room
    with Store(path, scheduler=False) as store:
        store.messages.append("c", "user", "there is room again")
        assert store.audit.verify().problems == ()


def the_tick_after_the_stores_own_writes(path):
    with Store(path, clock=(clock := long_ago()), scheduler=False) as store:
        store.streams.start("abandoned").append(noise(50_000))
        kept = fill_with_writes(store, 64_000)
        assert store.stats().value_bytes > 13 * MIB
        clock.advance(days=8)
        drain(store)
        assert texts(store) == kept
    require_recovered(path, 14 * MIB)


def erase_after_the_stores_own_writes(path):
    with Store(path, scheduler=False) as store:
        store.messages.append("c1", "user", secret := noise(40))
        fill_with_writes(store, 600_000)
        assert store.conversations.erase("c1").pending == ()
        assert secret.encode() not in contents(path.parent)
    require_recovered(path, 2 * MIB)


def the_cli_on_a_closed_store(path):
    record_outputs(path, 8, MIB).close()
    fill_with_junk(path.parent)
    cli("stats", path)
    cli("erase", path, "c1", "--yes", "--no-compact")
    assert free(path.parent) > 1.5 * MIB
    fill_with_junk(path.parent)
    cli("tick", path)
    require_recovered(path, 5 * MIB)


def the_scheduler_after_a_crash_with_a_long_wal(path):
    forked(lambda: globals().update(left_open=record_outputs(path, 12, 300_000)))()
    assert os.path.getsize(f"{path}-wal") > 3 * MIB > os.path.getsize(path)
    fill_with_junk(path.parent)
    with Store(path) as store:
        eventually(lambda: store.next_due() is None)
    require_recovered(path, 6 * MIB)


def the_tick_after_other_writes_have_tried(path):
    with record_outputs(path, 40, 40_000) as store:
        for name in ("nobody", "none"):
            store.conversations.update(name)
    fill_with_junk(path.parent)
    with Store(path, scheduler=False) as store:
        for name in ("nobody", "none"):
            store.conversations.erase(name)  # uses the reserve, and frees nothing
            with pytest.raises(StorageError, match="disk is full"):
                for _ in range(30):
                    store.messages.append("c", "user", noise(2000))
        assert drain(store) == (40, 0)
    require_recovered(path, MIB)


def expire_streams(path, count, chunks, size):
    with Store(path, clock=long_ago(), scheduler=False) as store:
        writers = [store.streams.start("c") for _ in range(count)]
        for _ in range(chunks):
            for writer in writers:
                writer.append(noise(size))
                writer.flush()
        for writer in writers:
            writer.complete("done")
    fill_with_junk(path.parent)
    with Store(path, scheduler=False) as store:
        assert drain(store) == (0, count)
    require_recovered(path, count * chunks * size // 2)


def the_tick_on_streams_larger_than_the_reserve(path):
    expire_streams(path, 3, 20, 50_000)


def the_tick_on_streams_that_share_their_pages(path):
    expire_streams(path, 12, 200, 150)


def erase_in_a_small_store(path):
    with Store(path) as store:
        store.messages.append("private", "user", secret := noise(40))
    fill_with_junk(path.parent)
    with Store(path) as store:
        store.conversations.erase("private")
    assert secret.encode() not in contents(path.parent)


@pytest.mark.parametrize(
    "scene",
    [
        the_tick_after_the_stores_own_writes,
        erase_after_the_stores_own_writes,
        the_cli_on_a_closed_store,
        the_scheduler_after_a_crash_with_a_long_wal,
        the_tick_after_other_writes_have_tried,
        the_tick_on_streams_larger_than_the_reserve,
        the_tick_on_streams_that_share_their_pages,
        erase_in_a_small_store,
    ],
)
def test_a_full_volume_is_freed_with_no_help(scene, tmp_path):
    possible = shutil.which("unshare") and not subprocess.run([*UNSHARE, "true"]).returncode
    require(possible, "mount namespaces")
    code = f"import {__name__} as m, sys; m.{scene.__name__}(m.Path(sys.argv[1], 's.db'))"
    script = 'mount -t tmpfs -o size=16m tmpfs "$3" && exec "$1" -c "$2" "$3"'
    command = [*UNSHARE, "sh", "-c", script, "sh", sys.executable, code, tmp_path]
    subprocess.run(command, check=True, cwd=ROOT, timeout=200)


def test_the_reserve_of_a_closed_store_is_small(tmp_path):
    def folder_bytes():
        return sum(file.stat().st_size for file in Path(tmp_path).iterdir())

    Store(path := tmp_path / "s.db").close()
    assert folder_bytes() == path.stat().st_size + 1 < 200_000
    record_outputs(path, 10, MIB).close()
    assert folder_bytes() < 1.06 * path.stat().st_size


@pytest.mark.parametrize("code", [errno.EOPNOTSUPP, errno.EINVAL], ids=["musl", "freebsd"])
def test_a_file_system_without_fallocate_is_not_taken_for_full(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    with Store(path := tmp_path / "s.db") as store:
        store.messages.append("c", "user", "hello")
        assert texts(store) == ["hello"]
    assert os.stat(f"{path}-lock").st_blocks * 512 > 100_000
