"""How text and JSON become bytes, and how bytes become a preview."""

import json
import re
from typing import Any

from ebbstore.domain.errors import InvalidInput, LimitExceeded

INLINE_BYTES = 4096
EDGE_BYTES = INLINE_BYTES // 2
MAX_NESTING = 200

_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTINUATION = bytes(range(0x80, 0xC0))
_COMPACT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_CONTAINERS = (dict, list, tuple)


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def to_text(data: bytes | memoryview) -> str:
    return str(data, "utf-8", "surrogatepass")


def well_formed(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def compact_json(value: object) -> str:
    """The one form in which JSON is measured, hashed and stored."""
    too_deep = f"JSON may nest {MAX_NESTING} levels deep. Flatten it, or store it as text."
    try:
        text = _COMPACT.encode(value)
    except RecursionError:
        raise LimitExceeded(too_deep) from None
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"This cannot be stored as JSON: {error}.") from None
    if text.count("[") + text.count("{") > MAX_NESTING and _nesting(value) > MAX_NESTING:
        raise LimitExceeded(too_deep)
    return text


def _nesting(value: object) -> int:
    level: list[Any] = [value]
    depth = 0
    while level:
        depth += 1
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, _CONTAINERS)
        ]
    return depth


def abridge(head: bytes, tail: bytes, size: int) -> str:
    """Preview a text of `size` bytes. `head` must run at least one byte past the cut."""
    cut = len(head[: EDGE_BYTES + 1].rstrip(_CONTINUATION)) - 1
    head, tail = head[:cut], tail[-EDGE_BYTES:].lstrip(_CONTINUATION)
    left_out = size - len(head) - len(tail)
    return well_formed(f"{to_text(head)}\n[... {left_out} bytes left out ...]\n{to_text(tail)}")


def error_text(error: str | BaseException) -> str:
    """An error as it is kept in an event: cut to a preview."""
    if isinstance(error, BaseException):
        error = ": ".join(filter(None, (type(error).__name__, str(error))))
    if not isinstance(error, str):
        raise InvalidInput(f"error must be a str or an exception, not {type(error).__name__}.")
    data = to_bytes(error)
    return well_formed(error) if len(data) <= INLINE_BYTES else abridge(data, data, len(data))
