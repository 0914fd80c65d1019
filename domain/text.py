"""How text and JSON become bytes, and how bytes become a preview."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec

from ebbstore.domain.errors import InvalidInput, LimitExceeded

INLINE_BYTES = 4096
EDGE_BYTES = INLINE_BYTES // 2
MAX_NESTING = 200

_SURROGATE = re.compile("[\ud800-\udfff]")
_HIGH_HALF = re.compile(rb"\xed[\xa0-\xaf].")  # as `to_bytes` gives them
_HALVES = re.compile(_HIGH_HALF.pattern + rb"\xed[\xb0-\xbf].")
_CONTINUATION = bytes(range(0x80, 0xC0))
_COMPACT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_decode = msgspec.json.Decoder().decode
CONTAINERS = (dict, list, tuple)


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def to_text(data: bytes | memoryview) -> str:
    return str(data, "utf-8", "surrogatepass")


def well_formed(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def join_surrogates(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Make one character of each surrogate pair, even if its halves are in different pieces."""

    def whole(pair: re.Match[bytes]) -> bytes:
        return to_text(pair[0]).encode("utf-16", "surrogatepass").decode("utf-16").encode()

    held = b""
    for piece in pieces:
        data = _HALVES.sub(whole, held + piece)
        held = data[-3:] if _HIGH_HALF.fullmatch(data[-3:]) else b""
        yield data.removesuffix(held)
    yield held


def compact_json(value: object) -> str:
    """The one form in which JSON is measured, hashed and stored."""
    try:
        return _COMPACT.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"This cannot be stored as JSON: {error}.") from None


def from_json(data: bytes | str) -> Any:
    """Exact. msgspec is the faster, but refuses NaN and lone surrogates."""
    try:
        return _decode(data)
    except (msgspec.DecodeError, UnicodeError):
        return json.loads(data if isinstance(data, str) else to_text(data))


def least_json_size(value: Any) -> int:
    """A lower bound, found without encoding: what is small in memory may be vast as text."""
    return _measure(value, 0, {})[0]


def _measure(parent: Any, depth: int, known: dict[int, tuple[int, int] | None]) -> tuple[int, int]:
    """Its size, and how many levels it has."""
    if id(parent) in known and known[id(parent)] is None:
        raise InvalidInput("This cannot be stored as JSON: it contains itself.")
    size, levels = known.setdefault(id(parent), None) or (0, 1)
    if depth + levels > MAX_NESTING:
        raise LimitExceeded(
            f"JSON may nest {MAX_NESTING} levels deep. Flatten it, or store it as text."
        )
    if not size:
        size = len(parent) + 1
        for child in chain(parent, parent.values()) if isinstance(parent, dict) else parent:
            if isinstance(child, str):
                size += len(child)
            elif isinstance(child, CONTAINERS):
                inner, below = _measure(child, depth + 1, known)
                size, levels = size + inner, max(levels, below + 1)
            elif type(child) is int:
                size += child.bit_length() // 4  # one may have thousands of digits
        known[id(parent)] = size, levels
    return size, levels


def abridge(head: bytes, tail: bytes, size: int) -> str:
    """Preview a text of `size` bytes. `head` must run at least one byte past the cut."""
    cut = len(head[: EDGE_BYTES + 1].rstrip(_CONTINUATION)) - 1
    head, tail = head[:cut], tail[-EDGE_BYTES:].lstrip(_CONTINUATION)
    left_out = size - len(head) - len(tail)
    return well_formed(f"{to_text(head)}\n[... {left_out} bytes left out ...]\n{to_text(tail)}")


def error_text(error: str | BaseException) -> str:
    """An error as it is kept in an event: cut to a preview."""
    if isinstance(error, BaseException):
        words = [type(error).__name__]
        with suppress(Exception):  # a broken __str__ must not keep the failure from being recorded
            words.append(str(error))
        error = ": ".join(filter(None, words))
    if not isinstance(error, str):
        raise InvalidInput(f"error must be a str or an exception, not {type(error).__name__}.")
    data = to_bytes(error)
    return well_formed(error) if len(data) <= INLINE_BYTES else abridge(data, data, len(data))
