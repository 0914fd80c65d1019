"""Prepares the values of one call or batch before the write lock is taken.

A few MiB wait in memory for the commit. Beyond that, parts are staged in short transactions.
"""

import threading
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from ebbstore.domain import checks
from ebbstore.domain.errors import Conflict, LimitExceeded
from ebbstore.domain.refs import (
    PART_BYTES,
    Attachment,
    Measure,
    is_inline,
    least_size,
    pieces,
    serialise,
)
from ebbstore.domain.text import INLINE_BYTES
from ebbstore.infrastructure import blobs, parts, sweeping
from ebbstore.infrastructure.blobs import Prepared
from ebbstore.infrastructure.crew import Errand, collect
from ebbstore.infrastructure.ids import new_id
from ebbstore.projections.view import Sql

if TYPE_CHECKING:
    from ebbstore.infrastructure.engine import Engine

_HELD_BYTES = 2 * 2**20
_ERRAND_BYTES = 16 * 1024


def is_quick(value: object) -> bool:
    """Whether preparing this is too little work to move off an event loop."""
    return isinstance(value, str) and len(value) <= INLINE_BYTES // 4


class Staging:
    def __init__(self, engine: "Engine", *, batched: bool = False) -> None:
        self.packing: list[tuple[Prepared, Errand[parts.Part]]] = []
        self._batched = batched
        self.staged: list[str] = []
        self.busy = threading.Lock()  # held by a thread that may still stage parts
        self._engine = engine
        self._holding: list[Prepared] = []
        self._held = self._packing_bytes = self._stages = 0
        self._renewed: datetime | None = None
        self._cancelled = False

    def add(self, value: object, room: int | None = None) -> Prepared:
        """`room` is what is left of the submission's limit, if the value is part of one."""
        limits = self._engine.limits
        limit, name = limits.value, "value"
        if room is not None and room < limit:
            limit, name = room, "submission"
        if least_size(value) > limit:
            raise limits.exceeded(name)
        kind, source = serialise(value)
        measure = Measure(kind)
        if isinstance(value, Attachment):
            media_type = checks.name(value.media_type, "media_type")
            measure = Measure(kind, media_type, checks.optional_name(value.name, "name"))
        if not isinstance(source, bytes):
            return self.add_pieces(measure, _bounded(pieces(source), limit, limits.exceeded(name)))
        if len(source) > limit:
            raise limits.exceeded(name)
        measure.update(source)
        if is_inline(kind, measure.size):
            return Prepared(measure)
        prepared = Prepared(measure, new_id())
        self._pack(prepared, pieces(source))
        return prepared

    def add_pieces(self, measure: Measure, source: Iterable[bytes]) -> Prepared:
        prepared = Prepared(measure, new_id())
        self._pack(prepared, _in_parts(measure, source))
        return Prepared(measure) if is_inline(measure.kind, measure.size) else prepared

    def cancel(self) -> None:
        """Make an `add` that runs in another thread stop at its next part."""
        self._cancelled = True

    def resume(self) -> None:
        self._cancelled = False

    def discard(self) -> None:
        """Remove what was staged and not kept, or was replaced by it."""
        with self.busy:
            if not self.staged:
                return
        if self._engine.write(lambda tx: blobs.abandon(tx, self.staged)):
            sweeping.sweep_database(self._engine, self._stages + 1)

    def _pack(self, value: Prepared, source: Iterable[bytes]) -> None:
        assert value.blob
        for number, raw in enumerate(source):
            if self._cancelled:
                raise Conflict("The write was cancelled.")
            # The crew helps only if the caller has something else to do meanwhile.
            overlaps = len(raw) == PART_BYTES or (self._batched and len(raw) >= _ERRAND_BYTES)
            errand = self._engine.crew.start(partial(parts.pack, value.blob, number, raw), overlaps)
            self.packing.append((value, errand))
            self._packing_bytes += len(raw)
            if self._packing_bytes >= _HELD_BYTES or (self.staged and self._must_renew()):
                self.finish()
        if not self._batched:
            self.finish()

    def finish(self) -> None:
        """Wait for the parts that are being compressed. A batch calls this before its commit."""
        packing, self.packing, self._packing_bytes = self.packing, [], 0
        packed = collect([errand for _, errand in packing])
        for (value, _), part in zip(packing, packed, strict=True):
            if not value.unsaved:
                self._holding.append(value)
            value.unsaved.append(part)
            value.stored += len(part.data)
            self._held += len(part.data)
        if self._held >= _HELD_BYTES or (self.staged and self._must_renew()):
            self._stage()

    def _stage(self) -> None:
        engine, now = self._engine, self._engine.now()
        earlier = []
        if self._must_renew():
            earlier, self._renewed = self.staged.copy(), now
        # Noted first, so that they are discarded even if the commit's fate is unknown.
        self.staged += [value.blob for value in self._holding if value.blob and not value.staged]

        def stage(sql: Sql) -> None:
            for blob in earlier:
                blobs.lease(sql, now, blob, first=False)
            for value in self._holding:
                assert value.blob
                blobs.lease(sql, now, value.blob, first=not value.staged)
                blobs.insert_parts(sql, engine.database, value.blob, value.unsaved)

        engine.write_beside(stage)
        for value in self._holding:
            value.staged, value.unsaved = True, []
        self._holding, self._held, self._stages = [], 0, self._stages + 1

    def _must_renew(self) -> bool:
        return self._renewed is None or self._engine.now() - self._renewed >= blobs.LEASE / 4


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
