"""Each test tampers with the real tables or the real file."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from hashlib import sha256
from itertools import count
from pathlib import Path

import pytest
import xxhash

from ebbstore import InvalidInput, Store
from tests.audit.history import chat, head
from tests.support import drain, noise, raw, sql

PART = "(SELECT id FROM blobs WHERE size = 300000)"


def problems(store, seal=None):
    verification = store.audit.verify(seal)
    assert verification.ok == (not verification.problems)
    return [(problem.kind, problem.position) for problem in verification.problems]


def rewrite(url, old, new):
    """Change events as a forger would, with every hash and link made anew."""
    link = bytes(32)
    with raw(url) as run:
        rows = run("SELECT position, aggregate, version, topic, token, content FROM events")
        for *labels, content in sorted(rows):
            content = content.replace(old, new)
            digest = sha256(content).digest()
            link = sha256(link + digest + " ".join(map(str, labels)).encode()).digest()
            change = "UPDATE events SET content = ?, digest = ?, link = ? WHERE position = ?"
            run(change, content, digest, link, labels[0])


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


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE events SET content = (SELECT content FROM events WHERE position = 2)",
        "UPDATE events SET topic = 'ebb.message.appended'",
        "UPDATE events SET token = 2",
        "UPDATE events SET aggregate = 'another'",
        "UPDATE events SET digest = link",
        "UPDATE events SET link = digest",
        "UPDATE events SET blank = 1",
        "UPDATE events SET blank = 1, content = substr(content, 1, 0)",
        "DELETE FROM events",
    ],
)
def test_a_changed_event_is_named_by_its_position(store, url, change):
    chat(store)
    sql(url, f"{change} WHERE position = 3")
    assert problems(store)[0] == ("chain", 3)


@pytest.mark.sqlite_only
@pytest.mark.parametrize("column", ["aggregate", "version", "topic", "token", "digest", "content"])
@pytest.mark.parametrize("position", [1, 2], ids=["blank", "whole"])
def test_a_column_of_the_wrong_type_is_reported_and_not_raised(store, url, column, position):
    store.messages.append("gone", "user", "hello")
    store.messages.append("kept", "user", "hello")
    store.conversations.erase("gone")
    for value in ("text", b"\xff", 1.5):
        sql(url, f"UPDATE events SET {column} = ? WHERE position = ?", value, position)
        assert ("chain", position) in problems(store)


def test_an_event_slipped_in_before_the_first_position_is_found(store, url):
    made = chat(store)
    seal = store.audit.verify().seal
    forged = (
        "SELECT 0, ?, 9, topic, token, blank, digest, link, content FROM events"
        " WHERE topic = 'ebb.stream.failed'"
    )
    sql(url, f"INSERT INTO events {forged}", made.reply.id)
    assert ("chain", 0) in problems(store, seal)


def test_content_put_back_into_an_erased_event_is_found(store, url):
    store.messages.append("chat", "user", "hello")
    ((content,),) = sql(url, "SELECT content FROM events")
    store.conversations.erase("chat")
    sql(url, "UPDATE events SET blank = 0, content = ? WHERE position = 1", content)
    assert problems(store) == [("chain", 1)]


@pytest.mark.sqlite_only
def test_a_byte_changed_in_the_file_is_found(store, open_store, url):
    store.messages.append("chat", "user", "pay 100 euros")
    output = store.outputs.record("chat", data := noise(20).encode(), tool="read")
    store.close()
    file = Path(url)
    file.write_bytes(file.read_bytes().replace(b"pay 100", b"pay 900").replace(data, data[::-1]))
    found = open_store().audit.verify().problems
    assert [(p.kind, p.position, p.ref) for p in found] == [
        ("chain", 1, None),
        ("corrupt", 2, output.ref.id),
    ]


def test_only_a_seal_finds_a_log_that_was_cut_short(store, url):
    store.messages.append("chat", "user", "one")
    store.messages.append("chat", "user", "two")
    seal = store.audit.verify().seal
    sql(url, "DELETE FROM events WHERE position = 2")
    store.audit.rebuild()
    assert problems(store) == []
    assert problems(store, seal) == [("seal", 2)]
    store.messages.append("chat", "user", "two")
    assert problems(store, seal) == [("seal", 2)]


def test_only_a_seal_finds_a_log_rewritten_with_new_hashes(store, url):
    store.outputs.record("chat", "done", tool="delete_all")
    store.messages.append("chat", "user", "thanks")
    seal = store.audit.verify().seal
    store.messages.append("chat", "user", "bye")
    rewrite(url, b"delete_all", b"list_files")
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
    ((blob,),) = sql(url, "SELECT blob FROM parts")
    checksum = xxhash.xxh3_64_digest(b"fake", int(blob[-15:], 16))
    sql(url, "UPDATE parts SET data = ?, checksum = ?", b"fake", checksum)
    (problem,) = store.audit.verify().problems
    assert (problem.kind, problem.ref) == ("corrupt", output.ref.id)
    assert "SHA-256" in problem.detail


@pytest.mark.parametrize(
    ("change", "kind"),
    [("DELETE FROM segments", "missing"), ("UPDATE segments SET data = checksum", "corrupt")],
)
def test_damage_to_chunks_that_are_still_retained_is_found(store, url, change, kind):
    with store.streams.start("chat") as writer:
        writer.append("hello")
    sql(url, change)
    assert problems(store) == [(kind, 1)]


@pytest.mark.parametrize(
    "addition",
    [
        "INSERT INTO parts SELECT 'stray', number, checksum, padding, data FROM parts LIMIT 1",
        "INSERT INTO parts SELECT blob, 7, checksum, padding, data FROM parts LIMIT 1",
        "INSERT INTO blobs (id, state, fingerprint, size, stored, bucket)"
        " SELECT 'stray', 'kept', link, 1, 1, 0 FROM events LIMIT 1",
        "INSERT INTO segments SELECT 1, 1, written_at, size, checksum, data FROM segments LIMIT 1",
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
