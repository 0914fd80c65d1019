from functools import partial

import pytest

from ebbstore.web import submission_response
from tests.aio.fixtures import CancelAt, until
from tests.web import client
from tests.web.client import chunks, end, result, write

pytestmark = pytest.mark.anyio

RESET = ("reset", {"attempt": 2})


@pytest.fixture
def connect(astore):
    return partial(client.connect, submission_response, astore)


@pytest.fixture
async def id(astore):
    return (await astore.submissions.admit("c", "question")).id


@pytest.fixture
def run(astore):
    async def run(*texts):
        attempt = await astore.submissions.claim("w")
        if texts:
            await write(await attempt.stream(), *texts)
        return attempt

    return run


async def cursor_after(connection, count):
    cursor = (await connection.take(count))[-1].id
    await connection.close()
    return cursor


async def test_it_waits_while_the_submission_is_queued(connect, id, run):
    connection = await connect(id)
    attempt = await run("a", "b")
    assert await connection.read(2) == chunks("a", "b")
    await attempt.complete()
    assert await connection.read() == [end("completed")]
    assert (await connect(id, connection.parser.last_id)).status == 204


async def test_the_submissions_outcome_is_the_last_event_not_its_streams(astore, connect, id, run):
    attempt = await run()
    await (await write(await attempt.stream(), "a")).complete()
    connection = await connect(id)
    assert await connection.read(1) == chunks("a")
    await attempt.fail("secret")
    assert await connection.read() == [end("failed")]
    revealed = await (await connect(id, reveal_error=True)).read()
    assert revealed == [*chunks("a"), end("failed", "secret")]


async def test_an_abort_in_the_queue_is_the_only_event(astore, connect, id):
    connection = await connect(id)
    await astore.submissions.abort(id)
    assert await connection.read() == [end("aborted")]
    assert (await connect(id, connection.parser.last_id)).status == 204


async def test_an_aborted_answer_keeps_its_text(astore, connect, id, run):
    attempt = await run("a")
    await astore.submissions.abort(id)
    await attempt.fail("stopped")
    assert await (await connect(id)).read() == [*chunks("a"), end("aborted")]


async def test_a_new_attempt_resets_the_client_even_before_it_streams(
    astore, connect, id, run, clock
):
    await run("old")
    connection = await connect(id)
    assert await connection.read(1) == chunks("old")
    clock.advance(minutes=1)
    await astore.submissions.reconcile()
    second = await run()
    assert await connection.read(1) == [RESET]
    await write(await second.stream(), "new")
    await second.complete()
    assert await connection.read() == [*chunks("new"), end("completed")]


async def test_a_cursor_from_an_earlier_attempt_is_reset_once(connect, id, run):
    first = await run("x", "y", "z")
    cursor = await cursor_after(await connect(id), 3)
    await first.requeue()
    await (await run("a", "b")).complete()
    events = await (await connect(id, cursor)).take()
    assert [event[:2] for event in events] == [RESET, *chunks("a", "b"), end("completed")]
    for seen, event in enumerate(events, 1):
        assert await (await connect(id, event.id)).take() == events[seen:]
    assert await (await connect(id)).take() == events[1:]


async def test_between_attempts_it_sends_the_rest_of_the_last_and_waits(connect, id, run):
    first = await run("x", "y")
    cursor = await cursor_after(await connect(id), 1)
    await first.requeue()
    connection = await connect(id, cursor)
    assert await connection.read(1) == chunks("y")
    await (await run()).complete()
    assert await connection.read() == [RESET, end("completed")]


async def test_a_cursor_stays_good_when_a_cancelled_claim_is_uncounted(astore, connect, id, run):
    first = await run("x")
    before = await cursor_after(await connect(id), 1)
    await first.requeue()
    assert await CancelAt(astore.submissions.claim("w"), 0, late=True).run()
    await until(astore.submissions.runnable)
    unaware, aware = await connect(id, before), await connect(id, f"{id}.2.0")
    await (await run("a")).complete()
    assert await unaware.read() == [RESET, *chunks("a"), end("completed")]
    assert await aware.read() == [*chunks("a"), end("completed")]


async def test_a_joined_submission_follows_its_host_through_a_retry(astore, connect, id, run):
    first = await run("x")
    guest = await astore.submissions.admit("c", "and another thing")
    connection = await connect(guest.id)
    await first.join()
    cursor = await cursor_after(connection, 1)
    await first.requeue()
    second = await run("a")
    connection = await connect(guest.id, cursor)
    assert await connection.read(2) == [RESET, *chunks("a")]
    await second.complete()
    assert await connection.read() == [end("completed")]
    assert (await connect(guest.id, connection.parser.last_id)).status == 204
    assert await (await connect(guest.id)).read() == [*chunks("a"), end("completed")]


async def test_after_expiry_it_sends_the_last_attempts_message(astore, connect, id, run, clock):
    first = await run("old")
    cursor = await cursor_after(await connect(id), 1)
    await first.requeue()
    await (await run("a", "b")).complete()
    clock.advance(days=30)
    await astore.tick()
    assert await (await connect(id, cursor)).read() == [RESET, result("ab"), end("completed")]


async def test_a_forked_submission_sends_its_answer(astore, connect, id, run):
    await (await run("a", "b")).complete()
    await astore.conversations.fork("c", "copy")
    copy = (await astore.conversations.timeline("copy"))[0]
    assert await (await connect(copy.id)).read() == [result("ab"), end("completed")]


async def test_an_erasure_ends_the_wait(astore, connect, id):
    connection = await connect(id)
    await astore.conversations.erase("c")
    assert await connection.read() == [end("erased")]
    assert (await connect(id)).status == 404


@pytest.mark.sqlite_only
async def test_a_cursor_that_was_never_sent_is_a_400(astore, connect, id, run):
    await run("a")
    stream_id = (await astore.submissions.get(id)).stream_id
    ahead = [f"{id}.{rest}" for rest in ("1.2", "0.1", "2.1", "3.0", "1.end", "1.result")]
    for cursor in ["0", f"{stream_id}.0.1", *ahead]:
        connection = await connect(id, cursor)
        assert (connection.status, await connection.take()) == (400, []), cursor
    assert (await connect(stream_id)).status == 404
