"""A fork shares its source's values, and nothing else."""

import json
import signal
from datetime import timedelta

import pytest

from ebbstore import Conflict, Erased, NotFound, StoreCorrupt, StreamExpired, ValueExpired
from tests.audit.history import chat, head, shown
from tests.plans import Probe
from tests.support import drain, noise, python, sql


def values(store, name):
    return [entry.value for entry in store.conversations.timeline(name, full=True)]


def test_a_fork_shows_the_same_history_and_stores_no_value_again(store, clock):
    made = chat(store)
    stats = store.stats()
    clock.advance(minutes=1)
    store.conversations.fork("chat", "copy")
    store.conversations.fork("copy", "copy of the copy")
    assert shown(store, "copy") == shown(store, "copy of the copy") == shown(store, "chat")
    assert (store.stats().values, store.stats().stored_bytes) == (stats.values, stats.stored_bytes)
    state = store.audit.state_at("copy", head(store))
    (submission,), (reply, broken) = state.submissions, state.streams
    assert submission == store.submissions.get(submission.id)
    assert (submission.state, submission.attempts) == ("completed", 2)
    assert submission.stream_id == reply.id != made.reply.id
    assert (broken.state, broken.error) == ("failed", made.broken.error)
    assert made.submission.attachments[0].matches(store.values.read(submission.attachments[0]))
    with pytest.raises(StreamExpired):
        store.streams.read(reply.id)
    assert store.submissions.claim("worker") is None
    assert store.audit.verify().ok


@pytest.mark.sqlite_only
def test_a_fork_loads_no_value(open_store, url):
    with open_store() as writer:  # whose caches hold values, and whose last flush may come late
        chat(writer)
    with Probe(url) as probe:
        store = open_store()
        work = probe.watch(lambda: store.conversations.fork("chat", "copy"))
    assert "events" in work.tables
    assert not work.tables & {"parts", "segments"}


def test_a_fork_ends_at_a_position_and_the_two_then_go_their_own_ways(store):
    for text in "abc":
        store.messages.append("chat", "user", text, key=text)
    store.conversations.fork("chat", "copy", until=store.conversations.timeline("chat")[1].position)
    store.messages.append("copy", "user", "x", key="a")
    store.messages.append("chat", "user", "d")
    assert (values(store, "chat"), values(store, "copy")) == (list("abcd"), list("abx"))


def test_unsettled_work_and_retracted_entries_are_left_out(store):
    store.messages.append("chat", "user", "kept")
    store.conversations.retract("chat", store.messages.append("chat", "user", "hidden").id)
    store.streams.start("chat").append("live")
    store.submissions.admit("chat", "running")
    attempt = store.submissions.claim("worker")
    attempt.record("of the attempt", tool="read")
    attempt.append("assistant", "also of the attempt")
    store.submissions.admit("chat", "queued")
    store.messages.append("chat", "user", "later")
    store.conversations.fork("chat", "copy")
    assert values(store, "copy") == ["kept", "later"]
    assert store.conversations.get("copy").unsettled == 0


def test_joined_submissions_point_at_their_host_in_the_copy(store):
    store.submissions.admit("chat", "first")
    attempt = store.submissions.claim("worker")
    store.submissions.admit("chat", "second")
    attempt.join()
    attempt.fail("broke")
    store.conversations.fork("chat", "copy")
    host, guest = (store.submissions.get(e.id) for e in store.conversations.timeline("copy"))
    assert (guest.joined_to, guest.state, guest.error) == (host.id, "failed", "broke")


def interrupted_stream(store):
    store.submissions.admit("chat", "go", max_attempts=1)
    writer = store.submissions.claim("worker").stream()
    writer.append("half a rep")
    writer.flush()


def test_an_interrupted_stream_is_copied_with_its_partial_text(store, clock):
    interrupted_stream(store)
    clock.advance(minutes=1)
    store.submissions.reconcile()
    store.conversations.fork("chat", "copy")
    assert values(store, "copy") == ["go", "half a rep"]


def test_a_stream_interrupted_just_before_the_fork_commits_keeps_its_text(store, open_store, clock):
    interrupted_stream(store)
    clock.advance(minutes=1)
    other = open_store()
    try:
        with store.batch():
            store.conversations.fork("chat", "copy")
            other.submissions.reconcile()
    except Conflict:
        store.conversations.fork("chat", "copy")
    assert values(store, "copy") == ["go", "half a rep"]


def test_a_copy_keeps_the_original_deadlines(store, clock):
    chat(store)
    clock.advance(days=6)  # the attachment is past its deadline, with no tick yet
    store.conversations.fork("chat", "copy")
    (submission,) = store.audit.state_at("copy", head(store)).submissions
    with pytest.raises(ValueExpired):
        store.values.read(submission.attachments[0])
    assert None not in values(store, "copy")
    clock.advance(days=1)
    drain(store)
    assert [entry.expired for entry in store.conversations.timeline("copy")].count(True) == 2
    assert store.stats().values == 2
    store.conversations.fork("chat", "late copy")
    assert shown(store, "late copy") == shown(store, "copy") == shown(store, "chat")
    assert store.next_due() is None
    assert store.audit.verify().ok


def test_a_pin_on_the_copy_holds_the_values_for_the_copy_alone(store, clock):
    store.outputs.record("chat", text := noise(40_000), tool="read", keep=timedelta(hours=1))
    store.conversations.fork("chat", "copy")
    store.conversations.pin("copy")
    clock.advance(hours=2)
    drain(store)
    assert (values(store, "chat"), values(store, "copy")) == ([None], [text])


def test_the_source_must_exist_and_the_target_must_be_new(store):
    for name in ("chat", "taken", "erased"):
        store.messages.append(name, "user", "hello")
    store.conversations.erase("erased")
    end = head(store)
    for source, target, error in [
        ("chat", "taken", Conflict),
        ("chat", "chat", Conflict),
        ("chat", "erased", Erased),
        ("erased", "new", Erased),
        ("unknown", "new", NotFound),
    ]:
        with pytest.raises(error):
            store.conversations.fork(source, target)
    assert head(store) == end


def test_a_fork_that_fails_halfway_leaves_no_target(store, open_store, url):
    chat(store)
    end = head(store)
    sql(url, "UPDATE pages SET data = nonce WHERE last_position = 3")
    store = open_store()  # the first remembers the page
    with pytest.raises(StoreCorrupt):
        store.conversations.fork("chat", "copy")
    assert (store.conversations.get("copy"), head(store)) == (None, end)


def test_a_long_fork_shows_progress_and_leaves_no_target_if_killed(store, url):
    with store.batch():
        for number in range(300):
            store.messages.append("chat", "user", str(number))
    code = """
        import os, signal, sys, ebbstore
        def die(stage, done, total):
            if done:
                os.kill(os.getpid(), signal.SIGKILL)
        store = ebbstore.Store(sys.argv[1], scheduler=False)
        store.conversations.fork("chat", "copy", progress=die)
    """
    with python(code, url) as process:
        assert process.wait() == -signal.SIGKILL
    assert store.conversations.get("copy") is None
    store.conversations.fork("chat", "copy")
    assert shown(store, "copy") == shown(store, "chat")


@pytest.mark.parametrize(("erased", "kept"), [("chat", "copy"), ("copy", "chat")])
def test_erasing_one_side_leaves_the_other_whole_also_after_a_rebuild(store, erased, kept):
    chat(store)
    store.conversations.fork("chat", "copy")
    before = shown(store, kept)
    receipt = store.conversations.erase(erased)
    assert (receipt.values, receipt.shared) == (0, 5)
    assert shown(store, kept) == before
    store.audit.rebuild()
    assert shown(store, kept) == before
    assert store.audit.verify().ok
    assert store.conversations.erase(kept).values == 5


@pytest.mark.sqlite_only
def test_the_events_of_a_fork_hold_no_id_or_key_of_its_source(store):
    chat(store, "the source")
    store.conversations.fork("the source", "copy")
    copy = json.dumps([entry.data for entry in store.audit.replay("copy")])
    named = {
        entry.data.get(field)
        for entry in store.audit.replay("the source")
        for field in ("id", "key")
    }
    assert [name for name in {"the source", *named} - {None} if name in copy] == []
