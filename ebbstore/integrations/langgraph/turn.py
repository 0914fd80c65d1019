"""One whole turn of a graph, as a worker's handler. A retry goes on from its last checkpoint."""

import asyncio
import json
from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt

from ebbstore import AsyncAttempt, InvalidInput, Meta
from ebbstore.integrations.core.large_results import reach
from ebbstore.integrations.core.sources import Sources
from ebbstore.integrations.langgraph import tools, untold
from ebbstore.integrations.langgraph.counting import Counting
from ebbstore.integrations.langgraph.saver import EbbSaver
from ebbstore.integrations.langgraph.telling import Telling
from ebbstore.integrations.langgraph.thread import Thread
from ebbstore.toolkit import Stopped, Turn, check_count, wrong_type

# In a checkpoint's metadata: the first try at its turn, and how many follow-ups that has read.
_TURN, _READ = "ebbstore_turn", "ebbstore_read"
_OWN_OPTIONS = "stream_mode", "subgraphs", "durability", "version"
_saver = lru_cache(maxsize=16)(EbbSaver)  # one for each store, since it caches

Graph = Pregel[Any, Any, Any, Any]


async def run_turn(
    attempt: AsyncAttempt,
    graph: Graph,
    *,
    input: Callable[[list[BaseMessage]], Any] | None = None,
    config: RunnableConfig | None = None,
    preview_over: int | None = 32 * 1024,
    keep: timedelta | None = None,
    approval_timeout: timedelta | None = None,
    **options: Any,
) -> Any:
    """Answer the attempt's submission, and return the graph's last state.

    `input` makes the graph's input of the new messages, by default `{"messages": messages}`.
    The thread is the conversation, saved by the graph's own EbbSaver or else by the store's.
    Other options go to `astream`.
    """
    turn = Turn(attempt, keep=keep, approval_timeout=approval_timeout)
    if not isinstance(graph, Pregel):
        raise wrong_type("graph", "a compiled graph", graph)
    if input is not None and not callable(input):
        raise wrong_type("input", "a function of the new messages", input)
    if config is not None and not isinstance(config, dict):
        raise wrong_type("config", "a RunnableConfig", config)
    for name in options.keys() & _OWN_OPTIONS:
        raise InvalidInput(f"run_turn streams and saves the run itself, so it takes no {name}.")
    for name in "interrupt_before", "interrupt_after":
        if options.get(name) or getattr(graph, f"{name}_nodes", None):
            raise InvalidInput(f"run_turn cannot wait at {name}. Call `interrupt` in the node.")
    over = None if preview_over is None else check_count(preview_over, "preview_over")
    if not isinstance(saver := graph.checkpointer or _saver(turn.store, keep=turn.keep), EbbSaver):
        raise InvalidInput("run_turn needs a graph with an EbbSaver, or with no checkpointer.")
    await turn.begin()
    steps = tools.ToolSteps(turn, saver.serde, over if tools.prepare(graph) else None)
    graph = graph if graph.checkpointer else graph.copy({"checkpointer": saver})
    config = merge_configs(config, {"callbacks": [Counting(turn)]})
    run = _Run(turn, graph, saver, steps, config, options)
    token = tools.current.set(steps)
    reached = reach.set((turn.store, attempt.submission.conversation))
    try:
        with run.sources.current(), turn.current():
            state = await run.answer(input or (lambda messages: {"messages": messages}))
    except BaseException:
        await turn.settle()
        raise
    finally:
        tools.current.reset(token)
        reach.reset(reached)
    await turn.answer.end()
    return state


class _Run:
    def __init__(
        self,
        turn: Turn,
        graph: Graph,
        saver: EbbSaver,
        steps: tools.ToolSteps,
        config: RunnableConfig,
        options: dict[str, Any],
    ) -> None:
        self._turn, self._graph, self._saver, self._steps = turn, graph, saver, steps
        self._config, self._options = config, options
        self.sources, self._telling = Sources(), Telling(turn)
        self._read = 0
        self._state: Any = None

    @property
    def config(self) -> Any:
        configurable = {**self._config.get("configurable", {}), "thread_id": self._turn.thread}
        marks = {_TURN: self._turn.tries[-1].id, _READ: self._read}
        metadata = {**self._config.get("metadata", {}), **marks}
        return {**self._config, "configurable": configurable, "metadata": metadata}

    async def answer(self, make: Callable[[list[BaseMessage]], Any]) -> Any:
        turn, attempt = self._turn, self._turn.attempt
        stopped, stored, is_foreign = await self._saver._threads.use(turn.thread, self._stopped)
        may_be_cut = bool(stopped) or is_foreign
        new: list[BaseMessage] = []
        found: Any = (
            await self._graph.aget_state(self.config) if turn.is_replay or may_be_cut else None
        )
        if found and found.metadata and found.metadata.get(_TURN) == turn.tries[-1].id:
            self._read, self._state = found.metadata[_READ], found.values
            await self._go_on(found.interrupts)
        else:
            new = [await untold.question(turn.store, attempt.submission, self.sources)]
            if found and may_be_cut:
                # At its checkpoint, since a new input drops the writes that came after that.
                saved = (
                    await self._graph.aget_state(self._at(found.config))
                    if found.metadata
                    else found
                )
                state = saved.values.get("messages", []) if isinstance(saved.values, dict) else []
                serde = self._saver.serde
                new[:0] = await untold.messages(
                    turn.store, stopped, stored, state, serde, self.sources
                )
        while new or self._read < len(attempt.joined):
            for each in attempt.joined[self._read :]:
                new.append(await untold.question(turn.store, each, self.sources))
                self._read += 1
            await self._run(make(new))
            new = []
        return self._state

    def _at(self, place: RunnableConfig) -> Any:
        return self.config | {"configurable": self.config["configurable"] | place["configurable"]}

    async def _stopped(self, thread: Thread) -> tuple[list[Stopped], dict[str, str | None], bool]:
        """Also whether no turn wrote the thread's end, as after an import."""
        self._turn.require_thread(thread)
        stopped = await self._turn.stopped_before(thread)
        stored = {
            each.submission.id: thread.id_of_copy(each.submission.id)
            for each in stopped
            if each.is_in(thread)
        }
        return stopped, stored, any(not entry.submission for entry in thread.entries[-1:])

    async def _go_on(self, interrupts: tuple[Interrupt, ...]) -> None:
        """After a wait or a retry."""
        approvals, answer = self._turn.approvals, self._turn.answer
        self._steps.asking = {
            k: v for k, v in approvals.asked.items() if k not in approvals.decided
        }
        waits = [*self._steps.asking] or [
            each["signal"] for each in await self._requests(interrupts)
        ]
        answer.resume(is_waiting=bool(answer.bookmark and {*waits} & {*answer.bookmark["asked"]}))
        await self._telling.state(self._state)
        await self._run(await self._answers(interrupts))

    async def _run(self, input: Any) -> None:
        """To the graph's end, through all of its interrupts."""
        while True:
            interrupts = await self._stream(input)
            if not (interrupts or self._steps.asking):
                return
            input = await self._answers(interrupts)

    async def _stream(self, input: Any) -> tuple[Interrupt, ...]:
        interrupts: dict[str, Interrupt] = {}
        self._steps.repeats.clear()
        events = self._graph.astream(
            input,
            self.config,
            stream_mode=["messages", "values"],
            subgraphs=True,
            durability="sync",
            **self._options,
        )
        try:
            async for place, mode, data in events:
                if mode == "messages":
                    await self._telling.message(data[0])
                elif not place:
                    raised = data.get("__interrupt__", ()) if isinstance(data, dict) else ()
                    interrupts |= {each.id: each for each in raised}
                    if not raised:
                        await self._telling.state(data)
                        self._state = data
            # A ToolNode does not wait for its other calls once one has interrupted it.
            while self._steps.running:
                await asyncio.wait(self._steps.running)
        finally:
            await events.aclose()  # type: ignore[attr-defined]
        return tuple(interrupts.values())

    async def _answers(self, interrupts: tuple[Interrupt, ...]) -> Command[Any] | None:
        """The input with which the graph goes on. Approvals come first, and then its own waits."""
        approvals, telling = self._turn.approvals, self._telling
        if asking := self._steps.asking:
            self._steps.asking = {}
            telling.mark(signals := [*asking])
            await approvals.decide([*asking.values()], name=f"decisions:{min(signals)}")
            telling.note_decided(signals)
        elif requests := await self._requests(interrupts):
            telling.mark([each["signal"] for each in requests])
            values = await approvals.inputs(requests)
            return Command(resume={r["id"]: v for r, v in zip(requests, values, strict=True)})
        return Command(update={"messages": amended}) if (amended := self._amended()) else None

    async def _requests(self, interrupts: tuple[Interrupt, ...]) -> list[Meta]:
        if not (own := [each for each in interrupts if each.id != tools.ASKING]):
            return []
        given = await self._saver._threads.use(
            self._turn.thread, lambda t: t.resumes(self._saver.serde)
        )
        return [
            {
                "signal": f"interrupt:{each.id}:{given.get(each.id, 0)}",
                "id": each.id,
                "value": json.loads(json.dumps(each.value, default=str)),
            }
            for each in own
        ]

    def _amended(self) -> list[AIMessage]:
        """The last message that has calls, if an approval has changed the arguments of any."""
        messages: Any = self._state.get("messages", []) if isinstance(self._state, dict) else []
        last = next((each for each in reversed(messages) if isinstance(each, AIMessage)), None)
        changed = {d["call_id"]: d.get("arguments") for d in self._turn.approvals.decided.values()}
        if not last or not last.tool_calls:
            return []
        calls = [
            c if changed.get(c["id"]) is None else c | {"args": changed[c["id"]]}
            for c in last.tool_calls
        ]
        return [last.model_copy(update={"tool_calls": calls})] if calls != last.tool_calls else []
