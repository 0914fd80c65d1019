"""What one whole turn costs the store, and what it tells a tracer."""

import pytest

from ebbstore import AsyncStore
from ebbstore.demo.scripted_model import call
from ebbstore.integrations.openai_agents import run_turn
from tests.harness.faults import inject
from tests.integrations.test_turn import tool
from tests.integrations.turns import QUIET, scripted
from tests.queue.test_group_costs import Costs
from tests.support import noise

pytestmark = [pytest.mark.anyio, pytest.mark.sqlite_only]


async def test_a_turn_with_a_call_takes_six_commits(url, clock, database, monkeypatch):
    inject(monkeypatch, "background flush", lambda _: None)  # the chunks go with the stream's end
    agent = scripted(call("read"), "word " * 60, tools=[tool("read", noise(8000))])

    async def turn():
        sent = await store.submissions.admit("chat", "Read it.")
        await run_turn(attempt := await store.submissions.claim("worker"), agent, run_config=QUIET)
        await attempt.complete()
        return sent

    async with AsyncStore(url, clock=clock, scheduler=False) as store:
        await turn()
        costs, start = Costs(monkeypatch, store, database), await store.audit.position()
        costs.clear()
        sent = await turn()
        assert (costs["commits"], costs["reads"], costs["hops"]) == (6, 2, 2), costs
        assert costs["statements"] == 79, costs  # of which 24 begin, check and end the commits
        events = [event async for event in store.audit.replay(after=start)]
        assert len(events) == 12
        assert await store.submissions.answer(sent.id) == "word " * 60
        assert (
            sum("word word" in str(event.data) for event in events) == 2
        )  # its item and its stream
