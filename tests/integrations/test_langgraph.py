import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import pytest
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import RunControl
from langgraph.types import Send
from pydantic import BaseModel

from ebbstore import Conflict, Erased, InvalidInput, LimitExceeded, NotFound, Pinned, Store
from ebbstore.cli import main
from ebbstore.integrations.langgraph import EbbSaver
from ebbstore.toolkit import thread_of
from tests.harness.faults import set_limit
from tests.harness.inside import forget_threads
from tests.integrations.graphs import Cipher, agent, ask, state_type, thread
from tests.support import drain, noise


def put(saver, id="chat", **values):
    checkpoint = {**empty_checkpoint(), "channel_values": values}
    return saver.put(thread(id), checkpoint, {}, {})


def values(saver, config):
    return saver.get_tuple(config).checkpoint["channel_values"]


def said(store, conversation="chat"):
    entries = store.conversations.timeline(conversation, limit=10_000)
    return [entry for entry in entries if entry.role not in ("checkpoint", "state")]


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["store", "astore"])
async def test_all_81_conformance_tests_pass(kind, store, astore):
    @checkpointer_test(name="EbbSaver")
    async def fresh():
        for conversation in store.conversations.list(limit=1000):
            if conversation.id.startswith("thread-"):  # the suite's only ids that are not random
                store.conversations.delete_thread(thread_of(conversation.id))
        yield EbbSaver(store if kind == "store" else astore)

    results = (await validate(fresh)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("serde", [None, EncryptedSerializer(Cipher())], ids=["plain", "encrypted"])
def test_each_message_is_stored_once_across_restarts(store, durability, serde):
    results = [noise(5000) for _ in range(5)]
    for _ in results:
        graph = agent(EbbSaver(store, serde=serde), results.__getitem__)
        messages = ask(graph, "Again.", durability=durability)
    assert [message.content for message in messages[2::4]] == results
    assert graph.get_state(thread()).values["messages"] == messages
    assert [entry.role or entry.tool for entry in said(store)] == ["human", "ai", "read", "ai"] * 5
    assert store.stats().values == 5
    stored = [store.values.read(entry.ref) for entry in store.conversations.timeline("chat")]
    assert ("Again." in str(stored), results[0][:40] in str(stored)) == (not serde, not serde)


class Overtaken(EbbSaver):
    """In a turn of `agent`, the answer's writes come first, and then all that was before them."""

    def __init__(self, store):
        super().__init__(store)
        self.answered = asyncio.Event()

    async def aput(self, *args):
        await self.answered.wait()
        return await super().aput(*args)

    async def aput_writes(self, config, writes, task_id, task_path=""):
        if "is read" not in str(writes):
            await self.answered.wait()
        await super().aput_writes(config, writes, task_id, task_path)
        self.answered.set()


@pytest.mark.anyio
@pytest.mark.parametrize("delta", [0, 100])
@pytest.mark.parametrize("room", [True, False])
async def test_writes_that_overtake_earlier_steps_are_stored_after_them(
    store, monkeypatch, delta, room
):
    if not room:
        set_limit(monkeypatch, "held early writes", 0)
    graph = agent(Overtaken(store), str, delta)
    state = await graph.ainvoke({"messages": [HumanMessage("Read on.")]}, thread())
    assert agent(EbbSaver(store), None, delta).get_state(thread()).values == state
    contents = [message.content for message in state["messages"]]
    assert ([entry.value for entry in said(store)] == contents) == room
    saved = list(EbbSaver(store).list(thread()))
    assert [bool(each.pending_writes) for each in saved] == [False, True, True, True, True]


@pytest.mark.anyio
async def test_an_early_write_that_is_refused_does_not_take_the_others_with_it(store):
    class Late(EbbSaver):
        async def aput(self, *args):
            await both_done.wait()
            return await super().aput(*args)

        async def aput_writes(self, config, writes, task_id, task_path=""):
            if "pay" in task_path:
                await first_done.wait()
            await super().aput_writes(config, writes, task_id, task_path)
            if "__start__" not in task_path:
                (both_done if "pay" in task_path else first_done).set()

    def build(saver, found):
        graph = StateGraph(state_type()).add_node("find", lambda _: {"notes": [found]})
        graph.add_node("pay", lambda _: paid.append(1) or {"notes": ["paid"]})
        return graph.add_edge(START, "find").add_edge(START, "pay").compile(checkpointer=saver)

    first_done, both_done, paid = asyncio.Event(), asyncio.Event(), []
    with pytest.raises(TypeError, match="serializable"):
        await build(Late(store), object()).ainvoke({"plan": "go"}, thread())
    state = await build(EbbSaver(store), "found").ainvoke(None, thread())
    assert (state["notes"], paid) == (["found", "paid"], [1])


def test_a_thread_that_leaves_the_cache_in_mid_run_is_not_stored_again(store):
    saver = EbbSaver(store)
    graph = agent(saver, lambda turn: f"{forget_threads(store)} {turn}")
    for _ in range(3):
        ask(graph, durability="sync")
    assert len(said(store)) == 12


def test_late_writes_to_a_thread_that_left_the_cache_are_not_stored_again(store):
    saver, question, answer = EbbSaver(store), HumanMessage("q", id="1"), AIMessage("a", id="2")
    earlier = put(saver, messages=[question])
    put(saver, messages=[question, answer])
    forget_threads(store)
    saver.put_writes(earlier, [("messages", [answer])], "task")
    assert len(said(store)) == 2


def test_edits_in_place_are_found_in_a_long_history(store):
    saver = EbbSaver(store)
    messages = [AIMessage(f"m{n}", id=str(n), additional_kwargs={"n": [1]}) for n in range(40)]
    first, *_ = [put(saver, messages=messages) for _ in range(3)]
    messages[3].additional_kwargs["n"][0] = True
    messages[20].content = "edited"
    messages[21].id = "renamed"
    loaded = values(saver, put(saver, messages=messages))["messages"]
    assert loaded == messages and loaded[3].additional_kwargs["n"][0] is True
    loaded[0].additional_kwargs["n"].append(2)
    before = values(saver, first)["messages"]
    assert repr([m.additional_kwargs for m in before]) == repr([{"n": [1]}] * 40)
    assert (before[20].content, before[21].id) == ("m20", "21")


def test_checkpoints_stay_small_when_lists_have_gaps_and_state_is_large(store):
    saver, document = EbbSaver(store), noise(50_000)
    messages = [HumanMessage("x", id=str(n)) for n in range(400)]
    put(saver, messages=messages)
    for end in (396, 398, 400):
        config = put(saver, messages=messages[:end:2], document=document)
    assert values(EbbSaver(store), config) == {"messages": messages[::2], "document": document}
    entries = store.conversations.timeline("chat", limit=1000)
    assert entries[-1].ref.size < 1000
    assert [entry.ref.size > 50_000 for entry in entries].count(True) == 1


class Note(HumanMessage):
    level: int = 0


def test_messages_are_found_in_any_form_and_place(store, clock):
    large = ToolMessage(noise(40_000), tool_call_id="c1", id="t", artifact={"kept": noise(9000)})
    as_dict = {"role": "tool", "content": noise(40_000), "tool_call_id": "c2"}
    state = {
        "mixed": ["text", large, Note("mine", level=3), {"role": "assistant", "content": None}],
        "tasks": [Send("tools", {"state": {"messages": [large, as_dict]}})],
        "long": AIMessage(noise(40_000), response_metadata={"trace": noise(9000)}),
    }
    config = put(EbbSaver(store), **state)
    assert values(EbbSaver(store), config) == state
    clock.advance(days=8)
    assert drain(store)[0] == 2
    later = values(EbbSaver(store), config)
    for text in later["mixed"][1].content, later["tasks"][0].arg["state"]["messages"][1]["content"]:
        assert "has expired" in text
    assert (later["mixed"][1].artifact, later["long"]) == (large.artifact, state["long"])


class ModelState(BaseModel):
    messages: list[AnyMessage]
    more: dict


@dataclass
class DataState:
    messages: list
    more: dict


@pytest.mark.parametrize("kind", [ModelState, DataState])
def test_results_inside_the_hosts_own_objects_are_stored_once_and_expire(store, clock, kind):
    saver, messages = EbbSaver(store), []
    more = {7: {1, 2}, "id": uuid.UUID(int=7), uuid.UUID(int=8): b"\xff", (1, 2): 1.0}
    for turn in "abc":
        messages += [AIMessage(turn, id=turn), ToolMessage(noise(40_000), tool_call_id=turn)]
        tasks = [Send("tools", kind(messages=list(messages), more=more)), Send("ask", messages[:1])]
        config = put(saver, tasks=tasks)
    expected = saver.serde.loads_typed(saver.serde.dumps_typed(tasks))
    assert values(EbbSaver(store), config)["tasks"] == expected
    assert store.stats().value_bytes < 130_000
    clock.advance(days=8)
    assert drain(store)[0] == 3
    later = values(saver, config)["tasks"][0].arg
    assert all("has expired" in result.content for result in later.messages[1::2])
    assert (later.messages[::2], later.more) == (messages[::2], expected[0].arg.more)


@pytest.mark.parametrize("delta", [0, 3])
@pytest.mark.parametrize("serde", [None, EncryptedSerializer(Cipher())], ids=["plain", "encrypted"])
def test_eight_days_on_a_thread_runs_with_previews(store, clock, database, serde, delta):
    results = [noise(400_000), [{"type": "text", "text": noise(400_000)}], "small"]
    graph = agent(EbbSaver(store, serde=serde), lambda turn: results[turn % 3], delta)
    before = [ask(graph) for _ in results][-1]
    size = store.stats().file_bytes
    clock.advance(days=8)
    assert drain(store)[0] == 2
    assert store.stats().value_bytes < 10_000
    if database == "sqlite":
        assert store.stats().file_bytes < size - 300_000

    after = ask(graph)
    assert after[2].content.startswith("[This tool output of 4000")
    assert results[0][:800] in after[2].content and len(after[2].content) < 5000
    assert results[1][0]["text"][:800] in after[6].content
    for index in 2, 6:
        before[index].content = after[index].content
    assert after[:12] == before
    restarted = agent(EbbSaver(store, serde=serde), None, delta)
    assert restarted.get_state(thread()).values["messages"] == after
    assert after[14].content == results[0]
    assert len(said(store)) == 16


def test_a_result_that_comes_again_after_its_expiry_is_whole(store, clock):
    saver = EbbSaver(store, keep=timedelta(hours=1))
    messages = [ToolMessage(noise(40_000), tool_call_id="c", id="same")]
    old = put(saver, messages=messages)
    clock.advance(hours=1)
    assert "has expired" in values(saver, old)["messages"][0].content
    assert values(saver, put(saver, messages=messages))["messages"] == messages


def test_a_pin_holds_results_and_refuses_deletion(store, clock):
    result = noise(40_000)
    graph = agent(saver := EbbSaver(store), lambda _: result)
    ask(graph)
    store.conversations.pin(saver.conversation("chat"))
    clock.advance(days=8)
    with pytest.raises(Pinned):
        saver.delete_thread("chat")
    assert graph.get_state(thread()).values["messages"][2].content == result


def test_delete_thread_erases_and_frees_the_id(store):
    saver, other = EbbSaver(store), EbbSaver(store)
    graph = agent(saver, lambda _: noise(9000))
    put(saver, "chat~1", neighbour=True)
    for generation in range(6):
        assert len(ask(graph)) == 4
        name = saver.conversation("chat")
        assert name == (f"chat~{generation}" if generation else "chat")
        (ref,) = [entry.ref for entry in said(store, name) if entry.tool]
        other.delete_thread("chat")
        assert saver.get_tuple(thread()) is None
        with pytest.raises(NotFound):
            store.values.read(ref)
    assert EbbSaver(store).conversation("chat") == "chat~6"
    assert [found.config["configurable"]["thread_id"] for found in saver.list(None)] == ["chat~1"]
    assert store.stats().values == 0 and store.audit.verify().ok
    assert {event.conversation for event in store.audit.replay()} == {"chat~1~0", None}


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_run_that_outlives_its_thread_does_not_bring_it_back(store, durability):
    def tool(turn):
        if turn:
            EbbSaver(store).delete_thread("chat")
        return "private"

    graph = agent(EbbSaver(store), tool)
    ask(graph)
    with pytest.raises(Erased, match="deleted while this run"):
        ask(graph, durability=durability)
    assert store.conversations.list() == []
    assert len(ask(graph)) == 4


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("id", ["chat", uuid.UUID(int=7)], ids=["text", "uuid"])
@pytest.mark.parametrize("in_cache", [True, False])
def test_a_run_that_outlives_its_thread_leaves_the_next_alone(
    store, monkeypatch, durability, id, in_cache
):
    saver, answer = EbbSaver(store), lambda _: {"messages": [AIMessage("private")]}

    def start_anew(state):
        saver.delete_thread(id)
        put(saver, id, fresh=True)
        if not in_cache:
            forget_threads(store)
        return answer(state)

    inner = StateGraph(MessagesState).add_node("inner", answer).add_edge(START, "inner").compile()
    nodes = [("first", answer), ("anew", start_anew), ("sub", inner), ("last", answer)]
    graph = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, "first")
    config = thread(id)
    ask(agent(saver, str), id=id)
    with pytest.raises(Erased, match="deleted while this run"):
        graph.compile(saver).invoke({"messages": ["private"]}, config, durability=durability)
    assert [entry.role for entry in store.conversations.timeline(f"{id}~1")] == ["checkpoint"]


def test_erasing_a_threads_old_conversation_does_not_pass_for_erasing_the_thread(
    store, url, capsys
):
    saver = EbbSaver(store)
    for _ in range(2):
        put(saver, said="old")
        saver.delete_thread("chat")
    first = store.conversations.erase("chat")
    config = put(saver, said="new")
    for name in "chat", "chat~1":
        with pytest.raises(Conflict, match="'chat~2'"):
            store.conversations.erase(name)
    assert main(["erase", str(url), "chat", "--yes"]) != 0
    assert "chat~2" in capsys.readouterr().err
    assert values(saver, config) == {"said": "new"}
    assert store.conversations.erase("chat~2").entries
    assert store.conversations.erase("chat") == first


def test_a_run_control_may_be_used_again_after_a_deletion(store):
    graph, control = agent(saver := EbbSaver(store), str), RunControl()
    for _ in range(2):
        assert len(ask(graph, control=control)) == 4
        saver.delete_thread("chat")


def test_a_thread_that_was_copied_from_sqlite_saver_runs_on(store):
    saver = EbbSaver(store)
    with SqliteSaver.from_conn_string(":memory:") as old:
        before = ask(agent(old, str))
        for each in old.list(None):
            saver.put(each.parent_config or thread(), each.checkpoint, each.metadata, {})
    after = [ask(agent(saver, str)) for _ in range(2)][-1]
    assert after[:4] == before and len(after) == 12


def test_each_read_gives_equal_messages_that_share_nothing(store):
    call = {"name": "read", "args": {"deep": [1, True, 1.0]}, "id": "c"}
    messages = [
        AIMessage([{"type": "text", "text": "a"}], id="1", tool_calls=[call], extra=["x"]),
        ToolMessage("b", tool_call_id="c", artifact=bytearray(b"raw")),
        HumanMessage("c", additional_kwargs={"n": []}),
    ]
    config = put(saver := EbbSaver(store), messages=messages)
    for _ in range(3):
        first, _, third = loaded = values(saver, config)["messages"]
        assert repr(loaded) == repr(values(EbbSaver(store), config)["messages"])
        first.content[0]["text"] = third.content = third.id = "edited"
        first.tool_calls[0]["args"]["deep"].clear()
        first.extra.clear()
        third.additional_kwargs["n"].append(1)


def test_a_long_thread_is_not_decoded_again_at_each_turn(store, monkeypatch):
    graph = agent(saver := EbbSaver(store), str)
    loads, counts = saver.serde.loads_typed, []

    def counted(data):
        counts[-1] += 1
        return loads(data)

    monkeypatch.setattr(saver.serde, "loads_typed", counted)
    for _ in range(6):
        counts.append(0)
        ask(graph, durability="sync")
    assert counts[5] == counts[1] > 0


def test_removing_runs_spares_what_a_delta_channel_needs(store):
    graph = agent(saver := EbbSaver(store), str, delta=100)
    for run in "abc":
        config = {"configurable": {"thread_id": "chat", "run_id": run}}
        messages = graph.invoke({"messages": [HumanMessage(run)]}, config)["messages"]
    EbbSaver(store).delete_for_runs(["a", "b"])
    assert {found.metadata["run_id"] for found in saver.list(thread())} == {"c"}
    assert graph.get_state(thread()).values["messages"] == messages
    assert len(messages) == 12


def test_savers_that_race_on_one_thread_lose_nothing(open_store):
    def write(name):
        saver = EbbSaver(open_store())
        return [(name, n, put(saver, messages=[AIMessage(f"{name} {n}")])) for n in range(8)]

    with ThreadPoolExecutor(3) as pool:
        written = [each for some in pool.map(write, "abc") for each in some]
    saver = EbbSaver(open_store())
    for name, n, config in written:
        assert values(saver, config)["messages"] == [AIMessage(f"{name} {n}")]


def test_the_host_may_use_the_conversation_too(store):
    graph = agent(saver := EbbSaver(store), str)
    store.submissions.admit("chat", "queued")
    first = ask(graph)
    last = store.conversations.timeline("chat")[-1]
    with pytest.raises(ZeroDivisionError), store.batch():
        ask(graph)
        raise ZeroDivisionError
    assert len(graph.get_state(thread()).values["messages"]) == 8
    later = store.conversations.timeline("chat", after=last)
    store.conversations.retract("chat", *[entry.id for entry in later])
    assert graph.get_state(thread()).values["messages"] == first
    assert len(ask(graph)) == 8
    store.conversations.retract("chat", said(store)[2].id)
    left = saver.get_tuple(thread()).checkpoint["channel_values"]["messages"]
    assert [m.type for m in left] == ["human", "ai", "tool", "ai"] * 2
    assert "removed" in left[1].content and left[2] == first[2]
    assert [(c["id"], c["args"]) for c in left[1].tool_calls] == [(left[2].tool_call_id, {})]


@pytest.mark.anyio
async def test_async_graphs_run_side_by_side_on_an_async_store(astore):
    graph = agent(EbbSaver(astore), str)
    for _ in range(2):
        runs = [graph.ainvoke({"messages": [("user", id)]}, thread(id)) for id in "abcd"]
        results = await asyncio.gather(*runs)
    assert [[m.content for m in r["messages"][::4]] for r in results] == [[i, i] for i in "abcd"]
    assert len(await asyncio.to_thread(ask, graph, id="a")) == 12
    with pytest.raises(InvalidInput, match="aget_state"):
        graph.get_state(thread("a"))


@pytest.mark.sqlite_only
def test_bad_input_is_refused(store, url):
    saver = EbbSaver(store)
    put(saver, 7)
    put(saver, "b")
    for error, text, call in [
        (InvalidInput, "a Store or an AsyncStore", lambda: EbbSaver(url)),
        (InvalidInput, "keep", lambda: EbbSaver(store, keep=3)),
        (InvalidInput, "thread_id", lambda: saver.get_tuple({"configurable": {}})),
        (LimitExceeded, "limit is 240", lambda: put(saver, "x" * 241)),
        (InvalidInput, "thread_ids", lambda: saver.prune("b", strategy="delete")),
        (InvalidInput, "strategy", lambda: saver.prune(["b"], strategy="all")),
        (Conflict, "exists already", lambda: saver.copy_thread("7", "b")),
        (TypeError, "serializable", lambda: put(saver, "b", m=[AIMessage("x")], bad=object())),
    ]:
        with pytest.raises(error, match=text):
            call()
    with Store(url, read_only=True) as reader:
        assert len(list(EbbSaver(reader).list(None))) == 2
        assert EbbSaver(reader).get_tuple(thread("unknown")) is None
