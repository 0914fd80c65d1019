"""Worker, beside loops written by hand and beside other queues' workers."""

import asyncio
from contextlib import AsyncExitStack, ExitStack
from functools import partial

import pytest

from benchmarks.figures import LINK, best, faster
from benchmarks.jobs import TASKS, each_once, messages, require_completed
from benchmarks.peers import in_tasks, new_database
from benchmarks.workers import Huey, Ours, Pgqueuer, Procrastinate
from ebbstore import AsyncStore, Worker
from tests.postgres.proxy import slow_link


async def through_a_worker(store, count):
    handled, done = [], asyncio.Event()

    async def handle(attempt):
        handled.append(attempt.submission.message.preview)
        if len(handled) == count:
            done.set()

    async with Worker(store, handle, concurrency=TASKS):
        await done.wait()
    return handled


async def through_loops(store, count):
    handled = []

    async def loop():
        while attempt := await store.submissions.claim("worker"):
            handled.append(attempt.submission.message.preview)
            await attempt.complete()

    await asyncio.gather(*(loop() for _ in range(TASKS)))
    return handled


@pytest.mark.parametrize("where", ["SQLite", "PostgreSQL over a 5 ms link"])
def test_a_backlog(bench, tmp_path, request, run, where):
    count = bench.size(1024 if where == "SQLite" else 512, 8)

    def admit(message):
        return store.submissions.admit(message.partition(":")[0], message)

    def side(drain, number):
        run(in_tasks(admit, messages(number, count, conversations=count), TASKS))
        return partial(run, drain(store, count))

    with ExitStack() as stack:
        url = tmp_path / "ebb.db"
        if where != "SQLite":
            url = stack.enter_context(
                slow_link(request.getfixturevalue("postgres").new_url(), LINK)
            )
        store = AsyncStore(url)
        stack.callback(lambda: run(store.close()))
        sides = {"worker": partial(side, through_a_worker), "loops": partial(side, through_loops)}
        times = bench.race(sides, 7, each_once(count, conversations=count))
        require_completed(run(store.stats()), 2 * count * (len(times["loops"]) + 1))
    work = f"A backlog through Worker(concurrency={TASKS}), {where}"
    beside = f"{TASKS} hand-written loops"
    bench.report(faster(work, beside, times["worker"], times["loops"], 0.7, items=count))


def race_workers(bench, run, where, ours, peers):
    """`peers` maps a name to the queue, the name of its setting, its values and our target."""
    count, stack = bench.size(512, 8), AsyncExitStack()
    queues, settled = {"ours": (ours, TASKS)}, {ours: 0}
    for peer, (queue, setting, values, _) in peers.items():
        queues |= {f"{peer} ({setting}: {value})": (queue, value) for value in values}
        settled[queue] = 0

    def side(queue, setting, number):
        """Only this side's worker runs, so that no other's polling is on its clock."""
        run(stack.enter_async_context(queue.working(setting)))
        run(asyncio.sleep(0.1))  # for it to start and come to rest
        return partial(run, queue.settle(messages(number, count)))

    def check(name, number, handled):
        queue = queues[name][0]
        settled[queue] += count
        assert run(queue.succeeded()) == settled[queue]
        run(stack.aclose())
        each_once(count)(name, number, handled)

    try:
        times = bench.race({name: partial(side, *each) for name, each in queues.items()}, 5, check)
    finally:
        run(stack.aclose())
        for queue in settled:
            run(queue.close())
    for peer, (*_, target) in peers.items():
        name, theirs = best(times, peer)
        work = f"Admit to settled through workers, {where}"
        bench.report(faster(work, name, times["ours"], theirs, target, items=count))


def test_admit_to_settled(bench, tmp_path, run):
    peers = {"huey's consumer": (Huey(tmp_path / "huey.db"), "threads", (1, 4, 16), 2)}
    race_workers(bench, run, "SQLite", Ours(tmp_path / "ebb.db"), peers)


def test_admit_to_settled_on_postgresql(bench, postgres, run):
    url = new_database(postgres, "workers")
    peers = {
        "Procrastinate's worker": (run(Procrastinate().open(url)), "concurrency", (8, 64), 2),
        "pgqueuer's worker": (run(Pgqueuer().open(url)), "batch", (8, 32, 128), 1.2),
    }
    race_workers(bench, run, "PostgreSQL", Ours(postgres.new_url()), peers)
