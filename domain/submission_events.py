"""The events of a submission, each with the state that it sets."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, ClassVar

from ebbstore.domain.entry import EntryAdded, EntryEvent, ExpiryEvent, Mark, Marking, ValueEvent
from ebbstore.domain.records import DEFAULT_QUEUE, Wait, WaitKind
from ebbstore.domain.records import SubmissionState as State
from ebbstore.domain.refs import Ref, identity


class SubmissionEvent(EntryEvent):
    pass


class SubmissionAdmitted(SubmissionEvent, EntryAdded, ValueEvent, Marking):
    """`ref` is the message. `ready` is false while attachments wait for the bucket."""

    TOPIC = "ebb.submission.admitted"
    KIND = "submission"

    attachments: tuple[Ref, ...] = ()
    max_attempts: int
    timeout: timedelta
    keep_attachments: timedelta | None = None
    ready: bool = True
    queue: str = DEFAULT_QUEUE
    priority: int | None = None
    not_before: datetime | None = None
    parent: str | None = None
    retry_of: str | None = None
    trace: str | None = None  # a W3C traceparent

    def changes(self) -> dict[str, Any]:
        return {
            "state": State.QUEUED if self.ready else State.UNREADY,
            "not_before": self.not_before,
            "place": -self.entry if self.not_before else self.entry,  # negative: not yet in line
        }

    def marks(self) -> Iterable[Mark]:
        return [Mark(self.retry_of, "retry", "")] if self.retry_of else ()

    def content(self) -> object:
        return self.KIND, [identity(ref) for ref in self.refs()]

    def refs(self) -> tuple[Ref, ...]:
        return (self.ref, *self.attachments)

    def holder(self, slot: int = 0) -> str | None:
        return self.originator_id


class SubmissionReadied(SubmissionEvent):
    """Its attachments have reached the bucket."""

    TOPIC = "ebb.submission.readied"

    def changes(self) -> dict[str, Any]:
        return {"state": State.QUEUED}


class SubmissionDue(SubmissionEvent):
    """Its delay is over. `place` orders its conversation's line."""

    TOPIC = "ebb.submission.due"

    place: int

    def changes(self) -> dict[str, Any]:
        return {"not_before": None, "place": self.place}


class SubmissionClaimed(SubmissionEvent):
    """After a wait, `attempt` is as before, and `stream_id` is the last stream from before it.

    `counts_until` is when it stops counting against its queue's rate, if that has one. `beside`
    are the other queues that the claim named, in which its owner has had a turn too.
    """

    TOPIC = "ebb.submission.claimed"

    owner: str
    attempt: int
    lease_until: datetime
    deadline: datetime
    stream_id: str | None = None
    counts_until: datetime | None = None
    beside: list[str] | None = None

    def changes(self) -> dict[str, Any]:
        return {
            "state": State.RUNNING,
            "claimed": self.originator_version,
            "attempts": self.attempt,
            "lease_until": self.lease_until,
            "deadline": self.deadline,
            "not_before": None,
            "stream_id": self.stream_id,
        }


class SubmissionReleased(SubmissionEvent):
    """Undoes a claim whose caller was cancelled before it saw the attempt."""

    TOPIC = "ebb.submission.released"

    attempts: int
    deadline: datetime | None = None

    def changes(self) -> dict[str, Any]:
        return {
            "state": State.QUEUED,
            "attempts": self.attempts,
            "lease_until": None,
            "deadline": self.deadline,
        }


class SubmissionRenewed(SubmissionEvent):
    """The attempt's lease was extended."""

    TOPIC = "ebb.submission.renewed"

    lease_until: datetime

    def changes(self) -> dict[str, Any]:
        return {"lease_until": self.lease_until}


class SubmissionStreamed(SubmissionEvent):
    """The attempt started a stream."""

    TOPIC = "ebb.submission.streamed"

    stream_id: str

    def changes(self) -> dict[str, Any]:
        return {"stream_id": self.stream_id}


class SubmissionJoined(SubmissionEvent):
    """The running submission `host` took it in."""

    TOPIC = "ebb.submission.joined"

    host: str
    host_entry: int

    def changes(self) -> dict[str, Any]:
        return {"state": State.JOINED, "joined_to": self.host}


class SubmissionRequeued(SubmissionEvent):
    """`lapsed` tells a lease that ran out from an attempt that stepped back by itself.

    `spared` is given if this attempt does not count. It says how many so far have not.
    """

    TOPIC = "ebb.submission.requeued"

    lapsed: bool
    not_before: datetime | None = None
    error: str | None = None
    spared: int | None = None

    def changes(self) -> dict[str, Any]:
        changes = {"state": State.QUEUED, "lease_until": None, "not_before": self.not_before}
        return changes | {"spared": self.spared} if self.spared else changes


class SubmissionStepStarted(SubmissionEvent, Marking):
    """Only a step that may run once records its start."""

    TOPIC = "ebb.submission.step_started"

    name: str

    def marks(self) -> Iterable[Mark]:
        return [Mark(self.originator_id, "step", self.name)]


class SubmissionSpawned(SubmissionEvent, Marking):
    """Its run admitted a child."""

    TOPIC = "ebb.submission.spawned"

    name: str
    child: str

    def marks(self) -> Iterable[Mark]:
        return [Mark(self.originator_id, "child", self.name)]


class SubmissionSuspended(SubmissionEvent, Marking):
    """An answer to any of `waits` wakes it. `time_left` is what remains of its timeout.

    If they are `joint`, the submissions among them answer as one, when the last has settled.
    """

    TOPIC = "ebb.submission.suspended"

    waits: tuple[Wait, ...]
    time_left: timedelta
    stream_id: str | None = None
    joint: bool | None = None

    def changes(self) -> dict[str, Any]:
        alarm = min([wait.until for wait in self.waits if wait.until], default=None)
        return {"state": State.WAITING, "lease_until": None, "deadline": None, "not_before": alarm}

    def apply(self, aggregate: Any) -> None:
        super().apply(aggregate)
        aggregate.suspension = self  # the names are users' text, so the view only points here

    def marks(self) -> Iterable[Mark]:
        return [Mark(self.originator_id, w.kind, w.name) for w in self.waits if w.until]

    def wait(self, kind: str, name: str) -> Wait:
        return next(wait for wait in self.waits if (wait.kind, wait.name) == (kind, name))


class SubmissionWoken(SubmissionEvent):
    """One of its waits was answered or ran out."""

    TOPIC = "ebb.submission.woken"

    def changes(self) -> dict[str, Any]:
        return {"state": State.QUEUED, "not_before": None}


class SubmissionWaitElapsed(SubmissionEvent, Marking):
    """The handler was told that a sleep is over, or that a signal did not come in time."""

    TOPIC = "ebb.submission.wait_elapsed"

    kind: WaitKind
    name: str
    until: datetime | None = None

    def marks(self) -> Iterable[Mark]:
        return [Mark(self.originator_id, self.kind, self.name)]


class SubmissionAbortRequested(SubmissionEvent):
    """Its attempt was asked to stop."""

    TOPIC = "ebb.submission.abort_requested"

    lease_until: datetime

    def changes(self) -> dict[str, Any]:
        return {"abort_at": self.timestamp, "lease_until": self.lease_until}


class SubmissionSettled(SubmissionEvent):
    """The outcome in full, so that neither a read model nor a fork needs the events before."""

    STATE: ClassVar[State]

    attempts: int
    error: str | None = None
    stream_id: str | None = None
    joined_to: str | None = None
    attachments_expire_at: datetime | None = None
    traceback: Ref | None = None

    def changes(self) -> dict[str, Any]:
        return {
            "state": self.STATE,
            "attempts": self.attempts,
            "lease_until": None,
            "not_before": None,
            "stream_id": self.stream_id,
            "joined_to": self.joined_to,
        }

    def apply(self, aggregate: Any) -> None:
        super().apply(aggregate)
        # The error is users' text, so it stays out of the changes that the view copies.
        aggregate.outcome, aggregate.suspension = self, None


class SubmissionCompleted(SubmissionSettled):
    TOPIC = "ebb.submission.completed"
    STATE = State.COMPLETED


class SubmissionFailed(SubmissionSettled):
    TOPIC = "ebb.submission.failed"
    STATE = State.FAILED


class SubmissionAborted(SubmissionSettled):
    TOPIC = "ebb.submission.aborted"
    STATE = State.ABORTED


class AttachmentsExpired(SubmissionEvent, ExpiryEvent):
    TOPIC = "ebb.submission.attachments_expired"
