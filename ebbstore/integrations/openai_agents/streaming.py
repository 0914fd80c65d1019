"""Writes a run's events to the attempt's streams."""

from collections import Counter
from contextlib import suppress
from typing import Any

from agents import StreamEvent

from ebbstore import AsyncAttempt, AsyncStreamWriter, Stream, StreamExpired
from ebbstore.integrations.openai_agents import results
from ebbstore.integrations.openai_agents.guardrails import Guardrails
from ebbstore.integrations.openai_agents.rebuilding import describe, fields_of, text_of
from ebbstore.integrations.openai_agents.steps import Steps
from ebbstore.integrations.withheld import GUARDED

_PIECE = 8192
_TEXT = ("response.output_text.delta", "response.refusal.delta")
_REASONING = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class EventStreamer:
    """A round is the part of a turn between two approvals.

    Clients keep what was streamed before the last wait, so a replay is silent for those rounds.
    A tool's own wait ends a stream within a round, and then the replay skips what that holds.

    What an output guardrail has yet to pass is withheld, in every round, until `release`.
    """

    def __init__(self, attempt: AsyncAttempt, steps: Steps, guardrails: Guardrails) -> None:
        self._attempt, self._steps, self._guardrails = attempt, steps, guardrails
        self.round = 0
        self._last_kept = -1
        self._last_whole = -1  # the last round that was kept with nothing withheld
        self._withheld: list[tuple[str, Any]] = []
        self._writer: AsyncStreamWriter | None = None
        self._has_text = False
        self._message: object = None  # the one whose text came last
        self._responses = 0
        self._streamed: set[str] = set()  # the types of this response's deltas
        self._held = Counter[object]()  # characters by type, and other chunks by type and call
        self._tools: dict[str, str] = {}  # by call
        self.failed: set[str] = set()  # the calls whose next result is an error

    async def begin(self) -> set[str]:
        """Returns the ids of the streams that clients keep."""
        kept, id = set(), self._attempt.submission.stream_id
        while id:
            kept.add(id)
            stream = await self._attempt.store.streams.get(id)
            note = None if self._last_whole >= 0 else await self._steps.recorded(f"stream:{id}")
            if isinstance(note, dict):
                self._last_kept = max(self._last_kept, note["withheld_in"])
            elif note is not None:
                self._last_kept, self._last_whole = max(self._last_kept, note), note
            elif self._last_kept < 0:
                await self._count(stream)
            id = stream.follows
        return kept

    async def _count(self, stream: Stream) -> None:
        """Only text outlives the chunks, so the others are sent again once those have expired."""
        store = self._attempt.store
        if stream.message and isinstance(text := await store.values.read(stream.message), str):
            self._held["text"] += len(text)
        with suppress(StreamExpired):
            async for chunk in store.streams.read(stream.id):
                if chunk.type != "text":
                    key, size = _measure(chunk.type, chunk.data)
                    self._held[key] += size

    async def add(self, event: StreamEvent) -> None:
        if event.type == "raw_response_event":
            await self._model_event(event.data)
        elif event.type == "agent_updated_stream_event":
            return
        elif event.name in ("tool_called", "handoff_requested"):
            call = describe(event.item.raw_item)
            self._tools[call["call_id"]] = call["tool"]
            await self.emit("tool_call", call)
        elif event.name in ("tool_output", "handoff_occured"):
            await self.emit("tool_result", self._result(event.item.raw_item))

    async def emit(self, type: str, data: Any) -> None:
        if type == "approval" and not data["approved"]:
            self.failed.add(data["call_id"])
        is_said = self._guardrails.holds_text and type in ("text", "reasoning")
        if not (is_said or (self._guardrails.holds_results and type == "tool_result")):
            await self._send(type, data)
        elif self.round > self._last_whole:
            self._withheld.append((type, data))

    async def release(self) -> None:
        """Send what was withheld, now that the answer has passed."""
        withheld, self._withheld = self._withheld, []
        for each in withheld:
            await self._send(*each)

    async def _send(self, type: str, data: Any) -> None:
        if self.round <= self._last_kept:
            return
        key, size = _measure(type, data)
        if held := min(self._held[key], size):
            self._held[key] -= held
        if held < size:
            meta = {GUARDED: True} if self._guardrails.holds_text else None
            self._writer = self._writer or await self._attempt.stream(meta=meta)
            await self._writer.emit(type, data[held:] if held else data)

    def _result(self, item: Any) -> dict[str, Any]:
        """A call that failed or was refused must not look as if it had worked."""
        id = describe(item)["call_id"]
        output = fields_of(item).get("output")
        field = "error" if id in self.failed else "output"
        self.failed.discard(id)
        return {"call_id": id, "tool": self._tools.get(id), field: results.glimpse(output)}

    async def pause(self) -> None:
        """Before a wait: note how far the stream goes, and end it."""
        if self._writer:
            note = {"withheld_in": self.round} if self._withheld else self.round
            await self._steps.run(f"stream:{self._writer.id}", lambda: note)
            await self.end()

    async def end(self) -> None:
        if self._writer:
            await self._writer.complete()
            self._writer = None

    async def _model_event(self, event: Any) -> None:
        if event.type in _TEXT:
            self._streamed.add("text")
            await self._say(event.delta, getattr(event, "output_index", 0))
        elif event.type in _REASONING:
            self._streamed.add("reasoning")
            await self._reason(event.delta)
        elif event.type in ("response.completed", "response.incomplete"):
            for index, item in enumerate(event.response.output):  # a replay has no deltas
                if item.type == "message" and "text" not in self._streamed:
                    await self._say(text_of(item), index)
                elif item.type == "reasoning" and "reasoning" not in self._streamed:
                    await self._reason(text_of(item))
            self._responses, self._streamed = self._responses + 1, set()

    async def _reason(self, text: str) -> None:
        if text:
            await self.emit("reasoning", text)

    async def _say(self, text: str, index: int) -> None:
        if not text:
            return
        if self._has_text and self._message != (self._responses, index):
            text = f"\n\n{text}"
        self._has_text, self._message = True, (self._responses, index)
        for start in range(0, len(text), _PIECE):
            await self.emit("text", text[start : start + _PIECE])


def _measure(type: str, data: Any) -> tuple[object, int]:
    if isinstance(data, str):
        return type, len(data)
    return (type, data.get("call_id") if isinstance(data, dict) else None), 1
