"""Puts the SDK's interruptions to the turn's approvals."""

import copy
import inspect
from typing import Any

from agents import (
    FunctionTool,
    HostedMCPTool,
    MCPToolApprovalRequest,
    RunContextWrapper,
    RunState,
    ToolApprovalItem,
)

from ebbstore import Conflict
from ebbstore.integrations.core.session_items import Item, describe, fields_of
from ebbstore.integrations.openai_agents.model_steps import Responses
from ebbstore.integrations.openai_agents.tool_steps import ToolSteps
from ebbstore.toolkit.turn import Turn, call_name


class Approvals:
    """A call that was asked about gets its recorded answer, whatever its tool's rule says now."""

    def __init__(self, turn: Turn, responses: Responses, tools: ToolSteps) -> None:
        self._turn, self._responses, self._tools = turn, responses, tools
        self._asked = turn.approvals.asked
        self._asked_servers: set[str] = set()  # the hosted MCP servers among those
        self._decided: set[str] = set()

    async def begin(self) -> None:
        for signal, request in self._asked.items():
            saved = await self._responses.recorded(int(signal.split(":")[1]))
            for item in saved["response"]["output"] if saved else ():
                if item["type"] == "mcp_approval_request" and item["id"] == request["call_id"]:
                    self._asked_servers.add(item["server_label"])

    async def has_begun(self, call_id: str) -> bool:
        """Whether this call of the current response was asked about, or has got further."""
        return self._name(call_id) in self._asked or await self._tools.has_begun(call_id)

    def bind(self, tool: FunctionTool) -> FunctionTool:
        """Change the copy of a tool, so that its rule judges only calls that are new."""
        rule = tool.needs_approval

        async def needs_approval(context: RunContextWrapper[Any], arguments: Item, id: str) -> bool:
            if self._name(id) in self._asked:
                return True
            if not callable(rule) or await self._tools.has_begun(id):
                return False
            return bool(await _awaited(rule(context, arguments, id)))

        if callable(rule) or (
            rule is False and tool.name in [each["tool"] for each in self._asked.values()]
        ):
            tool.needs_approval = needs_approval
        return tool

    def bind_hosted(self, original: HostedMCPTool) -> HostedMCPTool:
        """A copy whose callback is a step, or that has none if a person has been asked."""
        tool, callback = copy.copy(original), original.on_approval_request

        async def decide(request: MCPToolApprovalRequest) -> Any:
            assert callback
            name = self._name(request.data.id, "callback")
            return await self._turn.run(name, lambda: _awaited(callback(request)))

        is_manual = not callback or tool.tool_config["server_label"] in self._asked_servers
        tool.on_approval_request = None if is_manual else decide
        return tool

    async def decide(self, state: RunState[Any]) -> None:
        """Approve or reject each call that the run waits on."""
        waiting: dict[str, ToolApprovalItem] = {}
        requests = []
        for item in state.get_interruptions():
            call = describe(item.raw_item)
            signal = self._name(id := call["call_id"])
            if signal in self._decided:
                raise Conflict(f"The run asks again about call {id!r}, which has been decided.")
            self._decided.add(signal)
            if signal not in self._asked and await self._tools.has_begun(id):
                state.approve(item)  # which replays its result
            elif given := await self._turn.result(self._name(id, "callback")):
                _apply(state, item, given["approve"], given.get("reason"))
            else:
                waiting[signal] = item
                requests.append({"signal": signal, **call})
        if not requests:
            return
        for decision in await self._turn.approvals.decide(requests, replays=True):
            if decided := waiting.get(decision["signal"]):
                approved = decision["approved"] or await self._tools.has_begun(decision["call_id"])
                if (
                    "arguments" in decision
                    and fields_of(decided.raw_item)["type"] != "function_call"
                ):
                    _apply(state, decided, False, "The arguments of this call cannot be changed.")
                else:
                    _apply(state, decided, approved, decision["reason"])

    def _name(self, call_id: str, kind: str = "approval") -> str:
        return call_name(kind, self._responses.count, call_id)


def _apply(
    state: RunState[Any], item: ToolApprovalItem, approved: bool, reason: str | None
) -> None:
    if approved:
        state.approve(item)
    else:
        state.reject(item, rejection_message=reason)


async def _awaited(result: object) -> Any:
    return await result if inspect.isawaitable(result) else result
