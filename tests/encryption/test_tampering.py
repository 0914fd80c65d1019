"""Someone who can write to the files, but has no key, can pass off no content of their own."""

import os
import struct

import pytest

from ebbstore import StoreCorrupt, ValueCorrupt
from tests.audit.forging import events_of
from tests.erasure.keys import key_of
from tests.harness import inside
from tests.harness.internals import keyring, pages, parts
from tests.support import noise, sql

KEY = os.urandom(32)


@pytest.mark.parametrize("topic", [b"ebb.message.appended", b"ebb.conversation.erased"])
def test_a_page_under_the_erased_key_gives_no_content(open_store, url, topic):
    with open_store(key=KEY) as store:
        message = store.messages.append("chat", "user", "Pay Ada")
        token, event = events_of(store)[1]
    forged = event.replace(b"Pay Ada", b"Pay Eve").replace(b"ebb.message.appended", topic)
    _, *row = pages.pack(keyring.PUBLIC, token, {1: forged})
    sql(url, "UPDATE secrets SET wrapped = ? WHERE token = ?", keyring.ERASED, token)
    sql(url, "DELETE FROM pages")
    for filed_under in (token, -token):
        sql(url, "INSERT INTO pages VALUES (?, ?, ?, ?, ?, ?)", filed_under, *row)
    store = open_store(key=KEY)
    for read in (
        lambda: store.conversations.timeline("chat"),
        lambda: store.messages.get(message.id),
        lambda: store.values.read(message.ref),
        lambda: store.audit.state_at("chat", 1),
    ):
        with pytest.raises(StoreCorrupt):
            read()


@pytest.mark.parametrize("keyed", ["from the start", "later"])
def test_an_object_in_the_clear_does_not_pass_for_one_of_format_1(open_store, url, tmp_path, keyed):
    bucket = tmp_path / "values"
    store = open_store(values=bucket.as_uri(), key=None if keyed == "later" else KEY)
    ref = store.outputs.record("chat", noise(2 * parts.PART_BYTES), tool="read").ref
    if keyed == "later":
        store.rekey(KEY)
    ((blob,),) = sql(url, "SELECT id FROM blobs WHERE state = 'uploaded'")
    forged = b"Pay Eve\n".ljust(parts.PART_BYTES)
    next(bucket.glob(f"*/{blob}.0")).write_bytes(2 * forged)
    layout = b"".join(
        struct.pack("<I8s", len(forged), parts.checksum(blob, n, forged)) for n in (0, 1)
    )
    sql(url, "UPDATE blobs SET wrapped = NULL, layout = ? WHERE id = ?", layout, blob)
    with pytest.raises(ValueCorrupt), store.values.open(ref) as file:
        file.read(7)


def two_streams(store, *conversations):
    writers = [store.streams.start(name) for name in conversations]
    for writer, text in zip(writers, ("yes", "no"), strict=True):
        writer.append(text)
        writer.flush()
    return writers


def test_chunks_cannot_move_to_another_stream_of_their_conversation(open_store, url):
    store = open_store(key=KEY)
    first, second = two_streams(store, "chat", "chat")
    sql(url, "UPDATE segments SET data = (SELECT data FROM segments ORDER BY stream LIMIT 1)")
    assert [chunk.data for chunk in store.streams.read(first.id)] == ["yes"]
    with pytest.raises(ValueCorrupt):
        list(store.streams.read(second.id))


def test_a_stream_whose_key_is_damaged_stops_no_other(store, url):
    damaged, sound = two_streams(store, "damaged", "sound")
    sql(url, "UPDATE secrets SET wrapped = ? WHERE token = 1", os.urandom(60))
    damaged.append("lost")
    sound.append(" more")
    inside.flush_chunks(store)
    with pytest.raises(StoreCorrupt):
        damaged.flush()
    assert store.values.read(sound.complete().message) == "no more"


def test_after_a_rekey_a_row_under_the_old_key_is_refused(store, url):
    store.messages.append("chat", "user", "hello")
    old = key_of(store, url, "chat")
    store.rekey(KEY)
    sql(url, "UPDATE secrets SET wrapped = ? WHERE token = 1", old)
    with pytest.raises(StoreCorrupt):
        store.messages.append("chat", "user", "anybody could read this")
