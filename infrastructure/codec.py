"""Events as bytes: a line of JSON, then the value's preview as it is.

Left unescaped, a preview takes no more than its own size and is read without being parsed.
"""

import dataclasses
import json
import os
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

import orjson

import ebbstore.projections  # noqa: F401  (defines every event type)
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.domain.event import EVENT_TYPES, Event
from ebbstore.domain.records import assemble
from ebbstore.domain.refs import MEDIA_TYPES, Ref
from ebbstore.domain.text import to_bytes, to_text, well_formed

Fields = dict[str, Any]
_Converters = list[tuple[str, Callable[[Any], Any]]]
UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, OverflowError)
_REF_NAMES = frozenset(Ref.__dataclass_fields__)
_parse_time = datetime.fromisoformat


def encode(event: Event) -> bytes:
    header = {name: value for name, value in vars(event).items() if value is not None}
    del header["originator_id"], header["originator_version"]
    # Without this, the digest that outlives an erasure would confirm a guess at the content.
    header["salt"] = os.urandom(12).hex()
    for name, convert in _plan(event.TOPIC)[0]:
        if name in header:
            header[name] = convert(header[name])
    ref: Ref | None = getattr(event, "ref", None)
    body = to_bytes(header.pop("exact", ref.preview)) if ref else b""
    return orjson.dumps(header, option=orjson.OPT_APPEND_NEWLINE) + body


def split(content: bytes) -> Fields:
    """The fields as plain JSON, with the preview back in its ref. Raises one of UNREADABLE."""
    line, _, body = content.partition(b"\n")
    fields: Fields = orjson.loads(line)
    del fields["salt"]
    if ref := fields.get("ref"):
        try:
            ref["preview"] = body.decode()
        except UnicodeDecodeError:  # a small text with lone surrogates, which no preview has
            fields["exact"] = to_text(body)
            ref["preview"] = well_formed(fields["exact"])
    if "meta" in fields:
        fields["meta"] = json.loads(fields["meta"])
    return fields


def decode(id: str, version: int, topic: str, content: bytes) -> Event:
    try:
        event_type = EVENT_TYPES[topic]
        fields = split(content)
        for name, convert in _plan(topic)[1]:
            if name in fields:
                fields[name] = convert(fields[name])
        # `assemble` trusts its fields, so a damaged name would surface as an AttributeError.
        if not fields.keys() <= event_type.__dataclass_fields__.keys():
            raise KeyError
    except UNREADABLE as error:
        raise unreadable(f"Event {version} of {id!r}") from error
    fields["originator_id"], fields["originator_version"] = id, version
    return assemble(event_type, fields)


def unreadable(what: str) -> StoreCorrupt:
    return StoreCorrupt(f"{what} in the log is damaged. Run `ebbstore verify`.")


def make_ref(fields: Fields) -> Ref:
    if not fields.keys() <= _REF_NAMES or fields["kind"] not in MEDIA_TYPES:
        raise KeyError
    if expires_at := fields["expires_at"]:
        fields["expires_at"] = _parse_time(expires_at)
    return assemble(Ref, fields)


@cache
def defaults(topic: str) -> Fields:
    """The fields that an event leaves out of its content when they are None."""
    return {f.name: None for f in dataclasses.fields(EVENT_TYPES[topic]) if f.default is None}


def _without_preview(ref: Ref) -> Fields:
    fields = vars(ref).copy()
    del fields["preview"]
    return fields


@cache
def _plan(topic: str) -> tuple[_Converters, _Converters]:
    """How to write and read each field that is not plain JSON."""
    writers: _Converters = []
    readers: _Converters = []
    event_type = EVENT_TYPES[topic]
    hints = get_type_hints(event_type)
    for field in dataclasses.fields(event_type):
        name, hint = field.name, hints[field.name]
        options = (hint, *get_args(hint))
        if name == "meta":
            # Users' JSON travels as a string, because orjson would change NaN and huge integers.
            writers.append((name, lambda meta: json.dumps(meta, separators=(",", ":"))))
        elif hint is Ref:
            writers.append((name, _without_preview))
            readers.append((name, make_ref))
        elif Ref in options:
            readers.append((name, lambda refs: tuple(map(make_ref, refs))))
        elif get_origin(hint) is tuple:
            readers.append((name, tuple))
        elif datetime in options:
            readers.append((name, _parse_time))
        elif timedelta in options:
            writers.append((name, timedelta.total_seconds))
            readers.append((name, lambda seconds: timedelta(0, seconds)))
    return writers, readers
