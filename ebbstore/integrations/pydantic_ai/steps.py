"""The capability that makes each response and each call of a run a step of its turn."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, Tool, messages
from pydantic_ai import exceptions as errors
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.tools import ToolApproved, ToolDefinition, ToolDenied
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
from pydantic_core import to_jsonable_python

from ebbstore import Meta, StepInDoubt
from ebbstore.integrations.pydantic_ai import records
from ebbstore.integrations.pydantic_ai.previews import Previewing, reader_tools
from ebbstore.integrations.pydantic_ai.records import KIND
from ebbstore.toolkit import Turn, wrong_type
from ebbstore.toolkit.stopped import IN_DOUBT
from ebbstore.toolkit.turn import NO_TOOL, call_name

_ONCE = "ebbstore_once"


def at_most_once(tool: Tool[Any] | Callable[..., Any]) -> Tool[Any]:
    """A copy of the tool, of which `run_turn` never starts a call a second time."""
    if not isinstance(tool, Tool) and not callable(tool):
        raise wrong_type("tool", "a Tool or a function", tool)
    marked = copy.copy(tool) if isinstance(tool, Tool) else Tool(tool)
    marked.metadata = {**(marked.metadata or {}), _ONCE: True}
    return marked


@dataclass
class Steps(AbstractCapability[Any]):
    """A response that the run has refused for good gets a second step, and a replay skips it."""

    turn: Turn
    preview_over: int | None
    count: int = 0
    last: ModelResponse | None = None
    begun: bool = False  # whether a call of the last response has got anywhere
    _asking: str | None = None  # the model, while a request is under way
    _told: set[str] = field(default_factory=set)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    def get_wrapper_model(self, model: Model) -> Model | None:
        return None if self.preview_over is None else Previewing(model, self.preview_over)

    def get_toolset(self) -> Any:
        return None if self.preview_over is None else reader_tools()

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        return _Replaying(toolset, self) if self.turn.is_replay else None

    async def needed_tools(self) -> set[str]:
        """The names of those whose calls a replay of the next response must come to."""
        number, saved = await self.next_recorded()
        calls = records.load(saved).tool_calls if saved else ()
        return {c.tool_name for c in calls if await self.turn.has_taken_up(number, c.tool_call_id)}

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        """An agent with no tool of its own has no result to read."""
        return [] if all(each.name in reader_tools().tools for each in tool_defs) else tool_defs

    async def next_recorded(self) -> tuple[int, Any]:
        number = self.count + 1
        while await self.turn.recorded(f"usable:{number}"):
            number += 1
        return number, await self.turn.result(f"model:{number}")

    async def discard(self) -> None:
        """Have a retry ask the model again, unless work has come of its last response."""
        if self.last and not self.begun and not (await self.next_recorded())[1]:
            await self.turn.note(f"usable:{self.count}", [])

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        (self.count, saved), self.last, self.begun = await self.next_recorded(), None, False
        async with self.turn.step(name := f"model:{self.count}", has_effect=False):
            response: ModelResponse = (
                records.load(saved) if saved else await self._ask(request_context, handler)
            )
            if not saved:
                if response.tool_calls:
                    self.turn.answer.open()
                await self.turn.write(step=name, result=records.dump(response))
        self.last = response
        return response

    async def _ask(self, request: ModelRequestContext, handler: Any) -> ModelResponse:
        """It counts from its first event, since a request that the provider refuses is no call."""
        self._asking = request.model.model_name
        try:
            response: ModelResponse = await handler(request)
            used = response.usage
            self.turn.calling(self.count, self._asking)
            self.turn.count(
                self.count, used.input_tokens, used.output_tokens, used.cache_read_tokens
            )
            return response
        finally:
            self._asking = None

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Any,
    ) -> Any:
        signal, live = self._name("approval", call), []
        if signal in self.turn.approvals.asked and not ctx.tool_call_approved:
            raise errors.ApprovalRequired  # its answer binds, whatever the tool's rule says now

        async def invoke() -> object:
            if tool_def.description == NO_TOOL:
                return {KIND: "failed", "text": NO_TOOL}
            try:
                live.append(await handler(args))
            except errors.ToolRetryError as error:
                return {KIND: "retry", "text": _text(error.tool_retry.content)}
            except errors.ToolFailedError as error:
                return {KIND: "failed", "text": _text(error.tool_failed.content)}
            except (errors.ModelRetry, errors.ToolFailed) as error:
                kind = "retry" if isinstance(error, errors.ModelRetry) else "failed"
                return {KIND: kind, "text": error.message}
            except (errors.ApprovalRequired, errors.CallDeferred) as error:
                kind = "deferred" if isinstance(error, errors.CallDeferred) else "approval"
                return {KIND: kind, "metadata": to_jsonable_python(error.metadata, fallback=str)}
            return records.of_result(live[0])

        name = self._name("approved" if signal in self.turn.approvals.asked else "tool", call)
        try:
            record = await self.turn.call(name, invoke, once=_ONCE in (tool_def.metadata or {}))
        except StepInDoubt:
            record = {KIND: "failed", "text": IN_DOUBT}
        self.begun = self.begun or not (isinstance(record, dict) and record.get(KIND) == "retry")
        return live[0] if live else records.result_of(record)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        results, asked, self.begun = DeferredToolResults(), list[Meta](), True
        for call in requests.approvals:
            signal, id = self._name("approval", call), call.tool_call_id
            if signal not in self.turn.approvals.asked and await self._has_ended(
                call, self._name("tool", call)
            ):
                results.approvals[id] = True  # which replays its result
            else:
                about = {
                    "call_id": id,
                    "tool": call.tool_name,
                    "arguments": call.args_as_json_str(),
                }
                asked.append({"signal": signal, **about})
        for decision in await self.turn.approvals.decide(asked) if asked else ():
            results.approvals[decision["call_id"]] = self._apply(decision)
        wanted = [
            {"signal": self._name("result", c), "call_id": c.tool_call_id, "tool": c.tool_name}
            for c in requests.calls
        ]
        values = await self.turn.approvals.inputs(wanted) if wanted else []
        results.calls = {c.tool_call_id: v for c, v in zip(requests.calls, values, strict=True)}
        return results

    async def _has_ended(self, call: ToolCallPart, step: str) -> bool:
        try:
            found = await self.turn.recorded(step)
        except StepInDoubt:
            return True
        return bool(found and records.part_of(call, found.result))

    def _apply(self, decision: Meta) -> ToolApproved | ToolDenied:
        if not decision["approved"]:
            return ToolDenied(decision["reason"]) if decision["reason"] else ToolDenied()
        if self.last and "arguments" in decision:
            amend(self.last, decision)
        return ToolApproved(override_args=decision.get("arguments"))

    def _name(self, kind: str, call: ToolCallPart) -> str:
        return call_name(kind, self.count, call.tool_call_id)

    async def on_event(self, ctx: RunContext[Any], *, event: messages.AgentStreamEvent) -> None:
        answer = self.turn.answer
        if self._asking:
            self.turn.calling(self.count, self._asking)
        match event:
            case (
                messages.PartStartEvent(part=messages.TextPart(content=text))
                | messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text))
            ):
                await answer.say(text, (self.count, event.index))
            case (
                messages.PartStartEvent(part=messages.ThinkingPart(content=thought))
                | messages.PartDeltaEvent(
                    delta=messages.ThinkingPartDelta(content_delta=str(thought))
                )
            ):
                await answer.reason(thought)
            case messages.FunctionToolCallEvent(part=call) if self._is_new(call):
                await answer.call(call.tool_call_id, call.tool_name, call.args_as_json_str())
            case messages.FunctionToolResultEvent(part=part):
                if getattr(part, "outcome", None) != "success":
                    answer.failed.add(part.tool_call_id)
                text = _text(part.content)
                await answer.result(part.tool_call_id, text, is_stored=text is part.content)

    def _is_new(self, call: ToolCallPart) -> bool:
        """The event comes again once a call is approved."""
        is_new = (name := self._name("told", call)) not in self._told
        self._told.add(name)
        return is_new


@dataclass
class _Replaying(WrapperToolset[Any]):
    """Stands in for the tools that a deploy has removed, so that their calls replay."""

    steps: Steps

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        removed = await self.steps.needed_tools() - tools.keys()
        stand_ins = [Tool.from_schema(dict, name, NO_TOOL, {"type": "object"}) for name in removed]
        return tools | await FunctionToolset[Any](stand_ins, max_retries=1).get_tools(ctx)


def amend(response: ModelResponse, decision: Meta) -> None:
    """Give a call the arguments with which it was approved."""
    for call in response.tool_calls:
        if call.tool_call_id == decision["call_id"]:
            call.args = decision["arguments"]


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    return json.dumps(
        to_jsonable_python(content, fallback=str, bytes_mode="base64"), ensure_ascii=False
    )
