import json
import re
from contextlib import aclosing
from datetime import UTC, datetime

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langgraph.checkpoint.base import empty_checkpoint
from pydantic_ai.conversation_store import ConversationRecord
from starlette.requests import Request

from ebbstore import AsyncStore
from ebbstore.integrations.ai_sdk import chat_messages
from ebbstore.integrations.claude_agent_sdk import EbbSessionStore
from ebbstore.integrations.langgraph import EbbSaver
from ebbstore.integrations.pydantic_ai import EbbConversationStore
from ebbstore.web import conversation_response
from tests.integrations.graphs import agent, thread
from tests.integrations.items import BIG
from tests.support import drain

pytestmark = [pytest.mark.anyio, pytest.mark.postgres_only]


async def claude(store, name, texts=None):
    sessions, key = EbbSessionStore(store), {"project_key": "p", "session_id": name}
    if texts is None:
        return [line["message"]["content"] for line in await sessions.load(key)]
    return await sessions.append(key, [{"type": "user", "message": {"content": t}} for t in texts])


async def langgraph(store, name, texts=None):
    saver, config = EbbSaver(store), {"configurable": {"thread_id": name, "checkpoint_ns": ""}}
    if texts is None:
        return [m.content for m in (await saver.aget(config))["channel_values"]["messages"]]
    values = {"messages": [ToolMessage(text, tool_call_id=text[-4:]) for text in texts]}
    return await saver.aput(config, {**empty_checkpoint(), "channel_values": values}, {}, {})


@pytest.mark.parametrize("adapter", [claude, langgraph])
async def test_a_load_makes_no_round_trip_for_each_sidecar(url, proxy, adapter):
    histories = {str(count): [f"{BIG}{n}" for n in range(count)] for count in (2, 40)}
    async with AsyncStore(url, scheduler=False) as store:
        for name, texts in histories.items():
            await adapter(store, name, texts)
    async with AsyncStore(proxy.url, scheduler=False) as store:
        await store.conversations.get("2")
        trips = []
        for name, texts in histories.items():
            proxy.trips.clear()
            assert await adapter(store, name) == texts
            trips.append(proxy.count())
    assert 0 < trips[1] <= trips[0] + 4, trips  # large pages take a query of their own


# A store also opens connections and watches the log, whenever its threads get to it.
OF_ROWS = re.compile(r"\b(timeline|conversations|aggregates|blobs|segments)\b")


async def trips_by_size(proxy, read, sizes, **options):
    """`read` gives as many rows as its size."""
    trips = []
    async with AsyncStore(proxy.url, scheduler=False, **options) as store:
        await store.conversations.get("opens it")
        for size in sizes:
            proxy.trips.clear()
            assert len(await read(store, size)) == size
            trips.append(sum(bool(OF_ROWS.search(str(trip))) for trip in proxy.trips))
    return trips


@pytest.mark.parametrize("minutes", [0, 11])
async def test_a_chats_history_makes_no_round_trip_for_each_turn(store, proxy, clock, minutes):
    for size in 4, 40:
        for turn in range(size // 2):
            store.submissions.admit(str(size), f"{BIG}?{turn}")
            attempt = store.submissions.claim("worker")
            if turn % 2:
                attempt.append("assistant", f"{BIG}.{turn}")
            else:
                attempt.stream().append(f"{BIG[:9000]}.{turn}")
            attempt.complete()
    clock.advance(minutes=minutes)
    drain(store)

    async def read(store, size):
        messages = await chat_messages(store, str(size))
        assert all(len(message["parts"][0]["text"]) > 9000 for message in messages)
        return messages

    trips = await trips_by_size(proxy, read, (4, 40), clock=clock)
    assert 0 < trips[1] <= trips[0] + 2, trips


# A record that is newer than the store's clock, which follows the server's, costs a second pass.
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


async def test_listings_make_no_round_trip_for_each_conversation(url, proxy):
    async def sessions(store, size):
        return await EbbSessionStore(store).list_session_summaries("p")

    async def records(store, size):
        return await EbbConversationStore(store).read_records()

    async def recent(store, size):
        return await EbbConversationStore(store).read_records(limit=size)

    trips = []
    for start, size in (0, 3), (3, 30):
        async with AsyncStore(url, scheduler=False) as store:
            for id in map(str, range(start, size)):
                key = {"project_key": "p", "session_id": id}
                for each in key, {**key, "subpath": "agent"}:
                    await EbbSessionStore(store).append(each, [{"type": "user"}] * 2)
                record = ConversationRecord(conversation_id=id, head_id=None, updated_at=LONG_AGO)
                await EbbConversationStore(store).write_record(record, expected_revision=None)
        trips.append(
            [(await trips_by_size(proxy, read, [size]))[0] for read in (sessions, records, recent)]
        )
    assert all(0 < many <= few + 2 for few, many in zip(*trips, strict=True)), trips


@pytest.mark.parametrize("delta", [0, 100])
async def test_a_threads_history_makes_no_round_trip_for_each_checkpoint(store, proxy, delta):
    for size in 10, 60:
        graph = agent(EbbSaver(store), lambda turn: f"{BIG}{turn}", delta)
        for _ in range(size // 5):
            graph.invoke({"messages": [HumanMessage("Read on.")]}, thread(str(size)))

    async def read(store, size):
        await agent(saver := EbbSaver(store), None, delta).aget_state(thread(str(size)))
        return range(size) if delta else [each async for each in saver.alist(thread(str(size)))]

    trips = await trips_by_size(proxy, read, (10, 60))
    assert 0 < trips[1] <= trips[0] + 12, trips  # the checkpoints come in a page more


async def test_a_conversations_events_make_no_round_trip_for_each_message(store, proxy):
    with store.batch():
        for size in 3, 30:
            for number in range(size):
                store.messages.append(str(size), "user", f"{BIG[:9000]}{number}")

    async def read(store, size):
        request, sent = Request({"type": "http", "headers": []}), []
        response = await conversation_response(store, request, str(size))
        async with aclosing(response.body_iterator) as events:
            async for event in events:
                for data in re.findall(rb"data: (.+)\r\n", event):
                    sent.append(json.loads(data)["value"]["content"])
                if len(sent) == size:
                    break
        assert sent == [f"{BIG[:9000]}{number}" for number in range(size)]
        return sent

    trips = await trips_by_size(proxy, read, (3, 30))
    assert 0 < trips[1] <= trips[0] + 8, trips  # the follower may have looked again
