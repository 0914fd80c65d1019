"""Each test tampers with the real tables or the real file."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count
from pathlib import Path

import pytest

from ebbstore import InvalidInput, Store, StoreCorrupt
from tests.audit.forging import events_of, put_page, rewrite
from tests.audit.history import chat, head
from tests.harness import inside
from tests.harness.internals import log, parts
from tests.support import drain, noise, sql

PART = "(SELECT id FROM blobs WHERE size = 300000)"


def problems(store, seal=None):
    verification = store.audit.verify(seal)
    assert verification.ok == (not verification.problems)
    return [(problem.kind, problem.position) for problem in verification.problems]


def test_an_empty_store_verifies_and_its_seal_holds_later(store):
    seal = store.audit.verify().seal
    chat(store)
    assert problems(store, seal) == []


def test_expired_and_erased_are_counted_and_are_no_problem(store, clock):
    chat(store)
    chat(store, "other")
    first = store.audit.verify()
    assert (first.ok, first.values, first.expired, first.erased) == (True, 10, 0, 0)
    receipt = store.conversations.erase("other")
    clock.advance(days=8)
    assert problems(store) == []
    drain(store)
    last = store.audit.verify(first.seal)
    assert (last.ok, last.values, last.expired, last.erased) == (True, 2, 3, receipt.events)
    assert last.events == head(store)


def say(store, count):
    for number in range(count):
        store.messages.append("chat", "user", str(number))


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE pages SET (nonce, data) = (SELECT nonce, data FROM pages WHERE last_position = 2)",
        "UPDATE pages SET data = substr(data, 2)",
        "UPDATE pages SET nonce = substr(data, 1, 12)",
        "UPDATE pages SET event_count = 2",
        "UPDATE pages SET token = 2",
        "UPDATE pages SET last_position = 900",
        "DELETE FROM pages",
    ],
)
def test_a_changed_moved_or_removed_page_is_named_by_its_position(store, url, change):
    chat(store)
    sql(url, f"{change} WHERE last_position = 3")
    assert problems(store)[0] == ("chain", 3)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"grep", b"find"), (b"output.recorded", b"message.appended"), (b" 1 ", b" 2 "), (b" ", b"")],
    ids=["content", "topic", "version", "nonsense"],
)
def test_a_page_forged_with_the_right_key_is_named_by_its_position(store, old, new):
    chat(store)
    token, event = events_of(store)[3]
    put_page(store, token, {3: event.replace(old, new)})
    assert problems(store)[0] == ("chain", 3)


@pytest.mark.parametrize("position", [3, 30, 55], ids=["first row", "middle row", "last row"])
def test_a_changed_row_of_the_chain_is_found(store, url, position):
    with store.batch():
        say(store, 60)
    number, index = divmod(position - 1, 26)
    ((link, digests),) = sql(url, "SELECT link, digests FROM events WHERE run = ?", number)

    def flipped(data, offset):
        return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]

    def found(*row):
        sql(url, "UPDATE events SET link = ?, digests = ? WHERE run = ?", *row, number)
        with pytest.raises(StoreCorrupt):
            list(store.audit.replay())
        return problems(store)

    start = ("chain", number * 26 + 1)
    assert found(link, flipped(digests, index * 37 + 4))[0] == ("chain", position)  # its token
    assert found(link, flipped(digests, index * 37 + 5))[0] == ("chain", position)
    assert found(flipped(link, 0), digests)[0] == start
    for other in (digests[:-1], digests[:-37], digests + b"x", digests + digests[:37]):
        assert start in found(link, other)
    sql(url, "DELETE FROM events WHERE run = ?", number)
    assert problems(store)[0][0] == "chain"


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("table", "column"),
    [
        *(("pages", name) for name in ("token", "last_position", "event_count", "nonce", "data")),
        *(("events", name) for name in ("link", "digests", "format1")),
        ("secrets", "wrapped"),
    ],
)
@pytest.mark.parametrize("position", [1, 2], ids=["erased", "whole"])
def test_a_column_of_the_wrong_type_is_reported_and_not_raised(store, url, table, column, position):
    store.messages.append("gone", "user", "hello")
    store.messages.append("kept", "user", "hello")
    store.conversations.erase("gone")
    which = "1" if table == "events" else f"abs(token) = {position}"
    ((row,),) = sql(url, f"SELECT rowid FROM {table} WHERE {which}")
    for value in ("text", b"\xff", 1.5):
        sql(url, f"UPDATE {table} SET {column} = ? WHERE rowid = ?", value, row)
        assert ("chain", 1 if table == "events" else position) in problems(store)


@pytest.mark.parametrize("position", [0, 900])
def test_an_event_slipped_in_outside_the_chain_is_found(store, position):
    chat(store)
    seal = store.audit.verify().seal
    token, event = events_of(store)[1]
    put_page(store, token, {position: event})
    assert problems(store, seal) == [("chain", None)]


def test_a_row_slipped_in_before_the_chain_is_found(store, url):
    chat(store)
    sql(url, "INSERT INTO events SELECT -1, link, digests, format1, 0 FROM events WHERE run = 0")
    assert problems(store) == [("chain", None)]


def test_content_put_back_into_an_erased_event_is_found(store):
    store.messages.append("chat", "user", "hello")
    token, event = events_of(store)[1]
    store.conversations.erase("chat")
    put_page(store, token, {1: event})
    assert problems(store) == [("chain", None)]  # no reader looks for it there


@pytest.mark.parametrize("pages", ["kept", "deleted", "replaced by an erasure"])
def test_a_key_that_was_zeroed_does_not_pass_for_an_erasure(store, url, pages):
    say(store, 2)
    store.conversations.pin("other")
    store.conversations.unpin("other")
    position = store.conversations.erase("other").position
    erasure = inside.read(store, lambda s: log.page(s, position - 1, position))
    sql(url, "UPDATE secrets SET wrapped = ? WHERE token = 1", bytes(60))
    if pages != "kept":
        sql(url, "DELETE FROM pages WHERE token = 1")
    if pages == "replaced by an erasure":
        event = "{} {} {}\n".format(*erasure[0]).encode() + erasure[0].content
        put_page(store, 1, {position + 1: event})
    assert problems(store)[0] == ("chain", 1)
    with pytest.raises(StoreCorrupt):
        store.audit.rebuild()


@pytest.mark.sqlite_only
def test_a_byte_changed_in_the_file_is_found(store, open_store, url):
    store.messages.append("chat", "user", "pay 100 euros")
    output = store.outputs.record("chat", noise(20).encode(), tool="read")
    store.close()
    file = Path(url)
    for (data,) in sql(
        url, "SELECT data FROM pages WHERE last_position = 1 UNION SELECT data FROM parts"
    ):
        file.write_bytes(file.read_bytes().replace(data, bytes([data[0] ^ 1]) + data[1:]))
    found = open_store().audit.verify().problems
    assert [(p.kind, p.position, p.ref) for p in found if p.kind != "view"] == [
        ("chain", 1, None),
        ("corrupt", 2, output.ref.id),
    ]


def test_only_a_seal_finds_a_log_that_was_cut_short(store):
    store.messages.append("chat", "user", "one")
    store.messages.append("chat", "user", "two")
    seal = store.audit.verify().seal
    rewrite(store, {1: events_of(store)[1]})
    store.audit.rebuild()
    assert problems(store) == []
    assert problems(store, seal) == [("seal", 2)]
    store.messages.append("chat", "user", "two")
    assert problems(store, seal) == [("seal", 2)]


def test_only_a_seal_finds_a_log_rewritten_with_new_hashes(store):
    store.outputs.record("chat", "done", tool="delete_all")
    store.messages.append("chat", "user", "thanks")
    seal = store.audit.verify().seal
    store.messages.append("chat", "user", "bye")
    events = events_of(store)
    rewrite(store, events | {1: (1, events[1][1].replace(b"delete_all", b"list_files"))})
    assert store.conversations.timeline("chat")[0].tool == "list_files"
    assert problems(store) == []
    assert problems(store, seal) == [("seal", 2)]


@pytest.mark.sqlite_only
@pytest.mark.parametrize("seal", ["", "12", "1:abc", f"-1:{'0' * 64}", 7, b"0:0"])
def test_what_is_no_seal_is_refused(store, seal):
    with pytest.raises(InvalidInput, match="seal"):
        store.audit.verify(seal)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (f"DELETE FROM parts WHERE blob = {PART} AND number = 1", "missing"),
        (f"DELETE FROM parts WHERE blob = {PART}", "missing"),
        (f"UPDATE parts SET data = substr(data, 2) WHERE blob = {PART} AND number = 1", "corrupt"),
    ],
)
def test_missing_is_told_from_corrupt_and_the_value_is_named(store, url, clock, change, kind):
    made = chat(store)
    sql(url, change)
    clock.advance(days=8)  # past its deadline, but no event says that it went
    found = store.audit.verify().problems
    assert [(p.kind, p.position, p.ref) for p in found] == [(kind, 2, made.output.ref.id)]


def test_a_value_replaced_along_with_its_checksum_fails_its_sha256(store, url):
    output = store.outputs.record("chat", b"true", tool="read")
    ((blob, wrapped),) = sql(url, "SELECT id, wrapped FROM blobs")
    cipher = inside.read(store, lambda sql: parts.unwrap(sql, output.ref.sha256, wrapped))
    fake = parts.pack(blob, cipher, 0, b"fake")
    sql(url, "UPDATE parts SET data = ?, checksum = ?", fake.data, fake.checksum)
    (problem,) = store.audit.verify().problems
    assert (problem.kind, problem.ref) == ("corrupt", output.ref.id)
    assert "SHA-256" in problem.detail


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ("DELETE FROM segments", "missing"),
        ("UPDATE segments SET data = substr(data, 2)", "corrupt"),
    ],
)
def test_damage_to_chunks_that_are_still_retained_is_found(store, url, change, kind):
    with store.streams.start("chat") as writer:
        writer.append("hello")
    sql(url, change)
    assert problems(store) == [(kind, 1)]


@pytest.mark.parametrize(
    "addition",
    [
        "INSERT INTO parts SELECT 'stray', number, checksum, data FROM parts LIMIT 1",
        "INSERT INTO parts SELECT blob, 7, checksum, data FROM parts LIMIT 1",
        "INSERT INTO blobs (id, state, fingerprint, size, stored, bucket)"
        " SELECT 'stray', 'kept', link, 1, 1, 0 FROM events LIMIT 1",
        "INSERT INTO segments SELECT 1, 1, written_at, size, data FROM segments LIMIT 1",
    ],
    ids=["part", "part past the end", "blob", "chunk"],
)
def test_a_sidecar_with_no_owner_is_found(store, url, addition):
    chat(store)
    sql(url, addition)
    store.audit.rebuild()  # recounts the totals, and must not make the stray look owned
    assert problems(store) == [("orphan", None)]


@pytest.mark.parametrize("stage", ["events", "views", "values"])
def test_expiry_and_erasure_in_the_middle_of_a_verification_raise_no_alarm(store, clock, stage):
    chat(store, "erased")
    with store.batch():
        for number in range(300):
            store.messages.append("erased" if number % 2 else "kept", "user", "hello")
    chat(store, "kept")
    chat(store, "erased")
    done = []

    def interfere(at, *_):
        if at == stage and not done:
            clock.advance(days=8)
            done.append(drain(store))
            store.conversations.fork("kept", "copy")
            store.conversations.erase("erased")

    with ThreadPoolExecutor(1) as pool:
        found = store.audit.verify(progress=lambda *at: pool.submit(interfere, *at).result())
    assert done == [(9, 6)]
    assert found.problems == ()


def test_verify_raises_no_alarm_beside_live_writers(url):
    stop, rounds = threading.Event(), [0, 0]

    def write(number):
        with Store(url) as store:
            for name in (f"{number}-{n}" for n in count()):
                store.outputs.record(name, noise(40_000), tool="t", keep=timedelta(milliseconds=5))
                store.outputs.record(name, b"shared", tool="t")
                with store.streams.start(name) as writer:
                    writer.append("hello")
                store.conversations.fork(name, f"{name} copy")
                store.conversations.erase(name)
                rounds[number] += 1
                if stop.is_set():
                    return

    with Store(url) as store, ThreadPoolExecutor(2) as pool:
        writers, seal = [pool.submit(write, number) for number in range(2)], None
        try:
            while min(rounds) < 10 and not any(writer.done() for writer in writers):
                verification = store.audit.verify(seal)
                assert verification.problems == ()
                seal = verification.seal
        finally:
            stop.set()
        assert [writer.result() for writer in writers] == [None, None]


@pytest.mark.parametrize(
    ("change", "kind"), [("state = 'garbage'", "orphan"), ("layout = fingerprint", "missing")]
)
def test_an_owned_blob_with_a_wrong_state_is_found(store, url, change, kind):
    store.outputs.record("chat", noise(10_000), tool="t")
    sql(url, f"UPDATE blobs SET {change}")
    assert [found for found, _ in problems(store)] == [kind]
