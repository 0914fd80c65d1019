"""export. See docs/reference/storage-format.md. ebbstore.importers.exports reads it back."""

import base64
import codecs
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Any, BinaryIO

import typer

from ebbstore import (
    Chunk,
    Conversation,
    EbbstoreError,
    Entry,
    NotFound,
    Progress,
    Ref,
    Store,
    Stream,
    Submission,
    ValueExpired,
)
from ebbstore.cli import options
from ebbstore.cli.options import ConversationName, Owner, Url, Values
from ebbstore.cli.terminal import json_line, note, progress
from ebbstore.importers.exports import FORMAT, VERSION
from ebbstore.report import lookups
from ebbstore.report.wording import counted
from ebbstore.toolkit import thread_of

_PART_BYTES = 2**18
_OF_WORK = "attempts", "queue", "stream_id", "joined_to", "retry_of", "follows"
_Lines = Iterator[dict[str, Any]]
_Files = Iterator[BinaryIO | EbbstoreError]


def export(
    url: Url,
    conversation: ConversationName = None,
    owner: Owner = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A new file, in place of stdout."),
    ] = None,
    values: Values = None,
) -> None:
    """Write a conversation, or all of an owner's, with every retained value, as JSON Lines."""
    if (conversation is None) == (owner is None):
        raise typer.BadParameter("Give either a conversation or --owner.")
    names = [] if conversation is None else [conversation]
    with options.reading(url, values) as store:
        if owner is not None and not store.conversations.list(owner=owner, limit=1):
            raise NotFound(f"No conversation has the owner {owner!r}.")
        chosen = options.chosen(store, names, owner)
        with _opened(output) as file, progress("Exporting", if_any=True) as advance:
            quiet = file.isatty()  # a bar would be drawn over the lines
            for line in _lines(store, chosen, owner, (lambda *_: None) if quiet else advance):
                file.write(json_line(line))
    note(
        f"Exported {counted(line['conversations'], 'conversation')} with ",
        f"{counted(line['entries'], 'entry', 'entries')}. ",
        f"{counted(line['expired'], 'value')} had only a preview left.",
    )


@contextmanager
def _opened(path: Path | None) -> Iterator[IO[str]]:
    if path is None:
        yield sys.stdout
        return
    with open(path, "x", encoding="ascii", opener=partial(os.open, mode=0o600)) as file:
        try:
            yield file
            file.flush()
        except BaseException:
            path.unlink()
            raise


def _lines(
    store: Store, chosen: Iterable[Conversation], owner: str | None, advance: Progress
) -> _Lines:
    yield {"type": FORMAT, "version": VERSION, "at": datetime.now(UTC), "owner": owner}
    conversations = entries = expired = 0
    schedules = defaultdict[str, list[object]](list)
    for each in store.schedules.list():
        names: tuple[str, ...] = "name", "message", "meta", "cron", "tz"
        schedules[each.conversation].append({name: getattr(each, name) for name in names})
    for found in chosen:
        conversations += 1
        names = "id", "owner", "title", "meta", "started_at", "active_at", "holds", "erase_at"
        fields = {name: getattr(found, name) for name in (*names, "retained", "paused")}
        fields |= {"thread": _thread(store, found.id), "schedules": schedules[found.id]}
        yield {"type": "conversation"} | fields
        why, due = _only_in_the_log(store, found.id)
        for page in lookups.content(store, found.id):
            work = lookups.work_of(store, page)
            # A stream's chunks say more than its message if some are typed, or if it has none yet.
            ids = [
                id for id, w in work.items() if isinstance(w, Stream) and (w.parts or not w.message)
            ]
            parts = {stream.id: some for stream, some in store.streams.parts(ids)} if ids else {}
            refs = (ref for entry in page for ref in lookups.refs_of(entry, work.get(entry.id)))
            files = store.values.open_many(ref for ref in refs if ref.truncated)
            for entry in page:
                advance("entries", entries := entries + 1, 0)
                more = why.get(entry.id, {}) if entry.retracted else {}
                more = more | ({"then_due": due[entry.id]} if entry.id in due else {})
                for line in _entry(entry, work.get(entry.id), more, parts.get(entry.id, []), files):
                    expired += line.get("expired", False)
                    yield line
        lookups.existing(store, found.id)  # an erasure would have ended its entries early
    yield {"type": "end", "conversations": conversations, "entries": entries, "expired": expired}


def _thread(store: Store, conversation: str) -> str | None:
    """The id by which a framework knows it, if that is not its own."""
    thread = thread_of(conversation)
    is_held = thread not in (None, conversation) and store.conversations.of_thread(thread or "")
    return thread if is_held == conversation else None


def _only_in_the_log(
    store: Store, conversation: str
) -> tuple[dict[str, dict[str, Any]], dict[str, list[str]]]:
    """By entry, why it was last hidden. By submission, the delayed that came due after it."""
    why, due, last = dict[str, dict[str, Any]](), defaultdict[str, list[str]](list), ""
    for event in store.audit.replay(conversation):
        data = event.data
        if event.topic == "ebb.conversation.retracted":
            cause = {"retracted_by": data.get("submission"), "because": data.get("because")}
            why |= dict.fromkeys(data["ids"], cause)
        elif event.topic == "ebb.submission.admitted":
            last = data["id"]
        elif event.topic == "ebb.submission.due" and data["place"] == event.position:
            due[last] += [data["id"]] if data["id"] != last else []
    return why, due


def _entry(
    entry: Entry,
    record: Submission | Stream | None,
    why: dict[str, Any],
    parts: list[Chunk],
    files: _Files,
) -> _Lines:
    names = ["kind", "position", "id", "at", "role", "tool", "purpose", "meta", "repeats"]
    names += "notes", "redacted"
    refs = lookups.refs_of(entry, record)
    yield {
        "type": "entry",
        **{name: getattr(entry, name) for name in names},
        "submission": None if entry.kind == "submission" else entry.submission,
        "state": record and record.state,
        "error": record and record.error,
        **{name: getattr(record, name) for name in _OF_WORK if hasattr(record, name)},
        "retracted": entry.retracted,
        **why,
        **({"chunks": len(parts)} if entry.kind == "stream" else {}),
        "values": len(refs),
    }
    for ref in refs:
        yield from _value(ref, files)
    for part in parts:
        yield {"type": "chunk", "chunk_type": part.type, "data": part.data}


def _value(ref: Ref, files: _Files) -> _Lines:
    names = "id", "kind", "media_type", "name", "size", "sha256", "expires_at"
    line = {"type": "value"} | {name: getattr(ref, name) for name in names}
    # Read to its end first, since it may expire halfway.
    with SpooledTemporaryFile(16 * _PART_BYTES) as whole:
        try:
            if not ref.truncated:
                whole.write(ref.preview.encode())
            elif isinstance(file := next(files), EbbstoreError):
                raise file
            else:
                shutil.copyfileobj(file, whole)
        except ValueExpired:
            yield line | {"expired": True, "preview": ref.preview}
            return
        yield line | {"expired": False}
        whole.seek(0)
        pieces = iter(partial(whole.read, _PART_BYTES), b"")
        if ref.kind == "bytes":
            yield from map(_binary_part, pieces)
        else:
            yield from map(_text_part, codecs.iterdecode(pieces, "utf-8", "surrogatepass"))


def _binary_part(data: bytes) -> dict[str, str]:
    return {"type": "part", "base64": base64.b64encode(data).decode()}


def _text_part(text: str) -> dict[str, str]:
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON parsers refuse lone surrogates, or join two of them
        return _binary_part(text.encode("utf-8", "surrogatepass"))
    return {"type": "part", "text": text}
