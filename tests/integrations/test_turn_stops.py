"""What the next turn reads of one that was cut off, and what a retry asks the model again."""

import asyncio
from contextlib import suppress

import pytest
from agents import (
    Agent,
    HostedMCPTool,
    ModelBehaviorError,
    ModelRefusalError,
    RunHooks,
    ToolGuardrailFunctionOutput,
    UserError,
    function_tool,
    handoff,
    tool_output_guardrail,
)
from openai.types.responses import ResponseOutputMessage, ResponseOutputRefusal
from openai.types.responses.response_output_item import McpCall

from ebbstore import LeaseLost, Worker
from ebbstore.demo.scripted_model import Scripted, call
from ebbstore.integrations.openai_agents import at_most_once, run_turn
from tests.integrations.test_turn import Weather, deploy, tool
from tests.integrations.turns import (
    QUIET,
    RateLimit,
    Unstreamed,
    chunks,
    finish,
    history,
    next_prompt,
    results,
    scripted,
    turn,
    work,
)

pytestmark = pytest.mark.anyio


def hanging(name, began):
    async def hang():
        began.set()
        await asyncio.Event().wait()

    return tool(name, hang)


async def started(store, agent, began):
    await store.submissions.admit("chat", "go")
    attempt = await store.submissions.claim("worker")
    running = asyncio.create_task(run_turn(attempt, agent, run_config=QUIET))
    await began.wait()
    return attempt, running


async def cancel(running):
    running.cancel()
    with suppress(asyncio.CancelledError, LeaseLost):
        await running


def check_doubt(prompt, *, calls=("pay()",)):
    assert prompt[: 2 + len(calls)] == ["go", "Paying.", *calls]
    assert sum("may or may not" in each for each in prompt) == 1


@pytest.mark.parametrize("how", ["stop", "deadline", "crash", "lease"])
async def test_the_next_turn_doubts_a_call_that_was_cut_off(astore, clock, how):
    began = asyncio.Event()
    agent = scripted(["Paying.", call("pay")], tools=[at_most_once(hanging("pay", began))])
    attempt, running = await started(astore, agent, began)
    if how == "deadline":
        clock.advance(hours=2)
    elif how != "lease":
        await astore.conversations.abort("chat")
    if how == "stop":
        await cancel(running)
        await attempt.fail("stopped")
    else:  # the handler gets no chance to write
        clock.advance(minutes=1)
        await astore.submissions.reconcile()
        await astore.conversations.abort("chat")
    check_doubt(await next_prompt(astore))
    await cancel(running)


@pytest.mark.sqlite_only
@pytest.mark.parametrize("guarded", [False, True])
async def test_a_siblings_failure_leaves_the_doubt_and_the_finished_result(astore, guarded):
    began, looked = asyncio.Event(), asyncio.Event()

    class Hooks(RunHooks):
        async def on_tool_end(self, *_):
            looked.set()

    async def fail():
        await began.wait()
        await looked.wait()
        raise OSError

    check = tool_output_guardrail(lambda _: ToolGuardrailFunctionOutput.allow())
    tools = [
        at_most_once(hanging("pay", began)),
        tool("look", "seen", tool_output_guardrails=[check] * guarded),
        tool("fail", fail, failure_error_function=None),
    ]
    agent = scripted(["Paying.", call("pay"), call("look"), call("fail")], tools=tools)
    await failed(astore, agent, UserError, hooks=Hooks())
    check_doubt(prompt := await next_prompt(astore), calls=("pay()", "look()"))
    assert prompt.count("seen") == 1 and len(prompt) == 7


@pytest.mark.sqlite_only
async def test_a_retry_that_fails_before_its_replay_keeps_the_doubt(astore):
    def instructions(context, agent):
        raise RateLimit

    began = asyncio.Event()
    agent = scripted(["Paying.", call("pay")], tools=[at_most_once(hanging("pay", began))])
    attempt, running = await started(astore, agent, began)
    await cancel(running)
    await attempt.fail("stopped")
    await astore.submissions.retry(attempt.submission.id)
    await failed(astore, agent.clone(instructions=instructions), RateLimit, admit=False)
    check_doubt(await next_prompt(astore))


@pytest.mark.sqlite_only
async def test_a_result_replaces_the_doubt(astore):
    pay = at_most_once(tool("pay", "paid"))
    await turn(astore, scripted(["Paying.", call("pay")], "Done.", tools=[pay]))
    assert await next_prompt(astore) == ["go", "Paying.", "pay()", "paid", "Done.", "next"]
    assert "may or may not" not in str(await astore.conversations.timeline("chat"))


class Stalling(Scripted):
    """Hangs after two words."""

    async def stream_response(self, *args, **options):
        async for event in super().stream_response(*args, **options):
            yield event
            if getattr(event, "delta", None) == " tide":
                await asyncio.Event().wait()


@pytest.mark.parametrize("during", ["text", "tool"])
@pytest.mark.parametrize("retried", [False, True])
async def test_the_next_turn_reads_the_text_of_a_stopped_answer(astore, during, retried):
    stalling = Agent(name="bot", model=Stalling(lambda _: "High tide is at six."))
    looking = scripted(
        ["High tide", call("look")], tools=[hanging("look", began := asyncio.Event())]
    )

    async def handle(attempt):
        await run_turn(attempt, stalling if during == "text" else looking, run_config=QUIET)

    async with Worker(astore, handle):
        id = (await astore.submissions.admit("chat", "go")).id
        async for submission in astore.submissions.follow(id):
            if submission.stream_id:
                break
        async for chunk in astore.streams.follow(submission.stream_id):
            if chunk.data == " tide":
                break
        if during == "tool":
            await began.wait()
        await astore.submissions.abort(id)
        await astore.submissions.wait(id)
    if retried:
        agent = scripted(["High tide", call("look")], "Six.", tools=[tool("look")])
        await finish(astore, (await astore.submissions.retry(id)).id, agent)
    rest = ["look()", "ok", "Six."] * retried
    assert await next_prompt(astore) == ["go", "High tide", *rest, "next"]


async def failed(store, agent, error, *, admit=True, **options):
    if admit:
        await store.submissions.admit("chat", "go")
    attempt = await store.submissions.claim("worker")
    with pytest.raises(error) as raised:
        await run_turn(attempt, agent, **{"run_config": QUIET} | options)
    await attempt.fail(raised.value)
    return attempt.submission.id


def in_turn(*replies, seen, **options):
    """An agent whose nth request gets the nth reply."""

    def reply(items):
        seen.append(items)
        return replies[len(seen) - 1]

    return Agent(name="bot", model=Unstreamed(reply), **options)


@function_tool(failure_error_function=None)
def measure(wind: int) -> str:
    return "measured"


REFUSAL = ResponseOutputMessage(
    id="m",
    type="message",
    role="assistant",
    status="completed",
    content=[ResponseOutputRefusal(type="refusal", refusal="No.")],
)
UNUSABLE = {
    "unknown tool": call("nothing"),
    "unknown beside known": ["Looking.", call("look"), call("nothing")],
    "invalid output": "Windy.",
    "invalid arguments": call("measure", wind="strong"),
    "invalid handoff": call("transfer_to_other", wind="strong"),
    "refusal": REFUSAL,
}
OTHER = handoff(Agent(name="other"), on_handoff=lambda context, given: None, input_type=Weather)


@pytest.mark.parametrize("how", ["requeue", "retry"])
@pytest.mark.parametrize("kind", UNUSABLE)
async def test_a_retry_asks_again_for_an_unusable_response_alone(astore, kind, how):
    runs, seen = [], []
    replies = call("look"), UNUSABLE[kind], UNUSABLE[kind], call("deploy"), '{"wind": 3}'
    tools = [tool("look", runs=runs), measure, deploy()]
    agent = in_turn(*replies, seen=seen, tools=tools, handoffs=[OTHER], output_type=Weather)
    id = (await astore.submissions.admit("chat", "go")).id
    for _ in range(2):
        attempt = await astore.submissions.claim("worker")
        with pytest.raises((ModelBehaviorError, ModelRefusalError)):
            await run_turn(attempt, agent, run_config=QUIET)
        if how == "requeue":
            await attempt.requeue()
        else:
            await attempt.fail("unusable")
            id = (await astore.submissions.retry(id)).id
    assert (await finish(astore, id, agent)).final_output == Weather(wind=3)
    assert runs == ["look"] and len(seen) == 5 and seen[1] == seen[2] == seen[3]
    assert await history(astore) == ["go", "look()", "result", "deploy()", "result", '{"wind": 3}']
    assert "".join(c.data for c in await chunks(astore, id) if c.type == "text") == '{"wind": 3}'


@pytest.mark.sqlite_only
async def test_a_tool_that_finished_beside_an_unusable_call_is_kept(astore):
    runs, seen = [], []
    first = ["Paying.", call("pay"), UNUSABLE["invalid handoff"]]
    agent = in_turn(first, "Done.", seen=seen, tools=[tool("pay", "paid", runs)], handoffs=[OTHER])
    id = await failed(astore, agent, ModelBehaviorError)
    await finish(astore, (await astore.submissions.retry(id)).id, agent)
    assert runs == ["pay"] and results(seen[1]) == ["paid"]
    assert await history(astore) == ["go", "Paying.", "pay()", "result", "Done."]


@pytest.mark.sqlite_only
async def test_a_hosted_call_in_an_unusable_response_is_kept(astore):
    done = McpCall(
        id="c", type="mcp_call", name="pay", arguments="{}", server_label="bank", output="paid"
    )
    bank = HostedMCPTool({"type": "mcp", "server_label": "bank", "server_url": "http://x.invalid"})
    seen = []
    agent = in_turn([done, "Windy."], '{"wind": 3}', seen=seen, tools=[bank], output_type=Weather)
    id = await failed(astore, agent, ModelBehaviorError)
    await finish(astore, (await astore.submissions.retry(id)).id, agent)
    assert [item.get("output") for item in seen[1]] == [None, "paid"]


@pytest.mark.sqlite_only
async def test_a_deploy_that_lacks_a_handoff_discards_no_response(astore):
    runs, seen = [], []
    calls = call("look"), call("transfer_to_ops"), call("deploy")
    agent = in_turn(*calls, "Done.", seen=seen, tools=[tool("look", runs=runs)])
    agent = agent.clone(handoffs=[agent.clone(name="ops", tools=[deploy(runs)])])
    id = (await astore.submissions.admit("chat", "go")).id
    await work(astore, agent)
    await astore.submissions.signal(id, (await astore.submissions.get(id)).waiting_for, True)
    await failed(astore, agent.clone(handoffs=[]), ModelBehaviorError, admit=False)
    await finish(astore, (await astore.submissions.retry(id)).id, agent)
    assert runs == ["look", "deploy"] and len(seen) == 4


@pytest.mark.sqlite_only
@pytest.mark.parametrize("change", ["removed", "disabled"])
@pytest.mark.parametrize("beside", [False, True])
async def test_a_finished_call_replays_without_its_tool(astore, change, beside):
    runs, seen, offered = [], [], []

    class Offering(Unstreamed):
        def stream_response(self, instructions, input, settings, tools, *args, **options):
            offered.append([each.name for each in tools if "_output" not in each.name])
            return super().stream_response(instructions, input, settings, tools, *args, **options)

    calls = [[call("look"), call("deploy")]] if beside else [call("look"), call("deploy")]
    agent = in_turn(*calls, "Done.", seen=seen, tools=[tool("look", "seen", runs), deploy(runs)])
    id = (await astore.submissions.admit("chat", "go")).id
    await work(astore, agent)
    left = [tool("look", is_enabled=False)] * (change == "disabled") + agent.tools[1:]
    await finish(astore, id, agent.clone(tools=left, model=Offering(agent.model._reply)))
    assert runs == ["look", "deploy"] and results(seen[-1]) == ["seen", "ok"]
    assert offered == [["deploy"]]
