import dataclasses
import io
import math
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import pytest

from ebbstore import Attachment, Conflict, Erased, NotFound
from tests.support import START, drain, noise
from tests.values.uploads import MIB, sidecars


def test_get_returns_the_record_that_the_write_did(store):
    output = store.outputs.record("chat", noise(40_000), tool="grep", meta={"call": 1})
    message = store.messages.append("chat", "user", "hello")
    assert store.outputs.get(output.id) == output
    assert store.messages.get(message.id) == message
    assert (output.conversation, output.tool, output.meta) == ("chat", "grep", {"call": 1})
    assert (message.role, message.at, message.meta) == ("user", START, None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        output.tool = "other"


def test_get_does_not_find_an_unknown_id_or_one_of_another_kind(store):
    output = store.outputs.record("chat", "x", tool="grep")
    for get in (store.messages.get, store.submissions.get, store.streams.get):
        with pytest.raises(NotFound, match=output.id):
            get(output.id)
    with pytest.raises(NotFound):
        store.outputs.get("0" * 32)


def test_meta_comes_back_as_it_was_given(store):
    meta = {"big": 2**80, "inf": math.inf, "raw": "\0\n\udc80", "é": {}}
    for given in (meta, {}):
        message = store.messages.append("chat", "user", "hi", meta=given)
        assert message.meta == store.messages.get(message.id).meta == given
    assert [entry.meta for entry in store.conversations.timeline("chat")] == [meta, {}]


def test_at_moves_no_deadline_and_no_order(store):
    long_ago = datetime(2001, 2, 3, 4, 5, 6, 7, timezone(timedelta(hours=5, minutes=30)))
    first = store.messages.append("chat", "user", "now")
    second = store.outputs.record("chat", noise(40_000), tool="grep", at=long_ago)
    assert (second.at, second.at.tzinfo) == (long_ago, UTC)
    assert second.ref.expires_at == store.next_due() == START + timedelta(days=7)
    entries = store.conversations.timeline("chat")
    assert [(entry.id, entry.at) for entry in entries] == [(first.id, START), (second.id, long_ago)]


def test_a_conversation_reads_as_empty_until_its_first_write(store):
    assert store.conversations.timeline("chat") == store.conversations.list() == []
    assert store.conversations.get("chat") is None
    store.messages.append("chat", "user", "hi")
    assert [(found.id, found.entries) for found in store.conversations.list()] == [("chat", 1)]


def test_conversations_are_listed_in_pages_and_by_idleness(store, clock):
    for name in "abcde":
        store.messages.append(name, "user", "hi")
        clock.advance(hours=1)
    store.messages.append("a", "user", "back again")
    first = store.conversations.list(limit=3)
    rest = store.conversations.list(after=first[-1])
    assert [[found.id for found in page] for page in (first, rest)] == [list("abc"), list("de")]
    since = START + timedelta(hours=3)
    idle = store.conversations.list(idle_since=since, limit=2)
    idle += store.conversations.list(idle_since=since, after=idle[-1])
    assert [found.id for found in idle] == list("bcd")


def test_a_late_write_does_not_bring_an_erased_conversation_back(store, url):
    store.messages.append("chat", "user", "hi", key="k")
    store.conversations.erase("chat")
    with pytest.raises(Erased):
        store.messages.append("chat", "user", "hi", key="k")
    with pytest.raises(Erased):
        store.outputs.record("chat", os.urandom(3 * MIB), tool="grep")
    assert store.conversations.list() == []
    assert sidecars(url) == (0, 0)


def test_a_repeat_under_a_key_returns_the_first_record(open_store, clock):
    first = open_store().outputs.record("chat", "x", tool="grep", key="k", meta={"try": 1})
    clock.advance(hours=1)
    store = open_store()
    assert store.outputs.record("chat", "x", tool="grep", key="k", meta={"try": 2}) == first
    assert store.stats().events == 1


def test_other_content_under_a_key_is_a_conflict(store):
    first = store.outputs.record("chat", "[1]", tool="grep", key="k")
    for value, tool in (("[2]", "grep"), ([1], "grep"), (b"[1]", "grep"), ("[1]", "read")):
        with pytest.raises(Conflict, match=f"'k'.*{first.id}"):
            store.outputs.record("chat", value, tool=tool, key="k")
    with pytest.raises(Conflict):
        store.messages.append("chat", "grep", "[1]", key="k")
    assert store.stats().events == 1


@pytest.mark.sqlite_only
def test_another_name_or_media_type_under_a_key_is_a_conflict(store):
    store.messages.append("chat", "user", Attachment(b"x", name="a.png"), key="m")
    store.outputs.record("chat", Attachment(b"x", media_type="image/png"), tool="t", key="o")
    with pytest.raises(Conflict):
        store.messages.append("chat", "user", Attachment(b"x", name="b.png"), key="m")
    with pytest.raises(Conflict):
        store.outputs.record("chat", Attachment(b"x", media_type="image/gif"), tool="t", key="o")


def test_a_key_belongs_to_its_conversation(store):
    first = store.messages.append("a", "user", "one", key="k")
    assert store.messages.append("b", "user", "two", key="k").id != first.id


def test_a_key_works_after_expiry_and_does_not_bring_the_bytes_back(store, clock, url):
    value = noise(40_000)
    first = store.outputs.record("chat", value, tool="grep", key="k")
    clock.advance(days=8)
    drain(store)
    assert store.outputs.record("chat", value, tool="grep", key="k") == first
    with pytest.raises(Conflict):
        store.outputs.record("chat", value + "!", tool="grep", key="k")
    assert sidecars(url) == (0, 0)


@pytest.mark.parametrize("size", [40_000, 3 * MIB], ids=["held in memory", "staged"])
def test_an_ignored_or_refused_repeat_leaves_no_sidecar(store, url, size):
    value = os.urandom(size)
    first = store.outputs.record("chat", value, tool="grep", key="k")
    before = sidecars(url)
    assert store.outputs.record("chat", io.BytesIO(value), tool="grep", key="k") == first
    with pytest.raises(Conflict):
        store.outputs.record("chat", os.urandom(size), tool="grep", key="k")
    assert sidecars(url) == before


def test_writers_that_race_under_one_key_all_get_one_record(open_store):
    stores, value = [open_store(), open_store()] * 4, noise(40_000)

    def write(store):
        return [store.outputs.record("chat", value, tool="t", key=str(n)).id for n in range(10)]

    with ThreadPoolExecutor(len(stores)) as pool:
        results = list(pool.map(write, stores))
    assert results == [[entry.id for entry in stores[0].conversations.timeline("chat")]] * 8
