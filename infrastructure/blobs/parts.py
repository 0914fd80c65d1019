"""A value's parts: compressed where that gains something, and encrypted with a key of its own."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

import xxhash
import zstandard

from ebbstore.domain.errors import ValueCorrupt
from ebbstore.domain.refs import PART_BYTES
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.encryption import AESGCM, NONCE_BYTES, decrypt, derive, encrypt

T = TypeVar("T")
RUN = 16  # parts that are fetched at a time, and that make one object in a bucket
_TAG_BYTES = 16
_SMALL_BYTES = 32 * 1024  # by default these never expire, so they are worth more time


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.quick = zstandard.ZstdCompressor(level=1)
        self.thorough = zstandard.ZstdCompressor(level=6)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


class Part(NamedTuple):
    number: int
    checksum: bytes
    data: bytes


def count(size: int) -> int:
    return -(-size // PART_BYTES)


def checksum(blob: str, number: int, data: bytes) -> bytes:
    """For uploads and backups, which have no key. A sound part in the wrong place fails too."""
    return xxhash.xxh3_64_digest(data, int(blob[-15:], 16) + number)


def is_intact(blob: str, part: Part) -> bool:
    return type(part.data) is bytes and checksum(blob, part.number, part.data) == part.checksum


def runs(size: int, fetch: Callable[[int, int], list[T]], first: int = 0) -> Iterator[list[T]]:
    """The one loop over a value's parts. `fetch(first, count)` gives at least one, or raises."""
    while first < count(size):
        yield (run := fetch(first, min(RUN, count(size) - first)))
        first += len(run)


def groups(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Cuts them, in order, into lists of about the bytes of one run."""
    group, room = list[T](), RUN * PART_BYTES
    for item in items:
        group.append(item)
        if (room := room - size(item)) <= 0:
            yield group
            group, room = [], RUN * PART_BYTES
    if group:
        yield group


def checked_runs(
    blob: str, size: int, fetch: Callable[[int, int], list[Part]], first: int = 0
) -> Iterator[list[Part]]:
    """Raises ValueCorrupt at a part that is missing or fails its checksum."""

    def checked(first: int, wanted: int) -> list[Part]:
        run = fetch(first, wanted)
        if len(run) < wanted or not all(is_intact(blob, part) for part in run):
            raise ValueCorrupt(f"Blob {blob} is damaged. Run `ebbstore verify`.")
        return run

    return runs(size, checked, first)


def is_sound(blob: str, size: int, fetch: Callable[[int, int], list[Part]]) -> bool:
    try:
        return all(checked_runs(blob, size, fetch))
    except ValueCorrupt:
        return False


def _wrapper(sql: Connection, sha256: str) -> AESGCM:
    """Only the events of a value's owners have its digest, so its key goes with the last."""
    return AESGCM(derive(sql.keyring.salt + sha256.encode(), b"ebbstore value"))


def wrap(sql: Connection, sha256: str, key: bytes) -> bytes:
    return encrypt(_wrapper(sql, sha256), key, b"")


def unwrap(sql: Connection, sha256: str, wrapped: bytes | None) -> AESGCM | None:
    key = wrapped and decrypt(_wrapper(sql, sha256), wrapped, b"")
    return AESGCM(key) if key else None


def _nonce(number: int) -> bytes:
    """A blob's key is its own, and seals each part once."""
    return number.to_bytes(NONCE_BYTES)


def encrypt_part(blob: str, cipher: AESGCM, number: int, packed: bytes) -> Part:
    data = cipher.encrypt(_nonce(number), packed, b"")
    return Part(number, checksum(blob, number, data), data)


def pack(blob: str, cipher: AESGCM, number: int, raw: bytes) -> Part:
    compressor = _contexts.thorough if len(raw) <= _SMALL_BYTES else _contexts.quick
    compressed = compressor.compress(raw)
    # So it never has its plain length, and cannot pass for a part that format 1 uploaded.
    gains = len(compressed) + _TAG_BYTES < len(raw)
    return encrypt_part(blob, cipher, number, compressed if gains else raw)


def unpack(name: str, total: int, blob: str, cipher: AESGCM | None, part: Part) -> bytes:
    """With no cipher, only a part that format 1 uploaded passes."""
    size = min(PART_BYTES, total - part.number * PART_BYTES)
    packed = part.data if is_intact(blob, part) else None
    if packed and cipher:
        packed = decrypt(cipher, packed, b"", _nonce(part.number))
    with suppress(zstandard.ZstdError):
        if packed and len(packed) == size:
            return packed
        if packed and zstandard.frame_content_size(packed) == size:
            return _contexts.decompressor.decompress(packed)
    raise damaged(name, f"part {part.number} or its key fails its checksum")


def damaged(name: str, how: str) -> ValueCorrupt:
    return ValueCorrupt(f"Value {name} is damaged: {how}. Restore a backup.")
