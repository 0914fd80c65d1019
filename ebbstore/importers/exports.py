"""Reads what `ebbstore export` wrote. It makes only messages and outputs, which no worker runs."""

import base64
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from hashlib import sha256
from typing import IO, Any

from cachetools import LRUCache

from ebbstore import Attachment, InvalidInput, Meta, Value
from ebbstore.importers.parsing import ParsedEntry, ParseState, Record, Spilled
from ebbstore.integrations.core import session_items
from ebbstore.toolkit import MAX_META, MAX_TITLE, check_meta, check_name, check_time, json_size
from ebbstore.toolkit.entries import PURPOSES
from ebbstore.toolkit.questions import first_words

FORMAT, VERSION = "ebbstore.export", 1

_IN_MEMORY = 2**20
_TURNS = 4  # a turn's copies of its answer come within it, or early in the next
_ROLES = {"submission": "user", "stream": "assistant"}


def is_header(record: object) -> bool:
    return isinstance(record, dict) and record.get("type") == FORMAT


class Export:
    """`spill` is a temporary file, in which large bytes wait until they are written."""

    def __init__(self, records: Iterable[object], state: ParseState, spill: IO[bytes]) -> None:
        self._records, self._state, self._spill = iter(records), state, spill
        header = self._take(FORMAT)
        if header.get("version") != VERSION:
            raise InvalidInput("This export is of another version. Upgrade ebbstore to read it.")
        self.has_many = header.get("owner") is not None
        self._at = _time(header.get("at"))
        self._answers = LRUCache[str, dict[str, str]](_TURNS)  # by turn, its streams' texts by id

    def entries(
        self, pattern: str, of_thread: Callable[[str], str]
    ) -> Iterator[tuple[str, ParsedEntry | None]]:
        """None opens a conversation, which may have no entries."""
        name, entries = None, 0
        while True:
            record = self._take("conversation", "end", *(("entry", "chunk") if name else ()))
            if record["type"] == "conversation":
                yield (name := self._open(record, pattern, of_thread)), None
            elif record["type"] == "entry" and name:
                entries += 1
                yield from ((name, each) for each in self._entry(record))
            elif record["type"] == "end":
                break
        counts = record.get("conversations"), record.get("entries")
        if counts != (len(self._state.details), entries):
            raise InvalidInput("Lines of this export are missing, or were added.")
        for _ in self._records:
            raise InvalidInput("More follows the end of the export. Keep one to a file.")

    def _take(self, *types: str) -> Record:
        for record in self._records:
            if isinstance(record, dict) and record.get("type") in types:
                return record
            raise InvalidInput(f"An export has a line of the type {' or '.join(types)} here.")
        raise InvalidInput("This export is cut short: it has no end line. Export it again.")

    def _open(self, record: Record, pattern: str, of_thread: Callable[[str], str]) -> str:
        name = pattern.replace("{session}", check_name(record.get("id"), "id"))
        if record.get("thread") is not None and "{session}" in pattern:
            # It had gone on in a later conversation, which this store would never come to.
            name = of_thread(pattern.replace("{session}", check_name(record["thread"], "thread")))
        if check_name(name, "conversation") in self._state.details:
            raise InvalidInput(f"This export has the conversation {name!r} twice.")
        owner, title = record.get("owner"), record.get("title")
        self._state.details[name] = {
            "owner": None if owner is None else check_name(owner, "owner"),
            "title": title if title in (None, "") else check_name(title, "title", MAX_TITLE),
            "meta": check_meta(record.get("meta")),
        }
        if record.get("paused") is True:
            self._state.paused.add(name)
        if record.get("schedules"):
            self._state.skip("conversation's schedules")
        if record.get("holds"):
            self._state.skip("legal hold")
        if record.get("erase_at"):
            self._state.skip("deadline of a conversation")
        elif record.get("retained") is True:
            self._state.never_erased.add(name)
        return name

    def _entry(self, record: Record) -> Iterator[ParsedEntry]:
        match record:
            case {"kind": "message" | "output" as kind, "values": 1 as count}:
                name, marks = record.get("tool" if kind == "output" else "role"), {}
                if record.get("purpose") in PURPOSES:
                    marks = {"imported_from": record["purpose"]}
            case {"kind": "submission" | "stream" as kind, "values": int(count)}:
                name = _ROLES[kind]
                marks = {"imported_from": kind, "imported_state": record.get("state")}
            case _:
                raise InvalidInput('This entry has no valid "kind" and "values".')
        at, meta = _time(record.get("at")), check_meta(record.get("meta"))
        id = _id(record, "id") if kind in _ROLES else None
        if (turn := id if kind == "submission" else _id(record, "submission")) and marks:
            marks["imported_turn"] = turn
        entry = ParsedEntry(kind == "output", check_name(name, "Its role or tool"), "", at, None)
        entry = replace(
            entry,
            hidden=record.get("retracted") is True,
            notes=check_meta(record.get("notes")),
            id=id,
        )
        if not count:
            self._state.skip("stream with no message")
        for slot in range(count):
            if slot:
                meta, marks = None, {"imported_from": "attachment"}
                entry = replace(entry, notes=None, id=None)
            line = self._take("value")
            if line.get("expired") is True:
                self._state.skip("expired value, left as a preview")
                value, own = _stand_in(line), marks | {"preview_only": True}
                yield replace(entry, value=value, meta=self._marked(meta, own))
            else:
                whole = replace(entry, value=self._value(line), keep=self._keep(line))
                if kind == "stream" and turn and id and isinstance(whole.value, str):
                    self._answers.setdefault(turn, {})[id] = whole.value
                repeats = self._source(record, meta, whole.value) if kind == "message" else None
                yield replace(whole, meta=self._marked(meta, marks), repeats=repeats)

    def _source(self, record: Record, meta: Meta | None, value: object) -> str | None:
        """The submission or stream whose words a message repeats, by its id in the export."""
        repeats, turn = _id(record, "repeats"), _id(record, "submission")
        if repeats == "answer":
            # With no turn to stand for all of an answer's streams, it takes the one with its words.
            streams = self._answers.get(turn or "", {})
            words = first_words(value)
            holders = [id for id, text in streams.items() if words in text] or [*streams]
            return holders[-1] if holders else None
        note = (meta or {}).get(session_items.MARK)
        # In format 2, a question's marker named only its turn.
        is_marker = isinstance(note, dict) and "question" in note and "follow_up" not in note
        return repeats or (turn if is_marker else None)

    def _marked(self, meta: Meta | None, marks: Meta) -> Meta | None:
        if not marks:
            return meta
        if json_size(both := (meta or {}) | marks) <= MAX_META:
            return both
        self._state.skip("meta with no room for the import's marks")
        return marks

    def _keep(self, line: Record) -> timedelta | None:
        """The time that it had left. One that only a hold kept gets the store's retention."""
        if line.get("expires_at") is None:
            return timedelta.max
        left = _time(line["expires_at"]) - self._at
        return left if left > timedelta(0) else None

    def _value(self, line: Record) -> Value | Attachment:
        kind, size = line.get("kind"), line.get("size")
        if kind not in ("text", "json", "bytes") or not isinstance(size, int):
            raise InvalidInput('This value has no valid "kind" and "size".')
        pieces = self._pieces(size, line.get("sha256"))
        if kind == "bytes":
            media_type, name = check_name(line.get("media_type"), "media_type"), line.get("name")
            name = None if name is None else check_name(name, "name")
            data = b"".join(pieces) if size <= _IN_MEMORY else self._spilled(pieces, size)
            return Attachment(data, media_type, name)
        whole = b"".join(pieces)
        try:
            text = whole.decode("utf-8", "surrogatepass")
            parsed = json.loads(text) if kind == "json" else text
        except (ValueError, RecursionError):
            raise InvalidInput(f"This value is not valid {kind}.") from None
        return parsed if isinstance(parsed, dict | list) else text

    def _spilled(self, pieces: Iterable[bytes], size: int) -> Spilled:
        start = self._spill.seek(0, os.SEEK_END)
        for piece in pieces:  # not writelines, for which a spooled file holds all in memory
            self._spill.write(piece)
        self._spill.flush()
        return Spilled(self._spill.fileno(), start, start + size)

    def _pieces(self, size: int, expected: object) -> Iterator[bytes]:
        digest = sha256()
        while size > 0:
            digest.update(piece := _part(self._take("part")))
            size -= len(piece)
            yield piece
        if size or digest.hexdigest() != expected:
            raise InvalidInput("The value that ends here does not match its size and SHA-256.")


def _id(record: Record, field: str) -> str | None:
    return None if record.get(field) is None else check_name(record[field], field)


def _part(record: Record) -> bytes:
    try:
        if "text" in record:
            return str.encode(record["text"])
        return base64.b64decode(record["base64"], validate=True)
    except (KeyError, TypeError, ValueError):
        raise InvalidInput('This part has no valid "text" or "base64".') from None


def _stand_in(line: Record) -> Record:
    """Not the bare preview, which a reader who ignores `meta` would take for the value."""
    names = "expired", "kind", "media_type", "name", "size", "sha256", "preview"
    return {name: line.get(name) for name in names}


def _time(text: Any) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        raise InvalidInput("A time here is missing, or is not in ISO 8601.") from None
    return check_time(moment, "The time")
