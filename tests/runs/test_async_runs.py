import asyncio

import pytest

from ebbstore import AsyncStore, Retry, Suspended, WaitTimeout, Worker
from tests.harness import inside
from tests.runs.support import DAY, never
from tests.support import noise

pytestmark = pytest.mark.anyio


@pytest.fixture
async def aio(url, clock):
    async with AsyncStore(url, clock=clock, scheduler=False) as store:
        yield store
        assert (await store.audit.verify()).problems == ()


async def start(store, conversation="chat"):
    await store.submissions.admit(conversation, "go")
    return await store.submissions.claim("worker")


async def waiting(store, id, *names):
    async with asyncio.timeout(30):
        async for submission in store.submissions.follow(id):
            if {wait.name for wait in submission.waits} == set(names):
                return
    pytest.fail(f"it is {submission.state}: {submission.error}")


async def in_a_group(*coroutines):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in coroutines]
    return [task.result() for task in tasks]


@pytest.mark.parametrize("together", [asyncio.gather, in_a_group])
async def test_steps_beside_waits_finish_first_and_every_wait_is_noted(
    aio, clock, together, caplog
):
    sent = []

    async def send():
        await asyncio.sleep(0.05)
        sent.append(len(sent))
        return sent[-1]

    async def handler(attempt):
        async def branch():
            return [await attempt.step(name, send) for name in ("first", "second")]

        try:
            found = await together(attempt.wait_for("a"), branch(), attempt.sleep("nap", 2 * DAY))
        except Exception:
            found = "swallowed"
        await attempt.append("assistant", found)

    id = (await aio.submissions.admit("chat", "go", max_attempts=1)).id
    async with Worker(aio, handler):
        await waiting(aio, id, "a", "nap")
        clock.advance(days=1)
        await aio.submissions.signal(id, "a", "yes")
        await waiting(aio, id, "nap")
        clock.advance(days=1)
        assert (await aio.submissions.wait(id, 30)).state == "completed"
    assert (await aio.conversations.timeline("chat"))[-1].value == ["yes", [0, 1], None]
    assert (sent, caplog.text) == ([0, 1], "")


async def test_a_step_may_wait_inside(aio):
    attempt = await start(aio)
    with pytest.raises(Suspended):
        await attempt.step("ask", lambda: attempt.wait_for("go"))
    await aio.submissions.signal(attempt.submission.id, "go", 7)
    attempt = await aio.submissions.claim("worker")
    assert await attempt.step("ask", lambda: attempt.wait_for("go")) == 7


async def test_a_signal_that_comes_while_a_step_finishes_is_not_missed(aio):
    attempt = await start(aio)

    async def slow():
        await asyncio.sleep(0.1)
        await aio.submissions.signal(attempt.submission.id, "go", 1)

    with pytest.raises(Suspended):
        await asyncio.gather(attempt.wait_for("go"), attempt.step("slow", slow))
    assert await (await aio.submissions.claim("worker")).wait_for("go") == 1


async def test_a_step_that_fails_beside_a_wait_fails_the_run(aio):
    async def broken():
        await asyncio.sleep(0.05)
        raise KeyError

    async def handler(attempt):
        await asyncio.gather(attempt.wait_for("go"), attempt.step("broken", broken))

    async with Worker(aio, handler):
        id = (await aio.submissions.admit("chat", "go")).id
        assert (await aio.submissions.wait(id, 30)).error == "KeyError"


async def test_a_step_that_finished_is_recorded_although_its_task_is_cancelled(aio):
    attempt, large = await start(aio), noise(500_000)

    def send():
        asyncio.current_task().cancel()
        return large

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(attempt.step("send", send))
    await attempt.requeue()
    assert await (await aio.submissions.claim("worker")).step("send", never) == large


async def test_a_child_that_settles_in_the_commit_of_the_wait_wakes_its_parent(aio):
    for order in (1, -1):
        parent, child = await start(aio, f"parent {order}"), await start(aio, f"child {order}")

        async def racing(suspend, *waits, child=child, order=order):
            both = suspend(*waits), child.complete()
            await asyncio.gather(*both[::order])

        inside.around_suspend(parent, racing)
        with pytest.raises(Suspended):
            await parent.wait_settled(child.submission.id)
        await (await aio.submissions.claim("worker")).complete()


async def test_a_cancelled_claim_of_a_woken_run_costs_it_nothing(aio, clock):
    attempt = await start(aio)
    with pytest.raises(Suspended):
        await attempt.sleep("nap", DAY)
    clock.advance(days=1)
    claiming = asyncio.create_task(aio.submissions.claim("worker"))
    await asyncio.sleep(0)
    claiming.cancel()
    async for entry in aio.audit.follow():
        if entry.topic == "ebb.submission.released":
            break
    clock.advance(days=1)
    resumed = await aio.submissions.claim("worker")
    assert (resumed.number, resumed.submission.deadline) == (1, clock() + DAY / 24)


@pytest.mark.parametrize("together", [asyncio.gather, in_a_group])
async def test_a_timeout_beside_other_waits_reaches_the_handler(aio, clock, together):
    async def handler(attempt):
        try:
            await together(*map(attempt.wait_for, "ab"), attempt.wait_for("c", timeout=DAY))
        except* WaitTimeout:
            await attempt.fail("nobody answered")

    id = (await aio.submissions.admit("chat", "go")).id
    async with Worker(aio, handler):
        await waiting(aio, id, "a", "b", "c")
        clock.advance(days=1)
        assert (await aio.submissions.wait(id, 10)).error == "nobody answered"


async def test_the_first_of_two_waits_to_be_answered_wins_a_race(aio):
    async def handler(attempt):
        waits = [asyncio.create_task(attempt.wait_for(name)) for name in ("yes", "no")]
        done, others = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for task in others:
            task.cancel()
        await attempt.append("assistant", done.pop().result()[:5])

    id = (await aio.submissions.admit("chat", "go")).id
    async with Worker(aio, handler):
        await waiting(aio, id, "yes", "no")
        await aio.submissions.signal(id, "no", "never" + noise(500_000))
        assert (await aio.submissions.wait(id, 10)).state == "completed"
    assert (await aio.conversations.timeline("chat"))[-1].value == "never"


async def test_a_step_that_runs_on_beside_a_failure_is_not_repeated(aio):
    sent = []

    async def send():
        await asyncio.sleep(0.1)
        sent.append("email")

    async def handler(attempt):
        async def ask():
            await asyncio.sleep(0.02)
            if attempt.number == 1:
                raise ConnectionError("429")

        async def branch():
            await attempt.step("email", send)
            await attempt.step("after", lambda: sent.append(attempt.number))

        await asyncio.gather(branch(), attempt.step("model", ask))

    async with Worker(aio, handler, retry=Retry(first=0 * DAY)):
        id = (await aio.submissions.admit("chat", "go")).id
        assert (await aio.submissions.wait(id, 10)).state == "completed"
    assert sent == ["email", 2]


async def test_a_branch_that_writes_before_its_step_is_not_cut_off_by_a_wait(aio):
    attempt, asked = await start(aio), []

    async def ask():
        await attempt.append("assistant", "I will ask for approval.")
        await attempt.record(noise(2_000_000), tool="plan")
        await attempt.step("ask", lambda: asked.append(1))

    with pytest.raises(Suspended):
        await asyncio.gather(attempt.wait_for("approval"), ask())
    assert asked == [1]
