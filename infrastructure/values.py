"""Reading values. A read goes by the owner's share, so a digest alone gives no access."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import xxhash

from ebbstore.domain import checks
from ebbstore.domain.errors import InvalidInput, StoreCorrupt, ValueExpired, ValueMissing
from ebbstore.domain.event import ValueEvent
from ebbstore.domain.records import amend
from ebbstore.domain.refs import PART_BYTES, Ref, Value, deserialise, is_inline
from ebbstore.domain.text import to_bytes
from ebbstore.infrastructure import blobs, codec, log, parts
from ebbstore.infrastructure.parts import Part
from ebbstore.projections import value_retention
from ebbstore.projections.view import Row, Sql, marks, optional_moment

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

    from ebbstore.infrastructure.engine import Engine

RUN = 16  # parts fetched at a time
_REF_ID = re.compile(f"({checks.ID.pattern})" r"\.([0-9]{1,9})")


class Share:
    """A value as one owner has it. Every fetch is its own short transaction."""

    def __init__(self, engine: "Engine", entry: int, slot: int, ref: Ref, text: str = "") -> None:
        self.ref = ref
        self.clock = engine.now
        self._engine = engine
        self._place = (entry, slot)
        self._text = text

    def value(self) -> Value:
        data = b"".join(self.pieces())
        return deserialise(self.ref.kind, checked(self.ref, data))

    def pieces(self) -> Iterator[bytes]:
        number = 0
        while number < parts.count(self.ref.size):
            run = self.fetch(number, RUN)
            number += len(run)
            yield from run

    def fetch(self, first: int, count: int) -> list[bytes]:
        """At least one part, from `first` on."""
        if is_inline(self.ref.kind, self.ref.size):
            return [checked(self.ref, to_bytes(self._text))]
        count = min(count, parts.count(self.ref.size) - first)
        blob, layout, run = self._engine.read(lambda sql: self._locate(sql, first, count))
        while layout is not None and not (
            run := self._engine.objects.get(blob, layout, first, count)
        ):
            # The object may have expired, or been stored anew, since it was located.
            before = blob
            blob, layout, run = self._engine.read(lambda sql: self._locate(sql, first, count))
            if blob == before:
                break
        if not run or [part.number for part in run] != list(range(first, first + len(run))):
            raise self._missing()
        return [parts.unpack(self.ref, blob, *part) for part in run]

    def require(self, sql: Sql) -> None:
        row = value_retention.share(sql, *self._place, self.clock())
        if row is None:
            if sql.one("SELECT 1 FROM events WHERE position = ? AND blank = 0", self._place[:1]):
                raise StoreCorrupt(f"Value {self.ref.id} has no view row. Run `ebbstore rebuild`.")
            raise checks.no_such("value", self.ref.id)
        if row[0]:
            raise ValueExpired(amend(self.ref, expires_at=optional_moment(row[1])))

    def _locate(self, sql: Sql, first: int, count: int) -> tuple[str, bytes | None, list[Part]]:
        self.require(sql)
        query = "SELECT id, layout FROM blobs WHERE fingerprint = ?"
        row = sql.one(query, (value_retention.fingerprint(sql, self.ref.sha256),))
        if row is None or (row[1] is not None and not self._engine.bucket):
            raise self._missing()
        blob, layout = row
        return blob, layout, [] if layout else blobs.read_parts(sql, blob, first, count)

    def _missing(self) -> ValueMissing:
        return ValueMissing(f"The bytes of value {self.ref.id} are missing. Restore a backup.")


def checked(ref: Ref, data: bytes) -> bytes:
    _require_digest(ref, xxhash.xxh3_64_hexdigest(data))
    return data


def _require_digest(ref: Ref, digest: str) -> None:
    if digest != ref.xxh3:
        raise parts.damaged(ref, "it does not match its digest")


def resolve(engine: "Engine", ref: object, clock: Callable[[], datetime] | None = None) -> Share:
    """Find a ref, or its id, in the log. Nothing else that the caller's ref says is trusted."""
    id = ref.id if isinstance(ref, Ref) else ref
    if not isinstance(id, str):
        raise checks.wrong_type("ref", "a Ref or its id", ref)
    match = _REF_ID.fullmatch(id)
    if match is None:
        raise checks.no_such("value", id)

    def find(sql: Sql) -> Share:
        for event in _events(sql, match[1]):
            if isinstance(event, ValueEvent) and (slot := int(match[2])) < len(event.refs()):
                found = event.refs()[slot]
                share = Share(engine, event.entry, slot, found, event.exact or found.preview)
                share.clock = clock or share.clock
                if not is_inline(found.kind, found.size):
                    share.require(sql)
                return share
        raise checks.no_such("value", id)

    return engine.read(find)


def _events(sql: Sql, owner: str) -> Iterator[object]:
    """Those of an aggregate's events that may carry a value: the first, or any of a stream's."""
    for first in log.history(sql, owner, until=1):
        rows = log.history(sql, owner) if first[2].startswith("ebb.stream.") else [first]
        yield from (codec.decode(*row) for row in rows)


def fetch_small(sql: Sql, refs: Sequence[Ref]) -> dict[str, Row]:
    """In one query, the blob, checksum and data of those one-part values that the database has."""
    digests = {value_retention.fingerprint(sql, ref.sha256): ref.sha256 for ref in refs}
    keys = list(digests)
    rows = sql.all(
        "SELECT fingerprint, b.id, checksum, data FROM blobs b CROSS JOIN parts p"
        f" WHERE p.blob = b.id AND number = 0 AND fingerprint IN ({marks(keys)})",
        keys,
    )
    return {digests[row[0]]: row[1:] for row in rows}


def unpack_small(ref: Ref, blob: str, checksum: bytes, data: bytes) -> Value:
    return deserialise(ref.kind, checked(ref, parts.unpack(ref, blob, 0, checksum, data)))


class ValueFile(io.RawIOBase):
    def __init__(self, share: Share) -> None:
        self._share = share
        self._offset = 0
        self._first = 0
        self._run: list[bytes] = []
        self._hashed, self._digest = 0, xxhash.xxh3_64()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence not in (io.SEEK_SET, io.SEEK_CUR, io.SEEK_END):
            raise InvalidInput(f"whence must be 0, 1 or 2, not {whence}.")
        offset += (0, self._offset, self._share.ref.size)[whence]
        if offset < 0:
            raise InvalidInput("Cannot seek to before the start of a value.")
        self._offset = offset
        return offset

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._offset >= self._share.ref.size:
            return 0
        number, start = divmod(self._offset, PART_BYTES)
        held = number - self._first
        if not 0 <= held < len(self._run):
            # Read ahead only for a reader who goes straight on.
            count = RUN if self._run and held == len(self._run) else 1
            self._run, self._first, held = self._fetch(number, count), number, 0
        target = memoryview(buffer).cast("B")
        piece = memoryview(self._run[held])[start : start + len(target)]
        target[: len(piece)] = piece
        self._offset += len(piece)
        return len(piece)

    def _fetch(self, first: int, count: int) -> list[bytes]:
        """A part's checksum ties it to its blob. Only the whole value's ties that to the ref."""
        run, ref = self._share.fetch(first, count), self._share.ref
        for part in run[self._hashed - first :] if first <= self._hashed else ():
            self._digest.update(part)
            self._hashed += 1
        if self._hashed == parts.count(ref.size):
            _require_digest(ref, self._digest.hexdigest())
        return run
