"""What only LangGraph's run_turn has: interrupts, subgraphs, and states of other kinds."""

import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from ebbstore import InvalidInput
from ebbstore.integrations.langgraph import at_most_once, needs_approval, run_turn
from tests.turns.driving import page, parts, turn, work
from tests.turns.provider import TooMany

pytestmark = pytest.mark.anyio


class Notes(TypedDict):
    topic: str
    notes: Annotated[list, operator.add]


def asking(name, *questions):
    return lambda state: {"notes": [f"{name} {interrupt(each)}" for each in questions]}


async def asked(store, id):
    """By value, the signals that the run waits for now."""
    waits = {wait.name for wait in (await store.submissions.get(id)).waits}
    requests = [part.data for part in (await parts(store, id))[1] if part.type == "input_request"]
    return {each["value"]: each["signal"] for each in requests if each["signal"] in waits}


async def test_parallel_repeated_and_nested_interrupts_each_get_their_own_value(astore):
    inner = StateGraph(Notes).add_node("deep", asking("deep", "depth?")).add_edge(START, "deep")
    graph = StateGraph(Notes).add_node("two", asking("two", "first?", "second?"))
    graph.add_node("sub", inner.compile()).add_edge(START, "two").add_edge(START, "sub")
    graph, states = graph.compile(), []

    async def handle(attempt):
        states.append(await run_turn(attempt, graph, input=lambda new: {"topic": new[0].content}))

    id = (await astore.submissions.admit("chat", "tides")).id
    await work(astore, handle)
    assert (await asked(astore, id)).keys() == {"first?", "depth?"}
    for question, value in ("depth?", 12), ("first?", "a"), ("second?", None):
        await astore.submissions.signal(id, (await asked(astore, id))[question], value)
        await work(astore, handle)
    assert [(s["topic"], sorted(s["notes"])) for s in states] == [
        ("tides", ["deep 12", "two None", "two a"])
    ]
    assert len((await parts(astore, id))[1]) == 3
    assert not (await astore.conversations.get("chat")).paused


async def test_an_edit_of_a_turn_that_waits_ends_its_pause(astore):
    graph = StateGraph(Notes).add_node("ask", asking("ask", "?")).add_edge(START, "ask").compile()
    id = (await astore.submissions.admit("chat", "go")).id
    await work(astore, lambda attempt: run_turn(attempt, graph, input=lambda _: {"topic": ""}))
    assert (await astore.conversations.get("chat")).paused
    await astore.conversations.rewind("chat", to=id)
    assert not (await astore.conversations.get("chat")).paused


@pytest.mark.parametrize("style", ["async", "blocking"])
async def test_a_marked_tool_in_a_node_of_ones_own_runs_once(astore, style):
    refunds, tries = [], []

    @at_most_once
    @tool
    def refund(amount: int) -> str:
        """Refunds."""
        refunds.append(amount)
        return f"refunded {amount}"

    def reply(result):
        tries.append(result)
        if len(tries) == 1:
            (error := TooMany()).status_code = 429
            raise error
        return {"messages": [("assistant", result)]}

    async def awaiting(state):
        return reply(await refund.ainvoke({"amount": 5}))

    node = awaiting if style == "async" else lambda state: reply(refund.invoke({"amount": 5}))
    graph = StateGraph(MessagesState).add_node("node", node).add_edge(START, "node").compile()
    done = await turn(astore, lambda attempt: run_turn(attempt, graph))
    assert (refunds, tries, done.attempts) == ([5], ["refunded 5"] * 2, 2)
    assert await page(astore) == [("user", "go"), ("assistant", "refunded 5")]
    assert refund.invoke({"amount": 1}) == "refunded 1"  # outside a turn it is as it was


async def test_what_cannot_work_is_refused(astore):
    builder = StateGraph(MessagesState).add_node("n", lambda _: {}).add_edge(START, "n")
    await astore.submissions.admit("chat", "go")
    await astore.submissions.admit("chat~3", "go")
    attempt, other = [await astore.submissions.claim("worker") for _ in range(2)]
    for cause, (given, graph, options) in {
        "graph must": (attempt, builder, {}),
        "EbbSaver": (attempt, builder.compile(InMemorySaver()), {}),
        "no durability": (attempt, builder.compile(), {"durability": "exit"}),
        "of_thread": (other, builder.compile(), {}),
    }.items():
        with pytest.raises(InvalidInput, match=cause):
            await run_turn(given, graph, **options)
    with pytest.raises(InvalidInput, match="needs approval"):
        needs_approval(tool("pay", description="Pays.")(lambda: "paid")).invoke({})


async def test_reasoning_streams_beside_the_text(astore):
    blocks = [{"type": "reasoning", "reasoning": "Light wind."}, {"type": "text", "text": "Sail."}]
    graph = StateGraph(MessagesState).add_node("think", lambda _: {"messages": [AIMessage(blocks)]})
    graph = graph.add_edge(START, "think").compile()
    done = await turn(astore, lambda attempt: run_turn(attempt, graph))
    text, others = await parts(astore, done.id)
    assert text == "Sail."
    assert [(part.type, part.data) for part in others] == [("reasoning", "Light wind.")]
