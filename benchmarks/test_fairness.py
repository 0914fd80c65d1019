"""What one owner's flood, or a crowd of owners, costs the others."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from benchmarks.figures import Row, no_slower, spread
from benchmarks.jobs import TASKS
from benchmarks.peers import in_tasks
from ebbstore import AsyncStore, Store, Suspended, Worker
from tests.support import Clock

pytestmark = pytest.mark.parametrize("where", ["SQLite", "PostgreSQL"])
SLOTS, NAP = 8, timedelta(minutes=1)


@pytest.fixture
def new_url(where, tmp_path, request):
    if where == "SQLite":
        return lambda name: tmp_path / name
    return lambda name: request.getfixturevalue("postgres").new_url()


async def send(store, name, owner):
    await store.conversations.update(name, owner=owner)
    return await store.submissions.admit(name, "go")


async def fill(url, count, owner_of, clock=None, asleep=False):
    """Each in a conversation of its own, so that all are runnable."""

    async def put_to_sleep(_):
        with suppress(Suspended):
            await (await store.submissions.claim("worker")).sleep("nap", NAP)

    async with AsyncStore(url, clock=clock, scheduler=False) as store:
        await in_tasks(lambda n: send(store, f"chat {n}", owner_of(n)), range(count), 4 * TASKS)
        await in_tasks(put_to_sleep, range(count if asleep else 0), 4 * TASKS)
        (queue,) = (await store.stats()).queues
        assert (queue.waiting if asleep else queue.runnable) == count


@pytest.mark.parametrize(
    ("is_flood", "queues"),
    [(True, ["default"]), (False, ["default"]), (False, ["default", "bulk"])],
    ids=["a flood", "many owners", "two queues"],
)
def test_a_claim_in_a_crowd(bench, new_url, where, is_flood, queues):
    count = bench.size(100_000 if is_flood else 10_000, 20)
    urls = {name: new_url(name) for name in ("crowded", "empty")}
    asyncio.run(fill(urls["crowded"], count, lambda n: "flood" if is_flood else f"owner {n}"))

    def claim(name, number):
        """The newcomer keeps the crowd at its size."""
        stores[name].conversations.update(f"new {number}", owner=f"newcomer {number}")
        stores[name].submissions.admit(f"new {number}", "go")
        return partial(stores[name].submissions.claim, "worker", queues=queues)

    def check(name, number, attempt):
        is_in_line = name == "crowded" and not is_flood
        assert attempt.submission.conversation == f"{'chat' if is_in_line else 'new'} {number}"
        attempt.complete()

    opened = partial(Store, scheduler=False)
    with opened(urls["crowded"]) as crowded, opened(urls["empty"]) as empty:
        stores = {"crowded": crowded, "empty": empty}
        if is_flood:
            crowded.queues.set("default", per_owner=1)
            assert crowded.submissions.claim("worker", lease=timedelta(hours=1))
        times = bench.race({name: partial(claim, name) for name in stores}, 200, check)
    crowd = f"beside {count:,} of an owner at its limit" if is_flood else f"among {count:,} owners"
    work = f"A claim{' on two queues' * (len(queues) > 1)} {crowd}, {where}"
    bench.report(no_slower(work, "an empty store", times["crowded"], times["empty"], 1.5))


@pytest.mark.parametrize("asleep", [False, True], ids=["queued", "waits that time out"])
def test_a_message_beside_a_flood(bench, new_url, where, run, asleep):
    count, url = bench.size(50_000, 300), new_url("store")
    asyncio.run(fill(url, count, lambda _: "flood", Clock(datetime.now(UTC) - NAP), asleep))
    started, sent = asyncio.Queue(), []

    async def handle(attempt):
        if attempt.submission.conversation.startswith("new"):
            started.put_nowait(attempt.submission.id)
        else:
            await asyncio.sleep(0.02)

    async def until_it_starts(number):
        async with store.batch():
            sent.append(await send(store, f"new {number}", f"newcomer {number}"))
        return await started.get()

    def check(name, number, id):
        assert id == sent[number].id

    async def overtakers():
        """The most claims of the flood between the commit that admits a message and its claim.

        An update and a claim have their commit's time. An admission has an earlier one.
        """
        most, count, admitted_at = 0, 0, None
        async for event in store.audit.replay(after=before):
            if event.topic == "ebb.conversation.updated":
                count, admitted_at = 0, event.at
            elif event.topic == "ebb.submission.claimed" and admitted_at:
                if event.conversation.startswith("new"):
                    most, admitted_at = max(most, count), None
                else:
                    count += event.at != admitted_at
        assert (await store.stats()).runnable, "the flood ended too soon"
        return most

    store = AsyncStore(url)
    before = run(store.audit.position())
    run((worker := Worker(store, handle, concurrency=SLOTS)).__aenter__())
    times = bench.race({"ours": lambda n: partial(run, until_it_starts(n))}, 50, check)
    run(worker.__aexit__())
    most = run(overtakers())
    run(store.close())
    flood = f"{count:,} {'waits that time out at once' if asleep else 'queued'}"
    figures = spread(times["ours"]), "", f"{most} went ahead", "the next slot", most == 0
    bench.report(Row(f"A message starts beside an owner's {flood}, {where}", "", *figures))
