"""Admit, claim and complete, beside other queues, and replaying the log that this leaves."""

import time
from contextlib import ExitStack, closing
from functools import partial

import pytest

from benchmarks import syncs
from benchmarks.figures import Row, best, digest, faster, median
from benchmarks.jobs import CONVERSATIONS, TASKS, each_once, messages, require_completed
from benchmarks.peers import Dbos, Huey, Procrastinate, Stock, in_tasks, in_threads
from ebbstore import AsyncStore, Store
from tests.support import drain


def life(store, message):
    store.submissions.admit(message.partition(":")[0], message)
    attempt = store.submissions.claim("worker")
    attempt.complete()
    return attempt.submission.message.preview


async def async_life(store, message):
    await store.submissions.admit(message.partition(":")[0], message)
    while not (attempt := await store.submissions.claim("worker")):
        pass
    await attempt.complete()
    return attempt.submission.message.preview


def threaded(life, count, threads=1):
    return lambda number: partial(in_threads, life, messages(number, count), threads)


def concurrent(run, life, count):
    return lambda number: partial(run, in_tasks(life, messages(number, count), TASKS))


@pytest.fixture
def huey(tmp_path):
    with closing(Huey(tmp_path / "huey.db")) as peer:
        yield peer


@pytest.fixture
def dbos(tmp_path):
    with closing(Dbos(tmp_path / "dbos.db")) as peer:
        yield peer


@pytest.fixture
def stock(tmp_path):
    with closing(Stock(tmp_path / "stock.db")) as peer:
        yield peer


@pytest.mark.parametrize(
    ("peer", "target", "slow_target"), [("huey", 0.5, 0.87), ("DBOS", 3, None), ("stock", 1, None)]
)
def test_one_caller(bench, tmp_path, request, peer, target, slow_target):
    count, theirs = bench.size(256, 4, slow=128), request.getfixturevalue(peer.lower())
    with Store(tmp_path / "ebb.db") as store:
        sides = {"ours": threaded(partial(life, store), count), peer: threaded(theirs.life, count)}
        times = bench.race(sides, 7, each_once(count))
        require_completed(store.stats(), count * (len(times["ours"]) + 1))
    work, beside = "Admit, claim, complete: one caller", {"stock": "stock eventsourcing"}
    row = faster(work, beside.get(peer, peer), times["ours"], times[peer], target, items=count)
    if slow_target:
        slow = bench.again(times)
        row = row.with_slow_syncs(slow["ours"], slow[peer], slow_target)
    bench.report(row)


def test_processor_time(bench, tmp_path):
    count, limit = bench.size(256, 4), 300
    with Store(tmp_path / "ebb.db") as store:
        sides = {"ours": threaded(partial(life, store), count)}
        times = bench.race(sides, 9, each_once(count), clock=time.process_time)
        require_completed(store.stats(), count * (len(times["ours"]) + 1))
    each = median(bench.again(times, syncs.SKIPPED)["ours"]) / count * 1e6
    work = "Admit, claim, complete: processor time without syncs"
    bench.report(Row(work, "", f"{each:.0f} µs", target=f"<= {limit} µs", met=each <= limit))


@pytest.mark.parametrize(
    ("peer", "jobs", "target", "slow_target"), [("huey", 1024, 2, 14), ("DBOS", 256, 10, None)]
)
def test_concurrent_tasks(bench, tmp_path, request, run, peer, jobs, target, slow_target):
    count, store = bench.size(jobs, 8, slow=256), AsyncStore(tmp_path / "ebb.db")
    sides = {"ours": concurrent(run, partial(async_life, store), count)}
    their_life = request.getfixturevalue(peer.lower()).life
    for threads in (1, 4) if bench.slow else (1, 4, 16, 64):
        sides[f"{peer} (threads: {threads})"] = threaded(their_life, count, threads)
    times = bench.race(sides, 5, each_once(count))
    require_completed(run(store.stats()), count * (len(times["ours"]) + 1))
    run(store.close())
    name, theirs = best(times, peer)
    work = f"Admit, claim, complete: {TASKS} tasks"
    row = faster(work, name, times["ours"], theirs, target, items=count)
    if slow_target:
        slow = bench.again(times)
        row = row.with_slow_syncs(slow["ours"], best(slow, peer)[1], slow_target)
    bench.report(row)


def test_concurrent_tasks_on_postgresql(bench, postgres, run):
    count, store = bench.size(512, 8), AsyncStore(postgres.new_url())
    peers = {size: Procrastinate(postgres.url, size) for size in (4, 16)}
    sides = {"ours": concurrent(run, partial(async_life, store), count)}
    for size, peer in peers.items():
        run(peer.open(create=len(sides) == 1))
        sides[f"Procrastinate (connections: {size})"] = concurrent(run, peer.life, count)
    times = bench.race(sides, 5, each_once(count))
    require_completed(run(store.stats()), count * (len(times["ours"]) + 1))
    for side in (store, *peers.values()):
        run(side.close())
    name, theirs = best(times, "Procrastinate")
    work = f"The same on PostgreSQL: {TASKS} tasks"
    bench.report(faster(work, name, times["ours"], theirs, 2, items=count))


@pytest.mark.parametrize("conversations", [CONVERSATIONS, 1000])
def test_replay(bench, tmp_path, stock, conversations):
    written = messages(0, bench.size(2000, 10), conversations)

    def replay_ours(store):
        return [e.data["ref"]["preview"] if "ref" in e.data else None for e in store.audit.replay()]

    def ours(number):
        """A store that is new, since an audit does not read the same pages twice."""
        return partial(replay_ours, opened.enter_context(Store(tmp_path / "ebb.db")))

    def replay_stock():
        found, start = [], 1
        while page := stock.recorder.select_notifications(start, 500):
            found += [getattr(stock.mapper.to_domain_event(n), "message", None) for n in page]
            start = page[-1].id + 1
        return found

    def check(name, number, result):
        assert digest(result) == digest(v for message in written for v in (message, None, None))

    with Store(tmp_path / "ebb.db") as store, ExitStack() as opened:
        for message in written:
            life(store, message)
            stock.life(message)
        drain(store)
        times = bench.race({"ours": ours, "stock": lambda _: replay_stock}, 9, check)
    peer, events = "stock eventsourcing", 3 * len(written)
    work = f"Replay, in events, {conversations:,} conversations interleaved"
    bench.report(faster(work, peer, times["ours"], times["stock"], 1, items=events))
