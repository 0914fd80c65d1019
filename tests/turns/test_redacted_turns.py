"""Whatever a turn did with a secret, a search finds it and redacting the hits removes it."""

import json
import subprocess
import sys

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph

from ebbstore import AsyncStore, Store
from ebbstore.importers import import_file
from ebbstore.integrations.ai_sdk import chat_messages
from ebbstore.integrations.langgraph import EbbSaver
from tests.turns.driving import next_prompt, turn
from tests.turns.frameworks import Tool
from tests.turns.provider import call
from tests.turns.test_conformance import chat, dialogue, kind, said, say  # noqa: F401

pytestmark = pytest.mark.anyio
SECRET = "Hunter-2"


async def holders(store, secret, name):
    entries = await store.conversations.timeline(name, hidden=True, full=True, limit=1000)
    streams = await store.streams.parts([each.id for each in entries if each.kind == "stream"])
    everything = [*entries, *streams, *[event async for event in store.audit.replay(name)]]
    spellings = secret, secret.encode().decode("latin-1"), json.dumps(secret)[1:-1]
    return [each for each in map(repr, everything) if any(repr(s)[1:-1] in each for s in spellings)]


async def remove(store, secret=SECRET, name="chat"):
    assert await holders(store, secret, name)
    hits = await store.conversations.search(secret, outputs=True)
    await store.conversations.redact(name, *[hit.entry.id for hit in hits])
    assert not await holders(store, secret, name)
    assert (await store.audit.verify()).ok


@pytest.mark.parametrize("asks", [False, True], ids=["at once", "approved"])
@pytest.mark.parametrize("words", [[], ["Let me see."]], ids=["silent", "with words"])
async def test_a_tool_s_arguments(astore, provider, handler_with, asks, words):
    async def log_in(name: str, password: str) -> str:
        return "ok"

    handler = handler_with([Tool(log_in, asks=asks)])
    provider.replies([*words, call("log_in", name="ann", password=SECRET)], "Done.")
    await turn(astore, handler)
    await remove(astore)
    assert SECRET not in str(await chat_messages(astore, "chat", reveal_tools=True))
    assert (await next_prompt(astore, handler, provider))[0] == "go"  # so each call has its result
    assert SECRET not in str(provider.prompt)


async def test_a_call_with_large_arguments(astore, provider, handler_with):
    async def save(text: str) -> str:
        return "ok"

    provider.replies(call("save", text=SECRET + " and so on" * 1000), "Done.")
    await turn(astore, handler := handler_with([Tool(save)]))
    entries = await astore.conversations.timeline("chat")
    made = [each.id for each in entries if each.role == "ai"][:1]  # no search reads LangGraph's
    made += [hit.entry.id for hit in await astore.conversations.search(SECRET)]
    await astore.conversations.redact("chat", *made)
    assert not await holders(astore, SECRET, "chat")
    assert (await next_prompt(astore, handler, provider))[0] == "go"


@pytest.mark.parametrize("found_by", [SECRET, "Sighted"], ids=["artifact", "content"])
async def test_a_graph_s_result_goes_with_its_artifact(astore, found_by):
    result = ToolMessage("Sighted", tool_call_id="c", artifact={"rows": [SECRET] * 2000})
    asked = AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": "c"}])
    graph = StateGraph(MessagesState).add_node("act", lambda _: {"messages": [asked, result]})
    graph = graph.add_edge(START, "act").compile(checkpointer=EbbSaver(astore))
    await graph.ainvoke({"messages": ["go"]}, config := {"configurable": {"thread_id": "chat"}})
    await remove(astore, found_by)
    assert not await holders(astore, SECRET, "chat")
    states = [each.values async for each in graph.aget_state_history(config)]
    assert [each.type for each in states[0]["messages"]] == ["human", "ai", "tool"]
    assert SECRET not in repr(states)


async def test_a_large_answer(astore, provider, handler_with):
    provider.replies(["word " * 10_000, SECRET])
    await turn(astore, handler := handler_with())
    await remove(astore)
    assert await next_prompt(astore, handler, provider) == ["go", "[This message was removed.]"]


async def test_a_follow_up_that_joined_a_turn(astore, provider, handler_with):
    async def look() -> str:
        await astore.submissions.admit("chat", f"Use {SECRET}.")
        await attempt.join()
        return "seen"

    provider.script = lambda messages: call("look") if len(messages) == 1 else "Done."
    await astore.submissions.admit("chat", "go")
    attempt, handler = await astore.submissions.claim("worker"), handler_with([Tool(look)])
    await handler(attempt)
    await attempt.complete()
    assert SECRET in str(provider.prompt)
    await remove(astore)
    assert "seen" in await next_prompt(astore, handler, provider)
    assert SECRET not in str(provider.prompt)


async def test_a_tool_s_error(astore, provider, handler_with):
    async def log_in(password: str) -> str:
        raise ValueError(f"{password} is wrong")

    provider.replies(call("log_in", password=SECRET), "Done.")
    handler = handler_with([Tool(log_in)])
    await astore.submissions.admit("chat", f"Try {SECRET}.")
    attempt = await astore.submissions.claim("worker")
    try:
        await handler(attempt)
        await attempt.complete()
    except ValueError as error:
        await attempt.fail(str(error))
    await remove(astore)
    await next_prompt(astore, handler, provider)
    assert SECRET not in str(provider.prompt)


@pytest.mark.parametrize(
    ("secret", "rest"),
    [("swordfish", ""), ("Größe-1", "\n  and  so on" * 20), (SECRET, " and so on" * 1000)],
    ids=["one word", "lines", "large"],
)
async def test_any_question(chat, astore, secret, rest):  # noqa: F811
    await say(chat, secret + rest, "#second")
    await remove(astore, secret, "p/chat")
    await say(chat, "#third")
    assert await said(chat) == dialogue("#second", "#third")


@pytest.mark.sqlite_only
async def test_a_fork_and_an_import_go_on_and_can_be_redacted(chat, astore, kind, url, tmp_path):  # noqa: F811
    await say(chat, "look #first", "#second", "#third")
    await remove(astore, "#first", "p/chat")
    export = [sys.executable, "-m", "ebbstore", "export", url, "p/chat", "-o", "chat.jsonl"]
    subprocess.run(export, cwd=tmp_path, check=True, capture_output=True)
    with Store(tmp_path / "new.db") as new:
        import_file(new, tmp_path / "chat.jsonl")
    await astore.conversations.fork("p/chat", "p/copy")
    await astore.conversations.erase("p/chat")
    async with AsyncStore(tmp_path / "new.db") as new:
        for store, name in (astore, "p/copy"), (new, "p/chat"):
            moved = kind(store, name)
            assert await said(moved) == dialogue("#second", "#third")
            await remove(store, "#second", name)
            await say(moved, "#fourth")
            assert await said(moved) == dialogue("#third", "#fourth")
