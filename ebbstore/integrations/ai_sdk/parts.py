"""Turns a stream's chunks into the AI SDK's UI chunks, and those into a UI message."""

import base64
import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeAlias

from ebbstore import Ref, Value
from ebbstore.integrations.core.reveal import for_a_browser

UI: TypeAlias = dict[str, Any]

_FORBIDDEN_KEY = re.compile(r'(?<!\\)"(?:__proto__|prototype)":')


class Parts:
    """One message. The client gives up at a chunk that is out of place, so none is sent."""

    def __init__(self) -> None:
        self.is_empty = True
        self.has_text = False
        self._open: str | None = None  # "text" or "reasoning"
        self._count = 0
        self._approvals: dict[str, str] = {}  # by signal, the calls that the page may approve
        self._arguments: dict[str, object] = {}  # of the calls that wait for those
        self._answered: dict[str, bool] = {}  # by tool call
        self._uses = Counter[str]()  # a model may use an id again, but a page has one part for each

    def add(self, type: str, data: Any) -> list[UI]:
        match type, data:
            case "text" | "reasoning", str():
                return self._delta(type, data)
            case "tool_call", {"call_id": str(id), "tool": str(name)}:
                return self._part(self._call(id, name, data.get("arguments")))
            case "approval_request", {"call_id": str(id), "tool": str(name), "arguments": given}:
                # The call may have come without its arguments, which the user must now judge.
                call = [self._call(id, name, given)] if self._answered.get(id) is False else []
                if call and isinstance(signal := data.get("signal"), str):
                    self._approvals[signal], self._arguments[id] = self._id(id), given
                return self._part(*call, _data(type, data))
            case "approval", {"call_id": str(id), "tool": str(name), "approved": True} if (
                id in self._arguments
            ):
                given = data.get("arguments", self._arguments.pop(id))  # it no longer asks
                return self._part(self._call(id, name, given), _data(type, data))
            case "approval", {"call_id": str(id), "approved": False} if id in self._answered:
                refused = self._result(id, {"error": data.get("reason") or "It was not approved."})
                return self._part(refused, _data(type, data))
            case "tool_result", {"call_id": str(id)} if self._answered.get(id) and len(data) == 1:
                return []  # a bare end must not make a refused call look as if it had run
            case "tool_result", {"call_id": str(id)} if id in self._answered:
                return self._part(self._result(id, data))
            case "tool_result", {"call_id": str(id), "tool": str(name)}:  # the call has expired
                return self._part(self._call(id, name, None), self._result(id, data))
        return self._part(_data(type, data))

    def ask(self, signals: Iterable[str]) -> list[UI]:
        """Only for what a run waits for now: a replayed request would never get its answer."""
        return [
            {"type": "tool-approval-request", "approvalId": signal, "toolCallId": id}
            for signal in signals
            if (id := self._approvals.get(signal))
        ]

    def whole(self, ref: Ref, value: Value) -> list[UI]:
        if isinstance(value, str):
            return self._delta("text", value)
        return self._part(whole_part(ref, value))

    def close(self) -> list[UI]:
        """Ends the open text or reasoning part."""
        kind, self._open = self._open, None
        return [{"type": f"{kind}-end", "id": str(self._count)}] if kind else []

    def end(self, is_completed: bool) -> list[UI]:
        """Leaves no tool that the page would show as running for ever."""
        left = [id for id, answered in self._answered.items() if not answered]
        # A tool that the model's provider runs, such as a web search, reports no result.
        result = {} if is_completed else {"error": "It did not finish."}
        return self.close() + [self._result(id, result) for id in left]

    def _delta(self, kind: str, text: str) -> list[UI]:
        chunks = []
        if self._open != kind:
            chunks = self._part({"type": f"{kind}-start", "id": str(self._count + 1)})
            self._open, self._count = kind, self._count + 1
        self.has_text = self.has_text or kind == "text"
        return [*chunks, {"type": f"{kind}-delta", "id": str(self._count), "delta": text}]

    def _part(self, *chunks: UI) -> list[UI]:
        self.is_empty = False
        return [*self.close(), *chunks]

    def _call(self, id: str, name: str, arguments: object) -> UI:
        self._uses[id] += self._answered.get(id, True)
        self._answered[id] = False
        if isinstance(arguments, str):  # models give them as JSON text
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        # Without providerExecuted, the page would run the tool too, and at each replay.
        call = {"toolCallId": self._id(id), "toolName": name, "providerExecuted": True}
        return {"type": "tool-input-available", **call, "input": _readable(arguments)}

    def _id(self, id: str) -> str:
        return id if self._uses[id] == 1 else f"{id}#{self._uses[id]}"

    def _result(self, id: str, data: UI) -> UI:
        self._answered[id], id = True, self._id(id)
        if error := data.get("error"):
            return {"type": "tool-output-error", "toolCallId": id, "errorText": str(error)}
        output = _readable(data.get("output"))
        return {"type": "tool-output-available", "toolCallId": id, "output": output}


def whole_part(ref: Ref, value: Value) -> UI:
    if isinstance(value, str):
        return {"type": "text", "text": value}
    if not isinstance(value, bytes):
        return _data("message", value)
    # A media type is its sender's word, and a comma in it would move the start of the data.
    url = f"data:{ref.media_type.replace(',', '%2C')};base64,{base64.b64encode(value).decode()}"
    name = {"filename": ref.name} if ref.name else {}
    return {"type": "file", "mediaType": ref.media_type, "url": url, **name}


def _data(type: str, data: object) -> UI:
    return {"type": f"data-{type}", "data": _readable(data)}


def _readable(data: object) -> object:
    """The client's parser throws at these keys, so data that has one goes as its JSON text."""
    text = json.dumps(data := for_a_browser(data))
    return text if _FORBIDDEN_KEY.search(text) else data


def fold(chunks: Iterable[UI]) -> UI:
    """The message that the client would build."""
    message: UI = {"role": "assistant"}
    parts: list[UI] = []
    tools: dict[str, UI] = {}
    deltas: list[str] = []
    for chunk in chunks:
        match kind := chunk["type"]:
            case "start":
                message["id"] = chunk["messageId"]
            case "message-metadata":
                message["metadata"] = chunk["messageMetadata"]
            case "text-delta" | "reasoning-delta":
                deltas.append(chunk["delta"])
            case "text-end" | "reasoning-end":
                text = "".join(deltas)
                parts.append({"type": kind.removesuffix("-end"), "text": text, "state": "done"})
                deltas = []
            case "tool-input-available":
                if (id := chunk["toolCallId"]) not in tools:
                    parts.append(tools.setdefault(id, {}))
                tools[id].clear()
                tools[id] |= {
                    key: chunk[key] for key in ("toolCallId", "input", "providerExecuted")
                }
                tools[id]["type"] = f"tool-{chunk['toolName']}"
            case "tool-output-available" | "tool-output-error":
                result = {key: chunk[key] for key in ("output", "errorText") if key in chunk}
                tools[chunk["toolCallId"]] |= result | {"state": kind.removeprefix("tool-")}
            case _ if kind == "file" or kind.startswith("data-"):
                parts.append(chunk)
    return message | {"parts": parts}
