"""What each adapter does after its thread is deleted or erased, and when a write cannot get in."""

import asyncio
from datetime import timedelta

import pytest
from langchain_core.messages import HumanMessage
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict
from pydantic_ai.messages import ModelRequest

from ebbstore import Conflict, Erased, Stale
from ebbstore.integrations.claude_agent_sdk import EbbSessionStore
from ebbstore.integrations.langgraph import EbbSaver
from ebbstore.integrations.pydantic_ai import EbbConversationStore, EbbOverflowStore
from tests.harness.faults import inject
from tests.integrations.graphs import agent, thread

pytestmark = pytest.mark.anyio
ID = "shop/chat"


class Graph:
    def __init__(self, store):
        self._graph = agent(EbbSaver(store), str)

    async def write(self, text):
        await self._graph.ainvoke({"messages": [HumanMessage(text)]}, thread(ID))

    async def read(self):
        state = await self._graph.aget_state(thread(ID))
        return [message.content for message in state.values.get("messages", [])[::4]]

    async def delete(self):
        await self._graph.checkpointer.adelete_thread(ID)


class Chats:
    def __init__(self, store):
        self._chats = EbbConversationStore(store)

    async def write(self, text):
        loaded = await self._chats.load(ID) or Conversation(conversation_id=ID)
        loaded.messages.append(ModelRequest.user_text_prompt(text))
        await self._chats.save(loaded)

    async def read(self):
        loaded = await self._chats.load(ID)
        return [message.parts[0].content for message in loaded.messages] if loaded else []

    async def delete(self):
        await self._chats.delete(ID)


class Sessions:
    def __init__(self, store):
        self._sessions = EbbSessionStore(store)
        self._key = {"project_key": "shop", "session_id": "chat"}

    async def write(self, text):
        await self._sessions.append(self._key, [{"type": "user", "message": {"content": text}}])

    async def read(self):
        return [line["message"]["content"] for line in await self._sessions.load(self._key) or []]

    async def delete(self):
        await self._sessions.delete(self._key)


@pytest.fixture(params=[Graph, Chats, Sessions])
def adapter(request, astore):
    return request.param(astore)


async def test_a_deleted_thread_goes_on_with_its_owner_and_retention(adapter, store, clock):
    store.conversations.update(ID, owner="ada")
    store.conversations.retain(ID, timedelta(days=30))
    await adapter.write("first")
    for text in "second", "third":
        await adapter.delete()
        await adapter.delete()
        assert (await adapter.read(), store.conversations.list()) == ([], [])
        await adapter.write(text)
        assert await adapter.read() == [text]
    (found,) = store.conversations.list()
    assert (found.id, found.owner) == (f"{ID}~2", "ada")
    assert found.erase_at == clock() + timedelta(days=30)
    store.conversations.erase_owner("ada")
    assert (await adapter.read(), store.conversations.list()) == ([], [])


async def test_deleting_an_unknown_thread_does_nothing(adapter, store):
    await adapter.delete()
    assert list(store.audit.replay()) == []


def stop(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("how", ["erase", "owner", "idle", "deleted first", "unfinished"])
async def test_a_write_after_an_erasure_is_refused(adapter, astore, store, clock, how):
    await adapter.write("private")
    store.conversations.update(ID, owner="ada")
    if how == "erase":
        store.conversations.erase(ID)
    elif how == "idle":
        store.conversations.retain(ID, timedelta(days=1))
        clock.advance(days=2)
        store.tick()
    elif how == "unfinished":
        with pytest.raises(KeyboardInterrupt):
            store.conversations.erase_owner("ada", progress=stop)
    else:
        if how == "deleted first":
            await adapter.delete()
        store.conversations.erase_owner("ada")
    for each in adapter, type(adapter)(astore):
        with pytest.raises(Erased):
            await asyncio.wait_for(each.write("late"), 20)
    with pytest.raises(Erased):
        await EbbOverflowStore(astore, ID).write("key", b"late")
    store.tick()
    await adapter.delete()
    assert (await adapter.read(), store.conversations.list()) == ([], [])


async def test_a_deleted_thread_can_be_the_target_of_a_copy(astore, store):
    await Graph(astore).write("old")
    store.conversations.update(ID, owner="ada")
    graph = agent(saver := EbbSaver(astore), str)
    await graph.ainvoke({"messages": [HumanMessage("copied")]}, thread("source"))
    await saver.adelete_thread(ID)
    await saver.acopy_thread(ID, "nothing")
    await saver.acopy_thread("source", ID)
    assert await Graph(astore).read() == ["copied"]
    owners = {each.id: each.owner for each in store.conversations.list()}
    assert owners == {"source": None, f"{ID}~1": "ada"}


async def test_a_fork_into_a_deleted_conversation_is_named_by_its_source(astore, store):
    await Chats(astore).write("kept")
    chats = EbbConversationStore(astore)
    store.conversations.update(ID, owner="ada")
    for _ in range(2):
        await chats.delete("fork")
        await chats.fork(ID, new_conversation_id="fork")
    assert store.conversations.erase(ID).forks == ("fork~1",)


@pytest.mark.sqlite_only
async def test_a_write_that_never_gets_in_gives_up(astore, monkeypatch):
    def refuse(*_):
        raise Stale("Another writer came first.")

    inject(monkeypatch, "conditional append", refuse)
    with pytest.raises(Conflict, match="fewer writers"):
        await asyncio.wait_for(Sessions(astore).write("lost"), 60)


@pytest.mark.parametrize("kind", [Chats, Sessions])
async def test_many_writers_at_once_all_get_in(astore, kind):
    async def write(text):
        writer = kind(astore)
        for _ in texts:
            try:
                return await writer.write(text)
            except ConversationConflict:  # Pydantic AI leaves this retry to its caller
                continue
        raise AssertionError("It lost more often than the others wrote.")

    texts = [f"{number:02}" for number in range(20)]
    await asyncio.gather(*map(write, texts))
    assert sorted(await kind(astore).read()) == texts
