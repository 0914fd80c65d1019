"""Makes each call of a tool a step. A node that starts again then repeats none that has ended."""

import asyncio
import base64
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from hashlib import sha256
from typing import Any, cast

from langchain_core.messages import ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Interrupt

from ebbstore import InvalidInput, Meta, StepInDoubt
from ebbstore.integrations.core import large_results
from ebbstore.toolkit import Turn, wrong_type
from ebbstore.toolkit.stopped import IN_DOUBT
from ebbstore.toolkit.turn import call_name

ASKING = "ebbstore-approval"  # the id of the interrupt that a call raises until it is decided
_ONCE, _ASKS = "ebbstore_once", "ebbstore_needs_approval"
_OUTSIDE = "The tool {!r} needs approval, which only ebbstore's run_turn asks for."

current: ContextVar["ToolSteps | None"] = ContextVar("ebbstore tools", default=None)
_in_tool: ContextVar[bool] = ContextVar("ebbstore tool call", default=False)


def at_most_once(tool: BaseTool) -> BaseTool:
    """A copy of the tool, of which `run_turn` never starts a call a second time."""
    return _durable(tool, _ONCE)


def needs_approval(tool: BaseTool) -> BaseTool:
    """A copy of the tool, each of whose calls waits until `run_turn` has an approval for it."""
    return _durable(tool, _ASKS)


def output_tools() -> list[BaseTool]:
    """`read_output` and `search_output`. They reach only the results of the turn's conversation."""
    return [
        StructuredTool.from_function(coroutine=each, parse_docstring=True)
        for each in large_results.TOOLS
    ]


def _durable(tool: BaseTool, *marks: str) -> BaseTool:
    if not isinstance(tool, BaseTool):
        raise wrong_type("tool", "a BaseTool, as @tool makes", tool)
    made = tool.model_copy(update={"metadata": (tool.metadata or {}) | dict.fromkeys(marks, True)})
    if not isinstance(tool, _Durable):
        object.__setattr__(made, "__class__", _durable_type(type(tool)))
    return made


class _Durable:
    """Outside a turn, such a tool is as it was."""

    __slots__ = ()

    async def arun(self: Any, tool_input: Any, *args: Any, **options: Any) -> Any:
        run = super().arun  # type: ignore[misc]
        if not (steps := self._steps()):
            return await run(tool_input, *args, **options)
        return await steps.call(self, tool_input, options, lambda i, o: run(i, *args, **o))

    def run(self: Any, tool_input: Any, *args: Any, **options: Any) -> Any:
        if not (steps := self._steps()):
            return super().run(tool_input, *args, **options)  # type: ignore[misc]
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is steps.loop:
                raise InvalidInput(f"In an async node, call the tool {self.name!r} with ainvoke.")
        work = self.arun(tool_input, *args, **options)
        return asyncio.run_coroutine_threadsafe(work, steps.loop).result()

    def _steps(self: Any) -> "ToolSteps | None":
        """A tool that another tool calls is a part of that one's step, unless it is marked."""
        marks = {_ONCE, _ASKS} & (self.metadata or {}).keys()
        if (steps := current.get()) is None and _ASKS in marks:
            raise InvalidInput(_OUTSIDE.format(self.name))
        return steps if marks or not _in_tool.get() else None


@cache
def _durable_type(kind: type) -> type:
    return type(kind.__name__, (_Durable, kind), {"__module__": kind.__module__})


def prepare(graph: Pregel[Any, Any, Any, Any]) -> bool:
    """Make its ToolNodes' tools durable, in place. Says whether the readers are among them."""
    names = set[str]()
    for node in _tool_nodes(graph):
        for name, tool in (tools := node.tools_by_name).items():
            names.add(name)
            if not isinstance(tool, _Durable):
                tools[name] = _durable(tool)
    return names.issuperset(large_results.READERS)


def _tool_nodes(graph: Any) -> Iterator[ToolNode]:
    for node in getattr(graph, "nodes", {}).values():
        if isinstance(node.bound, ToolNode):
            yield node.bound
        for inner in node.subgraphs:
            yield from _tool_nodes(inner)


class ToolSteps:
    """`asking` are the requests for approval that calls have made, and that are not decided."""

    def __init__(self, turn: Turn, serde: SerializerProtocol, preview_over: int | None) -> None:
        self.turn, self.loop = turn, asyncio.get_running_loop()
        self._serde, self._over = serde, preview_over
        self.asking: dict[str, Meta] = {}
        self.running: set[asyncio.Task[Any]] = set()
        self.repeats = Counter[str]()  # of calls with no id, in this run of the graph

    async def call(self, tool: BaseTool, given: Any, options: dict[str, Any], run: Any) -> Any:
        arguments = _visible(tool, given)
        place, id = self._place(tool, arguments, options)
        signal, name = call_name("approval", place, id), call_name("tool", place, id)
        marks, approvals = tool.metadata or {}, self.turn.approvals
        if signal in approvals.asked or (_ASKS in marks and not await self.turn.has_begun(name)):
            if not (decision := approvals.decided.get(signal)):
                about = {"call_id": id, "tool": tool.name, "arguments": _json(arguments)}
                self.asking[signal] = {"signal": signal, **about}
                raise GraphInterrupt([Interrupt(self.asking[signal], ASKING)])
            if not decision["approved"]:
                return _failure(tool, options, decision["reason"] or "The call was not approved.")
            if "arguments" in decision and isinstance(given, dict):
                injected = {k: v for k, v in given.items() if k not in arguments}
                given = _visible(tool, decision["arguments"]) | injected
        live = []

        async def invoke() -> object:
            token = _in_tool.set(True)  # and a model that it calls is no part of the answer
            config = options.get("config") or {}
            quiet = {**config, "tags": [*config.get("tags", ()), TAG_NOSTREAM]}
            try:
                live.append(await run(given, options | {"config": quiet}))
            finally:
                _in_tool.reset(token)
            return self._record(live[0])

        self.running.add(task := cast(asyncio.Task[Any], asyncio.current_task()))
        try:
            record = await self.turn.call(name, invoke, once=_ONCE in marks)
        except StepInDoubt:
            return _failure(tool, options, IN_DOUBT)
        finally:
            self.running.discard(task)
        result = live[0] if live else result_of(record, self._serde, tool.name, id)
        if isinstance(record, str):
            result.content = large_results.previewed(record, tool.name, self._over)
        return result

    def _place(self, tool: BaseTool, arguments: object, options: dict[str, Any]) -> tuple[str, str]:
        """The call's task, which is the same when its node starts again, and its id."""
        task = ensure_config(options.get("config"))["metadata"].get("langgraph_checkpoint_ns", "")
        if not (id := options.get("tool_call_id")):
            id = f"{tool.name}-{_digest(_json(arguments))}"
            self.repeats[task + id] += 1
            id = f"{id}-{self.repeats[task + id]}"
        return _digest(task), id

    def _record(self, result: Any) -> object:
        """A plain result is its text, so that the step and the history share one value."""
        if type(result) is ToolMessage and isinstance(text := result.content, str):
            plain = ToolMessage(text, name=result.name, tool_call_id=result.tool_call_id)
            if result == plain:
                return text
        kind, data = self._serde.dumps_typed(result)
        return [kind, base64.b64encode(data).decode()]


def result_of(record: Any, serde: SerializerProtocol, tool: str, id: str) -> Any:
    if isinstance(record, str):
        return ToolMessage(record, name=tool, tool_call_id=id)
    return serde.loads_typed((record[0], base64.b64decode(record[1])))


def _failure(tool: BaseTool, options: dict[str, Any], text: str) -> object:
    id = options.get("tool_call_id")
    return ToolMessage(text, name=tool.name, tool_call_id=id, status="error") if id else text


def _visible(tool: BaseTool, given: Any) -> Any:
    """The arguments without those that the graph injects, which no model or approval may set."""
    if not isinstance(given, dict) or isinstance(schema := tool.tool_call_schema, dict):
        return given
    known: Any = getattr(schema, "model_fields", None) or tool.args
    return {name: value for name, value in given.items() if name in known}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _digest(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
