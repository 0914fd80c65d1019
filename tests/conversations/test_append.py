"""A run of entries in one commit, if nothing has come between."""

import io
from datetime import timedelta

import pytest

from ebbstore import InvalidInput, NewEntry, NotFound, Stale, Suspended
from tests.support import noise


def shown(store, name="chat"):
    return [entry.value for entry in store.conversations.timeline(name, full=True)]


def test_it_gives_the_entries_as_a_timeline_does(store, clock):
    due = clock() + timedelta(days=2)
    new = [
        NewEntry({"a": [1]}, "user", meta={"m": 1}, key="k"),
        NewEntry(noise(50_000), tool="cat", expires_at=due),
        NewEntry(io.BytesIO(b"x"), tool="cat", hidden=True),
    ]
    appended = store.conversations.append("chat", new, if_revision=0)
    assert list(appended.entries) == store.conversations.timeline("chat", hidden=True)
    assert [(e.retracted, e.expires_at) for e in appended.entries[1:]] == [
        (False, due),
        (True, None),
    ]
    assert (appended.before, appended.revision) == (0, store.conversations.get("chat").revision)
    assert store.conversations.append("chat", new[:1]).entries == appended.entries[:1]


@pytest.mark.parametrize(
    ("change", "is_stale"),
    [
        (lambda store, id: store.conversations.append("chat", [NewEntry("b", "user")]), True),
        (lambda store, id: store.conversations.retract("chat", id), True),
        (lambda store, id: store.conversations.pause("chat"), True),
        (lambda store, id: store.submissions.abort(store.submissions.admit("chat", "b").id), True),
        (lambda store, id: store.submissions.admit("chat", "b"), False),
        (lambda store, id: store.messages.append("chat", "note", "b"), False),
        (lambda s, id: s.conversations.append("chat", [NewEntry("b", "user", hidden=True)]), False),
    ],
)
def test_only_what_bears_on_a_history_makes_it_stale(store, open_store, change, is_stale):
    first = store.conversations.append("chat", [NewEntry("a", "user")])
    change(open_store(), id := first.entries[0].id)
    before = shown(store)
    store.audit.rebuild()
    options = {"retract": [id], "if_revision": first.revision}
    if is_stale:
        with pytest.raises(Stale):
            store.conversations.append("chat", [NewEntry("c", "user")], **options)
        assert shown(store) == before
    else:
        store.conversations.append("chat", [NewEntry("c", "user")], **options)
        assert shown(store) == [*before[1:], "c"]


@pytest.mark.parametrize(
    ("entry", "options", "error"),
    [
        (NewEntry("b"), {}, InvalidInput),
        (NewEntry("b", "user", "cat"), {}, InvalidInput),
        (NewEntry(7, "user"), {}, InvalidInput),
        (NewEntry("b", "user", repeats="me"), {}, InvalidInput),
        (NewEntry("b", "user"), {"retract": ["0" * 32]}, NotFound),
    ],
)
def test_a_bad_one_writes_nothing(store, entry, options, error):
    with pytest.raises(error):
        store.conversations.append("chat", [NewEntry("a", "user"), entry], **options)
    assert store.audit.position() == 0


def test_copies_follow_their_question_and_their_answer(store):
    sent = store.submissions.admit("chat", "Q")
    attempt = store.submissions.claim("worker")
    copies = [
        NewEntry(text, "copy", repeats=of) for text, of in (("q", "question"), ("a", "answer"))
    ]
    _, _, popped = store.conversations.append("chat", [*copies, copies[0]]).entries
    with attempt.stream() as stream:
        stream.append("A")
    attempt.complete()
    store.conversations.retract("chat", popped.id)
    store.conversations.fork("chat", "copy")
    for name in "chat", "copy":
        question, *_, answer = store.conversations.timeline(name)
        store.conversations.retract(name, question.id)
        assert shown(store, name) == ["a", "A"]
        store.conversations.retract(name, answer.id)
        assert shown(store, name) == []
        store.conversations.restore(name, question.id, answer.id)
        assert shown(store, name) == ["Q", "q", "a", "A"]
    assert {entry.submission for entry in store.conversations.timeline("chat")} == {sent.id}
    assert store.audit.verify().ok


def test_an_attempt_that_was_claimed_by_hand_and_lost_holds_no_write_up(store):
    sent = store.submissions.admit("chat", "Q")
    store.submissions.claim("worker")
    store.conversations.rewind("chat", to=sent.id)
    (entry,) = store.conversations.append(
        "chat", [NewEntry("a", "user", repeats="question")]
    ).entries
    assert (entry.submission, entry.repeats) == (None, None)


@pytest.mark.parametrize("has_copy", [False, True])
def test_the_streams_of_an_answer_go_together_if_it_has_a_copy(store, has_copy):
    sent = store.submissions.admit("chat", "Q")
    attempt = store.submissions.claim("worker")
    with attempt.stream() as first:
        first.append("A")
    with pytest.raises(Suspended):
        attempt.wait_for("go")
    store.submissions.signal(sent.id, "go", True)
    attempt = store.submissions.claim("worker")
    with attempt.stream() as second:
        second.append("B")
    store.conversations.append("chat", [NewEntry("ab", "copy", repeats="answer")] * has_copy)
    attempt.complete()
    before = shown(store)
    store.conversations.retract("chat", second.id)
    assert shown(store) == (["Q"] if has_copy else ["Q", "A"])
    store.conversations.restore("chat", second.id)
    assert shown(store) == before
