"""Prepares the values of one call or batch before the write lock is taken.

A few MiB wait in memory for the commit. Beyond that, parts are staged in short transactions.
"""

import threading
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from itertools import chain, islice

from ebbstore.application.values import sweeping
from ebbstore.domain import checks
from ebbstore.domain.errors import Conflict, LimitExceeded
from ebbstore.domain.policies import Limits
from ebbstore.domain.refs import (
    PART_BYTES,
    Attachment,
    Measure,
    Scalar,
    is_inline,
    least_size,
    pieces,
    serialise,
)
from ebbstore.domain.text import CONTAINERS, INLINE_BYTES, MAX_NESTING
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.blobs import parts
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.blobs.table import Prepared
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.encryption import AESGCM, new_key
from ebbstore.infrastructure.threads.pool import Pool, Task, collect
from ebbstore.infrastructure.threads.signal import Signal

_HELD_BYTES = 2 * 2**20
_TASK_BYTES = 16 * 1024
_MEMBER = INLINE_BYTES // MAX_NESTING + 1  # counted for each member of a container


def small_size(value: object, most: int) -> int | None:
    """About its size, if it is text or JSON that is sure to be quick to encode. Or else None."""
    room, left = most, [value]
    while left and room >= 0:  # bounded, since the value may be vast, or contain itself
        if isinstance(each := left.pop(), str):
            room -= len(each)
        elif isinstance(each, CONTAINERS) and (room := room - _MEMBER * len(each)) >= 0:
            left += [*each, *each.values()] if isinstance(each, dict) else each
    return most - room if room >= 0 and isinstance(value, (str, Scalar, *CONTAINERS)) else None


def inline(value: object, limit: int) -> Prepared | None:
    """None unless its event will hold it, which is too little work to move off an event loop."""
    if small_size(value, INLINE_BYTES) is not None:  # and so not too deep
        kind, data = serialise(value)
        if isinstance(data, bytes) and len(data) <= min(limit, INLINE_BYTES):
            (measure := Measure(kind)).update(data)
            return Prepared(measure)
    return None


class Staging:
    """Several threads may add to it at once, as the tasks of one batch do."""

    def __init__(
        self, transactions: Transactions, pool: Pool, limits: Limits, *, batched: bool = False
    ) -> None:
        self._packing: list[tuple[Prepared, Task[parts.Part]]] = []
        self._batched = batched
        self._staged: list[str] = []
        self._busy = threading.Lock()  # never held while a value's source is read
        self._transactions, self._pool, self._limits = transactions, pool, limits
        self._holding: list[Prepared] = []
        self._held = self._packing_bytes = self._stages = 0
        self._renewed: datetime | None = None
        self._closed = False

    def add(self, value: object, used: int | None = None, stop: Signal | None = None) -> Prepared:
        """`used` is the size of the rest of its submission, if the value is part of one.

        Once `stop` has fired, it gives up at its next part.
        """
        limits = self._limits
        limit, name = limits.room(used)
        if least_size(value) > limit:
            raise limits.exceeded(name)
        kind, source = serialise(value)
        measure = Measure(kind)
        if isinstance(value, Attachment):
            media_type = checks.name(value.media_type, "media_type")
            measure = Measure(kind, media_type, checks.optional_name(value.name, "name"))
        if not isinstance(source, bytes):
            bounded = _bounded(pieces(source), limit, limits.exceeded(name))
            return self.add_pieces(measure, bounded, stop)
        if len(source) > limit:
            raise limits.exceeded(name)
        measure.update(source)
        if is_inline(kind, measure.size):
            return Prepared(measure)
        prepared = Prepared(measure, new_id(), new_key())
        self._pack(prepared, pieces(source), stop)
        return prepared

    def add_pieces(
        self, measure: Measure, source: Iterable[bytes], stop: Signal | None = None
    ) -> Prepared:
        rest = _in_parts(measure, source)
        first = list(islice(rest, 1))
        if is_inline(measure.kind, measure.size):  # or the first part would have been full
            return Prepared(measure)
        prepared = Prepared(measure, new_id(), new_key())
        self._pack(prepared, chain(first, rest), stop)
        return prepared

    @property
    def is_empty(self) -> bool:
        return not (self._busy.locked() or self._packing or self._holding or self._staged)

    def finish(self) -> None:
        """Wait for the parts that are being compressed. A batch calls this before its commit."""
        with self._busy:
            self._require_open()
            self._finish()

    def absorb(self, other: "Staging", stop: Signal) -> None:
        """Take over a nested batch's values, so that one bound on memory covers them all."""
        with other._busy, self._busy:
            self._require_open(stop)
            other._closed = True
            self._packing += other._packing
            self._packing_bytes += other._packing_bytes
            self._holding += other._holding
            self._held += other._held
            self._stages += other._stages
            if other._staged:
                self._staged, other._staged, self._renewed = self._staged + other._staged, [], None
            self._finish_if_due()

    def close(self) -> bool:
        """Take no more parts, from any thread. True if there may be something to discard."""
        self._closed = True
        return self._busy.locked() or bool(self._staged)

    def discard(self) -> None:
        """Remove what was staged and not kept, or was replaced by it."""
        with self._busy:
            if not self._staged:
                return
        if self._transactions.write(lambda tx: blobs.abandon(tx, self._staged)):
            sweeping.sweep(self._transactions, self._stages + 1)

    def _require_open(self, stop: Signal | None = None) -> None:
        if self._closed or (stop and stop.fired):
            raise Conflict("The write was cancelled, or its batch was rolled back.")

    def _pack(self, value: Prepared, source: Iterable[bytes], stop: Signal | None) -> None:
        assert value.blob
        cipher = AESGCM(value.key)
        for number, raw in enumerate(source):
            # The pool helps only if the caller has something else to do meanwhile.
            overlaps = len(raw) == PART_BYTES or (self._batched and len(raw) >= _TASK_BYTES)
            pack = partial(parts.pack, value.blob, cipher, number, raw)
            with self._busy:
                self._require_open(stop)
                self._packing.append((value, self._pool.start(pack, overlaps)))
                self._packing_bytes += len(raw)
                self._finish_if_due()
        if not self._batched:
            self.finish()

    def _finish_if_due(self) -> None:
        full = max(self._packing_bytes, self._held) >= _HELD_BYTES
        if full or (self._staged and self._must_renew()):
            self._finish()

    def _finish(self) -> None:
        packing, self._packing, self._packing_bytes = self._packing, [], 0
        packed = collect([task for _, task in packing])
        for (value, _), part in zip(packing, packed, strict=True):
            if not value.unsaved:
                self._holding.append(value)
            value.unsaved.append(part)
            value.stored += len(part.data)
            self._held += len(part.data)
        if self._held >= _HELD_BYTES or (self._staged and self._must_renew()):
            self._stage()

    def _stage(self) -> None:
        now = self._transactions.now()
        earlier = []
        if self._must_renew():
            earlier, self._renewed = self._staged.copy(), now
        # Noted first, so that they are discarded even if the commit's fate is unknown.
        self._staged += [value.blob for value in self._holding if value.blob and not value.staged]

        def stage(sql: Connection) -> None:
            for blob in earlier:
                blobs.lease(sql, now, blob, first=False)
            for value in self._holding:
                assert value.blob
                blobs.lease(sql, now, value.blob, first=not value.staged)
                blobs.insert_parts(sql, value.blob, value.unsaved)

        self._transactions.write_beside(stage)
        for value in self._holding:
            value.staged, value.unsaved = True, []
        self._holding, self._held, self._stages = [], 0, self._stages + 1

    def _must_renew(self) -> bool:
        return self._renewed is None or self._transactions.now() - self._renewed >= blobs.LEASE / 4


def _bounded(source: Iterable[bytes], limit: int, refusal: LimitExceeded) -> Iterator[bytes]:
    for piece in source:
        limit -= len(piece)
        if limit < 0:
            raise refusal
        yield piece


def _in_parts(measure: Measure, source: Iterable[bytes]) -> Iterator[bytes]:
    """Every part but the last is full, whatever sizes the source gives."""
    held = bytearray()
    for piece in source:
        measure.update(piece)
        held += piece
        while len(held) >= PART_BYTES:
            yield bytes(held[:PART_BYTES])
            del held[:PART_BYTES]
    if held:
        yield bytes(held)
