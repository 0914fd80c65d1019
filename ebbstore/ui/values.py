"""Stored values: as pages of text, as pictures and as downloads. None is ever served as a page."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from ebbstore import NotFound, Ref, Store, StreamExpired, ValueExpired
from ebbstore.report import calls, lookups, wording
from ebbstore.ui import query

PAGE_BYTES = 2**16
_CHUNKS = 5000
# By their first bytes, since a media type is only the sender's word. SVG can hold a script.
_PICTURES = {
    rb"\x89PNG\r\n\x1a\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"(?s)RIFF....WEBP": "image/webp",
}
_CONTINUATION = re.compile(rb"[\x80-\xbf]{0,3}")
_INERT = {"Content-Security-Policy": "default-src 'none'; sandbox"}


@dataclass
class Shown:
    """`text` is None for bytes that are not text."""

    ref: Ref
    conversation: str
    offset: int
    expired: bool = False
    is_picture: bool = False
    text: str | None = None


def find(store: Store, id: str) -> tuple[Ref, str]:
    """A ref by its id, and its conversation."""
    owner = id.partition(".")[0]
    with suppress(NotFound):
        (first,) = store.audit.history(owner, limit=1)
        if name := first.conversation:
            (entry,) = store.conversations.fetch(name, [owner], load=lambda _: False)
            for ref in lookups.refs_of(entry, lookups.work_of(store, [entry]).get(owner)):
                if ref.id == id and lookups.without_withheld(store, [entry]):
                    return ref, name
    raise NotFound(f"There is no value {wording.excerpt(id, 80)}, or it was erased.")


def show(store: Store, id: str, offset: int) -> Shown:
    shown = Shown(*find(store, id), offset)
    ref = shown.ref
    try:
        with store.values.open(ref) as file:
            file.seek(min(offset, ref.size))
            data = file.read(PAGE_BYTES + 3)
    except ValueExpired:
        shown.expired, shown.text = True, ref.preview or None
        return shown
    shown.is_picture = not offset and _picture_type(data) is not None
    if not shown.is_picture and not (ref.kind == "bytes" and b"\0" in data):
        # A character belongs to the page that has its first byte.
        start, end = _boundary(data, 0) if offset else 0, _boundary(data, PAGE_BYTES)
        shown.text = data[start:end].decode(errors="backslashreplace")
    if ref.kind == "json" and not offset and ref.size <= PAGE_BYTES:
        indented = json.dumps(json.loads(data), ensure_ascii=False, indent=2)
        shown.text = indented if len(indented) <= 4 * PAGE_BYTES else shown.text
    return shown


def _boundary(data: bytes, at: int) -> int:
    found = _CONTINUATION.match(data, at)
    return found.end() if found else at


def _picture_type(start: bytes) -> str | None:
    return next((kind for magic, kind in _PICTURES.items() if re.match(magic, start)), None)


def _pieces(store: Store, ref: Ref) -> Iterator[bytes]:
    with store.values.open(ref) as file:
        yield from iter(partial(file.read, 4 * PAGE_BYTES), b"")


def send(store: Store, request: Request, *, as_picture: bool) -> Response:
    """With its length, so that a value that expires on the way cannot pass for whole."""
    ref, _ = find(store, query.text(request, "id"))
    pieces = _pieces(store, ref)
    start = next(pieces, b"")  # raises while there can still be an error page
    headers = _INERT | {"Content-Length": str(ref.size)}
    kind = _picture_type(start) if as_picture else None
    if kind is None:
        name = ref.name or ref.id + {"text": ".txt", "json": ".json"}.get(ref.kind, ".bin")
        name = quote(re.sub(r"[/\\]", "_", wording.line(name)), safe="")
        headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{name}"
    body = chain([start], pieces)
    return StreamingResponse(body, headers=headers, media_type=kind or "application/octet-stream")


def chunks(store: Store, request: Request) -> Response:
    """The text of a stream from chunk number `from` on, as far as it is stored."""
    id, first = query.text(request, "id"), query.number(request, "from") or 0
    parts: list[str] = []
    room = 4 * PAGE_BYTES
    with suppress(StreamExpired):  # the page then shows its message
        for chunk in islice(store.streams.read(id, after=first - 1), _CHUNKS):
            if chunk.type == "text":
                parts.append(chunk.data)
            else:
                said = calls.in_words(chunk.data) or json.dumps(chunk.data, ensure_ascii=False)
                data = wording.excerpt(said, 200)
                parts.append(f"\n[{wording.line(chunk.type)}: {data}]\n")
            if (room := room - len(parts[-1])) <= 0:
                break
    text = "".join(parts).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return JSONResponse({"text": wording.block(text), "next": first + len(parts)})
