"""What `run_turn` streamed in format 2, whose streams kept no parts, rebuilt from its entries."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from ebbstore import Entry
from ebbstore.integrations.core.session_items import (
    MARK,
    STANDS_FOR,
    describe,
    result_text,
    text_of,
    unpack,
)
from ebbstore.toolkit import ANSWERED, ASKED
from ebbstore.toolkit.values import preview

TypedChunk: TypeAlias = tuple[str, Any]  # a chunk's type and data

_LOADED = 2**18  # a larger result in JSON is mostly images


class PartRebuilder:
    """One turn's streams, in order. The text is each stream's own, and the entries add the rest."""

    def __init__(self) -> None:
        self._given = self._streams = 0

    def stream(self, number: int, text: str, entries: Sequence[Entry]) -> Iterator[TypedChunk]:
        """`entries` are the turn's, with the values that `needs` chooses."""
        if number == self._streams:  # or the client has had an earlier stream's chunks
            self._streams, has_asked = number + 1, False
            for type, data in list(_chunks(entries))[self._given :]:
                if type == "text":
                    data = data if text.startswith(data) else f"\n\n{data}"
                    if not text.startswith(data):
                        break
                    text = text[len(data) :]
                elif type == ANSWERED and has_asked and not text:
                    break  # the wait ended this stream
                self._given, has_asked = self._given + 1, has_asked or type == ASKED
                yield type, data
        if text:
            yield "text", text


def is_from_run_turn(entries: Sequence[Entry]) -> bool:
    """Whether that `run_turn` began them. Another handler may not have meant its calls to show."""
    first = next((entry for entry in entries if entry.meta and MARK in entry.meta), None)
    return bool(first and first.meta and "question" in first.meta[MARK] and not first.repeats)


def needs(entry: Entry) -> bool:
    """Whether the rebuilder reads its sidecar."""
    if entry.kind == "output":
        return bool(entry.ref and entry.ref.kind == "json" and entry.ref.size <= _LOADED)
    return entry.role in (ASKED, ANSWERED) or MARK in (entry.meta or {})


def _chunks(entries: Sequence[Entry]) -> Iterator[TypedChunk]:
    tools: dict[str, str] = {}
    refused = set()
    for entry in entries if is_from_run_turn(entries) else ():
        meta = entry.meta or {}
        if entry.role in (ASKED, ANSWERED) and isinstance(entry.value, dict):
            if entry.value.get("approved") is False:
                refused.add(entry.value.get("call_id"))
            yield entry.role, entry.value
        elif MARK in meta and "question" not in meta[MARK]:
            item = _item(entry)
            kind, call = str(item.get("type", "message")), describe(item)
            if kind == "reasoning" or item.get("role") == "assistant":
                if STANDS_FOR not in meta and (text := text_of(item)):
                    yield "reasoning" if kind == "reasoning" else "text", text
            elif kind.endswith("_call") and kind != "tool_search_call":
                tools[call["call_id"]] = call["tool"]
                yield "tool_call", call
            elif kind.endswith("_output") and (id := call["call_id"]) in tools:
                field = "error" if meta.get("is_error") or id in refused else "output"
                refused.discard(id)
                given = result_text(item.get("output"))
                output = given if entry.value is None else preview(given)
                yield "tool_result", {"call_id": id, "tool": tools[id], field: output}


def _item(entry: Entry) -> dict[str, Any]:
    assert entry.meta and entry.ref
    if entry.value is not None:
        return unpack(entry.meta, entry.value)
    text = entry.ref.preview if entry.ref.kind == "text" else None
    return {**entry.meta[MARK].get("fields", {}), "output": text}
