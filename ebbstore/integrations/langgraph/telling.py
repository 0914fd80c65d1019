"""Tells a graph's messages to the turn's answer, each once."""

import json
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage

from ebbstore.toolkit import ANSWERED, ASKED, Turn


class Telling:
    """A graph goes on from its checkpoint and does not replay, so a wait leaves a bookmark."""

    def __init__(self, turn: Turn) -> None:
        self._answer, self._approvals = turn.answer, turn.approvals
        mark = self._answer.bookmark or {}
        self._told: set[str] = {*mark.get("told", ())}  # ids of messages, calls and results
        self._questions = {each.id for each in turn.tries}
        self._partial: dict[str | None, AIMessageChunk] = {}
        self._made: dict[str | None, str | None] = mark.get("made", {})  # by call, its message
        self._answer.tools |= mark.get("tools", {})
        self._signals: set[str] = {*mark.get("asked", ())}

    def mark(self, asking: Sequence[str] = ()) -> None:
        """Before a wait."""
        self._signals.update(asking)
        told = {"told": sorted(self._told), "asked": sorted(self._signals)}
        self._answer.bookmark = told | {"tools": self._answer.tools, "made": self._made}

    def note_decided(self, signals: Sequence[str]) -> None:
        self._told.update(signals)

    async def state(self, values: object) -> None:
        """What the state has of this turn. That covers a retry, and nodes that call no model."""
        messages = (
            values.get("messages")
            if isinstance(values, dict)
            else getattr(values, "messages", None)
        )
        own: list[Any] = []
        for message in reversed(messages) if isinstance(messages, list) else ():
            if getattr(message, "id", None) in self._questions:
                for each in reversed(own):
                    await self.message(each)
                return
            own.append(message)

    async def message(self, message: Any) -> None:
        answer = self._answer
        if isinstance(message, AIMessageChunk):
            await self._say(message)
            self._is_new(message.id)
            calls = (
                AIMessageChunk(content="", tool_call_chunks=message.tool_call_chunks)
                if message.tool_call_chunks
                else None
            )
            if calls:
                before = self._partial.get(message.id)
                self._partial[message.id] = before + calls if before else calls
            if message.chunk_position == "last" and message.id in self._partial:
                await self._calls(message.id, self._partial.pop(message.id))
        elif isinstance(message, AIMessage):
            if self._is_new(message.id):
                await self._say(message)
            await self._calls(message.id, message)
        elif isinstance(message, ToolMessage) and self._is_new(
            f"result {self._key(message.tool_call_id)}"
        ):
            await self._decisions(message.tool_call_id)
            if message.status == "error":
                answer.failed.add(message.tool_call_id)
            text = message.content if isinstance(message.content, str) else str(message.text)
            await answer.result(message.tool_call_id, text, is_stored=text is message.content)

    async def _say(self, message: BaseMessage) -> None:
        if isinstance(message.content, str) and not message.additional_kwargs:
            return await self._answer.say(message.content, message.id)
        for block in message.content_blocks:
            if block["type"] == "reasoning":
                await self._answer.reason(block.get("reasoning", ""))
            elif block["type"] == "text":
                await self._answer.say(block["text"], message.id)
        return None

    async def _calls(self, id: str | None, message: AIMessage) -> None:
        for call in message.tool_calls:
            self._made[call["id"]] = id
            if self._is_new(f"call {self._key(call['id'])}"):
                arguments = json.dumps(call["args"], ensure_ascii=False, default=str)
                await self._answer.call(call["id"] or "", call["name"], arguments)

    async def _decisions(self, call_id: str) -> None:
        """Those that an attempt has told whose stream is void."""
        for signal, decision in self._approvals.decided.items():
            if decision["call_id"] == call_id and self._is_new(signal):
                if signal not in self._signals:
                    await self._answer.emit(ASKED, self._approvals.asked[signal])
                await self._answer.emit(ANSWERED, decision)

    def _key(self, call_id: str | None) -> str:
        """A model may use a call's id again in another message."""
        return f"{self._made.get(call_id)} {call_id}"

    def _is_new(self, key: str | None) -> bool:
        is_new = key not in self._told
        self._told.add(key or "")
        return is_new
