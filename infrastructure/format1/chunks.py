"""Encrypts the chunks of a format 1 store, whose first bytes were masked."""

from collections.abc import Callable, Iterator
from hashlib import shake_128

import xxhash

from ebbstore.domain.stream_events import StreamStarted
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.database import keyring, tables
from ebbstore.infrastructure.database.interface import Connection

_MASKED_BYTES = 2048


def carry_over(
    sql: Connection, stream_at: Callable[[int], tuple[StreamStarted, str] | None]
) -> Iterator[int]:
    """`stream_at` gives a stream with its mask. Yields how many segments each step did."""
    for page in tables.pages(sql, "old_segments", ("stream", "next_seq"), 16):
        streams = {entry: stream_at(entry) for entry in {row[0] for row in page}}
        keys = keyring.wrapped_keys(sql, [0, *[each[0].token for each in streams.values() if each]])
        for entry, next_seq, written_at, size, checksum, data in page:
            if found := streams[entry]:
                stream, mask = found
                seed, encrypted = (entry << 32 ^ next_seq) % 2**64, b""  # damage stays damage
                if type(data) is bytes and xxhash.xxh3_64_digest(data, seed) == checksum:
                    cipher = segments.cipher_of(sql, stream, keys.get(stream.token))
                    encrypted = segments.encrypt_segment(
                        cipher, next_seq, _unmask(mask, next_seq, data)
                    )
                segments.ROWS.run(sql, [(entry, next_seq, written_at, size, encrypted)])
        yield len(page)


def _unmask(mask: str, next_seq: int, data: bytes) -> bytes:
    head = data[:_MASKED_BYTES]
    pad = shake_128(f"{mask} {next_seq}".encode()).digest(len(head))
    return (int.from_bytes(head) ^ int.from_bytes(pad)).to_bytes(len(head)) + data[_MASKED_BYTES:]
