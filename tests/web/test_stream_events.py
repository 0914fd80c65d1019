import asyncio
import base64
from functools import partial
from itertools import pairwise

import pytest
from sse_starlette import EventSourceResponse
from starlette.requests import Request

from ebbstore import Attachment, InvalidInput
from ebbstore.web import stream_response
from tests.support import noise, output_of, sql
from tests.web import client
from tests.web.client import AWKWARD_CHUNKS, chunks, end, result, write

pytestmark = pytest.mark.anyio


@pytest.fixture
def connect(astore):
    return partial(client.connect, stream_response, astore)


@pytest.fixture
async def writer(astore):
    return await write(await astore.streams.start("c"), "a", "b")


async def test_stored_chunks_come_first_then_live_ones_then_the_end(connect, writer):
    connection = await connect(writer.id)
    assert connection.headers["content-type"].startswith("text/event-stream")
    assert await connection.read(2) == chunks("a", "b")
    await writer.append("c")
    assert await connection.read(1) == chunks("c")
    await writer.complete()
    assert await connection.read() == [end("completed")]


async def test_it_resumes_after_any_event_and_a_reconnect_after_the_end_is_a_204(connect, writer):
    await writer.complete()
    events = await (await connect(writer.id)).take()
    assert len(events) == 3
    for seen, event in enumerate(events, 1):
        connection = await connect(writer.id, event.id)
        assert connection.status == (204 if event.name == "end" else 200)
        assert await connection.take() == events[seen:]


@pytest.mark.sqlite_only
async def test_any_text_arrives_unchanged_and_forges_no_event(connect, writer):
    await (await write(writer, *AWKWARD_CHUNKS)).complete()
    events = await (await connect(writer.id)).read()
    assert events == [*chunks("a", "b", *AWKWARD_CHUNKS), end("completed")]


@pytest.mark.sqlite_only
async def test_pings_on_an_idle_connection_leave_the_cursor_alone(connect, writer, monkeypatch):
    monkeypatch.setattr(EventSourceResponse, "DEFAULT_PING_INTERVAL", 0.001)
    first = await connect(writer.id)
    cursor = (await first.take(2))[-1].id
    await first.close()
    second = await connect(writer.id, cursor)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(second.take(1), 0.1)
    await second.close()
    assert second.parser.last_id == cursor


@pytest.mark.sqlite_only
async def test_a_client_that_leaves_costs_no_task_and_stops_no_writer(connect, writer):
    await (await connect(writer.id)).close()
    before = asyncio.all_tasks()
    connection = await connect(writer.id)
    await connection.take(2)
    await connection.close()
    assert asyncio.all_tasks() <= before
    assert (await writer.complete()).state == "completed"


@pytest.mark.sqlite_only
async def test_an_errors_text_is_sent_only_on_request(connect, writer):
    await writer.fail(OSError("password=hunter2"))
    assert (await (await connect(writer.id)).read())[-1] == end("failed")
    revealed = await (await connect(writer.id, reveal_error=True)).read()
    assert revealed[-1] == end("failed", "OSError: password=hunter2")


async def test_an_abandoned_stream_ends_as_interrupted(astore, connect, writer, clock):
    connection = await connect(writer.id)
    await connection.take(2)
    clock.advance(hours=1)
    await astore.tick()
    assert (await connection.read())[-1] == end("interrupted")


async def test_after_expiry_the_message_replaces_whatever_the_client_holds(connect, writer, clock):
    await writer.complete()
    cursor = (await (await connect(writer.id)).take())[0].id
    clock.advance(minutes=10)
    events = await (await connect(writer.id, cursor)).take()
    assert [event[:2] for event in events] == [result("ab"), end("completed")]
    assert await (await connect(writer.id)).take() == events
    assert await (await connect(writer.id, events[0].id)).take() == events[1:]


@pytest.mark.sqlite_only
async def test_chunks_that_expire_in_mid_read_give_way_to_the_message(connect, writer, clock):
    texts = [noise(200_000) for _ in range(30)]
    await (await write(writer, *texts)).complete()
    connection = await connect(writer.id)
    await connection.take(1)
    clock.advance(minutes=10)
    assert (await connection.read())[-2:] == [result("".join(["ab", *texts])), end("completed")]


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("\r\n\udcff", result("\r\n\udcff")),
        ([2**80, float("nan")], result(f"[{2**80},NaN]", "json", "application/json")),
        (
            Attachment(b"\xff\x00", "image/png"),
            result(base64.b64encode(b"\xff\x00").decode(), "bytes", "image/png"),
        ),
    ],
    ids=["text", "json", "bytes"],
)
async def test_a_message_of_any_kind_is_sent_exactly(connect, writer, clock, message, expected):
    await writer.complete(message)
    clock.advance(minutes=10)
    assert await (await connect(writer.id)).read() == [expected, end("completed")]


@pytest.mark.sqlite_only
async def test_a_stream_with_no_chunks_sends_its_message_if_it_has_one(astore, connect):
    for message, expected in [("all at once", [result("all at once")]), (None, [])]:
        stream = await (await astore.streams.start("c")).complete(message)
        assert await (await connect(stream.id)).read() == [*expected, end("completed")]


async def test_an_emoji_split_over_chunks_is_whole_in_the_result(connect, writer, clock):
    await (await write(writer, "\ud83c", "", "\udf0a")).complete()
    clock.advance(minutes=10)
    assert await (await connect(writer.id)).read() == [result("ab🌊"), end("completed")]


async def test_an_expired_partial_message_is_sent_as_a_preview_and_no_content(
    connect, writer, clock
):
    stream = await (await write(writer, noise(40_000))).fail("broken")
    clock.advance(days=7)
    events = await (await connect(writer.id)).read()
    assert events == [result(None, preview=stream.message.preview), end("failed")]


async def test_an_erasure_ends_the_response_and_a_reconnect_is_a_404(astore, connect, writer):
    connection = await connect(writer.id)
    await connection.take(2)
    await astore.conversations.erase("c")
    assert await connection.read() == [end("erased")]
    assert (await connect(writer.id, connection.parser.last_id)).status == 404


@pytest.mark.sqlite_only
async def test_damage_is_logged_and_ends_the_response(connect, writer, url, caplog):
    await writer.complete()
    sql(url, "DELETE FROM segments")
    connection = await connect(writer.id)
    assert await connection.read() == [end("damaged")]
    assert writer.id in caplog.text
    assert (await connect(writer.id, connection.parser.last_id)).status == 204


async def test_closing_the_store_ends_the_response_with_no_last_event(astore, connect, writer):
    connection = await connect(writer.id)
    await connection.take(2)
    await astore.close()
    assert await connection.read() == []


@pytest.mark.sqlite_only
async def test_a_bad_cursor_is_a_400(astore, connect, writer):
    other = await write(await astore.streams.start("c"), "x")
    ahead = [f"{writer.id}.{rest}" for rest in ("0.3", "1.0", "0.end", "0.result")]
    malformed = [f"{writer.id}.0.{rest}" for rest in ("-1", "", "1 ", "²", "9" * 5000)]
    for cursor in ["1", "junk", f"{other.id}.0.1", *ahead, *malformed]:
        connection = await connect(writer.id, cursor)
        assert (connection.status, await connection.take()) == (400, []), cursor


@pytest.mark.sqlite_only
async def test_an_empty_cursor_is_no_cursor(connect, writer):
    await writer.complete()
    assert await (await connect(writer.id, "")).read() == [*chunks("a", "b"), end("completed")]


async def test_an_unknown_id_is_a_404(astore, connect):
    message = await astore.messages.append("c", "user", "not a stream")
    for id in ("0" * 32, "", "\x00'\r\n\udcff", message.id):
        for cursor in (None, "junk"):
            connection = await connect(id, cursor)
            assert (connection.status, await connection.take()) == (404, [])


@pytest.mark.sqlite_only
async def test_a_blocking_store_is_refused(store):
    with pytest.raises(InvalidInput, match="AsyncStore"):
        await client.connect(stream_response, store, "0" * 32)


def test_without_the_extra_the_import_names_it():
    code = """
        import sys
        sys.modules["sse_starlette"] = None
        try:
            from ebbstore.web import stream_response
        except ImportError as error:
            print(error)
    """
    assert "`web` extra" in output_of(code)


@pytest.mark.sqlite_only
async def test_replaying_a_long_stream_gives_other_tasks_their_turns(astore):
    writer = await write(await astore.streams.start("c"), *["a"] * 5000)
    await writer.complete()
    response = await stream_response(astore, Request({"type": "http", "headers": []}), writer.id)
    sent, seen = [], []

    async def watch():
        while True:
            seen.append(len(sent))
            await asyncio.sleep(0)

    watching = asyncio.create_task(watch())
    async for event in response.body_iterator:
        sent.append(event)
    watching.cancel()
    assert max(b - a for a, b in pairwise([*seen, len(sent)])) <= 100 < 5000 < len(sent)


@pytest.mark.sqlite_only
async def test_a_large_message_is_exact_wherever_its_pieces_are_cut(astore, connect):
    text, data = '🙂é\ud83d"\n' * 400_000, bytes(range(256)) * 4001
    for message, expected in [
        (text, result(text)),
        (Attachment(data, '""'), result(base64.b64encode(data).decode(), "bytes", '""')),
    ]:
        stream = await (await astore.streams.start("c")).complete(message)
        assert await (await connect(stream.id)).read() == [expected, end("completed")]
