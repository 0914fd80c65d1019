"""What only Pydantic AI's run_turn has: deferred calls, retries and structured output."""

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolReturn
from pydantic_ai.exceptions import UnexpectedModelBehavior
from pydantic_ai.models.function import DeltaThinkingPart, FunctionModel

from ebbstore.integrations.pydantic_ai import EbbConversationStore, run_turn
from tests.turns.driving import finish, ops, parts, turn, work
from tests.turns.frameworks import Tool, pydantic
from tests.turns.provider import call, results, story

pytestmark = [pytest.mark.anyio, pytest.mark.sqlite_only]


class Wind(BaseModel):
    knots: int


async def test_a_deferred_call_waits_for_its_result(astore, provider):
    async def ask_the_harbour() -> str:
        raise CallDeferred

    provider.replies(call("ask_the_harbour"), "Done.")
    await turn(astore, pydantic(provider.url, [Tool(ask_the_harbour)]), answer={"berth": 4})
    assert results(provider.prompt) == ['{"berth":4}'] and len(provider.requests) == 2


async def test_a_tool_that_asks_for_approval_itself_still_runs_once(astore, provider):
    runs = []

    async def pay(ctx: RunContext) -> str:
        runs.append(ctx.tool_call_approved)
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return "paid"

    provider.replies(call("pay"), call("deploy", version=1), "Done.")
    await turn(astore, pydantic(provider.url, [Tool(pay, once=True), *ops(lambda _: None)]))
    assert runs == [False, True] and results(provider.prompt) == ["paid", "version 1"]


@pytest.mark.parametrize(
    "result",
    [
        None,
        7,
        {"ebbstore_kind": 1},
        [1, "a"],
        Wind(knots=3),
        ToolReturn("ok", content="See."),
        ModelRetry("No."),
    ],
    ids=lambda each: type(each).__name__,
)
async def test_a_replay_gives_the_model_the_same_result(astore, provider, result):
    runs = []

    async def look():
        runs.append(1)
        if isinstance(result, Exception):
            raise result
        return result

    replies = iter([call("look"), call("deploy", version=1), "Done."])
    provider.script = lambda _: next(replies)
    await turn(astore, pydantic(provider.url, [Tool(look), *ops(lambda _: None)]))
    live, replayed = (story(each["messages"]) for each in provider.requests[1:])
    assert runs == [1] and replayed[: len(live)] == live


async def test_a_retry_asks_again_for_an_output_that_was_refused(astore, provider):
    replies = iter([call("final_result", knots="many")] * 2 + [call("final_result", knots=3)])
    provider.script, handler = lambda _: next(replies), pydantic(provider.url, output_type=Wind)
    id = (await astore.submissions.admit("chat", "go")).id
    with pytest.raises(UnexpectedModelBehavior):
        await handler(attempt := await astore.submissions.claim("worker"))
    await attempt.requeue()
    await finish(astore, id, handler)
    assert await astore.submissions.answer(id) == '{"knots": 3}'


async def test_a_retry_after_the_save_has_the_turn_once(astore, provider):
    await turn(astore, handler := pydantic(provider.url, scope="ada"), "first")
    id = (await astore.submissions.admit("chat", "second")).id
    await handler(attempt := await astore.submissions.claim("worker"))
    await attempt.requeue()
    await finish(astore, id, handler)
    chat = await EbbConversationStore(astore).load("chat", scope="ada")
    assert [m.parts[0].content for m in chat.messages] == ["first", "Ok.", "second", "Ok."]
    assert len(provider.requests) == 2


async def test_reasoning_streams_beside_the_text(astore):
    async def stream(*_):
        yield {0: DeltaThinkingPart(content="Light ")}
        yield {0: DeltaThinkingPart(content="wind.")}
        yield "Sail."

    agent = Agent(FunctionModel(stream_function=stream))
    done = await turn(astore, lambda attempt: run_turn(attempt, agent))
    text, others = await parts(astore, done.id)
    assert text == "Sail." and {part.type for part in others} == {"reasoning"}
    assert "".join(part.data for part in others) == "Light wind."


async def test_a_deferred_call_gets_its_result_after_its_tool_was_removed(astore, provider):
    async def ask_the_harbour() -> str:
        raise CallDeferred

    provider.replies(call("ask_the_harbour"), "Done.")
    id = (await astore.submissions.admit("chat", "go")).id
    await work(astore, pydantic(provider.url, [Tool(ask_the_harbour)]))
    await finish(astore, id, pydantic(provider.url), "berth 4")
    assert "berth 4" in story(provider.prompt) and (await parts(astore, id))[0] == "Done."
