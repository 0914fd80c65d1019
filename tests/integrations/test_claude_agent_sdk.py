import asyncio
import json
import uuid

import pytest
from claude_agent_sdk import (
    InMemorySessionStore,
    fork_session_via_store,
    get_session_messages_from_store,
    list_sessions_from_store,
    project_key_for_directory,
    rename_session_via_store,
)
from claude_agent_sdk.testing import run_session_store_conformance

from ebbstore import Erased, InvalidInput, LimitExceeded, Pinned
from ebbstore.integrations.claude_agent_sdk import EbbSessionStore
from ebbstore.toolkit import thread_of
from tests.support import TRANSCRIPTS, noise

pytestmark = pytest.mark.anyio
KEY = {"project_key": "shop", "session_id": "s1"}
SUB = {**KEY, "subpath": "subagents/agent-1"}


@pytest.fixture
def sessions(astore):
    return EbbSessionStore(astore)


def line(id, kind="user", content="hello", **fields):
    return {"type": kind, "uuid": id, "message": {"role": kind, "content": content}, **fields}


def call(id):
    return line(f"call-{id}", "assistant", [{"type": "tool_use", "id": id, "name": "Read"}])


def result(id, content):
    block = {"type": "tool_result", "tool_use_id": id, "content": content}
    return line(f"result-{id}", "user", [block], toolUseResult={"file": {"content": content}})


async def test_all_14_contracts_pass(astore):
    made = []

    async def fresh():
        for conversation in await astore.conversations.list():
            await astore.conversations.delete_thread(thread_of(conversation.id))
        made.append(EbbSessionStore(astore))
        return made[-1]

    await run_session_store_conformance(fresh)
    # The suite reports nothing, but takes one store to probe and one for each contract it runs.
    assert len(made) - 1 == 14


async def test_a_repeated_uuid_is_stored_once(sessions, astore):
    title = {"type": "custom-title", "customTitle": "Tides"}
    long = [line("x" * 5000 + end) for end in "ab"]
    await sessions.append(KEY, [line("a"), line("a"), title, *long])
    await EbbSessionStore(astore).append(KEY, [line("a", content="again"), title, line("b"), *long])
    await sessions.append(SUB, [line("a")])
    assert await sessions.load(KEY) == [line("a"), title, *long, title, line("b")]
    assert await sessions.load(SUB) == [line("a")]


async def test_racing_appends_keep_every_entry_and_a_whole_summary(sessions, astore):
    fields = {"customTitle": "title", "aiTitle": "ai", "lastPrompt": "last", "gitBranch": "main"}
    batches = [[line("shared"), line(name, **{name: text})] for name, text in fields.items()]
    await asyncio.gather(*[EbbSessionStore(astore).append(KEY, batch) for batch in batches])
    loaded = await sessions.load(KEY)
    assert sorted(entry["uuid"] for entry in loaded) == sorted(["shared", *fields])
    (summary,) = await sessions.list_session_summaries("shop")
    assert set(fields.values()) <= set(summary["data"].values())


async def test_appends_keep_their_order_when_one_is_cancelled(sessions):
    tasks = [asyncio.create_task(sessions.append(KEY, [line(str(n))])) for n in range(6)]
    await asyncio.sleep(0)
    tasks[2].cancel()
    await asyncio.wait(tasks)
    assert [entry["uuid"] for entry in await sessions.load(KEY)] == list("01345")


@pytest.mark.skipif(not TRANSCRIPTS.exists(), reason="needs the real transcripts")
@pytest.mark.parametrize("name", ["large-output", "long", "mixed-records"])
async def test_real_transcripts_come_back_equal(sessions, astore, name):
    text = (TRANSCRIPTS / f"claude-code-{name}.jsonl").read_text()
    entries = [json.loads(row) for row in text.split("\n") if row]
    reference = InMemorySessionStore()
    for start in range(0, len(entries), 25):
        for each in sessions, reference:
            await each.append(KEY, entries[start : start + 25])
    assert json.dumps(await EbbSessionStore(astore).load(KEY)) == json.dumps(entries)
    ours, theirs = [await each.list_session_summaries("shop") for each in (sessions, reference)]
    assert ours[0]["data"] == theirs[0]["data"]


async def test_only_large_results_expire_and_the_sdk_still_reads_them(sessions, astore, clock):
    id, large, prompt = str(uuid.uuid4()), noise(50_000), noise(50_000)
    key = {"project_key": project_key_for_directory("/shop"), "session_id": id}
    entries = [line("q", content=prompt), call("c1"), result("c1", large), call("c2")]
    entries.append(result("c2", [{"type": "text", "text": "small"}]))
    for parent, entry in zip([None, *entries], entries, strict=False):
        entry |= {"parentUuid": parent and parent["uuid"], "sessionId": id}
        await sessions.append(key, [entry])
    timeline = await astore.conversations.timeline(await sessions.conversation(key))
    assert [entry.tool for entry in timeline if entry.tool] == ["Read"] * 3

    clock.advance(days=8)
    assert (await astore.tick()).values == 2
    loaded = await sessions.load(key)
    assert loaded[:2] + loaded[3:] == entries[:2] + entries[3:]
    (block,) = loaded[2]["message"]["content"]
    assert "has expired" in block["content"] and large[:1000] in block["content"]
    assert block["tool_use_id"] == "c1" and len(json.dumps(loaded[2])) < 10_000

    await rename_session_via_store(sessions, id, "Tides", directory="/shop")
    fork = await fork_session_via_store(sessions, id, directory="/shop")
    messages = await get_session_messages_from_store(sessions, fork.session_id, directory="/shop")
    assert [message.message for message in messages] == [entry["message"] for entry in loaded]
    listed = await list_sessions_from_store(sessions, directory="/shop")
    assert {each.session_id: each.custom_title for each in listed}[id] == "Tides"


async def test_delete_erases_the_session_with_its_subagents(sessions, astore):
    await sessions.append(KEY, [line("a")])
    await sessions.append(SUB, [call("c"), result("c", noise(9000))])
    await sessions.delete(SUB)
    await sessions.append(SUB, [call("c")])
    assert await sessions.load(SUB) == [call("c")]
    await astore.conversations.pin("shop/s1")
    with pytest.raises(Pinned):
        await sessions.delete(KEY)
    await astore.conversations.unpin("shop/s1")
    await EbbSessionStore(astore).delete(KEY)
    assert [event.conversation async for event in astore.audit.replay()] == [None]
    assert (await astore.stats()).values == 0
    await sessions.append(KEY, [line("a", content="anew")])
    assert await sessions.load(KEY) == [line("a", content="anew")]
    assert await sessions.list_subkeys(KEY) == []


def chained(id, *entries):
    for parent, entry in zip([None, *entries], entries, strict=False):
        entry |= {"parentUuid": parent and parent["uuid"], "sessionId": id}
    return list(entries)


async def fork_with_the_sdk(sessions, key):
    return (await fork_session_via_store(sessions, key["session_id"], "/shop")).session_id


async def fork_on_resume(sessions, key):
    """With `fork_session=True`, the SDK loads the source, and the CLI mirrors it as a new one."""
    entries, id = await sessions.load(key), str(uuid.uuid4())
    fork = {**key, "session_id": id}
    await sessions.append(fork, [{"type": "queue-operation", "sessionId": id}])
    await sessions.append(fork, [entry | {"sessionId": id} for entry in entries])
    return id


@pytest.mark.parametrize("fork", [fork_with_the_sdk, fork_on_resume])
async def test_a_fork_keeps_its_sources_owner_and_deadlines(sessions, astore, clock, fork):
    key = {"project_key": project_key_for_directory("/shop"), "session_id": str(uuid.uuid4())}
    entries = chained(key["session_id"], line("q"), call("c"), result("c", noise(50_000)))
    await sessions.append(key, entries)
    await astore.conversations.update(await sessions.conversation(key), owner="ada")
    clock.advance(days=6)
    child = {**key, "session_id": await fork(sessions, key)}
    await fork(sessions, child)
    await sessions.append({**key, "session_id": "other"}, [line("unrelated")])
    clock.advance(days=2)
    await astore.tick()
    assert (await astore.stats()).value_bytes < 50_000
    assert len(await astore.conversations.erase_owner("ada")) == 3
    left = await sessions.list_sessions(key["project_key"])
    assert [each["session_id"] for each in left] == ["other"]


async def test_an_owner_that_is_set_later_reaches_a_fork(sessions, astore):
    key = {"project_key": project_key_for_directory("/shop"), "session_id": str(uuid.uuid4())}
    await sessions.append(key, [line("q")])
    await fork_with_the_sdk(sessions, key)
    await astore.conversations.update(await sessions.conversation(key), owner="ada")
    assert len(await astore.conversations.erase_owner("ada")) == 2


async def test_a_run_that_outlives_its_session_does_not_bring_it_back(sessions, astore):
    first, *late = chained("s1", line("q"), call("c"), result("c", "private"))
    await sessions.append(KEY, [first])
    await EbbSessionStore(astore).delete(KEY)
    for key, entries in (KEY, late), (SUB, chained("s1", line("sub", isSidechain=True))):
        with pytest.raises(Erased, match="deleted while this run"):
            await sessions.append(key, entries)
    assert await astore.conversations.list() == []
    await sessions.append(KEY, [first])
    await sessions.append(KEY, late)
    assert await sessions.load(KEY) == [first, *late]


async def test_a_fork_that_is_under_way_does_not_bring_back_an_erased_source(sessions, astore):
    *history, late = chained("s1", line("q", content="private"), call("c"), line("next"))
    await sessions.append(KEY, history)
    await astore.conversations.update("shop/s1", owner="ada")
    copied, fork = await sessions.load(KEY), {**KEY, "session_id": "fork"}
    await astore.conversations.erase_owner("ada")
    for entries in copied, [late], copied:
        with pytest.raises(Erased):
            await sessions.append(fork, entries)
    assert await astore.conversations.list() == []


async def test_a_session_moves_by_a_load_a_delete_and_an_append(sessions):
    await sessions.append(KEY, chained("s1", line("q"), call("c")))
    entries, moved = await sessions.load(KEY), {**KEY, "project_key": "other"}
    await sessions.delete(KEY)
    await sessions.append(moved, entries)
    assert await sessions.load(moved) == entries


async def test_keys_never_run_together(sessions):
    pairs = [("a/b", "c"), ("a", "b/c"), ("a%2Fb", "c"), ("a", "c~1"), ("a", "c"), ("", "c")]
    pairs += [("p" * 300 + end, "s" * 200 + end) for end in "xy"]
    keys = [{"project_key": project, "session_id": id} for project, id in pairs]
    for number, key in enumerate(keys):
        await sessions.append(key, [line(str(number))])
    assert [await sessions.load(key) for key in keys] == [[line(str(n))] for n in range(len(keys))]
    for project, _ in pairs:
        listed = [each["session_id"] for each in await sessions.list_sessions(project)]
        assert listed == [id for other, id in pairs if other == project]


@pytest.mark.sqlite_only
async def test_bad_input_writes_nothing(sessions, store):
    with pytest.raises(InvalidInput, match="an AsyncStore"):
        EbbSessionStore(store)
    for key, entries in [
        ({**KEY, "subpath": ""}, [line("a")]),
        ({"project_key": "shop"}, [line("a")]),
        ("shop", [line("a")]),
        (KEY, [line("a"), "text"]),
        (KEY, [line("a"), line("b", content={1, 2})]),
        (KEY, line("a")),
    ]:
        with pytest.raises((InvalidInput, LimitExceeded)):
            await sessions.append(key, entries)
    assert store.conversations.list() == []
