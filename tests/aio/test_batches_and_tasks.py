"""Tasks and threads that start inside a batch."""

import asyncio
import io
import os
from contextlib import nullcontext, suppress
from contextvars import Context

import pytest

from ebbstore import Conflict, InvalidInput, Worker
from tests.aio.fixtures import StalledFile, turns
from tests.values.uploads import MIB, sidecars

pytestmark = pytest.mark.anyio


class Abandon(Exception):
    pass


@pytest.fixture(params=[True, False], ids=["commits", "rolls back"])
def commits(request):
    return request.param


def leave(commits):
    if not commits:
        raise Abandon


def say(store, value, **options):
    return store.messages.append("chat", "user", value, **options)


async def said(store):
    return [e.value for e in await store.conversations.timeline("chat", full=True, budget=None)]


async def test_the_writes_of_child_tasks_share_the_batchs_fate(astore, commits):
    with suppress(Abandon):
        async with astore.batch():
            await asyncio.gather(say(astore, "a"), say(astore, "b"))
            await asyncio.wait_for(say(astore, "c"), 20)
            await asyncio.create_task(say(astore, "d"))
            async with asyncio.TaskGroup() as group:
                group.create_task(say(astore, "e"))
            assert await said(astore) == []
            leave(commits)
    assert await said(astore) == (list("abcde") if commits else [])


@pytest.mark.sqlite_only
async def test_tasks_from_before_the_block_or_with_an_empty_context_stay_out(astore):
    earlier = asyncio.create_task(say(astore, "earlier"))
    with suppress(Abandon):
        async with astore.batch():
            await earlier
            await asyncio.create_task(say(astore, "apart"), context=Context())
            raise Abandon
    assert await said(astore) == ["earlier", "apart"]


@pytest.mark.sqlite_only
async def test_a_task_that_outlives_the_block_goes_on_by_itself_and_in_order(astore, commits):
    inside, ending = asyncio.Event(), asyncio.Event()

    async def child():
        await say(astore, b"inside")
        inside.set()
        await ending.wait()
        with nullcontext() if commits else pytest.raises(Conflict):
            await say(astore, "after")
        with nullcontext() if commits else pytest.raises(Conflict):
            await astore.conversations.erase("other")

    await astore.conversations.update("other")
    with suppress(Abandon):
        async with astore.batch():
            task = asyncio.create_task(child())
            await inside.wait()
            ending.set()
            leave(commits)
    await task
    assert await said(astore) == ([b"inside", "after"] if commits else [])


async def test_a_write_under_way_at_the_end_shares_the_batchs_fate(astore, url, commits):
    data = os.urandom(5 * MIB)
    file = StalledFile(data, at=3 * MIB)

    async def block():
        async with astore.batch():
            await say(astore, "first")
            children.append(asyncio.create_task(say(astore, file)))
            await file.stalled()
            ending.set()
            leave(commits)

    children, ending = [], asyncio.Event()
    parent = asyncio.create_task(block())
    await ending.wait()
    if commits:
        assert await said(astore) == []
        file.go.set()
        await parent
        assert await said(astore) == ["first", data]
    else:
        with pytest.raises(Abandon):
            await parent
        file.go.set()
        with pytest.raises(Conflict, match="rolled back"):
            await children[0]
        assert (await said(astore), sidecars(url)) == ([], (0, 0))


@pytest.mark.sqlite_only
async def test_a_fork_under_way_is_rolled_back_with_the_batch(astore):
    await say(astore, "hi")
    with suppress(Abandon):
        async with astore.batch():
            fork = asyncio.create_task(astore.conversations.fork("chat", "copy"))
            await turns(1)
            raise Abandon
    with pytest.raises(Conflict, match="rolled back"):
        await fork
    assert await astore.conversations.get("copy") is None


async def test_large_values_of_concurrent_children_all_arrive_whole(astore):
    values = [os.urandom(size) for size in (3 * MIB, 70_000, MIB, 5 * MIB, 9, 2 * MIB) * 2]

    async def nested(value):
        async with astore.batch():
            return await say(astore, value)

    async with astore.batch():
        messages = await asyncio.gather(
            *[say(astore, value) for value in values[:3]],
            *[say(astore, io.BytesIO(value)) for value in values[3:6]],
            *map(nested, values[6:]),
        )
    assert [await astore.values.read(message.ref) for message in messages] == values
    assert (await astore.audit.verify()).ok
    assert (await astore.stats()).pending_bytes == 0


@pytest.mark.sqlite_only
async def test_many_nested_batches_do_not_pile_their_values_up_in_memory(astore, url):
    async with astore.batch():
        for _ in range(8):
            async with astore.batch():
                await say(astore, os.urandom(MIB))
        assert sidecars(url)[0] >= 6


@pytest.mark.sqlite_only
async def test_a_cancelled_child_stops_no_sibling(astore, url):
    data = os.urandom(4 * MIB)
    files = [StalledFile(os.urandom(4 * MIB), at=3 * MIB), StalledFile(data, at=3 * MIB)]
    async with astore.batch():
        doomed, sibling = [asyncio.create_task(say(astore, file)) for file in files]
        for file in files:
            await file.stalled()
        doomed.cancel()
        await turns(3)
        for file in files:
            file.go.set()
        await asyncio.wait([doomed, sibling])
    assert (await said(astore), sidecars(url)) == ([data], (1, 16))


@pytest.mark.sqlite_only
async def test_a_childs_nested_batch_that_fails_drops_only_its_own_writes(astore):
    step = asyncio.Barrier(3)

    async def write(name):
        for number in "12":
            await say(astore, name + number)
            await step.wait()

    async def nested(name):
        async with astore.batch():
            await write(name)
            leave(name == "good")

    async with astore.batch():
        await asyncio.gather(nested("bad"), write("plain"), nested("good"), return_exceptions=True)
    assert await said(astore) == ["plain1", "plain2", "good1", "good2"]


@pytest.mark.sqlite_only
async def test_a_nested_batch_that_outlives_the_block_stays_whole(astore, url, commits):
    inside, after, data = asyncio.Event(), asyncio.Event(), os.urandom(3 * MIB)

    async def child():
        async with astore.batch():
            await say(astore, data)
            inside.set()
            await after.wait()
            await say(astore, "late")

    with suppress(Abandon):
        async with astore.batch():
            await say(astore, "outer")
            task = asyncio.create_task(child())
            await inside.wait()
            leave(commits)
    assert await said(astore) == (["outer"] if commits else [])
    after.set()
    if commits:
        await task
        assert await said(astore) == ["outer", data, "late"]
    else:
        with pytest.raises(Conflict, match="rolled back"):
            await task
        assert (await said(astore), sidecars(url)) == ([], (0, 0))


async def test_children_with_one_key_get_one_record(astore):
    async with astore.batch():
        writes = [say(astore, "same", key="k") for _ in range(5)]
        records = await asyncio.gather(*writes)
        rivals = [say(astore, text, key="other") for text in "xy"]
        outcomes = await asyncio.gather(*rivals, return_exceptions=True)
    assert records == [await astore.messages.get(records[0].id)] * 5
    (winner,) = [outcome for outcome in outcomes if not isinstance(outcome, Conflict)]
    assert await said(astore) == ["same", winner.ref.preview]


@pytest.mark.sqlite_only
async def test_a_repeat_is_stored_although_the_first_under_its_key_is_dropped(astore):
    first, repeated, data = asyncio.Event(), asyncio.Event(), os.urandom(3 * MIB)

    async def doomed():
        with suppress(Abandon):
            async with astore.batch():
                await say(astore, data, key="k")
                first.set()
                await repeated.wait()
                raise Abandon

    async with astore.batch(), asyncio.TaskGroup() as group:
        group.create_task(doomed())
        await first.wait()
        record = await say(astore, data, key="k")
        repeated.set()
    assert await astore.messages.get(record.id) == record
    assert await said(astore) == [data]


@pytest.mark.sqlite_only
async def test_a_child_cannot_erase_while_the_batch_is_open(astore):
    async with astore.batch():
        with pytest.raises(InvalidInput, match="batch"):
            await asyncio.create_task(astore.conversations.erase("chat"))


async def test_a_blocking_batch_takes_in_tasks_and_their_threads(store, astore, commits):
    values = [os.urandom(3 * MIB) for _ in range(3)]

    async def child():
        say(store, b"task")

    with suppress(Abandon), store.batch():
        await asyncio.gather(child(), *[asyncio.to_thread(say, store, value) for value in values])
        assert await said(astore) == []
        leave(commits)
    assert sorted(await said(astore)) == (sorted([b"task", *values]) if commits else [])


@pytest.mark.sqlite_only
async def test_a_worker_started_in_a_batch_writes_by_itself(astore):
    async def handle(attempt):
        await attempt.append("assistant", "answer")

    sent = await astore.submissions.admit("chat", "question")
    with suppress(Abandon):
        async with astore.batch():
            async with Worker(astore, handle):
                await astore.submissions.wait(sent.id, 20)
            raise Abandon
    assert await said(astore) == ["question", "answer"]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("fails_at", ["block", "commit"])
async def test_the_tasks_of_a_failed_batch_write_nothing_later(astore, nested, fails_at):
    over = asyncio.Event()

    async def write():
        await astore.messages.append("chat", "user", "half")

    async def in_a_batch():
        async with astore.batch():
            await write()

    async def later(call):
        await over.wait()
        for _ in range(2):
            with pytest.raises(Conflict, match="rolled back"):
                await call()

    calls = write, in_a_batch, lambda: astore.conversations.update("chat", title="half")
    with pytest.raises(LookupError):
        async with astore.batch():
            async with astore.batch() if nested else nullcontext():
                tasks = [asyncio.create_task(later(call)) for call in calls]
            if fails_at == "block":
                raise KeyError
            await astore.submissions.abort("f" * 32)
    over.set()
    await asyncio.gather(*tasks)
    assert await astore.audit.position() == 0
    await asyncio.create_task(write())  # the batch's own task goes on as before
