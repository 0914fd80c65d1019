import os

import pytest

from ebbstore import Attachment, NotFound
from tests.support import noise
from tests.values.uploads import MIB


def record(store, *values):
    with store.batch():
        return [store.outputs.record("chat", value, tool="read") for value in values]


def values(store, **options):
    return [entry.value for entry in store.conversations.timeline("chat", **options)]


def test_a_timeline_holds_its_own_entries_of_every_kind_in_order(store):
    submission = store.submissions.admit("chat", "question", attachments=[Attachment(b"x")])
    store.messages.append("other", "user", "elsewhere")
    writer = store.streams.start("chat")
    output = store.outputs.record("chat", {"n": 1}, tool="count", meta={"call": "c1"})
    message = store.messages.append("chat", "system", "note")
    entries = store.conversations.timeline("chat", full=True)
    assert [(e.kind, e.id, e.tool, e.meta, e.ref, e.value) for e in entries] == [
        ("submission", submission.id, None, None, submission.message, "question"),
        ("stream", writer.id, None, None, None, None),
        ("output", output.id, "count", {"call": "c1"}, output.ref, {"n": 1}),
        ("message", message.id, None, None, message.ref, "note"),
    ]
    assert entries[3].role == "system"
    writer.append("answer")
    writer.complete()
    assert values(store) == ["question", "answer", {"n": 1}, "note"]


def test_pages_run_forwards_with_after_and_backwards_with_before(store):
    record(store, *"abcdefg")
    entries = store.conversations.timeline("chat")
    at = {entry.value: entry.position for entry in entries}
    assert values(store, limit=3) == list("abc")
    assert values(store, after=at["c"], limit=3) == list("def")
    assert values(store, after=entries[2], limit=3) == list("def")
    assert values(store, before=at["g"], limit=3) == list("def")
    assert values(store, before=at["c"], limit=3) == list("ab")
    assert values(store, before=2**63, limit=2) == list("fg")
    assert values(store, after=at["a"], before=at["f"], limit=2) == list("bc")
    assert values(store, after=at["g"]) == values(store, before=at["a"]) == []
    assert values(store, limit=0) == []


def test_a_page_holds_a_hundred_entries_unless_told_otherwise(store):
    written = [noise(5000) for _ in range(230)]
    record(store, *written)
    assert values(store, full=True) == written[:100]
    assert values(store, full=True, limit=1000) == written


def test_a_plain_read_fills_only_what_the_event_holds(store):
    written = ["", [], "a" * 4096, "a" * 4097, b"", b"b"]
    record(store, *written)
    assert values(store) == [*written[:3], None, None, None]
    assert values(store, full=True) == written


def test_a_value_that_does_not_fit_holds_back_no_other(store):
    first, huge, second, third, tiny = (os.urandom(n) for n in (600, 5000, 300, 200, 100))
    record(store, first, huge, second, "inline", third, tiny)
    assert values(store, full=True, budget=1000) == [first, None, second, "inline", None, tiny]
    assert values(store, full=True, budget=999) == [first, None, second, "inline", None, None]
    assert values(store, full=True, budget=0) == [None, None, None, "inline", None, None]


def test_the_budget_is_4_mib_and_none_lifts_it(store):
    over, exact = b"o" * (4 * MIB + 1), b"e" * (4 * MIB)
    record(store, over, exact, b"x")
    assert values(store, full=True) == [None, exact, None]
    assert values(store, full=True, budget=None) == [over, exact, b"x"]


def test_an_expired_entry_keeps_its_preview_and_takes_none_of_the_budget(store, clock):
    value = noise(40_000)
    (old,) = record(store, value)
    clock.advance(days=7)
    record(store, value)
    gone, fresh = store.conversations.timeline("chat", full=True, budget=40_000)
    assert (gone.expired, gone.value, gone.ref) == (True, None, old.ref)
    assert (fresh.expired, fresh.value) == (False, value)


@pytest.mark.sqlite_only
def test_entries_that_share_bytes_each_get_their_own_kind_and_copy(store):
    items = ["a" * 5000]
    text = f'["{items[0]}"]'
    record(store, items, text, text.encode(), items)
    read = values(store, full=True)
    assert read == [items, text, text.encode(), items]
    assert read[0] is not read[3]


def test_a_retracted_entry_is_hidden_by_an_event_and_can_still_be_read(store):
    a, b, c, _ = record(store, *"abcd")
    store.conversations.retract("chat", a.id, c.id, a.id)
    assert values(store, limit=2) == ["b", "d"]
    assert store.conversations.get("chat").entries == 2
    assert store.values.read(store.outputs.get(a.id).ref) == "a"
    assert list(store.audit.replay())[-1].topic == "ebb.conversation.retracted"
    store.conversations.retract("chat", a.id)
    store.conversations.retract("chat")
    assert store.stats().events == 5
    store.conversations.retract("chat", b.id)
    store.audit.rebuild()
    assert values(store) == ["d"]


def test_retracting_an_id_of_another_conversation_hides_nothing(store):
    (mine,) = record(store, "mine")
    theirs = store.messages.append("other", "user", "theirs")
    with pytest.raises(NotFound, match=theirs.id):
        store.conversations.retract("chat", mine.id, theirs.id)
    assert values(store) == ["mine"]
    assert len(store.conversations.timeline("other")) == 1


def test_a_restored_entry_is_back_in_its_place(store):
    a, b, c = record(store, *"abc")
    store.conversations.retract("chat", a.id, b.id)
    hidden = store.stats().events
    store.conversations.restore("chat", a.id, c.id)
    store.conversations.restore("chat", a.id)
    assert store.stats().events == hidden + 1
    assert values(store) == ["a", "c"]
    assert store.conversations.get("chat").entries == 2
    assert store.audit.state_at("chat", hidden).retracted == {a.id, b.id}
    assert store.audit.state_at("chat", hidden + 1).retracted == {b.id}
    assert store.audit.verify().ok
