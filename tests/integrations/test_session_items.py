"""EbbSession's own methods."""

import asyncio
import base64
import json
from datetime import timedelta

import pytest
from agents import Session, SessionSettings, TResponseInputItem
from openai.types.responses import ResponseInputItem
from pydantic import TypeAdapter

from ebbstore import AsyncStore, Erased, InvalidInput, LimitExceeded, Limits, ValueCorrupt
from ebbstore.integrations.openai_agents import EbbSession
from tests.integrations.items import AWKWARD_ITEMS, BIG, LARGE_RESULTS, call, result, user
from tests.support import output_of, sql

pytestmark = pytest.mark.anyio
VALID_ITEM = TypeAdapter(TResponseInputItem)


async def test_items_come_back_exactly_and_with_their_fields_in_order(session):
    items = [*AWKWARD_ITEMS, *LARGE_RESULTS.values()]
    await session.add_items(items)
    assert isinstance(session, Session)
    assert json.dumps(await session.get_items()) == json.dumps(items)
    assert [await session.pop_item() for _ in items] == items[::-1]
    assert await session.pop_item() is None


async def test_a_result_is_an_output_under_its_tools_name_and_the_rest_are_messages(
    astore, session
):
    await session.add_items([user("hi"), call("a", "grep"), call("b", "ls"), result("b", "B")])
    await session.add_items([user(str(n)) for n in range(20)])
    await session.add_items([result("a", "A"), result("unasked", "C")])
    entries = await astore.conversations.timeline("chat")
    outputs = [(e.tool, e.value) for e in entries if e.kind == "output"]
    assert outputs == [("ls", "B"), ("grep", "A"), ("function_call", "C")]
    assert (entries[0].kind, entries[0].role, entries[0].value) == ("message", "user", user("hi"))


@pytest.mark.sqlite_only
@pytest.mark.parametrize("name", LARGE_RESULTS)
async def test_an_expired_result_is_a_valid_item_that_says_so(session, clock, name):
    item = LARGE_RESULTS[name]
    await session.add_items([item])
    clock.advance(days=7)
    (expired,) = await session.get_items()
    VALID_ITEM.validate_python(expired)
    field = "result" if name == "program" else "output"
    shown = expired.pop(field)
    assert expired == {k: v for k, v in item.items() if k not in (field, "extra")}
    if name == "computer":
        assert base64.b64decode(shown["image_url"].split(",")[1]).startswith(b"\x89PNG")
        return
    if name == "shell":
        assert shown[0]["outcome"] == {"type": "exit", "exit_code": 3}
        shown = shown[0]["stdout"]
    if name == "function with blocks":
        shown = shown[0]["text"]
    assert "has expired" in shown and "start xxx" in shown and len(shown) < 4400


async def test_keep_outlasts_the_stores_retention(astore, clock):
    session = EbbSession(astore, "chat", keep=timedelta(days=30))
    await session.add_items([call("a"), result("a", BIG)])
    clock.advance(days=29)
    await astore.tick()
    assert await session.get_items() == [call("a"), result("a", BIG)]
    clock.advance(days=1)
    await astore.tick()
    assert "has expired" in (await session.pop_item())["output"]


@pytest.mark.sqlite_only
async def test_a_limit_gives_the_newest_items_and_other_entries_do_not_count(astore, session):
    items = [user(str(n)) for n in range(450)]
    await session.add_items(items)
    for n in range(12):
        await astore.messages.append("chat", "user", f"the host's own {n}")
    await astore.submissions.admit("chat", "queued")
    assert await session.get_items() == items
    for limit in (1, 3, 200, 449, 450, 2**31):
        assert await session.get_items(limit) == items[-limit:]
    assert await session.get_items(0) == []
    assert await session.get_items(-1) == items
    windowed = EbbSession(astore, "chat", session_settings=SessionSettings(limit=2))
    assert await windowed.get_items() == items[-2:]
    assert await windowed.get_items(5) == items[-5:]


async def test_adding_is_all_or_nothing(url):
    async with AsyncStore(url, limits=Limits(value=10_000), scheduler=False) as store:
        session = EbbSession(store, "chat")
        with pytest.raises(LimitExceeded):
            await session.add_items([user("hi"), call("a"), result("a", BIG)])
        with pytest.raises(InvalidInput):
            await session.add_items([user("hi"), user(object())])
        assert await store.conversations.timeline("chat") == []


async def test_popping_and_clearing_retract_and_leave_the_hosts_entries(astore, session):
    own = await astore.messages.append("chat", "note", "the host's")
    await session.add_items([user("one"), user("two")])
    _, first, second = await astore.conversations.timeline("chat")
    assert await session.pop_item() == user("two")
    await session.clear_session()
    assert [entry.id for entry in await astore.conversations.timeline("chat")] == [own.id]
    for entry in (first, second):
        assert (await astore.messages.get(entry.id)).ref == entry.ref
    await session.add_items([user("one")])
    assert await session.get_items() == [user("one")]


async def test_callers_that_pop_at_once_each_get_another_item(astore, session):
    await session.add_items([user(str(n)) for n in range(6)])
    popped = await asyncio.gather(*(EbbSession(astore, "chat").pop_item() for _ in range(5)))
    assert sorted(item["content"] for item in popped) == list("12345")
    assert await session.get_items() == [user("0")]


async def test_a_cancelled_add_has_ended_when_its_caller_learns_of_the_cancel(session):
    adding = asyncio.create_task(session.add_items([call("a"), result("a", BIG)]))
    await asyncio.sleep(0)
    adding.cancel()
    with pytest.raises(asyncio.CancelledError):
        await adding
    assert await session.get_items() == [call("a"), result("a", BIG)]


@pytest.mark.sqlite_only
async def test_a_run_inside_the_hosts_batch_sees_its_own_writes(astore, session):
    async with astore.batch():
        await session.add_items([user("hi")])
        assert await session.get_items() == [user("hi")]
        assert await session.pop_item() == user("hi")
        assert await session.get_items() == []


async def test_a_fork_has_the_same_history_and_an_erased_chat_has_none(astore, session):
    items = [user("hi"), call("a"), result("a", BIG)]
    await session.add_items(items)
    await astore.conversations.fork("chat", "copy")
    await astore.conversations.erase("chat")
    assert await EbbSession(astore, "copy").get_items() == items
    assert await session.get_items() == []
    with pytest.raises(Erased):
        await session.add_items(items)


@pytest.mark.sqlite_only
async def test_wrong_arguments_are_named(astore, store, session):
    await astore.submissions.admit("other", "hi")
    attempt = await astore.submissions.claim("worker")
    for cause, make in {
        "an AsyncStore": lambda: EbbSession(store, "chat"),
        "conversation must": lambda: EbbSession(astore, 7),
        "belongs to conversation 'other'": lambda: EbbSession(astore, "chat", attempt=attempt),
        "attempt must": lambda: EbbSession(astore, "chat", attempt=1),
        "keep must": lambda: EbbSession(astore, "chat", keep=7),
        "a SessionSettings": lambda: EbbSession(astore, "chat", session_settings=1),
        "limt": lambda: EbbSession(astore, "chat", session_settings={"limt": 1}),
        "preview_over must": lambda: EbbSession(astore, "chat", preview_over=-1),
    }.items():
        with pytest.raises(InvalidInput, match=cause):
            make()
    with pytest.raises(InvalidInput, match="items must be a list"):
        await session.add_items(user("hi"))
    with pytest.raises(InvalidInput, match="Each item must be a dict"):
        await session.add_items(["hi"])
    with pytest.raises(InvalidInput, match="limit must be an int"):
        await session.get_items("3")


def test_neither_the_session_nor_the_importers_load_the_sdk():
    code = """
        import sys, ebbstore.importers, ebbstore.integrations.openai_agents
        print("agents" in sys.modules, "openai" in sys.modules)
    """
    assert output_of(code).split() == ["False", "False"]


@pytest.mark.sqlite_only
async def test_only_the_values_of_the_items_asked_for_are_loaded(astore, session, url):
    await session.add_items([result("a", BIG), user("last")])
    await astore.outputs.record("chat", "y" * 50_000, tool="the host's")
    sql(url, "DELETE FROM parts")
    assert await session.get_items(1) == [user("last")]
    with pytest.raises(ValueCorrupt):
        await session.get_items(2)


HOSTED = {
    "image_generation_call": {"result": BIG},
    "code_interpreter_call": {
        "code": "print()\n" * 1000,
        "container_id": "k",
        "outputs": [{"type": "logs", "logs": BIG}],
    },
    "file_search_call": {"queries": ["q" * 5000], "results": [{"text": BIG}]},
    "web_search_call": {
        "action": {"type": "search", "query": "q" * 5000},
        "results": [{"type": "text_result", "snippet": BIG}],
    },
    "video_read_call_output": {"call_id": "c", "execution": "client", "output": BIG},
    "video_metadata_call_output": {"call_id": "c", "output": BIG},
    "mcp_call": {"name": "n", "server_label": "s", "arguments": f'["{BIG}"]', "output": BIG},
}


@pytest.mark.sqlite_only
@pytest.mark.parametrize("kind", HOSTED)
async def test_a_hosted_tools_result_expires_and_keeps_its_required_fields(session, clock, kind):
    item = {"type": kind, "id": "h", "status": "completed", **HOSTED[kind]}
    await session.add_items([item])
    assert await session.get_items() == [item]
    clock.advance(days=7)
    (expired,) = await session.get_items()
    assert list(expired) == list(item) and len(json.dumps(expired)) < 5000
    TypeAdapter(ResponseInputItem).validate_python(expired, strict=True)


async def test_callers_may_change_what_they_read(astore, session):
    items = [*AWKWARD_ITEMS, *LARGE_RESULTS.values()]
    await session.add_items(items)

    def spoil(value):
        if isinstance(value, dict | list):
            for inner in list(value.values() if isinstance(value, dict) else value):
                spoil(inner)
            value.clear()

    for _ in range(3):
        found = await EbbSession(astore, "chat").get_items()
        assert repr(found) == repr(items)
        spoil(found)


async def test_sessions_with_other_previews_share_no_items(astore, session, clock):
    await session.add_items([call("a"), result("a", BIG)])
    previewing = EbbSession(astore, "chat", preview_over=10_000)
    assert (await session.get_items())[1]["output"] == BIG
    assert "Its handle is" in (await previewing.get_items())[1]["output"]
    clock.advance(days=8)
    for each in (session, previewing):
        assert "has expired" in (await each.get_items())[1]["output"]


async def test_a_result_added_after_a_read_has_its_tools_name(astore, session):
    await session.add_items([call("a", "look"), call("b", "grep")])
    await session.get_items()
    for id in "ab":
        await session.add_items([result(id)])
    assert [e.tool for e in await astore.conversations.timeline("chat")][2:] == ["look", "grep"]


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "item",
    [
        {
            "type": "mcp_call",
            "name": "f",
            "arguments": "{}",
            "server_label": "s",
            "error": {"type": "mcp_protocol_error", "code": 1, "message": BIG},
        },
        {
            "type": "web_search_call",
            "status": "completed",
            "action": {"type": "search", "query": "q", "sources": [{"type": "url", "url": BIG}]},
        },
    ],
    ids=lambda item: item["type"],
)
async def test_bulk_beside_a_missing_result_expires(astore, session, clock, item):
    await session.add_items([item := item | {"id": "c"}])
    assert await session.get_items() == [item]
    clock.advance(days=8)
    await astore.tick()
    assert (await astore.stats()).values == 0
    (expired,) = await session.get_items()
    VALID_ITEM.validate_python(expired)
    assert "has expired" in str(expired)
