"""Stored values: as pages of text, as pictures and as downloads. None is ever served as a page."""

import base64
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
from ebbstore.report import calls, lookups, pictures, wording
from ebbstore.toolkit import withheld
from ebbstore.ui import query

PAGE_BYTES = 2**16
_CHUNKS = 5000
_SEARCHED_BYTES = 2**25  # of JSON, for its pictures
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
    is_whole: bool = False
    pictures: int = 0  # in its JSON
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
    shown.is_picture = not offset and pictures.type_of(data) is not None
    if not shown.is_picture and not (ref.kind == "bytes" and b"\0" in data):
        # A character belongs to the page that has its first byte.
        start, end = _boundary(data, 0) if offset else 0, _boundary(data, PAGE_BYTES)
        shown.text = data[start:end].decode(errors="backslashreplace")
    may_fit = ref.size <= PAGE_BYTES or pictures.ENCODED.search(shown.text or "")
    if ref.kind == "json" and not offset and may_fit:
        text, shown.pictures = pictures.taken_out(_json(store, ref))
        if 0 < len(text) <= PAGE_BYTES:
            indented = json.dumps(json.loads(text), ensure_ascii=False, indent=2)
            shown.text, shown.is_whole = indented if len(indented) <= 4 * PAGE_BYTES else text, True
    return shown


def _boundary(data: bytes, at: int) -> int:
    found = _CONTINUATION.match(data, at)
    return found.end() if found else at


def _json(store: Store, ref: Ref) -> str:
    with store.values.open(ref) as file:
        return file.read().decode(errors="surrogatepass") if ref.size <= _SEARCHED_BYTES else ""


def _picture_in(store: Store, ref: Ref, part: int) -> Response:
    for found in islice(pictures.ENCODED.finditer(_json(store, ref)), part, part + 1):
        with suppress(ValueError):
            data = base64.urlsafe_b64decode(found[0] + "==")  # which takes either alphabet
            if kind := pictures.type_of(data):
                return Response(data, headers=_INERT, media_type=kind)
    raise NotFound("The value has no such picture.")


def _pieces(store: Store, ref: Ref) -> Iterator[bytes]:
    with store.values.open(ref) as file:
        yield from iter(partial(file.read, 4 * PAGE_BYTES), b"")


def send(store: Store, request: Request, *, as_picture: bool) -> Response:
    """With its length, so that a value that expires on the way cannot pass for whole."""
    ref, _ = find(store, query.text(request, "id"))
    if as_picture and ref.kind == "json":
        return _picture_in(store, ref, query.number(request, "part") or 0)
    pieces = _pieces(store, ref)
    start = next(pieces, b"")  # raises while there can still be an error page
    headers = _INERT | {"Content-Length": str(ref.size)}
    kind = pictures.type_of(start) if as_picture else None
    if kind is None:
        name = ref.name or ref.id + {"text": ".txt", "json": ".json"}.get(ref.kind, ".bin")
        name = quote(re.sub(r"[/\\]", "_", wording.line(name)), safe="")
        headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{name}"
    body = chain([start], pieces)
    return StreamingResponse(body, headers=headers, media_type=kind or "application/octet-stream")


def chunks(store: Store, request: Request) -> Response:
    """The text of a stream from chunk number `from` on, and notes on its other chunks."""
    id, seq = query.text(request, "id"), query.number(request, "from") or 0
    parts: dict[str, list[str]] = {"text": [], "notes": []}
    room = 0 if withheld.is_blocked(store.streams.get(id)) else _CHUNKS
    size = 0
    with suppress(StreamExpired):  # the page then shows its message
        for chunk in islice(store.streams.read(id, after=seq - 1), room):
            said, seq = chunk.data, chunk.seq + 1
            if chunk.type not in ("text", "reasoning") or not isinstance(said, str):
                said = calls.in_words(said) or json.dumps(said, ensure_ascii=False)
                said = f"[{wording.line(chunk.type)}: {wording.excerpt(said, 200)}]\n"
            parts["text" if chunk.type == "text" else "notes"].append(said)
            if (size := size + len(said)) >= 4 * PAGE_BYTES:
                break
    return JSONResponse({name: _shown("".join(all)) for name, all in parts.items()} | {"next": seq})


def _shown(text: str) -> str:
    """As the finished answer's HTML will give it."""
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return wording.block(whole).replace("\r\n", "\n")
