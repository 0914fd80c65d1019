"""A redaction is as final as an erasure, and leaves the rest as it was."""

import os
import sqlite3
from datetime import timedelta

import pytest

from ebbstore import Attachment, Conflict, NotFound, Pinned, Store, Suspended
from tests.erasure.search import contents
from tests.support import drain, noise, sql

REMOVED = "[This message was removed.]"
SECRET = "hunter2-" + noise(24)


def told(store, name="chat"):
    """All that the log and the values give."""
    entries = store.conversations.timeline(name, hidden=True, full=True, limit=1000)
    return repr([*store.audit.replay(name), *entries])


def answered(store, question, answer="Noted.", **options):
    asked = store.submissions.admit("chat", question, **options)
    attempt = store.submissions.claim("worker")
    (writer := attempt.stream()).append(answer)
    attempt.complete()
    return asked, writer.id


@pytest.mark.parametrize("size", [0, 50_000])
def test_it_removes_the_content_and_keeps_the_rest(store, open_store, clock, size):
    store.conversations.update("chat", owner="ann", title="Keys")
    _, kept = answered(store, "before", "An answer.")
    files = [Attachment(SECRET.encode(), name=SECRET)]
    asked, _ = answered(store, SECRET + noise(size), attachments=files, meta={"s": SECRET}, key="k")
    store.conversations.annotate("chat", asked.id, {"why": SECRET})
    other, seal = open_store(), store.audit.verify().seal
    assert SECRET in repr(other.conversations.map("chat", repr))
    changes = other.conversations.follow("chat", after=store.audit.position())

    receipt = store.conversations.redact("chat", asked.id)

    assert (receipt.entries, receipt.values, receipt.pending) == (1, 1 + bool(size), ())
    change = next(changes)
    assert (change.id, change.value, change.redacted) == (asked.id, REMOVED, True)
    for each in store, other, open_store():
        assert SECRET not in told(each) + repr(each.conversations.map("chat", repr))
        assert asked.message.sha256 not in told(each)
        values = [entry.value for entry in each.conversations.timeline("chat")]
        assert values == ["before", "An answer.", REMOVED, "Noted."]
        assert [chunk.data for chunk in each.streams.read(kept)] == ["An answer."]
    with pytest.raises(NotFound):
        store.values.read(asked.attachments[0])
    assert store.values.read(asked.message) == REMOVED and store.stats().values == 0
    assert store.submissions.admit("chat", SECRET, key="k").id == asked.id
    other.messages.append("chat", "user", "after")
    store.audit.rebuild()
    clock.advance(days=8)
    drain(store)
    found = store.audit.verify(seal=seal)
    assert (found.problems, found.redacted) == ((), 2)
    assert store.conversations.get("chat").title == "Keys"


def test_an_answer_goes_with_its_chunks_and_a_second_redaction_verifies(store, tmp_path):
    asked, stream = answered(store, "Say it.", SECRET)
    store.conversations.fork("chat", "copy")
    receipt = store.conversations.redact("chat", stream)
    assert (receipt.chunks, receipt.forks) == (1, ("copy",))
    store.conversations.redact("chat", asked.id, stream)
    ((_, parts),) = store.streams.parts([stream])
    assert [part.data for part in parts] == [REMOVED] and SECRET not in told(store)
    store.conversations.fork("chat", "later")
    assert all(entry.redacted for entry in store.conversations.timeline("later"))
    store.backup(tmp_path / "backup.db")
    store.conversations.erase("chat")
    assert store.audit.verify().ok and SECRET in told(store, "copy")


def test_a_retry_s_copies_go_too_and_it_cannot_be_retried_again(store):
    last = first = store.submissions.admit("chat", SECRET)
    for _ in range(2):
        attempt = store.submissions.claim("worker")
        attempt.step("think", lambda: f"They said {SECRET}.", hidden=True)
        attempt.fail("no luck")
        last = store.submissions.retry(last.id)
    store.submissions.abort(last.id)
    store.conversations.redact("chat", first.id)
    assert SECRET not in told(store) and store.audit.verify().ok
    with pytest.raises(Conflict, match="redacted"):
        store.submissions.retry(last.id)


def test_a_value_that_another_entry_has_stays_there(store):
    large = noise(9000)
    first, second = [store.outputs.record(name, large, tool="read") for name in ("chat", "other")]
    assert store.conversations.redact("chat", first.id).shared == 1
    assert store.values.read(second.ref) == large and store.audit.verify().ok


def test_it_is_refused_while_the_content_is_needed(store):
    old, _ = answered(store, SECRET)
    asked = store.submissions.admit("chat", "next")
    attempt = store.submissions.claim("worker")
    with pytest.raises(Conflict, match="Abort it first"):
        store.conversations.redact("chat", old.id)
    with pytest.raises(Suspended):
        attempt.sleep("nap", timedelta(hours=1))
    with pytest.raises(Conflict, match="Abort it first"):
        store.conversations.redact("chat", asked.id)
    with pytest.raises(NotFound):
        store.conversations.redact("other", old.id)
    store.conversations.pin("chat")
    with pytest.raises(Pinned):
        store.conversations.redact("chat", old.id)
    assert SECRET in told(store)
    store.conversations.unpin("chat")
    store.conversations.redact("chat", old.id)
    assert SECRET not in told(store)


def test_an_open_stream_goes_on_under_the_new_key(store, open_store):
    said = store.messages.append("chat", "user", SECRET)
    with open_store().streams.start("chat") as writer:
        writer.append("one"), writer.flush()
        store.conversations.redact("chat", said.id)
        writer.append(" two")
    assert store.conversations.timeline("chat")[-1].value == "one two"
    assert open_store().audit.verify().ok


@pytest.mark.sqlite_only
@pytest.mark.parametrize("how", ["redact", "rekey"])
def test_the_old_key_is_in_no_file(url, tmp_path, how):
    with Store(url) as store:
        asked, _ = answered(store, SECRET)
        ((wrapped,),) = sql(url, "SELECT wrapped FROM secrets WHERE token = 1")
        pages = [data for (data,) in sql(url, "SELECT data FROM pages")]
        assert wrapped in contents(tmp_path)
        store.rekey(os.urandom(32)) if how == "rekey" else store.conversations.redact(
            "chat", asked.id
        )
        assert wrapped not in contents(tmp_path)
        assert not {*pages} & {data for (data,) in sql(url, "SELECT data FROM pages")}


@pytest.mark.sqlite_only
def test_an_old_copy_s_keys_open_nothing_that_is_written_after_a_rekey(url, tmp_path):
    with Store(url) as store:
        store.messages.append("chat", "user", "before")
        seal = store.audit.verify().seal
        store.backup(tmp_path / "old.db")
        store.rekey(os.urandom(32)), store.rekey(None)
        store.messages.append("chat", "user", SECRET)
        assert store.audit.verify(seal=seal).ok
    ((old,),) = sql(str(tmp_path / "old.db"), "SELECT wrapped FROM secrets WHERE token = 1")
    with sqlite3.connect(url) as raw:
        raw.execute("UPDATE secrets SET wrapped = ? WHERE token = 1", (old,))
    raw.close()
    with Store(url) as store, pytest.raises(Exception, match="damaged"):
        store.conversations.timeline("chat")


def test_a_rekey_that_is_cut_short_is_finished_by_a_tick(store, open_store, url):
    with store.batch():
        for number in range(300):
            store.messages.append(f"chat {number}", "user", "hi")

    def nonces():
        return {bytes(nonce) for (nonce,) in sql(url, "SELECT nonce FROM pages")}

    def interrupt(stage, done, total):
        if stage == "conversations" and done > 1:
            raise KeyboardInterrupt

    before, key = nonces(), os.urandom(32)
    with pytest.raises(KeyboardInterrupt):
        store.rekey(key, progress=interrupt)
    assert 0 < len(before & nonces()) < 300
    drain(reopened := open_store(key=key))
    assert not before & nonces() and reopened.audit.verify().ok
