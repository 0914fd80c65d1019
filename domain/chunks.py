"""A chunk as bytes. A typed one starts with a byte that no text has."""

from collections.abc import Sequence

from ebbstore.domain import checks
from ebbstore.domain.policies import Limits
from ebbstore.domain.records import Chunk
from ebbstore.domain.text import compact_json, from_json, least_json_size, to_bytes, to_text

TEXT = "text"
_TYPED = b"\xfe"


def typed(type: object, data: object, limits: Limits, lasting: object = None) -> bytes:
    """`lasting` is what outlives the chunk in place of its data."""
    pair = [checks.name(type, "type"), data, *([] if lasting is None else [lasting])]
    limits.check_chunk(least_json_size(pair), 0)
    return _TYPED + to_bytes(compact_json(pair))


def is_text(chunk: bytes) -> bool:
    return chunk[:1] != _TYPED


def text_of(chunks: Sequence[bytes]) -> bytes:
    joined = b"".join(chunks)
    return b"".join([chunk for chunk in chunks if is_text(chunk)]) if _TYPED in joined else joined


def decode(seq: int, chunk: bytes, lasting: bool = False) -> Chunk:
    if is_text(chunk):
        return Chunk(seq, to_text(chunk))
    type, *data = from_json(chunk[1:])
    return Chunk(seq, data[-lasting], type)
