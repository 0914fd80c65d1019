"""Commands and reads on a run: its steps, signals, waits and children."""

from datetime import datetime
from typing import NamedTuple, TypeAlias

from ebbstore.application.conversations import visibility
from ebbstore.application.queue import submissions
from ebbstore.application.writing import entries
from ebbstore.application.writing.entries import Draft
from ebbstore.domain import runs
from ebbstore.domain.entry import AnyEntry, Mark, Written
from ebbstore.domain.errors import Conflict, NotFound
from ebbstore.domain.event import Event
from ebbstore.domain.output import OutputRecorded, ToolOutput
from ebbstore.domain.policies import Limits
from ebbstore.domain.records import Wait, amend
from ebbstore.domain.submission import Fence, Submission
from ebbstore.domain.submission_events import SubmissionSpawned, SubmissionWaitElapsed
from ebbstore.infrastructure.commit.needs import Needs
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transaction import Transaction

Answer: TypeAlias = OutputRecorded | SubmissionWaitElapsed | Submission


class Arrival(NamedTuple):
    at: datetime
    position: int = 0  # orders signals that came at one time


def _recorded(repository: Repository, fence: Fence, kind: str, name: str) -> Event | None:
    return repository.marked(fence.admitted.token, Mark(fence.admitted.originator_id, kind, name))


def _signalled(repository: Repository, run: Submission, name: str) -> Event | None:
    """A follow-up brings along the signals that it was given before it joined the run."""
    token = run.origin.token
    own = repository.marked(token, Mark(run.id, "signal", name))
    if run.settled or isinstance(own, OutputRecorded | SubmissionWaitElapsed):
        return own
    brought = (
        repository.marked(token, Mark(each.id, "signal", name)) for each in repository.joined(run)
    )
    return next(filter(None, brought), own)


def to_read(fence: Fence, *names: tuple[str, str]) -> Needs:
    """The run, and what it has recorded under these kinds and names."""
    token, id = fence.admitted.token, fence.admitted.originator_id
    return Needs(submissions=[fence.entry], marks=[(token, Mark(id, *each)) for each in names])


def to_step(fence: Fence, name: str, is_new: bool) -> Needs:
    marks = () if is_new else to_read(fence, ("step", name)).marks
    return Needs(statuses=[fence.entry], marks=marks)


def to_wait(fence: Fence, *waits: Wait) -> Needs:
    needs = to_read(fence, *[(w.kind, w.name) for w in waits if w.kind != "submission"])
    return needs._replace(named=[wait.name for wait in waits if wait.kind == "submission"])


def to_signal(target: Submission, name: str) -> Needs:
    return to_read(target.fence, ("signal", name))


def to_spawn(fence: Fence, name: str, conversation: str) -> Needs:
    both = [fence.admitted.conversation, conversation]
    return to_read(fence, ("child", name))._replace(details=both)


def step_result(repository: Repository, fence: Fence, name: str, is_new: bool) -> Written | None:
    """An attempt that has lost its submission learns of it here, before it has any effect.

    `is_new` says that nothing can have been recorded under the name.
    """
    status = repository.status(fence.entry)
    if not status or (status.state, status.claimed) != ("running", fence.claimed):
        submissions.owned_in(repository, fence)
    return None if is_new else runs.step_result(_recorded(repository, fence, "step", name))


def start_step(tx: Transaction, fence: Fence, name: str) -> None:
    submissions.change(tx, fence, lambda tx, owned: owned.start_step(tx.now, name))


def add_result(
    tx: Transaction, draft: Draft, limits: Limits, hidden: bool, again: bool
) -> AnyEntry:
    """Record a step's result. `again` says that an earlier try may have committed unseen."""
    assert draft.fence
    if again:
        submissions.owned(tx, draft.fence)
        first = _recorded(tx.repository, draft.fence, "step", draft.entry.origin.tool)
        if isinstance(first, OutputRecorded):
            return ToolOutput.at_start(first)
    return (add_hidden if hidden else entries.add)(tx, draft, limits)


def add_hidden(tx: Transaction, draft: Draft, limits: Limits) -> AnyEntry:
    """A signal or a traceback is kept like an output, but is no part of the dialogue."""
    added = entries.add(tx, draft, limits)
    visibility.show_as(tx, added.origin.conversation, [added.id], visible=False, at_once=True)
    return added


def signal(tx: Transaction, draft: Draft, limits: Limits) -> AnyEntry:
    target = submissions.running_for(tx, addressed := draft.entry.origin.submission)
    event = amend(draft.entry.origin, submission=target.id)
    mark = Mark(addressed, "signal", event.tool)
    early = addressed != target.id and tx.repository.marked(target.origin.token, mark)
    recorded = early or _signalled(tx.repository, target, event.tool)
    if runs.is_new_signal(target, event, recorded, tx.now):
        add_hidden(tx, draft._replace(entry=ToolOutput.begin(event)), limits)
        if any((wait.kind, wait.name) == ("signal", event.tool) for wait in target.waits):
            target.wake(tx.now)
            tx.save(target)
    return draft.entry


def answer(repository: Repository, fence: Fence, wait: Wait) -> Answer | Wait:
    """What is recorded for a wait, or else the wait as it first began."""
    found = _answer(repository, submissions.owned_in(repository, fence), wait)
    if isinstance(found, Wait) and wait.kind == "submission":
        _require_no_deadlock(repository, fence, wait.name)
    return found


def _answer(repository: Repository, run: Submission, wait: Wait) -> Answer | Wait:
    if wait.kind == "submission":
        awaited: Submission = repository.entry(wait.name, "submission")
        return awaited if awaited.settled else wait
    if wait.kind == "signal":
        recorded = _signalled(repository, run, wait.name)
    else:
        recorded = _recorded(repository, run.fence, wait.kind, wait.name)
    if isinstance(recorded, OutputRecorded | SubmissionWaitElapsed):
        return recorded
    return runs.as_begun(wait, recorded)


def arrival(answer: Answer) -> Arrival:
    """When an answer came, however much later a worker met it."""
    if isinstance(answer, OutputRecorded):
        return Arrival(answer.at, answer.entry)
    if isinstance(answer, SubmissionWaitElapsed):
        return Arrival(answer.until or answer.timestamp)
    assert answer.outcome
    return Arrival(answer.outcome.timestamp)


def elapse(tx: Transaction, fence: Fence, wait: Wait) -> Answer | Wait:
    """Record that a wait's time is up, unless its signal has come meanwhile."""
    owned = submissions.owned(tx, fence)
    if isinstance(_answer(tx.repository, owned, wait), Wait):
        owned.elapse(tx.now, wait)
        tx.save(owned)
    return _answer(tx.repository, owned, wait)


def _require_no_deadlock(repository: Repository, fence: Fence, id: str) -> None:
    def at_the_head(id: str) -> tuple[int, list[str]] | None:
        try:
            other: Submission = repository.entry(id, "submission")
        except NotFound:
            return None
        return other.origin.token, repository.first_in_line(other).awaited

    runs.require_no_deadlock(fence.admitted.token, id, at_the_head)


def suspend(tx: Transaction, owned: Submission, waits: tuple[Wait, ...], joint: bool) -> None:
    """An answer that came since the handler looked wakes it at once."""
    own = [wait for wait in waits if not (joint and wait.kind == "submission")]
    together = [wait for wait in waits if joint and wait.kind == "submission"]
    try:
        over = [_is_over(tx, owned, wait) for wait in together]
        is_answered = (any(over) and all(over)) or any(_is_over(tx, owned, wait) for wait in own)
    except (NotFound, Conflict):
        is_answered = True  # the handler looks again for itself, and so meets the error
    owned.suspend(tx.now, waits, joint)
    if is_answered:
        owned.wake(tx.now)


def _is_over(tx: Transaction, owned: Submission, wait: Wait) -> bool:
    if not isinstance(answer(tx.repository, owned.fence, wait), Wait):
        return True
    return wait.until is not None and wait.until <= tx.now


def _child(repository: Repository, fence: Fence, name: str) -> Submission | None:
    if isinstance(spawned := _recorded(repository, fence, "child", name), SubmissionSpawned):
        found: Submission = repository.entry(spawned.child, "submission")
        return found
    return None


def spawn(tx: Transaction, draft: Draft, limits: Limits, name: str) -> AnyEntry:
    assert draft.fence
    parent = submissions.owned(tx, draft.fence)
    if first := _child(tx.repository, draft.fence, name):  # of a call that was cancelled
        return first
    added = entries.add(tx, draft._replace(fence=None), limits)
    parent.spawn(tx.now, name, added.id)
    tx.save(parent)
    if parent.abort_at:
        submissions.abort(tx, added.id)
        return tx.repository.at(added.origin.entry)
    return added
