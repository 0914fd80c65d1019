"""What was decided or done in a turn stands, whatever changes before its replay."""

import pytest
from agents import (
    Agent,
    HostedMCPTool,
    ToolGuardrailFunctionOutput,
    function_tool,
    tool_input_guardrail,
    tool_output_guardrail,
)
from openai.types.responses.response_output_item import McpApprovalRequest

from ebbstore.demo.scripted_model import call
from ebbstore.integrations.openai_agents import EbbSession
from tests.integrations.items import user
from tests.integrations.test_turn import Files, deploy, parked, tool
from tests.integrations.turns import Unstreamed, chunks, finish, history, results, scripted, work

pytestmark = pytest.mark.anyio


async def always(*_):
    return True


async def never(*_):
    return False


async def broken(*_):
    raise AssertionError("The rule was asked about an old call.")


async def requests(store):
    entries = await store.conversations.timeline("chat")
    return [entry.value["tool"] for entry in entries if entry.role == "approval_request"]


@pytest.mark.parametrize("retried", [False, True])
@pytest.mark.parametrize("answer", [False, True])
@pytest.mark.parametrize(("first", "then"), [(True, False), (always, never), (always, broken)])
async def test_an_answer_binds_when_the_rule_no_longer_asks(astore, first, then, answer, retried):
    runs, seen = [], []

    def agent(rule):
        tools = [tool("pay", runs=runs, needs_approval=rule)]
        return scripted(["Paying.", call("pay")], "Done.", seen=seen, tools=tools)

    waiting = await parked(astore, agent(first))
    await astore.submissions.signal(id := waiting.id, waiting.waiting_for, answer)
    if retried:
        await astore.submissions.abort(id)
        id = (await astore.submissions.retry(id)).id
    await finish(astore, id, agent(then))
    assert runs == ["pay"] * answer
    assert ("ok" if answer else "not approved") in results(seen[-1])[0]
    assert [c.type for c in await chunks(astore, id) if c.type != "text"] == [
        *("tool_call", "approval_request", "approval", "tool_result")
    ]


@pytest.mark.sqlite_only
async def test_a_relaxed_rule_answers_no_open_question_and_asks_no_new_one(astore):
    runs = []

    def agent(asks):
        @function_tool(needs_approval=asks)
        def pay(amount: int = 1) -> str:
            runs.append(amount)
            return "paid"

        return scripted(
            [call("pay", amount=7), call("deploy")], 1, call("pay"), "Ok.", tools=[pay, deploy()]
        )

    waiting = await parked(astore, agent(True))
    await astore.submissions.signal(waiting.id, waiting.waits[1].name, True)
    await work(astore, agent(False))
    assert (await astore.submissions.get(waiting.id)).waits == waiting.waits[:1] and not runs
    await finish(astore, waiting.id, agent(False), False)
    assert runs == [1] and await requests(astore) == ["pay", "deploy"]


@pytest.mark.sqlite_only
@pytest.mark.parametrize("kind", ["agent", "mcp", "handoff"])
async def test_a_rejection_binds_for_any_kind_of_tool(astore, kind):
    runs, servers = [], []

    def agent(asks):
        if kind == "agent":
            inner = scripted("Inner.", seen=runs).as_tool("ask", "Asks.", needs_approval=asks)
            return scripted(call("ask", input="?"), "Ok.", tools=[inner])
        if kind == "mcp":
            servers.append(Files(require_approval="always" if asks else "never"))
            return scripted(call("cat"), "Ok.", mcp_servers=servers[-1:])
        pay = tool("pay", runs=runs, needs_approval=asks)
        second = scripted(None, call("pay"), "Ok.", name="second", tools=[pay])
        return scripted(call("transfer_to_second"), handoffs=[second])

    waiting = await parked(astore, agent(True))
    await finish(astore, waiting.id, agent(False), False)
    assert not runs and not any(server.calls for server in servers)


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("first", "then", "approved"), [(None, True, False), (False, True, False), (True, None, True)]
)
async def test_a_hosted_servers_approval_stands(astore, first, then, approved):
    seen = []
    request = McpApprovalRequest(
        id="r", type="mcp_approval_request", name="wipe", arguments="{}", server_label="db"
    )

    def reply(items):
        seen.append(items)
        return request if len(items) == 1 else "Ok." if results(items) else call("deploy")

    def agent(says):
        config = {"type": "mcp", "server_label": "db", "server_url": "http://mock.invalid"}
        callback = None if says is None else lambda _: {"approve": says}
        return Agent(
            "bot", model=Unstreamed(reply), tools=[HostedMCPTool(config, callback), deploy()]
        )

    waiting = await parked(astore, agent(first))
    await finish(astore, waiting.id, agent(then), False)
    assert [item["approve"] for item in seen[-1] if "approve" in item] == [approved]
    assert await requests(astore) == ["wipe"] * (first is None) + ["deploy"]


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize(("first", "then"), [(False, True), (False, always), (never, broken)])
async def test_a_finished_call_is_not_asked_about(astore, first, then, beside):
    runs, seen = [], []
    replies = ([call("look"), call("deploy")], None) if beside else (call("look"), call("deploy"))

    def agent(rule):
        tools = [tool("look", "seen", runs, needs_approval=rule), deploy(runs)]
        return scripted(*replies, "Ok.", seen=seen, tools=tools)

    waiting = await parked(astore, agent(first))
    await astore.submissions.signal(waiting.id, waiting.waiting_for, True)
    await finish(astore, waiting.id, agent(then), False)
    assert runs == ["look", "deploy"] and results(seen[-1]) == ["seen", "ok"]
    assert await requests(astore) == ["deploy"]
    assert len(await history(astore)) == 6


@pytest.mark.sqlite_only
@pytest.mark.parametrize("allows", [False, True])
@pytest.mark.parametrize("side", ["input", "output"])
async def test_a_tool_guardrails_verdict_stands(astore, side, allows):
    runs, seen = [], []

    def agent(allows):
        def check(data):
            verdicts = ToolGuardrailFunctionOutput
            return verdicts.allow() if allows else verdicts.reject_content("No.")

        guardrail = (tool_input_guardrail if side == "input" else tool_output_guardrail)(check)
        look = tool("look", "seen", runs, **{f"tool_{side}_guardrails": [guardrail]})
        return scripted(call("look"), call("deploy"), "Ok.", seen=seen, tools=[look, deploy()])

    waiting = await parked(astore, agent(allows))
    await finish(astore, waiting.id, agent(not allows))
    assert results(seen[-1]) == ["seen" if allows else "No.", "ok"]
    assert len(runs) == (allows or side == "output")


@pytest.mark.parametrize(
    ("order", "ran"),
    [
        ("a b message", ["a", "b"]),
        ("a b item", ["a", "b"]),
        ("a message b", ["a"]),
        ("message a b", []),
        ("message withdraw a b", ["a", "b"]),
        ("message a withdraw b", ["b"]),
    ],
)
async def test_of_an_approval_and_a_message_the_first_wins(astore, order, ran):
    runs = []
    tools = [tool(name, runs=runs, needs_approval=True) for name in "ab"]
    agent = scripted([call("a"), call("b")], None, "Ok.", tools=tools)
    waiting = await parked(astore, agent)
    for what in order.split():
        if what == "message":
            message = await astore.submissions.admit("chat", "Thank you")
        elif what == "item":
            await EbbSession(astore, "chat").add_items([user("Thank you")])
        elif what == "withdraw":
            await astore.submissions.abort(message.id)
        else:
            await astore.submissions.signal(waiting.id, waiting.waits["ab".index(what)].name, True)
    await work(astore, agent)
    assert sorted(runs) == ran
