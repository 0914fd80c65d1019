"""A pin is a legal hold."""

import pytest

from ebbstore import Pinned, StreamExpired, ValueExpired
from tests.audit.history import RETENTION, chat, head, shown
from tests.support import drain, noise


@pytest.fixture
def store(open_store):
    return open_store(retention=RETENTION)


@pytest.mark.parametrize("when", ["before the first write", "after the writes"])
def test_nothing_expires_until_it_is_unpinned(store, clock, when):
    if when == "before the first write":
        store.conversations.pin("chat")
    made = chat(store)
    store.conversations.pin("chat")
    before = shown(store, "chat")
    clock.advance(days=100)
    for _ in ("before a rebuild", "after it"):
        assert (store.next_due(), drain(store), shown(store, "chat")) == (None, (0, 0), before)
        assert len(store.values.read(made.submission.attachments[0])) == 100
        assert [chunk.data for chunk in store.streams.read(made.reply.id)] == ["Hi ", "there"]
        store.audit.rebuild()
    store.conversations.unpin("chat")
    with pytest.raises(ValueExpired):
        store.values.read(made.output.ref)
    assert drain(store) == (3, 2)


def test_a_pin_does_not_bring_back_what_was_past_its_deadline(store, clock):
    made = chat(store)
    clock.advance(days=2)
    store.conversations.pin("chat")
    store.audit.rebuild()
    with pytest.raises(ValueExpired):
        store.values.read(made.submission.attachments[0])
    with pytest.raises(StreamExpired):
        store.streams.read(made.reply.id)
    clock.advance(days=100)
    assert drain(store) == (1, 2)
    assert made.output.ref.matches(store.values.read(made.output.ref))


def test_a_pin_takes_over_what_an_unsettled_submission_held_past_its_deadline(store, clock):
    store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker")
    output = attempt.record(text := noise(40_000), tool="read")
    clock.advance(days=8)
    store.conversations.pin("chat")
    attempt.complete()
    drain(store)
    assert store.values.read(output.ref) == text


def test_a_pin_keeps_the_chunks_of_an_abandoned_stream(store, clock):
    writer = store.streams.start("chat")
    writer.append("half")
    writer.flush()
    store.conversations.pin("chat")
    clock.advance(days=100)
    drain(store)
    assert store.streams.get(writer.id).state == "interrupted"
    assert [chunk.data for chunk in store.streams.read(writer.id)] == ["half"]


def test_a_pinned_value_outlives_the_expiry_and_erasure_of_its_other_owners(store, clock):
    text = noise(40_000)
    pinned, *_ = (store.outputs.record(name, text, tool="t") for name in ("chat", "old", "erased"))
    store.conversations.pin("chat")
    store.conversations.erase("erased")
    clock.advance(days=8)
    assert drain(store) == (1, 0)
    assert store.values.read(pinned.ref) == text


def test_erase_is_refused_until_it_is_unpinned_and_pins_do_not_add_up(store):
    chat(store)
    store.conversations.pin("chat")
    before, end = shown(store, "chat"), head(store)
    store.conversations.pin("chat")
    with pytest.raises(Pinned, match="Unpin"):
        store.conversations.erase("chat")
    assert (shown(store, "chat"), head(store)) == (before, end)
    store.conversations.unpin("chat")
    assert store.conversations.erase("chat").entries == 6
