"""Of the waits that a handler races, the first to be answered wins, however late the worker is."""

import asyncio
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import permutations

import pytest

from ebbstore import Suspended, WaitTimeout
from tests.aio.fixtures import astore  # noqa: F401
from tests.runs.support import HOUR, claim, start

KINDS = ("sleep", "timeout", "signal", "other signal", "child")


async def race(*runners):
    tasks = [asyncio.create_task(runner) for runner in runners]
    done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in others:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in done]


@pytest.mark.anyio
@pytest.mark.parametrize("then_step", [False, True], ids=["bare", "with a step"])
async def test_what_came_first_wins_at_every_replay(astore, clock, then_step):  # noqa: F811
    submissions = astore.submissions
    for number, order in enumerate(permutations(KINDS, 2)):
        id = (await submissions.admit(f"chat {number}", "go")).id
        child = (await submissions.admit(f"child {number}", "go", queue="children")).id

        async def runner(attempt, kind, order=order, child=child):
            hours = HOUR * (order.index(kind) + 1)
            if kind == "sleep":
                await attempt.sleep(kind, hours)
            elif kind == "child":
                await attempt.wait_settled(child)
            else:
                with suppress(WaitTimeout):
                    await attempt.wait_for(kind, timeout=hours if kind == "timeout" else None)
            return await attempt.step(kind, lambda: kind) if then_step else kind

        attempt = await submissions.claim("worker")
        with pytest.raises(Suspended):
            await race(*[runner(attempt, kind) for kind in sorted(order)])
        for kind in order:
            clock.advance(hours=1)
            if kind == "child":
                await submissions.abort(child)
            elif "signal" in kind:
                await submissions.signal(id, kind, "yes")
        clock.advance(hours=4)
        for last in (False, True):
            attempt = await submissions.claim("worker")
            assert await race(*[runner(attempt, kind) for kind in sorted(order)]) == [order[0]]
            await (attempt.complete() if last else attempt.requeue())


@pytest.mark.anyio
async def test_signals_of_one_instant_keep_their_order(astore):  # noqa: F811
    id = (await astore.submissions.admit("chat", "go")).id
    for name in "cab":
        await astore.submissions.signal(id, name, name)
    attempt = await astore.submissions.claim("worker")
    assert await race(*map(attempt.wait_for, "abc")) == ["c"]


@pytest.mark.anyio
async def test_work_after_answers_that_came_together_runs_together(astore, clock):  # noqa: F811
    id, both = (await astore.submissions.admit("chat", "go")).id, asyncio.Barrier(2)
    for name in "ab":
        clock.advance(milliseconds=10)
        await astore.submissions.signal(id, name, name)
    attempt = await astore.submissions.claim("worker")

    async def branch(name):
        await attempt.wait_for(name)
        return await attempt.step(name, both.wait)

    async with asyncio.timeout(20):
        assert sorted(await asyncio.gather(branch("a"), branch("b"))) == [0, 1]


def test_a_timer_that_ended_first_beats_a_later_signal_in_threads(store, clock):
    def first(attempt):
        with ThreadPoolExecutor(2) as pool:
            bid = pool.submit(attempt.wait_for, "bid")
            closing = pool.submit(attempt.sleep, "closing", HOUR)
            done, _ = wait([bid, closing], return_when=FIRST_COMPLETED)
        return closing in done

    attempt = start(store)
    first(attempt)
    clock.advance(hours=5)
    store.submissions.signal(attempt.submission.id, "bid", 40)
    assert first(claim(store))
