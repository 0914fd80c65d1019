"""backup and compact, and the progress and memory of all the long calls."""

import os
import stat
import tracemalloc
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ebbstore import Conflict, Erased, ReadOnly, StorageError, Store, ValueCorrupt
from tests.audit.history import chat, head, shown
from tests.harness import inside
from tests.support import drain, noise, sql


@pytest.fixture
def target(tmp_path):
    (tmp_path / "backups").mkdir()
    return tmp_path / "backups" / "copy.db"


@pytest.fixture
def restore(target, clock):
    return lambda **options: Store(target, clock=clock, scheduler=False, **options)


def test_a_backup_is_one_private_file_that_verifies_and_carries_on(store, clock, target, restore):
    chat(store, "expired")
    clock.advance(days=8)
    drain(store)
    made = chat(store)
    chat(store, "erased")
    store.conversations.erase("erased")
    queued = store.submissions.admit("chat", "next")
    seal = store.audit.verify().seal
    store.backup(target)
    assert list(target.parent.iterdir()) == [target]
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    with restore(read_only=True) as copy:
        assert copy.audit.verify(seal) == store.audit.verify()
    with restore() as copy:
        assert all(shown(copy, name) == shown(store, name) for name in ("chat", "expired"))
        assert [chunk.data for chunk in copy.streams.read(made.reply.id)] == ["Hi ", "there"]
        assert copy.next_due() == store.next_due()
        assert copy.stats().stored_bytes == store.stats().stored_bytes
        assert copy.messages.append("chat", "user", "hello", key="first") == made.message
        assert copy.submissions.claim("worker").submission.id == queued.id
        with pytest.raises(Erased):
            copy.messages.append("erased", "user", "late")


@pytest.mark.parametrize("stage", ["log", "values"])
def test_a_backup_is_one_moment_although_values_come_and_go_meanwhile(
    store, clock, target, restore, stage
):
    chat(store)
    before, end = shown(store, "chat"), head(store)

    def interfere(at, *_):
        if at == stage and head(store) == end:
            clock.advance(days=8)
            drain(store)
            chat(store)
            clock.advance(days=-8)

    with ThreadPoolExecutor(1) as pool:
        store.backup(target, progress=lambda *at: pool.submit(interfere, *at).result())
    assert head(store) > end
    with restore() as copy:
        assert (shown(copy, "chat"), head(copy)) == (before, end)
        assert copy.audit.verify().ok


def test_a_backup_keeps_what_is_erased_later(store, open_store, target, restore):
    message = store.messages.append("chat", "user", "hello")
    open_store(read_only=True).backup(target)
    store.conversations.erase("chat")
    with restore() as copy:
        assert copy.values.read(message.ref) == "hello"


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM parts WHERE number = 1",
        "UPDATE parts SET data = substr(data, 2)",
        "DELETE FROM blobs",
        "UPDATE segments SET data = substr(data, 2)",
    ],
)
def test_a_backup_that_would_not_verify_is_not_called_a_success(store, url, target, damage):
    chat(store)
    sql(url, damage)
    with pytest.raises(ValueCorrupt):
        store.backup(target)
    assert not target.exists()


@pytest.mark.sqlite_only
def test_a_backup_overwrites_nothing_and_says_why_it_cannot_write(store, url, target):
    target.write_text("precious")
    for taken in (target, url):
        with pytest.raises(Conflict, match="exists"):
            store.backup(taken)
    with pytest.raises(StorageError, match="No such file"):
        store.backup(target.parent / "absent" / "copy.db")
    assert target.read_text() == "precious"


@pytest.mark.sqlite_only
def test_an_interrupted_backup_leaves_no_file_that_passes_for_one(store, target):
    chat(store)
    with pytest.raises(ZeroDivisionError):
        store.backup(target, progress=lambda *_: 1 / 0)
    assert list(target.parent.iterdir()) == []


@pytest.mark.sqlite_only
def test_a_backup_rescues_a_store_whose_view_has_a_ruined_page(
    store, open_store, url, target, restore
):
    chat(store)
    before = shown(store, "chat")
    ((page,),) = sql(url, "SELECT rootpage FROM sqlite_master WHERE name = 'timeline'")
    ((size,),) = sql(url, "PRAGMA page_size")
    store.close()
    with Path(url).open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    damaged = open_store()
    assert not damaged.audit.verify().ok
    damaged.backup(target)
    with restore() as copy:
        assert shown(copy, "chat") == before
        assert copy.audit.verify().ok


def test_compact_keeps_everything_and_other_stores_carry_on(store, open_store):
    chat(store)
    chat(store, "erased")
    store.conversations.erase("erased")
    other = open_store()
    before, verification = shown(other, "chat"), other.audit.verify()
    store.compact()
    assert (shown(other, "chat"), other.audit.verify()) == (before, verification)
    other.messages.append("chat", "user", "hello")
    with pytest.raises(ReadOnly):
        open_store(read_only=True).compact()


@pytest.mark.sqlite_only
def test_the_long_calls_show_progress_that_rises_to_its_total(store, target):
    chat(store)
    with store.batch():
        for _ in range(300):
            store.messages.append("chat", "user", "hello")
    checks = ["events", "views", "values"]
    copying = ["log", "values", "events", *(f"copy's {stage}" for stage in checks)]
    for call, stages in [
        (store.audit.verify, checks),
        (store.audit.rebuild, ["events"]),
        (lambda **options: store.backup(target, **options), copying),
    ]:
        steps = []
        call(progress=lambda *step, steps=steps: steps.append(step))
        assert list(dict.fromkeys(stage for stage, _, total in steps if total)) == stages
        for stage in stages:
            done, totals = zip(*(step[1:] for step in steps if step[0] == stage), strict=True)
            assert len(done) > 1 or stage.endswith("views")  # one snapshot, so one step
            assert (list(done), set(totals)) == (sorted(done), {done[-1]})


@pytest.mark.sqlite_only
def test_the_long_calls_hold_neither_the_log_nor_a_large_value(store, target, monkeypatch):
    inside.caches(store).pages.size = 2**18
    inside.caches(store).clear()  # its own bound is larger than this log
    store.outputs.record("chat", os.urandom(22 * 2**20), tool="read")
    with store.batch():
        for _ in range(1500):
            store.messages.append("chat", "user", noise(4000))
    calls = {
        "replay": lambda: deque(store.audit.replay(), 0),
        "verify": store.audit.verify,
        "rebuild": store.audit.rebuild,
        "backup": lambda: store.backup(target),
        "fork": lambda: store.conversations.fork("chat", "copy"),
        "erase": lambda: store.conversations.erase("chat"),
    }
    for name, call in calls.items():
        tracemalloc.start()
        try:
            call()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        # A run of parts is 4 MiB and may be held a few times over; the log is over 6 MiB.
        assert peak < (20 if name in ("verify", "backup") else 4) * 2**20, name
