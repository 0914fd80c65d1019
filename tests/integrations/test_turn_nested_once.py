"""An `at_most_once` tool inside an agent that runs as a tool."""

import asyncio
from contextlib import suppress

import pytest
from agents import Agent, function_tool, handoff

from ebbstore.demo.scripted_model import Scripted, call
from ebbstore.integrations.openai_agents import at_most_once, run_turn
from tests.integrations.turns import QUIET, finish, turn


def calling(name, next, **options):
    def reply(items):
        is_done = any(item.get("name") == next for item in items)
        return "Done." if is_done else call(next, input="go")

    return Agent(name=name, model=Scripted(reply), **options)


@pytest.mark.anyio
@pytest.mark.parametrize("then", ["next turn", "retry"])
@pytest.mark.parametrize("way", ["tool", "deeper", "agent", "handoff"])
async def test_a_stop_does_not_pay_twice(astore, way, then):
    paid, began = [], asyncio.Event()

    @at_most_once
    @function_tool
    async def refund(input: str) -> str:
        paid.append(input)
        if not began.is_set():
            began.set()
            await asyncio.Event().wait()
        return "ok"

    inner = calling("clerk", "refund", tools=[refund])
    inner.handoffs.append(inner)
    if way == "deeper":
        inner = calling("desk", "clerk", tools=[inner.as_tool("clerk", "Pays.")])
    elif way != "tool":
        target = handoff(inner) if way == "handoff" else inner
        inner = calling("desk", "transfer_to_clerk", handoffs=[target])
    agent = calling("front", "billing", tools=[inner.as_tool("billing", "Bills.")])
    id = (await astore.submissions.admit("chat", "Refund.")).id
    attempt = await astore.submissions.claim("worker")
    running = asyncio.create_task(run_turn(attempt, agent, run_config=QUIET))
    await asyncio.wait_for(began.wait(), 20)
    running.cancel()
    with suppress(asyncio.CancelledError):
        await running
    await attempt.fail("Stopped.")
    if then == "retry":
        await finish(astore, (await astore.submissions.retry(id)).id, agent)
    else:
        await turn(astore, agent, "Go on.")
    assert paid == ["go"]
