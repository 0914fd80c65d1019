"""What a redaction leaves of the events that it rewrites."""

import re
from collections.abc import Collection
from typing import Any

import msgspec

from ebbstore.domain import frameworks
from ebbstore.domain.conversation_events import EntryAnnotated
from ebbstore.domain.entry import EntryAdded, ValueEvent, Written
from ebbstore.domain.event import Event
from ebbstore.domain.frameworks import REMOVED
from ebbstore.domain.records import amend
from ebbstore.domain.refs import Measure, is_inline, serialise
from ebbstore.domain.stream_events import StreamMessageKept
from ebbstore.domain.submission_events import (
    SubmissionAdmitted,
    SubmissionRequeued,
    SubmissionSettled,
)

_TITLE = 16  # characters, from which the start of a text counts as a copy of it
_FIELD_NAME = re.compile("[a-z_]*")
_HEADING = re.compile("title|prompt|summary")  # in the key of a text that is no field's name


def emptied(event: Event, message: object) -> Event | None:
    """An event of a redacted entry, or None if it has no content.

    `message` is the entry's value, if that is a framework's message.
    """
    changes: dict[str, Any] = {}
    if isinstance(event, EntryAnnotated):
        changes["meta"] = None
    if isinstance(event, EntryAdded):
        is_marked = event.meta and frameworks.note_of(event.meta) is not None
        changes |= {"redacted": True, "meta": frameworks.outline(event.meta) if is_marked else None}
    if isinstance(event, ValueEvent):
        outline = isinstance(message, dict) and _valued(event, frameworks.outline(message))
        changes |= outline or _valued(event, REMOVED)
    if isinstance(event, SubmissionAdmitted):
        changes["attachments"] = ()
    return amend(event, **changes) if changes else None


def trimmed(event: Event) -> Event | None:
    """An event of a turn that has a redacted entry, without what may quote that unseen."""
    changes: dict[str, Any] = {
        name: None for name in ("parts", "traceback") if getattr(event, name, None)
    }
    if (
        isinstance(event, StreamMessageKept | SubmissionRequeued | SubmissionSettled)
        and event.error
    ):
        is_blocked = event.error.startswith(frameworks.TRIPWIRE)  # which keeps its answer unseen
        changes["error"] = frameworks.TRIPWIRE if is_blocked else REMOVED
    return amend(event, **changes) if changes else None


def _valued(event: ValueEvent, value: object) -> dict[str, Any]:
    """Nothing, unless the event can hold that value."""
    kind, data = serialise(value)
    assert isinstance(data, bytes)
    (measure := Measure(kind)).update(data)
    ref, exact = measure.describe(event.ref.id)
    return {"ref": ref, "exact": exact} if is_inline(kind, measure.size) else {}


def masked(event: Written, texts: Collection[str], is_own: bool) -> Written | None:
    """A framework's record without its copies of these texts, as in a raw input or a title.

    Each gives way to as many stars, since it may lie within MessagePack, which is kept as Latin-1.
    One that `is_own`, of a turn that has a redacted entry, loses its errors too.
    """
    packed = {
        (whole := msgspec.msgpack.encode(text).decode("latin-1")): (
            whole[: -(size := len(text.encode()))] + "*" * size
        )
        for text in texts
        if not _FIELD_NAME.fullmatch(text)
    }

    lines = {" ".join(text.split()) for text in texts}

    def mask(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {key: mask(item, key) for key, item in value.items()}
        if isinstance(value, list):
            if is_own and value[1:2] == ["__error__"]:  # a write of LangGraph's
                return [*value[:2], ["null", ""]]
            return list(map(mask, value))
        if not isinstance(value, str) or (
            _FIELD_NAME.fullmatch(value) and not _HEADING.search(key)
        ):
            return value
        start = (line := " ".join(value.split())).rstrip(".… ")
        if line in lines or (len(start) >= _TITLE and any(t.startswith(start) for t in lines)):
            return "*" * len(value)
        for copy, stars in packed.items():
            value = value.replace(copy, stars)
        return value

    changes = _valued(event, new) if repr(new := mask(old := event.value())) != repr(old) else {}
    if repr(meta := mask(event.meta)) != repr(event.meta):
        changes["meta"] = meta
    return amend(event, **changes) if changes else None
