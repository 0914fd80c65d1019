"""What the queue should do: who runs next, leases, joining and outcomes."""

from itertools import takewhile

from ebbstore import LeaseLost, NotFound
from tests.model.records import GRACE, SETTLED, Claim, Refused
from tests.model.turns import TurnModel


class QueueModel(TurnModel):
    def admit(self, id, conversation, values, *, not_before=None, **fields):
        delay = not_before if not_before and not_before > self.now else None
        fields |= {"state": "queued", "not_before": delay, "place": (delay or self.now, not delay)}
        if (first := self.add(id, conversation, "submission", values, **fields)) == id:
            self._ring(conversation=conversation, attempts=0)
            self.entries[id].turn = self.next_number()
        return first

    def unsettled(self, conversation):
        admitted = self.where(conversation=conversation, kind="submission")
        return [submission for submission in admitted if submission.state not in SETTLED]

    def line(self, conversation):
        due = [each for each in self.unsettled(conversation) if each.place[0] <= self.now]
        return sorted(due, key=lambda submission: submission.place)

    def _is_due(self, submission):
        return submission.not_before is not None and submission.not_before <= self.now

    def _ring(self, **among):
        """Record the ends of delays and waits. Who may run does not depend on when this is done."""
        due = filter(self._is_due, self.where(**among))
        for submission in sorted(due, key=lambda each: each.not_before):
            if not submission.claims:
                submission.turn = self.next_number()
            self._wake(submission)

    def _wake(self, submission):
        submission.wait = submission.not_before = None
        if submission.state != "unready":
            submission.state = "queued"

    def runnable(self):
        return [
            submission
            for submission in self.where(kind="submission")
            if (self._is_due(submission) if submission.not_before else submission.state == "queued")
            and submission.state != "unready"
            and self.line(submission.conversation)[0] is submission
        ]

    def lapsed(self):
        return [s for s in self.where(state="running") if s.lease_until <= self.now]

    def owned(self, attempt):
        if not self.owns(attempt):
            raise Refused(LeaseLost)
        return self.entries[attempt.id]

    def owns(self, attempt):
        return self.where(id=attempt.id, state="running", claims=attempt.number)

    def claim(self, lease, queues, claimed):
        self._ring()
        while submission := self.next_of(self.runnable(), queues, claimed):
            if submission.deadline and (held := self.time_held(submission)):
                self.seen.add("a limit moves a deadline")
                submission.deadline += held
            if not self._give_up(submission):
                self.note_start(submission, tuple(queues))
                submission.state, submission.lease = "running", lease
                left, submission.time_left = submission.time_left, None
                submission.attempts += not left
                submission.claims += 1
                submission.deadline = submission.deadline or self.now + (left or submission.timeout)
                submission.stream = submission.stream_before_wait
                self.renew(claim := Claim(submission.id, submission.claims, submission.stream))
                return claim
        return None

    def renew(self, attempt):
        submission = self.owned(attempt)
        last = min(submission.deadline, submission.abort_at or submission.deadline) + GRACE
        submission.lease_until = min(self.now + submission.lease, last)
        return submission.abort_at is not None

    def join(self, attempt):
        host = self.owned(attempt)
        doomed = host.abort_at or host.deadline <= self.now
        self._ring(conversation=host.conversation, attempts=0)
        line = [] if doomed else self.line(host.conversation)
        behind = [s for s in line if s.state in ("queued", "unready")]
        fitting = list(takewhile(lambda s: s.queue == host.queue and not s.retry_of, behind))
        guests = list(takewhile(lambda s: s.state == "queued", fitting))
        if guests != fitting:
            self.seen.add("joining stops at an unready one")
        for guest in guests:
            guest.state, guest.host = "joined", host.id
        return [guest.id for guest in guests]

    def complete(self, attempt):
        self._settle(self._end_stream_of(attempt, "completed"), "completed")

    def fail(self, attempt):
        submission = self._end_stream_of(attempt, "failed")
        self._settle(submission, "aborted" if submission.abort_at else "failed")

    def _end_stream_of(self, attempt, state):
        submission = self.owned(attempt)
        if state == "completed" and self.where(id=attempt.stream, lost_chunks=True):
            raise Refused(LeaseLost)
        if self.where(id=attempt.stream, state="streaming"):
            self.end_stream(attempt.stream, state)
        return submission

    def requeue(self, attempt, delay=None, spend=True):
        submission = self.owned(attempt)
        submission.spared += not spend
        self._requeue(submission, delay)
        if not spend and submission.state in SETTLED:
            submission.spared -= 1
        elif not spend and submission.attempts >= submission.max_attempts:
            self.seen.add("a last attempt is not spent")

    def _interrupt(self, submission):
        for stream in self.where(id=submission.stream, state="streaming"):
            stream.state, stream.chunks_due = "interrupted", stream.abandoned_at

    def _requeue(self, submission, delay=None):
        self._interrupt(submission)
        submission.state, submission.lease_until = "queued", None
        submission.not_before = self.now + delay if delay else None
        submission.runnable_at = submission.not_before or self.now
        self._give_up(submission)

    def reconcile(self):
        lapsed = self.lapsed()
        for submission in lapsed:
            self._requeue(submission)
        return [submission.state for submission in lapsed]

    def abort(self, id):
        if id not in self.entries:
            raise Refused(NotFound)
        submission = self.entries[id]
        return self._stop(self.entries[submission.host] if submission.host else submission)

    def _stop(self, submission):
        """Whether that changed anything."""
        if submission.state in ("unready", "queued", "waiting"):
            self._settle(submission, "aborted")
        elif submission.state == "running" and not submission.abort_at:
            submission.abort_at = self.now
            submission.lease_until = min(submission.lease_until, self.now + GRACE)
        else:
            return False
        return True

    def abort_all(self, conversation):
        self._writable(conversation)
        for submission in self.unsettled(conversation):
            self.abort(submission.id)

    def _give_up(self, submission):
        start = max(self.now, submission.not_before or self.now)
        late = submission.deadline and submission.deadline <= start
        counted = submission.attempts - submission.spared
        spent = counted >= submission.max_attempts and not submission.time_left
        if submission.abort_at or late or spent:
            self._settle(submission, "aborted" if submission.abort_at else "failed")
        return submission.state in SETTLED

    def _settle(self, host, state):
        chat = self.conversations[host.conversation]
        chat.settled_at = self.now
        chat.postpone(self.now)
        for submission in (host, *self.where(host=host.id)):
            submission.state, submission.lease_until = state, None
            submission.wait = submission.not_before = None
            for share in self.shares():
                if share.holder == submission.id and share.keep is not None:
                    share.moved = self.now + share.keep
            keep = submission.retention.attachments
            for attachment in submission.shares[1:]:
                attachment.deadline = None if keep is None else self.now + keep
