"""Makes each of the model's responses a step, so that a replay asks for none again."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any, cast

from agents import Model, ModelProvider, ModelResponse, Usage
from agents.items import TResponseStreamEvent
from openai.types.responses import Response, ResponseCompletedEvent

from ebbstore.integrations.openai_agents.guardrails import Guardrails
from ebbstore.integrations.openai_agents.rebuilding import describe
from ebbstore.integrations.openai_agents.steps import Steps
from ebbstore.integrations.session_items import Item
from ebbstore.integrations.withheld import held

in_tool: ContextVar[bool] = ContextVar("ebbstore tool call", default=False)
"""An agent that runs as a tool inherits the run's models, but is a part of that tool's step."""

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

    def __init__(self, steps: Steps, guardrails: Guardrails, on_next: Callable[[], None]) -> None:
        self._steps, self._guardrails, self._on_next = steps, guardrails, on_next
        self.count = 0
        self.is_replay = False
        self.last: list[Item] | None = None  # None until the current response has ended
        self._text: list[str] = []

    async def next_recorded(self) -> tuple[int, Item | None]:
        """The number of the next response, and the usable part of its record if it has one."""
        number = self.count + 1
        while saved := await self._steps.recorded(f"model:{number}"):
            if (kept := await self._steps.recorded(f"usable:{number}")) is None:
                return number, saved
            if kept:
                output = [saved["response"]["output"][index] for index in kept]
                return number, saved | {"response": saved["response"] | {"output": output}}
            number += 1
        return number, None

    def said(self) -> list[Item]:
        """The current response, as far as it has come."""
        if self.last is None and (text := "".join(self._text)):
            return [{"content": text, "role": "assistant"}]
        return self.last or []

    async def discard(self, has_begun: Callable[[str], Awaitable[bool]]) -> None:
        """Have a retry ask the model again, in place of all but the work that has begun."""
        if self.last is None or (await self.next_recorded())[1]:
            return  # a run has gone on from it, so it is the agent that has changed
        calls = [describe(item)["call_id"] for item in self.last if item["type"] in _REQUESTS]
        kept = _usable(self.last, {id for id in calls if id and await has_begun(id)})
        if not kept or len(kept) < len(self.last):
            await self._steps.run(f"usable:{self.count}", lambda: kept)

    async def stream(
        self, model: Model, *args: Any, **options: Any
    ) -> AsyncIterator[TResponseStreamEvent]:
        """The request runs beside the input guardrails, but nothing comes of it until they pass."""
        self.last, self._text = None, []
        self._on_next()
        number, saved = await self.next_recorded()
        self.is_replay = saved is not None
        if saved:
            await self._guardrails.pass_input()
            response = Response.model_construct(**saved["response"])
            replay = ResponseCompletedEvent.model_construct(
                type="response.completed", response=response, sequence_number=0
            )
            self._accept(number, response)
            yield Model.with_turn_decision(replay, **saved["decision"])
            return
        done = []
        events = model.stream_response(*args, **options)
        try:
            async for event in events:
                await self._guardrails.pass_input()
                if event.type == "response.output_text.delta":
                    self._text.append(event.delta)
                elif event.type == "response.output_item.done":
                    done.append(event.item)
                elif (decision := _decision(event)) is not None:
                    response = cast(Any, event).response
                    response.output = response.output or done
                    await self._record(number, response, decision)
                yield event
        finally:
            if close := getattr(events, "aclose", None):
                await close()

    async def _record(self, number: int, response: Response, decision: Item) -> None:
        kept = {"id", "output", "usage"}  # the rest repeats the request
        data = response.model_dump(mode="json", include=kept, exclude_unset=True, warnings=False)
        saved, is_held = {"response": data, "decision": decision}, self._guardrails.holds_text
        await self._steps.run(f"model:{number}", lambda: held(saved) if is_held else saved)
        self._accept(number, response)

    def _accept(self, number: int, response: Response) -> None:
        made = ModelResponse([], Usage(), None)
        made.output = response.output  # the constructor would refuse kinds that it does not know
        self.count, self.last = number, cast(list[Item], made.to_input_items())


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
    ends = event.type == "response.completed" or (event.type == "response.incomplete" and reason)
    if not ends or (control and control.rejected):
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
        return await self._model.get_response(*args, **options)

    def stream_response(self, *args: Any, **options: Any) -> AsyncIterator[TResponseStreamEvent]:
        if in_tool.get():
            return self._model.stream_response(*args, **options)
        return self._responses.stream(self._model, *args, **options)


class RecordedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, responses: Responses) -> None:
        self._provider, self._responses = provider, responses

    def get_model(self, model_name: str | None) -> Model:
        return RecordedModel(self._provider.get_model(model_name), self._responses)
