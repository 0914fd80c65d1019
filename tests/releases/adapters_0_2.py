"""0.2.0 runs this, to write each adapter's history and a run that waits. Tests read with it."""

import asyncio
import json
import sys
from contextlib import suppress
from pathlib import Path

import pydantic_ai
from agents import Agent, RunConfig, Runner, function_tool
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from pydantic_ai.conversation import Conversation

from ebbstore import AsyncStore, Attachment, Suspended
from ebbstore.demo.scripted_model import Scripted, call
from ebbstore.integrations.ai_sdk import chat_messages
from ebbstore.integrations.claude_agent_sdk import EbbSessionStore
from ebbstore.integrations.langgraph import EbbSaver
from ebbstore.integrations.openai_agents import EbbSession, at_most_once, run_turn
from ebbstore.integrations.pydantic_ai import EbbConversationStore

LOG = "".join(f"line {n}\n" for n in range(10_000))
KEY, THREAD = {"project_key": "p", "session_id": "s"}, {"configurable": {"thread_id": "graph"}}
QUIET = RunConfig(tracing_disabled=True)


def agent(happened):
    @at_most_once
    @function_tool
    async def send_email() -> str:
        happened.append("send_email")
        return LOG

    @function_tool(needs_approval=True)
    async def deploy() -> str:
        happened.append("deploy")
        return "deployed"

    def reply(items):
        start = max(n for n, item in enumerate(items) if item.get("role") == "user")
        happened.append(done := sum("output" in item for item in items[start:]))
        if items[start]["content"] != "go":
            return "Noted."
        return [["Mailing.", call("send_email")], ["Deploying.", call("deploy")], "Done."][done]

    return Agent(name="ops", model=Scripted(reply), tools=[send_email, deploy])


def graph(store):
    def node(state):
        made = {"name": "read", "args": {}, "id": f"c{len(state['messages'])}"}
        result = ToolMessage(LOG, tool_call_id=made["id"])
        return {"messages": [AIMessage("", tool_calls=[made]), result, AIMessage("Read.")]}

    return StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile(EbbSaver(store))


async def work(store, happened):
    attempt = await store.submissions.claim("worker")
    await attempt.join()
    with suppress(Suspended):
        await run_turn(attempt, agent(happened), run_config=QUIET)
        await attempt.complete()


async def speak(store, text):
    """One more turn in each history that has no queue."""
    await Runner.run(agent([]), text, session=EbbSession(store, "session"), run_config=QUIET)
    await graph(store).ainvoke({"messages": [text]}, THREAD)
    chats = EbbConversationStore(store)
    chat = await chats.load("pydantic") or Conversation(conversation_id="pydantic")
    await chats.save(await pydantic_ai.Agent("test", tools=[read]).run(text, conversation=chat))
    block = {"type": "tool_result", "tool_use_id": "c", "content": LOG}
    line = {"type": "user", "uuid": text, "message": {"content": [block]}}
    await EbbSessionStore(store).append(KEY, [line])


def read() -> str:
    return LOG


async def histories(store):
    chat = await EbbConversationStore(store).load("pydantic")
    state = await graph(store).aget_state(THREAD)
    return {
        "session": await EbbSession(store, "session").get_items(),
        "turns": await EbbSession(store, "turns").get_items(),
        "graph": [message.model_dump(mode="json") for message in state.values["messages"]],
        "pydantic": pydantic_ai.ModelMessagesTypeAdapter.dump_python(chat.messages, mode="json"),
        "claude": await EbbSessionStore(store).load(KEY),
    }


async def write(url):
    async with AsyncStore(url, scheduler=False) as store:
        await speak(store, "first")
        await EbbSaver(store).adelete_thread("graph")
        await speak(store, "second")
        await store.submissions.admit("turns", "Look", attachments=[Attachment(b"x", "image/png")])
        await store.submissions.admit("turns", "here", attachments=[Attachment(b"a", "text/csv")])
        await store.submissions.admit("turns", "too")
        await work(store, [])
        for name in "turns", "waiting":
            sent = await store.submissions.admit(name, "go")
            await work(store, [])
            if name == "turns":
                waiting = await store.submissions.get(sent.id)
                await store.submissions.signal(sent.id, waiting.waiting_for, True)
                await work(store, [])
        return {"histories": await histories(store), "page": await chat_messages(store, "turns")}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(asyncio.run(write(sys.argv[1]))))
