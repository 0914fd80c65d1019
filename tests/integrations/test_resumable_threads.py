"""A thread that can go on holds its results, and a pause of the host's is the host's to end."""

from datetime import timedelta

import pytest
from langchain_core.messages import ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic_ai import Agent, DeferredToolRequests, ToolReturn
from pydantic_ai.conversation import Conversation
from pydantic_ai.models.test import TestModel as ScriptedModel

from ebbstore.integrations.langgraph import EbbSaver
from ebbstore.integrations.pydantic_ai import EbbConversationStore
from tests.support import noise

ROWS = noise(40_000)
CHAT, GO = {"configurable": {"thread_id": "chat"}}, {"messages": ["Pay these."]}
each_durability = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


def paying(store, pay=lambda: None, before=lambda: None):
    def fetch(state):
        before()
        return {"messages": [ToolMessage(ROWS, tool_call_id="c")]}

    graph = StateGraph(MessagesState).add_sequence([fetch, ("pay", lambda _: pay() and None)])
    return graph.add_edge(START, "fetch").compile(EbbSaver(store))


def is_paused(store):
    return store.conversations.get("chat").paused


@each_durability
def test_a_failed_node_runs_again_with_the_whole_result(store, clock, durability):
    with pytest.raises(ZeroDivisionError):
        paying(store, lambda: 1 / 0).invoke(GO, CHAT, durability=durability)
    clock.advance(days=8)
    store.tick()
    assert paying(store).invoke(None, CHAT)["messages"][1].content == ROWS
    assert not is_paused(store)


@each_durability
def test_a_bad_answer_leaves_the_thread_paused(store, durability):
    graph = paying(store, lambda: int(interrupt("How many?")))
    graph.invoke(GO, CHAT, durability=durability)
    with pytest.raises(ValueError, match="abc"):
        graph.invoke(Command(resume="abc"), CHAT, durability=durability)
    assert graph.get_state(CHAT).next and is_paused(store)


@each_durability
@pytest.mark.parametrize("when", ["first", "between turns", "in mid-run"])
def test_a_graph_leaves_the_hosts_pause(store, when, durability):
    def pause():
        store.conversations.pause("chat")

    graph = paying(store)
    if when == "between turns":
        graph.invoke(GO, CHAT)
    if when == "in mid-run":
        paying(store, before=pause).invoke(GO, CHAT, durability=durability)
    else:
        pause()
    for each in graph, paying(store):
        each.invoke(GO, CHAT, durability=durability)
        assert is_paused(store)
    store.conversations.resume("chat")
    graph.invoke(GO, CHAT, durability=durability)
    assert not is_paused(store)


async def approved(chats, result, prompt=None):
    agent = Agent(ScriptedModel(), output_type=[str, DeferredToolRequests])
    agent.tool_plain(name="pay", requires_approval=True)(lambda: result)
    asked = await agent.run("Pay.", conversation=Conversation(conversation_id="chat"))
    await chats.save(asked)
    answers, loaded = asked.output.build_results(approve_all=True), await chats.load("chat")
    await chats.save(await agent.run(prompt, conversation=loaded, deferred_tool_results=answers))


@pytest.mark.anyio
async def test_an_approval_leaves_the_hosts_pause(astore):
    await astore.conversations.pause("chat")
    await approved(EbbConversationStore(astore), "ok")
    assert (await astore.conversations.get("chat")).paused


@pytest.mark.anyio
@pytest.mark.parametrize("prompt", [None, ROWS[::-1]], ids=["no prompt", "prompt"])
@pytest.mark.parametrize("content", [None, ROWS], ids=["no content", "content"])
async def test_an_approved_tools_content_expires_and_the_prompt_stays(
    astore, clock, content, prompt
):
    chats = EbbConversationStore(astore, keep=timedelta(days=7))
    await approved(chats, ToolReturn("ok", content=content), prompt)
    clock.advance(days=8)
    parts = [part.content for part in (await chats.load("chat")).messages[-2].parts[1:]]
    if content:
        assert "has expired" in parts.pop(0)
    assert parts == ([prompt] if prompt else [])
