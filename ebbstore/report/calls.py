"""Finds the tool calls and the text in an entry's JSON, in the shapes that models' APIs use."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ebbstore import Entry
from ebbstore.toolkit.questions import REMOVED

_CALL_TYPE = re.compile(r"\w*(tool_use|_call)|function|custom|tool-call")
_LISTS = ("content", "tool_calls", "parts", "summary")
_STRING = r'"((?:[^"\\]|\\.)*)'
THINKING = "(thinking) "


class Call(NamedTuple):
    id: str | None
    name: str
    arguments: str

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"


def made(entry: Entry) -> list[Call]:
    if entry.kind != "message" or not entry.ref or entry.ref.kind != "json":
        return []
    if entry.value is None:
        return _in_preview(entry.ref.preview)
    return [call for block in _blocks(entry.value) if (call := _call(block))]


def paragraphs(entry: Entry) -> list[str] | None:
    """What a message says in words, or a result that has nothing but words and pictures."""
    value = entry.value
    if entry.kind != "output":
        return _words(value) or ([] if has_mark(entry.meta, "tag") else None)
    is_plain = isinstance(value, list) and all(
        isinstance(block, dict) and re.search("text$|image", str(block.get("type")))
        for block in value
    )
    return _words(value) if value and is_plain else None


def in_words(value: object) -> str | None:
    """The text and the calls that some JSON holds, on one line."""
    made = (str(call) for block in _blocks(value) if (call := _call(block)))
    return " ".join([*_words(value), *made]) or None


def gist(ref: Mapping[str, Any]) -> str:
    """Of a value as an event has it, which is by its preview."""
    preview: str = ref["preview"]
    if ref["kind"] == "json":
        with suppress(ValueError, RecursionError):
            return in_words(json.loads(preview)) or preview
        if said := re.search(f'"text":{_STRING}', preview):
            return " ".join([said[1].replace("\\n", " "), *map(str, _in_preview(preview))])
        return " ".join(map(str, _in_preview(preview))) or preview
    return preview or ref["media_type"]


def response_of(event: Mapping[str, Any]) -> str | None:
    """The step of the model's response that this entry of a history is a part of."""
    step: str = event.get("step") or ""
    return step.partition("\n")[0] if step.startswith("model:") else None


def has_mark(meta: Mapping[str, object] | None, mark: str) -> bool:
    """An adapter marks its own state as a `commit`, and gives a `tag` to a record that it split."""
    return any(isinstance(each, dict) and mark in each for each in (meta or {}).values())


def is_models_copy(role: str | None, meta: Mapping[str, object] | None) -> bool:
    """`run_turn` keeps the question and the answer once more, and a framework has its state."""
    return (role == "session" and "openai_item" in (meta or {})) or has_mark(meta, "commit")


def _words(value: object) -> list[str]:
    found = []
    for block in _blocks(value):
        match block:
            case {"signal": _, "tool": str(tool), "approved": bool(approved), "reason": reason}:
                verdict = f"{tool} was {'approved' if approved else 'rejected'}."
                found.append(f"{verdict} {reason}" if reason else verdict)
            case (
                {"thinking": str(said)}
                | {"reasoning_content": str(said)}
                | {"type": "summary_text" | "reasoning_text", "text": str(said)}
                | {"part_kind": "thinking", "content": str(said)}
            ):
                found.append(THINKING + said)
            case {"type": "redacted_thinking"} | {"type": "reasoning", "summary": []}:
                found.append(THINKING + "The provider has encrypted it.")
            case {"text": str(said)}:
                found.append(said)
            case {"content": str(said), "role": _} | {"content": str(said), "part_kind": _}:
                found.append(said)
    return [each for each in found if each not in ("", REMOVED)]  # it has its own entry


def answered(entry: Entry) -> str | None:
    """The id of the call whose result this is."""
    id = (_session_fields(entry) or entry.meta or {}).get("call_id")
    return id if entry.kind == "output" and isinstance(id, str) else None


def has_failed(entry: Entry) -> bool:
    fields = _session_fields(entry)
    failed = (entry.meta or {}).get("is_error") or fields.get("error")
    return entry.kind == "output" and bool(failed or fields.get("status") == "failed")


def _session_fields(entry: Entry) -> dict[str, object]:
    match entry.meta:
        case {"openai_item": {"fields": dict(fields)}}:
            return fields
    return {}


def _blocks(value: object) -> Iterator[object]:
    match value:
        case {"response": {"output": list(output)}, "decision": _}:  # a step of `run_turn`
            for item in output:
                yield from _blocks(item)
        case {"message": {"role": _} as message, "uuid": _}:  # a line of the Claude Agent SDK
            yield from _blocks(message)
    yield value
    lists = [value.get(name) for name in _LISTS] if isinstance(value, dict) else [value]
    for blocks in lists:
        yield from blocks if isinstance(blocks, list) else ()


def _call(block: object) -> Call | None:
    if not isinstance(block, dict):
        return None
    id = block.get("call_id") or block.get("tool_call_id") or block.get("id")
    id, kind = id if isinstance(id, str) else None, str(block.get("type") or block.get("part_kind"))
    match block:
        case (
            {"function": {"name": str(name), "arguments": given}}
            | {"custom": {"name": str(name), "input": given}}
            | {"name": str(name), "arguments": given}
            | {"tool": str(name), "arguments": given, "call_id": _}
        ):
            return Call(id, name, _arguments(given))
        case {"name": str(name)} | {"tool_name": str(name)} if _CALL_TYPE.fullmatch(kind):
            return Call(id, name, _arguments(block.get("input", block.get("args", {}))))
        case {"action": given} if kind.endswith("_call"):
            return Call(id, kind.removesuffix("_call"), _arguments(given))
    return None


def _arguments(given: object) -> str:
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError):
            return str(given)
    if isinstance(given, dict):
        return ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in given.items())
    return json.dumps(given, ensure_ascii=False)


def _in_preview(preview: str) -> list[Call]:
    """A large call is in a sidecar, but its type and name are within the start or the end."""

    def field(name: str) -> str | None:
        found = re.search(f'"{name}":{_STRING}"', preview)
        return found[1] if found else None

    name = field("name")
    start = re.search(r'"(?:arguments|input|args)":["{]*(.*)', preview)
    if not (name and start and re.search(f'"type":"({_CALL_TYPE.pattern})"', preview)):
        return []
    given = start[1]
    if start[0].partition(":")[2].startswith('"'):  # JSON inside a string
        given = re.sub(r'\\(["\\])', r"\1", given)
    return [
        Call(field("call_id") or field("id"), name, re.sub(r'^"?(\w+)": ?', r"\1=", given) + "…")
    ]
