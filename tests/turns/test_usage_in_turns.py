"""Every `run_turn` counts each call of its model once."""

import pytest

from tests.turns.driving import cancel, ops, ops_script, shown, start, turn
from tests.turns.provider import STALL, TooMany

pytestmark = pytest.mark.anyio


async def sums(store):
    return [tuple(vars(each).values())[1:] for each in await store.usage()]


async def test_a_replay_and_a_refused_request_count_nothing(astore, provider, handler_with):
    def script(messages):
        if len(provider.requests) == 2:
            raise TooMany
        return ops_script(messages)

    provider.script = script
    assert (await turn(astore, handler_with(ops(lambda _: None)))).attempts == 2
    assert await sums(astore) == [(3, 30, 9, 12)]
    assert (await astore.usage())[0].model == provider.requests[0]["model"]


async def test_a_call_that_an_edit_cuts_off_counts(astore, provider, handler_with):
    provider.replies(["Half", STALL])
    asked = await astore.submissions.admit("chat", "go")
    _, running = await start(astore, handler_with([]))
    await shown(astore, asked.id, "Half")
    await astore.conversations.rewind("chat", to=asked.id)
    await cancel(running)
    assert await sums(astore) == [(1, 0, 0, 0)]
