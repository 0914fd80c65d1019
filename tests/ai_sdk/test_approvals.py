"""The real client's own approvals, edits with a new id, and metadata."""

import asyncio

import httpx
import pytest

from ebbstore import AsyncStore
from tests.ai_sdk.pages import revealing, said
from tests.integrations.turns import ANSWER, ops_agent, work
from tests.servers import eventually


@pytest.fixture
def run(url, clock, store):
    happened = []

    async def run():
        async with AsyncStore(url, clock=clock, scheduler=False) as own:
            await work(own, ops_agent(happened.append))

    def once_runnable():
        eventually(store.submissions.runnable)
        asyncio.run(run())
        return happened

    return once_runnable


def deploy(view):
    (part,) = [part for part in view["messages"][-1]["parts"] if part["type"] == "tool-deploy"]
    return part


@revealing
@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("reloaded", [False, True])
def test_the_page_answers_an_approval_itself(open_page, run, clock, approved, reloaded):
    page = open_page().send("go")
    run()
    view = page.done()
    if reloaded:
        clock.advance(hours=1)
        view = (page := open_page().call("resumeStream")).done()
    assert (view["status"], deploy(view)["state"]) == ("ready", "approval-requested")
    answer = {"id": deploy(view)["approval"]["id"], "approved": approved, "reason": "Friday."}
    page.call("addToolApprovalResponse", answer)
    assert ("deploy" in run()) == approved
    view = page.until(lambda view: view["finishes"][-1] == "stop")
    assert said(view["messages"]) == ["go", ANSWER] and not view["errors"]
    assert deploy(view).get("output" if approved else "errorText") == (
        "{'version': 2}" if approved else "Friday."
    )
    types = [part["type"] for part in view["messages"][-1]["parts"]]
    assert types == [part["type"] for part in open_page().done()["messages"][-1]["parts"]]


def post(api, message, chat="chat", **more):
    body = {"id": chat, "messages": [message], **more}
    with httpx.stream("POST", api, json=body, trust_env=False) as response:
        return response.status_code


def test_only_a_call_that_this_chat_waits_for_can_be_answered(api, store, run):
    sent = store.submissions.admit("chat", "go")
    run()
    signal = store.submissions.get(sent.id).waiting_for

    def answer(name, approved=True, **options):
        part = {"state": "approval-responded", "approval": {"id": name, "approved": approved}}
        return post(api, {"id": sent.id, "role": "assistant", "parts": [part]}, **options)

    assert [answer(signal, chat="other"), answer("payment"), answer("approval:9:c")] == [409] * 3
    assert store.submissions.get(sent.id).state == "waiting"
    assert [answer(signal), answer(signal), answer(signal, False)] == [200, 200, 409]


def test_an_edit_with_a_new_id_replaces_its_message_once(api, store, open_page):
    def send(id, text, **more):
        return post(
            api, {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}, **more
        )

    assert [send("a", "old"), send("b", "later")] == [200, 200]
    assert [send("c", "new", messageId="a") for _ in range(2)] == [200, 200]
    assert [send("d", "stale", messageId="a"), send("a", "stale", messageId="a")] == [409, 409]
    assert said(open_page().done()["messages"]) == ["new"]


def test_a_users_metadata_survives_a_reload(open_page, claim):
    page = open_page().send("Hi", metadata={"via": "dictation"})
    claim().complete()
    page.done()
    assert open_page().done()["messages"][0]["metadata"] == {"via": "dictation"}
