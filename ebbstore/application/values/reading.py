"""Reading values. A read first checks its own entry's copy, so a digest alone gives no access."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from ebbstore.application.values import deadlines
from ebbstore.domain import checks
from ebbstore.domain.entry import ValueEvent
from ebbstore.domain.errors import EbbstoreError, InvalidInput, StoreCorrupt, ValueMissing
from ebbstore.domain.refs import PART_BYTES, Ref, Value, ValueExpired, deserialise, is_inline
from ebbstore.domain.text import to_bytes
from ebbstore.infrastructure.blobs import parts
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.blobs.bucket.objects import Objects
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database.interface import Connection, damaged_view
from ebbstore.infrastructure.encryption import AESGCM
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections import value_retention
from ebbstore.projections.view import slices

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

PAGE = 100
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
        (found,) = self.page([id_of(ref)], load=load)
        if isinstance(found, EbbstoreError):
            raise found
        return found

    def page(self, ids: Sequence[str], *, load: bool = True) -> list["Owned | EbbstoreError"]:
        """The first few MiB of these values in a few queries, each one or else its error."""
        ids = ids[:PAGE]
        try:
            return self.transactions.read(partial(self._find, ids=ids, load=load))
        except StoreCorrupt as error:  # one damaged row must not fail the others
            return self.page(ids[: len(ids) // 2], load=load) if ids[1:] else [error]

    def each(self, ids: Sequence[str]) -> Iterator["Owned | EbbstoreError"]:
        while ids:
            yield from (found := self.page(ids))
            ids = ids[len(found) :]

    def owned(self, event: ValueEvent, slot: int) -> "Owned":
        ref = event.refs()[slot]
        return Owned(self, event.entry, slot, ref, (None if slot else event.exact) or ref.preview)

    def _find(
        self, sql: Connection, ids: Sequence[str], load: bool
    ) -> list["Owned | EbbstoreError"]:
        owners = {found[1] for id in ids if (found := _REF_ID.fullmatch(id))}
        events, wanted = Repository(sql).value_events(list(owners)), set(ids)
        known = {
            ref.id: self.owned(event, slot)
            for event in events
            for slot, ref in enumerate(event.refs())
            if ref.id in wanted
        }
        ids = next(parts.groups(ids, lambda id: known[id].ref.size if id in known else 0))
        chosen = [known[id] for id in dict.fromkeys(ids) if id in known]
        expired = {ref.id: ValueExpired(ref) for ref in self.expired(sql, chosen)}
        chosen = [each for each in chosen if each.ref.id not in expired]
        known = {each.ref.id: each for each in (with_small_parts(sql, chosen) if load else chosen)}
        return [known.get(id) or expired.get(id) or checks.no_such("value", id) for id in ids]

    def expired(self, sql: Connection, values: list["Owned"]) -> list[Ref]:
        """The refs of those that have expired."""
        stored = [each for each in values if not is_inline(each.ref.kind, each.ref.size)]
        lifetimes = value_retention.of_entries(sql, [each.entry for each in stored])
        now, over = self.now(), []
        for each in stored:
            if lifetime := lifetimes.get(place := (each.entry, each.slot)):
                over += [place] if lifetime.is_over(now) else []
            elif log.at(sql, each.entry):
                raise damaged_view(f"value {each.ref.id}")
            else:
                raise checks.no_such("value", each.ref.id)
        return deadlines.expired_refs(sql, over, now)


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
    loaded: tuple[str, AESGCM, parts.Part] | None = None  # its only part, still encrypted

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

        def locate(sql: Connection) -> tuple[blobs.Blob, AESGCM | None, list[parts.Part]]:
            for ref in self.values.expired(sql, [self]):
                raise ValueExpired(ref)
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
        # Only an object that format 1 uploaded has no key. A part that the migration encrypted may
        # have its plain length, and would pass for one. A store with a key has no such object.
        is_keyed = self.values.transactions.database.keyring.is_keyed
        if not cipher and (blob.wrapped or not blob.layout or is_keyed):
            raise parts.damaged(self.ref.id, "its key cannot be read")
        return [parts.unpack(self.ref.id, self.ref.size, blob.id, cipher, part) for part in run]

    def _missing(self) -> ValueMissing:
        return ValueMissing(f"The bytes of value {self.ref.id} are missing. Restore a backup.")


def with_small_parts(sql: Connection, retained: list[Owned]) -> list[Owned]:
    """Those of one part get it now, if the database has it and its key."""
    refs = [owned.ref for owned in retained]
    small = [r.sha256 for r in refs if r.size <= PART_BYTES and not is_inline(r.kind, r.size)]
    found = {k: v for some in slices(small, PAGE) for k, v in blobs.first_parts(sql, some).items()}
    return [Owned(*owned[:-1], found.get(owned.ref.sha256)) for owned in retained]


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
