"""Holds a store to what its killed users were told."""

import json
from collections import defaultdict
from contextlib import suppress
from hashlib import sha256

from ebbstore import ValueExpired
from tests.faults import runs, tenants
from tests.faults.victims import BATCH_SIZE


def read_notes(journal, until=None):
    notes = defaultdict(list)
    for line in journal.read_text().splitlines():
        with suppress(json.JSONDecodeError):  # cut short by the kill
            kind, *fact = json.loads(line)
            if (kind, *fact) == until:
                break
            notes[kind].append(fact)
    return notes


def check(store, notes, now, files, seal=None):
    """`seal` is what an earlier check returned, since when the log may only have grown."""
    gone = _check_erasures(store, notes, files)
    _check_redactions(store, notes, files)
    for conversation, ref, digest, deadline in notes["value"]:
        if conversation not in gone:
            expired = deadline is not None and deadline <= now.timestamp()
            assert _digest(store, ref) == (None if expired else digest), f"value {ref} changed"
    for _, id, text in notes["message"]:
        assert store.messages.get(id).ref.matches(text), f"message {id} changed"
    for (conversation,) in notes["batch"]:
        entries = store.conversations.timeline(conversation)
        assert len(entries) in (0, BATCH_SIZE), f"half of the batch in {conversation} is there"
    _check_streams(store, notes)
    _check_queue(store, notes)
    runs.check(store, notes)
    tenants.check(store)
    verified = store.audit.verify(seal)
    assert verified.problems == (), verified.problems
    return verified.seal


def _digest(store, ref):
    with suppress(ValueExpired):
        return sha256(store.values.read(ref)).hexdigest()


def _check_erasures(store, notes, files):
    gone, keys = set(), []
    for conversation, key, size in notes["erasing"]:
        if entries := store.conversations.timeline(conversation):
            assert [conversation] not in notes["erased"], f"{conversation} came back"
            assert len(entries) == size, f"half of {conversation} was erased"
        else:
            gone.add(conversation)
            keys.append(key)
    _require_gone(keys, files)
    return gone


def _check_redactions(store, notes, files):
    keys = []
    for conversation, key, ids, secret in notes["redacting"]:
        entries = store.conversations.fetch(conversation, ids)
        states = {(entry.redacted, secret in entry.value) for entry in entries}
        if states == {(True, False)}:
            keys.append(key)
        else:
            assert [conversation] not in notes["redacted"], f"{conversation} has its secret back"
            assert states == {(False, True)}, f"half of the redaction in {conversation} is there"
    _require_gone(keys, files)


def _require_gone(keys, files):
    for file in files if keys else ():
        with suppress(FileNotFoundError):
            data = file.read_bytes()
            assert not any(bytes.fromhex(key) in data for key in keys), f"an old key is in {file}"


def _check_streams(store, notes):
    for id, flushed in {id: text for _, id, text in notes["text"]}.items():
        if message := store.streams.get(id).message:
            text = store.values.read(message)
        else:
            text = "".join(chunk.data for chunk in store.streams.read(id))
        assert text.startswith(flushed), f"stream {id} lost flushed chunks"
    for _, id in notes["ended"]:
        assert store.streams.get(id).state == "completed", f"stream {id} lost its end"


def _check_queue(store, notes):
    for _, id in notes["admitted"]:
        assert store.submissions.get(id).state not in ("failed", "aborted"), f"{id} was given up"
    claims = [(id, number) for _, id, number in notes["claimed"]]
    assert len(claims) == len(set(claims)), "an attempt was given out twice"
    for id, number in claims:
        assert store.submissions.get(id).attempts >= number, f"{id} lost an attempt"
    for _, id, state in notes["settled"]:
        assert store.submissions.get(id).state == state, f"{id} lost its outcome"
