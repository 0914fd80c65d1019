"""Whole turns of LangGraph, beside the same graph on its own SQLite saver."""

import json
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGenerationChunk
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from benchmarks.figures import faster
from benchmarks.turns import CHATS, TOKENS, Load, Script, Side, joined, race_turns, worker_on
from ebbstore.integrations.langgraph import EbbSaver, run_turn
from tests.integrations.graphs import thread

SCRIPT, EARLIER = Script(), 20


class Scripted(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def _generate(self, *_, **__):
        raise AssertionError("Both sides must stream.")

    async def _astream(self, messages, *_, **__):
        results = 0
        for message in reversed(messages):
            if message.type == "human":
                break
            results += message.type == "tool"
        wanted = SCRIPT.wanted(message.text, results)
        for index, (id, page) in enumerate(wanted.items()):
            call = {"name": "read_page", "args": json.dumps({"page": page}), "id": id}
            chunk = AIMessageChunk("", tool_call_chunks=[call | {"index": index}])
            yield ChatGenerationChunk(message=chunk)
        for token in () if wanted else TOKENS:
            yield ChatGenerationChunk(message=AIMessageChunk(token))


def graph_on(saver):
    model = Scripted()

    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node(ToolNode([SCRIPT.tool()]))
    graph.add_edge(START, "think").add_edge("tools", "think")
    return graph.add_conditional_edges("think", tools_condition).compile(checkpointer=saver)


async def told(saver, chat):
    found = []
    for message in (await saver.aget(thread(chat)))["channel_values"]["messages"]:
        if message.type == "tool":
            found.append(("result", message.tool_call_id, message.content))
        elif calls := getattr(message, "tool_calls", None):
            found += [("call", call["id"], call["args"]) for call in calls]
        else:
            found.append(({"human": "user", "ai": "assistant"}[message.type], message.text))
    return found


def ours(folder):
    handle = partial(run_turn, graph=graph_on(None))
    return worker_on(folder / "ebb.db", handle, lambda store, chat: told(EbbSaver(store), chat))


@asynccontextmanager
async def own_saver():
    """Its tokens go to a list in memory."""

    async def take_turn(chat, text):
        asked = {"messages": [HumanMessage(text)]}
        events = graph.astream(asked, thread(chat), stream_mode="messages", durability="sync")
        return [each.content async for each, _ in events if isinstance(each, AIMessageChunk)]

    with TemporaryDirectory() as folder:  # not tmp_path, which pytest keeps: the file is large
        async with AsyncSqliteSaver.from_conn_string(str(Path(folder, "saver.db"))) as saver:
            await saver.setup()
            assert await saver.conn.execute_fetchall("PRAGMA synchronous") == [(2,)]
            graph = graph_on(saver)
            yield Side(take_turn, partial(told, saver), streamed=joined)


def test_langgraph_turns(bench, tmp_path):
    load = Load(bench.size(CHATS, 2), 1, earlier=bench.size(EARLIER, 2))
    sides = {"ours": ours(tmp_path), "saver": own_saver()}
    times = bench.only_slow(partial(race_turns, bench, sides, SCRIPT, load, bench.size(3, 1)))
    work = f"Whole LangGraph turns, {CHATS} chats after {EARLIER} turns, SQLite with 1 ms syncs"
    beside = 'AsyncSqliteSaver, durability="sync"'
    bench.report(faster(work, beside, times["ours"], times["saver"], 2, items=load.chats))
