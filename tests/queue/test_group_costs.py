"""What a commit costs does not grow with the calls that share it."""

import asyncio
import threading
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import pytest

from ebbstore import AsyncStore, Suspended, Worker
from tests.harness import inside
from tests.harness.faults import inject, real
from tests.support import noise

pytestmark = pytest.mark.anyio
CALLS = 64


class Costs(Counter):
    """Commits, reads and thread hops, and the statements or round trips that the commits take."""

    def __init__(self, patch, store, database):
        super().__init__()
        self.local, source = threading.local(), inside.database(store)
        write, read = source.write, source.read

        def counted_write(work):
            # Added at its end, so that `clear` cannot cut a background flush's commit in two.
            self.local.commit = Counter(commits=1)
            try:
                return write(work)
            finally:
                self.update(vars(self.local).pop("commit"))

        patch.setattr(source, "write", counted_write)
        patch.setattr(source, "read", lambda work: self.update(["reads"]) or read(work))
        self.count(patch, "thread hop", "hops", anywhere=True)
        if database == "postgres":
            self.count(patch, "postgres round trip", "trips")
        else:
            self.count(patch, "sqlite statement", "statements")
            self.count(patch, "sqlite query", "statements")

    def count(self, patch, step, name, anywhere=False):
        original = real(step)

        def counted(*args):
            if anywhere:
                self[name] += 1
            elif hasattr(self.local, "commit"):
                self.local.commit[name] += 1
            return original(*args)

        inject(patch, step, counted)


@pytest.fixture
async def astore(url, clock, monkeypatch):
    inject(monkeypatch, "watcher look", lambda *_: False)  # so that only a commit wakes a waiter
    async with AsyncStore(url, clock=clock, scheduler=False) as store:
        yield store


@pytest.fixture
def costs(monkeypatch, astore, database):
    return Costs(monkeypatch, astore, database)


async def waits(attempt):
    with suppress(Suspended):
        await attempt.wait_for("never")


@pytest.mark.parametrize("alone", [True, False], ids=["alone", "after another's commit"])
async def test_each_kind_of_call_costs_by_the_group(astore, store, costs, alone):
    queue, large = astore.submissions, noise(5000)

    async def each(call, items):
        if not alone:
            store.messages.append("elsewhere", "user", "hello")
        costs.clear()
        results = await asyncio.gather(*map(call, items))
        assert costs["trips"] + costs["statements"] > 0
        assert costs["trips"] <= 3 * costs["commits"], costs
        assert costs["statements"] <= 40 * costs["commits"], costs
        return results

    def spawn(run):
        return run.spawn("child", f"child of {run.submission.id}", "go", queue="children")

    async def stream(run):
        writer = await run.stream()
        await writer.append("text")
        return writer

    await each(lambda n: astore.conversations.take(f"chat {n}", f"user {n}"), range(CALLS))
    sent = await each(lambda n: queue.admit(f"chat {n}", "go", key="first"), range(CALLS))
    assert await each(lambda one: queue.admit(one.conversation, "go", key="first"), sent) == sent
    runs = await each(lambda _: queue.claim("worker"), sent)
    assert costs["commits"] == 1
    await each(lambda run: run.step("step", lambda: 1), runs)
    assert (costs["commits"], costs["reads"], costs["hops"]) == (1, 1, 1)
    await each(lambda run: run.step("once", lambda: 1, once=True, hidden=True), runs)
    await each(lambda run: run.record(large + run.submission.id, tool="read"), runs)
    outputs = await each(lambda run: run.record(large, tool="read", key="same"), runs)
    await each(lambda pair: pair[0].retract(pair[1].id), list(zip(runs, outputs, strict=True)))
    await each(spawn, runs)
    await each(lambda one: queue.signal(one.id, "go", 1), sent)
    await each(lambda one: queue.admit(one.conversation, "and this"), sent)
    await each(lambda run: run.join(), runs)
    await each(lambda run: run.renew(), runs)
    writers = await each(stream, runs)
    await each(lambda writer: writer.flush(), writers)
    await each(lambda one: queue.admit(one.conversation, "next"), sent)
    await each(lambda run: run.complete(), runs)
    await each(waits, await each(lambda _: queue.claim("worker"), sent))
    assert store.audit.verify().problems == ()


async def test_children_and_follow_ups_cost_by_the_group(astore, store, costs):
    queue = astore.submissions

    async def each(call, items):
        store.messages.append("elsewhere", "user", "hello")
        costs.clear()
        results = await asyncio.gather(*map(call, items))
        assert costs["trips"] <= 5 * costs["commits"], costs
        assert costs["statements"] <= 40 * costs["commits"], costs
        return results

    async def wait_for_child(run):
        child = await run.spawn("child", f"child of {run.submission.id}", "go", queue="children")
        with suppress(Suspended):
            await run.wait_settled(child.id)

    sent = await each(lambda n: queue.admit(f"chat {n}", "go"), range(CALLS))
    await each(lambda one: queue.admit(one.conversation, "and this"), sent)
    runs = await each(lambda _: queue.claim("worker"), sent)
    await each(lambda run: run.join(), runs)
    await each(lambda one: queue.signal(one.id, "go", 1), sent)
    await each(wait_for_child, runs)
    children = await each(lambda _: queue.claim("worker", queues=["children"]), sent)
    await each(lambda child: child.complete(), children)
    runs = await each(lambda _: queue.claim("worker"), sent)
    assert await each(lambda run: run.wait_for("go"), runs) == [1] * CALLS
    assert costs["reads"] == 1
    await each(waits, runs)


async def test_a_lone_caller_reads_back_nothing_that_it_wrote(astore, costs, database):
    for _ in range(2):
        costs.clear()
        await astore.submissions.admit("chat", "go")
        await (await astore.submissions.claim("worker")).complete()
    assert (costs["commits"], costs["reads"], costs["hops"]) == (3, 0, 0)
    assert costs["trips"] == 6 if database == "postgres" else costs["statements"] <= 36


async def test_a_stream_ends_in_one_commit(url, database, monkeypatch):
    inject(monkeypatch, "background flush", lambda _: None)
    async with AsyncStore(url, scheduler=False) as store:
        writer = await store.streams.start("chat")
        await writer.append("last words")
        costs = Costs(monkeypatch, store, database)
        assert (await writer.complete()).message.preview == "last words"
        assert costs["commits"] == 1


async def test_a_commit_hands_its_waiters_what_changed(astore, costs):
    sent = await astore.submissions.admit("chat", "go")
    attempt = await astore.submissions.claim("worker")
    writer = await attempt.stream()
    await writer.append("first")
    await writer.flush()
    chunks, states = astore.streams.follow(writer.id), astore.submissions.follow(sent.id)
    assert ((await anext(chunks)).data, (await anext(states)).state) == ("first", "running")
    waiting = asyncio.gather(anext(chunks), anext(states))
    await asyncio.sleep(0)
    costs.clear()
    await writer.append("second")
    await writer.complete("the whole")
    await attempt.complete()
    chunk, settled = await asyncio.wait_for(waiting, 30)
    assert (chunk.data, costs["reads"]) == ("second", 0)
    assert settled == await astore.submissions.get(sent.id)


async def test_a_replay_reads_by_the_page(astore, costs):
    async def run(attempt):
        for n in range(300):
            assert await attempt.step(f"step {n}", lambda n=n: str(n) * 3000) == str(n) * 3000
        for n in range(20):
            assert await attempt.wait_for(f"signal {n}") == n
            child = await attempt.spawn(f"child {n}", f"child {n}", "go", queue="children")
            if done := await astore.submissions.claim("worker", queues=["children"]):
                await done.complete()
            assert (await attempt.wait_settled(child.id)).state == "completed"

    sent = await astore.submissions.admit("chat", "go")
    for n in range(20):
        await astore.submissions.signal(sent.id, f"signal {n}", n)
    await run(attempt := await astore.submissions.claim("worker"))
    await attempt.requeue()
    attempt = await astore.submissions.claim("worker")
    costs.clear()
    await run(attempt)
    assert costs["reads"] <= 4


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("how", ["gather", "task group", "race"])
async def test_a_parent_that_waits_for_all_its_children_resumes_once(url, store, how, order):
    claims, count = [], 40

    async def parent(attempt):
        claims.append(attempt.number)
        ids = [
            (await attempt.spawn(f"{n}", f"{n}", "go", queue="children")).id for n in range(count)
        ]
        if how == "gather":
            await asyncio.gather(*map(attempt.wait_settled, ids))
        elif how == "task group":
            async with asyncio.TaskGroup() as group:
                for id in ids:
                    group.create_task(attempt.wait_settled(id))
        else:
            tasks = [asyncio.create_task(attempt.wait_settled(id)) for id in ids]
            done, rest = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in rest:
                task.cancel()
            await asyncio.gather(*rest, return_exceptions=True)
            done.pop().result()

    async with AsyncStore(url, scheduler=False) as own, Worker(own, parent):
        sent = await own.submissions.admit("parent", "go")
        async for seen in own.submissions.follow(sent.id):
            if seen.state == "waiting":
                break
        children = [await own.submissions.claim("w", queues=["children"]) for _ in range(count)]
        *others, last = children[::order]
        for child in () if how == "race" else others:
            await child.complete()
            assert (await own.submissions.get(sent.id)).state == "waiting"
        await last.complete()
        assert (await own.submissions.wait(sent.id, timedelta(seconds=30))).state == "completed"
    assert claims == [1, 1]


async def test_many_calls_take_a_few_threads(astore):
    before = threading.active_count()

    async def turn(n):
        output = await astore.outputs.record(f"chat {n}", noise(20_000), tool="read")
        await astore.values.read(output.ref)
        await astore.conversations.timeline(f"chat {n}")
        await astore.outputs.get(output.id)

    await asyncio.gather(*map(turn, range(200)))
    assert threading.active_count() - before <= 12


async def test_followers_that_arrive_together_share_their_reads(astore, costs):
    writers = [await astore.streams.start(f"chat {n}") for n in range(32)]
    costs.clear()
    found = await asyncio.gather(*(astore.streams.get(each.id) for each in writers))
    feeds = [astore.streams.follow(each.id) for each in found]
    await asyncio.gather(*(feed.open() for feed in feeds))
    firsts = asyncio.gather(*map(anext, feeds))
    await asyncio.sleep(0)
    for writer in writers:
        await writer.append(writer.id)
    assert [chunk.data for chunk in await firsts] == [writer.id for writer in writers]
    assert costs["reads"] == 2
