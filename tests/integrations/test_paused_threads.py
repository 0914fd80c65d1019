"""A framework's unfinished run keeps its results, which expire as usual once it is over."""

import asyncio
import uuid
from datetime import timedelta

import pytest
from langchain_core.messages import ToolMessage
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic_ai import Agent, CallDeferred, DeferredToolRequests
from pydantic_ai.models.test import TestModel as ScriptedModel

from ebbstore import Retention, Store
from ebbstore.events import ConversationPaused, ConversationResumed
from ebbstore.integrations.claude_agent_sdk import EbbSessionStore
from ebbstore.integrations.langgraph import EbbSaver
from ebbstore.integrations.pydantic_ai import EbbConversationStore
from tests.integrations import test_claude_agent_sdk as claude
from tests.integrations import test_pydantic_ai as pydantic
from tests.integrations.graphs import agent, ask, thread
from tests.support import drain, noise

ROWS = noise(40_000)
START_RUN = {"messages": ["Pay these."]}
each_durability = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


class Killed(BaseException):
    pass


@pytest.fixture
def wait(store, clock):
    def wait(days=8):
        clock.advance(days=days)
        drain(store)

    return wait


def fetch(state):
    return {"messages": [ToolMessage(ROWS, tool_call_id="c")]}


def nothing(state):
    return None


def paying(store, pay, first=fetch, **options):
    """`first`, and then `pay`, on a saver that has cached nothing."""
    graph = StateGraph(MessagesState).add_sequence([("first", first), ("pay", pay)])
    return graph.add_edge(START, "first").compile(EbbSaver(store), **options)


def inside(node, **options):
    graph = StateGraph(MessagesState).add_node("inner", node).add_edge(START, "inner")
    return graph.compile(**options)


def asking(state):
    interrupt("May I?")


def is_whole(store):
    (output,) = [entry for entry in store.conversations.timeline("chat", limit=999) if entry.tool]
    return not output.expired


def pauses(store):
    topics = ConversationPaused.TOPIC, ConversationResumed.TOPIC
    return sum(event.topic in topics for event in store.audit.replay())


STOPS = {
    "interrupt": (lambda: asking, {}, Command(resume="yes")),
    "before": (lambda: nothing, {"interrupt_before": ["pay"]}, None),
    "after": (lambda: nothing, {"interrupt_after": ["first"]}, None),
    "inner interrupt": (lambda: inside(asking), {}, Command(resume="yes")),
    "inner breakpoint": (lambda: inside(nothing, interrupt_before=["inner"]), {}, None),
}


@each_durability
@pytest.mark.parametrize("stop", STOPS)
def test_a_paused_graph_keeps_its_results_until_it_ends(store, wait, stop, durability):
    pay, options, answer = STOPS[stop]
    paying(store, pay(), **options).invoke(START_RUN, thread(), durability=durability)
    wait()
    state = paying(store, pay(), **options).invoke(answer, thread(), durability=durability)
    assert state["messages"][1].content == ROWS
    wait(6)
    assert is_whole(store)
    wait(1)
    assert not is_whole(store)


@pytest.mark.parametrize("way", ["send", "join", "deferred join", "deferred", "half a join"])
def test_a_breakpoint_holds_however_its_node_is_reached(store, wait, way):
    graph = StateGraph(MessagesState).add_node(fetch).add_node("other", nothing)
    graph.add_node("pay", nothing, defer="deferred" in way).add_edge(START, "fetch")
    if way == "send":
        graph.add_conditional_edges("fetch", lambda state: [Send("pay", state)])
    else:
        graph.add_edge(["fetch", "other"] if "join" in way else "fetch", "pay")
    if way != "half a join":
        graph.add_edge(START, "other")
    graph = graph.compile(EbbSaver(store), interrupt_before=["pay"])
    graph.invoke(START_RUN, thread())
    wait()
    assert is_whole(store) == bool(graph.get_state(thread()).next) == (way != "half a join")
    graph.invoke(None, thread())
    wait()
    assert not is_whole(store)


def test_an_entrypoint_keeps_its_tasks_results(store, wait):
    @entrypoint(checkpointer=EbbSaver(store))
    def flow(state):
        (result,) = task(fetch)(state).result()["messages"]
        interrupt("May I?")
        return result.content == ROWS

    flow.invoke({}, thread())
    wait()
    assert flow.invoke(Command(resume="yes"), thread()) is True
    wait()
    assert not is_whole(store)


@each_durability
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("error", [ValueError, Killed])
def test_results_outlast_two_questions_a_failure_and_a_retry(
    store, wait, durability, nested, error
):
    def pay(state):
        interrupt("May I?")
        if errors:
            raise errors.pop()
        interrupt("Really?")
        paid.append(state["messages"][1].content)

    def run(given):
        graph = paying(store, inside(pay) if nested else pay)
        return graph.invoke(given, thread(), durability=durability)

    errors, paid = [error], []
    run(START_RUN)
    wait()
    with pytest.raises(error):
        run(Command(resume="yes"))
    wait(1)
    for _ in range(2):
        if "__interrupt__" in run(Command(resume="yes")):
            wait()
    assert paid == [ROWS]
    wait()
    assert not is_whole(store)


@each_durability
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("error", [ValueError, Killed])
def test_a_killed_or_failed_run_holds_its_results(store, wait, durability, nested, error):
    def pay(state):
        raise error

    with pytest.raises(error):
        graph = paying(store, inside(pay) if nested else pay)
        graph.invoke(START_RUN, thread(), durability=durability)
    wait()
    state = paying(store, nothing).invoke(None, thread())
    assert state["messages"][1].content == ROWS


@pytest.mark.anyio
async def test_a_cancelled_run_holds_its_results(store, wait):
    async def pay(state):
        run.cancel()
        await asyncio.Event().wait()

    run = asyncio.create_task(paying(store, pay).ainvoke(START_RUN, thread(), durability="sync"))
    await asyncio.wait([run])
    wait()
    assert is_whole(store)


def test_a_failed_run_stays_paused_after_a_slower_tasks_writes(store, wait):
    saver, config = EbbSaver(store), thread()
    put_writes, slow = saver.put_writes, []

    def reordered(config, writes, task_id, task_path=""):
        if "slow" in task_path:
            return slow.append((config, writes, task_id, task_path))
        return put_writes(config, writes, task_id, task_path)

    saver.put_writes = reordered
    graph = StateGraph(MessagesState).add_node(fetch).add_node("slow", nothing)
    graph.add_node("fail", lambda _: 1 / 0).add_edge(START, "fetch")
    graph = graph.add_edge("fetch", "slow").add_edge("fetch", "fail").compile(saver)
    with pytest.raises(ZeroDivisionError):
        graph.invoke(START_RUN, config, durability="sync")
    for each in slow:
        put_writes(*each)
    wait()
    assert is_whole(store)


@pytest.mark.parametrize("end", ["new input", "update", "removal"])
def test_a_pause_ends_when_its_run_is_given_up(store, wait, end):
    graph = paying(store, nothing)
    graph.invoke(START_RUN, thread())
    paying(store, asking, nothing).invoke(
        START_RUN, {"configurable": {"thread_id": "chat", "run_id": "asks"}}
    )
    wait()
    assert is_whole(store)
    if end == "new input":
        paying(store, nothing, nothing).invoke(START_RUN, thread())
    elif end == "update":
        graph.update_state(thread(), None, as_node="pay")
    else:
        graph.checkpointer.delete_for_runs(["asks"])
    graph.invoke(Command(resume="nobody asked"), thread())
    wait()
    assert not is_whole(store)


def test_a_pruned_copy_of_a_paused_thread_is_paused(store, wait):
    graph = paying(store, asking)
    graph.invoke(START_RUN, thread("source"))
    graph.checkpointer.copy_thread("source", "chat")
    graph.checkpointer.prune(["chat"])
    wait()
    assert graph.invoke(Command(resume="yes"), thread())["messages"][1].content == ROWS
    wait()
    assert not is_whole(store)


@each_durability
@pytest.mark.parametrize("delta", [0, 3])
def test_results_expire_in_a_thread_that_is_used_daily(store, wait, durability, delta):
    graph, counts = agent(EbbSaver(store), lambda turn: "small" if turn else ROWS, delta), []
    for day in range(10):
        assert (ask(graph, durability=durability)[2].content == ROWS) == (day < 7)
        counts.append(pauses(store))
        wait(1)
    assert counts[6] == counts[9]


def test_an_ordinary_turn_with_nothing_to_lose_is_never_paused(store):
    graph = agent(EbbSaver(store), lambda _: noise(20_000))
    for _ in range(3):
        ask(graph)
    assert pauses(store) == 0


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("stop", STOPS)
def test_a_paused_thread_is_not_idle(url, clock, stop, durability):
    pay, options, answer = STOPS[stop]
    retention = Retention(conversations=timedelta(days=3))
    with Store(url, clock=clock, scheduler=False, retention=retention) as store:
        graph = paying(store, pay(), nothing, **options)
        for given, left in (START_RUN, 1), (answer, 0):
            graph.invoke(given, thread(), durability=durability)
            clock.advance(days=8)
            drain(store)
            assert len(store.conversations.list()) == left


def test_an_interrupted_thread_is_spared_by_a_retention_that_is_set_later(store, wait):
    paying(store, asking, nothing).invoke(START_RUN, thread())
    store.conversations.retain("chat", timedelta(days=3))
    wait()
    assert store.conversations.get("chat")


@pytest.mark.anyio
@pytest.mark.parametrize("approval", [True, False])
async def test_deferred_calls_hold_a_conversation_and_its_forks(astore, wait, approval):
    def pay():
        if not approval:
            raise CallDeferred
        return "paid"

    async def rows(id):
        return pydantic.returns(await chats.load(id))[0].content

    chats = EbbConversationStore(astore)
    runner = Agent(ScriptedModel(), output_type=[str, DeferredToolRequests])
    runner.tool_plain(name="fetch")(lambda: ROWS)
    runner.tool_plain(requires_approval=approval)(pay)
    asked = (await pydantic.turn(chats, runner)).output
    await chats.update("chat", title="Invoices")
    wait()
    await chats.fork("chat", new_conversation_id="paused")
    wait()
    assert await rows("chat") == ROWS
    calls = {call.tool_call_id: "paid" for call in asked.calls}
    answers = asked.build_results(approve_all=True, calls=calls)
    loaded = await chats.load("chat")
    await chats.save(await runner.run(conversation=loaded, deferred_tool_results=answers))
    wait(6)
    await chats.fork("chat", new_conversation_id="ended")
    assert [await rows(id) == ROWS for id in ("chat", "ended", "paused")] == [True] * 3
    wait(1)
    assert [await rows(id) == ROWS for id in ("chat", "ended", "paused")] == [False, False, True]


@pytest.mark.anyio
async def test_a_call_that_a_hook_defers_holds_a_session(astore, wait):
    async def is_kept(key):
        return "has expired" not in str(await sessions.load(key))

    sessions, key = EbbSessionStore(astore), claude.KEY
    deferred = {"type": "attachment", "attachment": {"type": "hook_deferred_tool"}}
    entries = [claude.call("c"), claude.result("c", ROWS), claude.call("pay"), deferred]
    await sessions.append(key, [each | {"uuid": str(uuid.uuid4())} for each in entries])
    await sessions.append(claude.SUB, [claude.line("sub", "assistant")])
    wait()
    assert await is_kept(key)
    await sessions.append(key, [claude.result("pay", "paid"), claude.line("end", "assistant")])
    wait(6)
    fork = {**key, "session_id": await claude.fork_on_resume(sessions, key)}
    assert await is_kept(key) and await is_kept(fork)
    wait(1)
    assert not await is_kept(key) and not await is_kept(fork)
