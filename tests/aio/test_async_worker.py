import asyncio
import itertools
import sys
import threading
from datetime import timedelta

import anyio
import pytest

from ebbstore import AsyncStore, InvalidInput, Worker
from tests.aio.fixtures import until
from tests.harness.faults import inject, real

pytestmark = pytest.mark.anyio


class Hanging:
    """A handler that streams a little and, on a first attempt, waits to be cancelled."""

    def __init__(self):
        self.started, self.cancelled = asyncio.Event(), asyncio.Event()

    async def __call__(self, attempt):
        async with attempt.stream() as writer:
            await writer.append(f"attempt {attempt.number}")
            await writer.flush()
            if attempt.number == 1:
                self.started.set()
                try:
                    await asyncio.sleep(30)
                except asyncio.CancelledError:
                    self.cancelled.set()
                    raise


async def answer(store, submission):
    return await store.values.read((await store.streams.get(submission.stream_id)).message)


async def test_handlers_run_as_concurrent_tasks_on_the_callers_loop(astore):
    together, threads = asyncio.Barrier(3), set()

    async def handler(attempt):
        threads.add(threading.get_ident())
        await together.wait()
        if attempt.submission.conversation == "c":
            raise KeyError("missing")

    admitted = [await astore.submissions.admit(name, "work") for name in "abc"]
    async with Worker(astore, handler, concurrency=3):
        settled = [await astore.submissions.wait(each.id, 20) for each in admitted]
    assert [each.state for each in settled] == ["completed", "completed", "failed"]
    assert settled[2].error == "KeyError: 'missing'"
    assert threads == {threading.get_ident()}


async def test_an_abort_cancels_the_handler_and_keeps_its_text(astore):
    handler, admitted = Hanging(), await astore.submissions.admit("c", "work")
    async with Worker(astore, handler):
        await handler.started.wait()
        await astore.submissions.abort(admitted.id)
        settled = await astore.submissions.wait(admitted.id, 20)
    assert handler.cancelled.is_set()
    assert (settled.state, await answer(astore, settled)) == ("aborted", "attempt 1")


async def test_the_deadline_cancels_the_handler(astore, clock):
    handler = Hanging()
    admitted = await astore.submissions.admit("c", "work", timeout=timedelta(seconds=5))
    async with Worker(astore, handler):
        await handler.started.wait()
        clock.advance(seconds=5)
        settled = await astore.submissions.wait(admitted.id, 20)
    assert handler.cancelled.is_set()
    assert (settled.state, settled.attempts) == ("failed", 1)
    assert "deadline" in settled.error


async def test_a_lost_lease_cancels_the_handler(astore, open_store, clock):
    handler, admitted = Hanging(), await astore.submissions.admit("c", "work")
    ahead = open_store(clock=lambda: clock() + timedelta(minutes=1))
    async with Worker(astore, handler):
        await handler.started.wait()
        assert ahead.submissions.reconcile().requeued == 1
        await asyncio.wait_for(handler.cancelled.wait(), 20)
        settled = await astore.submissions.wait(admitted.id, 20)
    assert (settled.state, await answer(astore, settled)) == ("completed", "attempt 2")


async def test_an_erasure_cancels_the_handler(astore):
    handler = Hanging()
    await astore.submissions.admit("c", "work")
    async with Worker(astore, handler):
        await handler.started.wait()
        await astore.conversations.erase("c")
        assert await asyncio.wait_for(handler.cancelled.wait(), 20)


async def test_leaving_the_block_lets_running_handlers_finish_and_claims_no_more(astore):
    started, go = asyncio.Event(), asyncio.Event()

    async def handler(attempt):
        started.set()
        await go.wait()

    admitted = [await astore.submissions.admit(name, "work") for name in "ab"]
    async with Worker(astore, handler):
        await started.wait()
        asyncio.get_running_loop().call_soon(go.set)
    states = [(await astore.submissions.get(each.id)).state for each in admitted]
    assert states == ["completed", "queued"]


async def test_cancelling_the_worker_requeues_its_work_at_once(astore):
    handler, admitted = Hanging(), await astore.submissions.admit("c", "work")
    running = asyncio.create_task(Worker(astore, handler).run())
    await handler.started.wait()
    running.cancel()
    await asyncio.wait([running])
    assert handler.cancelled.is_set()
    assert [each.id for each in await astore.submissions.runnable()] == [admitted.id]


async def test_a_cancel_scope_around_the_worker_requeues_its_work(astore):
    handler, admitted = Hanging(), await astore.submissions.admit("c", "work")
    async with anyio.create_task_group() as group:
        group.start_soon(Worker(astore, handler).run)
        await handler.started.wait()
        group.cancel_scope.cancel()
    assert [each.id for each in await until(astore.submissions.runnable)] == [admitted.id]


@pytest.mark.sqlite_only
async def test_a_worker_cancelled_at_any_moment_strands_nothing(astore, monkeypatch):
    """The cancellation comes one more turn of the loop after the claim each time."""
    loop, claim = asyncio.get_running_loop(), real("worker's claims")

    async def handler(attempt):
        await (await attempt.stream()).append("text")

    def cancel_after(turns):
        if turns:
            loop.call_soon(cancel_after, turns - 1)
        else:
            running.cancel()

    async def claim_and_count_down(*args, **kwargs):
        attempt = await claim(*args, **kwargs)
        loop.call_soon(cancel_after, turns)
        return attempt

    inject(monkeypatch, "worker's claims", claim_and_count_down)
    for turns in itertools.chain(range(4), (2**n for n in range(2, 10))):
        admitted = await astore.submissions.admit("c", "work")
        running = asyncio.create_task(Worker(astore, handler).run())
        await asyncio.wait([running])

        async def let_go():
            return not await astore.submissions.running()

        await until(let_go)
        await astore.submissions.abort(admitted.id)
        assert (await astore.submissions.get(admitted.id)).state.settled, turns


async def test_work_that_finished_as_the_worker_was_cancelled_is_completed(astore):
    async def handler(attempt):
        await (await attempt.stream()).append("done")
        loop = asyncio.get_running_loop()
        asyncio.current_task().add_done_callback(lambda _: loop.call_soon(running.cancel))

    admitted = await astore.submissions.admit("c", "work")
    running = asyncio.create_task(Worker(astore, handler).run())
    await asyncio.wait([running])
    assert (await astore.submissions.get(admitted.id)).state == "completed"


@pytest.mark.sqlite_only
async def test_an_async_handler_on_a_blocking_store_is_refused(store):
    async def handler(attempt): ...

    with pytest.raises(InvalidInput, match="AsyncStore"):
        Worker(store, handler)


async def test_a_handler_may_await_the_workers_stop(astore):
    async def handle(attempt):
        await worker.stop()

    worker = Worker(astore, handle)
    submission = await astore.submissions.admit("chat", "stop")
    await asyncio.wait_for(worker.run(), 20)
    assert (await astore.submissions.get(submission.id)).state == "completed"


async def exiting():
    await asyncio.sleep(0)
    sys.exit(2)


async def in_a_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(exiting())


async def in_an_anyio_group():
    async with anyio.create_task_group() as group:
        group.start_soon(exiting)


async def in_a_grandchild():
    await asyncio.create_task(asyncio.wait_for(exiting(), 20))


async def closing():
    raise GeneratorExit


FACTORIES = [None, lambda loop, coroutine, **options: asyncio.Task(coroutine, **options)]
FACTORIES += [asyncio.eager_task_factory] if sys.version_info >= (3, 12) else []


@pytest.mark.sqlite_only
@pytest.mark.parametrize("factory", FACTORIES)
@pytest.mark.parametrize(
    ("work", "error"),
    [
        (exiting, "SystemExit: 2"),
        (lambda: asyncio.gather(exiting()), "SystemExit: 2"),
        (in_a_grandchild, "SystemExit: 2"),
        (in_a_task_group, "BaseExceptionGroup"),
        (in_an_anyio_group, "BaseExceptionGroup"),
        (closing, "GeneratorExit"),
    ],
)
def test_an_exit_in_a_handler_or_its_tasks_fails_only_its_submission(url, factory, work, error):
    def handler(attempt):
        return work() if attempt.submission.conversation == "bad" else asyncio.sleep(0)

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        async with AsyncStore(url) as store, Worker(store, handler):
            sent = [await store.submissions.admit(name, "work") for name in ("bad", "good")]
            return [await store.submissions.wait(each.id, 10) for each in sent]

    bad, good = asyncio.run(main())
    assert (bad.state, bad.attempts, good.state) == ("failed", 1, "completed")
    assert bad.error.startswith(error)


@pytest.mark.sqlite_only
def test_the_host_keeps_its_task_factory_and_its_own_exit(url):
    handler, made = Hanging(), []

    def factory(loop, coroutine, **options):
        made.append(asyncio.Task(coroutine, **options))
        return made[-1]

    async def start_a_task(attempt):
        await (task := asyncio.create_task(asyncio.sleep(0), name="tool"))
        assert (task, task.get_name()) == (made[-1], "tool")
        await handler(attempt)

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        async with AsyncStore(url) as store, Worker(store, start_a_task):
            await store.submissions.admit("c", "work")
            await asyncio.wait_for(handler.started.wait(), 20)
            assert asyncio.get_running_loop().get_task_factory() is factory
            await asyncio.gather(exiting(), return_exceptions=True)

    with pytest.raises(SystemExit):
        asyncio.run(main())


@pytest.mark.sqlite_only
@pytest.mark.parametrize("cancel", [False, True])
async def test_a_handler_that_hangs_after_its_outcome_ends_with_the_worker(astore, clock, cancel):
    handler = Hanging()

    async def complete_and_hang(attempt):
        await attempt.complete()
        if attempt.submission.conversation == "stuck":
            handler.started.set()
            try:
                await asyncio.sleep(30)
            finally:
                handler.cancelled.set()

    _, other = [await astore.submissions.admit(name, "work") for name in ("stuck", "other")]
    worker = Worker(astore, complete_and_hang)
    running = asyncio.create_task(worker.run())
    await handler.started.wait()
    clock.advance(seconds=30)
    assert (await astore.submissions.wait(other.id, 20)).state == "completed"
    assert not handler.cancelled.is_set()
    (running.cancel if cancel else worker.stop)()
    assert await asyncio.wait([running], timeout=20) == ({running}, set())
    await asyncio.wait_for(handler.cancelled.wait(), 5)
