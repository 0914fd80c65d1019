"""Reading values. A read first checks its own entry's copy, so a digest alone gives no access."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from ebbstore.application.values.deadlines import expired_ref
from ebbstore.domain import checks
from ebbstore.domain.entry import ValueEvent
from ebbstore.domain.errors import InvalidInput, StoreCorrupt, ValueMissing
from ebbstore.domain.refs import PART_BYTES, Ref, Value, ValueExpired, deserialise, is_inline
from ebbstore.domain.text import to_bytes
from ebbstore.infrastructure.blobs import parts
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.blobs.bucket.objects import Objects
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.encryption import AESGCM
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections import value_retention
from ebbstore.projections.view import Sql

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_REF_ID = re.compile(f"({checks.ID.pattern})" r"\.([0-9]{1,9})")


@dataclass(frozen=True)
class Values:
    transactions: Transactions
    objects: Objects | None
    now: Callable[[], datetime]

    def as_of(self, moment: datetime) -> "Values":
        return replace(self, now=lambda: moment)

    def resolve(self, ref: object, *, load: bool = False) -> "Owned":
        """Find a ref, or its id, in the log. Nothing else that the caller's ref says is trusted.

        `load` is for a caller that reads it at once.
        """
        if not (match := _REF_ID.fullmatch(id := id_of(ref))):
            raise checks.no_such("value", id)
        owner, slot = match[1], int(match[2])

        def find(sql: Sql) -> Owned:
            event = Repository(sql).value_event(owner)
            if event is None or slot >= len(event.refs()):
                raise checks.no_such("value", id)
            return self.retained(sql, event, slot, load=load)

        return self.transactions.read(find)

    def retained(self, sql: Sql, event: ValueEvent, slot: int, *, load: bool) -> "Owned":
        owned = self.owned(event, slot)
        if not is_inline(owned.ref.kind, owned.ref.size):
            owned.require(sql)
        return with_small_parts(sql, [owned])[0] if load else owned

    def owned(self, event: ValueEvent, slot: int) -> "Owned":
        ref = event.refs()[slot]
        return Owned(self, event.entry, slot, ref, event.exact or ref.preview)


def id_of(ref: object) -> str:
    if not isinstance(id := ref.id if isinstance(ref, Ref) else ref, str):
        raise checks.wrong_type("ref", "a Ref or its id", ref)
    return id


class Owned(NamedTuple):
    """A value as one entry has it. Every fetch is its own short transaction."""

    values: Values
    entry: int
    slot: int
    ref: Ref
    text: str = ""
    loaded: tuple[str, AESGCM | None, parts.Part] | None = None  # its only part, still sealed

    def value(self) -> Value:
        return deserialise(self.ref.kind, checked(self.ref, b"".join(self.pieces())))

    def pieces(self) -> Iterator[bytes]:
        for run in parts.runs(self.ref.size, self.fetch):
            yield from run

    def fetch(self, first: int, count: int) -> list[bytes]:
        """At least one part, from `first` on."""
        if is_inline(self.ref.kind, self.ref.size):
            return [to_bytes(self.text)]
        if self.loaded:
            return [parts.unpack(self.ref.id, self.ref.size, *self.loaded)]
        count, objects = min(count, parts.count(self.ref.size) - first), self.values.objects

        def locate(sql: Sql) -> tuple[blobs.Blob, AESGCM | None, list[parts.Part]]:
            self.require(sql)
            if (blob := blobs.find(sql, self.ref.sha256)) is None:
                raise self._missing()
            cipher = parts.unwrap(sql, self.ref.sha256, blob.wrapped)
            return blob, cipher, [] if blob.layout else blobs.read_parts(sql, blob.id, first, count)

        (blob, cipher, run), tried = self.values.transactions.read(locate), None
        # The object may have expired, or been stored anew, since it was located.
        while objects and blob.layout and blob.id != tried:
            if run := objects.get(blob.id, blob.layout, first, count):
                break
            tried, (blob, cipher, run) = blob.id, self.values.transactions.read(locate)
        if not run or [part.number for part in run] != list(range(first, first + len(run))):
            raise self._missing()
        # Only an object that format 1 uploaded has no key. A part that the migration sealed may
        # have its plain length, and would pass for one. A store with a key has no such object.
        is_keyed = self.values.transactions.database.keyring.is_keyed
        if not cipher and (blob.wrapped or not blob.layout or is_keyed):
            raise parts.damaged(self.ref.id, "its key cannot be read")
        return [parts.unpack(self.ref.id, self.ref.size, blob.id, cipher, part) for part in run]

    def require(self, sql: Sql) -> None:
        found = value_retention.lifetimes(sql, self.entry, self.slot)
        if not found:
            if log.at(sql, self.entry):
                raise StoreCorrupt(f"Value {self.ref.id} has no view row. Run `ebbstore rebuild`.")
            raise checks.no_such("value", self.ref.id)
        for lifetime in found:
            if lifetime.is_over(now := self.values.now()):
                raise ValueExpired(expired_ref(sql, self.entry, self.slot, now))

    def _missing(self) -> ValueMissing:
        return ValueMissing(f"The bytes of value {self.ref.id} are missing. Restore a backup.")


def with_small_parts(sql: Sql, retained: list[Owned]) -> list[Owned]:
    """Those of one part get it now, if the database has it and its key."""
    refs = [owned.ref for owned in retained]
    small = [r.sha256 for r in refs if r.size <= PART_BYTES and not is_inline(r.kind, r.size)]
    found = blobs.first_parts(sql, small) if small else {}
    sealed = {sha256: row for sha256, row in found.items() if row[1]}
    return [owned._replace(loaded=sealed.get(owned.ref.sha256)) for owned in retained]


def checked(ref: Ref, data: bytes) -> bytes:
    _require_digest(ref, xxhash.xxh3_64_hexdigest(data))
    return data


def _require_digest(ref: Ref, digest: str) -> None:
    if digest != ref.xxh3:
        raise parts.damaged(ref.id, "it does not match its digest")


class ValueFile(io.RawIOBase):
    def __init__(self, owned: Owned) -> None:
        self._owned = owned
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
        offset += (0, self._offset, self._owned.ref.size)[whence]
        if offset < 0:
            raise InvalidInput("Cannot seek to before the start of a value.")
        self._offset = offset
        return offset

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._offset >= self._owned.ref.size:
            return 0
        number, start = divmod(self._offset, PART_BYTES)
        held = number - self._first
        if not 0 <= held < len(self._run):
            # Read ahead only for a reader who goes straight on.
            count = parts.RUN if self._run and held == len(self._run) else 1
            self._run, self._first, held = self._fetch(number, count), number, 0
        target = memoryview(buffer).cast("B")
        piece = memoryview(self._run[held])[start : start + len(target)]
        target[: len(piece)] = piece
        self._offset += len(piece)
        return len(piece)

    def _fetch(self, first: int, count: int) -> list[bytes]:
        """A part's checksum ties it to its blob. Only the whole value's ties that to the ref."""
        run, ref = self._owned.fetch(first, count), self._owned.ref
        for part in run[self._hashed - first :] if first <= self._hashed else ():
            self._digest.update(part)
            self._hashed += 1
        if self._hashed == parts.count(ref.size):
            _require_digest(ref, self._digest.hexdigest())
        return run
