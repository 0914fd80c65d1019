"""The events of a stream. Its chunks are sidecar data, so these are only its start and its end."""

from datetime import datetime, timedelta
from typing import Any, ClassVar

from ebbstore.domain.entry import EntryAdded, EntryEvent, ExpiryEvent, ValueEvent
from ebbstore.domain.errors import (
    AttemptErased,
    AttemptStreamClosed,
    EbbstoreError,
    Erased,
    StreamClosed,
)
from ebbstore.domain.records import StreamState as State
from ebbstore.domain.refs import Ref


class StreamEvent(EntryEvent):
    pass


class StreamStarted(StreamEvent, EntryAdded):
    """Carries its own retention, so a process with other settings sweeps it the same way."""

    TOPIC = "ebb.stream.started"
    KIND = "stream"

    keep_finished: timedelta
    keep_abandoned: timedelta
    keep_partial: timedelta | None = None
    expire_over: int
    submission: str | None = None
    attempt: int | None = None
    follows: str | None = None

    def changes(self) -> dict[str, Any]:
        return {"state": State.STREAMING, "due": self.timestamp + self.keep_abandoned}

    def refusal(self, state: str | None, lost: bool = False) -> EbbstoreError:
        """Why a write is refused, now that the stream is in this state, or in none."""
        if state is None:
            error = AttemptErased if self.submission else Erased
            return error(f"Stream {self.originator_id} was erased with its conversation.")
        if lost:
            return AttemptStreamClosed(f"Stream {self.originator_id} has ended with its attempt.")
        if self.submission and state == State.INTERRUPTED:
            return AttemptStreamClosed(
                f"Stream {self.originator_id} was interrupted. Stop writing."
            )
        return StreamClosed(f"Stream {self.originator_id} is {state} and takes no more writes.")


class StreamExtended(StreamEvent):
    """The deadline came, and there were newer chunks, or an attempt with a lease."""

    TOPIC = "ebb.stream.extended"

    due: datetime

    def changes(self) -> dict[str, Any]:
        return {"due": self.due}


class StreamEnded(StreamEvent):
    """`due` is when the chunks go."""

    STATE: ClassVar[State]

    chunk_count: int
    due: datetime

    def changes(self) -> dict[str, Any]:
        return {"state": self.STATE, "chunk_count": self.chunk_count, "due": self.due}

    def apply(self, aggregate: Any) -> None:
        super().apply(aggregate)
        aggregate.ended = self


class StreamMessageKept(StreamEvent, ValueEvent):
    """`ref` is its message. The submission `held_by` keeps a partial one from expiring.

    `parts` is what outlives its typed chunks, if it has any.
    """

    held_by: str | None = None
    error: str | None = None
    parts: Ref | None = None

    def refs(self) -> tuple[Ref, ...]:
        return (self.ref, self.parts) if self.parts else (self.ref,)

    def holder(self, slot: int = 0) -> str | None:
        return None if slot else self.held_by

    def apply(self, aggregate: Any) -> None:
        super().apply(aggregate)
        aggregate.kept = self


class StreamCompleted(StreamEnded, StreamMessageKept):
    TOPIC = "ebb.stream.completed"
    STATE = State.COMPLETED


class StreamFailed(StreamEnded, StreamMessageKept):
    TOPIC = "ebb.stream.failed"
    STATE = State.FAILED


class StreamInterrupted(StreamEnded):
    """Its writer went away."""

    TOPIC = "ebb.stream.interrupted"
    STATE = State.INTERRUPTED


class StreamSalvaged(StreamMessageKept):
    """An interrupted stream's partial text became its message."""

    TOPIC = "ebb.stream.salvaged"


class ChunksExpired(StreamEvent):
    TOPIC = "ebb.stream.chunks_expired"

    def changes(self) -> dict[str, Any]:
        return {"due": None}


class StreamMessageExpired(StreamEvent, ExpiryEvent):
    TOPIC = "ebb.stream.message_expired"
