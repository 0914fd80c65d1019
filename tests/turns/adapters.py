"""Each adapter as a chat: a handler that answers a submission, and what its model would read."""

import json
from uuid import uuid4

import agents
import pydantic_ai
from langchain_core.messages import convert_to_openai_messages
from pydantic_ai.conversation import Conversation

from ebbstore.integrations.claude_agent_sdk import EbbSessionStore
from ebbstore.integrations.langgraph import EbbSaver
from ebbstore.integrations.openai_agents import EbbSession
from ebbstore.integrations.pydantic_ai import EbbConversationStore
from tests.turns import frameworks
from tests.turns.driving import LOG
from tests.turns.frameworks import Tool
from tests.turns.provider import call, results, text_of


async def look() -> str:
    return LOG


def script(messages):
    asked = text_of(next(each for each in reversed(messages) if each["role"] == "user"))
    return call("look") if asked.startswith("look") and not results(messages) else f"re: {asked}"


class Adapter:
    """`text` is all that is stored for the model, as JSON."""

    def __init__(self, store, url, thread="p/chat"):
        self.store, self.thread, self._url = store, thread, url
        self.turn = self.framework(url, [Tool(look)], preview_over=None)

    async def conversation(self):
        return await self.store.conversations.of_thread(self.thread)

    async def handle(self, attempt):
        await self.say(await self.store.values.read(attempt.submission.message))


class Session(Adapter):
    framework = staticmethod(frameworks.openai_agents)

    async def say(self, text):
        session = EbbSession(self.store, await self.conversation())
        config = agents.RunConfig(tracing_disabled=True)
        await agents.Runner.run_streamed(
            self.turn.keywords["agent"], text, session=session, run_config=config
        ).run_loop_task

    async def text(self):
        return json.dumps(await EbbSession(self.store, await self.conversation()).get_items())

    async def delete(self):
        await self.store.conversations.delete_thread(self.thread)


class Chats(Adapter):
    framework = staticmethod(frameworks.pydantic)

    def __init__(self, *args):
        super().__init__(*args)
        self._chats = EbbConversationStore(self.store)

    async def say(self, text):
        async def streamed(_, events):
            async for _ in events:
                pass

        chat = await self._chats.load(self.thread) or Conversation(conversation_id=self.thread)
        run = self.turn.keywords["agent"].run(
            text, conversation=chat, event_stream_handler=streamed
        )
        await self._chats.save(await run)

    async def text(self):
        chat = await self._chats.load(self.thread)
        return pydantic_ai.ModelMessagesTypeAdapter.dump_json(
            chat.messages if chat else []
        ).decode()

    async def delete(self):
        await self._chats.delete(self.thread)


class Saver(Adapter):
    framework = staticmethod(frameworks.langgraph)

    def __init__(self, *args):
        super().__init__(*args)
        self._graph = self.turn.keywords["graph"].copy({"checkpointer": EbbSaver(self.store)})
        self._config = {"configurable": {"thread_id": self.thread}}

    async def say(self, text):
        async for _ in self._graph.astream(
            {"messages": [text]}, self._config, stream_mode="messages"
        ):
            pass

    async def text(self):
        state = await self._graph.aget_state(self._config)
        return json.dumps(convert_to_openai_messages(state.values.get("messages", [])))

    async def delete(self):
        await self._graph.checkpointer.adelete_thread(self.thread)


class Claude(Adapter):
    def __init__(self, store, url, thread="p/chat"):
        self.store, self.thread, self._sessions = store, thread, EbbSessionStore(store)
        self._key = dict(zip(("project_key", "session_id"), thread.split("/"), strict=True))

    async def say(self, text):
        used = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": LOG}
        lines = [
            ("user", text),
            *[("assistant", [used]), ("user", [result])] * text.startswith("look"),
        ]
        lines.append(("assistant", [{"type": "text", "text": f"re: {text}"}]))
        await self._sessions.append(
            self._key,
            [
                {"type": k, "uuid": uuid4().hex, "message": {"role": k, "content": c}}
                for k, c in lines
            ],
        )

    async def text(self):
        return json.dumps(await self._sessions.load(self._key) or [])

    async def delete(self):
        await self._sessions.delete(self._key)


def whole_turn(kind):
    async def handle(self, attempt):
        await self.turn(attempt)

    return type(f"{kind.__name__}Turn", (kind,), {"handle": handle})


ADAPTERS = [Session, Chats, Saver, Claude, *map(whole_turn, (Session, Chats, Saver))]
