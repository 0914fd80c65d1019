"""Makes each call of a function tool a step."""

import asyncio
import copy
import json
from collections.abc import Callable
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
from ebbstore.integrations.openai_agents.guardrails import Guardrails
from ebbstore.integrations.openai_agents.model_steps import Responses, in_tool
from ebbstore.integrations.openai_agents.steps import Steps, call_name
from ebbstore.integrations.openai_agents.turn_session import WITHHELD_RESULT, TurnSession
from ebbstore.integrations.session_items import Item
from ebbstore.integrations.withheld import held
from ebbstore.toolkit import wrong_type

_ONCE = "_ebbstore_once"
_IN_DOUBT = (
    "This call was interrupted, and may or may not have taken effect. It was not run again. "
    "Do not repeat it before you have checked, or have asked the user."
)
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
    def __init__(
        self,
        steps: Steps,
        session: TurnSession,
        responses: Responses,
        guardrails: Guardrails,
        on_failure: Callable[[str], None],
    ) -> None:
        self._steps, self._session, self._responses = steps, session, responses
        self._guardrails, self._on_failure = guardrails, on_failure
        self._begun: set[str] = set()  # the steps that this attempt has started
        self._recording: set[asyncio.Task[Any]] = set()

    def wrap(self, tool: FunctionTool) -> FunctionTool:
        """The timeout runs inside the step, so that its message is recorded like any result."""
        wrapped = copy.copy(tool)
        wrapped.on_invoke_tool, wrapped.timeout_seconds = _Invoker(self, tool), None
        if before := tool.tool_input_guardrails:
            wrapped.tool_input_guardrails = [self._input_guardrail(each) for each in before]
        if after := tool.tool_output_guardrails:
            wrapped.tool_output_guardrails = [self._output_guardrail(*e) for e in enumerate(after)]
        return wrapped

    async def has_begun(self, call_id: str) -> bool:
        """Whether this call of the current response has a result, is in doubt or has started."""
        if (name := self._name(call_id)) in self._begun:
            return True
        try:
            return self._responses.is_replay and await self._steps.recorded(name) is not None
        except StepInDoubt:
            return True

    async def settle(self) -> None:
        """The SDK does not wait for the calls that it cancels, and these have had their effect."""
        if self._recording:
            await asyncio.wait(self._recording)

    async def call(self, tool: FunctionTool, context: ToolContext[Any], arguments: str) -> Any:
        live: list[tuple[Any, Any]] = []  # the result, and its record
        name, once = self._name(context.tool_call_id), _is_once(tool)
        response = self._responses.said()

        async def invoke() -> Any:
            self._begun.add(name)
            if once:  # beforehand, since after a crash and an abort no handler is left to say it
                await self._session.add_notice(response, _item(tool, context, _IN_DOUBT, True))
            live.append(await _invoke(tool, context, arguments))
            self._recording.add(cast(asyncio.Task[Any], asyncio.current_task()))
            is_held = self._guardrails.holds_results or tool.tool_output_guardrails
            return held(live[0][1]) if is_held else live[0][1]

        try:
            saved = await self._steps.run(name, invoke, once=once)
        except StepInDoubt:
            saved = {"error": _IN_DOUBT}
        except ModelBehaviorError:
            if not once:  # its arguments are at fault, so a retry must not make it again
                self._begun.discard(name)
            raise
        except asyncio.CancelledError:
            if live:
                await self._show(tool, context, response, live[0][1])
            raise
        await self._show(tool, context, response, saved)
        if isinstance(saved, dict) and "error" in saved:
            setattr(context, sdk._DEFAULT_FAILURE_HANDLED_ATTR, True)
            self._on_failure(context.tool_call_id)
        # A guardrail must judge the same thing each time.
        return live[0][0] if live and not tool.tool_output_guardrails else _result(saved)

    def _name(self, call_id: str, kind: str = "tool") -> str:
        return call_name(kind, self._responses.count, call_id)

    async def _show(
        self, tool: FunctionTool, context: ToolContext[Any], response: list[Item], saved: Any
    ) -> None:
        """No result enters the history before its guardrails have passed it."""
        if tool.tool_output_guardrails:
            await self._session.add_notice(response, _item(tool, context, WITHHELD_RESULT, True))
        else:
            is_error = isinstance(saved, dict) and "error" in saved
            item = _item(tool, context, _result(saved), is_error)
            await self._session.add_ahead(response, item, is_error)

    def _input_guardrail(self, guardrail: ToolInputGuardrail[Any]) -> ToolInputGuardrail[Any]:
        """A copy that judges no finished call. Its refusal is recorded as the call's result."""

        async def check(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
            if await self.has_begun(id := data.context.tool_call_id):
                return ToolGuardrailFunctionOutput.allow()
            verdict = await guardrail.run(data)
            if (behavior := verdict.behavior)["type"] == "reject_content":
                self._begun.add(name := self._name(id))
                await self._steps.run(name, lambda: {"error": behavior["message"]})
                self._on_failure(id)
            return verdict

        return replace(guardrail, guardrail_function=check, name=guardrail.get_name())

    def _output_guardrail(
        self, index: int, guardrail: ToolOutputGuardrail[Any]
    ) -> ToolOutputGuardrail[Any]:
        """A copy whose verdict is a step, unless it fails the run."""

        async def check(data: ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
            name = self._name(data.context.tool_call_id, f"verdict-{index}")
            if behavior := await self._steps.recorded(name):
                return ToolGuardrailFunctionOutput(None, behavior)
            verdict = await guardrail.run(data)
            if verdict.behavior["type"] != "raise_exception":
                await self._steps.run(name, lambda: verdict.behavior)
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
