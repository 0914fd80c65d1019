"""What no guardrail has passed is served by nothing, and its steps expire."""

import json

import pytest
from agents import (
    OutputGuardrailTripwireTriggered,
    function_tool,
)

from ebbstore import AsyncStore, Worker
from ebbstore.demo.scripted_model import call
from ebbstore.importers import import_file
from ebbstore.integrations.ai_sdk import chat_messages
from ebbstore.integrations.openai_agents import run_turn
from ebbstore.web import conversation_response, stream_response, submission_response
from tests.integrations.turns import CARD, QUIET, no_cards, scripted
from tests.web.client import connect

pytestmark = pytest.mark.anyio


@function_tool
def look() -> str:
    return "ok"


@function_tool
def card() -> str:
    return CARD


def guarded(*replies, **options):
    agent = scripted(*replies, tools=[look, card], output_guardrails=[no_cards], **options)

    async def handle(attempt):
        await run_turn(attempt, agent, run_config=QUIET)

    return handle


async def as_in_0_2(attempt):
    await attempt.step("model:1", lambda: {"text": CARD}, hidden=True)
    await (await attempt.stream()).append(CARD)
    raise OutputGuardrailTripwireTriggered(await no_cards.run(None, scripted(), CARD))


HANDLERS = {
    "answer": guarded(f"It is {CARD}."),
    "result": guarded(call("card"), tool_use_behavior="stop_on_first_tool"),
    "before a call": guarded([f"It may be {CARD}.", call("look")], f"It is {CARD}."),
    "0.2.0": as_in_0_2,
}


@pytest.fixture
async def astore(url, clock):
    async with AsyncStore(url, clock=clock, scheduler=False) as store:
        yield store


async def blocked(store, handler):
    async with Worker(store, HANDLERS[handler]):
        run = await store.submissions.wait((await store.submissions.admit("chat", "Card?")).id, 20)
    assert "Tripwire" in run.error
    return run


async def page(store, **options):
    last = await store.messages.append("chat", "user", "The end.")
    connection, events = await connect(conversation_response, store, "chat", **options), []
    while not events or events[-1].get("id") != last.id:
        events += [data for _, data in await connection.read(1)]
    await connection.close()
    return str([events, await chat_messages(store, "chat", **options)])


@pytest.mark.parametrize("handler", HANDLERS)
async def test_nothing_serves_a_blocked_answer(astore, url, cli, tmp_path, handler):
    run = await blocked(astore, handler)
    sent = [await page(astore, reveal_tools=True)]
    for response, id in (submission_response, run.id), (stream_response, run.stream_id):
        if id:
            sent.append(await (await connect(response, astore, id, reveal_tools=True)).read())
    assert CARD not in str(sent)
    assert cli("grep", url, CARD).out == ""
    exported = cli("export", url, "chat")
    assert "Card?" in exported.out and CARD not in exported.out
    assert "withheld+json" not in exported.out
    assert cli("report", url, "-o", report := tmp_path / "report.html").status == 0
    assert CARD not in report.read_text()


@pytest.mark.parametrize("handler", ["answer", "result"])
async def test_a_blocked_answers_steps_expire_and_leave_no_preview(astore, clock, handler):
    await blocked(astore, handler)
    clock.advance(days=8)
    await astore.tick()
    entries = await astore.conversations.timeline("chat", full=True, hidden=True)
    steps = [entry for entry in entries if (entry.tool or "").startswith(("model:", "tool:"))]
    assert steps and all(step.expired and not step.ref.preview for step in steps)
    assert handler == "result" or CARD not in str(entries)


async def test_an_imported_subagents_messages_need_reveal_tools(astore, store, tmp_path):
    def line(uuid, parent, role, text, **more):
        message = {"role": role, "content": text}
        about = {"sessionId": "s", "timestamp": "2025-01-01T00:00:00Z", "type": role}
        return json.dumps(about | {"uuid": uuid, "parentUuid": parent, "message": message} | more)

    lines = [
        line("1", None, "user", "Hello."),
        line("2", None, "user", "secret prompt", isSidechain=True),
        line("3", "2", "assistant", "secret answer", isSidechain=True),
    ]
    (path := tmp_path / "chat.jsonl").write_text("\n".join(lines))
    import_file(store, path)
    plain, revealed = await page(astore), await page(astore, reveal_tools=True)
    assert "Hello." in plain and "secret" not in plain
    assert "secret prompt" in revealed and "secret answer" in revealed
