"""The state machine of a stream."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from ebbstore.domain import records
from ebbstore.domain import stream_events as events
from ebbstore.domain.entry import EntryAggregate, EntryEvent, Fork, Header
from ebbstore.domain.errors import Conflict
from ebbstore.domain.policies import Retention, output_deadline
from ebbstore.domain.records import StreamState as State
from ebbstore.domain.records import amend
from ebbstore.domain.refs import Measure, Ref, ref_id

Kept: TypeAlias = Sequence[Measure]
"""What outlives a stream's chunks: its message, and then its parts if it has typed ones."""


class NotSalvaged(Conflict):
    """An interrupted stream has no message yet, and a fork copies no chunks."""


class Stream(EntryAggregate[events.StreamStarted]):
    TOPIC = "ebb.stream"

    # At run time the library would turn annotations into dataclass fields.
    if TYPE_CHECKING:
        state: State
        due: datetime | None
        chunk_count: int
        ended: events.StreamEnded | None
        kept: events.StreamMessageKept | None

    @staticmethod
    def initial() -> dict[str, Any]:
        return {"chunk_count": 0, "ended": None, "kept": None}

    @classmethod
    def create(
        cls, header: Header, now: datetime, retention: Retention, follows: str | None
    ) -> Self:
        started = events.StreamStarted(
            follows=follows,
            keep_finished=retention.finished_streams,
            keep_abandoned=retention.abandoned_streams,
            keep_partial=retention.outputs,
            expire_over=retention.expire_over,
            **header.fields(now),
        )
        return cls.begin(started)

    @property
    def settled(self) -> bool:
        return self.state is not State.STREAMING

    @property
    def message(self) -> Ref | None:
        return self.kept.ref if self.kept else None

    def refs(self) -> tuple[Ref, ...]:
        return self.kept.refs() if self.kept else ()

    def complete(self, now: datetime, chunk_count: int, kept: Kept) -> None:
        self._finish(events.StreamCompleted, now, chunk_count, **self._described(kept))

    def fail(
        self, now: datetime, chunk_count: int, partial: Kept, error: str, held_by: str | None
    ) -> None:
        kept = self._partial(now, partial, held_by)
        self._finish(events.StreamFailed, now, chunk_count, error=error, **kept)

    def interrupt(self, now: datetime, chunk_count: int, last_chunk: datetime | None) -> None:
        if self.state is State.STREAMING:
            due = self._abandoned_at(last_chunk)
            self._trigger(events.StreamInterrupted, now, chunk_count=chunk_count, due=due)

    def review(
        self, now: datetime, chunk_count: int, last_chunk: datetime | None, lease: datetime | None
    ) -> None:
        """At its deadline, a stream is abandoned unless it emits or its attempt holds a lease."""
        if self.state is State.STREAMING and self.due and self.due <= now:
            due = self._abandoned_at(last_chunk)
            # A lease that ran out only lately may have done so while nobody could write.
            if due <= now and lease and lease + self.origin.keep_abandoned / 4 > now:
                due = max(lease, self._abandoned_at(now))
            if due > now:
                self._trigger(events.StreamExtended, now, due=due)
            else:
                self.interrupt(now, chunk_count, last_chunk)

    @property
    def needs_salvage(self) -> bool:
        return self.state is State.INTERRUPTED and self.message is None

    def salvage(self, now: datetime, partial: Kept, held_by: str | None) -> None:
        if not self.needs_salvage:
            raise Conflict(f"Stream {self.id} was not interrupted, or has its message.")
        self._trigger(events.StreamSalvaged, now, **self._partial(now, partial, held_by))

    def end_as(self, now: datetime, state: str, count: int, kept: Kept, error: str | None) -> None:
        """End as it had in another store, with no chunks. One that had not is interrupted."""
        if state == State.COMPLETED:
            self.complete(now, count, kept)
        elif state == State.FAILED:
            self.fail(now, count, kept, error or "", None)
        else:
            self.interrupt(now, count, None)
            self.salvage(now, kept, None)
        self.expire_chunks(now, early=True)

    def can_expire_chunks(self, now: datetime) -> bool:
        return self.kept is not None and self.due is not None and self.due <= now

    def expire_chunks(self, now: datetime, *, early: bool = False) -> None:
        if not (early or self.can_expire_chunks(now)):
            raise Conflict(f"Stream {self.id} has no chunks that are due to expire.")
        self._trigger(events.ChunksExpired, now)

    def expire(self, now: datetime) -> None:
        self._trigger(events.StreamMessageExpired, now)

    def links(self) -> Iterable[str | None]:
        return self.author, self.origin.follows

    def _copied_events(self, fork: Fork) -> Iterable[EntryEvent]:
        if not (self.ended and self.kept):
            raise NotSalvaged("A stream was interrupted during the fork. Fork again.")
        author, follows = map(fork.link, self.links())
        yield amend(self.origin, submission=author, attempt=None, follows=follows)
        if self.ended.originator_version != self.kept.originator_version:
            yield self.ended
        yield amend(self.kept, held_by=None, parts=self.kept.parts and fork.ref(self.kept.parts))
        yield records.assemble(events.ChunksExpired, {})

    def _abandoned_at(self, last_chunk: datetime | None) -> datetime:
        return (last_chunk or self.origin.timestamp) + self.origin.keep_abandoned

    def _partial(self, now: datetime, kept: Kept, held_by: str | None) -> dict[str, Any]:
        started = self.origin
        expires_at = output_deadline(now, kept[0].size, started.keep_partial, started.expire_over)
        return self._described(kept, expires_at) | {"held_by": held_by}

    def _described(self, kept: Kept, expires_at: datetime | None = None) -> dict[str, Any]:
        ref, exact = kept[0].describe(ref_id(self.id), expires_at)
        parts = kept[1].describe(ref_id(self.id, 1))[0] if kept[1:] else None
        return {"ref": ref, "exact": exact, "parts": parts}

    def _finish(
        self, end: type[events.StreamEnded], now: datetime, count: int, **fields: object
    ) -> None:
        if self.state is not State.STREAMING:
            raise self.origin.refusal(self.state)
        self._trigger(end, now, chunk_count=count, due=now + self.origin.keep_finished, **fields)

    def record(self) -> records.Stream:
        made = self.origin
        return records.Stream(
            id=self.id,
            conversation=made.conversation,
            state=self.state,
            chunk_count=self.chunk_count,
            message=self.message,
            error=self.kept.error if self.kept else None,
            meta=deepcopy(made.meta),  # the event may be kept in memory
            at=made.at,
            follows=made.follows,
            parts=self.kept.parts if self.kept else None,
        )
