"""What the core knows of the frameworks' entries, so that search and redaction need no adapter.

An entry is a framework's if its meta has a note under one of the MARKS.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from ebbstore.domain.refs import Meta

MARKS = "openai_item", "openai_removed", "langgraph", "pydantic_ai", "claude_agent_sdk"
REMOVED = "[This message was removed.]"
REDACTED = "redacted"  # in the note of an entry of which only the outline is left
TRIPWIRE = "OutputGuardrailTripwireTriggered"  # how the error of a blocked answer begins

# The keys under which messages have words, and those that only tie messages together.
_WORDS = {"content", "text", "thinking", "summary", "refusal", "output", "result"}
_WORDS |= {"lastPrompt", "customTitle", "aiTitle"}
_WHOLE = {"arguments", "args", "input", "action", "operation", "toolUseResult"}  # a tool's own
_TIES = {"type", "kind", "part_kind", "role", "id", "uuid", "parent", "parentUuid", "run_id"}
_TIES |= {"call_id", "tool_call_id", "tool_use_id", "name", "tool", "tool_name", "sessionId"}
_TIES |= {"timestamp", "subpath", "path", "of", "tag", "said", "dict", "question", "bare"}
_TIES |= {"message", "blob", "isSidechain", "openai_writer"}
_HOLDERS = {"message", "content", "parts", "fields", *MARKS}
_PACKED: Any = msgspec.msgpack.Decoder(ext_hook=lambda _, data: _PACKED.decode(data))


def note_of(meta: Meta | None) -> Meta | None:
    for mark in MARKS if meta else ():
        if meta and mark in meta:
            return meta[mark] if isinstance(meta[mark], dict) else {}
    return None


def is_bookkeeping(role: str | None, meta: Meta | None) -> bool:
    """Whether it holds a framework's own state, and nobody's words."""
    if not meta or (note := note_of(meta)) is None:
        return False
    return "commit" in note or "openai_removed" in meta or (role == "state" and "blob" in note)


def blobs_of(meta: Meta | None) -> list[object]:
    """The numbers of the blobs with which a message of LangGraph's goes, or a blob's own."""
    note = note_of(meta) or {}
    sides = note["sides"].values() if isinstance(note.get("sides"), dict) else ()
    return [each for each in (note.get("blob"), note.get("fields"), *sides) if type(each) is int]


def strings(value: object, *, only_words: bool = False) -> Iterator[str]:
    """Those in some JSON. With `only_words`, it is a message, and its ids and tags are left out."""
    left: list[tuple[object, bool, bool]] = [(value, not isinstance(value, dict), not only_words)]
    while left:
        each, is_said, is_whole = left.pop()
        if isinstance(each, str) and (is_whole or (is_said and each != REMOVED)):
            yield each
        elif isinstance(each, list):
            left += [(item, is_said, is_whole) for item in reversed(each)]
        elif isinstance(each, dict):
            is_said = is_said and _TIES.isdisjoint(each)
            left += [
                (item, is_said or key in _WORDS, is_whole or key in _WHOLE)
                for key, item in reversed(each.items())
            ]


def arguments(meta: Meta | None) -> Iterator[str]:
    """The strings in the tool calls of LangGraph's message, which its note has as MessagePack."""
    match note_of(meta):
        case {"fields": ["msgpack", str(packed)]} if "tool_calls" in packed:
            with suppress(msgspec.DecodeError, UnicodeError):
                fields = _PACKED.decode(packed.encode("latin-1"))
                yield from strings({"fields": fields}, only_words=True)


def outline(value: Any) -> Any:
    """A message or a meta, with nothing but what keeps calls paired and messages in order."""
    if isinstance(value, list):
        return [outline(each) if isinstance(each, dict) else {} for each in value]
    kept = {}
    for key, item in value.items():
        if key in _HOLDERS and isinstance(item, list if key == "content" else dict | list):
            kept[key] = outline(item) | {REDACTED: True} if key in MARKS else outline(item)
        elif key in _TIES and (key == "path" or not isinstance(item, dict | list)):
            kept[key] = item
    return kept
