"""A chunk as bytes. A typed one starts with a byte that no text has."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from ebbstore.domain import checks
from ebbstore.domain.policies import Limits
from ebbstore.domain.records import Chunk
from ebbstore.domain.text import compact_json, from_json, least_json_size, to_bytes, to_text

TEXT = "text"
_TYPED = b"\xfe"


def typed(type: object, data: object, limits: Limits, kept: object = None) -> bytes:
    """`kept` is what outlives the chunk in place of its data."""
    pair = [checks.name(type, "type"), data, *([] if kept is None else [kept])]
    limits.check_chunk(least_json_size(pair), 0)
    return _TYPED + to_bytes(compact_json(pair))


def is_text(chunk: bytes) -> bool:
    return chunk[:1] != _TYPED


def text_of(chunks: Sequence[bytes]) -> bytes:
    joined = b"".join(chunks)
    return b"".join([chunk for chunk in chunks if is_text(chunk)]) if _TYPED in joined else joined


def lasting(first: int, page: Sequence[bytes]) -> Iterator[Chunk]:
    """What may outlive these chunks. Each run of text is joined, under the seq of its last."""
    seq = first - 1
    for is_run, some in groupby(page, is_text):
        if is_run:
            yield Chunk(seq := seq + len(run := list(some)), to_text(b"".join(run)))
        else:
            for type, *data in (from_json(chunk[1:]) for chunk in some):
                yield Chunk(seq := seq + 1, data[-1], type)


def decode(seq: int, chunk: bytes) -> Chunk:
    if is_text(chunk):
        return Chunk(seq, to_text(chunk))
    type, data, *_ = from_json(chunk[1:])
    return Chunk(seq, data, type)
