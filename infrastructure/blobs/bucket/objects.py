"""How a blob's parts lie in the bucket: end to end, in objects of a few MiB."""

import re
import struct
from collections.abc import Iterator, Sequence

from ebbstore.infrastructure.blobs import parts
from ebbstore.infrastructure.blobs.bucket.interface import Bucket
from ebbstore.infrastructure.blobs.bucket.marker import Marker
from ebbstore.infrastructure.blobs.parts import RUN, Part
from ebbstore.infrastructure.database.interface import Database
from ebbstore.projections.view import marks

_ENTRY = struct.Struct("<I8s")  # in a layout: a part's stored length and its checksum
_BLOB = re.compile(r"/([0-9a-f]{32})\.[0-9]+$")


class Objects:
    def __init__(self, bucket: Bucket, database: Database) -> None:
        self.bucket = bucket
        self.database = database
        self.marker = Marker(bucket, database, lambda blob: self._key(blob, 0))

    def _prefix(self, blob: str) -> str:
        return f"{self.marker.folder}/{blob}."

    def _key(self, blob: str, part: int) -> str:
        return f"{self._prefix(blob)}{part // RUN}"

    def _keys(self, blobs: Sequence[tuple[str, int]]) -> list[str]:
        """Of every object that blobs of these sizes could have."""
        return [
            self._key(blob, part)
            for blob, size in blobs
            for part in range(0, max(1, parts.count(size)), RUN)
        ]

    def put(self, blob: str, run: Sequence[Part]) -> bytes | None:
        """Upload one object's parts. Returns their layout, or None if they read back wrong."""
        key, data = self._key(blob, run[0].number), b"".join(part.data for part in run)
        self.bucket.put(key, data)
        if self.bucket.get(key, 0, len(data)) != data:
            return None
        return b"".join(_ENTRY.pack(len(part.data), part.checksum) for part in run)

    def get(self, blob: str, layout: bytes, first: int, count: int) -> list[Part]:
        """Up to `count` parts from `first`, to the end of their object. Empty if it is gone."""
        base = first - first % RUN
        end = min(first + count, base + RUN, len(layout) // _ENTRY.size)
        entries = list(_ENTRY.iter_unpack(layout[base * _ENTRY.size : end * _ENTRY.size]))
        start = sum(length for length, _ in entries[: first - base])
        wanted = entries[first - base :]
        total = sum(length for length, _ in wanted)
        data = self.bucket.get(self._key(blob, first), start, start + total) if total else None
        if data is None:
            self.marker.require()  # what another bucket lacks is not lost
            return []
        found, offset = [], 0
        for number, (length, checksum) in enumerate(wanted, first):
            found.append(Part(number, checksum, data[offset : offset + length]))
            offset += length
        return found

    def delete(self, blobs: Sequence[tuple[str, int]]) -> None:
        self.bucket.delete(self._keys(blobs))

    def versioned(self, blobs: Sequence[tuple[str, int]]) -> list[str]:
        """The prefixes of these blobs' keys, if deleting them may leave versions behind."""
        # The marker alone would not tell, since some servers name no version for an object that
        # is older than their versioning.
        if any(map(self.bucket.is_versioned, (self.marker.key, max(self._keys(blobs))))):
            return [self._prefix(blob) for blob, _ in blobs]
        return []

    def strays(self) -> Iterator[str]:
        """The keys in the store's folder that the database does not know of."""
        for page in self.bucket.keys(self.marker.folder):
            known = {self.marker.key, *self._recorded(page)}
            # An object has a row from before its upload until after its deletion. So one that had
            # no row, and is there both before and after that was read, is in the midst of neither.
            for key in page:
                if key not in known and self.bucket.get(key, 0, 1) is not None:
                    yield key

    def _recorded(self, keys: list[str]) -> list[str]:
        ids = [match[1] for match in map(_BLOB.search, keys) if match]
        query = f"SELECT id, size FROM blobs WHERE id IN ({marks(ids)})"
        return self._keys(self.database.read(lambda sql: sql.all(query, ids))) if ids else []
