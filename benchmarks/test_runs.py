"""Runs with steps and waits beside DBOS, and a claim beside work that it must not step over."""

import asyncio
import time
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from benchmarks import fleet
from benchmarks.figures import NEAR_LINK, bounded, digest, faster, no_slower
from benchmarks.peers import STEPS, Dbos, in_tasks, in_threads, new_database, tool
from ebbstore import AsyncStore, Store, Suspended, Worker
from tests.postgres.proxy import slow_link

IDLE = 0.05  # seconds, off the clock, for each side to come to rest in its wait


def messages(number, count):
    return [f"job {n} of round {number}" for n in range(count)]


def run(store, message):
    store.submissions.admit("chat", message)
    attempt = store.submissions.claim("worker")
    text = attempt.submission.message.preview
    results = [attempt.step(f"step {n}", partial(tool, text, n)) for n in range(STEPS)]
    attempt.complete()
    return results


def test_a_run_of_ten_steps(bench, tmp_path):
    count = bench.size(32, 2)

    def side(life):
        return lambda number: partial(in_threads, life, messages(number, count), 1)

    def check(name, number, result):
        expected = ([tool(text, n) for n in range(STEPS)] for text in messages(number, count))
        assert digest(result) == digest(expected)

    with Store(tmp_path / "ebb.db") as store, closing(Dbos(tmp_path / "dbos.db")) as dbos:
        times = bench.race({"ours": side(partial(run, store)), "DBOS": side(dbos.run)}, 5, check)
        assert store.stats().events == (3 + STEPS) * count * (len(times["ours"]) + 1)
    bench.report(faster("A run of ten steps", "DBOS", times["ours"], times["DBOS"], 3, items=count))


def test_runs_from_four_processes(bench, postgres):
    count, size, direct = bench.size(384, 4), bench.size(4, 2), new_database(postgres, "fleet")

    def side(share):
        return lambda number: partial(share, messages(number, count))

    def check(name, number, results):
        assert sorted(results) == sorted(messages(number, count))
        for message, result in results.items():
            if name == "ours":
                assert result == "completed"
                result = [entry.value for entry in store.conversations.timeline(message)[1:]]
            assert result == [tool(message, n) for n in range(fleet.STEPS)]

    with (
        Store(f"{direct}?schema=ebb", scheduler=False) as store,
        slow_link(direct, NEAR_LINK) as url,
        fleet.fleet("ours", f"{url}?schema=ebb", size) as ours,
        fleet.fleet("DBOS", url, size) as theirs,
    ):
        times = bench.race({"ours": side(ours), "DBOS": side(theirs)}, 3, check)
    work = "Runs of three steps from four processes, PostgreSQL over 2 ms"
    bench.report(faster(work, "DBOS", times["ours"], times["DBOS"], 2, items=count))


async def seconds_to_settle(path, handle, attend=None):
    """From admitting one run until it has completed. `attend` gets each of its states."""
    async with AsyncStore(path) as store, Worker(store, handle, concurrency=64):
        began = time.perf_counter()
        sent = await store.submissions.admit("root", "root")
        async for seen in store.submissions.follow(sent.id):
            if attend:
                await attend(store, seen)
        seconds = time.perf_counter() - began
        assert (seen.state, seen.attempts) == ("completed", 1)
    return seconds


def test_a_parent_of_many_children(bench, tmp_path):
    names, ran, outcomes = [f"child {n}" for n in range(bench.size(1000, 5))], [], []

    async def handle(attempt):
        if (name := attempt.submission.conversation) != "root":
            ran.append(name)
            return
        children = [await attempt.spawn(name, name, "work") for name in names]
        outcomes.extend(await asyncio.gather(*(attempt.wait_settled(c.id) for c in children)))

    seconds = bench.once(lambda: asyncio.run(seconds_to_settle(tmp_path / "ebb.db", handle)))
    assert sorted(ran) == sorted(names)
    assert [(o.conversation, o.state) for o in outcomes] == [(n, "completed") for n in names]
    bench.report(bounded("A parent of 1,000 children", seconds, "s"))


def test_a_long_run_with_many_waits(bench, tmp_path):
    waits, between = bench.size(200, 3), 25
    ran, starts, signalled = [], [], set()

    async def step(number):
        ran.append(number)
        return tool("root", number)

    async def handle(attempt):
        starts.append(attempt.number)
        for wait in range(waits):
            for n in range(wait * between, (wait + 1) * between):
                assert await attempt.step(f"step {n}", partial(step, n)) == tool("root", n)
            assert await attempt.wait_for(str(wait)) == wait

    async def answer(store, seen):
        """Only once the run waits, so that each signal makes it replay."""
        if seen.state == "waiting":
            for name in {wait.name for wait in seen.waits} - signalled:
                signalled.add(name)
                await store.submissions.signal(seen.id, name, int(name))

    path = tmp_path / "ebb.db"
    seconds = bench.once(lambda: asyncio.run(seconds_to_settle(path, handle, answer)))
    assert (ran, len(starts)) == (list(range(waits * between)), waits + 1)
    bench.report(bounded("A run of 5,000 steps with 200 waits", seconds, "s"))


def ask(attempt):
    draft = attempt.step("draft", partial(tool, attempt.submission.message.preview, 0))
    attempt.step("send", partial(tool, draft, attempt.wait_for("approval")))


# On SQLite DBOS polls for messages, by default once a second. 1 ms is the least that it allows.
@pytest.mark.parametrize(
    ("beside", "options", "rounds", "target"),
    [
        ("DBOS, polling each 1 ms", {"notification_listener_polling_interval_sec": 0.001}, 40, 3),
        ("DBOS, at its defaults", {}, 3, None),
    ],
    ids=["tuned", "default"],
)
def test_resuming_a_run_that_waits(bench, tmp_path, beside, options, rounds, target):
    def ours(number):
        id = store.submissions.admit(f"chat {number}", f"job {number}").id
        assert any(each.waits for each in store.submissions.follow(id))
        time.sleep(IDLE)

        def resume():
            store.submissions.signal(id, "approval", number)
            return store.submissions.wait(id)

        return resume

    def theirs(number):
        resume = dbos.start_waiting(f"job {number}")
        time.sleep(IDLE)
        return partial(resume, number)

    def check(name, number, result):
        if name == "ours":
            assert (result.state, result.attempts) == ("completed", 1)
            result = store.conversations.timeline(result.conversation)[-1].value
        assert result == tool(tool(f"job {number}", 0), number)

    peer = Dbos(tmp_path / "dbos.db", **options)
    with closing(peer) as dbos, Store(tmp_path / "ebb.db") as store, Worker(store, ask):
        times = bench.race({"ours": ours, "DBOS": theirs}, rounds, check)
    work = "A waiting run, from signal to settled"
    bench.report(faster(work, beside, times["ours"], times["DBOS"], target))


async def crowd(path, count):
    """A third each of waiting, delayed and other-queue submissions, one to a conversation."""
    later = datetime.now(UTC) + timedelta(days=1)
    async with AsyncStore(path) as store:
        queue = store.submissions

        async def add(n):
            terms = [{}, {"not_before": later}, {"queue": "gpu"}][n % 3]
            await queue.admit(f"crowd {n}", "request", **terms)
            if not terms:
                while not (attempt := await queue.claim("worker")):
                    pass
                with suppress(Suspended):
                    await attempt.wait_for("approval", timeout=timedelta(days=1))

        await in_tasks(add, range(count), 64)
        stats, waiting = await store.stats(), len(range(0, count, 3))
        assert (stats.events, stats.runnable, stats.running) == (count + 2 * waiting, count // 3, 0)


def test_a_claim_beside_work_that_is_not_for_it(bench, tmp_path):
    asyncio.run(crowd(tmp_path / "crowded.db", bench.size(100_000, 30)))

    def claim(store, number):
        store.submissions.admit(f"new {number}", "request")
        return partial(store.submissions.claim, "worker")

    def check(name, number, result):
        assert result.submission.conversation == f"new {number}"
        result.complete()

    with (
        Store(tmp_path / "crowded.db", scheduler=False) as crowded,
        Store(tmp_path / "empty.db", scheduler=False) as empty,
    ):
        sides = {"crowded": partial(claim, crowded), "empty": partial(claim, empty)}
        times = bench.race(sides, 200, check)
    work = "Claim beside 100,000 waiting, delayed and other-queue"
    bench.report(no_slower(work, "ourselves beside none", times["crowded"], times["empty"], 1.5))
