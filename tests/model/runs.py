"""What runs should do: steps, waits, signals, children and retries."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from ebbstore import Conflict, NotFound, StepInDoubt, ValueExpired
from tests.model.queue import QueueModel
from tests.model.records import SETTLED, Entry, Refused

SUSPENDED, TIMED_OUT, RAISED = "(suspended)", "(timed out)", "(raised)"


@dataclass
class Run:
    """What a submission remembers, besides its steps' results and its signals."""

    started: set = field(default_factory=set)  # the names of steps that run once
    until: dict = field(default_factory=dict)  # by a wait's kind and name, from its first time
    elapsed: set = field(default_factory=set)
    children: dict = field(default_factory=dict)


class RunModel(QueueModel):
    def __init__(self, now):
        super().__init__(now)
        self.runs = defaultdict(Run)

    def _get(self, id):
        if id not in self.entries:
            raise Refused(NotFound)
        return self.entries[id]

    def _operation(self, claim, kind, name):
        if (kind, name) in claim.names:
            self.seen.add("a name was used twice")
            raise Refused(Conflict)
        return self.owned(claim)

    def _output(self, id, submission, purpose, name, value, keep=None):
        fields = {"label": name, "keep": keep, "purpose": purpose, "author": submission.id}
        self.add(id or self.stand_in(), submission.conversation, "output", [value], **fields)
        (output,) = self.where(submission=submission.id, purpose=purpose, label=name)
        output.retracted = output.unlisted = id is None
        return output

    def stand_in(self):
        """For an entry whose id no caller learns."""
        return f"unlisted {self.next_number()}"

    # Steps

    def step(self, claim, name, result, once, keep, id):
        """What the caller gets, and whether the function runs."""
        if claim.suspended:
            return SUSPENDED, False
        submission = self._operation(claim, "step", name)
        for recorded in self.where(submission=submission.id, purpose="step", label=name):
            claim.names.add(("step", name))
            self.seen.add("a successor replays a step" if submission.retry_of else "a step replays")
            return recorded.shares[0].value, False
        if name in self.runs[submission.id].started:
            raise Refused(StepInDoubt)
        if once:
            self.runs[submission.id].started.add(name)
        if result is not RAISED:
            claim.names.add(("step", name))
            self._output(id, submission, "step", name, result, keep)
        return result, True

    # Waits

    def _signal(self, submission, name):
        """Its own, or else one that a follow-up was given before it joined."""
        if ("signal", name) in self.runs[submission.id].elapsed:
            return None
        guests = [] if submission.state in SETTLED else self.line(submission.conversation)
        for each in (submission, *(guest for guest in guests if guest.host == submission.id)):
            for signal in self.where(submission=each.id, purpose="signal", label=name):
                return signal
        return None

    def _is_over(self, submission, wait, until=None):
        run = self.runs[submission.id]
        until = run.until.get(wait, until)
        return wait in run.elapsed or (until is not None and until <= self.now)

    def signal(self, id, name, value):
        target = self._get(self._get(id).host or id)
        own = self.where(submission=id, purpose="signal", label=name)
        if first := own[0] if own else self._signal(target, name):
            if first.shares[0].value != value:
                self.seen.add("a second signal differs")
                raise Refused(Conflict)
            return self.seen.add("a signal is repeated")
        if target.state in SETTLED:
            raise Refused(Conflict)
        if self._is_over(target, ("signal", name)):
            self.seen.add("a signal comes after its timeout")
            raise Refused(Conflict)
        self._output(None, target, "signal", name, value)
        if target.wait and target.wait[:2] == ("signal", name):
            self.seen.add("a signal wakes a run")
            self._wake(target)
        return None

    def wait(self, claim, kind, name, duration):
        """For a signal or a sleep."""
        if claim.suspended:
            return SUSPENDED
        submission, wait = self._operation(claim, kind, name), (kind, name)
        run, until = self.runs[submission.id], None if duration is None else self.now + duration
        if signal := kind == "signal" and self._signal(submission, name):
            self.seen.add("a signal is received")
            answer = signal.shares[0].value
        elif self._is_over(submission, wait, until):
            if wait in run.until:
                self.seen.add("a wait times out" if kind == "signal" else "a sleep ends")
            run.elapsed.add(wait)
            answer = TIMED_OUT if kind == "signal" else None
        else:
            until = run.until.get(wait, until)
            self._suspend(claim, (kind, name, until))
            if until:
                run.until[wait] = until
            return SUSPENDED
        claim.names.add(wait)
        claim.has_waited = True
        return answer

    def wait_settled(self, claim, id):
        if claim.suspended:
            return SUSPENDED
        submission, awaited = self.owned(claim), self._get(id)
        if awaited.state in SETTLED:
            claim.has_waited = True
            return awaited.state
        while awaited:
            if awaited.conversation == submission.conversation:
                self.seen.add("a wait could never end")
                raise Refused(Conflict)
            ahead = self.where(conversation=awaited.conversation, state="waiting")
            awaited = ahead and self.entries.get(ahead[0].wait[1])
        self._suspend(claim, ("submission", id, None))
        return SUSPENDED

    def _suspend(self, claim, wait):
        submission = self._end_stream_of(claim, "completed")
        claim.suspended = True
        if submission.abort_at or submission.deadline <= self.now:
            self.seen.add("a run that must stop does not wait")
            self._settle(submission, "aborted" if submission.abort_at else "failed")
        else:
            submission.state, submission.wait, submission.not_before = "waiting", wait, wait[2]
            submission.time_left = submission.deadline - self.now
            submission.deadline = submission.lease_until = None
            submission.stream_before_wait = submission.stream

    def _wake_waiters(self):
        for waiter in self.where(state="waiting"):
            kind, id, _ = waiter.wait
            if kind == "submission" and not (id in self.entries and self.is_unsettled(id)):
                self.seen.add("an outcome wakes a run")
                self._wake(waiter)

    def _settle(self, host, state):
        if host.state == "waiting":
            self.seen.add("a waiting run is aborted")
        super()._settle(host, state)
        self._wake_waiters()

    def erase(self, conversation):
        super().erase(conversation)
        self._wake_waiters()

    # Children

    def spawn(self, claim, name, id, conversation, values, **options):
        """The child's id."""
        if claim.suspended:
            return SUSPENDED
        parent = self._operation(claim, "child", name)
        children = self.runs[parent.id].children
        if name in children:
            self._get(children[name])
            self.seen.add("a spawn replays")
        else:
            if parent.priority and "priority" not in options:
                self.seen.add("a child inherits a priority")
            options = {"priority": parent.priority, **options}
            children[name] = self.admit(id, conversation, values, parent=parent.id, **options)
            if parent.abort_at:
                self.abort(children[name])
        claim.names.add(("child", name))
        return children[name]

    stopping = ()

    def _stop(self, submission):
        is_retried = submission.state in SETTLED and self.where(retry_of=submission.id)
        stopped = super()._stop(submission)
        if not is_retried:
            self._stop_children(submission)
        return stopped

    def _stop_children(self, submission):
        if submission.id in self.stopping or submission.copied:
            return
        self.stopping += (submission.id,)  # a child may have joined its own ancestor
        for id in self.runs[submission.id].children.values():
            if id in self.entries and self.abort(id):
                self.seen.add("an abort reaches a child")
        self.stopping = self.stopping[:-1]

    # Failures

    def fail(self, attempt, traceback=None):
        submission = self.owned(attempt)
        if traceback:
            output = self._output(None, submission, "traceback", "traceback", traceback)
            for each in (submission, *self.where(host=submission.id)):
                each.traceback = output.id
        super().fail(attempt)

    def retry(self, id, new_id):
        """The successor's id. `new_id` names the next entry on a conversation's timeline."""
        for first in self.where(retry_of=self._get(id).id):
            return first.id
        retried = self._succeed_run(self.entries[id], None, new_id)
        for old, new in retried:
            for name, child in self.runs[old].children.items():
                if (child := self.latest(child)) in self.entries:
                    if self.entries[child].state in ("failed", "aborted"):
                        retried += self._succeed_run(self.entries[child], new, new_id)
                        child = self.latest(child)
                    elif self.entries[child].abort_at and self.is_unsettled(child):
                        raise Refused(Conflict)
                    self.runs[new].children[name] = child
        return self.latest(id)

    def latest(self, id):
        while later := self.where(retry_of=id):
            id = later[0].id
        return id

    def _succeed_run(self, asked, parent, new_id):
        """Old ids with their successors'. A hidden follow-up stays behind until it is asked for."""
        host = self.entries.get(asked.host, asked)
        guests = [e for e in self.where(host=host.id) if e is asked or not e.retracted]
        run = [host, *sorted(guests, key=lambda guest: guest.turn)]
        pairs = [
            (old.id, self._succeed(old, parent if old is asked else None, new_id))
            for old in (run if self.latest(host.id) == host.id else [asked])
        ]
        for _, guest in pairs[1:]:
            self.entries[guest].state, self.entries[guest].host = "joined", pairs[0][1]
        return pairs

    def _succeed(self, old: Entry, parent, new_id):
        if old.state not in ("failed", "aborted") or old.copied:
            raise Refused(Conflict)
        outputs = [e for e in self.where(submission=old.id) if e.purpose in ("step", "signal")]
        if any(self.is_expired(share) for entry in (old, *outputs) for share in entry.shares):
            raise Refused(ValueExpired)
        name, values = old.conversation, [share.value for share in old.shares]
        same = {key: vars(old)[key] for key in ("max_attempts", "timeout", "queue", "priority")}
        id = self.admit(new_id(name), name, values, retry_of=old.id, parent=parent, **same)
        self.entries[id].retention = old.retention
        old.hide()
        for output in outputs:
            share = replace(output.shares[0], holder=id, pinned=name in self.pinned)
            share.deadline, share.moved = share.deadline and self.now + share.keep, None
            own = self.stand_in() if output.retracted else new_id(name)
            self.entries[own] = replace(
                output,
                id=own,
                submission=id,
                shares=[share],
                unlisted=output.retracted,
                shown_by=[],
            )
            output.hide()
        run = self.runs[old.id]
        slept = {wait for wait in run.elapsed if wait[0] == "sleep"}
        self.runs[id] = Run(started=set(run.started), elapsed=slept)
        return id
