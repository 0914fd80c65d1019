"""What an erasure means to readers, writers and auditors."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ebbstore import Conflict, Erased, InvalidInput, LeaseLost, NotFound, ReadOnly
from tests.audit.history import chat, head, shown
from tests.erasure.crowd import run_and_fail
from tests.erasure.search import Secrets
from tests.plans import Probe
from tests.support import START, noise, sql

TABLES = (
    *("keys", "submissions", "streams", "timeline", "value_retention", "stream_retention"),
    *("blobs", "parts", "segments", "scrubs", "aggregates", "versions", "value_owners"),
    *("steps", "waiters", "lineage", "holds", "pins"),
)


def test_an_erased_conversation_reads_as_if_it_had_never_been(store, url):
    made = chat(store)
    store.conversations.retract("chat", made.message.id, made.reply.id, made.output.id)
    store.submissions.admit("chat", "queued")
    store.conversations.erase("chat")
    assert store.conversations.timeline("chat") == store.conversations.list() == []
    assert store.conversations.get("chat") is store.submissions.claim("w") is None
    assert store.audit.state_at("chat", 5) == store.audit.state_at("unknown", 5)
    assert store.next_due() is None
    for read, id in [
        (store.messages.get, made.message.id),
        (store.outputs.get, made.output.id),
        (store.submissions.get, made.submission.id),
        (store.streams.get, made.reply.id),
        (store.streams.read, made.reply.id),
        (store.values.read, made.message.ref),
        (store.values.read, made.output.ref),
        (store.values.open, made.submission.attachments[0]),
    ]:
        with pytest.raises(NotFound):
            read(id)
    assert [table for table in TABLES if sql(url, f"SELECT 1 FROM {table}")] == []
    assert sql(url, "SELECT last_position, event_count FROM pages") == [(head(store), 1)]
    assert sql(url, "SELECT wrapped FROM secrets WHERE token > 0") == [(bytes(60),)]


def test_nothing_of_an_erased_owner_can_be_read_or_is_left_in_a_view(store, url):
    def readable():
        return repr([*store.audit.replay(), store.conversations.list()]).encode()

    secrets = Secrets()
    name, owner, meta = secrets.text("id"), secrets.text("owner"), {"a": secrets.text("meta")}
    store.conversations.update(name, owner=owner, title=secrets.text("title"), meta=meta)
    store.conversations.pin(name, hold := secrets.text("hold"))
    run_and_fail(store, store.submissions.admit(name, "go", queue=secrets.text("queue")), secrets)
    store.conversations.fork(name, secrets.text("fork"))
    store.conversations.unpin(name, hold)
    kinds = {"owner", "title", "meta", "hold", "queue", "step", "signal", "traceback", "fork"}
    assert kinds <= secrets.found_in(readable()).keys()
    assert len(store.conversations.erase_owner(owner)) == 2
    assert secrets.found_in(readable()) == {}
    assert [table for table in TABLES if sql(url, f"SELECT 1 FROM {table}")] == []
    left = "SELECT owner_hash, details, keep_idle, erase_at FROM conversations"
    assert sql(url, left) == [(None,) * 4] * 2
    assert sql(url, "SELECT wrapped FROM secrets WHERE token > 0") == [(bytes(60),)] * 2


def test_the_receipt_says_what_went_and_the_log_only_that_something_did(store):
    made = chat(store)
    events = head(store)
    store.outputs.record("other", store.values.read(made.document.ref), tool="read")
    token, other = store.conversations.get("chat").token, shown(store, "other")
    seal = store.audit.verify().seal
    receipt = store.conversations.erase("chat")
    assert (receipt.token, receipt.position, receipt.at) == (token, head(store), START)
    assert (receipt.events, receipt.entries, receipt.chunks) == (events, 6, 3)
    assert (receipt.values, receipt.value_bytes, receipt.shared) == (4, 345_100, 1)
    kept, erasure = store.audit.replay()
    assert (kept.conversation, erasure.conversation) == ("other", None)
    assert (erasure.topic, erasure.data["token"]) == ("ebb.conversation.erased", token)
    assert shown(store, "other") == other
    assert store.audit.verify(seal).ok


def test_the_receipt_counts_a_repeated_value_once_however_long_the_conversation(store):
    store.outputs.record("other", b"shared", tool="read")
    with store.batch():
        for _ in range(150):
            store.outputs.record("chat", b"shared", tool="read")
            store.outputs.record("chat", b"its own", tool="read")
    receipt = store.conversations.erase("chat")
    assert (receipt.values, receipt.shared) == (1, 1)


def test_erasing_again_changes_nothing(store, clock):
    chat(store)
    first = store.conversations.erase("chat")
    clock.advance(days=1)
    again = store.conversations.erase("chat")
    assert (again.position, again.at, again.events) == (first.position, first.at, 0)
    assert head(store) == first.position


@pytest.mark.parametrize("written", [True, False], ids=["written", "not written yet"])
def test_no_late_write_brings_a_conversation_back(store, open_store, written):
    if written:
        store.messages.append("chat", "user", "hello", key="k")
    else:
        store.conversations.take("chat", "ada")
    open_store().conversations.erase("chat")
    for _ in ("before a rebuild", "after it"):
        for write in (
            lambda: store.messages.append("chat", "user", "hello", key="k"),
            lambda: store.outputs.record("chat", noise(50_000), tool="read"),
            lambda: store.submissions.admit("chat", "go"),
            lambda: store.streams.start("chat"),
            lambda: store.conversations.pin("chat"),
        ):
            with pytest.raises(Erased):
                write()
        store.audit.rebuild()
    assert (store.stats().conversations, store.stats().values) == (0, 0)
    assert store.audit.verify().ok


def test_a_batch_prepared_before_the_erasure_is_refused_whole(store, open_store, url):
    other = open_store()
    other.conversations.update("chat")
    with pytest.raises(Erased), store.batch():
        store.messages.append("bystander", "user", "hello")
        store.outputs.record("chat", noise(5 * 2**20), tool="read")
        other.conversations.erase("chat")
    assert store.conversations.list() == sql(url, "SELECT blob FROM parts") == []


def test_a_running_attempt_and_open_writers_are_fenced(store, open_store, url):
    store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker")
    writers = [attempt.stream(), store.streams.start("chat"), store.streams.start("chat")]
    open_store().conversations.erase("chat")
    end = head(store)
    for writer in writers[:2]:
        with pytest.raises(Erased):
            writer.append("late")
            writer.flush()
    with pytest.raises(Erased):
        writers[2].complete(noise(5000))
    for write in (
        attempt.renew,
        attempt.join,
        attempt.stream,
        lambda: attempt.record(noise(5000), tool="read"),
        lambda: attempt.append("assistant", "late"),
        attempt.requeue,
        attempt.complete,
    ):
        with pytest.raises(LeaseLost) as caught:
            write()
        assert isinstance(caught.value, Erased)
    assert head(store) == end
    assert sql(url, "SELECT 1 FROM segments") == sql(url, "SELECT 1 FROM parts") == []


def test_those_who_follow_a_stream_or_a_submission_end(store, open_store):
    id = store.submissions.admit("chat", "go").id
    writer = store.streams.start("chat")
    writer.append("hello")
    chunks, changes = store.streams.follow(writer.id), store.submissions.follow(id)
    assert (next(chunks).data, next(changes).state) == ("hello", "queued")
    with ThreadPoolExecutor() as pool:
        try:
            chunk, change = pool.submit(next, chunks), pool.submit(next, changes)
            open_store().conversations.erase("chat")
            assert isinstance(chunk.exception(60), Erased)
            assert isinstance(change.exception(60), Erased | NotFound)
        finally:
            store.close()


def test_erasing_only_if_idle_spares_a_conversation_that_woke_up(store, clock):
    for name in ("idle", "woke", "busy"):
        store.messages.append(name, "user", "hello")
    store.submissions.admit("busy", "go")
    clock.advance(days=1)
    since = clock()
    assert [found.id for found in store.conversations.list(idle_since=since)] == ["idle", "woke"]
    clock.advance(days=1)
    store.messages.append("woke", "user", "back again")
    for name in ("woke", "busy"):
        with pytest.raises(Conflict):
            store.conversations.erase(name, idle_since=since)
    store.conversations.erase("idle", idle_since=since)
    assert [found.id for found in store.conversations.list()] == ["woke", "busy"]


@pytest.mark.sqlite_only
def test_erase_is_refused_in_a_batch_and_on_a_read_only_store(store, open_store):
    store.messages.append("chat", "user", "hello")
    with pytest.raises(InvalidInput, match="batch"), store.batch():
        store.conversations.erase("chat")
    with pytest.raises(ReadOnly):
        open_store(read_only=True).conversations.erase("chat")
    assert store.conversations.get("chat").entries == 1


@pytest.mark.sqlite_only
def test_the_cost_of_an_erasure_follows_the_conversation_and_not_the_store(open_store, url):
    def cost(name):
        chat(store, name)
        return probe.watch(lambda: store.conversations.erase(name)).steps

    with Probe(url) as probe:
        store = open_store()
        chat(store, "first")
        alone = cost("alone")
        with store.batch():
            for number in range(200):
                store.outputs.record(f"c{number}", noise(20).encode(), tool="read", key="k")
                store.submissions.admit(f"c{number}", "go")
                store.conversations.abort(f"c{number}")
                store.conversations.fork("first", f"f{number}", until=number % 20)
        assert cost("in a crowd") < alone + 200


@pytest.mark.sqlite_only
def test_the_cost_of_an_erasure_does_not_follow_the_other_owners_of_its_values(open_store, url):
    def cost(name):
        with store.batch():
            for _ in range(260):
                store.messages.append(name, "user", "hello")
            store.outputs.record(name, b"a system prompt", tool="read")
        return probe.watch(lambda: store.conversations.erase(name)).steps

    with Probe(url) as probe:
        store = open_store()
        store.outputs.record("first", b"a system prompt", tool="read")
        alone = cost("alone")
        with store.batch():
            for number in range(300):
                store.outputs.record(f"c{number}", b"a system prompt", tool="read")
        assert cost("in a crowd") < alone + 300
