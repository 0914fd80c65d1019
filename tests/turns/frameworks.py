"""One agent in each framework, with its real model class. Each gives a worker's handler."""

from functools import partial
from typing import NamedTuple

import agents
import httpx
import pydantic_ai
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from ebbstore.integrations import langgraph as for_langgraph
from ebbstore.integrations import openai_agents as for_agents
from ebbstore.integrations import pydantic_ai as for_pydantic


class Tool(NamedTuple):
    function: object
    once: bool = False
    asks: bool = False


def _http():
    return httpx.AsyncClient(trust_env=False, verify=False)  # it speaks no TLS, and loads no roots


def _client(url):
    return AsyncOpenAI(api_key="none", base_url=url, max_retries=0, http_client=_http())


def openai_agents(url, tools=(), **options):
    def make(tool):
        made = agents.function_tool(tool.function, needs_approval=tool.asks)
        return for_agents.at_most_once(made) if tool.once else made

    model = agents.OpenAIChatCompletionsModel("mock", _client(url))
    agent = agents.Agent(name="bot", model=model, tools=list(map(make, tools)))
    return partial(
        for_agents.run_turn, agent=agent, run_config={"tracing_disabled": True}, **options
    )


def pydantic(url, tools=(), **options):
    def make(tool):
        made = pydantic_ai.Tool(tool.function, requires_approval=tool.asks)
        return for_pydantic.at_most_once(made) if tool.once else made

    model = OpenAIChatModel("mock", provider=OpenAIProvider(openai_client=_client(url)))
    agent = pydantic_ai.Agent(model, tools=list(map(make, tools)))
    return partial(for_pydantic.run_turn, agent=agent, **options)


def langgraph(url, tools=(), **options):
    def make(tool):
        made = StructuredTool.from_function(coroutine=tool.function, description="A tool.")
        made = for_langgraph.needs_approval(made) if tool.asks else made
        return for_langgraph.at_most_once(made) if tool.once else made

    client, made = _client(url), [*map(make, tools), *for_langgraph.output_tools()]
    clients = {
        "async_client": client.chat.completions,
        "root_async_client": client,
        "client": client,
    }
    model = ChatOpenAI(model="mock", api_key="none", stream_usage=True, **clients).bind_tools(made)

    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node(ToolNode(made))
    graph.add_edge(START, "think").add_edge("tools", "think")
    graph.add_conditional_edges("think", tools_condition)
    return partial(for_langgraph.run_turn, graph=graph.compile(), **options)


FRAMEWORKS = [openai_agents, pydantic, langgraph]
