"""Tools' arguments and results reach a browser only with `reveal_tools`."""

import json
from functools import partial

import pytest
from agents import function_tool
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph
from pydantic_ai import Agent
from pydantic_ai.conversation import Conversation
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from ebbstore import InvalidInput
from ebbstore.demo.scripted_model import call
from ebbstore.importers import import_file
from ebbstore.integrations.ai_sdk import chat_messages, chat_response, resume_response
from ebbstore.integrations.claude_agent_sdk import EbbSessionStore
from ebbstore.integrations.langgraph import EbbSaver
from ebbstore.integrations.openai_agents import EbbSession
from ebbstore.integrations.pydantic_ai import EbbConversationStore
from ebbstore.web import conversation_response, stream_response, submission_response
from tests.ai_sdk.test_chat_requests import body, chunks, post, read
from tests.integrations.turns import finish, scripted, work
from tests.web.client import connect

pytestmark = pytest.mark.anyio
SECRETS = "secret-argument", "secret-result", "secret-error"
ARGUMENT, RESULT, ERROR = SECRETS


def secrets_in(sent):
    return tuple(secret for secret in SECRETS if secret in json.dumps(sent))


async def conversation(store, name="chat", **options):
    """The events of all that it holds now."""
    last = await store.messages.append(name, "user", "The end.")
    connection, events = await connect(conversation_response, store, name, **options), []
    while not events or events[-1].get("id") != last.id:
        events += [data for _, data in await connection.read(1)]
    await connection.close()
    await store.conversations.retract(name, last.id)
    return events[:-1]


async def every_response(store, id, **options):
    """What each sends of a turn that has settled."""
    answer = await connect(submission_response, store, id, **options)
    streams = [e.id for e in await store.conversations.timeline("chat") if e.kind == "stream"]
    return {
        "submission": await answer.read(),
        "stream": [
            await (await connect(stream_response, store, each, **options)).read()
            for each in streams
        ],
        "conversation": await conversation(store, **options),
        "chat": await chunks(await post(store, body(), **options)),
        "resume": await chunks(await resume_response(store, "chat", **options)),
        "history": await chat_messages(store, "chat", **options),
    }


def clerk():
    @function_tool
    def look_up(query: str) -> str:
        return RESULT * 1000

    @function_tool(failure_error_function=lambda _, error: str(error))
    def broken() -> str:
        raise OSError(ERROR)

    @function_tool(needs_approval=True)
    def refund(order: str) -> str:
        return RESULT

    first = [call("look_up", query=ARGUMENT), call("broken")]
    tools = [look_up, broken, refund]
    return scripted(first, None, call("refund", order="order-7"), "Done.", tools=tools)


@pytest.mark.parametrize("minutes", [0, 30], ids=["chunks", "expired chunks"])
async def test_every_response_sends_only_names_and_what_must_be_approved(astore, clock, minutes):
    await post(astore, body())
    (submission,) = await astore.submissions.list()
    await finish(astore, submission.id, clerk())
    clock.advance(minutes=minutes)
    await astore.tick()
    revealed = await every_response(astore, submission.id, reveal_tools=True)
    for name, sent in (await every_response(astore, submission.id)).items():
        assert secrets_in(sent) == (), name
        assert "Done." in (text := json.dumps(sent)), name
        if not (minutes and name in ("submission", "stream")):  # which then have only the text
            assert all(word in text for word in ("look_up", "broken", "order-7")), name
            assert secrets_in(revealed[name]) == SECRETS, name


@pytest.mark.parametrize("minutes", [0, 30], ids=["chunks", "expired chunks"])
async def test_a_reload_during_a_wait_shows_what_is_to_be_approved(astore, clock, minutes):
    await astore.submissions.admit("chat", "Q")
    await work(astore, clerk())
    clock.advance(minutes=minutes)
    await astore.tick()
    sent = []
    frames = (await resume_response(astore, "chat")).body_iterator
    while not sent or sent[-1]["type"] != "data-approval_request":
        sent.append(json.loads((await anext(frames)).removeprefix(b"data: ")))
    await frames.aclose()
    assert sent[-2]["input"] == json.loads(sent[-1]["data"]["arguments"]) == {"order": "order-7"}
    assert secrets_in(sent) == ()


async def test_live_chunks_keep_only_the_known_fields_of_calls_and_results(astore):
    named = {"call_id": "1", "tool": "sql"}
    cases = [
        (
            "tool_call",
            named | {"arguments": ARGUMENT, "input": ARGUMENT},
            named | {"arguments": None},
        ),
        ("tool_result", named | {"output": RESULT, "rows": 7}, named | {"output": None}),
        ("tool_result", named | {"error": ERROR}, named | {"error": "The call did not succeed."}),
        ("tool_call", {"tool": {"name": "sql", "arguments": ARGUMENT}}, {}),
        ("tool_result", RESULT, {}),
        ("progress", {"output": "half"}, {"output": "half"}),
    ]
    writer = await astore.streams.start("chat")
    whole = await connect(conversation_response, astore, "chat", reveal_error=True)
    alone = await connect(stream_response, astore, writer.id, reveal_error=True)
    await whole.take(1)
    for type, data, sent in cases:
        await writer.emit(type, data)
        for connection in whole, alone:
            assert (await connection.take(1))[0].data["data"] == sent
    await whole.close()
    await alone.close()


async def test_an_output_or_a_step_keeps_only_its_name_and_whether_it_failed(astore):
    await astore.submissions.admit("chat", "Q", meta={"key": "k"})
    attempt = await astore.submissions.claim("worker")
    await attempt.record(ERROR, tool="sql", meta={"is_error": ERROR, "query": ARGUMENT})
    await attempt.step("charge", lambda: RESULT)
    await attempt.append("tool", RESULT, meta={"query": ARGUMENT})
    await attempt.append("assistant", "A", meta={"model": "small"})
    events = await conversation(astore)
    assert [(e["tool"], e["meta"], e["value"] and e["value"]["content"]) for e in events] == [
        (None, {"key": "k"}, "Q"),
        ("sql", {"is_error": True}, None),
        ("charge", None, None),
        (None, None, None),
        (None, {"model": "small"}, "A"),
    ]


USE = {"type": "tool_use", "id": "1", "name": "sql", "input": {"query": ARGUMENT}}
BLOCKS = [
    {"role": "assistant", "content": [USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": RESULT}]},
]


async def openai_session(store):
    call = {"type": "function_call", "call_id": "1", "name": "sql", "arguments": ARGUMENT}
    hosted = {"type": "mcp_call", "id": "2", "name": "sql", "arguments": ARGUMENT, "output": RESULT}
    await EbbSession(store, "chat").add_items([call, hosted])


async def langgraph(store, serde=None):
    asked = AIMessage("", tool_calls=[{"name": "sql", "args": {"query": ARGUMENT}, "id": "1"}])
    result = ToolMessage(RESULT, tool_call_id="1", artifact=RESULT)
    sub_agent = [HumanMessage(ARGUMENT), {"role": "assistant", "content": RESULT}]
    graph = StateGraph(MessagesState).add_edge(START, "node")
    graph.add_node("node", lambda _: {"messages": [asked, result, *sub_agent]})
    graph = graph.compile(checkpointer=EbbSaver(store, serde=serde))
    await graph.ainvoke({"messages": BLOCKS[:1]}, {"configurable": {"thread_id": "chat"}})


class OwnSerde(JsonPlusSerializer):
    """With it, the saver stores a message's content as serialised text."""


async def pydantic_ai(store):
    def sql(query: str):
        return RESULT

    def model(messages, _):
        part = TextPart("A") if messages[1:] else ToolCallPart("sql", {"query": ARGUMENT})
        return ModelResponse([part])

    agent, chat = Agent(FunctionModel(model), tools=[sql]), Conversation(conversation_id="chat")
    await EbbConversationStore(store).save(await agent.run("Q", conversation=chat))


async def claude(store):
    lines = [{"type": each["role"], "uuid": each["role"], "message": each} for each in BLOCKS]
    await EbbSessionStore(store).append({"project_key": "p", "session_id": "s"}, lines)


@pytest.mark.parametrize(
    "write",
    [openai_session, langgraph, partial(langgraph, serde=OwnSerde()), pydantic_ai, claude],
    ids=["openai", "langgraph", "langgraph serde", "pydantic_ai", "claude"],
)
async def test_a_frameworks_stored_calls_stay_on_the_server(astore, write):
    await write(astore)
    (found,) = await astore.conversations.list()
    assert secrets_in(await conversation(astore, found.id, reveal_tools=True)) == (ARGUMENT, RESULT)
    assert secrets_in(await conversation(astore, found.id)) == ()
    assert secrets_in(await chat_messages(astore, found.id)) == ()


async def test_an_imported_chat_shows_its_text_and_not_its_calls(astore, store, tmp_path):
    path = tmp_path / "chat.json"
    path.write_text(json.dumps([{"role": "user", "content": "Q"}, *BLOCKS]))
    import_file(store, path)
    events = await conversation(astore)
    assert [each["value"] and each["value"]["content"] for each in events] == ["Q", None, None]


@pytest.mark.parametrize("wrong", ["false", 1, None])
async def test_the_flag_must_be_a_bool(astore, wrong):
    responses = stream_response, submission_response, conversation_response
    for respond in (
        *[partial(connect, each, astore, "chat") for each in responses],
        partial(chat_response, astore, await read(body())),
        partial(resume_response, astore, "chat"),
        partial(chat_messages, astore, "chat"),
    ):
        with pytest.raises(InvalidInput, match="reveal_tools"):
            await respond(reveal_tools=wrong)
    assert await astore.submissions.list() == []
