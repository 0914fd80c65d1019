"""The arguments of the toolkit, the web responses, the importer and the adapters, under a cap.

They are found by inspection. The methods that a framework calls are tested with its adapter.
"""

import asyncio
import dataclasses
import inspect
import json
import os
import pkgutil
from datetime import timedelta
from functools import partial
from importlib import import_module
from pathlib import Path

import pydantic_ai
import pytest
from agents import Agent, function_tool
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import MessagesState, StateGraph
from starlette.exceptions import HTTPException
from starlette.requests import Request

from ebbstore import AsyncStore, InvalidInput, LimitExceeded, Store, integrations, toolkit
from ebbstore.demo.scripted_model import Scripted
from ebbstore.integrations.ai_sdk import Refused, read_chat
from ebbstore.integrations.langgraph import EbbSaver
from ebbstore.integrations.openai_agents import EbbSession
from ebbstore.integrations.pydantic_ai import EbbConversationStore, EbbOverflowStore
from tests.input.arguments import (
    BY_PARAMETER,
    COUNT,
    DURATION,
    FLAG,
    META,
    MOMENT,
    NAME,
    NOT_JSON,
    PATH,
    POSITIVE,
    Kind,
    nested,
)
from tests.input.cap import VAST, is_clear, sweep, under_a_cap
from tests.input.scene import describe, numbers, outcome

ADAPTERS = [each.name for each in pkgutil.iter_modules(integrations.__path__) if each.ispkg]
MODULES = ["toolkit", "web", "importers"]
MODULES += [f"integrations.{name}" for name in (*ADAPTERS, "claude_agent_sdk")]

OBJECT = Kind(None, {InvalidInput: [None, 7]})
OPTIONAL_OBJECT = OBJECT.or_none()
ANY = None  # written by the programmer for a message, or passed on to a framework, which checks it
JSON = Kind(
    {},
    {InvalidInput: list(NOT_JSON), LimitExceeded: [nested(201)]},
    (nested(200), 7),
    (int, str),
)
THREAD = Kind("chat", {**NAME.refused, LimitExceeded: ["n" * 241]}, ("🙂" * 240,))
BY_NAME = {
    "agent": OBJECT,
    "allow_blocking": FLAG,
    "approval_timeout": DURATION.or_none(),
    "attempt": OBJECT,
    "body": Kind(None, {InvalidInput: [None, 7]}),
    "bridge": ANY,
    "chat": OBJECT,
    "config": ANY,
    "content_type": ANY,
    "graph": OBJECT,
    "input": ANY,
    "last_event_id": ANY,  # any that is not ours counts as none
    "make": ANY,
    "scope": ANY,
    "conversation": NAME,
    "keep": DURATION.or_none(),
    "limit": POSITIVE,
    "max_bytes": POSITIVE._replace(good=1000),
    "options": ANY,  # those of `admit`
    "outputs": FLAG,
    "path": PATH,
    "preview_over": COUNT.or_none(),
    "progress": BY_PARAMETER["progress"],
    "request": ANY,
    "reveal_error": FLAG,
    "reveal_tools": FLAG,
    "run_config": ANY,
    "runner_options": ANY,
    "serde": ANY,
    "skip_damaged": FLAG,
    "store": OBJECT,
    "tool": OBJECT,
    "wrap_session": OPTIONAL_OBJECT,
    **dict.fromkeys(["what", "wanted", "default", "least", "longest", "zero"], ANY),
}
BY_FUNCTION = {
    "check_count": {"value": COUNT},
    "check_duration": {"value": DURATION},
    "check_flag": {"value": FLAG},
    "check_json": {"value": JSON},
    "check_meta": {"value": META},
    "check_name": {"value": NAME},
    "check_path": {"value": PATH._replace(good="p", odd=("p" * 16_384,))},
    "check_time": {"value": MOMENT._replace(good=MOMENT.odd[0])},
    "check_thread_id": {"value": THREAD},
    "thread_of": {"conversation": NAME},
    "clean_name": {"text": Kind("name", {}, ("n" * 256,), tuple(map(type, VAST)))},
    "value_size": {"value": ANY},  # of a value that is about to be stored, and is checked then
    "History": {"id": ANY},
    "Refused": {"status_code": ANY, "detail": ANY},
    "chat_events": {"conversation": NAME.or_none()},
    "stream_events": {"id": ANY},
    "submission_events": {"id": ANY},
    "json_size": {"value": JSON},
    "wrong_type": {"value": Kind(7, {}, (), tuple(map(type, VAST)))},
    "chat_response": {"conversation": NAME.or_none()},
    "import_file": {"conversation": NAME.or_none()},
    "stream_response": {"id": ANY},  # any other id is a 404
    "submission_response": {"id": ANY},
    "EbbSession": {"attempt": OPTIONAL_OBJECT, "resume": ANY, "session_settings": ANY},
    "EbbOverflowStore": {"conversation": THREAD},
}


def public():
    for module in (import_module(f"ebbstore.{name}") for name in MODULES):
        names = getattr(module, "__all__", [n for n in vars(module) if n.startswith("EbbSess")])
        for name in names:
            each = getattr(module, name)
            if (
                callable(each)
                and not dataclasses.is_dataclass(each)
                and not hasattr(each, "_fields")
            ):
                yield name, each


def post(*pieces):
    async def receive():
        piece = next(rest, None)
        return {"type": "http.request", "body": piece or b"", "more_body": piece is not None}

    rest = (piece for each in pieces for piece in ([each] if isinstance(each, bytes) else each))
    headers = [(b"content-type", b"application/json")]
    return Request({"type": "http", "method": "POST", "headers": headers}, receive)


def body():
    message = {"id": f"m{next(numbers)}", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
    return json.dumps({"id": "chat", "messages": [message]}).encode()


def is_clear_over_http(error):
    if isinstance(error, Refused) and error.status_code == 413:
        return "more than" in error.detail or is_clear(error.__cause__)
    return is_clear(error.__cause__ if isinstance(error, HTTPException | Refused) else error)


def agent_for(function):
    if "pydantic" in function.__module__:
        return pydantic_ai.Agent("test")
    return Agent(name="ops", model=Scripted(lambda _: "Done."))


def tool_for(function):
    def tool() -> str:
        """Does nothing."""
        return ""

    return function_tool(tool) if "openai" in function.__module__ else tool


def one_node():
    graph = StateGraph(MessagesState).add_node("say", lambda _: {"messages": [("ai", "Done.")]})
    return graph.set_entry_point("say").compile()


class Host:
    """An application, with what a call needs to succeed."""

    def __init__(self, run, store, blocking):
        self.run, self.store, self.blocking = run, store, blocking

    async def attempt(self):
        name = f"turn {next(numbers)}"
        await self.store.submissions.admit(name, "go", queue=name)
        return await self.store.submissions.claim("worker", queues=[name])

    def caller(self, name, function, kinds):
        makers = {
            "agent": lambda: agent_for(function),
            "attempt": lambda: self.run(self.attempt()) if name in ("run_turn", "Turn") else None,
            "body": body,
            "content_type": lambda: "application/json",
            "bridge": lambda: toolkit.Bridge(self.store),
            "graph": one_node,
            "make": lambda: toolkit.History,
            "chat": lambda: self.run(read_chat(post(body()))),
            "path": lambda: "chat.json",
            "request": lambda: post(body()),
            "run_config": lambda: {"tracing_disabled": True},
            "store": lambda: self.blocking if name == "import_file" else self.store,
            "tool": lambda: tool_for(function),
            **dict.fromkeys(["id", "what", "wanted", "default"], lambda: "the thing"),
        }
        good = {each: kind.good for each, kind in kinds.items() if kind}
        good |= {each: makers[each]() for each in kinds if each in makers}

        def call(**changes):
            result = function(**good | changes)
            return self.run(result) if inspect.iscoroutine(result) else result

        return call


def every_argument(folder):
    os.chdir(folder)
    Path("chat.json").write_text('[{"role": "user", "content": "Hello"}]')
    with asyncio.Runner() as runner, Store("store.db", scheduler=False) as blocking:
        host = Host(runner.run, AsyncStore("store.db", scheduler=False), blocking)
        for name, function in public():
            table = BY_NAME | BY_FUNCTION.get(name, {})
            kinds = {each: table[each] for each in inspect.signature(function).parameters}
            new_call = partial(host.caller, name, function, kinds)
            limited = {each: kind for each, kind in kinds.items() if kind}
            yield from sweep(name, limited, new_call, is_clear_over_http)
            for parameter, kind in limited.items():
                for value in kind.odd[-1:]:
                    if error := outcome(new_call(), **{parameter: value}):
                        yield describe(name, parameter, value, error)
        bodies(runner.run)
        runner.run(adapters_at_their_limits(host.store))
        runner.run(host.store.close())
        assert blocking.audit.verify().ok
    assert toolkit.json_size(nested(200)) == 5 * 199 + 2


async def adapters_at_their_limits(store):
    (id,), keep, large = THREAD.odd, timedelta.max, "x" * 100_000
    overflow = EbbOverflowStore(store, id, keep=keep)
    assert await overflow.read(await overflow.write("k" * 256, large.encode())) == large.encode()

    session = EbbSession(store, "🙃" * 256, keep=keep, preview_over=10**30)
    items = [{"type": "function_call_output", "call_id": "c" * 256, "output": large}]
    await session.add_items(items)
    assert await session.get_items() == items
    output = await session.output("c" * 256)
    assert output.ref.expires_at - output.at == timedelta(days=365_000)

    saver, checkpoint = EbbSaver(store, keep=keep), empty_checkpoint()
    checkpoint |= {"channel_values": {"text": large}, "channel_versions": {"text": 1}}
    config = {"configurable": {"thread_id": "🙁" * 240, "checkpoint_ns": ""}}
    await saver.aput(config, checkpoint, {}, {"text": 1})
    assert (await saver.aget(config))["channel_values"] == {"text": large}

    chats = EbbConversationStore(store)
    for method in (saver.aconversation, chats.conversation, session.output):
        for past in ("n" * (257 if method == session.output else 241), "n" * 2**22):
            with pytest.raises(LimitExceeded):
                await method(past)


def bodies(run):
    padded = body().ljust(32 * 2**20)
    assert run(read_chat(post(padded))).text == "Hi"
    endless, deep = iter(lambda: b" " * 2**20, None), b"[" * 10**6
    for pieces, status in (([padded, b" "], 413), ([endless], 413), ([deep], 400)):
        with pytest.raises(HTTPException) as refused:
            run(read_chat(post(*pieces)))
        assert refused.value.status_code == status


def test_every_argument_is_bounded(tmp_path):
    under_a_cap(every_argument, tmp_path)
