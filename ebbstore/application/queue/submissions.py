"""Commands on submissions."""

from collections.abc import Callable, Container
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from ebbstore.application.streams import lifecycle
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.entry import Mark
from ebbstore.domain.errors import AttemptErased, NotFound, StoreCorrupt
from ebbstore.domain.queues import Room
from ebbstore.domain.records import SubmissionState as State
from ebbstore.domain.submission import MAX_JOINED, Fence, Submission
from ebbstore.domain.submission_events import SubmissionDue, SubmissionRequeued, SubmissionSpawned
from ebbstore.infrastructure.commit.needs import Line, Needs
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections import queue, steps
from ebbstore.projections.view import slices

Change = Callable[[Transaction, Submission], None]
_PAGE = 100
_NEIGHBOURS = 16


class Claim(NamedTuple):
    submission: Submission
    joined: list[Submission]
    resumed: bool = False

    def release(self, tx: Transaction) -> None:
        """Undo it, since no handler will see it."""
        release(tx, self.submission.fence, self.resumed)


def owned(tx: Transaction, fence: Fence) -> Submission:
    return owned_in(tx.repository, fence)


def owned_in(repository: Repository, fence: Fence) -> Submission:
    submission = repository.submission(fence.entry)
    if submission is None:
        id = fence.admitted.originator_id
        raise AttemptErased(f"Submission {id} was erased. Stop working on it.")
    submission.require_owner(fence)
    return submission


def save(tx: Transaction, submission: Submission) -> None:
    """Save a change, and what follows from it for the stream, the joined and the waiters."""
    if not submission.pending_events:
        return
    tx.save(submission)
    if submission.stream_id and submission.state is not State.RUNNING:
        lifecycle.interrupt(tx, submission.stream_id)
    if submission.settled:
        if joined := tx.repository.joined(submission):
            submission.share_outcome(tx.now, joined)
            tx.save(*joined)
        for settled in (submission, *joined):
            for waiter in tx.repository.waiters(settled):
                if not (
                    waiter.is_joint and any_unsettled(tx.repository, waiter.awaited, settled.id)
                ):
                    wake(tx, [waiter.origin.entry])


def any_unsettled(repository: Repository, ids: list[str], after: str) -> bool:
    """Children mostly end in order, so it looks first at those that follow the one that has."""
    start = ids.index(after)
    for some in slices(ids[start:] + ids[:start], _NEIGHBOURS):
        repository.fetch(Needs(named=some))
        for id in some:
            try:
                if not repository.entry(id, "submission").settled:
                    return True
            except NotFound:  # it was erased, and the handler must hear of that
                return False
    return False


def wake(tx: Transaction, positions: list[int]) -> None:
    for position in positions:
        if waiter := tx.repository.submission(position):
            waiter.wake(tx.now)
            tx.save(waiter)


def release_all_due(tx: Transaction) -> list[StoreCorrupt]:
    """End a page of the delays and waits that are over. Returns the faults of bad rows."""
    due, faults = tx.repository.due(tx.now, _PAGE)
    _release_due(tx, due)
    return faults


def release_due(tx: Transaction, token: int) -> None:
    """Before a line grows or is taken in, the delayed whose time has come get their places."""
    if token not in tx.released and tx.repository.has_due(tx.now):
        tx.released.add(token)
        _release_due(tx, tx.repository.submissions(queue.due_to_enter(token, tx.now)))


def _release_due(tx: Transaction, due: list[Submission]) -> None:
    for submission in due:
        submission.become_due(tx.now, tx.next_position)
        tx.save(submission)


def prospects(
    sql: Connection, queues: tuple[str, ...], now: datetime
) -> tuple[bool, datetime | None]:
    """Whether a claim would find something to do, and when a rate that is used up frees."""
    repository = Repository(sql, now=lambda: now)
    found = repository.runnable(queues, quiet=True)
    has_work = bool(found or (repository.has_due(now) and repository.due(now, _PAGE)[0]))
    return has_work, repository.turns.reopens(queues)


def to_claim(queues: tuple[str, ...], most: int = 1) -> Needs:
    return Needs(claims=[(queues, most)], alarm=[True])


def to_end(run: Submission, joined: int = 0) -> Needs:
    """What it takes to end its attempt, with all that follows from that."""
    made = run.origin
    line = Line(made.conversation, made.token, joined + 2)  # itself, and the one that is next
    streams = [run.stream_id] if run.stream_id else ()
    return Needs(submissions=[made.entry], waiters=[made.entry], lines=[line], streams=streams)


def to_join(run: Submission) -> Needs:
    line = Line(run.origin.conversation, run.origin.token, MAX_JOINED + 1)
    return Needs(submissions=[run.origin.entry], lines=[line], alarm=[True])


def claim(tx: Transaction, owner: str, lease: timedelta, queues: tuple[str, ...]) -> Claim | bool:
    """The claim, or else whether this did so much else that it should be called again."""
    if None not in tx.released and tx.repository.has_due(tx.now):
        tx.released.add(None)
        release_all_due(tx)
    for _ in range(_PAGE):
        if not (found := tx.repository.runnable(queues)):
            return tx.repository.has_due(tx.now) and bool(tx.repository.due(tx.now, _PAGE)[0])
        submission, *joined = found
        resumed = submission.is_resuming
        held = until = None
        if room := tx.repository.turns.room(submission.origin.queue):
            held = _held_back(tx, submission, room) if submission.deadline else None
            until = tx.now + room.settings.rate[1] if room.settings.rate else None
        claimed = submission.claim(tx.now, owner, lease, held, until, queues)
        save(tx, submission)
        if claimed:
            if room:
                room.start(submission.origin.entry, tx.repository.share(submission).owner, until)
            return Claim(submission, joined, resumed)
    return True


def _held_back(tx: Transaction, retry: Submission, room: Room) -> timedelta | None:
    """For how long it has been runnable, if a limit may be the reason."""
    before, last = [row.decode() for row in log.history(tx.sql, retry.id, retry.version - 2)]
    since = last.timestamp
    if isinstance(last, SubmissionDue) and isinstance(before, SubmissionRequeued):
        since = before.not_before or since  # the end of its delay may have been recorded late
    return tx.now - since if room.may_have_held(since) and since < tx.now else None


def claim_some(
    tx: Transaction, owner: str, lease: timedelta, queues: tuple[str, ...], most: int
) -> list[Claim]:
    """Fewer than `most` need not mean that no more can be claimed."""
    claims: list[Claim] = []
    while len(claims) < most and isinstance(found := claim(tx, owner, lease, queues), Claim):
        claims.append(found)
    return claims


def change(
    tx: Transaction,
    fence: Fence,
    command: Change,
    first: Callable[[Transaction], object] | None = None,
) -> Submission:
    """Run a command for an attempt. `first` is a write that also depends on its ownership."""
    submission = owned(tx, fence)
    command(tx, submission)
    if first:
        first(tx)
    save(tx, submission)
    return submission


def release(tx: Transaction, fence: Fence, resumed: bool) -> None:
    change(tx, fence, lambda tx, owned: owned.release(tx.now, resumed=resumed))


def join(tx: Transaction, fence: Fence) -> Claim:
    host = owned(tx, fence)
    release_due(tx, host.origin.token)
    joined = host.take_in(tx.now, tx.repository.behind(host, MAX_JOINED))
    if any(each.pending_events for each in joined):
        tx.conversation(host.origin.conversation).require_writable()
    tx.save(*joined)
    return Claim(host, joined)


def reconcile(tx: Transaction, position: int, lapsed_by: datetime | None = None) -> State | None:
    """The new state, or None if the attempt has renewed or ended since it was listed."""
    submission = tx.repository.submission(position)
    if submission is None or not submission.reconcile(tx.now, lapsed_by):
        return None
    save(tx, submission)
    return submission.state


def running_for(tx: Transaction, id: str) -> Submission:
    """The submission, or its host if it has joined one, since they share a run."""
    submission: Submission = tx.repository.entry(id, "submission")
    if submission.joined_to:
        submission = tx.repository.entry(submission.joined_to, "submission")
    return submission


def abort(tx: Transaction, id: str) -> None:
    _abort_children(tx, _abort(tx, running_for(tx, id)))


def cancel(tx: Transaction, id: str, among: Container[str]) -> None:
    """Abort it at once. An earlier turn that it has joined is only asked to stop."""
    submission = running_for(tx, id)
    _abort_children(tx, _abort(tx, submission, at_once=submission.id in among))


def _abort(tx: Transaction, submission: Submission, at_once: bool = False) -> list[str]:
    """Returns the children that must follow it, as they do even if it has settled."""
    submission.cancel(tx.now) if at_once else submission.abort(tx.now)
    was_settled = submission.settled and not submission.pending_events
    save(tx, submission)
    if not (submission.attempts or submission.origin.retry_of):
        return []
    if was_settled and tx.repository.marked(
        submission.origin.token, Mark(submission.id, "retry", "")
    ):
        return []  # they are its successor's now
    spawned = tx.repository.marks(steps.of(submission.origin.entry, "child"))
    return [event.child for event in spawned if isinstance(event, SubmissionSpawned)]


def _abort_children(tx: Transaction, ids: list[str]) -> None:
    seen = set()  # a child may have joined its own ancestor
    while ids:
        if (id := ids.pop()) not in seen:
            seen.add(id)
            with suppress(NotFound):  # it was erased
                ids += _abort(tx, running_for(tx, id))


def abort_all(tx: Transaction, name: str) -> None:
    conversation, after = tx.conversation(name), -LARGEST
    conversation.require_writable()
    children = []
    while page := tx.repository.submissions(queue.line(conversation.token, after, _PAGE)):
        for submission in page:
            children += _abort(tx, submission)
        after = page[-1].place
    _abort_children(tx, children)
