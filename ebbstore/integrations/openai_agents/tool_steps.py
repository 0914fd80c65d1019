"""Makes each call of a function tool a step."""

import asyncio
import copy
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    ItemHelpers,
    ModelBehaviorError,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
    ToolOutputGuardrail,
    ToolOutputGuardrailData,
    UserError,
)
from agents import tool as sdk
from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
from agents.run_internal.items import function_tool_error_output
from agents.tool_context import ToolContext

from ebbstore import InvalidInput, StepInDoubt
from ebbstore.integrations.core.session_items import Item, call_made
from ebbstore.integrations.openai_agents.model_steps import Responses, in_tool
from ebbstore.integrations.openai_agents.sdk import copy_of
from ebbstore.integrations.openai_agents.stand_ins import WITHHELD_RESULT
from ebbstore.integrations.openai_agents.turn_session import TurnSession
from ebbstore.toolkit import wrong_type
from ebbstore.toolkit.stopped import IN_DOUBT
from ebbstore.toolkit.turn import NO_TOOL, Turn, call_name

_ONCE = "_ebbstore_once"
_SMALL = 4096


def at_most_once(tool: FunctionTool) -> FunctionTool:
    """A copy of the tool, of which `run_turn` never starts a call a second time."""
    if not isinstance(tool, FunctionTool):
        raise wrong_type("tool", "a FunctionTool, as @function_tool makes", tool)
    marked = copy.copy(tool)
    setattr(marked, _ONCE, True)
    return marked


def _is_once(tool: FunctionTool) -> bool:
    """An agent that runs as a tool is one step, so any marked tool in its reach marks it."""
    left: list[object] = [tool]
    seen = set()
    while left:
        if getattr(each := left.pop(), _ONCE, False):
            return True
        if isinstance(each, FunctionTool):
            left.append(each._agent_instance)
        elif isinstance(each, Handoff):
            left.append(each._agent_ref and each._agent_ref())
        elif isinstance(each, Agent) and id(each) not in seen:
            seen.add(id(each))
            left += [*each.tools, *each.handoffs]
    return False


class ToolSteps:
    def __init__(self, turn: Turn, session: TurnSession, responses: Responses) -> None:
        self._turn, self._session, self._responses = turn, session, responses
        self._begun: set[str] = set()  # the steps that this attempt has started
        self._recording: set[asyncio.Task[Any]] = set()

    def wrap(self, tool: FunctionTool) -> FunctionTool:
        """The timeout runs inside the step, so that its message is recorded like any result."""
        wrapped = copy_of(tool, on_invoke_tool=_Invoker(self, tool), timeout_seconds=None)
        if before := tool.tool_input_guardrails:
            wrapped.tool_input_guardrails = [self._input_guardrail(each) for each in before]
        if after := tool.tool_output_guardrails:
            wrapped.tool_output_guardrails = [self._output_guardrail(*e) for e in enumerate(after)]
        return wrapped

    async def has_begun(self, call_id: str) -> bool:
        """Whether this call of the current response has a result, is in doubt or has started."""
        return (name := self._name(call_id)) in self._begun or await self._turn.has_begun(name)

    async def needed_tools(self) -> set[str]:
        """The names of those whose calls a replay of the next or this response must come to."""
        number, saved = await self._responses.next_recorded()
        following = saved["response"]["output"] if saved else []
        responses = (self._responses.count, self._responses.last or []), (number, following)
        return {
            made.tool
            for at, items in responses
            for made in filter(None, map(call_made, items))
            if await self._turn.has_taken_up(at, made.id)
        }

    async def settle(self) -> None:
        """The SDK does not wait for the calls that it cancels, and these have had their effect."""
        if self._recording:
            await asyncio.wait(self._recording)

    async def call(self, tool: FunctionTool, context: ToolContext[Any], arguments: str) -> Any:
        name, once = self._name(context.tool_call_id), _is_once(tool)
        live = None  # the result, and its record
        try:
            async with self._turn.step(name, once=once):
                if found := await self._turn.recorded(name):
                    saved = found.entries[0].value if found.entries else found.result
                else:
                    self._begun.add(name)
                    if once:  # beforehand, since after a crash nobody may be left to say it
                        doubt = _item(tool, context, IN_DOUBT, True)
                        await self._session.add_notice(doubt, starts=name)
                    _, saved = live = await _invoke(tool, context, arguments)
                    self._recording.add(cast(asyncio.Task[Any], asyncio.current_task()))
                    await self._show(tool, context, saved, step=name, result=saved)
        except StepInDoubt:
            saved = {"error": IN_DOUBT}
        except ModelBehaviorError:
            if not once:  # its arguments are at fault, so a retry must not make it again
                self._begun.discard(name)
            raise
        if not live:
            await self._show(tool, context, saved)
        if isinstance(saved, dict) and "error" in saved:
            setattr(context, sdk._DEFAULT_FAILURE_HANDLED_ATTR, True)
            self._turn.answer.failed.add(context.tool_call_id)
        # A guardrail must judge the same thing each time.
        return live[0] if live and not tool.tool_output_guardrails else _result(saved)

    def _name(self, call_id: str, kind: str = "tool") -> str:
        return call_name(kind, self._responses.count, call_id)

    async def _show(
        self, tool: FunctionTool, context: ToolContext[Any], saved: Any, **record: Any
    ) -> None:
        """No result enters the history before its guardrails have passed it."""
        if tool.tool_output_guardrails:
            record |= {"withheld": True} if record else {}
            await self._session.add_notice(_item(tool, context, WITHHELD_RESULT, True), **record)
        else:
            is_error = isinstance(saved, dict) and "error" in saved
            item = _item(tool, context, _result(saved), is_error)
            await self._session.add_result(item, is_error, **record)

    def _input_guardrail(self, guardrail: ToolInputGuardrail[Any]) -> ToolInputGuardrail[Any]:
        """A copy that judges no finished call. Its refusal is recorded as the call's result."""

        async def check(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
            if await self.has_begun(id := data.context.tool_call_id):
                return ToolGuardrailFunctionOutput.allow()
            verdict = await guardrail.run(data)
            if (behavior := verdict.behavior)["type"] == "reject_content":
                self._begun.add(name := self._name(id))
                await self._turn.note(name, {"error": behavior["message"]})
                self._turn.answer.failed.add(id)
            return verdict

        return replace(guardrail, guardrail_function=check, name=guardrail.get_name())

    def _output_guardrail(
        self, index: int, guardrail: ToolOutputGuardrail[Any]
    ) -> ToolOutputGuardrail[Any]:
        """A copy whose verdict is a step, unless it fails the run."""

        async def check(data: ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
            name = self._name(data.context.tool_call_id, f"verdict-{index}")
            if behavior := await self._turn.result(name):
                return ToolGuardrailFunctionOutput(None, behavior)
            verdict = await guardrail.run(data)
            if verdict.behavior["type"] != "raise_exception":
                await self._turn.note(name, verdict.behavior)
            return verdict

        return replace(guardrail, guardrail_function=check, name=guardrail.get_name())


class _Invoker(sdk._FailureHandlingFunctionToolInvoker):
    """The SDK validates arguments for a `needs_approval` function only through this class."""

    def __init__(self, steps: ToolSteps, tool: FunctionTool) -> None:
        self._steps, self._tool = steps, tool
        # Without a rule of the tool's own, arguments that it cannot inspect are no reason to ask.
        inspected = tool.on_invoke_tool if callable(tool.needs_approval) else None
        self._invoke_tool_impl = getattr(inspected, "_invoke_tool_impl", self)

    def __agents_bind_function_tool__(self, function_tool: FunctionTool) -> "_Invoker":
        return self

    async def __call__(self, ctx: ToolContext[Any], input: str) -> Any:
        return await self._steps.call(self._tool, ctx, input)


async def _invoke(tool: FunctionTool, context: ToolContext[Any], arguments: str) -> tuple[Any, Any]:
    if tool.description == NO_TOOL:
        return NO_TOOL, {"error": NO_TOOL}
    token = in_tool.set(True)
    try:
        ended = await sdk._invoke_function_tool_with_metadata(
            function_tool=tool, context=context, arguments=arguments
        )
    finally:
        in_tool.reset(token)
    assert context.tool_call
    scope = get_agent_tool_state_scope(context)
    if (nested := peek_agent_tool_run_result(context.tool_call, scope_id=scope)) and (
        nested.interruptions
    ):
        raise InvalidInput(
            f"run_turn cannot wait for an approval inside {tool.name!r}, an agent that runs as a "
            "tool. Give needs_approval to as_tool, or hand off to that agent."
        )
    if ended.is_sdk_generated_error:
        return ended.output, {"error": ended.output}
    return ended.output, _record(tool, context, ended.output)


def _record(tool: FunctionTool, context: ToolContext[Any], result: Any) -> Any:
    """What the model reads, so that the step and the history share one value if it is large."""
    if not isinstance(result, str):
        with suppress(TypeError, ValueError, RecursionError):
            text = json.dumps(result)
            is_wanted = len(text) <= _SMALL or tool.tool_output_guardrails
            if is_wanted and repr(json.loads(text)) == repr(result):
                return {"json": result}
    with suppress(UserError):  # the SDK raises it again, after the call is on record
        return _item(tool, context, result, False)["output"]
    return str(result)


def _result(saved: Any) -> Any:
    if isinstance(saved, dict):
        return saved["error"] if "error" in saved else saved["json"]
    if isinstance(saved, list):
        return [part | {"type": part["type"].removeprefix("input_")} for part in saved]
    return saved


def _item(tool: FunctionTool, context: ToolContext[Any], result: Any, is_error: bool) -> Item:
    call, schema, adapter = context.tool_call, tool.output_json_schema, tool._output_type_adapter
    assert call
    if is_error:
        result = function_tool_error_output(call, result, output_json_schema=schema)
        schema = adapter = None
    item = ItemHelpers.tool_call_output_item(
        call, result, output_json_schema=schema, output_type_adapter=adapter
    )
    return cast(Item, item)
