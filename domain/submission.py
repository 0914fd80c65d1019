"""The state machine of a submission."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from datetime import datetime, timedelta
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ebbstore.domain import records
from ebbstore.domain import submission_events as events
from ebbstore.domain.entry import EntryAggregate, EntryEvent, Fork, Header
from ebbstore.domain.errors import Conflict, LeaseLost
from ebbstore.domain.policies import Retention
from ebbstore.domain.records import DEFAULT_QUEUE, Wait, amend
from ebbstore.domain.records import SubmissionState as State
from ebbstore.domain.refs import Measure, Ref, ref_id

# How long an attempt may go on renewing after its deadline or an abort.
GRACE = timedelta(seconds=60)
MAX_JOINED = 100
TIMED_OUT = "The submission ran past its deadline."
_UNSET = (
    *("lease_until", "deadline", "abort_at", "stream_id", "joined_to"),
    *("claimed", "suspension", "outcome", "spared"),
)
_INITIAL = {"attempts": 0, **dict.fromkeys(_UNSET)}


def lane(state: State, first_in_line: bool, delayed: bool = False) -> str | None:
    """Where the queue lists a submission. Only the first in a conversation's line may run."""
    if state is State.QUEUED:
        return "runnable" if first_in_line and not delayed else None
    return state.value if state in (State.UNREADY, State.RUNNING) else None


class Terms(NamedTuple):
    """What a caller says of a new submission."""

    max_attempts: int
    timeout: timedelta
    queue: str = DEFAULT_QUEUE
    not_before: datetime | None = None
    parent: str | None = None
    trace: str | None = None
    priority: int = 0


class Fence(NamedTuple):
    """Names a claim, of which an attempt has one more for each wait. It fences the writes."""

    admitted: events.SubmissionAdmitted
    number: int
    claimed: int | None

    @property
    def entry(self) -> int:
        return self.admitted.entry

    @property
    def is_first(self) -> bool:
        """Whether nothing at all happened between admission and this claim."""
        return self.claimed == 2 and not self.admitted.retry_of


class Submission(EntryAggregate[events.SubmissionAdmitted]):
    TOPIC = "ebb.submission"

    # At run time the library would turn annotations into dataclass fields.
    if TYPE_CHECKING:
        state: State
        attempts: int
        spared: int | None  # how many of those do not count
        lease_until: datetime | None
        deadline: datetime | None
        abort_at: datetime | None
        not_before: datetime | None
        stream_id: str | None
        joined_to: str | None
        place: int
        claimed: int | None  # the version of its last claim
        suspension: events.SubmissionSuspended | None  # its last, until it settles
        outcome: events.SubmissionSettled | None

    @staticmethod
    def initial() -> dict[str, Any]:
        return _INITIAL

    @classmethod
    def create(
        cls,
        header: Header,
        now: datetime,
        values: Sequence[Measure],
        terms: Terms,
        retention: Retention,
    ) -> Self:
        """`values` are the message and then the attachments."""
        (ref, exact), *attached = [v.describe(ref_id(header.id, n)) for n, v in enumerate(values)]
        admitted = events.SubmissionAdmitted(
            ref=ref,
            exact=exact,
            attachments=tuple([ref for ref, _ in attached]),
            max_attempts=terms.max_attempts,
            timeout=terms.timeout,
            queue=terms.queue,
            priority=terms.priority or None,
            not_before=terms.not_before if terms.not_before and terms.not_before > now else None,
            parent=terms.parent,
            trace=terms.trace,
            keep_attachments=retention.attachments if attached else None,
            **header.fields(now),
        )
        return cls.begin(admitted)

    def __eq__(self, other: object) -> bool:
        """By state alone: the view, which is the snapshot, does not keep `modified_on`."""
        undated = {"_modified_on": None}
        return isinstance(other, Submission) and vars(self) | undated == vars(other) | undated

    @property
    def settled(self) -> bool:
        return self.outcome is not None

    @property
    def fence(self) -> Fence:
        return Fence(self.origin, self.attempts, self.claimed)

    @property
    def waits(self) -> tuple[Wait, ...]:
        return self.suspension.waits if self.suspension and self.state is State.WAITING else ()

    @property
    def awaited(self) -> list[str]:
        """The ids of the submissions that it waits for."""
        return [wait.name for wait in self.waits if wait.kind == "submission"]

    @property
    def is_joint(self) -> bool:
        """Whether it goes on only once all of those have settled."""
        return bool(self.suspension and self.suspension.joint)

    @property
    def is_resuming(self) -> bool:
        """Its next claim goes on with the attempt that waited."""
        return self.suspension is not None and self.deadline is None

    def starting(self, *, ready: bool) -> Self:
        """A new submission is unready while an attachment has yet to reach the bucket."""
        return self if ready == self.origin.ready else self.begin(amend(self.origin, ready=ready))

    def ready(self, now: datetime) -> None:
        if self.state is State.UNREADY:
            self._trigger(events.SubmissionReadied, now)

    @property
    def max_attempts(self) -> int:
        return self.origin.max_attempts + (self.spared or 0)

    def claim(
        self,
        now: datetime,
        owner: str,
        lease: timedelta,
        held: timedelta | None = None,
        counts_until: datetime | None = None,
        queues: tuple[str, ...] = (),
    ) -> bool:
        """Start or resume an attempt, unless the deadline passed while it was queued.

        The deadline moves by as long as a limit may have `held` it back.
        """
        self._require(State.QUEUED, "claimed")
        if self.not_before and now < self.not_before:
            raise Conflict(f"Submission {self.id} cannot be claimed before {self.not_before}.")
        moved = self.deadline + held if self.deadline and held else self.deadline
        if self._give_up(now, deadline=moved):
            return False
        waited = self.suspension
        deadline = moved or now + (waited.time_left if waited else self.origin.timeout)
        self._trigger(
            events.SubmissionClaimed,
            now,
            owner=owner,
            attempt=self.attempts + (not self.is_resuming),
            lease_until=min(now + lease, deadline + GRACE),
            deadline=deadline,
            stream_id=waited and waited.stream_id,
            counts_until=counts_until,
            beside=[name for name in queues if name != self.origin.queue] or None,
        )
        return True

    def require_owner(self, fence: Fence) -> None:
        """An attempt owns its submission until it ends or is reconciled, lease or no lease."""
        if self.state is not State.RUNNING or self.claimed != fence.claimed:
            raise LeaseLost(
                f"Attempt {fence.number} no longer owns submission {self.id}, which is "
                f"{self.state}. Stop working on it."
            )

    def reason_to_stop(self, now: datetime) -> str | None:
        """Why its attempt should stop now, if it should."""
        if self.abort_at:
            return "The submission was aborted."
        return TIMED_OUT if self.deadline and self.deadline <= now else None

    def release(self, now: datetime, *, resumed: bool = False) -> None:
        self._require(State.RUNNING, "released")
        if self.abort_at:
            self._settle(events.SubmissionAborted, now)
        else:
            deadline = self.deadline if self.attempts > 1 and not resumed else None
            attempts = self.attempts - (not resumed)
            self._trigger(events.SubmissionReleased, now, attempts=attempts, deadline=deadline)

    def renew(self, now: datetime, lease: timedelta) -> None:
        self._require(State.RUNNING, "renewed")
        # Capping the lease is what lets reconciling settle an attempt that never stops renewing.
        caps = [moment + GRACE for moment in (self.deadline, self.abort_at) if moment]
        self._trigger(events.SubmissionRenewed, now, lease_until=min(now + lease, *caps))

    def stream(self, now: datetime, stream_id: str, follows: str | None = None) -> None:
        self._require(State.RUNNING, "streamed")
        if self.stream_id != follows:
            raise Conflict(
                f"An attempt has one stream between waits, and this one's is {self.stream_id}."
            )
        self._trigger(events.SubmissionStreamed, now, stream_id=stream_id)

    def take_in(self, now: datetime, behind: Sequence["Submission"]) -> list["Submission"]:
        """Join the follow-ups next in line to this run. Returns all that have joined it."""
        self._require(State.RUNNING, "joined")
        # A new follow-up must not share an abort or a timeout that came before it.
        is_open = not self.reason_to_stop(now)

        def is_taken(each: Submission) -> bool:
            # Another queue's work needs another worker, and a retry has steps of its own.
            fits = each.origin.queue == self.origin.queue and not each.origin.retry_of
            return each.state is State.JOINED or (is_open and fits and each.state is State.QUEUED)

        joined = list(takewhile(is_taken, behind[:MAX_JOINED]))
        for each in joined:
            if each.state is State.QUEUED:
                each.join(now, self)
        return joined

    def join(self, now: datetime, host: "Submission") -> None:
        self._require(State.QUEUED, "joined to another")
        self._trigger(events.SubmissionJoined, now, host=host.id, host_entry=host.origin.entry)

    def share_outcome(self, now: datetime, joined: Iterable["Submission"]) -> None:
        for each in joined:
            each._require(State.JOINED, "settled with a host")
            if self.outcome:
                each._settle(type(self.outcome), now, self.outcome.error, self.outcome.traceback)

    def complete(self, now: datetime) -> None:
        self._require(State.RUNNING, "completed")
        self._settle(events.SubmissionCompleted, now)

    def fail(self, now: datetime, error: str, traceback: Ref | None = None) -> None:
        self._require(State.RUNNING, "failed")
        outcome = events.SubmissionAborted if self.abort_at else events.SubmissionFailed
        self._settle(outcome, now, error, traceback)

    def can_retry(self, now: datetime, delay: timedelta) -> bool:
        return not (self.abort_at or self._reason_to_fail(now, now + delay))

    def requeue(
        self,
        now: datetime,
        delay: timedelta | None = None,
        error: str | None = None,
        spend: bool = True,
    ) -> None:
        self._require(State.RUNNING, "requeued")
        not_before = now + delay if delay else None
        if not self._give_up(now, not_before, spend=spend):
            spared = None if spend else (self.spared or 0) + 1
            fields = {"not_before": not_before, "error": error, "spared": spared}
            self._trigger(events.SubmissionRequeued, now, lapsed=False, **fields)

    def start_step(self, now: datetime, name: str) -> None:
        self._trigger(events.SubmissionStepStarted, now, name=name)

    def spawn(self, now: datetime, name: str, child: str) -> None:
        self._trigger(events.SubmissionSpawned, now, name=name, child=child)

    def elapse(self, now: datetime, wait: Wait) -> None:
        fields = {"kind": wait.kind, "name": wait.name, "until": wait.until}
        self._trigger(events.SubmissionWaitElapsed, now, **fields)

    def suspend(self, now: datetime, waits: tuple[Wait, ...], joint: bool = False) -> None:
        """Wait with the deadline's clock stopped. An attempt that should stop ends instead."""
        self._require(State.RUNNING, "suspended")
        if self.abort_at:
            self._settle(events.SubmissionAborted, now)
        elif self.deadline is None or self.deadline <= now:
            self._settle(events.SubmissionFailed, now, TIMED_OUT)
        else:
            fields = {"time_left": self.deadline - now, "stream_id": self.stream_id}
            self._trigger(
                events.SubmissionSuspended, now, waits=waits, joint=joint or None, **fields
            )

    def wake(self, now: datetime) -> None:
        if self.state is State.WAITING:
            self._trigger(events.SubmissionWoken, now)

    def become_due(self, now: datetime, end_of_line: int) -> None:
        """End its delay or its wait, now that the time for that has come."""
        if self.not_before is None or self.not_before > now:
            raise Conflict(f"Submission {self.id} has no delay or wait that is over.")
        if self.state is State.WAITING:
            self.wake(now)
        else:
            place = self.place if self.place > 0 else end_of_line
            self._trigger(events.SubmissionDue, now, place=place)

    def successor(self, id: str, now: datetime) -> Self:
        """A draft with the same message and attachments."""
        made = self.origin
        if self.state not in (State.FAILED, State.ABORTED):
            raise Conflict(
                f"Submission {self.id} is {self.state}. Retry one that failed or was aborted."
            )
        if made.copied:
            raise Conflict(f"Submission {self.id} is a fork's copy, with no steps. Admit it anew.")
        ref, *attached = [amend(ref, id=ref_id(id, n)) for n, ref in enumerate(made.refs())]
        own = {"originator_id": id, "timestamp": now, "at": now, "retry_of": self.id}
        dropped = dict.fromkeys(("key", "not_before", "parent"))
        return self.begin(amend(made, ref=ref, attachments=tuple(attached), **own, **dropped))

    def inherit(self, now: datetime, event: object) -> None:
        """Take over a step in doubt or a finished sleep. A wait that timed out starts anew."""
        if isinstance(event, events.SubmissionStepStarted):
            self.start_step(now, event.name)
        elif isinstance(event, events.SubmissionWaitElapsed) and event.kind == "sleep":
            self.elapse(now, Wait("sleep", event.name, event.until or event.timestamp))

    def reconcile(self, now: datetime, lapsed_by: datetime | None = None) -> bool:
        """Take the submission from its attempt, if the lease has run out, and had by then."""
        if self.lease_until is None or self.lease_until > min(now, lapsed_by or now):
            return False
        if not self._give_up(now):
            self._trigger(events.SubmissionRequeued, now, lapsed=True)
        return True

    def abort(self, now: datetime) -> None:
        if self.state in (State.UNREADY, State.QUEUED, State.WAITING):
            self._settle(events.SubmissionAborted, now)
        elif self.lease_until and not self.abort_at:
            lease_until = min(self.lease_until, now + GRACE)
            self._trigger(events.SubmissionAbortRequested, now, lease_until=lease_until)

    def cancel(self, now: datetime) -> None:
        """Abort it at once, so that its attempt can write nothing more."""
        if not self.settled and self.state is not State.JOINED:
            self._settle(events.SubmissionAborted, now)

    def end_as(self, now: datetime, state: str, **outcome: object) -> None:
        """Settle as it had in another store. One that had not is aborted."""
        ends = {"completed": events.SubmissionCompleted, "failed": events.SubmissionFailed}
        keep = self.origin.keep_attachments
        due = None if keep is None else now + keep
        end = ends.get(state, events.SubmissionAborted)
        self._trigger(end, now, attachments_expire_at=due, **outcome)

    def answered_in(self, now: datetime, stream_id: str) -> None:
        """For a settled one from another store, once the last stream of its answer has come."""
        self._trigger(events.SubmissionStreamed, now, stream_id=stream_id)

    def came_due(self, now: datetime, end_of_line: int) -> None:
        """For a settled copy of a delayed one, whose turn came after all that are before here."""
        self._trigger(events.SubmissionDue, now, place=end_of_line)

    def expire(self, now: datetime) -> None:
        self._trigger(events.AttachmentsExpired, now)

    def _require(self, state: State, done: str) -> None:
        if self.state is not state:
            raise Conflict(f"Submission {self.id} is {self.state} and cannot be {done}.")

    def _give_up(self, now: datetime, not_before: datetime | None = None, **terms: Any) -> bool:
        if self.abort_at:
            self._settle(events.SubmissionAborted, now)
        elif error := self._reason_to_fail(now, not_before, **terms):
            self._settle(events.SubmissionFailed, now, error)
        return self.settled

    def _reason_to_fail(
        self,
        now: datetime,
        not_before: datetime | None,
        deadline: datetime | None = None,
        spend: bool = True,
    ) -> str | None:
        if spend and self.attempts >= self.max_attempts and not self.is_resuming:
            return f"Gave up after {self.attempts} attempts, none of which finished."
        deadline = deadline or self.deadline
        if deadline and now >= deadline:
            return TIMED_OUT
        if deadline and not_before and not_before >= deadline:
            return "The submission was requeued with a delay that ends past its deadline."
        return None

    def links(self) -> Iterable[str | None]:
        return self.stream_id, self.joined_to

    def _copied_events(self, fork: Fork) -> Iterable[EntryEvent]:
        dropped = dict.fromkeys(("not_before", "parent", "retry_of", "trace"))
        yield amend(
            self.origin, attachments=tuple(map(fork.ref, self.origin.attachments)), **dropped
        )
        if self.outcome:
            stream_id, joined_to = fork.link(self.stream_id), fork.link(self.joined_to)
            yield amend(self.outcome, stream_id=stream_id, joined_to=joined_to, traceback=None)

    def _settle(
        self,
        outcome: type[events.SubmissionSettled],
        now: datetime,
        error: str | None = None,
        traceback: Ref | None = None,
    ) -> None:
        keep = self.origin.keep_attachments
        self._trigger(
            outcome,
            now,
            attempts=self.attempts,
            error=error,
            traceback=traceback,
            stream_id=self.stream_id,
            joined_to=self.joined_to,
            attachments_expire_at=None if keep is None else now + keep,
        )

    def refs(self) -> tuple[Ref, ...]:
        attachments = self.origin.attachments
        if self.outcome and (expires_at := self.outcome.attachments_expire_at):
            attachments = tuple(amend(ref, expires_at=expires_at) for ref in attachments)
        return (self.origin.ref, *attachments)

    def record(self) -> records.Submission:
        made, outcome = self.origin, self.outcome
        fields = {
            "id": made.originator_id,
            "conversation": made.conversation,
            "state": self.state,
            "attempts": self.attempts,
            "max_attempts": self.max_attempts,
            "message": made.ref,
            "attachments": self.refs()[1:] if made.attachments else (),
            "error": outcome and outcome.error,
            "meta": None if made.meta is None else deepcopy(made.meta),  # it may be kept
            "stream_id": self.stream_id,
            "joined_to": self.joined_to,
            "lease_until": self.lease_until,
            "deadline": self.deadline,
            "at": made.at,
            "position": made.entry,
            "queue": made.queue,
            "priority": made.priority or 0,
            "not_before": None if self.state is State.WAITING else self.not_before,
            "waits": self.waits,
            "parent": made.parent,
            "retry_of": made.retry_of,
            "traceback": outcome and outcome.traceback,
        }
        return records.assemble(records.Submission, fields)
