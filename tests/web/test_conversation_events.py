import math
from functools import partial

import pytest

from ebbstore.web import conversation_response, stream_response
from tests.support import noise
from tests.web import client
from tests.web.client import chunks, end, write

pytestmark = pytest.mark.anyio
NAME = "chat\r\nid: é"


@pytest.fixture
def connect(astore):
    return partial(client.connect, conversation_response, astore, NAME)


def brief(events):
    def one(name, data):
        if name == "entry":
            return data["kind"], data["state"], data["value"] and data["value"]["content"]
        return data["data"] if name == "chunk" else name

    return [one(*event[:2]) for event in events]


async def test_a_second_tab_gets_all_of_a_turn_as_it_happens(astore, connect):
    connection = await connect()
    id = (await astore.submissions.admit(NAME, "Q")).id
    assert brief(await connection.take(1)) == [("submission", "queued", "Q")]
    attempt = await astore.submissions.claim("w")
    assert brief(await connection.take(1)) == [("submission", "running", "Q")]
    writer = await write(await attempt.stream(), "a")
    events = await connection.take(3)
    assert brief(events) == [("stream", "streaming", None), ("submission", "running", "Q"), "a"]
    assert events[0].data["submission"] == id
    await writer.emit("end", {"ratio": math.nan})
    await writer.append(long := noise(9000))
    await attempt.complete()
    events = await connection.take(4)
    assert events[0][:2] == ("chunk", {"stream": writer.id, "type": "end", "data": {"ratio": None}})
    assert brief(events[1:]) == [
        long,
        ("stream", "completed", "a" + long),
        ("submission", "completed", "Q"),
    ]
    await astore.conversations.rewind(NAME, to=id)
    assert await connection.read(2) == [("retracted", {"id": each}) for each in (id, writer.id)]
    await astore.conversations.erase(NAME)
    assert await connection.read() == [end("erased")]
    assert [(await connect(each)).status for each in (connection.parser.last_id, None)] == [
        204,
        404,
    ]


async def test_it_resumes_in_the_middle_of_two_streams(astore, connect):
    writers = [await write(await astore.streams.start(NAME), text) for text in "ab"]
    connection = await connect()
    cursor = (await connection.take(4))[-1].id
    await connection.close()
    await (await write(writers[0], "A")).complete()
    await write(writers[1], "B")
    connection = await connect(cursor)
    events = brief(await connection.take(3))
    await connection.close()
    events.remove("B")
    assert events == ["A", ("stream", "completed", "aA")]


async def test_a_cursor_cannot_name_another_conversations_stream(astore, connect):
    other = await write(await astore.streams.start("other"), "secret")
    await astore.messages.append(NAME, "user", "hello")
    connection = await connect()
    cursor = (await connection.take(1))[0].id
    await connection.close()
    for wrong in (f"{cursor}.{other.id}-0", f"{cursor}.{'0' * 32}-0", "0" * 12 + ".1", "x"):
        assert (await connect(wrong)).status == 400
    assert await (await connect(cursor + "00")).read() == [end("restored")]


async def test_a_cursor_gets_no_chunks_of_a_hidden_stream(astore, connect):
    writer = await write(await astore.streams.start(NAME), "a")
    connection = await connect()
    cursor = (await connection.take(2))[-1].id
    await connection.close()
    await astore.conversations.retract(NAME, writer.id)
    await write(writer, "secret")
    await astore.messages.append(NAME, "user", "next")
    connection = await connect(cursor)
    events = await connection.take(2)
    await connection.close()
    assert brief(events) == ["retracted", ("message", None, "next")]
    forged = await connect(f"{events[-1].id}.{writer.id}-0")
    await astore.messages.append(NAME, "user", "last")
    assert brief(await forged.take(1)) == [("message", None, "last")]
    await forged.close()


async def test_errors_tracebacks_and_large_outputs_stay_on_the_server(astore, connect):
    await astore.submissions.admit(NAME, "Q")
    attempt = await astore.submissions.claim("w")
    await attempt.record(noise(9000), tool="read")
    try:
        raise KeyError("password")
    except KeyError as error:
        await attempt.fail(error)
    await astore.messages.append(NAME, "user", "last")
    for options, count in (({}, 3), ({"reveal_tools": True}, 3), ({"outputs": False}, 2)):
        connection = await connect(**options)
        events = await connection.take(count)
        await connection.close()
        assert "password" not in repr(events)
        assert [value for *_, value in brief(events)] == ["Q", *[None] * (count - 2), "last"]


async def test_a_typed_chunk_forges_no_event_and_outlives_the_chunks(astore, clock):
    async with astore.streams.start("chat") as writer:
        await writer.emit("end\nevent: end", {"state": "completed"})
        await writer.append("text")
    read = partial(client.connect, stream_response, astore, writer.id)
    typed = ("typed", {"type": "end\nevent: end", "data": {"state": "completed"}})
    assert await (await read()).read() == [typed, *chunks("text"), end("completed")]
    clock.advance(days=1)
    assert await (await read()).read() == [typed, *chunks("text"), end("completed")]
