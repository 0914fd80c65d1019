"""Reads of many values or records at once give what the reads of each would."""

from datetime import timedelta

import pytest

from ebbstore import (
    AsyncStore,
    Attachment,
    Conflict,
    NotFound,
    Retention,
    ValueCorrupt,
    ValueExpired,
)
from tests.harness.faults import set_limit
from tests.support import drain, noise, sql

UNKNOWN = "f" * 32


def outcome(read, *args):
    try:
        found = read(*args)
        if isinstance(found, Exception):
            raise found
        return found.read() if hasattr(found, "read") else found
    except (NotFound, ValueExpired, ValueCorrupt) as error:
        return type(error), str(error), getattr(error, "ref", None)


def test_each_value_gives_what_it_would_alone(open_store, url, monkeypatch):
    store = open_store(retention=Retention(expire_over=0, attachments=timedelta(0)))
    set_limit(monkeypatch, "values per read", 5)
    set_limit(monkeypatch, "parts per read", 1)

    def record(size, conversation="chat", **options):
        return store.outputs.record(conversation, noise(size) + "x", tool="t", **options).ref

    refs = [record(5000)]
    sql(url, "UPDATE parts SET data = ?", b"junk")
    admitted = store.submissions.admit("chat", "x", attachments=[Attachment(b"x" * 5000)])
    store.submissions.abort(admitted.id)
    writer = store.streams.start("chat")
    writer.append("x" * 5000)
    refs += [admitted.message, *admitted.attachments, writer.complete().message, record(5000, "b")]
    refs += [record(9), record(300_000, keep=timedelta(days=99)), record(5000, keep=timedelta(0))]
    drain(store)
    refs += [record(5000, keep=timedelta(0)), refs[2].id, f"{UNKNOWN}.0", "\udc80", admitted.id]
    store.conversations.erase("b")
    alone = [outcome(store.values.open, ref) for ref in refs]
    kinds = {each[0] if isinstance(each, tuple) else bytes for each in alone}
    assert kinds == {bytes, NotFound, ValueExpired, ValueCorrupt}
    opened, found = store.values.open_many(refs), store.values.grep_many(refs, "x")
    assert [outcome(next, opened) for _ in refs] == alone
    assert [outcome(next, found) for _ in refs] == [
        outcome(store.values.grep, r, "x") for r in refs
    ]
    assert not [*opened, *found]


@pytest.mark.anyio
async def test_values_open_in_turn_on_an_async_store(url):
    async with AsyncStore(url, scheduler=False) as store:
        values = [noise(5000).encode(), b"small"]
        refs = [(await store.messages.append("chat", "user", value)).ref for value in values]
        assert [await file.read() async for file in store.values.open_many(refs)] == values


def test_get_many_leaves_out_what_is_unknown_erased_or_of_another_kind(store):
    kept, erased = (store.submissions.admit(name, "go").id for name in ("chat", "gone"))
    attempt = store.submissions.claim("worker")
    writer = attempt.stream()
    writer.append("Hello")
    writer.flush()
    ids = [kept, erased, writer.id, attempt.append("user", "hi").id, UNKNOWN, "no id", kept]
    store.conversations.erase("gone")
    assert store.submissions.get_many(ids) == {kept: store.submissions.get(kept)}
    assert store.streams.get_many(ids) == {writer.id: store.streams.get(writer.id)}


def test_a_long_batch_still_finds_a_repeat_and_another_writers_key(store, open_store):
    def write(keys):
        return [store.messages.append("chat", "user", "hi", key=str(key)) for key in keys]

    first = write([8])
    with store.batch():
        assert write(range(10))[8:9] == first
    with pytest.raises(Conflict, match="Another writer"), store.batch():
        write(range(10, 20))
        open_store().messages.append("chat", "user", "hi", key="20")
        write([20])
    assert store.conversations.get("chat").entries == 11


@pytest.mark.parametrize("damage", ["UPDATE parts SET data = ?", "UPDATE blobs SET wrapped = ?"])
def test_a_batch_replaces_damaged_copies_of_its_values(store, url, damage):
    def write():
        with store.batch():
            return [store.outputs.record("chat", value, tool="t").ref for value in values]

    values = [noise(5000), noise(5000)]
    first = write()
    sql(url, damage, b"junk")
    assert [store.values.read(ref) for ref in write() + first] == values * 2
