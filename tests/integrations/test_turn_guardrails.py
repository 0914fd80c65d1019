"""Nothing leaves a turn before its agents' guardrails have passed it."""

import asyncio
import json

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    Handoff,
    InputGuardrailTripwireTriggered,
    ModelRefusalError,
    OutputGuardrailTripwireTriggered,
    input_guardrail,
    output_guardrail,
)
from openai.types.responses import ResponseReasoningItem

from ebbstore.demo.scripted_model import Scripted, call
from ebbstore.integrations.ai_sdk import chat_messages
from ebbstore.integrations.openai_agents import EbbSession, at_most_once, run_turn
from tests.integrations.test_session_runner import compacting
from tests.integrations.test_turn import deploy, parked, tool
from tests.integrations.test_turn_stops import REFUSAL, cancel, failed, hanging, in_turn, started
from tests.integrations.turns import (
    CARD,
    QUIET,
    RateLimit,
    chunks,
    finish,
    history,
    next_prompt,
    no_cards,
    scripted,
    turn,
)

pytestmark = pytest.mark.anyio


def thought(text):
    summary = [{"type": "summary_text", "text": text}]
    return ResponseReasoningItem(id=f"r{len(text)}", type="reasoning", summary=summary)


async def served(store):
    """All that a page or a host can be given, apart from the log."""
    entries = await store.conversations.timeline("chat", full=True)
    streams = await store.streams.fetch([entry.id for entry in entries if entry.kind == "stream"])
    runs = await store.submissions.list(conversation="chat")
    traces = [await store.values.read(run.traceback) for run in runs if run.traceback]
    items = await EbbSession(store, "chat").get_items()
    return str([entries, streams, runs, traces, items, await chat_messages(store, "chat")])


@pytest.mark.parametrize("place", ["agent", "config", "handoff"])
async def test_a_blocked_turn_leaves_its_calls_and_none_of_its_words(astore, place):
    first = [thought(f"Hm, {CARD}"), f"It may be {CARD}.", call("look")]
    last = [thought(f"It is {CARD}"), f"Her card is {CARD}."]
    guarded = {"output_guardrails": [no_cards]}
    agent, config = scripted(first, last, tools=[tool("look")]), QUIET
    if place == "handoff":
        second = scripted(1, 2, last, name="second", **guarded)
        agent = scripted(first, call("transfer_to_second"), tools=agent.tools, handoffs=[second])
    elif place == "agent":
        agent = agent.clone(**guarded)
    else:
        config = QUIET | guarded
    await failed(astore, agent, OutputGuardrailTripwireTriggered, run_config=config)
    assert CARD not in await served(astore)
    prompt = await next_prompt(astore)
    assert CARD not in str(prompt) and prompt[3:5] == ["look()", "ok"]


@pytest.mark.sqlite_only
async def test_an_agent_that_only_a_handoffs_function_knows_is_guarded(astore):
    async def choose(context, arguments):
        return scripted(1, f"It is {CARD}.", name="second", output_guardrails=[no_cards])

    route = Handoff("route", "Routes.", {}, choose, "second", strict_json_schema=False)
    agent = scripted(call("route"), handoffs=[route])
    await failed(astore, agent, OutputGuardrailTripwireTriggered)
    assert CARD not in await served(astore)


@pytest.mark.parametrize("retried", [False, True])
@pytest.mark.parametrize("guarded", ["always", "later"])
async def test_a_turn_that_passes_is_told_whole_and_once(astore, clock, guarded, retried):
    seen = []
    replies = [thought("Hm."), "One.", call("deploy")], ["Two.", call("deploy")], "Three."
    agent = scripted(*replies, seen=seen, tools=[deploy()], output_guardrails=[no_cards])
    first = agent if guarded == "always" else agent.clone(output_guardrails=[])
    id = (await parked(astore, first)).id
    assert ("One." in await served(astore)) == (guarded == "later")
    if retried:
        await astore.submissions.abort(id)
        id = (await astore.submissions.retry(id)).id
    await finish(astore, id, agent)
    told = [(c.type, c.data) for c in await chunks(astore, id)]
    assert "".join(data for type, data in told if type == "text") == "One.\n\nTwo.\n\nThree."
    assert told.count(("reasoning", "Hm.")) == 1
    assert "withheld" not in str(seen) + str(await astore.conversations.timeline("chat"))
    assert await history(astore) == [
        *("go", "reasoning", "One.", "deploy()", "result", "Two.", "deploy()", "result", "Three.")
    ]
    clock.advance(days=1)
    await astore.tick()
    page = json.dumps(await chat_messages(astore, "chat"))
    assert [page.count(text) for text in ("Hm.", "One.", "Two.", "Three.")] == [1] * 4
    await astore.conversations.rewind("chat", to=id)
    assert await history(astore) == []


@pytest.mark.sqlite_only
async def test_a_stop_keeps_the_doubt_and_no_unchecked_text(astore):
    pay = at_most_once(hanging("pay", began := asyncio.Event()))
    agent = scripted([f"Using {CARD}.", call("pay")], tools=[pay], output_guardrails=[no_cards])
    attempt, running = await started(astore, agent, began)
    await cancel(running)
    await attempt.fail("stopped")
    assert CARD not in await served(astore)
    assert "may or may not" in str(await next_prompt(astore))


class Quoting(Exception):
    def __str__(self):
        return CARD


@pytest.mark.sqlite_only
@pytest.mark.parametrize("answer", ["text", "result"])
@pytest.mark.parametrize("error", [None, RateLimit, Quoting])
async def test_a_guardrail_that_trips_or_fails_lets_nothing_out(astore, answer, error):
    @output_guardrail
    def check(context, agent, output):
        if error:
            raise error(output) from ValueError(output)
        return GuardrailFunctionOutput(None, True)

    options = {"tool_use_behavior": "stop_on_first_tool", "output_guardrails": [check]}
    reply = call("look") if answer == "result" else CARD
    agent = scripted(reply, tools=[tool("look", CARD)], **options)
    id = await failed(astore, agent, RateLimit if error is RateLimit else Exception)
    assert CARD not in await served(astore)
    if error:  # the response was not at fault, so it is judged again
        passing = scripted(tools=agent.tools, tool_use_behavior="stop_on_first_tool")
        await finish(astore, (await astore.submissions.retry(id)).id, passing)
        assert (await next_prompt(astore))[-2] == CARD


@pytest.mark.sqlite_only
async def test_an_error_does_not_quote_a_response(astore):
    refusal = REFUSAL.model_copy(deep=True)
    refusal.content[0].refusal = f"I will not say {CARD}."
    await failed(astore, scripted(refusal, output_guardrails=[no_cards]), ModelRefusalError)
    assert CARD not in await served(astore)


@pytest.mark.sqlite_only
async def test_a_retry_of_a_blocked_answer_asks_again(astore):
    runs, look = [], ["Looking.", call("look")]
    options = {"tools": [tool("look", runs=runs)], "output_guardrails": [no_cards]}
    agent = in_turn(look, CARD, "I cannot say.", seen=[], **options)
    id = await failed(astore, agent, OutputGuardrailTripwireTriggered)
    await finish(astore, (await astore.submissions.retry(id)).id, agent)
    assert await history(astore) == ["go", "Looking.", "look()", "result", "I cannot say."]
    assert runs == ["look"] and CARD not in await served(astore)


@pytest.mark.sqlite_only
async def test_compaction_reads_the_answer_that_passed(astore):
    sent = []

    def wrap(session):
        return compacting(session, sent, should_trigger_compaction=lambda _: True)

    replies = ["One.", call("look")], "Two."
    agent = scripted(*replies, tools=[tool("look")], output_guardrails=[no_cards])
    await turn(astore, agent, wrap_session=wrap)
    assert await history(astore) == ["go", "compaction"]
    assert "One." in str(sent) and "Two." in str(sent)


@pytest.mark.parametrize("blocks", [False, True])
async def test_the_model_works_beside_an_input_guardrail_and_nothing_comes_of_it(astore, blocks):
    runs, replied = [], asyncio.Event()

    @input_guardrail
    async def screen(context, agent, items):
        await replied.wait()
        for _ in range(50):  # time enough for the run to get ahead, if it could
            await astore.conversations.timeline("chat")
            await asyncio.sleep(0)
        return GuardrailFunctionOutput(None, blocks)

    def reply(items):
        replied.set()
        return "Done." if runs else [f"It is {CARD}.", call("look")]

    agent = Agent(
        "bot", model=Scripted(reply), tools=[tool("look", runs=runs)], input_guardrails=[screen]
    )
    if blocks:
        await failed(astore, agent, InputGuardrailTripwireTriggered)
        assert not runs and CARD not in await served(astore)
        assert await next_prompt(astore) == ["go", "next"]
    else:
        await astore.submissions.admit("chat", "go")
        run = await run_turn(await astore.submissions.claim("worker"), agent, run_config=QUIET)
        assert run.final_output == "Done." and runs == ["look"]
