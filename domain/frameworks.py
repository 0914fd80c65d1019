"""What the core knows of the frameworks' entries, so that search and redaction need no adapter.

An entry is a framework's if its meta has a note under one of the MARKS.
"""

from collections.abc import Iterator
from typing import Any

from ebbstore.domain.refs import Meta

MARKS = "openai_item", "openai_removed", "langgraph", "pydantic_ai", "claude_agent_sdk"
REMOVED = "[This message was removed.]"
REDACTED = "redacted"  # in the note of an entry of which only the outline is left
TRIPWIRE = "OutputGuardrailTripwireTriggered"  # how the error of a blocked answer begins

# The keys under which messages have words, and those that only tie messages together.
_WORDS = {"content", "text", "thinking", "summary", "refusal", "arguments", "args", "input"}
_WORDS |= {"output", "result"}
_TIES = {"type", "kind", "part_kind", "role", "id", "uuid", "parent", "parentUuid", "run_id"}
_TIES |= {"call_id", "tool_call_id", "tool_use_id", "name", "tool", "tool_name", "sessionId"}
_TIES |= {"timestamp", "subpath", "path", "of", "tag", "said", "dict", "question", "bare"}
_TIES |= {"message", "blob", "isSidechain", "openai_writer"}
_HOLDERS = {"message", "content", "parts", "fields", *MARKS}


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


def strings(value: object, *, only_words: bool = False) -> Iterator[str]:
    """Those in some JSON. With `only_words`, it is a message, and its ids and tags are left out."""
    left: list[tuple[object, bool]] = [(value, not isinstance(value, dict))]
    while left:
        each, is_said = left.pop()
        if isinstance(each, str) and not (only_words and (not is_said or each == REMOVED)):
            yield each
        elif isinstance(each, list):
            left += [(item, is_said) for item in reversed(each)]
        elif isinstance(each, dict):
            is_block = not _TIES.isdisjoint(each)  # and no tool's arguments
            left += [
                (item, key in _WORDS or (is_said and not is_block))
                for key, item in reversed(each.items())
            ]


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
