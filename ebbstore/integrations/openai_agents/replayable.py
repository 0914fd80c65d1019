"""Copies of a turn's agents, whose models and tools are steps. The originals are shared."""

import copy
import weakref
from typing import Any

import agents
from agents import Agent, FunctionTool, Handoff, Model, RunConfig, RunContextWrapper, Tool
from agents.sandbox import SandboxAgent

from ebbstore import InvalidInput
from ebbstore.integrations.openai_agents.approvals import Approvals
from ebbstore.integrations.openai_agents.guardrails import Guardrails
from ebbstore.integrations.openai_agents.model_steps import (
    RecordedModel,
    RecordedProvider,
    Responses,
)
from ebbstore.integrations.openai_agents.tool_steps import ToolSteps
from ebbstore.toolkit.turn import NO_TOOL

# These run on the provider's side, so their results are a part of the model's response.
_HOSTED = (
    agents.CodeInterpreterTool,
    agents.FileSearchTool,
    agents.ImageGenerationTool,
    agents.ProgrammaticToolCallingTool,
    agents.ToolSearchTool,
    agents.WebSearchTool,
)


class Replayable:
    def __init__(
        self,
        responses: Responses,
        tools: ToolSteps,
        approvals: Approvals,
        guardrails: Guardrails,
        readers: list[FunctionTool],
        is_replay: bool,
    ) -> None:
        self._is_replay = is_replay
        self._approvals, self._guardrails = approvals, guardrails
        self._responses, self._tools, self._readers = responses, tools, readers
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}  # holds both, so ids stay

    def config(self, original: RunConfig) -> RunConfig:
        config = copy.copy(original)
        config.model = self._model(original.model)
        config.model_provider = RecordedProvider(original.model_provider, self._responses)
        return config

    def agent(self, original: Agent[Any]) -> Agent[Any]:
        if known := self._copies.get(id(original)):
            return known[1]
        if isinstance(original, SandboxAgent):
            raise _not_replayable(f"The tools of the SandboxAgent {original.name!r}")
        self._guardrails.include(original)
        agent = copy.copy(original)
        self._copies[id(original)] = self._copies[id(agent)] = original, agent

        async def get_mcp_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
            return [self._tool(tool) for tool in await original.get_mcp_tools(run_context)]

        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
            """A deploy may have removed or disabled a tool whose call is under way or over."""
            tools = await type(agent).get_all_tools(agent, run_context)
            gone = await self._tools.needed_tools() - {tool.name for tool in tools}
            return tools + [self._tool(_removed(name)) for name in sorted(gone)]

        vars(agent)["get_mcp_tools"] = get_mcp_tools
        if self._is_replay:
            vars(agent)["get_all_tools"] = get_all_tools
        agent.model = self._model(original.model)
        agent.tools = [self._tool(tool) for tool in (*original.tools, *self._readers_for(original))]
        agent.handoffs = [
            self._handoff(each) if isinstance(each, Handoff) else self.agent(each)
            for each in original.handoffs
        ]
        return agent

    def _readers_for(self, agent: Agent[Any]) -> list[FunctionTool]:
        """An agent that may get a preview can read the rest, unless any call would end its run."""
        if (
            not (agent.tools or agent.mcp_servers)
            or agent.tool_use_behavior == "stop_on_first_tool"
        ):
            return []
        names = {tool.name for tool in agent.tools}
        return [reader for reader in self._readers if reader.name not in names]

    def _handoff(self, original: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.agent(await original.on_invoke_handoff(context, arguments))

        handoff = copy.copy(original)
        handoff.on_invoke_handoff = invoke
        if isinstance(target := original._agent_ref and original._agent_ref(), Agent):
            handoff._agent_ref = weakref.ref(self.agent(target))
        return handoff

    def _model(self, model: str | Model | None) -> str | Model | None:
        return RecordedModel(model, self._responses) if isinstance(model, Model) else model

    def _tool(self, tool: Tool) -> Tool:
        if isinstance(tool, FunctionTool):
            return self._approvals.bind(self._tools.wrap(tool))
        if isinstance(tool, agents.HostedMCPTool):
            return self._approvals.bind_hosted(tool)
        if isinstance(tool, _HOSTED) or (isinstance(tool, agents.ShellTool) and not tool.executor):
            return tool
        raise _not_replayable(f"The {type(tool).__name__} {tool.name!r}")


def _removed(name: str) -> FunctionTool:
    async def invoke(*_: object) -> None:
        """ToolSteps answers for it."""

    return FunctionTool(name, NO_TOOL, {}, invoke, strict_json_schema=False)


def _not_replayable(what: str) -> InvalidInput:
    return InvalidInput(
        f"{what} would run again after each wait or retry, since run_turn records only function "
        "tools. Call it from a function tool, or give it to an agent that runs as a tool."
    )
