"""What the model reads in place of a result that has expired, or that is too large.

Of an expired text with images or files, about 3 KiB of captions stay, and each image or file
becomes a line that says so. A shell's result keeps its last command's outcome. A screenshot becomes
a small image that says that it has expired. Fields that are too large for meta expire with the
result, and a placeholder stands in for a required one.
"""

import re
from typing import Any

from ebbstore import Entry, Meta, Ref
from ebbstore.integrations.core import large_results
from ebbstore.integrations.core.large_results import READERS
from ebbstore.integrations.core.session_items import (
    MARK,
    Item,
    is_text,
    medium,
    unpack,
    with_result,
)
from ebbstore.integrations.core.tool_results import expired_text
from ebbstore.toolkit import MAX_META, json_size, values
from ebbstore.toolkit.questions import REDACTED, REMOVED

# The key of meta under which the captions of a result outlive its images and files.
_OUTLINE = "openai_outline"
_MEDIA = ("computer_call_output", "image_generation_call", "video_read_call_output")
_BASE64 = re.compile(r"[A-Za-z0-9+/=]{200,}")
_EMPTY_CALLS: dict[str, Item] = {
    "custom_tool_call": {"input": ""},
    "shell_call": {"action": {"commands": []}},
    "local_shell_call": {"action": {"type": "exec", "command": [], "env": {}}},
    "apply_patch_call": {"operation": {"type": "update_file", "path": "", "diff": ""}},
    "computer_call": {"action": {"type": "wait"}, "pending_safety_checks": []},
}
# Some results can only be an image. This PNG reads "SCREENSHOT EXPIRED".
_EXPIRED_IMAGE = (
    "iVBORw0KGgoAAAANSUhEUgAAAWgAAAA5AQAAAAAzO4yeAAAAvUlEQVR42u3UwQ3DIAwF0I849JgFkDwKK6ULJNmgK+Xm"
    "QbpAfOOA6ppQKWrVSyuFE5yQ/ZDQxwL6y0LXXXd96IQJGRFuxVVpuZAkv4Gs5ziP0CViWDHifM0qGmYm22wxzErCeWbr"
    "WSXbeSkVM9RE56qF33W6S0udvGmUmLwksrzcS2NQ2mBubzXQajGVpLRejj/uXfPVVjpM8Zsub1mKtzZ69Q9Yu853QCzz"
    "rXuCbteLVY75PlP3n63rrv/QTzcwxBPw9+imAAAAAElFTkSuQmCC"
)


class Form:
    """How entries read under one `preview_over`."""

    def __init__(self, over: int | None) -> None:
        self._over = over

    def needs_value(self, entry: Entry) -> bool:
        meta, ref = entry.meta, entry.ref
        if not (meta and ref and MARK in meta):
            return False
        return not self.is_large(entry) or (ref.kind == "json" and _takes_parts(meta[MARK]))

    def is_large(self, entry: Entry) -> bool:
        """A page of a large result is never cut again, and an image cannot be."""
        assert entry.meta and entry.ref
        if self._over is None or entry.ref.size <= self._over or not entry.ref.truncated:
            return False
        kind = entry.meta[MARK].get("fields", {}).get("type")
        return not (kind is None or kind in _MEDIA or entry.tool in READERS)

    def item(self, entry: Entry) -> Item:
        meta, ref, value = entry.meta, entry.ref, entry.value
        assert meta and ref
        if REDACTED in meta[MARK]:
            return _redacted(entry, meta[MARK], ref)
        if entry.expired:
            return _expired(meta, ref)
        whole = None if value is None else unpack(meta, value)
        if self._over is not None and self.is_large(entry):
            return _previewed(meta, ref, entry.id, self._over, whole)
        assert whole is not None
        return whole


def with_outline(meta: Meta, result: object) -> Meta:
    """The captions share the room that is left in meta."""
    if not _has_media(meta, result):
        return meta
    assert isinstance(result, list)
    for length in (3200, 1600, 800, 400, 200, 100, 50):
        outlined = meta | {_OUTLINE: [_outline(part, length) for part in result]}
        if json_size(outlined) <= MAX_META:
            return outlined
    return meta


def _redacted(entry: Entry, note: Meta, ref: Ref) -> Item:
    if "fields" in note:
        return _shaped(note | {"outcome": {"type": "exit", "exit_code": 0}}, REMOVED, ref)
    outline = entry.value if isinstance(entry.value, dict) else {}
    if "call_id" in outline:
        kind = outline.get("type")
        return outline | _EMPTY_CALLS.get(str(kind), {"arguments": "{}"})
    is_own = entry.role in ("user", "system", "developer")
    return {"role": entry.role if is_own else "assistant", "content": REMOVED}


def _expired(meta: Meta, ref: Ref) -> Item:
    note = meta[MARK]
    notice = f"This tool output of {ref.size} bytes has expired."
    if _OUTLINE in meta:
        return with_result(note, [_text(each) for each in (f"[{notice}]", *meta[_OUTLINE])])
    preview = ref.preview if ref.kind == "text" else _BASE64.sub(_unless_encoded, ref.preview)
    if note["fields"]["type"] in _MEDIA:
        return _shaped(note, f"[{notice}]", ref)
    return _shaped(note, expired_text(ref.size, preview), ref)


def _previewed(meta: Meta, ref: Ref, handle: str, over: int, whole: Item | None) -> Item:
    """`whole` is needed if it may have images or files, since the model must still get those."""
    note = meta[MARK]
    notice = large_results.notice(ref.size, handle)
    if whole is None or not _has_media(meta, parts := whole["output"]):
        return _shaped(note, notice + ref.preview, ref)
    text = "\n".join(part["text"] for part in parts if is_text(part))
    if json_size(text) <= over or (cut := values.preview(text)) is text:
        return whole
    short = _text(notice + cut)
    return {**whole, "output": [short, *(part for part in parts if not is_text(part))]}


def _shaped(note: Meta, text: str, ref: Ref) -> Item:
    """The item with a text for its result, in the shape that its type requires."""
    if _takes_parts(note) and ref.kind == "json" and "whole" not in note:
        return with_result(note, [_text(text)])
    image_url = f"data:image/png;base64,{_EXPIRED_IMAGE}"
    shapes = {
        "shell_call_output": [{"stdout": text, "stderr": "", "outcome": note.get("outcome")}],
        "computer_call_output": {"type": "computer_screenshot", "image_url": image_url},
        "image_generation_call": _EXPIRED_IMAGE,
        "code_interpreter_call": [{"type": "logs", "logs": text}],
        "file_search_call": [{"text": text}],
        "web_search_call": [{"type": "text_result", "snippet": text}],
    }
    return with_result(note, shapes.get(note["fields"]["type"], text))


def _takes_parts(note: Meta) -> bool:
    return note["fields"]["type"] in ("function_call_output", "custom_tool_call_output")


def _has_media(meta: Meta, result: object) -> bool:
    return isinstance(result, list) and _takes_parts(meta[MARK]) and not all(map(is_text, result))


def _text(text: str) -> Item:
    return {"type": "input_text", "text": text}


def _outline(part: Any, length: int) -> str:
    if is_text(part):
        text: str = part["text"]
        return text if len(text) <= length else f"{text[:length]} [the rest has expired]"
    return f"[{medium(part)}, expired]"


def _unless_encoded(run: re.Match[str]) -> str:
    """For a result that has no outline. A rule or padding has few different characters."""
    return "[encoded data]" if len(set(run[0])) > 16 else run[0]
