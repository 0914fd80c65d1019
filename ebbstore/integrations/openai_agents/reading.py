"""Tools with which a model reads the rest of a result that it got as a preview."""

from functools import cache
from typing import Any

from agents import FunctionTool, function_tool
from agents.tool_context import ToolContext

from ebbstore import AsyncStore
from ebbstore.integrations.core.large_results import TOOLS, explain, reach
from ebbstore.integrations.openai_agents.sdk import copy_of
from ebbstore.toolkit import check_name, wrong_type


def output_tools(store: AsyncStore, conversation: str) -> list[FunctionTool]:
    """`read_output` and `search_output`. They reach only the results in this conversation."""
    if not isinstance(store, AsyncStore):
        raise wrong_type("store", "an AsyncStore", store)
    check_name(conversation, "conversation")

    def bound(shared: FunctionTool) -> FunctionTool:
        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            before = reach.set((store, conversation))
            try:
                return await shared.on_invoke_tool(context, arguments)
            finally:
                reach.reset(before)

        return copy_of(shared, on_invoke_tool=invoke)

    return list(map(bound, _tools()))


@cache
def _tools() -> list[FunctionTool]:
    """Made once, since building their schemas would be a tenth of each turn."""
    return [function_tool(each, failure_error_function=lambda _, e: explain(e)) for each in TOOLS]
