"""Whole turns of Pydantic AI, beside its own DBOS engine and its SQLite conversation store."""

import json
from contextlib import asynccontextmanager, closing
from functools import partial

import pytest
from dbos import DBOS
from pydantic_ai import Agent, messages
from pydantic_ai.conversation import Conversation
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai_harness.conversation_store import SqliteConversationStore

from benchmarks.figures import faster
from benchmarks.history import connect
from benchmarks.peers import dbos_config
from benchmarks.turns import (
    ANSWER,
    CHATS,
    TOKENS,
    Load,
    Script,
    Side,
    joined,
    race_turns,
    worker_on,
)
from ebbstore.integrations.pydantic_ai import EbbConversationStore, run_turn

SCRIPT = Script()


def wanted(history):
    results = 0
    for part in (part for message in reversed(history) for part in message.parts):
        if part.part_kind == "user-prompt":
            break
        results += part.part_kind == "tool-return"
    return SCRIPT.wanted(part.content, results).items()


async def reply(history, _):
    calls = [messages.ToolCallPart("read_page", {"page": p}, id) for id, p in wanted(history)]
    return messages.ModelResponse(calls or [messages.TextPart(ANSWER)])


async def stream(history, _):
    for index, (id, page) in enumerate(calls := wanted(history)):
        yield {index: DeltaToolCall("read_page", json.dumps({"page": page}), tool_call_id=id)}
    for token in () if calls else TOKENS:
        yield token


def agent_with(tool, *capabilities):
    model = FunctionModel(reply, stream_function=stream)
    return Agent(model, name="reader", tools=[tool], capabilities=capabilities)


async def told(chats, chat):
    def one(part):
        match part.part_kind:
            case "tool-call":
                return "call", part.tool_call_id, part.args_as_dict()
            case "tool-return":
                return "result", part.tool_call_id, part.content
        return {"user-prompt": "user", "text": "assistant"}[part.part_kind], part.content

    return [one(part) for message in (await chats.load(chat)).messages for part in message.parts]


def ours(folder):
    handle = partial(run_turn, agent=agent_with(SCRIPT.tool()))
    return worker_on(folder / "ebb.db", handle, lambda s, chat: told(EbbConversationStore(s), chat))


@asynccontextmanager
async def in_dbos(folder, streams):
    """Its tokens go to a list in memory, and its history is read and saved outside any step."""
    DBOS(config=dbos_config(f"sqlite:///{folder / 'dbos.db'}"))
    heard, path = {}, folder / "chats.db"

    async def listen(context, events):
        async for event in events:
            match event:
                case messages.PartStartEvent(part=messages.TextPart(content=text)):
                    heard[context.conversation_id] = [text]
                case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
                    heard[context.conversation_id].append(text)

    engine = DBOSDurability(event_stream_handler=listen if streams else None)
    agent = agent_with(DBOS.step()(SCRIPT.tool()), engine)

    @DBOS.workflow()
    async def workflow(chat, text):
        conversation = await chats.load(chat) or Conversation(conversation_id=chat)
        await chats.save(await agent.run(text, conversation=conversation))

    async def take_turn(chat, text):
        await workflow(chat, text)
        return heard.pop(chat, [])

    try:
        DBOS.launch()
        with closing(connect(path)) as connection:  # or it would connect anew for each call
            chats = SqliteConversationStore(connection=connection)
            committed = partial(told, SqliteConversationStore(database=path))
            yield Side(take_turn, committed, streamed=joined if streams else None)
    finally:
        DBOS.destroy(destroy_registry=True)


@pytest.mark.parametrize(
    ("streams", "target"), [(True, 2), (False, None)], ids=["streamed", "plain"]
)
def test_pydantic_ai_turns(bench, tmp_path, streams, target):
    """To stream, DBOS makes a step of each tool event, so it is timed without that too."""
    load = Load(bench.size(CHATS, 2), bench.size(3, 2))
    sides = {"ours": ours(tmp_path), "DBOS": in_dbos(tmp_path, streams)}
    times = bench.only_slow(partial(race_turns, bench, sides, SCRIPT, load, bench.size(3, 1)))
    work = f"Whole Pydantic AI turns, {CHATS} chats, SQLite with 1 ms syncs"
    beside = f"its DBOS engine and SQLite store, {'streaming' if streams else 'not streaming'}"
    items = load.chats * load.turns
    bench.report(faster(work, beside, times["ours"], times["DBOS"], target, items=items))
