"""What the real client shows of a turn once its chunks have expired."""

import asyncio

import pytest
from agents import function_tool
from openai.types.responses import ResponseReasoningItem

from ebbstore import AsyncStore
from ebbstore.demo.scripted_model import call
from ebbstore.integrations.openai_agents import EbbSession
from tests.ai_sdk.pages import revealing, said
from tests.integrations.turns import LOG, finish, ops_agent, scripted, work
from tests.servers import eventually
from tests.support import drain


@pytest.fixture
def run(url, clock):
    async def run(step, *arguments):
        async with AsyncStore(url, clock=clock, scheduler=False) as store:
            await step(store, *arguments)

    return lambda *arguments: asyncio.run(run(*arguments))


def parts(view):
    """A result's preview counts bytes where its chunk counted characters."""
    return [
        {
            k: v.replace("characters", "bytes") if k == "output" and v else v
            for k, v in p.items()
            if k != "id"
        }
        for p in view["messages"][1]["parts"]
    ]


def careless_agent():
    @function_tool
    def broken() -> str:
        raise OSError

    summary = [{"type": "summary_text", "text": "Try it."}]
    thought = ResponseReasoningItem(id="r", type="reasoning", summary=summary)
    return scripted([thought, call("broken")], "It failed.", tools=[broken])


@revealing
@pytest.mark.parametrize("case", ["approved", "refused", "failed"])
def test_a_run_turn_answer_keeps_its_parts(open_page, store, clock, run, case):
    page = open_page().send("go")
    (submission,) = eventually(store.submissions.list)
    agent = careless_agent() if case == "failed" else ops_agent(lambda _: None)
    run(finish, submission.id, agent, case == "approved")
    page.done()  # which it is at a request for approval
    live = parts(page.call("resumeStream").done())
    assert len(live) == (3 if case == "failed" else 8)
    for days in 1, 8:
        clock.advance(days=days)
        drain(store)
        reloaded = open_page()
        assert parts(reloaded.done()) == live
        assert parts(reloaded.call("resumeStream").done()) == live
    assert case == "failed" or LOG[:100] in live[1]["output"]


def test_a_request_for_approval_outlasts_its_chunks(open_page, store, clock, run):
    id, agent = store.submissions.admit("chat", "go").id, ops_agent(lambda _: None)
    run(work, agent)
    clock.advance(minutes=30)
    drain(store)
    page = open_page().call("resumeStream")
    view = page.done()  # which it is at a request for approval
    assert view["messages"][-1]["metadata"]["waits"]
    deploy, request = parts(view)[-2:]
    assert (deploy["type"], deploy["state"]) == ("tool-deploy", "approval-requested")
    assert deploy["input"] == {} and request["data"]["arguments"] == "{}"
    assert request["data"]["signal"] == store.submissions.get(id).waiting_for
    run(finish, id, agent)
    view = page.call("resumeStream").done()
    assert [part.get("state", part["type"]) for part in parts(view)[-4:]] == [
        *("output-available", "data-approval_request", "data-approval", "done")
    ]


def test_another_handlers_calls_stay_unseen_and_its_reply_stays(open_page, store, clock, run):
    async def handle(store):
        attempt = await store.submissions.claim("worker")
        item = {"type": "function_call", "call_id": "c", "name": "private", "arguments": "{}"}
        await EbbSession(store, "chat", attempt=attempt).add_items([item])
        await (await attempt.stream()).emit("progress", 1)
        await attempt.append("assistant", "Done.")
        await attempt.complete()

    store.submissions.admit("chat", "go")
    run(handle)
    clock.advance(minutes=30)
    view = open_page().done()
    assert said(view["messages"]) == ["go", "Done."]
    assert [part["type"] for part in parts(view)] == ["data-progress", "text"]
