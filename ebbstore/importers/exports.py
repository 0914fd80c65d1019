"""Reads what `ebbstore export` wrote. Its turns come as settled ones, which no worker runs."""

import base64
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from hashlib import sha256
from typing import IO, Any

from ebbstore import Attachment, Chunk, InvalidInput, Ref, Value
from ebbstore.importers.parsing import ParsedEntry, ParseState, Record, Spilled
from ebbstore.toolkit import MAX_TITLE, check_count, check_json, check_meta, check_name, check_time
from ebbstore.toolkit.entries import INLINE_BYTES, PURPOSES, PastEntry

FORMAT, VERSION = "ebbstore.export", 1

_IN_MEMORY = 2**20
_ENDED = None, "completed", "failed", "aborted", "interrupted"
_ID = re.compile("[0-9a-f]{32}")


def is_header(record: object) -> bool:
    return isinstance(record, dict) and record.get("type") == FORMAT


class Export:
    """`spill` is a temporary file, in which large bytes wait until they are written."""

    def __init__(self, records: Iterable[object], state: ParseState, spill: IO[bytes]) -> None:
        self._records, self._state, self._spill = iter(records), state, spill
        self._ahead: list[Record] = []  # a line that was read too soon
        header = self._take(FORMAT)
        if header.get("version") != VERSION:
            raise InvalidInput("This export is of another version. Upgrade ebbstore to read it.")
        self.has_many = header.get("owner") is not None
        self._at = _time(header.get("at"))
        self._name = ""
        self._kinds: dict[str | None, str] = {}  # by id, of the entries so far
        self._answers: dict[str, str | None] = {}  # by submission, the stream that it names
        self._hid = defaultdict[str | None, list[str]](list)  # by a turn that is yet to come

    def entries(
        self, pattern: str, of_thread: Callable[[str], str]
    ) -> Iterator[tuple[str, ParsedEntry | None]]:
        """None opens a conversation, which may have no entries."""
        name, entries = None, 0
        while True:
            record = self._take("conversation", "end", *(("entry",) if name else ()))
            if record["type"] == "conversation":
                name = self._name = self._open(record, pattern, of_thread)
                self._kinds, self._answers = {}, {}
                yield name, None
            elif record["type"] == "entry" and name:
                entries += 1
                yield name, self._entry(record)
            elif record["type"] == "end":
                break
        counts = record.get("conversations"), record.get("entries")
        if counts != (len(self._state.details), entries):
            raise InvalidInput("Lines of this export are missing, or were added.")
        for _ in self._records:
            raise InvalidInput("More follows the end of the export. Keep one to a file.")

    def _take(self, *types: str) -> Record:
        for record in [self._ahead.pop()] if self._ahead else self._records:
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

    def _entry(self, record: Record) -> ParsedEntry:
        match record:
            case {"kind": "message" | "output" as kind, "values": 1 as count}:
                field = "tool" if kind == "output" else "role"
                name = check_name(record.get(field), "Its role or tool")
                purpose = record["purpose"] if record.get("purpose") in PURPOSES else None
                fields: Record = {field: name, "purpose": purpose}
            case {"kind": "submission" as kind, "values": int(count)} if count > 0:
                name, fields = "", {}
            case {"kind": "stream" as kind, "values": 0 | 1 as count}:
                name, fields = "", {}
            case _:
                raise InvalidInput('This entry has no valid "kind" and "values".')
        if not (id := self._id(record, "id")) or id in self._kinds:
            raise InvalidInput("This entry has no id of its own.")
        fields |= self._links(record, id) | ({} if name else self._work(record, id))
        self._kinds[id], values = kind, list[Any]()
        for slot in range(count):
            line = self._take("value")
            may_expire = bool(slot) or kind == "output" or _is_cut(record)
            is_gone = line.get("expired") is True and may_expire
            values.append(self._expired(line) if is_gone else self._value(line, slot))
            if slot and line["kind"] != "bytes":
                raise InvalidInput("An attachment must be bytes.")
            if is_gone or record.get("state") in _ENDED:  # or it has no deadline yet
                fields["keep"] = timedelta(0) if is_gone else self._keep(line)
        if len({type(each) for each in values[1:]}) > 1:
            raise InvalidInput("These attachments expired during the export. Export it again.")
        if kind == "stream":
            fields["chunks"] = chunks = self._chunks(record.get("chunks"))
            values = values or ["".join([each.data for each in chunks if each.type == "text"])]
        at, meta = _time(record.get("at")), check_meta(record.get("meta"))
        fields |= {"hidden": record.get("retracted") is True, "attachments": values[1:]}
        fields |= {"id": id, "kind": kind, "redacted": record.get("redacted") is True}
        fields["notes"] = check_meta(record.get("notes"))
        return ParsedEntry(
            *(kind == "output", name, values[0], at, meta),
            past=PastEntry(values[0], meta=meta, at=at, **fields),
            version="" if name else f"/{fields['state']}:{self._id(record, 'stream_id')}",
        )

    def _id(self, record: Record, field: str) -> str | None:
        """Derived, so that the entries of a later export can point at those of this one."""
        if (id := record.get(field)) is None:
            return None
        if not (isinstance(id, str) and _ID.fullmatch(id)):
            raise InvalidInput(f'This entry has no valid "{field}".')
        return id[:12] + sha256(f"{id}{self._name}".encode()).hexdigest()[:20]

    def _link(self, record: Record, field: str, kind: str | None = "submission") -> str | None:
        """To an earlier entry. One that the export has left out is none."""
        found = self._kinds.get(id := self._id(record, field))
        return id if found and kind in (found, None) else None

    def _links(self, record: Record, id: str) -> Record:
        links = {field: self._link(record, field) for field in ("submission", "retracted_by")}
        if not links["retracted_by"] and (later := self._id(record, "retracted_by")):
            self._hid[later].append(id)
        is_answer = record.get("repeats") == "answer"
        repeats = "answer" if is_answer else self._link(record, "repeats", None)
        return links | {"repeats": repeats, "because": self._id(record, "because")}

    def _work(self, record: Record, id: str) -> Record:
        """What only a submission or a stream has. Release 0.2.0 did not say how they are linked."""
        fields: Record = {"state": check_name(record.get("state"), "state", 20)}
        fields["error"] = None if record.get("error") is None else _preview(record["error"])
        if record["kind"] == "submission":
            if record.get("submission") is not None:
                raise InvalidInput('A submission has no "submission".')
            if not isinstance(due := record.get("then_due", []), list):
                raise InvalidInput('This entry has no valid "then_due".')
            earlier = (self._link({"then_due": each}, "then_due") for each in due)
            fields["then_due"] = [*filter(None, earlier)]
            if "stream_id" in record:
                self._answers[id] = self._id(record, "stream_id")
            fields |= {field: self._link(record, field) for field in ("joined_to", "retry_of")}
            fields["queue"] = check_name(record.get("queue", PastEntry.queue), "queue")
            fields["attempts"] = check_count(record.get("attempts", 1), "attempts")
            return fields | {"hid": self._hid.pop(id, ())}
        turn, last = self._link(record, "submission") or "", self._state.answers
        is_stated = "follows" in record
        fields["follows"] = self._link(record, "follows", "stream") if is_stated else last.get(turn)
        if turn and self._answers.get(turn, id) == id:
            last[turn] = id
        return fields

    def _chunks(self, count: object) -> list[Chunk]:
        """Release 0.2.0 did not count them."""
        chunks: list[Chunk] = []
        while (line := self._take("chunk", "entry", "conversation", "end"))["type"] == "chunk":
            type, data = check_name(line.get("chunk_type"), "chunk_type"), line.get("data")
            if type == "text" and not isinstance(data, str):
                raise InvalidInput("The data of this chunk is no text.")
            check_json([data])
            chunks.append(Chunk(len(chunks), data, type))
        self._ahead.append(line)
        if count not in (None, len(chunks)):
            raise InvalidInput("The stream that ends here does not have its count of chunks.")
        return chunks

    def _expired(self, line: Record) -> Ref:
        self._state.skip("expired value, left as a preview")
        kind, size, digest = *_kind_and_size(line), str(line.get("sha256"))
        if not re.fullmatch("[0-9a-f]{64}", digest) or (kind != "bytes" and size <= INLINE_BYTES):
            raise InvalidInput('This expired value has no valid "size" and "sha256".')
        known: Record = {"preview": _preview(line.get("preview")), **_labels(line)}
        return Ref(id="", kind=kind, size=size, sha256=digest, xxh3="", truncated=True, **known)

    def _keep(self, line: Record) -> timedelta | None:
        """The time that it had left. One that only a hold kept gets the store's retention."""
        if line.get("expires_at") is None:
            return timedelta.max
        left = _time(line["expires_at"]) - self._at
        return left if left > timedelta(0) else None

    def _value(self, line: Record, slot: int) -> Value | Attachment:
        kind, size = _kind_and_size(line)
        pieces = self._pieces(size, line.get("sha256"))
        if kind == "bytes":
            is_small = size <= _IN_MEMORY and slot <= 1  # a submission may have many
            data = b"".join(pieces) if is_small else self._spilled(pieces, size)
            return Attachment(data, **_labels(line))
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


def _is_cut(record: Record) -> bool:
    return record["kind"] == "stream" and record.get("state") != "completed"


def _kind_and_size(line: Record) -> tuple[Any, int]:
    if line.get("kind") not in ("text", "json", "bytes"):
        raise InvalidInput('This value has no valid "kind".')
    return line["kind"], check_count(line.get("size"), "size")


def _labels(line: Record) -> Record:
    name = None if line.get("name") is None else check_name(line["name"], "name")
    return {"media_type": check_name(line.get("media_type"), "media_type"), "name": name}


def _preview(text: object) -> str:
    if not isinstance(text, str) or len(text) > 2 * INLINE_BYTES:
        raise InvalidInput("This error or preview is no short text.")
    return text.encode(errors="replace").decode()


def _part(record: Record) -> bytes:
    try:
        if "text" in record:
            return str.encode(record["text"])
        return base64.b64decode(record["base64"], validate=True)
    except (KeyError, TypeError, ValueError):
        raise InvalidInput('This part has no valid "text" or "base64".') from None


def _time(text: Any) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        raise InvalidInput("A time here is missing, or is not in ISO 8601.") from None
    return check_time(moment, "The time")
