"""Claude Code records and OpenAI chat messages. Both wrap a role and its content."""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from ebbstore.domain import checks
from ebbstore.domain.errors import InvalidInput
from ebbstore.domain.refs import Attachment, Meta, Value
from ebbstore.importers.source import Calls, Piece, Reading
from ebbstore.integrations.session_items import label

_DATA_URL = re.compile(r"data:([^,;]*)(?:;[^,;]*)*?;base64,")
_PROMPT_FIELDS = ("system", "instructions", "tools", "functions")
_TIMES = ("timestamp", "created_at")
# Where a chat message can say something outside its content.
_ASIDES = ("reasoning_content", "reasoning", "refusal", "audio", "annotations")
_CHAT_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", "function_call"}


class Transcript:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._calls = Calls()
        self._turn = 0

    def pieces(self, records: Iterable[object]) -> Iterator[Piece]:
        wrapped = False
        for number, record in enumerate(records):
            if wrapped or (number and _messages_in(record) is not None):
                raise InvalidInput("A second conversation starts here. Keep one to a file.")
            if (messages := _messages_in(record)) is None:
                yield from self._record(record)
                continue
            wrapped, place = True, self._reading.place
            assert isinstance(record, dict)
            for field in record.keys() & _PROMPT_FIELDS:
                self._reading.skip(f"request's {field}")
            for index, message in enumerate(messages, 1):
                self._reading.place = f"{place}, message {index}"
                yield from self._record(message)

    def _record(self, record: Any) -> Iterator[Piece]:
        match record:
            case {"role": role}:
                for name in record.keys() - {*_CHAT_FIELDS, *_ASIDES, *_TIMES}:
                    if record[name] is not None:
                        self._reading.skip("field", name)
                meta = _meta(name=label(record.get("name"), ""))
                yield from self._message(role, record, self._time(record), meta)
            case {"message": {"content": _} as message}:
                role = message.get("role") or record.get("type")
                yield from self._message(role, message, self._time(record), _origin(record))
            case {"type": "user" | "assistant" as role}:
                raise InvalidInput(f"This {role} record has no message with content.")
            case {"type": "system", "content": str(text)} if text:
                yield Piece(False, "system", text, self._time(record), _origin(record))
            case {"type": str(kind)}:
                self._reading.skip("record", kind)
            case _:
                raise InvalidInput(
                    'This is neither a chat message, an object with a "role", '
                    'nor a Claude Code record, an object with a "type".'
                )

    def _message(
        self, role: object, message: dict[str, Any], at: datetime | None, meta: Meta | None
    ) -> Iterator[Piece]:
        role = checks.name(role, "The role")
        self._turn += role != "assistant"
        if role in ("tool", "function") or message.get("tool_call_id"):
            yield self._result(message, message.get("tool_call_id"), at, None)
            return
        blocks = list(_blocks(message))
        if not blocks:
            self._reading.skip("empty message")
        for block in blocks:
            match block:
                case {"type": "tool_result"}:
                    yield self._result(block, block.get("tool_use_id"), at, meta)
                    continue
                case {"id": id, "name": tool} | {"id": id, "function": {"name": tool}}:
                    self._calls.made(label(id, ""), label(tool, "unknown"), self._turn)
                case {"id": id, "custom": {"name": tool}}:
                    self._calls.made(label(id, ""), label(tool, "unknown"), self._turn)
                case {"type": str(kind), "tool_use_id": id, "content": _} if "result" in kind:
                    yield self._result(block, id, at, meta)  # of a tool that the provider ran
                    continue
            yield Piece(False, role, _said(block), at, meta)

    def _result(
        self, result: dict[str, Any], id: object, at: datetime | None, meta: Meta | None
    ) -> Piece:
        id = label(id, "")
        tool = self._calls.answered(id, label(result.get("name"), "unknown"))
        meta = _meta(**meta or {}, call_id=id, is_error=result.get("is_error") is True)
        return Piece(True, tool, _storable(result.get("content")), at, meta)

    def _time(self, record: dict[str, Any]) -> datetime | None:
        given = next((record[name] for name in _TIMES if record.get(name) is not None), None)
        if given is None:
            return None
        with suppress(ValueError, TypeError, OverflowError, OSError):
            if isinstance(given, str):
                return checks.moment(datetime.fromisoformat(given), "The time")
            return datetime.fromtimestamp(given, UTC)
        self._reading.skip("time that is unreadable or has no zone")
        return None


def _messages_in(record: object) -> list[object] | None:
    """The list in a saved request, or in a line of a training file."""
    match record:
        case {"messages": list(messages), **rest} if "role" not in rest and "type" not in rest:
            return messages
    return None


def _meta(**fields: object) -> Meta | None:
    return {name: value for name, value in fields.items() if value} or None


def _origin(record: dict[str, Any]) -> Meta | None:
    return _meta(uuid=label(record.get("uuid"), ""), sidechain=record.get("isSidechain") is True)


def _blocks(message: dict[str, Any]) -> Iterator[Any]:
    yield from ({name: message[name]} for name in _ASIDES if message.get(name))
    for name in ("content", "tool_calls", "function_call"):
        given = message.get(name)
        yield from (
            b for b in (given if isinstance(given, list) else [given]) if b not in (None, "")
        )


def _said(block: object) -> Value | Attachment:
    """Text as text, an embedded image as bytes, and any other block as it is."""
    match block:
        case {"type": "text" | "input_text" | "output_text", "text": str(text), **rest}:
            if not (rest.get("citations") or rest.get("annotations")):
                return text
        case {"type": "image" | "document", "source": {"type": "base64", "data": str(data)} as at}:
            return _decoded(data, at.get("media_type")) or _storable(block)
        case {"image_url": {"url": str(url)} | str(url)} if start := _DATA_URL.match(url):
            return _decoded(url[start.end() :], start[1]) or _storable(block)
    return _storable(block)


def _decoded(data: str, media_type: object) -> Attachment | None:
    try:
        decoded = base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        return None
    return Attachment(decoded, label(media_type, Attachment.media_type))


def _storable(content: object) -> Value:
    if isinstance(content, str | list | dict):
        return content
    return "" if content is None else json.dumps(content)
