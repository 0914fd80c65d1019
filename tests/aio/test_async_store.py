import asyncio
import inspect
import io
import os
import sqlite3
import threading

import pytest

import ebbstore
from ebbstore import AsyncStore, Conflict, StoreClosed
from tests.aio.fixtures import StalledFile, locked, turns, until
from tests.servers import eventually
from tests.support import raw, sql

pytestmark = pytest.mark.anyio

LARGE = os.urandom(2**21 + 1)  # enough to be staged before its commit


@pytest.fixture
def statements(monkeypatch):
    """Each statement that SQLite runs, with its thread."""
    connect, seen = sqlite3.connect, []

    def traced(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.set_trace_callback(lambda text: seen.append((text, threading.get_ident())))
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    return seen


def names(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


async def values(store, conversation):
    return [entry.value for entry in await store.conversations.timeline(conversation, full=True)]


@pytest.mark.sqlite_only
async def test_it_has_the_names_and_signatures_of_store(store, astore):
    for name in "ab":
        store.submissions.admit(name, "work")
    attempts = store.submissions.claim("w"), await astore.submissions.claim("w")
    sections = [
        n for n in names(store) if type(getattr(store, n)).__module__.startswith("ebbstore")
    ]
    pairs = [
        (store, astore),
        attempts,
        (attempts[0].stream(), await attempts[1].stream()),
        (ebbstore.ProjectionRun, ebbstore.AsyncProjectionRun),
        *[(getattr(store, name), getattr(astore, name)) for name in sections],
    ]
    assert "submissions" in sections
    assert parameters(ebbstore.Store) == parameters(AsyncStore)
    for blocking, awaited in pairs:
        assert names(blocking) == names(awaited)
        for name in names(blocking):
            if callable(method := getattr(blocking, name)):
                assert parameters(method) == parameters(getattr(awaited, name)), name
                assert not inspect.iscoroutinefunction(method), name


async def test_it_opens_on_first_use_and_refuses_work_once_closed(url):
    store = AsyncStore(url)
    first = await asyncio.gather(*[store.messages.append("c", "user", "hi", key="k") for _ in "ab"])
    assert first[0] == first[1]
    await store.close()
    await store.close()
    with pytest.raises(StoreClosed):
        await store.messages.get(first[0].id)


@pytest.mark.sqlite_only
def test_one_store_serves_one_loop_after_another(url):
    store = AsyncStore(url)
    asyncio.run(store.messages.append("c", "user", "one"))
    asyncio.run(store.messages.append("c", "user", "two"))
    assert asyncio.run(values(store, "c")) == ["one", "two"]
    asyncio.run(store.close())


@pytest.mark.sqlite_only
async def test_the_loop_and_reads_run_on_while_the_database_is_locked(astore, url):
    writer = await astore.streams.start("s")
    await astore.messages.append("c", "user", "before")
    await astore.conversations.update("e")
    await astore.submissions.admit("q", "work")
    attempt = await astore.submissions.claim("w")
    with locked(url):
        await writer.append("buffered")
        writes = [
            astore.messages.append("c", "user", "during"),
            astore.outputs.record("o", "x" * 100_000, tool="t"),
            astore.submissions.admit("r", "work"),
            astore.conversations.pin("c"),
            astore.conversations.erase("e"),
            astore.streams.start("s"),
            astore.audit.rebuild(),
            attempt.complete(),
            writer.complete(),
        ]
        tasks = [asyncio.ensure_future(write) for write in writes]
        for _ in range(20):
            assert await values(astore, "c") == ["before"]
        assert not any(task.done() for task in tasks)
    await asyncio.gather(*tasks)
    assert await values(astore, "c") == ["before", "during"]


STALLED = {
    "large values": lambda store, n: store.outputs.record("o", LARGE, tool="t"),
    "files": lambda store, n: store.outputs.record("o", io.BytesIO(LARGE), tool="t"),
    "erasures": lambda store, n: store.conversations.delete_thread(f"e{n}"),
    "rebuilds": lambda store, n: store.audit.rebuild(),
    "compactions": lambda store, n: store.compact(),
    "ticks": lambda store, n: store.tick(),
    "reconciliations": lambda store, n: store.submissions.reconcile(),
}


@pytest.mark.sqlite_only
@pytest.mark.parametrize("kind", STALLED)
async def test_no_number_of_stalled_writes_holds_up_a_read(astore, url, clock, kind):
    message = await astore.messages.append("c", "user", "m" * 50_000)
    await astore.outputs.record("due", "x" * 50_000, tool="t")
    await astore.submissions.admit("lapsed", "work")
    await astore.submissions.claim("w")
    clock.advance(days=8)
    with locked(url):
        writes = asyncio.gather(*[STALLED[kind](astore, n) for n in range(70)])
        await turns(3)
        async with asyncio.timeout(20):
            assert await values(astore, "c") == ["m" * 50_000]
            assert await astore.values.read(message.ref) == "m" * 50_000
            assert await (await astore.values.open(message.ref)).read(1) == b"m"
            assert await astore.messages.get(message.id) == message
            assert (await astore.stats()).next_due == await astore.next_due()
            assert (await astore.audit.verify()).ok
        assert not writes.done()
    await writes


@pytest.mark.postgres_only
async def test_stalled_large_writes_leave_connections_for_reads(astore, url):
    async def stalled():
        return len(sql(url, "SELECT 1 FROM pg_locks WHERE NOT granted")) >= 4

    await astore.messages.append("c", "user", "before")
    with raw(url) as run:
        run("BEGIN")
        run("LOCK parts IN SHARE MODE")
        files = [io.BytesIO(LARGE) for _ in range(20)]
        writes = asyncio.gather(*[astore.outputs.record("o", file, tool="t") for file in files])
        await until(stalled)
        await asyncio.to_thread(eventually, lambda: all(file.tell() >= 2**21 for file in files))
        async with asyncio.timeout(20):
            for _ in range(200):
                assert await values(astore, "c") == ["before"]
        assert not writes.done()
    await writes


async def test_the_loop_and_other_writes_run_on_while_a_file_read_blocks(astore):
    file = StalledFile(b"slow")
    upload = asyncio.create_task(astore.outputs.record("c", file, tool="t"))
    await file.stalled()
    await astore.messages.append("c", "user", b"fast")
    file.go.set()
    await upload
    assert await values(astore, "c") == [b"fast", b"slow"]


@pytest.mark.sqlite_only
async def test_no_statement_runs_in_the_loops_thread(url, tmp_path, statements):
    async with AsyncStore(url) as store:
        async with store.batch():
            output = await store.outputs.record("c", "x" * 50_000, tool="t", key="k")
        async with store.values.open(output.ref) as file:
            await file.seek(49_999)
            assert [piece async for piece in file] == [b"x"]
        admitted = await store.submissions.admit("c", {"a": 1})
        attempt = await store.submissions.claim("w")
        async with attempt.stream() as writer:
            await writer.append("text")
        await attempt.complete()
        await store.submissions.wait(admitted.id)
        assert [chunk.data async for chunk in store.streams.follow(writer.id)] == ["text"]
        last = [entry async for entry in store.audit.replay()][-1]
        await store.audit.state_at("c", last.position)
        await anext(store.subscribe())
        await store.conversations.fork("c", "d")
        await store.conversations.erase("c")
        await store.backup(tmp_path / "copy.db")
        for call in (store.tick, store.next_due, store.stats, store.compact, store.audit.verify):
            await call()
    assert statements
    assert [text for text, thread in statements if thread == threading.get_ident()] == []


@pytest.mark.postgres_only
async def test_concurrent_tasks_share_commits_in_postgresql(astore, url):
    await asyncio.gather(*[astore.messages.append(f"c{n}", "user", "hi") for n in range(100)])
    assert len(sql(url, "SELECT DISTINCT xmin::text FROM timeline")) == 1


@pytest.mark.sqlite_only
async def test_concurrent_tasks_share_commits_in_sqlite(url, statements):
    async with AsyncStore(url, scheduler=False) as store:
        statements.clear()
        await asyncio.gather(*[store.messages.append(f"c{n}", "user", "hi") for n in range(100)])
        assert [text for text, _ in statements].count("COMMIT") == 1


async def test_a_write_that_fails_spares_those_that_share_its_commit(astore):
    writes = [astore.messages.append("c", "user", text, key=text[0]) for text in ("a", "ab", "c")]
    results = await asyncio.gather(*writes, return_exceptions=True)
    assert isinstance(results[1], Conflict)
    assert await values(astore, "c") == ["a", "c"]


async def test_interleaved_batches_commit_or_fail_each_by_itself(astore):
    both = asyncio.Barrier(2)

    async def write(name):
        async with astore.batch():
            await astore.messages.append("c", "user", f"{name} 1")
            await both.wait()
            await astore.messages.append("c", "user", f"{name} 2")
            await both.wait()
            if name == "bad":
                raise KeyError

    await asyncio.gather(write("good"), write("bad"), return_exceptions=True)
    assert await values(astore, "c") == ["good 1", "good 2"]


async def test_followers_take_no_thread_each(astore):
    admitted = await astore.submissions.admit("c", "work")
    attempt = await astore.submissions.claim("w")
    writer = await attempt.stream()
    await writer.append("first")
    await writer.flush()
    before, arrived = threading.active_count(), asyncio.Barrier(101)

    async def read():
        follower = astore.streams.follow(writer.id)
        first = await anext(follower)
        await arrived.wait()
        return [first.data] + [chunk.data async for chunk in follower]

    async def audit():
        async for entry in astore.audit.follow():
            if entry.topic == "ebb.submission.completed":
                return True
        return False

    waits = asyncio.gather(*[astore.submissions.wait(admitted.id) for _ in range(100)])
    audits = asyncio.gather(*[audit() for _ in range(100)])
    reads = asyncio.gather(*[read() for _ in range(100)])
    await arrived.wait()
    await turns(3)
    # If 300 followers had filled a pool, these would not get through.
    assert await astore.values.read((await astore.submissions.get(admitted.id)).message) == "work"
    assert threading.active_count() < before + 10
    await writer.append("second")
    await attempt.complete()
    assert await reads == [["first", "second"]] * 100
    assert {each.state for each in await waits} == {"completed"}
    assert await audits == [True] * 100


async def test_closing_the_store_releases_its_followers(astore):
    writer = await astore.streams.start("c")
    follower = asyncio.ensure_future(anext(astore.streams.follow(writer.id)))
    await astore.streams.get(writer.id)
    await astore.close()
    with pytest.raises(StoreClosed):
        await asyncio.wait_for(follower, 20)
