"""redact, usage and grep --chats, and notes in an export."""

import io

import pytest

from ebbstore import Store
from ebbstore.importers import import_file

pytestmark = pytest.mark.sqlite_only


def test_a_chat_that_0_2_0_imported_loses_its_steps_to_a_redaction(store):
    said = store.messages.append("chat", "user", "Hunter2", meta={"imported_from": "submission"})
    store.outputs.record("chat", "I saw Hunter2", tool="look", meta={"imported_from": "step"})
    store.conversations.redact("chat", said.id)
    assert [entry.redacted for entry in store.conversations.timeline("chat")] == [True, True]


def test_grep_gives_the_ids_that_redact_takes(store, url, cli, monkeypatch):
    store.conversations.update("chat", owner="ann")
    said = store.messages.append("chat", "user", "My key is \x1b[2J[red]Hunter2")
    store.conversations.fork("chat", "copy")
    found = cli("grep", url, "HUNTER2", "chat", "--chats")
    assert found.out.split()[:2] == ["chat", said.id]
    assert "\x1b" not in found.out and "[red]Hunter2" in found.out
    assert cli("grep", url, "hunter2", "--chats", "--owner", "bob").status == 1

    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    assert cli("redact", url, "chat", said.id).status == 1
    assert len(store.conversations.search("hunter2")) == 2
    done = cli("redact", url, "chat", said.id, "--yes")
    assert done.status == 0 and "1 entry" in done.out and "Its fork copy" in done.out
    (hit,) = cli("grep", url, "hunter2", "--chats", "--json").records
    (receipt,) = cli("redact", url, hit["conversation"], hit["id"], "--yes", "--json").records
    assert (receipt["conversation"], receipt["entries"]) == ("copy", 1)
    assert cli("grep", url, "hunter2", "--chats").status == 1 and cli("verify", url).status == 0


def test_redact_says_why_it_cannot(store, url, cli):
    id = store.messages.append("chat", "user", "hello").id
    store.conversations.pin("chat")
    assert "pinned" in cli("redact", url, "chat", id, "--yes").error
    assert "nowhere" in cli("redact", url, "nowhere", id, "--yes").error
    for wrong in "0" * 32, "no id":
        assert wrong in cli("redact", url, "chat", wrong, "--yes").error
    assert store.conversations.timeline("chat")[0].value == "hello"


def test_usage_sums_by_model_for_an_owner_a_chat_or_a_period(store, url, cli, clock):
    def calls(*options):
        return [each["calls"] for each in cli("usage", url, "--json", *options).records]

    assert "No calls" in cli("usage", url).err
    for name, owner in ("a", "ann"), ("b", "ann"), ("c", "bob"):
        store.conversations.update(name, owner=owner)
        store.submissions.admit(name, "go")
        attempt = store.submissions.claim("worker")
        attempt.count("[big]", input_tokens=1000, output_tokens=5, cached_tokens=10)
        attempt.complete()
        clock.advance(days=3)
    store.conversations.erase("a")
    assert cli("usage", url).out == "[big]: 3 calls, 3,000 tokens in (30 cached), 15 out\n"
    assert calls("--owner", "ann") == calls("--last", "6d") == [2]
    assert calls("b") == [1] and calls("--owner", "eve") == []
    assert "nowhere" in cli("usage", url, "nowhere").error


def test_an_export_keeps_notes_and_no_redacted_text(store, url, cli, tmp_path):
    asked = store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker")
    (answer := attempt.stream()).append("Gone.")
    attempt.complete()
    secret = store.messages.append("chat", "user", "Hunter2")
    for each, notes in (asked, {}), (answer, {"rating": 1}), (secret, {"why": "Hunter2"}):
        store.conversations.annotate("chat", each.id, notes)
    store.conversations.redact("chat", secret.id)
    file = tmp_path / "chat.jsonl"
    assert cli("export", url, "chat", "-o", file).status == 0
    assert "Hunter2" not in file.read_text()
    with Store(tmp_path / "new.db") as new:
        for _ in range(2):
            import_file(new, file)
        entries = new.conversations.timeline("chat")
    assert [entry.notes for entry in entries] == [{}, {"rating": 1}, None]
    assert [entry.value for entry in entries] == ["go", "Gone.", "[This message was removed.]"]
