"""How an OpenAI Agents SDK item becomes one timeline entry, and how it comes back.

The importer of sessions and the reader of format 2 need this too, so it needs no SDK.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ebbstore import InvalidInput, Meta, Value
from ebbstore.toolkit import MAX_META, clean_name, json_size

Item: TypeAlias = dict[str, Any]

# An entry is an item of the history if its meta has this key.
MARK = "openai_item"
# In the meta of a stand-in: the digest of the item that an output guardrail has yet to pass.
STANDS_FOR = "openai_stands_for"

# The items that are tool results, and the field that holds the result.
_RESULT_FIELD = {
    "function_call_output": "output",
    "custom_tool_call_output": "output",
    "shell_call_output": "output",
    "local_shell_call_output": "output",
    "apply_patch_call_output": "output",
    "computer_call_output": "output",
    "mcp_call": "output",
    "program_output": "result",
    "image_generation_call": "result",
    "code_interpreter_call": "outputs",
    "file_search_call": "results",
    "web_search_call": "results",
    "video_read_call_output": "output",
    "video_metadata_call_output": "output",
    "clock_call_output": "output",
}
_REPEATS = {"user": "question", "assistant": "answer"}
# Leaves room in meta for the names of the keys, and for the attempt that wrote the item.
_MAX_NOTE = MAX_META - 256


@dataclass(frozen=True)
class Packed:
    """An output if `is_output`, or else a message. `name` is its role, or its tool if known.

    `repeats` is as for a NewEntry.
    """

    is_output: bool
    name: str
    value: Value
    meta: Meta
    repeats: str | None = None


class ToolCall(NamedTuple):
    id: str
    tool: str


def pack(item: Item) -> Packed:
    kind = clean_name(item.get("type"), "message")
    field = _RESULT_FIELD.get(kind)
    has_result = isinstance(item.get(field or ""), str | list | dict)
    # One with no result may still have bulk beside it, such as an error or a search's sources.
    if field and (has_result or json_size(item) > MAX_META):
        tool = clean_name(item.get("name"), kind.removesuffix("_output"))
        # The result's place is kept, so that the fields come back in their order.
        note: Meta = {"fields": {**item, field: None}}
        if kind == "shell_call_output":
            note["outcome"] = _last_outcome(item.get(field))
        if has_result and json_size(note) <= _MAX_NOTE:
            return Packed(True, tool, item[field], {MARK: note})
        # Too much for meta: the value is the whole item, and the small fields outlive it.
        fields = note["fields"]
        note["whole"] = True
        for name in sorted(fields, key=lambda name: -json_size([name, fields[name]])):
            if json_size(note) > _MAX_NOTE and name not in ("type", "call_id", field):
                if isinstance(fields[name], str):  # it may be required, as `arguments` is
                    fields[name] = "{}" if name == "arguments" else "[expired]"
                elif name == "queries":
                    fields[name] = []
                elif name == "action":
                    fields[name] = {"type": "search", "query": "[expired]"}
                else:
                    del fields[name]
        if json_size(note) <= _MAX_NOTE:
            return Packed(True, tool, item, {MARK: note})
    made = call_made(item)
    note = {"call_id": made.id, "tool": made.tool} if made else {}
    role = clean_name(item.get("role"), kind)
    return Packed(False, role, item, {MARK: note}, _REPEATS.get(role))


def call_id(item: Mapping[str, object]) -> str:
    return clean_name(item.get("call_id"), "")


def call_made(item: Item) -> ToolCall | None:
    if "name" in item and (call := call_id(item)):
        return ToolCall(call, clean_name(item["name"], clean_name(item.get("type"), "message")))
    return None


def call_in(meta: Meta) -> ToolCall | None:
    note = meta.get(MARK, {})
    return ToolCall(note["call_id"], note["tool"]) if "tool" in note else None


def answered_in(meta: Meta) -> str:
    """The id of the call, if this is the meta of its result."""
    return call_id(meta.get(MARK, {}).get("fields", {}))


def result_of(meta: Meta) -> str:
    """Like `answered_in`, but a hosted call, which holds its own result, goes by its `id`."""
    return answered_in(meta) or clean_name(meta.get(MARK, {}).get("fields", {}).get("id"), "")


def is_encrypted(item: Mapping[str, object]) -> bool:
    return "__enc__" in item and "payload" in item


def not_encrypted(what: str) -> InvalidInput:
    return InvalidInput(
        f"{what} cannot work under the SDK's EncryptedSession, which hides what each item is. "
        "Drop the wrapper, and encrypt the whole store with AsyncStore(url, key=...)."
    )


def unpack(meta: Meta, value: Any) -> Item:
    note = meta[MARK]
    item: Item = value if "fields" not in note or "whole" in note else with_result(note, value)
    return item


def with_result(note: Meta, result: object) -> Item:
    fields = note["fields"]
    return {**fields, _RESULT_FIELD[fields["type"]]: result}


def _last_outcome(output: object) -> object:
    match output:
        case [*_, {"outcome": outcome}]:
            return outcome
    return {"type": "exit", "exit_code": 0}


def fields_of(item: Any) -> dict[str, Any]:
    """Items are dicts or the SDK's models."""
    return item if isinstance(item, dict) else vars(item)


def describe(call: Any) -> dict[str, Any]:
    """A call as clients get it."""
    fields = fields_of(call)
    return {
        "call_id": fields.get("call_id") or fields.get("id"),
        "tool": fields.get("name") or fields.get("type"),
        "arguments": fields.get("arguments"),
    }


def text_of(item: Any) -> str:
    """Of a message, or of reasoning, for which its summary stands if it has one."""

    def joined(parts: Any) -> str:
        if isinstance(parts, str):
            return parts
        return "".join(p.get("text") or p.get("refusal") or "" for p in map(fields_of, parts or ()))

    fields = fields_of(item)
    return joined(fields.get("summary")) or joined(fields.get("content"))


def result_text(result: object) -> str | None:
    """For a client: a result's text, with no image or file."""
    if isinstance(result, list):
        return "\n".join(p["text"] if is_text(p) else f"[{medium(p)}]" for p in result)
    return result if isinstance(result, str) else None


def is_text(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def medium(part: object) -> str:
    return "An image" if isinstance(part, dict) and part.get("type") == "input_image" else "A file"
