"""Each operation is cancelled at its first await, then at its second, and so on to its end."""

import asyncio
import gc
import io
import itertools
import os
from contextlib import suppress
from functools import partial

import anyio
import pytest

from ebbstore import AsyncStore, Attachment, StreamBroken
from tests.aio.fixtures import CancelAt, StalledFile, locked, turns, until
from tests.support import sql

pytestmark = pytest.mark.anyio

LARGE = os.urandom(3 * 2**20)  # enough to be staged before its commit


@pytest.fixture(
    params=[{}, {"late": True}, {"late": True, "again": True}], ids=["early", "late", "again"]
)
def rounds(request):
    """Yields a conversation for each round, after `operation(conversation)` was cancelled in it."""

    async def rounds(operation, before=None):
        for n in itertools.count():
            name = f"round {n}"
            subject = await before(name) if before else name
            if not await CancelAt(operation(subject), n, **request.param).run():
                assert n, "it never suspended"
                return
            yield subject

    return rounds


async def settled(store):
    """Writes commit in order, so those of a cancelled task are done before this one is."""
    await store.messages.append("barrier", "user", "x")


async def no_staged_parts(url):
    return not sql(url, "SELECT 1 FROM blobs WHERE fingerprint IS NULL")


async def test_a_cancelled_admission_happens_whole_or_not_at_all(astore, url, rounds):
    def admit(name):
        files = [Attachment(io.BytesIO(name.encode() + LARGE)), Attachment(b"small")]
        return astore.submissions.admit(name, "m" * 5000, attachments=files)

    async for name in rounds(admit):
        await settled(astore)
        for entry in await astore.conversations.timeline(name):
            submission = await astore.submissions.get(entry.id)
            refs = (submission.message, *submission.attachments)
            values = [await astore.values.read(ref) for ref in refs]
            assert values == ["m" * 5000, name.encode() + LARGE, b"small"]
        await until(lambda: no_staged_parts(url))
    assert (await astore.audit.verify()).problems == ()


async def test_a_cancelled_batch_happens_whole_or_not_at_all(astore, rounds):
    async def write(name):
        async with astore.batch():
            await astore.messages.append(name, "user", "a", key="a")
            await astore.outputs.record(name, "b" * 50_000, tool="t")

    async for name in rounds(write):
        await settled(astore)
        entries = await astore.conversations.timeline(name, full=True)
        assert [entry.value for entry in entries] in ([], ["a", "b" * 50_000])
    assert (await astore.audit.verify()).problems == ()


async def test_a_cancelled_claim_leaves_its_submission_queued_and_uncounted(astore, rounds):
    admitted = await astore.submissions.admit("c", "work", max_attempts=1)
    async for _ in rounds(lambda _: astore.submissions.claim("w")):
        await settled(astore)
        assert await until(astore.submissions.runnable) == [admitted]
    assert (await astore.submissions.get(admitted.id)).attempts == 1


@pytest.mark.sqlite_only
async def test_a_claim_cancelled_just_before_the_store_closes_is_given_back(astore, url, clock):
    admitted = await astore.submissions.admit("c", "work")
    with locked(url):
        claim = asyncio.create_task(astore.submissions.claim("w"))
        await turns(3)
        claim.cancel()
        await asyncio.wait([claim])
        closing = asyncio.create_task(astore.close())
        await asyncio.wait([closing], timeout=0.2)
    await closing
    async with AsyncStore(url, clock=clock, scheduler=False) as again:
        assert await again.submissions.runnable() == [admitted]


async def test_a_cancelled_stream_block_ends_its_stream_and_keeps_its_text(astore, rounds):
    appended = {}

    async def write(name):
        async with astore.streams.start(name) as writer:
            for text in ("one ", "two"):
                await writer.append(text)
                appended[name] = appended.get(name, "") + text
                await writer.flush()

    async for name in rounds(write):
        await settled(astore)
        for entry in await astore.conversations.timeline(name):
            text = ""
            with suppress(StreamBroken):
                async with asyncio.timeout(20):
                    async for chunk in astore.streams.follow(entry.id):
                        text += chunk.data
            assert text == appended.get(name, "")


async def test_a_cancel_scope_around_a_stream_block_ends_the_stream(astore):
    with anyio.CancelScope() as scope:
        async with astore.streams.start("c") as writer:
            await writer.append("seen")
            scope.cancel()
            await anyio.sleep_forever()
    follower = astore.streams.follow(writer.id)
    async with asyncio.timeout(20):
        assert (await anext(follower)).data == "seen"
        with pytest.raises(StreamBroken) as caught:
            await anext(follower)
    assert caught.value.stream.state in ("failed", "interrupted")


async def test_a_cancelled_outcome_ends_the_submission_and_its_stream_or_neither(astore, rounds):
    async def begin(name):
        await astore.submissions.admit(name, "work")
        attempt = await astore.submissions.claim("w")
        await (await attempt.stream()).append("text")
        return attempt

    async for attempt in rounds(lambda attempt: attempt.complete(), begin):
        await settled(astore)
        submission = await astore.submissions.get(attempt.submission.id)
        stream = await astore.streams.get(submission.stream_id)
        if (submission.state, stream.state) == ("running", "streaming"):
            await attempt.complete()
        submission, stream = (
            await astore.submissions.get(submission.id),
            await astore.streams.get(stream.id),
        )
        assert (submission.state, stream.state) == ("completed", "completed")
        assert await astore.values.read(stream.message) == "text"


async def test_follow_ups_taken_in_by_a_cancelled_join_are_given_to_the_next(astore, rounds):
    async def begin(name):
        await astore.submissions.admit(name, "first")
        attempt = await astore.submissions.claim("w")
        await astore.submissions.admit(name, "second")
        return attempt

    async for attempt in rounds(lambda attempt: attempt.join(), begin):
        assert [guest.message.preview for guest in await attempt.join()] == ["second"]


async def test_a_follower_that_timed_out_carries_on_without_a_gap(astore):
    writer = await astore.streams.start("c")
    follower, seen = astore.streams.follow(writer.id), []

    async def take():
        seen.append((await anext(follower)).data)

    for n in range(6):
        await writer.append(str(n))
        await CancelAt(take(), n % 2, late=True).run()
    await writer.complete()
    assert seen + [chunk.data async for chunk in follower] == list("012345")


@pytest.mark.sqlite_only
async def test_a_cancelled_upload_stops_reading_its_file(astore, url):
    file = StalledFile(LARGE * 3, at=len(LARGE))
    upload = asyncio.create_task(astore.outputs.record("c", file, tool="t"))
    await file.stalled()
    assert not await no_staged_parts(url)
    upload.cancel()
    await turns(3)
    file.go.set()
    with suppress(asyncio.CancelledError):
        await upload
    assert upload.cancelled()
    assert file.tell() < 2 * len(LARGE)
    assert await astore.conversations.timeline("c") == []
    assert await no_staged_parts(url)


@pytest.mark.sqlite_only
async def test_an_upload_in_a_cancel_scope_leaves_no_staged_parts(astore, url):
    file = StalledFile(os.urandom(9 * 2**20), at=len(LARGE))
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: astore.outputs.record("c", file, tool="t"))
        await file.stalled()
        group.cancel_scope.cancel()
        asyncio.get_running_loop().call_later(0.05, file.go.set)
    await until(lambda: no_staged_parts(url))
    assert await astore.conversations.timeline("c") == []


@pytest.mark.sqlite_only
async def test_a_cancelled_upload_logs_nothing(astore, caplog):
    file = StalledFile(LARGE)
    upload = asyncio.create_task(astore.outputs.record("c", file, tool="t"))
    await file.stalled()
    upload.cancel()
    await turns(3)
    file.go.set()
    await asyncio.wait([upload])
    del upload
    gc.collect()
    assert caplog.records == []


@pytest.mark.parametrize("late", [False, True])
async def test_a_spawn_that_is_cancelled_and_called_again_admits_one_child(astore, late):
    await astore.submissions.admit("chat", "go")
    attempt = await astore.submissions.claim("worker")
    for n in itertools.count():
        spawn = partial(attempt.spawn, f"child {n}", f"side {n}", "pay", queue="children")
        if not await CancelAt(spawn(), n, late).run():
            break
        child = await spawn()
        assert await astore.submissions.list(conversation=f"side {n}") == [child]
    assert n > 0


@pytest.mark.sqlite_only
async def test_a_spawn_that_times_out_behind_a_lock_admits_one_child(astore, url):
    await astore.submissions.admit("chat", "go")
    attempt = await astore.submissions.claim("worker")
    with locked(url):
        for _ in range(2):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(attempt.spawn("refund", "side", "pay"), 0.1)
    child = await attempt.spawn("refund", "side", "pay")
    await attempt.renew()  # it queues behind the writes that were cancelled
    assert await astore.submissions.list(conversation="side") == [child]
