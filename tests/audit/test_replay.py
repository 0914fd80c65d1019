"""replay, follow and state_at."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from ebbstore import InvalidInput
from tests.audit.history import chat, head
from tests.plans import Probe
from tests.support import START, drain, output_of


def say(store, count, name="chat"):
    with store.batch():
        for number in range(count):
            store.messages.append(name, "user", str(number))


def test_replay_gives_every_event_in_order_as_plain_json(store):
    made = chat(store)
    log = list(store.audit.replay())
    assert [entry.position for entry in log] == list(range(1, head(store) + 1))
    assert all(json.loads(json.dumps(entry.data)) == entry.data for entry in log)
    first = log[0]
    assert (first.conversation, first.topic, first.at) == ("chat", "ebb.message.appended", START)
    assert (first.data["id"], first.data["meta"]) == (made.message.id, {"lang": "en"})
    assert first.data["ref"]["preview"] == "hello"
    assert log[1].data["ref"]["sha256"] == made.output.ref.sha256


def test_replay_takes_one_conversation_and_a_range_across_pages(store):
    say(store, 300, "a")
    say(store, 5, "b")
    say(store, 5, "a")

    def positions(*args, **options):
        return [entry.position for entry in store.audit.replay(*args, **options)]

    assert positions("a") == [*range(1, 301), *range(306, 311)]
    assert positions("a", after=298, until=307) == [299, 300, 306, 307]
    assert positions(after=next(store.audit.replay("b")), until=303) == [302, 303]
    assert positions("unknown") == positions(after=310) == positions(until=0) == []


def test_an_unknown_conversation_is_empty_after_the_first_one_is_erased(store):
    for name in "ab":
        say(store, 1, name)
        store.conversations.erase(name)
        assert list(store.audit.replay("unknown")) == []


@pytest.mark.sqlite_only
def test_replay_ends_although_the_log_grows_while_it_is_read(store):
    say(store, 3)
    seen = [store.messages.append("chat", "user", "more") for _ in islice(store.audit.replay(), 9)]
    assert len(seen) == 3


def test_the_past_is_the_same_before_and_after_values_expire(store, clock):
    chat(store)
    end = head(store)

    def past():
        states = [store.audit.state_at("chat", position) for position in range(end + 1)]
        return list(store.audit.replay(until=end)), states

    before = past()
    clock.advance(days=8)
    assert past() == before
    assert drain(store) == (3, 2)
    assert past() == before


def test_state_at_gives_the_records_that_get_gave_then(store):
    id = store.submissions.admit("chat", "go").id
    seen = {}

    def note():
        seen[head(store)] = store.submissions.get(id)

    note()
    attempt = store.submissions.claim("worker")
    note()
    attempt.requeue()
    note()
    attempt = store.submissions.claim("worker")
    attempt.stream()
    note()
    attempt.fail("broke")
    note()
    assert [s.state for s in seen.values()] == ["queued", "running", "queued", "running", "failed"]
    assert {at: store.audit.state_at("chat", at).submissions[0] for at in seen} == seen
    assert store.audit.state_at("chat", 0).submissions == ()


def test_state_at_knows_what_was_retracted_expired_and_pinned(store, clock):
    made = chat(store)
    chat(store, "other")
    before = store.audit.state_at("chat", head(store))
    assert (before.messages, before.outputs) == ((made.message,), (made.output, made.document))
    assert (before.submissions, before.streams) == ((made.submission,), (made.reply, made.broken))
    assert (before.retracted, before.expired, before.pinned) == (set(), set(), False)
    clock.advance(days=8)
    drain(store)
    store.conversations.retract("chat", made.message.id)
    store.conversations.pin("chat")
    store.conversations.unpin("chat")
    after = store.audit.state_at("chat", head(store) - 1)
    gone = (made.output.ref, made.broken.message, *made.submission.attachments)
    assert (after.retracted, after.expired) == ({made.message.id}, {ref.id for ref in gone})
    assert after.pinned
    assert not store.audit.state_at("chat", head(store)).pinned


def test_a_read_only_store_shows_the_past_and_expires_nothing(store, open_store, clock):
    chat(store)
    clock.advance(days=8)
    stats, log = store.stats(), list(store.audit.replay())
    reader = open_store(read_only=True, scheduler=True)
    assert list(reader.audit.replay()) == list(islice(reader.audit.follow(), len(log))) == log
    assert reader.audit.state_at("chat", len(log)) == store.audit.state_at("chat", len(log))
    assert reader.audit.verify().ok
    assert (store.stats().events, store.stats().values) == (stats.events, stats.values)


@pytest.mark.sqlite_only
def test_looking_back_writes_nothing_and_loads_no_sidecar(open_store, url):
    with open_store() as store:  # closed, so that no late flush of its streams is counted
        chat(store)
    with Probe(url) as probe:
        store = open_store()
        end = head(store)
        for look in (
            lambda: list(store.audit.replay()),
            lambda: list(store.audit.replay("chat")),
            lambda: list(islice(store.audit.follow(), end)),
            lambda: store.audit.state_at("chat", end),
        ):
            work = probe.watch(look)
            indexes = {"conversations", "names", "timeline", "aggregates", "versions"}
            assert work.tables - indexes == {"events", "pages", "secrets"}
            assert not [s for s in work.statements if s.startswith(("INSERT", "UPDATE", "DELETE"))]


def test_follow_goes_on_with_what_another_process_writes(store, url):
    say(store, 2)
    log = store.audit.follow(after=1)
    assert next(log).position == 2
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(next, log)
        code = """
            import sys, ebbstore
            with ebbstore.Store(sys.argv[1], scheduler=False) as store:
                store.messages.append("chat", "user", "from afar")
        """
        try:
            output_of(code, url)
            assert waiting.result(60).data["ref"]["preview"] == "from afar"
            waiting = pool.submit(list, log)
        finally:
            store.close()
        assert waiting.result(60) == []


def test_a_follower_skips_nothing_while_several_stores_write_at_once(store, open_store):
    def write(number):
        writer = open_store()
        for _ in range(25):
            say(writer, number + 1, f"chat {number}")

    with ThreadPoolExecutor(5) as pool:
        try:
            followed = pool.submit(lambda: [e.position for e in islice(store.audit.follow(), 250)])
            list(pool.map(write, range(4)))
            assert followed.result(60) == list(range(1, 251))
        finally:
            store.close()


@pytest.mark.sqlite_only
@pytest.mark.parametrize("position", [-1, "3", 1.5, True])
def test_a_bad_position_is_refused(store, position):
    for call in (
        lambda: list(store.audit.replay(after=position)),
        lambda: list(store.audit.replay(until=position)),
        lambda: store.audit.state_at("chat", position),
    ):
        with pytest.raises(InvalidInput):
            call()


def test_the_pages_of_a_past_state_add_up_to_the_whole(store, clock):
    chat(store)
    clock.advance(days=8)
    drain(store)
    whole = store.audit.state_at("chat", head(store))
    pages = [store.audit.state_at("chat", head(store), limit=2)]
    while after := pages[-1].more_after:
        pages.append(store.audit.state_at("chat", head(store), after=after, limit=2))
    assert len(pages) > 2 and whole.expired and whole.more_after is None
    for kind in ("submissions", "messages", "outputs", "streams"):
        assert sum((getattr(page, kind) for page in pages), ()) == getattr(whole, kind)
    for ids in ("expired", "retracted"):
        assert {id for page in pages for id in getattr(page, ids)} == getattr(whole, ids)
