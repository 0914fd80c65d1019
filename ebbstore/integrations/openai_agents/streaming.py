"""Tells a run's events to the turn's answer."""

from typing import Any

from agents import StreamEvent

from ebbstore.integrations.core.session_items import describe, fields_of, result_text, text_of
from ebbstore.toolkit.answer import Answer

_TEXT = ("response.output_text.delta", "response.refusal.delta")
_REASONING = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class EventStreamer:
    def __init__(self, answer: Answer) -> None:
        self._answer, self._responses = answer, 0
        self._streamed: set[str] = set()  # the types of this response's deltas

    async def add(self, event: StreamEvent) -> None:
        if event.type == "raw_response_event":
            await self._model_event(event.data)
        elif event.type == "agent_updated_stream_event":
            return
        elif event.name in ("tool_called", "handoff_requested"):
            await self._answer.call(*describe(event.item.raw_item).values())
        elif event.name in ("tool_output", "handoff_occured"):
            item = event.item.raw_item
            text = result_text(output := fields_of(item).get("output"))
            await self._answer.result(describe(item)["call_id"], text, is_stored=text is output)

    async def _model_event(self, event: Any) -> None:
        answer, number = self._answer, self._responses
        if event.type in _TEXT:
            self._streamed.add("text")
            await answer.say(event.delta, (number, getattr(event, "output_index", 0)))
        elif event.type in _REASONING:
            self._streamed.add("reasoning")
            await answer.reason(event.delta)
        elif event.type in ("response.completed", "response.incomplete"):
            for index, item in enumerate(event.response.output):  # a replay has no deltas
                if item.type == "message" and "text" not in self._streamed:
                    await answer.say(text_of(item), (number, index))
                elif item.type == "reasoning" and "reasoning" not in self._streamed:
                    await answer.reason(text_of(item))
            self._responses, self._streamed = number + 1, set()
