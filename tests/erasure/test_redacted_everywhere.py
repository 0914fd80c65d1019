"""Looks for a redacted secret wherever a host can read, and in stores of every age."""

import os
import shutil

import pytest

from ebbstore import Attachment, Conflict, Hit, InvalidInput, Store, StoreCorrupt, Suspended
from ebbstore.toolkit.withheld import is_blocked
from tests.audit.forging import events_of, put_page
from tests.erasure.keys import key_of, left
from tests.erasure.test_redact import REMOVED, SECRET, answered, told
from tests.formats.test_formats import sample
from tests.support import drain, noise


@pytest.mark.parametrize("how", ["redact", "rekey"])
def test_no_file_of_either_database_has_the_old_key(store, url, how):
    asked, _ = answered(store, SECRET + noise(9000))
    assert left(url, key := key_of(store, url, "chat")) == 1
    if how == "rekey":
        store.rekey(os.urandom(32))
    else:
        assert store.conversations.redact("chat", asked.id).pending == ()
    assert left(url, key) == 0 and store.audit.verify().ok


@pytest.mark.parametrize("vouched", [False, True], ids=["a new stub", "a changed one"])
def test_verify_reports_a_stub_that_no_redaction_vouches_for(store, vouched):
    first, _ = [store.messages.append("chat", "user", text).id for text in ("one", "pay ann")]
    store.conversations.redact("chat", first)
    events, at = events_of(store), store.conversations.timeline("chat")[not vouched].position
    token, event = events[at]
    forged = (
        event.replace(b"removed", b"altered") if vouched else event.replace(b"pay ann", b"pay eve")
    )
    forged = forged if vouched else forged.replace(b"\n{", b'\n{"stub":true,', 1)
    put_page(
        store, token, {position: each for position, (_, each) in events.items()} | {at: forged}
    )
    found = [(each.position, each.detail) for each in store.audit.verify().problems]
    assert (at, f"position {at} was altered, by no redaction") in found
    with pytest.raises(StoreCorrupt):
        store.audit.rebuild()


@pytest.mark.parametrize("about", ["question", "result"])
def test_the_errors_that_quote_it_go_too(store, about):
    asked = store.submissions.admit("chat", SECRET if about == "question" else "go")
    attempt = store.submissions.claim("worker")
    chosen = asked if about == "question" else attempt.record(SECRET, tool="read")
    store.submissions.admit("chat", "And hurry.")
    assert attempt.join()
    attempt.stream().append("So")
    try:
        raise ValueError(f"Bad key {SECRET}")
    except ValueError as error:
        attempt.fail(error)
    store.conversations.fork("chat", "copy")
    store.conversations.redact("chat", chosen.id)
    assert SECRET not in told(store) and store.audit.verify().ok
    failed = store.submissions.get(asked.id)
    assert (failed.state, failed.error, failed.traceback) == ("failed", REMOVED, None)
    (hit,) = store.conversations.search(SECRET, outputs=True)
    store.conversations.redact("copy", hit.entry.id)
    assert SECRET not in told(store, "copy")


def test_a_blocked_answer_stays_unseen_when_its_error_goes(store):
    asked = store.submissions.admit("chat", SECRET)
    attempt = store.submissions.claim("worker")
    (writer := attempt.stream()).append("Blocked words.")
    attempt.fail(f"OutputGuardrailTripwireTriggered: {SECRET}")
    store.conversations.redact("chat", asked.id)
    assert SECRET not in told(store) and is_blocked(store.streams.get(writer.id))


def test_a_follow_up_takes_its_host_s_hidden_steps_along(store):
    store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker")
    joined = store.submissions.admit("chat", SECRET)
    assert attempt.join()
    attempt.step("think", lambda: f"They added {SECRET}.", hidden=True)
    attempt.complete()
    store.conversations.redact("chat", joined.id)
    assert SECRET not in told(store) and store.conversations.timeline("chat")[0].value == "go"


def test_a_follow_up_is_refused_while_its_host_waits(store):
    store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker")
    joined = store.submissions.admit("chat", SECRET)
    assert attempt.join()
    with pytest.raises(Suspended):
        attempt.wait_for("approval")
    with pytest.raises(Conflict, match="Abort it first"):
        store.conversations.redact("chat", joined.id)


def test_past_states_and_other_stores_lose_it(store, open_store):
    asked, stream = answered(store, SECRET, SECRET, attachments=[Attachment(b"x", name=SECRET)])
    other, then = open_store(), store.audit.position()

    def read(each):
        records = each.submissions.get(asked.id), each.streams.get(stream)
        past = each.audit.state_at("chat", then), each.audit.history(asked.id)
        more = each.submissions.list(), each.conversations.get("chat"), each.streams.parts([stream])
        return repr([records, past, more, each.submissions.answer(asked.id)])

    assert SECRET in read(store) and SECRET in read(other)
    log = other.audit.follow()
    store.conversations.redact("chat", asked.id, stream)
    assert SECRET not in read(store) + read(other)
    while (event := next(log)).topic != "ebb.conversation.redacted":
        assert SECRET not in repr(event)
    assert event.data["ids"] == [asked.id, stream]


def test_a_follower_hears_of_an_answer_that_lost_its_parts(store):
    store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker")
    (writer := attempt.stream()).emit("tool_result", {"output": SECRET})
    result = attempt.record(SECRET, tool="read")
    attempt.complete()
    changes = store.conversations.follow("chat", after=store.audit.position())
    store.conversations.redact("chat", result.id)
    store.messages.append("chat", "user", "the end")
    assert {next(changes).id, next(changes).id} == {writer.id, result.id}


def test_its_objects_leave_the_bucket(open_store, tmp_path):
    store = open_store(values=(tmp_path / "bucket").as_uri())
    asked, _ = answered(store, "See this.", attachments=[Attachment(os.urandom(100_000))])
    result, kept = [store.outputs.record("chat", noise(50_000), tool="read") for _ in range(2)]
    drain(store)
    assert len([*tmp_path.glob("bucket/*/*.*")]) == 3
    assert store.conversations.redact("chat", asked.id, result.id).pending == ()
    assert len([*tmp_path.glob("bucket/*/*.*")]) == 1
    assert kept.ref.matches(store.values.read(kept.ref)) and store.audit.verify().ok


@pytest.mark.parametrize("version", [1, 2])
def test_every_entry_of_an_old_store_can_go(version, tmp_path, clock):
    clock.advance(days=16, hours=1)
    seal = sample(version).with_suffix(".seal").read_text().strip()
    with Store(shutil.copy(sample(version), tmp_path), clock=clock, scheduler=False) as store:
        assert store.conversations.search("A LINE THAT REPEATS", outputs=True)
        store.rekey(os.urandom(32))
        for each in store.conversations.list():
            store.conversations.abort(each.id)
            store.conversations.unpin(each.id)
            for entry in store.conversations.timeline(each.id, hidden=True):
                store.conversations.redact(each.id, entry.id)
            entries = store.conversations.timeline(each.id, hidden=True, full=True)
            assert {entry.value for entry in entries} <= {REMOVED}
        store.audit.rebuild()
        clock.advance(days=30)
        drain(store)
        assert store.audit.verify(seal).problems == () and store.stats().values == 0


@pytest.mark.parametrize("cursor", ["1", None, -1])
def test_a_hit_that_no_search_gave_is_refused(store, cursor):
    store.messages.append("chat", "user", "needle")
    (hit,) = store.conversations.search("needle")
    with pytest.raises(InvalidInput):
        store.conversations.search("needle", after=Hit("chat", hit.entry, "", cursor))


def test_a_batch_refuses_it_and_takes_notes_and_counts(store):
    asked = store.submissions.admit("chat", SECRET)
    attempt = store.submissions.claim("worker")
    with pytest.raises(InvalidInput, match="batch"), store.batch():
        store.conversations.redact("chat", asked.id)
    with store.batch():
        id = store.messages.append("chat", "user", "hi").id
        store.conversations.annotate("chat", id, {"rating": 1})
        attempt.count("model", input_tokens=1, output_tokens=2)
    attempt.complete()
    assert store.conversations.timeline("chat")[-1].notes == {"rating": 1}
    assert [each.calls for each in store.usage()] == [1]


@pytest.mark.parametrize(
    "line",
    [
        {"message": {"content": [{"type": "tool_use", "id": "c", "input": {"path": SECRET}}]}},
        {"type": "user", "toolUseResult": {"type": "text", "stdout": SECRET}},
        {"type": "last-prompt", "lastPrompt": SECRET},
    ],
    ids=["arguments", "result", "prompt"],
)
def test_a_search_reads_all_that_a_framework_s_message_quotes(store, line):
    store.messages.append("chat", "assistant", line, meta={"claude_agent_sdk": {"uuid": "u"}})
    assert [hit.excerpt for hit in store.conversations.search(SECRET)] == [SECRET]
