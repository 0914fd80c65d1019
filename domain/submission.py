"""The state machine of a submission."""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from ebbstore.domain import records
from ebbstore.domain import submission_events as events
from ebbstore.domain.errors import Conflict, LeaseLost
from ebbstore.domain.event import EntryAggregate
from ebbstore.domain.records import SubmissionState as State

# How long an attempt may go on renewing after its deadline or an abort.
GRACE = timedelta(seconds=60)
MAX_JOINED = 100
TIMED_OUT = "The submission ran past its deadline."


class Submission(EntryAggregate[events.SubmissionAdmitted]):
    TOPIC = events.SubmissionAdmitted.AGGREGATE

    # At run time the library would turn annotations into dataclass fields.
    if TYPE_CHECKING:
        state: State
        lease_until: datetime | None
        deadline: datetime | None
        abort_at: datetime | None
        stream_id: str | None
        joined_to: str | None
        outcome: events.SubmissionSettled | None

    attempts = 0
    guests = 0  # how many follow-ups have joined it, as the queue view counts them
    lease_until = deadline = abort_at = stream_id = joined_to = outcome = None

    def ready(self, now: datetime) -> None:
        if self.state is State.UNREADY:
            self._happen(events.SubmissionReadied, now)

    def claim(self, now: datetime, owner: str, lease: timedelta) -> bool:
        """Start a new, counted attempt, unless the deadline passed while it waited for one."""
        if self.state is not State.QUEUED:
            raise Conflict(f"Submission {self.id} is {self.state} and cannot be claimed.")
        if self._give_up(now):
            return False
        deadline = self.deadline or now + self.origin.timeout
        self._happen(
            events.SubmissionClaimed,
            now,
            owner=owner,
            attempt=self.attempts + 1,
            lease_until=min(now + lease, deadline + GRACE),
            deadline=deadline,
        )
        return True

    def require_owner(self, attempt: int) -> None:
        """An attempt owns its submission until it ends or is reconciled, lease or no lease."""
        if self.state is not State.RUNNING or self.attempts != attempt:
            raise LeaseLost(
                f"Attempt {attempt} no longer owns submission {self.id}, which is {self.state}. "
                "Stop working on it."
            )

    def release(self, now: datetime) -> None:
        if self.abort_at:
            self._settle(events.SubmissionAborted, now)
        else:
            deadline = self.deadline if self.attempts > 1 else None
            attempts = self.attempts - 1
            self._happen(events.SubmissionReleased, now, attempts=attempts, deadline=deadline)

    def renew(self, now: datetime, lease: timedelta) -> None:
        # Capping the lease is what lets reconciling settle an attempt that never stops renewing.
        caps = [moment + GRACE for moment in (self.deadline, self.abort_at) if moment]
        self._happen(events.SubmissionRenewed, now, lease_until=min(now + lease, *caps))

    def stream(self, now: datetime, stream_id: str) -> None:
        if self.stream_id:
            raise Conflict(f"An attempt has one stream, and this one's is {self.stream_id}.")
        self._happen(events.SubmissionStreamed, now, stream_id=stream_id)

    def takes_guests(self, now: datetime) -> bool:
        """A new follow-up must not share an abort or a timeout that came before it."""
        return not self.abort_at and not (self.deadline and self.deadline <= now)

    def join(self, now: datetime, host: "Submission") -> None:
        self._happen(events.SubmissionJoined, now, host=host.id, host_entry=host.origin.entry)

    def complete(self, now: datetime) -> None:
        self._settle(events.SubmissionCompleted, now)

    def fail(self, now: datetime, error: str) -> None:
        outcome = events.SubmissionAborted if self.abort_at else events.SubmissionFailed
        self._settle(outcome, now, error)

    def requeue(self, now: datetime, delay: timedelta | None = None) -> None:
        not_before = now + delay if delay else None
        if not self._give_up(now, not_before):
            self._happen(events.SubmissionRequeued, now, lapsed=False, not_before=not_before)

    def reconcile(self, now: datetime) -> bool:
        """Take the submission from its attempt, if the lease has really run out."""
        if self.lease_until is None or self.lease_until > now:
            return False
        if not self._give_up(now):
            self._happen(events.SubmissionRequeued, now, lapsed=True)
        return True

    def abort(self, now: datetime) -> None:
        if self.state in (State.UNREADY, State.QUEUED):
            self._settle(events.SubmissionAborted, now)
        elif self.lease_until and not self.abort_at:
            lease_until = min(self.lease_until, now + GRACE)
            self._happen(events.SubmissionAbortRequested, now, lease_until=lease_until)

    def share(self, now: datetime, outcome: events.SubmissionSettled) -> None:
        self._settle(type(outcome), now, outcome.error)

    def expire(self, now: datetime) -> None:
        self._happen(events.AttachmentsExpired, now)

    def _give_up(self, now: datetime, not_before: datetime | None = None) -> bool:
        if self.abort_at:
            self._settle(events.SubmissionAborted, now)
        elif self.attempts >= self.origin.max_attempts:
            self.fail(now, f"Gave up after {self.attempts} attempts, none of which finished.")
        elif self.deadline and now >= self.deadline:
            self.fail(now, TIMED_OUT)
        elif self.deadline and not_before and not_before >= self.deadline:
            self.fail(now, "The submission was requeued with a delay that ends past its deadline.")
        return self.outcome is not None

    def _settle(
        self, outcome: type[events.SubmissionSettled], now: datetime, error: str | None = None
    ) -> None:
        keep = self.origin.keep_attachments
        self._happen(
            outcome,
            now,
            attempts=self.attempts,
            error=error,
            stream_id=self.stream_id,
            joined_to=self.joined_to,
            attachments_expire_at=None if keep is None else now + keep,
        )

    def record(self) -> records.Submission:
        made, outcome = self.origin, self.outcome
        attachments = made.attachments
        if outcome and (expires_at := outcome.attachments_expire_at):
            attachments = tuple(records.amend(ref, expires_at=expires_at) for ref in attachments)
        fields = {
            "id": made.originator_id,
            "conversation": made.conversation,
            "state": self.state,
            "attempts": self.attempts,
            "max_attempts": made.max_attempts,
            "message": made.ref,
            "attachments": attachments,
            "error": outcome and outcome.error,
            "meta": made.meta,
            "stream_id": self.stream_id,
            "joined_to": self.joined_to,
            "lease_until": self.lease_until,
            "deadline": self.deadline,
            "at": made.at,
        }
        return records.assemble(records.Submission, fields)
