import asyncio

from agents import function_tool

from ebbstore import AsyncStore
from ebbstore.demo.scripted_model import call
from tests.integrations.turns import scripted, turn


def test_a_tool_that_raises_in_a_turn_is_marked_as_failed(url, values, ui):
    @function_tool
    def divide(by: int) -> float:
        return 1 / by

    async def run():
        agent = scripted(call("divide", by=0), call("divide", by=2), "Half.", tools=[divide])
        async with AsyncStore(url, values=values, scheduler=False) as store:
            await turn(store, agent)

    asyncio.run(run())
    html = ui.get("conversation", name="chat").text
    assert html.count('data-state="failed">failed') == 2  # the first call, and its result
