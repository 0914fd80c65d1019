"""Paging and searching a value, with a few of its parts in memory however long its lines are."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

from ebbstore.application.values.reading import Owned, ValueFile
from ebbstore.domain import checks
from ebbstore.domain.errors import InvalidInput, LimitExceeded
from ebbstore.domain.records import Match
from ebbstore.domain.refs import PART_BYTES, Kind
from ebbstore.domain.text import compact_json, to_bytes, to_text

T = TypeVar("T")
LINE_BYTES = 4096
CONTEXT_BYTES = 100  # on each side of a match
MAX_TEXT = 1024
MAX_RESULTS = 100_000  # each may take hundreds of times the bytes that it has in the value
_CUT = "[...]"
_CRLF = b"\r\n"
_CONTINUATION = re.compile(rb"[\x80-\xbf]{0,3}")


def lines(owned: Owned, start: int, count: int) -> list[str]:
    file = io.BufferedReader(ValueFile(owned), PART_BYTES)
    _skip(file, start - 1 if count else 0)
    return _first(iter(lambda: _line(file, owned.ref.kind), None), count, "lines")


def _first(results: Iterator[T], count: int, what: str) -> list[T]:
    if len(found := list(islice(results, min(count, MAX_RESULTS + 1)))) > MAX_RESULTS:
        raise LimitExceeded(f"One call gives at most {MAX_RESULTS:,} {what}. Ask for fewer.")
    return found


def _skip(file: "io.BufferedReader[ValueFile]", count: int) -> None:
    while count and (piece := file.peek()):
        ends = min(piece.count(b"\n"), count)
        rest = piece.split(b"\n", ends)[-1] if ends == count else b""
        file.read(len(piece) - len(rest))
        count -= ends


def _line(file: "io.BufferedReader[ValueFile]", kind: Kind) -> str | None:
    offset = file.tell()
    if not (head := file.readline(LINE_BYTES + len(_CRLF))):
        return None
    tail = head
    while not tail.endswith(b"\n") and (more := file.readline(PART_BYTES)):
        tail = tail[-1:] + more
    ending = len(_CRLF) if tail.endswith(_CRLF) else tail.endswith(b"\n")
    length = file.tell() - offset - ending
    if length <= LINE_BYTES:
        return _decoded(head[:length], kind)
    shown = _up_to(head, LINE_BYTES)
    mark = f"[... {length - len(shown)} bytes left out, from offset {offset + len(shown)} ...]"
    return _decoded(shown, kind) + mark


def sought(text: object) -> str:
    if not isinstance(text, str):
        raise checks.wrong_type("text", "a str", text)
    checks.at_most(text, "text", MAX_TEXT)
    if not text:
        raise InvalidInput("text must not be empty.")
    return text


def grep(owned: Owned, text: str, limit: int) -> list[Match]:
    # Inside a JSON string, quotes, backslashes and control characters are stored escaped.
    spellings = [compact_json(text)[1:-1], text] if owned.ref.kind == "json" else [text]
    forms = list(map(to_bytes, dict.fromkeys(spellings)))
    return _first(_matches(ValueFile(owned), forms, owned.ref.kind), limit, "matches")


def _matches(file: ValueFile, forms: list[bytes], kind: Kind) -> Iterator[Match]:
    """A match is taken only once the window holds all that its excerpt needs."""
    pattern = re.compile(b"|".join(map(re.escape, forms)))
    ahead = max(map(len, forms)) + CONTEXT_BYTES + len(_CRLF)
    window, base, line, searched = b"", 0, 1, 0  # `line` is the one that holds `searched`
    is_last = False
    while not is_last:
        piece = file.read(PART_BYTES)
        window, is_last = window + piece, not piece
        stop = len(window) - (0 if is_last else ahead)
        for found in pattern.finditer(window, searched):
            start, end = found.span()
            if start >= stop:
                break
            line += window.count(b"\n", searched, start)
            yield Match(line, base + start, _excerpt(window, start, end, kind))
            line, searched = line + found[0].count(b"\n"), end
        line += window.count(b"\n", searched, resume := max(searched, stop))
        dropped = max(0, resume - CONTEXT_BYTES - 1)
        window, base, searched = window[dropped:], base + dropped, resume - dropped


def _excerpt(window: bytes, start: int, end: int, kind: Kind) -> str:
    before = window[max(0, start - CONTEXT_BYTES - 1) : start].rpartition(b"\n")[2]
    after = re.split(rb"\r?\n", window[end : end + CONTEXT_BYTES + len(_CRLF)], maxsplit=1)[0]
    left = right = ""
    if len(before) > CONTEXT_BYTES:
        left, before = _CUT, before[1 + _continued(before[1:]) :]
    if len(after) > CONTEXT_BYTES:
        right, after = _CUT, _up_to(after, CONTEXT_BYTES)
    return left + _decoded(before + window[start:end] + after, kind) + right


def _up_to(data: bytes, size: int) -> bytes:
    """Cut between two characters. `data` must be longer than `size`."""
    return data[: size - _continued(data[size : size - 4 : -1])]


def _continued(data: bytes) -> int:
    """How many of the first bytes are not the start of a character."""
    found = _CONTINUATION.match(data)
    return found.end() if found else 0


def _decoded(data: bytes, kind: Kind) -> str:
    return data.decode(errors="replace") if kind == "bytes" else to_text(data)
