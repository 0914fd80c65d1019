"""A value's parts: compressed where that gains something, and checked on every read."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import xxhash
import zstandard

from ebbstore.domain.errors import ValueCorrupt
from ebbstore.domain.refs import PART_BYTES, Ref

_LEVEL = 1


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=_LEVEL)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


class Part(NamedTuple):
    number: int
    checksum: bytes
    data: bytes


def count(size: int) -> int:
    return -(-size // PART_BYTES)


def checksum(blob: str, number: int, data: bytes) -> bytes:
    """Seeded with its place, so that a sound part in the wrong place fails too."""
    return xxhash.xxh3_64_digest(data, int(blob[-15:], 16) + number)


def are_sound(blob: str, run: Sequence[Part], wanted: int) -> bool:
    """Whether there are at least `wanted` parts, and each passes its checksum."""
    checks = (type(data) is bytes and checksum(blob, n, data) == c for n, c, data in run)
    return len(run) >= wanted and all(checks)


def pack(blob: str, number: int, raw: bytes) -> Part:
    # Copied, because zstandard's result keeps the memory of its worst case, however small it is.
    data = min(raw, bytes(memoryview(_contexts.compressor.compress(raw))), key=len)
    return Part(number, checksum(blob, number, data), data)


def unpack(ref: Ref, blob: str, number: int, expected: bytes, data: bytes) -> bytes:
    size = min(PART_BYTES, ref.size - number * PART_BYTES)
    try:
        if checksum(blob, number, data) == expected:
            if len(data) == size:
                return data
            if zstandard.frame_content_size(data) == size:
                return _contexts.decompressor.decompress(data)
    except (zstandard.ZstdError, TypeError, ValueError):
        pass
    raise damaged(ref, f"part {number} fails its checksum")


def damaged(ref: Ref, how: str) -> ValueCorrupt:
    return ValueCorrupt(f"Value {ref.id} is damaged: {how}. Restore a backup.")
