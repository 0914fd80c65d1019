"""Finding a text in what was said, and putting notes on it."""

import pytest

from ebbstore import NotFound
from tests.support import noise


def found(store, text, **options):
    return [hit.entry.id for hit in store.conversations.search(text, **options)]


def test_it_finds_an_owner_s_questions_answers_and_messages_newest_first(store):
    for name, owner in ("a", "ann"), ("b", "ann"), ("c", "bob"):
        store.conversations.update(name, owner=owner, title="needle")
    asked = store.submissions.admit("a", "A Needle, and a needle", meta={"x": "pin"})
    attempt = store.submissions.claim("worker")
    (writer := attempt.stream()).append("NEEDLE")
    said = store.messages.append("b", "user", noise(9000) + "needle" + noise(9000))
    result = attempt.record({"rows": [{"cell": "needle"}]}, tool="read")
    attempt.complete()
    others = store.messages.append("c", "user", "needle")

    ids = [writer.id, said.id, asked.id]
    assert found(store, "needle", owner="ann") == ids
    assert found(store, "needle") == [others.id, *ids]
    assert found(store, "needle", conversation="a", outputs=True) == [
        writer.id,
        result.id,
        asked.id,
    ]
    assert found(store, "pin") == found(store, "cell", outputs=True) == []
    assert found(store, "needle", owner="bob", conversation="a") == []
    hits, last = [], None
    while page := store.conversations.search("needle", owner="ann", after=last, limit=1):
        hits, last = hits + page, page[-1]
    assert [(hit.conversation, hit.entry.id) for hit in hits] == [*zip("aba", ids, strict=True)]
    assert hits[1].excerpt[81:87] == "needle" and hits[1].excerpt[0] == hits[1].excerpt[-1] == "…"


@pytest.mark.parametrize("text", ['say "hi"\n', "ПРИВЕТ", "Größe", "100%_.*", "c:\\dir", "🙂"])
def test_any_text_is_found_as_it_is_in_text_and_in_json(store, text):
    store.messages.append("chat", "user", "something else")
    ids = [
        store.messages.append("chat", "user", each).id for each in (f"a {text} b", [{"k": text}])
    ]
    assert found(store, text.lower()) == ids[::-1]


def test_it_skips_what_is_hidden_expired_redacted_or_erased(store, clock):
    hidden, redacted, kept = [store.messages.append("chat", "user", "needle").id for _ in range(3)]
    store.outputs.record("chat", "needle" + noise(40_000), tool="read")
    store.messages.append("chat", "user", b"needle")
    store.messages.append("gone", "user", "needle")
    store.conversations.retract("chat", hidden)
    store.conversations.redact("chat", redacted)
    store.conversations.erase("gone")
    assert len(found(store, "needle", outputs=True)) == 2
    clock.advance(days=8)
    assert found(store, "needle", outputs=True) == [kept] and found(store, "removed") == []


def test_the_latest_notes_win_and_are_no_activity(store, clock):
    id = store.messages.append("chat", "assistant", "Hi").id
    before = store.conversations.get("chat")
    changes = store.conversations.follow("chat", after=store.audit.position())

    def notes(entry):
        return entry.notes

    assert store.conversations.map("chat", notes) == [None]
    for each in {"rating": 1}, {"rating": -1}, None:
        clock.advance(hours=1)
        store.conversations.annotate("chat", id, each)
        assert next(changes).notes == each and store.conversations.map("chat", notes) == [each]
    assert store.conversations.get("chat") == before and store.audit.verify().ok
    with pytest.raises(NotFound):
        store.conversations.annotate("other", id, {})
