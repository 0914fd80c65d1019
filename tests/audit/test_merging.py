"""Merging the log's pages shows in the store's size and in nothing else."""

import logging
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest

from ebbstore import Store, StoreCorrupt
from tests.audit.history import chat, head
from tests.harness import inside
from tests.harness.faults import get_limit, inject, real, set_limit
from tests.harness.internals import DiskFull, pages
from tests.servers import eventually
from tests.support import drain, noise, python, sql


def talk(store, names, rounds, text=str):
    """A commit for each round, and so a page for each message."""
    for number in range(rounds):
        with store.batch():
            for name in names:
                store.messages.append(name, "user", text(number))


def page_count(url):
    return sql(url, "SELECT count(*) FROM pages")[0][0]


def answers(store, names):
    end = head(store)
    return list(store.audit.replay()), [
        (
            store.conversations.get(name),
            store.conversations.timeline(name, full=True, limit=10_000),
            list(store.audit.replay(name)),
            list(store.audit.replay(name, after=end // 3, until=end // 2)),
            store.audit.state_at(name, end // 2),
        )
        for name in names
    ]


@contextmanager
def before_the_swap(monkeypatch, act):
    """Runs `act` once, when a step has packed its pages and has not yet taken the lock."""
    prepare, waiting = real("prepare merge"), [act]

    def prepared(sql):
        step = prepare(sql)
        if waiting:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(waiting.pop()).result()
        return step

    inject(monkeypatch, "prepare merge", prepared)
    yield
    assert not waiting


def test_merging_changes_no_answer_and_no_seal(store, open_store, url):
    names = ["chat", "other", "gone"]
    made = [chat(store, name) for name in names]
    store.conversations.erase("gone")
    talk(store, names[:2], 10)
    before, seal, due = answers(store, names), store.audit.verify().seal, store.next_due()
    assert page_count(url) > 30
    assert drain(store) == (0, 0)
    assert page_count(url) == 3
    for reader in (store, open_store()):
        assert answers(reader, names) == before
        assert reader.submissions.get(made[0].submission.id) == made[0].submission
        verified = reader.audit.verify(seal)
        assert (verified.problems, verified.seal, reader.next_due()) == ((), seal, due)


def test_later_events_join_the_last_page_until_it_is_full(store, url):
    for _ in range(22):
        talk(store, ["chat"], 4, lambda _: noise(3000))
        drain(store)
    sizes = [size for (size,) in sql(url, "SELECT size FROM pages ORDER BY last_position")]
    assert len(sizes) == 3
    assert all(pages.PAGE_BYTES - 4000 < size <= pages.PAGE_BYTES for size in sizes[:-1])


def test_a_tick_merges_a_bounded_amount_and_says_that_more_is_left(store, url, monkeypatch):
    set_limit(monkeypatch, "merge step bytes", 4000)
    talk(store, [f"chat {n}" for n in range(30)], 4, lambda _: noise(1000))
    counts = [page_count(url)]
    while store.tick().more:
        counts.append(page_count(url))
    assert counts == list(range(120, 30, -12))  # four steps, each of one conversation
    assert page_count(url) == 30


@pytest.mark.sqlite_only
def test_a_tick_looks_at_a_bounded_part_of_the_log(store, url, monkeypatch):
    set_limit(monkeypatch, "merge window", 4)
    for number in range(20):
        talk(store, [f"chat {number}"], 2)
    assert (store.tick().more, page_count(url)) == (True, 32)
    drain(store)
    assert page_count(url) == 20


def test_a_tick_does_not_chase_a_busy_writer(store, open_store, url, monkeypatch):
    talk(store, ["chat"], 5)
    with before_the_swap(monkeypatch, lambda: talk(open_store(), ["chat"], 3)):
        assert not store.tick().more
    assert page_count(url) == 4
    drain(store)
    assert page_count(url) == 1
    assert store.audit.verify().ok


@pytest.mark.parametrize("after", ["delete pages", "insert page", "put setting"])
def test_a_kill_in_the_middle_of_a_merge_loses_nothing(store, open_store, url, after):
    talk(store, "ab", 5)
    before, seal = answers(store, "ab"), store.audit.verify().seal
    code = """
        import os, signal, sys, ebbstore
        from tests.harness.faults import FOR_GOOD, inject, real

        store = ebbstore.Store(sys.argv[1], scheduler=False)
        step = real(sys.argv[2])

        def last_act(sql, *args, **named):
            step(sql, *args, **named)
            sql.one("SELECT 1")  # so that a server has been sent it
            os.kill(os.getpid(), signal.SIGKILL)

        inject(FOR_GOOD, sys.argv[2], last_act)
        store.tick()
    """
    with python(code, url, after) as process:
        assert process.wait() == -signal.SIGKILL
    store = open_store()
    assert (page_count(url), answers(store, "ab")) == (10, before)
    drain(store)
    assert (page_count(url), store.audit.verify(seal).problems) == (2, ())


def test_a_merge_between_two_queries_of_one_read_changes_nothing(
    store, open_store, url, monkeypatch
):
    for name in "ab":
        for _ in range(5):
            with store.batch():  # a page that is too large to come with the first query
                talk(store, name, 3, lambda _: noise(4000))
    before, fetch = list(store.audit.replay("a")), real("fetch pages")

    def merge_first(*args):
        inject(monkeypatch, "fetch pages", fetch)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(drain, store).result()
        return fetch(*args)

    inject(monkeypatch, "fetch pages", merge_first)
    assert list(open_store().audit.replay("a")) == before
    assert page_count(url) == 2


def test_a_replay_and_a_verification_go_on_across_a_merge(store, open_store, url):
    talk(store, "abcdefghij", 30)
    before, reader = list(store.audit.replay()), open_store()
    replay = reader.audit.replay()
    first = next(replay)
    with ThreadPoolExecutor(1) as pool:

        def merge(stage, *_):
            if stage == "events":
                pool.submit(drain, store).result()

        assert reader.audit.verify(progress=merge).problems == ()
    assert page_count(url) == 10
    assert [first, *replay] == before


def test_a_merge_does_not_bring_back_what_was_erased_meanwhile(store, open_store, url):
    talk(store, ["gone", "kept"], 5)
    database = inside.transactions(store)
    step = database.read(real("prepare merge"))
    receipt = open_store().conversations.erase("gone")
    assert len(step.merged) == 2 and database.write(lambda tx: real("apply merge")(tx.sql, step))
    left = sql(url, "SELECT token, last_position FROM pages ORDER BY token")
    assert left == [(-1, receipt.position), (2, 10)]
    assert store.audit.verify().problems == ()


@pytest.mark.parametrize("written", [0, 3])
def test_of_two_stores_that_merge_the_same_pages_one_wins(
    store, open_store, url, monkeypatch, written
):
    talk(store, "ab", 5)

    def overtake():
        talk(other := open_store(), "ab", written)
        drain(other)

    with before_the_swap(monkeypatch, overtake):
        drain(store)
    assert (page_count(url), store.audit.verify().problems) == (2, ())
    assert len(store.conversations.timeline("a")) == 5 + written


def test_processes_that_write_and_merge_at_once_lose_nothing(store, url):
    code = """
        import sys, ebbstore
        with ebbstore.Store(sys.argv[1], scheduler=False) as store:
            for number in range(25):
                store.messages.append("chat", sys.argv[2], str(number))
                store.tick()
    """
    with python(code, url, "one") as one, python(code, url, "two") as two:
        assert (one.wait(), two.wait()) == (0, 0)
    drain(store)
    entries = store.conversations.timeline("chat")
    for role in ("one", "two"):
        assert [e.value for e in entries if e.role == role] == list(map(str, range(25)))
    assert (page_count(url), store.audit.verify().problems) == (1, ())


def test_merging_goes_round_a_damaged_page(store, open_store, url, caplog):
    talk(store, "ab", 7)
    sql(url, "UPDATE pages SET data = nonce WHERE last_position = 7")
    with caplog.at_level(logging.ERROR, "ebbstore"):
        store = open_store()
        assert not store.tick().more
    assert "position 7" in caplog.text
    lasts = sql(url, "SELECT last_position FROM pages ORDER BY token, last_position")
    assert lasts == [(5,), (7,), (13,), (14,)]
    assert store.audit.verify().problems[0].position == 7
    with pytest.raises(StoreCorrupt):
        store.conversations.timeline("a")


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE pages SET data = nonce WHERE token < 4",
        "UPDATE pages SET size = 'text' WHERE token < 4",
        "UPDATE pages SET nonce = 1.5 WHERE token < 4",
        "UPDATE secrets SET wrapped = x'00' WHERE token IN (1, 2, 3)",
        "UPDATE events SET link = x'00'",
        "INSERT INTO settings VALUES ('merged', '900')",
    ],
)
def test_no_damage_keeps_later_pages_from_merging(store, open_store, url, monkeypatch, damage):
    set_limit(monkeypatch, "merge step bytes", 1)
    talk(store, "abc", 10)
    sql(url, damage)
    store = open_store()
    talk(store, ["later"], 3)
    set_limit(monkeypatch, "merge window", 30)
    assert not all(store.tick().more for _ in range(3))
    assert sql(url, "SELECT count(*) FROM pages WHERE token = 31") == [(1,)]


def test_pages_in_the_cache_are_not_sealed_under_a_zeroed_key(store, url):
    talk(store, ["chat"], 3)
    sql(url, "UPDATE secrets SET wrapped = ? WHERE token = 1", bytes(60))
    drain(store)
    assert page_count(url) == 3


@pytest.mark.sqlite_only
def test_on_a_full_disk_merging_waits_and_expiry_goes_on(open_store, url, clock, monkeypatch):
    tries = {}  # by step, as a write that finds no room is itself tried twice

    def no_room(sql, step):
        tries[id(step)] = step
        raise DiskFull("no room")

    talk(writer := open_store(), ["chat"], 5)
    writer.outputs.record("chat", noise(40_000), tool="t", keep=timedelta(days=1))
    with monkeypatch.context() as full:
        inject(full, "apply merge", no_room)
        set_limit(full, "merge backlog", 1)
        with open_store(scheduler=True) as store:
            eventually(lambda: tries)
            clock.advance(days=2)
            eventually(lambda: store.stats().values == 0)
        assert len(tries) == 1
        assert not writer.tick().more
    drain(writer)
    assert page_count(url) == 1


@pytest.mark.parametrize(("setting", "value"), [("merge wait", 0), ("merge backlog", 10)])
def test_the_scheduler_merges_with_nothing_due(open_store, url, clock, monkeypatch, setting, value):
    set_limit(monkeypatch, setting, value)
    talk(store := open_store(scheduler=True), ["chat"], 10)
    assert store.next_due() is None
    eventually(lambda: clock.advance(minutes=1) or page_count(url) == 1)


@pytest.mark.sqlite_only
def test_a_replay_of_many_interleaved_conversations_unpacks_each_page_once(url, monkeypatch):
    # At a sixteenth of the scale: 1,024 conversations, with a history far larger than the cache.
    set_limit(monkeypatch, "merge epoch", get_limit("merge epoch") // 16)
    set_limit(monkeypatch, "page cache bytes", get_limit("page cache bytes") // 16)
    with Store(url, scheduler=False) as store:
        talk(store, [f"chat {n}" for n in range(64)], 64, lambda _: noise(300))
        drain(store)
    unpacked, unpack = Counter(), real("unpack page")

    def counted(token, plain):
        unpacked[plain] += 1
        return unpack(token, plain)

    inject(monkeypatch, "unpack page", counted)
    with Store(url, scheduler=False) as store:
        assert [entry.position for entry in store.audit.replay()] == list(range(1, 4097))
    assert len(unpacked) == page_count(url) == 512
    assert unpacked.total() <= 1.1 * len(unpacked)
