"""`map` and `fetch`, and each way in which the cache could go stale."""

import gc
import sqlite3
import weakref
from contextlib import closing
from datetime import timedelta
from functools import partial

import pytest

from ebbstore import NotFound, Store
from tests.harness.faults import set_limit
from tests.support import drain, noise

BIG = noise(50_000)


class Seen:
    def __init__(self):
        self.count = 0

    def __call__(self, entry):
        self.count += 1
        return entry


@pytest.fixture
def other(open_store):
    return open_store()


@pytest.fixture
def read(store):
    """Holds the cache against the timeline. Gives the values, and how many it read anew."""
    seen = Seen()

    def read():
        seen.count = 0
        entries = store.conversations.map("chat", seen)
        assert entries == store.conversations.timeline("chat", limit=1000, full=True, budget=None)
        return [entry.value for entry in entries], seen.count

    return read


def test_only_what_another_store_added_hid_or_restored_is_read_again(other, read):
    assert read() == ([], 0)
    first = other.messages.append("chat", "user", "one")
    other.outputs.record("chat", BIG, tool="t")
    assert read() == (["one", BIG], 2)
    other.messages.append("elsewhere", "user", "aside")
    assert read() == (["one", BIG], 0)
    other.messages.append("chat", "user", "three")
    other.conversations.retract("chat", first.id)
    assert read() == ([BIG, "three"], 1)
    other.conversations.restore("chat", first.id)
    assert read() == (["one", BIG, "three"], 1)


def test_a_caller_may_change_what_it_was_given(store, read):
    store.messages.append("chat", "user", {"list": [1]}, meta={"tags": ["a"]})
    seen = Seen()
    for _ in range(2):
        (mapped,) = store.conversations.map("chat", seen)
        for entry in (mapped, *store.conversations.fetch("chat", [mapped])):
            assert (entry.value, entry.meta) == ({"list": [1]}, {"tags": ["a"]})
            entry.value["list"].append(2)
            entry.meta["tags"].clear()
    assert seen.count == 1


def test_a_streams_message_a_rewind_and_many_changes_show(other, read):
    id = other.submissions.admit("chat", "go").id
    attempt = other.submissions.claim("worker")
    attempt.stream().append("Hello")
    assert read()[0] == ["go", None]
    attempt.complete()
    assert read()[0] == ["go", "Hello"]
    other.conversations.rewind("chat", to=id)
    with other.batch():
        for n in range(300):
            other.messages.append("chat", "user", str(n))
    assert read()[0] == list(map(str, range(300)))


def test_a_deadline_shows_with_no_tick_and_the_clock_may_go_back(other, read, clock):
    other.outputs.record("chat", BIG, tool="t")
    assert read() == ([BIG], 1)
    clock.advance(days=8)
    assert [read(), read()] == [([None], 1), ([None], 0)]
    clock.advance(days=-8)
    assert read() == ([BIG], 1)


def test_an_expiry_by_a_clock_that_is_ahead_shows(store, url, read, clock):
    store.outputs.record("chat", BIG, tool="t")
    assert read()[0] == [BIG]
    clock.advance(days=8)
    with Store(url, clock=clock, scheduler=False) as ahead:
        assert ahead.tick().values == 1
    clock.advance(days=-8)
    assert read()[0] == [None]


@pytest.mark.parametrize("holder", ["pin", "submission"])
def test_a_held_value_stays_until_it_is_let_go(other, read, clock, holder):
    other.submissions.admit("chat", "go")
    attempt = other.submissions.claim("worker")
    attempt.record(BIG, tool="t", keep=timedelta(seconds=1))
    if holder == "pin":
        other.conversations.pin("chat")
        attempt.complete()
    read()
    clock.advance(seconds=2)
    assert read() == (["go", BIG], 0)
    other.conversations.unpin("chat") if holder == "pin" else attempt.complete()
    assert read()[0] == ["go", None if holder == "pin" else BIG]
    clock.advance(seconds=1)
    assert read()[0] == ["go", None]


def test_a_pin_from_a_clock_that_is_behind_shows(other, read, clock):
    other.outputs.record("chat", BIG, tool="t")
    clock.advance(days=8)
    assert read()[0] == [None]
    clock.advance(days=-8)
    other.conversations.pin("chat")
    clock.advance(days=8)
    assert read()[0] == [BIG]


@pytest.mark.parametrize("by_another", [False, True])
def test_an_erasure_drops_all_that_was_made_of_it(store, other, by_another):
    store.messages.append("chat", "user", "secret")
    seen, map_shared = Seen(), partial(store.conversations.map, "chat", shared=True)
    kept = [weakref.ref(map_shared(each)[0]) for each in (seen, Seen())]
    assert all(each() for each in kept)
    (other if by_another else store).conversations.erase("chat")
    if by_another:
        assert store.conversations.map("chat", seen) == []
    gc.collect()
    assert not any(each() for each in kept)


def test_so_does_an_erasure_by_the_tick(store, clock):
    store.messages.append("chat", "user", "secret")
    store.conversations.retain("chat", timedelta(days=1))
    kept = weakref.ref(store.conversations.map("chat", Seen(), shared=True)[0])
    gc.collect()
    assert kept()
    clock.advance(days=2)
    drain(store)
    gc.collect()
    assert kept() is None


@pytest.mark.sqlite_only
@pytest.mark.parametrize("grown", [0, 1, 2])
def test_a_restored_database_shows(store, url, read, tmp_path, grown):
    store.messages.append("chat", "user", "kept")
    with closing(sqlite3.connect(url)) as live, closing(sqlite3.connect(tmp_path / "b")) as backup:
        live.backup(backup)
        store.messages.append("chat", "user", "lost")
        assert read()[0] == ["kept", "lost"]
        backup.backup(live)
    with Store(url, scheduler=False) as restored:
        for _ in range(grown):
            restored.messages.append("chat", "user", "new")
    assert read()[0] == ["kept", *["new"] * grown]


@pytest.mark.sqlite_only
def test_the_cache_is_bounded_and_keeps_the_start_of_a_long_history(open_store, monkeypatch):
    set_limit(monkeypatch, "history cache bytes", 5 * (len(BIG) + 2048) // 2)
    store = open_store()
    for name in ("a", "b", "c", "large", "large"):
        store.messages.append(name, "user", BIG)

    def cost(*names):
        seen.count = 0
        for name in names:
            store.conversations.map(name, seen)
        return seen.count

    seen = Seen()
    assert [cost("a", "b", "a"), cost("c", "a"), cost("b"), cost("large", "large")] == [2, 1, 1, 3]


def test_fetch_gives_hidden_entries_and_only_the_chosen_sidecars(store):
    values = BIG, noise(600_000), BIG[1:]
    ids = [store.outputs.record("chat", v, tool=str(n)).id for n, v in enumerate(values)]
    store.conversations.retract("chat", ids[0])
    found = store.conversations.fetch("chat", ids[::-1], load=lambda entry: entry.tool != "2")
    assert [entry.value for entry in found] == [None, values[1], BIG]
    assert store.conversations.fetch("chat", found[:1])[0].value == values[2]
    store.messages.append("theirs", "user", "hi")
    for name in ("theirs", "none"):
        with pytest.raises(NotFound):
            store.conversations.fetch(name, ids)
