"""A role and its content, which every JSON format wraps in a way of its own."""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ebbstore import Attachment, Meta, Value
from ebbstore.importers import foreign
from ebbstore.importers.parsing import Calls, ParsedEntry, ParseState, Record
from ebbstore.toolkit import check_name, check_time, clean_name

TIMES = ("timestamp", "created_at")
CONTENT = ("content", "tool_calls", "function_call")
# Where a chat message can say something outside its content.
EXTRA_CONTENT = ("reasoning_content", "reasoning", "refusal", "audio", "annotations")
_CHAT_CONTENT = (*CONTENT, *EXTRA_CONTENT)
_CHAT_FIELDS = {"role", "name", "tool_call_id", *_CHAT_CONTENT, *TIMES}
_DATA_URL = re.compile(r"data:([^,;]*)(?:;[^,;]*)*?;base64,")
# As seconds this is the year 5138, and as milliseconds 1973.
_MILLISECONDS_FROM = 10**11


class Time(NamedTuple):
    at: datetime | None
    in_milliseconds: bool = False


class Messages:
    def __init__(self, state: ParseState) -> None:
        self._state = state
        self._calls = Calls()
        self._turn = 0

    def entries(
        self, role: object, message: Record, time: Time, meta: Meta | None
    ) -> Iterator[ParsedEntry]:
        for entry in self._entries(check_name(role, "The role"), message, time.at, meta):
            if time.in_milliseconds:
                entry = replace(entry, former=replace(entry.former or entry, at=None))
            yield entry

    def time(self, record: Record) -> Time:
        given = next((record[name] for name in TIMES if record.get(name) is not None), None)
        if given is None:
            return Time(None)
        with suppress(ValueError, TypeError, OverflowError, OSError):
            if isinstance(given, str):
                return Time(check_time(datetime.fromisoformat(given), "The time"))
            if given >= _MILLISECONDS_FROM:
                return Time(datetime.fromtimestamp(given / 1000, UTC), in_milliseconds=True)
            return Time(datetime.fromtimestamp(given, UTC))
        self._state.skip("time that is unreadable or has no zone")
        return Time(None)

    def _entries(
        self, role: str, message: Record, at: datetime | None, meta: Meta | None
    ) -> Iterator[ParsedEntry]:
        self._turn += role != "assistant"
        if role in ("tool", "function") or message.get("tool_call_id"):
            yield self._result(message, message.get("tool_call_id"), at, None)
            return
        foreign.check_message(role, message)
        blocks = list(_blocks(message))
        if not blocks:
            foreign.check_no_text(message)
            self._state.skip("empty message")
        for block in blocks:
            match block:
                case {"type": "tool_result"}:
                    yield self._result(block, block.get("tool_use_id"), at, meta)
                    continue
                case (
                    {"id": id, "name": tool}
                    | {"id": id, "function": {"name": tool}}
                    | {"id": id, "custom": {"name": tool}}
                ):
                    self._calls.made(clean_name(id, ""), clean_name(tool, "unknown"), self._turn)
                case {"type": str(kind), "tool_use_id": id, "content": _} if "result" in kind:
                    yield self._result(block, id, at, meta)  # of a tool that the provider ran
                    continue
            foreign.check_block(block)
            yield ParsedEntry(False, role, _block_value(block), at, meta)

    def _result(
        self, result: Record, id: object, at: datetime | None, meta: Meta | None
    ) -> ParsedEntry:
        id = clean_name(id, "")
        tool = self._calls.answered(id, clean_name(result.get("name"), "unknown"))
        meta = meta_of(**meta or {}, call_id=id, is_error=_failed(result))
        entry = ParsedEntry(True, tool, storable(result.get("content")), at, meta)
        if field := result_field(result):
            return entry.revised(value=storable(result[field]))
        if not result.get("content"):
            foreign.check_no_text(result)
        return entry


def result_field(result: Record) -> str | None:
    """Where a result with no content has its value."""
    if result.get("content") in (None, ""):
        return next((name for name in ("output", "result") if result.get(name) is not None), None)
    return None


def meta_of(**fields: object) -> Meta | None:
    return {name: value for name, value in fields.items() if value} or None


def injected(entry: ParsedEntry, what: str) -> ParsedEntry:
    """Text that the agent's program wrote under the user's role."""
    return entry.revised(name="system", meta=meta_of(**entry.meta or {}, injected=what))


def storable(content: object) -> Value:
    if isinstance(content, str | list | dict):
        return content
    return "" if content is None else json.dumps(content)


def _failed(result: Record) -> bool:
    match result:
        case {"is_error": True} | {"isError": True} | {"status": "error"}:
            return True
        case {"content": {"type": str(kind)}}:
            return kind.endswith("_tool_result_error")
    return False


def _blocks(message: Record) -> Iterator[Any]:
    yield from ({name: message[name]} for name in EXTRA_CONTENT if message.get(name))
    for name in CONTENT:
        given = message.get(name)
        yield from (
            b for b in (given if isinstance(given, list) else [given]) if b not in (None, "")
        )


def _block_value(block: object) -> Value | Attachment:
    """Text as text, an embedded image as bytes, and any other block as it is."""
    match block:
        case {"type": "text" | "input_text" | "output_text", "text": str(text), **rest}:
            if not (rest.get("citations") or rest.get("annotations")):
                return text
        case {"type": "image" | "document", "source": {"type": "base64", "data": str(data)} as at}:
            return _decoded(data, at.get("media_type")) or storable(block)
        case {"image_url": {"url": str(url)} | str(url)} if start := _DATA_URL.match(url):
            return _decoded(url[start.end() :], start[1]) or storable(block)
    return storable(block)


def _decoded(data: str, media_type: object) -> Attachment | None:
    try:
        decoded = base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        return None
    return Attachment(decoded, clean_name(media_type, Attachment.media_type))


class Chat:
    """Reads chat messages: OpenAI's, Anthropic's, and those among Responses items."""

    def __init__(self, state: ParseState, messages: Messages) -> None:
        self._state = state
        self._messages = messages

    def read(self, record: Record) -> Iterable[ParsedEntry] | None:
        if "role" not in record:
            return None
        read = {*_CHAT_FIELDS, result_field(record)}
        if record.get("type") == "message":
            read.add("type")
        unread = [name for name, value in record.items() if name not in read and value is not None]
        if unread and record.keys().isdisjoint({*_CHAT_CONTENT, result_field(record)}):
            raise foreign.without_content(unread)
        for name in unread:
            self._state.skip("field", name)
        meta = meta_of(name=clean_name(record.get("name"), ""))
        return self._messages.entries(record["role"], record, self._messages.time(record), meta)
