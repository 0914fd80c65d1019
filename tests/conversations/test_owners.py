import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from ebbstore import Conflict, Erased, InvalidInput, Pinned, StoreCorrupt
from tests.conversations.support import names
from tests.plans import Probe
from tests.runs.support import claim, start
from tests.support import drain, python, sql


def own(store, owner, *conversations):
    with store.batch():
        for name in conversations:
            store.conversations.update(name, owner=owner)
            store.messages.append(name, "user", "hello")


def details(store, name="chat"):
    found = store.conversations.get(name)
    return found.owner, found.title, found.meta


def test_each_detail_is_set_kept_and_removed_by_itself(store):
    store.conversations.update("chat", owner="ada")
    assert (details(store), store.conversations.get("chat").entries) == (("ada", None, None), 0)
    store.conversations.update("chat", title="Tides", meta={"n": 1})
    before = store.stats().events
    store.conversations.update("chat", title="Tides")
    with pytest.raises(KeyError), store.batch():
        store.conversations.update("chat", title="Lost")
        raise KeyError
    assert (details(store), store.stats().events) == (("ada", "Tides", {"n": 1}), before)
    store.conversations.update("chat", owner=None, meta={"n": True})
    store.audit.rebuild()
    assert repr(details(store)) == repr((None, "Tides", {"n": True}))
    assert store.conversations.list(owner="ada") == []


def test_an_owners_chats_come_in_either_order_and_in_pages(store, clock):
    own(store, "ada", "a", "b", "c")
    own(store, "bob", "d")
    clock.advance(minutes=1)
    store.messages.append("a", "user", "again")
    clock.advance(minutes=1)
    store.conversations.update("b", title="Renaming is no activity")
    for options, expected in [
        ({"owner": "ada"}, "abc"),
        ({"owner": "ada", "order": "recent"}, "acb"),
        ({"order": "recent"}, "adcb"),
        ({"owner": "ada", "idle_since": clock()}, "bca"),
        ({"owner": "nobody", "order": "recent"}, ""),
    ]:
        found = [None]
        while page := store.conversations.list(**options, after=found[-1], limit=2):
            found += page
        assert names(found[1:]) == list(expected)


@pytest.mark.sqlite_only
def test_an_owners_page_is_one_query_that_steps_over_nobody(open_store, url):
    own(writer := open_store(), "ada", *"abc")
    with Probe(url) as probe:
        store = open_store()

        def page():
            return store.conversations.list(owner="ada", order="recent", limit=3)

        page()
        alone = probe.watch(page)
        own(writer, "ada", *map(str, range(100)))
        own(writer, "bob", *map(str, range(100, 400)))
        crowded = probe.watch(page)
    assert crowded.steps < 1.2 * alone.steps
    assert len([each for each in crowded.statements if each.startswith("SELECT")]) == 1


@pytest.mark.parametrize("owned", ["from the start", "afterwards"])
def test_erasing_an_owner_takes_their_forks_and_sub_agents_too(store, owned):
    if owned == "from the start":
        store.conversations.update("chat", owner="ada")
    own(store, "bob", "shared helper")
    attempt = start(store)
    attempt.spawn("first", "helper", "help")
    claim(store).spawn("second", "deeper", "help")
    attempt.spawn("third", "shared helper", "help")
    attempt.complete()
    store.conversations.fork("chat", "copy")
    store.conversations.fork("copy", "given away")
    store.conversations.update("given away", owner="bob")
    store.conversations.update("chat", owner="ada")
    theirs = store.conversations.list(owner="ada")
    assert [(c.id, c.spawned) for c in theirs] == [
        ("chat", False),
        ("helper", True),
        ("deeper", True),
        ("copy", False),
    ]
    receipts = store.conversations.erase_owner("ada")
    assert sorted(receipt.forks for receipt in receipts) == [
        (),
        (),
        ("given away",),
        ("given away",),
    ]
    assert names(store.conversations.list()) == ["shared helper", "given away"]
    assert store.conversations.erase_owner("ada") == []


def test_a_receipt_names_the_forks_that_still_hold_a_copy(store):
    store.messages.append("chat", "user", "secret")
    for source, target in [("chat", "copy"), ("copy", "copy of the copy"), ("chat", "other")]:
        store.conversations.fork(source, target)
    assert store.conversations.erase("copy").forks == ("copy of the copy",)
    store.audit.rebuild()
    assert store.conversations.erase("chat").forks == ("copy of the copy", "other")
    assert store.conversations.erase("other").forks == ()
    assert store.conversations.erase("chat").forks == ("copy of the copy",)


def test_one_pin_refuses_it_before_it_starts(store):
    own(store, "ada", "a", "b", "c")
    store.conversations.pin("c", "case 7")
    before = store.stats().events
    with pytest.raises(Pinned, match="'c'"):
        store.conversations.erase_owner("ada")
    assert store.stats().events == before


@pytest.mark.parametrize("finisher", ["opening", "tick", "another call"])
def test_a_crash_halfway_is_finished(open_store, url, finisher):
    own(store := open_store(), "ada", "a", "b", "c")
    start(store, "c")
    code = """
        import os, signal, sys
        from ebbstore import Store
        from tests.support import Clock
        die = lambda stage, done, total: done == 1 and os.kill(os.getpid(), signal.SIGKILL)
        store = Store(sys.argv[1], clock=Clock(), scheduler=False)
        store.conversations.erase_owner("ada", progress=die)
    """
    with python(code, url) as process:
        assert process.wait() == -signal.SIGKILL
    assert names(store.conversations.list()) == ["b", "c"]
    with pytest.raises(Erased):
        store.conversations.pin("b")
    with pytest.raises(Erased):
        store.conversations.fork("b", "escape")
    if finisher == "another call":
        assert len(store.conversations.erase_owner("ada")) == 2
    else:
        open_store() if finisher == "opening" else drain(store)
    assert (store.conversations.list(), sql(url, "SELECT * FROM scrubs")) == ([], [])
    assert store.audit.verify().ok


def test_nobody_is_erased_for_an_owner_on_the_views_word_alone(open_store, url):
    own(store := open_store(), "ada", "a")
    own(store, "bob", "b")
    sql(
        url,
        "UPDATE conversations"
        " SET owner_hash = (SELECT owner_hash FROM conversations WHERE token = 1)",
    )
    with pytest.raises(StoreCorrupt):
        store.conversations.erase_owner("ada")
    assert names(store.conversations.list()) == ["a", "b"]


def test_a_chat_that_changes_hands_takes_its_sub_agents_along_and_leaves_its_forks(store):
    store.conversations.update("chat", owner="ada")
    start(store).spawn("helper", "helper", "help")
    store.conversations.fork("chat", "copy")
    store.conversations.update("chat", owner="bob")
    assert names(store.conversations.list(owner="bob")) == ["chat", "helper"]
    assert names(store.conversations.list(owner="ada")) == ["copy"]


def test_a_sub_agent_follows_its_parent_through_a_time_without_an_owner(store):
    store.conversations.update("chat", owner="ada")
    start(store).spawn("helper", "helper", "help")
    store.conversations.fork("chat", "copy")
    store.conversations.update("chat", owner=None)
    store.conversations.update("chat", owner="bob")
    assert len(store.conversations.erase_owner("bob")) == 2
    assert [(c.id, c.owner) for c in store.conversations.list()] == [("copy", "ada")]


def test_a_chat_whose_entries_are_all_hidden_is_not_taken_for_a_sub_agents(store):
    store.conversations.rewind("other", to=store.submissions.admit("other", "oops").id)
    store.conversations.update("chat", owner="ada")
    start(store).spawn("ask", "other", "help")
    store.conversations.erase_owner("ada")
    assert [(c.id, c.spawned) for c in store.conversations.list()] == [("other", False)]


def test_nothing_escapes_from_an_owner_who_is_halfway_erased(open_store):
    own(store := open_store(), "ada", "a", "b")
    attempt, other, refused = start(open_store(), "b"), open_store(), []

    def batch():
        with other.batch():
            other.messages.append("new", "user", "part of it")
            other.conversations.update("b", owner="bob")

    def escape(stage, done, total):
        spawn, fork = attempt.spawn, other.conversations.fork
        for way in (batch, lambda: spawn("s", "helper", "secret"), lambda: fork("b", "copy")):
            if (stage, done) == ("erasing", 1):
                with pytest.raises(Erased):
                    way()
                refused.append(way)

    store.conversations.erase_owner("ada", progress=escape)
    assert (len(refused), store.conversations.list()) == (3, [])


def test_receipts_count_what_another_process_got_to_first(open_store):
    own(store := open_store(), "ada", "a", "b")
    store.outputs.record("b", b"scan", tool="t")
    with store.streams.start("b") as writer:
        writer.append("text")
    other = open_store()
    _, receipt = store.conversations.erase_owner(
        "ada", progress=lambda stage, done, total: (stage, done) == ("erasing", 1) and drain(other)
    )
    assert (receipt.entries, receipt.values, receipt.value_bytes, receipt.chunks) == (3, 1, 4, 1)


def test_no_work_of_an_owner_is_handed_out_once_the_erasure_is_decided(store):
    own(store, "ada", "running", "queued")
    attempt = start(store, "running")
    for name in ("running", "queued", "other"):
        store.submissions.admit(name, "7 Tide Lane")
    with pytest.raises(ZeroDivisionError):
        store.conversations.erase_owner("ada", progress=lambda *_: 1 / 0)
    with pytest.raises(Erased):
        attempt.join()
    attempt.requeue()
    assert [each.conversation for each in store.submissions.runnable()] == ["other"]
    assert store.submissions.claim("worker").submission.conversation == "other"
    assert store.submissions.claim("worker") is None
    assert store.audit.verify().problems == ()


def test_a_conversation_is_taken_once_and_then_only_by_its_owner(store):
    store.conversations.take("chat", "ada")
    before = store.stats().events
    store.conversations.take("chat", "ada")
    with pytest.raises(Conflict, match="is taken"):
        store.conversations.take("chat", "bob")
    assert (details(store), store.stats().events) == (("ada", None, None), before)
    store.conversations.erase("chat")
    with pytest.raises(Erased):
        store.conversations.take("chat", "ada")


def test_what_was_written_with_no_owner_cannot_be_taken(store):
    store.conversations.retract("chat", store.messages.append("chat", "user", "private").id)
    with pytest.raises(Conflict):
        store.conversations.take("chat", "bob")
    assert details(store) == (None, None, None)


def test_of_those_who_race_to_take_a_conversation_one_wins(open_store):
    stores = {f"user {n}": open_store() for n in range(4)}

    def take(name, user):
        with suppress(Conflict):
            stores[user].conversations.take(name, user)
            return user
        return None

    with ThreadPoolExecutor(len(stores)) as pool:
        for name in map(str, range(20)):
            winners = list(filter(None, pool.map(partial(take, name), stores)))
            assert winners == [details(stores["user 0"], name)[0]]


def test_taking_is_refused_in_a_batch_whose_reads_would_come_before_the_check(store):
    with pytest.raises(InvalidInput, match="batch"), store.batch():
        store.conversations.take("chat", "ada")
