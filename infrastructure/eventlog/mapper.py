"""Events as bytes: a line of JSON, then the value's preview as it is.

Left unescaped, a preview takes no more than its own size and is read without being parsed.
"""

import dataclasses
import json
import os
from base64 import b64encode
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cache
from hashlib import sha256
from typing import Any, NamedTuple, TypedDict, get_args, get_origin, get_type_hints

import msgspec
import orjson
from eventsourcing import persistence
from eventsourcing.persistence import StoredEvent
from xxhash import xxh3_64_hexdigest

from ebbstore.domain import (
    conversation_events,
    message,
    output,
    queues,
    schedules,
    stream_events,
    submission_events,
    usage,
)
from ebbstore.domain.errors import StoreCorrupt, UnsupportedFormat
from ebbstore.domain.event import EVENT_TYPES, Event
from ebbstore.domain.records import Wait, assemble
from ebbstore.domain.refs import Ref, is_inline
from ebbstore.domain.text import from_json, to_bytes, to_text, well_formed

# Importing these defines every event type.
_MODULES = (
    conversation_events,
    message,
    output,
    queues,
    schedules,
    stream_events,
    submission_events,
    usage,
)
Fields = dict[str, Any]
_Converters = list[tuple[str, Callable[[Any], Any]]]
UNREADABLE = ValueError, KeyError, TypeError, AttributeError, OverflowError, msgspec.DecodeError
_SALT_BYTES = 9
_parse_time = datetime.fromisoformat


@dataclasses.dataclass(frozen=True)
class MappedEvent(StoredEvent):
    """Keeps the event beside its bytes, so that the views need not decode what was just encoded."""

    event: Event


class Mapper(persistence.Mapper[str]):
    def __init__(self) -> None:
        """This module stands in for the library's transcoder, compressor and cipher."""

    def to_stored_event(self, event: Any) -> MappedEvent:
        stored = {
            "originator_id": event.originator_id,
            "originator_version": event.originator_version,
            "topic": event.TOPIC,
            "state": _encode(event),
            "event": event,
        }
        return assemble(MappedEvent, stored)

    def to_domain_event(self, stored: StoredEvent) -> Event:
        id, version = str(stored.originator_id), stored.originator_version
        return decode(id, version, stored.topic, stored.state)


MAPPER = Mapper()


def stub(event: Event) -> bytes:
    """What a page holds in place of a redacted event, which no longer matches its digest."""
    name = f"{event.originator_id} {event.originator_version} {event.TOPIC}\n"
    return name.encode() + _encode(event, {"stub": True})


def is_stub(content: bytes) -> bool:
    return content.startswith(b'{"stub":true,')


def _encode(event: Event, first: Fields | None = None) -> bytes:
    header = {name: value for name, value in event.__dict__.items() if value is not None}
    if first:
        header = first | header
    elif "ref" in header or "meta" in header:
        # A redaction takes this along, so that the event's digest then confirms no guess.
        header["salt"] = b64encode(os.urandom(_SALT_BYTES)).decode()
    del header["originator_id"], header["originator_version"]
    if header.get("at") == event.timestamp:
        del header["at"]
    if event.class_version > 1:
        header["class_version"] = event.class_version
    for name, convert in _plan(event.TOPIC).writers:
        if name in header:
            header[name] = convert(header[name])
    ref: Ref | None = getattr(event, "ref", None)
    body = to_bytes(header.pop("exact", ref.preview)) if ref else b""
    return orjson.dumps(header, option=orjson.OPT_APPEND_NEWLINE) + body


def fields_of(topic: str, content: bytes) -> Fields:
    """An event as plain JSON, in its class's present version. Raises one of UNREADABLE."""
    line, _, body = content.partition(b"\n")
    fields: Fields = orjson.loads(line)
    if fields.pop("salt", None):
        fields.pop("mask", None)  # of format 1
    else:
        fields.pop("stub", None)
    if "copied" in fields and "at" not in fields:
        fields["at"] = fields["timestamp"]
    if (ref := fields.get("ref")) and (exact := _complete(ref, body)):
        fields["exact"] = exact
    if "meta" in fields:
        fields["meta"] = from_json(fields["meta"])
    if EVENT_TYPES[topic].class_version > 1 or "class_version" in fields:
        _upcast(EVENT_TYPES[topic], fields)
    return fields


def _complete(ref: Fields, body: bytes) -> str | None:
    """Give a ref what the event's body says. Returns a small text that has lone surrogates."""
    if "size" not in ref:
        ref["size"], ref["sha256"] = len(body), sha256(body).hexdigest()
        ref["xxh3"] = xxh3_64_hexdigest(body)
    try:
        ref["preview"] = body.decode()
    except UnicodeDecodeError:
        ref["preview"] = well_formed(exact := to_text(body))
        return exact
    return None


def _upcast(event_type: type[Event], fields: Fields) -> None:
    version = fields.pop("class_version", 1)
    if version > event_type.class_version:
        raise UnsupportedFormat(
            f"The log has a newer version of {event_type.TOPIC}. Upgrade ebbstore."
        )
    while version < event_type.class_version:
        getattr(event_type, f"upcast_v{version}_v{version + 1}")(fields)
        version += 1


class _StoredRef(TypedDict, total=False):
    id: str
    kind: str
    size: int
    sha256: str
    xxh3: str
    media_type: str
    truncated: bool
    name: str | None
    expires_at: datetime | None


class Summary(msgspec.Struct, gc=False):
    """What a timeline shows of an event. `text` is its value, if the event holds all of that."""

    conversation: str
    entry: int
    timestamp: datetime
    at: datetime | None = None
    role: str | None = None
    tool: str | None = None
    meta: str | None = None
    submission: str | None = None
    attempt: int | None = None
    purpose: str | None = None
    repeats: str | None = None
    redacted: bool = False
    ref: _StoredRef | None = None
    class_version: int = 1
    id: str = ""
    kind: str | None = None
    text: str | None = None


_summarise = msgspec.json.Decoder(Summary).decode
_TYPES = {
    topic.encode(): (each, getattr(each, "KIND", None)) for topic, each in EVENT_TYPES.items()
}


def summary(event: bytes) -> Summary:
    """Several times faster than `decode`, as it skips most fields. Raises one of UNREADABLE."""
    end = event.index(10, start := event.index(10) + 1)  # of its two lines
    (id, _, topic), line = event[: start - 1].split(), event[start:end]
    event_type, kind = _TYPES[topic]
    if event_type.class_version > 1 or (found := _summarise(line)).class_version > 1:
        _upcast(event_type, fields := orjson.loads(line))
        found = msgspec.convert(fields, Summary)
    found.id, found.kind = id.decode(), kind
    ref: Any = found.ref
    if ref:
        exact = _complete(ref, event[end + 1 :])
        found.text = None if ref["truncated"] and not exact else exact or ref["preview"]
    return found


def decode(id: str, version: int, topic: str, content: bytes) -> Event:
    try:
        event_type = EVENT_TYPES[topic]
        fields = fields_of(topic, content)
        for name, convert in _plan(topic).readers:
            if name in fields:
                fields[name] = convert(fields[name])
        # A field that was renamed with no upcast would otherwise surface as an AttributeError.
        if not fields.keys() <= event_type.__dataclass_fields__.keys():
            raise KeyError
    except UNREADABLE as error:
        raise unreadable(f"Event {version} of {id!r}" if id else "A page") from error
    fields["originator_id"], fields["originator_version"] = id, version
    return assemble(event_type, fields)


def unreadable(what: str) -> StoreCorrupt:
    return StoreCorrupt(f"{what} in the log is damaged. Run `ebbstore verify`.")


def make_ref(fields: Fields) -> Ref:
    if expires_at := fields["expires_at"]:
        fields["expires_at"] = _parse_time(expires_at)
    return assemble(Ref, fields)


def _make_wait(fields: Fields) -> Wait:
    return Wait(fields["kind"], fields["name"], fields["until"] and _parse_time(fields["until"]))


def defaults(topic: str) -> Fields:
    """The fields that an event's content may lack: those that are None, or newer than it."""
    fields = dataclasses.fields(EVENT_TYPES[topic])
    return {f.name: f.default for f in fields if isinstance(f.default, str | None)}


def _without_preview(ref: Ref) -> Fields:
    fields = vars(ref).copy()
    del fields["preview"]
    if is_inline(ref.kind, ref.size):  # the event holds the value, which gives these
        del fields["size"], fields["sha256"], fields["xxh3"]
    return fields


class _Plan(NamedTuple):
    """How to write and read each field that is not plain JSON."""

    writers: _Converters
    readers: _Converters


@cache
def _plan(topic: str) -> _Plan:
    writers: _Converters = []
    readers: _Converters = []
    event_type = EVENT_TYPES[topic]
    hints = get_type_hints(event_type)
    for field in dataclasses.fields(event_type):
        name, hint = field.name, hints[field.name]
        options = (hint, *get_args(hint))
        if name == "meta":
            # Users' JSON travels as a string, because orjson would change NaN and huge integers.
            writers.append((name, json.JSONEncoder(separators=(",", ":")).encode))
        elif hint is Ref:
            writers.append((name, _without_preview))
            readers.append((name, make_ref))
        elif hint == Ref | None:
            readers.append((name, make_ref))
        elif Wait in options:
            readers.append((name, lambda waits: tuple(map(_make_wait, waits))))
        elif Ref in options:
            readers.append((name, lambda refs: tuple(map(make_ref, refs))))
        elif get_origin(hint) is tuple:
            readers.append((name, tuple))
        elif datetime in options:
            readers.append((name, _parse_time))
        elif timedelta in options:
            writers.append((name, timedelta.total_seconds))
            readers.append((name, lambda seconds: timedelta(0, seconds)))
    return _Plan(writers, readers)
