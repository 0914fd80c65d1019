"""run_turn with the SDK's real model classes, on a mock transport, and with its guardrails."""

import json

import httpx
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    OutputGuardrailTripwireTriggered,
    output_guardrail,
)
from openai import AsyncOpenAI

from ebbstore.demo.scripted_model import call
from tests.integrations.test_session_runner import compacting
from tests.integrations.test_turn import deploy, tool
from tests.integrations.turns import LOG, history, scripted, turn

pytestmark = [pytest.mark.anyio, pytest.mark.sqlite_only]
CALL = {"name": "deploy", "arguments": "{}"}
SEARCH = {
    "type": "web_search_call",
    "id": "ws",
    "status": "completed",
    "action": {"type": "search"},
}


def responses_api(is_first):
    text = {"type": "output_text", "text": "Done.", "annotations": []}
    message = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    first = [SEARCH, {"type": "function_call", "call_id": "c", **CALL}]
    usage = {"input_tokens": 3, "output_tokens": 4, "total_tokens": 7}
    output = first if is_first else [message | {"content": [text]}]
    return {"type": "response.completed", "response": {"id": "r", "output": output, "usage": usage}}


def chat_api(is_first):
    made = {"index": 0, "id": "c", "type": "function", "function": CALL}
    delta = {"tool_calls": [made]} if is_first else {"content": "Done."}
    choice = {"index": 0, "delta": delta, "finish_reason": "stop"}
    usage = {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}
    return {"id": "r", "created": 1, "model": "m", "choices": [choice], "usage": usage}


@pytest.mark.parametrize(
    ("model", "api"),
    [(OpenAIResponsesModel, responses_api), (OpenAIChatCompletionsModel, chat_api)],
)
async def test_a_real_models_response_is_replayed_with_its_usage(astore, model, api):
    requests = []

    def serve(request):
        requests.append(request)
        body = f"data: {json.dumps(api(len(requests) == 1))}\n\ndata: [DONE]\n\n"
        return httpx.Response(200, text=body, headers={"content-type": "text/event-stream"})

    async with httpx.AsyncClient(transport=httpx.MockTransport(serve)) as http:
        client = AsyncOpenAI(api_key="none", base_url="http://mock.invalid", http_client=http)
        run = await turn(astore, Agent(name="bot", model=model("m", client), tools=[deploy()]))
    assert (run.final_output, len(requests), run.context_wrapper.usage.total_tokens) == (
        "Done.",
        2,
        14,
    )
    assert (await history(astore))[-3:] == ["deploy()", "result", "Done."]
    log = [event.topic async for event in astore.audit.replay("chat")]
    hidden = 2  # the decision and the stream's note; and the signal
    assert log.count("ebb.conversation.retracted") == hidden + 1  # no item was written again


async def test_a_final_result_that_a_guardrail_blocks_is_not_left_in_the_history(astore):
    @output_guardrail
    def never(context, agent, output):
        return GuardrailFunctionOutput(None, tripwire_triggered=True)

    options = {"tool_use_behavior": "stop_on_first_tool", "output_guardrails": [never]}
    with pytest.raises(OutputGuardrailTripwireTriggered):
        await turn(astore, scripted(call("look"), tools=[tool("look", "hunter2")], **options))
    assert "hunter2" not in str(await astore.conversations.timeline("chat"))


async def test_compaction_takes_in_previews_and_leaves_the_dialogue_on_the_timeline(astore):
    sent = []

    def wrap(session):
        return compacting(session, sent, should_trigger_compaction=lambda _: True)

    tools = [tool("look", LOG), deploy()]
    await turn(
        astore, scripted(call("look"), call("deploy"), "Ok.", tools=tools), wrap_session=wrap
    )
    assert await history(astore) == ["go", "compaction"]
    assert len(sent) == 6 and len(json.dumps(sent)) < 7000
    entries = await astore.conversations.timeline("chat")
    assert [e.value for e in entries if e.kind in ("submission", "stream")] == ["go", "", "Ok."]
