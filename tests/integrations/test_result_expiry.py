"""All of a tool's result expires, wherever a framework puts it, and each by its own deadline."""

import copy
import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import Send
from pydantic_ai import Agent, BinaryContent, DeferredToolRequests, ToolReturn
from pydantic_ai.conversation import Conversation
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.test import TestModel as ScriptedModel

from ebbstore.integrations.claude_agent_sdk import EbbSessionStore
from ebbstore.integrations.langgraph import EbbSaver
from ebbstore.integrations.pydantic_ai import EbbConversationStore
from tests.integrations import test_claude_agent_sdk as claude
from tests.integrations import test_pydantic_ai as pydantic
from tests.integrations.graphs import Cipher, state_type, thread
from tests.integrations.test_langgraph import DataState, put, values
from tests.support import drain, noise

BULK = noise(60_000)
RESULTS = {
    "dict": lambda: {"role": "tool", "tool_call_id": "c", "content": BULK},
    "message": lambda: ToolMessage(BULK, tool_call_id="c"),
    "blocks": lambda: ToolMessage([{"type": "text", "text": BULK}], tool_call_id="c", id="same"),
    "artifact": lambda: ToolMessage("ok", tool_call_id="c", id="same", artifact={"rows": BULK}),
}


def one_node(store, node, reducer):
    class State(TypedDict):
        messages: Annotated[list, reducer]

    builder = StateGraph(State).add_node("node", node)
    return builder.add_edge(START, "node").compile(EbbSaver(store))


def wholes(graph):
    messages = graph.get_state(thread()).values["messages"]
    return [BULK in repr(each) for each in messages if not isinstance(each, AIMessage)]


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("kind", RESULTS)
def test_a_repeated_result_has_a_deadline_of_its_own(store, clock, kind, durability):
    graph = one_node(store, lambda _: {"messages": [RESULTS[kind]()]}, operator.add)
    for _ in range(2):
        graph.invoke({"messages": []}, thread(), durability=durability)
        list(graph.get_state_history(thread()))
        clock.advance(days=4)
    assert wholes(graph) == [False, True]
    clock.advance(days=3)
    assert wholes(graph) == [False, False]


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_result_that_replaces_its_equal_in_a_long_history_is_new(store, clock, durability):
    graph = one_node(store, lambda _: {"messages": [RESULTS["blocks"]()]}, add_messages)
    for said in [], [AIMessage(str(number)) for number in range(40)], [], []:
        clock.advance(days=2)
        graph.invoke({"messages": said}, thread(), durability=durability)
    clock.advance(days=6)
    assert wholes(graph) == [True]


@pytest.mark.parametrize("kind", RESULTS)
@pytest.mark.parametrize("carry", [list, copy.deepcopy])
def test_a_result_that_a_node_only_carries_on_keeps_its_deadline(store, clock, kind, carry):
    def node(state):
        return {"messages": carry(state["messages"]) or [RESULTS[kind]()]}

    graph = one_node(store, node, lambda old, new: new or old)
    for _ in range(4):
        graph.invoke({"messages": []}, thread())
        clock.advance(days=2)
    assert wholes(graph) == [False]
    assert sum(bool(entry.ref.expires_at) for entry in store.conversations.timeline("chat")) == 1


@pytest.mark.parametrize("delta", [0, 100])
def test_sends_subgraphs_and_replays_renew_no_result(store, clock, delta):
    State = state_type(delta)
    inner = StateGraph(state_type()).add_node("inner", lambda _: None).add_edge(START, "inner")
    graph = StateGraph(State).add_node("sub", inner.compile())
    graph = graph.add_conditional_edges(START, lambda s: [Send("sub", s)]).compile(EbbSaver(store))
    for said in [RESULTS["message"]()], [AIMessage("a")], [AIMessage("b")]:
        graph.invoke({"messages": said}, thread(), durability="sync")
        clock.advance(days=2)
    graph.invoke({"messages": [AIMessage("c")]}, graph.get_state(thread()).config)
    clock.advance(days=1)
    assert wholes(graph) == [False]


@dataclass
class Table:
    rows: str


@pytest.mark.parametrize("serde", [None, EncryptedSerializer(Cipher())], ids=["plain", "encrypted"])
@pytest.mark.parametrize(
    "side",
    [
        {"artifact": BULK},
        {"artifact": BULK.encode()},
        {"artifact": [Table(BULK), {1, 2}]},
        {"additional_kwargs": {"raw": BULK}, "response_metadata": {"trace": BULK[::-1]}},
    ],
    ids=["text", "bytes", "objects", "dicts"],
)
def test_a_tool_messages_side_fields_expire(store, clock, serde, side):
    saver, message = EbbSaver(store, serde=serde), ToolMessage("ok", tool_call_id="c", **side)
    state = {"messages": [message]}
    if not serde:
        state["tasks"] = [Send("tools", DataState([message], {}))]
    expected = saver.serde.loads_typed(saver.serde.dumps_typed(state))
    for _ in range(2):
        config = put(saver, **state)
        assert values(saver, config) == values(EbbSaver(store, serde=serde), config) == expected
    clock.advance(days=8)
    drain(store)
    assert store.stats().value_bytes < 20_000
    later = values(saver, config)
    for each in later["messages"] + [send.arg.messages[0] for send in later.get("tasks", [])]:
        assert ToolMessage.model_validate(each.model_dump()).content == "ok"
        assert all("has expired" in str(getattr(each, name)) for name in side)
    assert values(saver, put(saver, **later)) == later
    assert values(saver, put(saver, **state)) == expected


@pytest.mark.anyio
@pytest.mark.parametrize("field", ["return_value", "content", "metadata"])
async def test_all_of_a_tool_return_expires(astore, store, clock, field):
    image = BinaryContent(BULK.encode(), media_type="image/png")
    bulk = {"rows": BULK} if field == "metadata" else ["See this.", image]
    chats = EbbConversationStore(astore)
    runner = pydantic.agent(ToolReturn(**{"return_value": "A chart", field: bulk}))
    saved = (await pydantic.turn(chats, runner)).all_messages_json()
    assert ModelMessagesTypeAdapter.dump_json((await chats.load("chat")).messages) == saved
    assert store.stats().value_bytes > len(BULK)
    await chats.fork("chat", new_conversation_id="fork")
    clock.advance(days=8)
    drain(store)
    assert store.stats().value_bytes < 20_000
    for id in "chat", "fork":
        assert "has expired" in repr((await pydantic.turn(chats, id=id)).all_messages())


@pytest.mark.anyio
async def test_a_prompt_that_comes_with_an_approval_never_expires(astore, clock):
    chats = EbbConversationStore(astore)
    runner = Agent(ScriptedModel(), output_type=[str, DeferredToolRequests])
    runner.tool_plain(name="pay", requires_approval=True)(lambda: ToolReturn("ok", content=BULK))
    answers = (await pydantic.turn(chats, runner)).output.build_results(approve_all=True)
    loaded, prompt = await chats.load("chat"), BULK[::-1]
    await chats.save(await runner.run(prompt, conversation=loaded, deferred_tool_results=answers))
    clock.advance(days=8)
    _, content, said = (await chats.load("chat")).messages[-2].parts
    assert "has expired" in content.content and said.content == prompt


@pytest.mark.anyio
async def test_prompts_that_were_merged_with_tool_returns_never_expire(astore, clock):
    """A run that ends with an output tool leaves a request, which later runs join to the next."""
    runner, history = Agent(ScriptedModel(), output_type=int), []
    for _ in range(3):
        history = (await runner.run(BULK, message_history=history)).all_messages()
    chats = EbbConversationStore(astore)
    await chats.save(Conversation(conversation_id="chat", messages=list(history)))
    clock.advance(days=8)
    assert (await chats.load("chat")).messages == history


@pytest.mark.anyio
async def test_what_claude_keeps_beside_a_result_expires(astore, store, clock):
    sessions = EbbSessionStore(astore)
    beside = {"toolUseResult": {"file": BULK}, "mcpMeta": {"structuredContent": {"rows": BULK}}}
    added = claude.line("more", content=[{"type": "text", "text": BULK}])
    entries = [claude.call("c"), claude.result("c", "ok") | beside]
    entries.append(added | {"isMeta": True, "sourceToolUseID": "c"})
    await sessions.append(claude.KEY, entries)
    assert await sessions.load(claude.KEY) == entries
    clock.advance(days=8)
    drain(store)
    assert store.stats().value_bytes < 20_000
    _, result, added = await sessions.load(claude.KEY)
    for text in result["toolUseResult"], result["mcpMeta"]["expired"], added["message"]["content"]:
        assert "has expired" in text
