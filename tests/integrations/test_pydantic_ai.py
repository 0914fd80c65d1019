import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from pydantic_ai import Agent, BinaryImage, DeferredToolRequests, models
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationRecord,
    InMemoryConversationStore,
)
from pydantic_ai.messages import (
    ModelRequest,
    ModelResponse,
    NativeToolReturnPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel as ScriptedModel
from pydantic_ai_harness.tool_output_limits import ToolOutputLimits

from ebbstore import InvalidInput, Pinned
from ebbstore.integrations.pydantic_ai import EbbConversationStore, EbbOverflowStore
from tests.support import noise

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_real_model(monkeypatch):
    monkeypatch.setattr(models, "ALLOW_MODEL_REQUESTS", False)


@pytest.fixture
def chats(astore):
    return EbbConversationStore(astore)


def agent(result="42", **options):
    def read():
        return result

    return Agent(ScriptedModel(custom_output_text="Done."), tools=[read], **options)


async def turn(chats, runner=None, prompt="Read it.", id="chat", **options):
    conversation = await chats.load(id) or Conversation(conversation_id=id)
    result = await (runner or agent()).run(prompt, conversation=conversation)
    await chats.save(result, **options)
    return result


def returns(conversation):
    parts = [part for message in conversation.messages for part in message.parts]
    return [part for part in parts if isinstance(part, ToolReturnPart)]


async def test_real_runs_are_stored_as_by_the_built_in_store(chats, astore):
    """Both stores are given the same runs, so their messages must be equal to the microsecond."""
    reference = InMemoryConversationStore()
    both = chats, reference

    async def run(id, prompt, result="42", **options):
        loaded = [await each.load(id) or Conversation(conversation_id=id) for each in both]
        done = (await agent(result).run(prompt, conversation=loaded[0])).conversation
        revisions = [each.revision for each in loaded]
        for each, revision in zip(both, revisions, strict=True):
            await each.save(
                replace(done, messages=list(done.messages), revision=revision), **options
            )

    async def view(each):
        seen = []
        for record in await each.list_conversations():
            id = record.conversation_id
            lines = [await each.read_history(tip) for tip in [record.head_id, *record.branches]]
            seen += [id, record.scope, record.title, record.metadata, record.usage]
            seen += [record.forked_from, [[entry.message for entry in line] for line in lines]]
            seen.append((await each.load(id, limit=3)).messages)
        for options in {"scope": "ann"}, {"limit": 1}, {"limit": 0}:
            seen.append([r.conversation_id for r in await each.list_conversations(**options)])
        return seen

    async def same():
        assert (
            await view(chats) == await view(EbbConversationStore(astore)) == await view(reference)
        )

    image = BinaryImage(bytes(range(256)) * 40, media_type="image/png")
    await run("a", ["Look.", image], {"rows": [1, 2.5, None], "text": noise(9000)}, scope="ann")
    await run("b", "Hello \0 é", ["see", image], scope="bob")
    await run("a", "More.")
    for each in both:
        await each.update("a", title="Tides", metadata={"model": "m"})
        await each.branch("a", at=4, expected_revision=(await each.load("a")).revision)
    await run("a", "Otherwise.")
    await same()
    for each in both:
        await each.fork("a", at=4, new_conversation_id="c")
        with pytest.raises(ConversationConflict):
            await each.update("a", title="Other", expected_title=None)
        await each.delete("a", scope="bob")
    await run("c", "Go on.")
    await same()
    for each in both:
        await each.delete("a")
    await run("a", "Anew.")
    await same()


async def test_a_paused_run_resumes_from_the_store(chats, astore):
    runner = Agent(ScriptedModel(), output_type=[str, DeferredToolRequests])
    runner.tool_plain(name="pay", requires_approval=True)(lambda: "paid")
    paused = await turn(chats, runner)
    loaded = await EbbConversationStore(astore).load("chat")
    assert loaded.deferred_tool_requests == paused.output
    answers = loaded.deferred_tool_requests.build_results(approve_all=True)
    await chats.save(await runner.run(conversation=loaded, deferred_tool_results=answers))
    assert [part.content for part in returns(await chats.load("chat"))] == ["paid"]


@pytest.mark.parametrize("exists", [False, True])
async def test_of_writers_racing_on_one_revision_one_wins(chats, astore, exists):
    before = (await turn(chats)).all_messages() if exists else []
    writers = [EbbConversationStore(astore) for _ in range(3)]
    results = []
    for number, writer in enumerate(writers):
        loaded = await writer.load("chat") or Conversation(conversation_id="chat")
        results.append(await agent().run(f"writer {number}", conversation=loaded))
    saves = [writer.save(result) for writer, result in zip(writers, results, strict=True)]
    outcomes = await asyncio.gather(*saves, return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == [
        *["ConversationConflict"] * 2,
        "list",
    ]
    (added,) = [each for each in outcomes if isinstance(each, list)]
    assert (await chats.load("chat")).messages == before + [entry.message for entry in added]
    timeline = await astore.conversations.timeline("chat")
    assert str([entry.value for entry in timeline]).count("writer ") == 1


async def test_a_save_and_a_delete_of_one_revision_do_not_both_succeed(chats, astore):
    await turn(chats)
    record = await chats.read_record("chat")
    save = chats.write_record(replace(record, revision="new"), expected_revision=record.revision)
    delete = EbbConversationStore(astore).delete_record("chat", expected_revision=record.revision)
    saved, deleted = await asyncio.gather(save, delete, return_exceptions=True)
    assert {type(saved), type(deleted)} == {type(None), ConversationConflict}
    assert (await chats.load("chat") is None) == (deleted is None)


async def test_a_save_keeps_a_title_that_was_set_meanwhile(chats):
    await turn(chats)
    record = await chats.read_record("chat")
    assert (await chats.update("chat", title="Tides")).revision == record.revision
    await chats.write_record(replace(record, revision="new"), expected_revision=record.revision)
    assert (await chats.read_record("chat")).title == "Tides"


async def test_a_fork_outlives_its_source_and_holds_no_more_than_it_kept(chats, astore, clock):
    large = noise(50_000)
    kept = (await turn(chats, agent(large))).all_messages()
    await turn(chats, prompt="private")
    clock.advance(days=5)
    await chats.fork("chat", at=4, new_conversation_id="fork")
    last = (await chats.load_entries("chat"))[-1]
    assert await EbbConversationStore(astore).read_entry(last.id) == last
    await chats.delete("chat")

    assert (await EbbConversationStore(astore).load("fork")).messages == kept
    assert "private" not in str([event async for event in astore.audit.replay()])
    with pytest.raises(LookupError):
        await chats.read_entry(last.id)
    with pytest.raises(ConversationConflict):
        late = ConversationRecord(conversation_id="late", head_id=last.id, forked_from="chat")
        await chats.write_record(late, expected_revision=None)
    clock.advance(days=2)
    assert "has expired" in returns(await chats.load("fork"))[0].content


async def test_erasing_an_owner_reaches_the_forks_in_their_scope(chats, astore):
    await turn(chats, scope="ann")
    await astore.conversations.update("chat", owner="ann")
    await astore.conversations.update("claimed", owner="cy")
    for id in "fork", "claimed":
        await chats.fork("chat", new_conversation_id=id)
    await chats.fork("chat", new_conversation_id="given", scope="bob", source_scope="ann")
    await astore.conversations.erase_owner("ann")
    assert {each.conversation_id for each in await chats.list_conversations()} == {
        "claimed",
        "given",
    }


async def test_delete_reaches_the_spills_of_a_run_that_never_saved(chats, astore):
    await turn(chats, id="saved", scope="ann")
    await astore.messages.append("foreign", "user", "the host's own")
    for id in "chat", "saved":
        await EbbOverflowStore(astore, id).write("key", b"private")
    for id in "chat", "saved", "foreign":
        await chats.delete(id, scope="bob")
    assert [each.id for each in await astore.conversations.list()] == ["saved", "foreign"]


@pytest.fixture
def timelines_read(astore, monkeypatch):
    names, timeline, latest = [], astore.conversations.timeline, astore.conversations.latest

    def counted(name, **options):
        names.append(name)
        return timeline(name, **options)

    def all_counted(conversations, **options):
        names.extend(each.id for each in conversations)
        return latest(conversations, **options)

    monkeypatch.setattr(astore.conversations, "timeline", counted)
    monkeypatch.setattr(astore.conversations, "latest", all_counted)
    return names


async def create(chats, id, updated_at, scope=None):
    record = ConversationRecord(
        conversation_id=id, head_id=None, updated_at=updated_at, scope=scope
    )
    await chats.write_record(record, expected_revision=None)


async def listed(chats, **options):
    return "".join(each.conversation_id for each in await chats.list_conversations(**options))


async def test_a_short_listing_reads_only_the_recent(chats, clock, timelines_read):
    for id in "abcdefgh":
        await create(chats, id, clock(), "ann" if id in "aceg" else "bob")
        clock.advance(seconds=1)
    await chats.update("a", title="Tides")
    await create(chats, "i", datetime(2001, 1, 1, tzinfo=UTC))
    timelines_read.clear()
    assert await listed(chats, limit=2) == "hg"
    assert set(timelines_read) == set("aigh")
    assert await listed(chats, limit=2, scope="ann") == "ge"
    assert await listed(chats, limit=20) == await listed(chats) == "hgfedcbai"


async def test_a_listing_is_in_order_when_the_stores_clock_is_behind(chats, clock):
    for id, days in ("a", 3), ("b", 1), ("c", 2):
        await create(chats, id, clock() + timedelta(days=days))
        clock.advance(seconds=1)
    assert await listed(chats, limit=1) == "a"


@pytest.mark.parametrize("count", [1, 20])
async def test_listings_read_a_foreign_conversation_once(
    chats, astore, clock, timelines_read, count
):
    async def write():
        async with astore.batch():
            for _ in range(count):
                await astore.messages.append("a", "user", "the host's own")

    await write()
    assert await listed(chats) == ""
    timelines_read.clear()
    assert (await listed(chats), timelines_read) == ("", [])
    await create(EbbConversationStore(astore), "a", clock())
    await write()
    assert await listed(chats) == "a"


async def test_eight_days_on_a_conversation_runs_with_previews(chats, astore, clock):
    large = noise(50_000)
    await turn(chats, agent({"text": large}), prompt=large)
    native = ModelResponse([NativeToolReturnPart("search", [large], "n1", provider_name="p")])
    conversation = await chats.load("chat")
    conversation.messages += [ModelRequest([UserPromptPart("Search.")]), native]
    await chats.save(conversation)
    clock.advance(days=8)
    assert (await astore.tick()).values == 1

    await chats.fork("chat", new_conversation_id="fork")
    for id in "chat", "fork":
        await turn(chats, id=id)
        loaded = await chats.load(id)
        (part,) = returns(loaded)
        assert "has expired" in part.content and large[:1000] in part.content
        assert (loaded.messages[0].parts[0].content, loaded.messages[5]) == (large, native)


async def test_a_pinned_conversation_is_left_as_it_was(chats, astore):
    revision = (await turn(chats)).conversation.revision
    await astore.conversations.pin(await chats.conversation("chat"))
    with pytest.raises(Pinned):
        await chats.delete("chat")
    assert (await chats.load("chat")).revision == revision


async def test_the_harness_spills_to_the_conversation_and_reads_back(chats, astore):
    text = "".join(f"line {n}\n" for n in range(9000))

    def model(messages, info):
        match messages[-1].parts[-1]:
            case ToolReturnPart(tool_name="read", metadata=metadata):
                handle = metadata["overflow_handle"]
                arguments = {"handle": handle, "offset": 5000, "limit": 1}
                return ModelResponse([ToolCallPart("read_tool_result", arguments)])
            case ToolReturnPart(content=content):
                return ModelResponse([TextPart(content)])
        return ModelResponse([ToolCallPart("read", {})])

    runner = agent(text, capabilities=[ToolOutputLimits(store=EbbOverflowStore(astore, "chat"))])
    with runner.override(model=FunctionModel(model)):
        assert "line 5000" in (await turn(chats, runner)).output
    handle = returns(await chats.fork("chat", new_conversation_id="fork"))[0].metadata
    await chats.delete("chat")
    assert await EbbOverflowStore(astore, "fork").read(handle["overflow_handle"]) == text.encode()
    with pytest.raises(FileNotFoundError):
        await EbbOverflowStore(astore, "chat").read(handle["overflow_handle"])


async def test_a_spill_is_overwritten_expires_and_stays_in_its_conversation(astore, clock):
    spills = EbbOverflowStore(astore, "chat", keep=timedelta(hours=1))
    handle = await spills.write("run/call.0", b"first")
    for data in b"", b"\xff" * 50_000, "é".encode() * 50_000:
        assert await spills.write("run/call.0", data) == handle
        assert await spills.read(handle) == data
    for store, unknown in (spills, "../other"), (EbbOverflowStore(astore, "other"), handle):
        with pytest.raises(FileNotFoundError, match="has no output"):
            await store.read(unknown)
    clock.advance(hours=1)
    with pytest.raises(FileNotFoundError, match="is gone"):
        await spills.read(handle)
    with pytest.raises(InvalidInput, match="bytes"):
        await spills.write("key", "text")
