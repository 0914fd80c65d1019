"""Makes each of the model's responses a step, so that a replay asks for none again."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import Any, cast

from agents import Model, ModelProvider, ModelResponse, Usage
from agents.items import TResponseStreamEvent
from openai.types.responses import Response, ResponseCompletedEvent

from ebbstore.integrations.core.session_items import Item, describe, unpack
from ebbstore.integrations.openai_agents.guardrails import Guardrails
from ebbstore.integrations.openai_agents.items import meta_of
from ebbstore.integrations.openai_agents.turn_session import RESPONSE, TurnSession
from ebbstore.toolkit import Turn
from ebbstore.toolkit.turn import NO_TOOL, call_name

in_tool: ContextVar[bool] = ContextVar("ebbstore tool call", default=False)
"""An agent that runs as a tool inherits the run's models, but is a part of that tool's step."""

_ENDS = "response.completed", "response.incomplete"
# What a response may ask the run to do.
_REQUESTS = (
    *("function_call", "mcp_approval_request", "custom_tool_call", "computer_call"),
    *("shell_call", "local_shell_call", "apply_patch_call"),
)


class Responses:
    """One turn's responses, of all its agents, by number.

    A response is recorded before the SDK checks it. If the SDK then refuses it, a second step says
    which of its items a replay keeps. With none, the replay goes on to the next number.
    """

    def __init__(self, turn: Turn, guardrails: Guardrails, session: TurnSession) -> None:
        self._turn, self._guardrails, self._session = turn, guardrails, session
        self.count = 0
        self.last: list[Item] | None = None  # None until the current response has ended

    async def recorded(self, number: int) -> Item | None:
        """A response, with how the run went on from it. Its calls are as they were approved."""
        if not (found := await self._turn.recorded(f"model:{number}")):
            return None
        about = found.result or meta_of(found.entries[0])[RESPONSE]
        output = [unpack(meta_of(entry), entry.value) for entry in found.entries]
        output = [self._approved(number, item) for item in output or about["response"]["output"]]
        return {**about, "response": about["response"] | {"output": output}}

    def _approved(self, number: int, item: Item) -> Item:
        if item.get("type") == "function_call":
            decision = self._turn.approvals.decided.get(
                call_name("approval", number, item["call_id"])
            )
            if decision and "arguments" in decision:
                return item | {"arguments": json.dumps(decision["arguments"], ensure_ascii=False)}
        return item

    async def next_recorded(self) -> tuple[int, Item | None]:
        """The number of the next response, and the usable part of its record if it has one."""
        number = self.count + 1
        while saved := await self.recorded(number):
            if (kept := await self._turn.result(f"usable:{number}")) is None:
                return number, saved
            if kept:
                output = [saved["response"]["output"][index] for index in kept]
                return number, saved | {"response": saved["response"] | {"output": output}}
            number += 1
        return number, None

    async def discard(self, has_begun: Callable[[str], Awaitable[bool]]) -> None:
        """Have a retry ask the model again, in place of all but the work that has begun."""
        name = f"usable:{self.count}"
        if self.last is None or (await self.next_recorded())[1] or await self._turn.recorded(name):
            return  # a run has gone on from it, so it is the agent that has changed
        calls = [describe(item)["call_id"] for item in self.last if item["type"] in _REQUESTS]
        kept = _usable(self.last, {id for id in calls if id and await has_begun(id)})
        if not kept or len(kept) < len(self.last):
            dropped = [item for index, item in enumerate(self.last) if index not in kept]
            await self._session.drop_response(dropped, step=name, result=kept)

    async def stream(
        self, model: Model, *args: Any, **options: Any
    ) -> AsyncIterator[TResponseStreamEvent]:
        """The request runs beside the input guardrails, but nothing comes of it until they pass."""
        self.last = None
        self._session.next_response()
        number, saved = await self.next_recorded()
        step = self._turn.step(f"model:{number}", has_effect=False)
        if saved:
            async with step:
                await self._guardrails.pass_input()
                response = Response.model_construct(**saved["response"])
                await self._session.replay_response(items := _items_of(response))
            self.count, self.last = number, items
            replay = ResponseCompletedEvent.model_construct(
                type="response.completed", response=response, sequence_number=0
            )
            yield Model.with_turn_decision(replay, **saved["decision"])
            return
        if self._turn.is_replay:
            args, options = (
                _offered(args),
                dict(zip(options, _offered(options.values()), strict=True)),
            )
        done, events = [], self.counted(model, model.stream_response(*args, **options))
        try:
            async with step:
                async for event in events:
                    await self._guardrails.pass_input()
                    if event.type == "response.output_item.done":
                        done.append(event.item)
                    elif event.type in _ENDS and (decision := _decision(event)) is not None:
                        response = cast(Any, event).response
                        response.output = response.output or done
                        await self._record(number, response, decision)
                        break
                    yield event
            if self.last is not None:
                yield event
                async for event in events:
                    yield event
        finally:
            await events.aclose()

    async def counted(
        self, model: Model, events: AsyncIterator[TResponseStreamEvent]
    ) -> AsyncGenerator[TResponseStreamEvent, None]:
        """A request that the provider refuses outright is no call."""
        is_new = True
        try:
            async for event in events:
                if is_new:
                    self._turn.calling(events, _name(model))
                if event.type in (*_ENDS, "response.failed"):
                    self._turn.count(events, *_tokens(cast(Any, event).response.usage))
                is_new = False
                yield event
        finally:
            self._turn.count(events)
            if close := getattr(events, "aclose", None):
                await close()

    def count_whole(self, model: Model, usage: Usage) -> None:
        self._turn.calling(call := object(), _name(model))
        self._turn.count(call, *_tokens(usage))

    async def _record(self, number: int, response: Response, decision: Item) -> None:
        kept = {"id", "usage"}  # the rest repeats the request
        data = response.model_dump(mode="json", include=kept, exclude_unset=True, warnings=False)
        items = _items_of(response)
        if any(item.get("type") in _REQUESTS for item in items):
            self._turn.answer.open()
        saved = {"response": data | {"output": items}, "decision": decision}
        await self._session.add_response(items, f"model:{number}", saved)
        self.count, self.last = number, items


def _name(model: Model) -> object:
    return getattr(model, "model", type(model).__name__)


def _tokens(usage: Any) -> tuple[object, ...]:
    cached = getattr(getattr(usage, "input_tokens_details", None), "cached_tokens", 0)
    return (usage.input_tokens, usage.output_tokens, cached) if usage else ()


def _offered(arguments: Iterable[Any]) -> tuple[Any, ...]:
    """A request's arguments, without the tools that stand for removed ones."""
    return tuple(
        [t for t in each if getattr(t, "description", None) != NO_TOOL]
        if isinstance(each, list)
        else each
        for each in arguments
    )


def _items_of(response: Response) -> list[Item]:
    made = ModelResponse([], Usage(), None)
    made.output = response.output  # the constructor would refuse kinds that it does not know
    return cast(list[Item], made.to_input_items())


def _usable(items: list[Item], begun: set[str]) -> list[int]:
    """The places of the items that a refused response keeps: none, unless a tool had an effect."""
    if not (begun or any(item["type"] == "mcp_call" for item in items)):
        return []
    kept, is_kept = [], False
    for index, item in reversed(list(enumerate(items))):
        if item["type"] in _REQUESTS:
            is_kept = describe(item)["call_id"] in begun
        elif item["type"] != "reasoning":  # which goes with the item after it
            is_kept = item["type"] != "message" or bool(begun)  # or it would be the answer again
        if is_kept:
            kept.append(index)
    return kept[::-1]


def _decision(event: TResponseStreamEvent) -> Item | None:
    """How the run goes on, if this event ends a response that the SDK accepts."""
    control = getattr(event, "_agents_control", None)
    reason = control and control.checkpoint_reason
    if not (event.type == "response.completed" or reason) or (control and control.rejected):
        return None
    return {"checkpoint_reason": reason, "end_turn": control and control.end_turn}


class RecordedModel(Model):
    def __init__(self, model: Model, responses: Responses) -> None:
        self._model, self._responses = model, responses
        for name, default in vars(Model).items():
            if callable(default) and name not in vars(RecordedModel):
                setattr(self, name, getattr(model, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)

    async def get_response(self, *args: Any, **options: Any) -> ModelResponse:
        response = await self._model.get_response(*args, **options)
        self._responses.count_whole(self._model, response.usage)
        return response

    def stream_response(self, *args: Any, **options: Any) -> AsyncIterator[TResponseStreamEvent]:
        if in_tool.get():
            return self._responses.counted(
                self._model, self._model.stream_response(*args, **options)
            )
        return self._responses.stream(self._model, *args, **options)


class RecordedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, responses: Responses) -> None:
        self._provider, self._responses = provider, responses

    def get_model(self, model_name: str | None) -> Model:
        return RecordedModel(self._provider.get_model(model_name), self._responses)
