"""What outlives a stream's chunks: its message and its parts. Making those, and reading them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

from ebbstore.application.streams import chunk_pages
from ebbstore.application.values.reading import Values
from ebbstore.application.values.staging import Staging
from ebbstore.domain import chunks, parts, records
from ebbstore.domain.errors import EbbstoreError, ValueCorrupt
from ebbstore.domain.refs import Measure, ValueExpired
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.domain.text import join_surrogates
from ebbstore.infrastructure.blobs.table import Prepared
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.threads.signal import Signal

Pages: TypeAlias = Callable[[], Iterable[Sequence[bytes]]]


def stored(
    transactions: Transactions,
    started: StreamStarted,
    count: int,
    buffered: Sequence[bytes] = (),
    *,
    salvaging: bool = False,
) -> Iterator[Sequence[bytes]]:
    """Pages of `count` stored chunks, and then the buffered ones. A salvage ends at any damage."""
    seq, read = 0, partial(segments.page, stream=started)
    try:
        while seq < count and (page := transactions.read(partial(read, seq=seq))):
            yield page[: count - seq]
            seq += len(page)
    except ValueCorrupt:
        if not salvaging:
            raise
    yield buffered


def prepare(
    staging: Staging,
    started: StreamStarted,
    pages: Pages,
    message: Prepared | None = None,
    stop: Signal | None = None,
) -> list[Prepared]:
    """The message, which is the text unless one is given, and the parts if any chunk is typed."""
    is_typed = False

    def texts() -> Iterator[bytes]:
        nonlocal is_typed
        for page in pages():
            is_typed = is_typed or not all(map(chunks.is_text, page))
            yield chunks.text_of(page)

    if message:
        for _ in texts():
            pass
    kept = [message or staging.add_pieces(Measure("text"), join_surrogates(texts()), stop)]
    if is_typed:
        outline = parts.outline(_lasting(pages), has_text=not message, most=started.expire_over)
        kept.append(staging.add_pieces(Measure("json"), outline, stop))
    return kept


def _lasting(pages: Pages) -> Iterator[Iterator[records.Chunk]]:
    seq = 0
    for page in pages():
        yield chunks.lasting(seq, page)
        seq += len(page)


def read_parts(values: Values, ids: list[str]) -> list[tuple[records.Stream, list[records.Chunk]]]:
    """From each stream's chunks while it has them, and after that from what it has kept."""
    found = values.transactions.read(lambda sql: chunk_pages.fetch(sql, ids, values.now()))
    ended = [stream for stream, live in found if live is None]
    refs = [s.message.id for s in ended if s.message and s.message.kind == "text"]
    refs += [s.parts.id for s in ended if s.parts]
    kept: dict[str, Any] = {}
    for id, owned in zip(refs, values.each(refs), strict=True):
        if not isinstance(owned, EbbstoreError):
            kept[id] = owned.value()
        elif not isinstance(owned, ValueExpired):
            raise owned

    def restored(stream: records.Stream) -> list[records.Chunk]:
        text = kept.get(stream.message.id) if stream.message else None
        if stream.parts:
            return parts.restored(kept[stream.parts.id], text)
        return [records.Chunk(stream.chunk_count - 1, text)] if text else []

    return [(s, restored(s) if live is None else [*parts.joined(live)]) for s, live in found]
