"""Gives a failed or aborted submission a successor, which goes on from its finished work."""

from ebbstore.application.conversations import visibility
from ebbstore.application.queue import submissions
from ebbstore.application.values import deadlines
from ebbstore.application.values.uploads import is_spooled
from ebbstore.application.writing import entries
from ebbstore.application.writing.entries import Draft
from ebbstore.domain import submission_events as events
from ebbstore.domain.entry import Mark, ValueEvent, Written
from ebbstore.domain.errors import Conflict, NotFound
from ebbstore.domain.output import OutputRecorded
from ebbstore.domain.policies import Limits
from ebbstore.domain.records import SubmissionState as State
from ebbstore.domain.records import amend
from ebbstore.domain.refs import ValueExpired, is_inline
from ebbstore.domain.submission import Submission
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.projections import aggregates, queue, steps, value_retention


def retry(tx: Transaction, id: str, limits: Limits) -> Submission:
    """A child that did not complete is retried too, since a new one would repeat its steps."""
    asked: Submission = tx.repository.entry(id, "submission")
    if first := _successor(tx, asked):
        return first
    retried = _succeed(tx, asked, None, limits)
    for parent, successor in retried:
        for event in tx.repository.marks(steps.of(parent.origin.entry, "child")):
            if isinstance(event, events.SubmissionSpawned) and (child := _child(tx, event.child)):
                if child.settled and child.state is not State.COMPLETED:
                    retried += _succeed(tx, child, successor.id, limits)
                    child = _successor(tx, child) or child
                successor.spawn(tx.now, event.name, child.id)
        tx.save(successor)
    return _successor(tx, asked) or asked


def _successor(tx: Transaction, old: Submission) -> Submission | None:
    found = tx.repository.marked(old.origin.token, Mark(old.id, "retry", ""))
    return tx.repository.entry(found.originator_id, "submission") if found else None


def latest(tx: Transaction, id: str) -> Submission | None:
    """Its last retry, or else itself. None if it was erased."""
    try:
        found: Submission = tx.repository.entry(id, "submission")
    except NotFound:
        return None
    while later := _successor(tx, found):
        found = later
    return found


def _child(tx: Transaction, id: str) -> Submission | None:
    if (child := latest(tx, id)) and child.abort_at and not child.settled:
        raise Conflict(f"The child {child.id} is still stopping. Retry once it has settled.")
    return child


def _succeed(
    tx: Transaction, asked: Submission, parent: str | None, limits: Limits
) -> list[tuple[Submission, Submission]]:
    """Gives each of a run's submissions with its successor. Follow-ups join the new run too."""
    run = _run_of(tx, asked)
    ids: dict[str | None, str] = {old.id: new_id() for old in run}
    pairs = [
        (old, _replace(tx, old, ids, parent if old.id == asked.id else None, limits)) for old in run
    ]
    for _, guest in pairs[1:]:
        guest.join(tx.now, pairs[0][1])
        tx.save(guest)
    return pairs


def _run_of(tx: Transaction, asked: Submission) -> list[Submission]:
    """A follow-up that was hidden, as by an edit, comes back only if it is the one asked for."""
    host = submissions.running_for(tx, asked.id)
    if _successor(tx, host):
        return [asked]
    guests = tx.repository.submissions(queue.once_joined(host.origin.token, host.id))
    shown = aggregates.shown(tx.sql, [each.id for each in guests])
    return [host, *(each for each in guests if each.id == asked.id or shown[each.id][1])]


def _replace(
    tx: Transaction, old: Submission, ids: dict[str | None, str], parent: str | None, limits: Limits
) -> Submission:
    """The successor and its steps take the old ones' place on the timeline."""
    new, finished = (
        old.successor(ids[old.id], tx.now),
        tx.repository.marks(steps.of(old.origin.entry)),
    )
    new = new.begin(amend(new.origin, parent=parent))
    outputs = [event for event in finished if isinstance(event, Written)]
    if any(event.redacted for event in (old.origin, *outputs)):
        raise Conflict(f"Submission {old.id} was redacted, so it cannot go on. Admit a new one.")
    _require_values(tx, old.origin)
    for event in outputs:
        _require_values(tx, event)
    ready = bool(old.joined_to) or not is_spooled(tx, new)
    added = entries.add(tx, Draft(new.starting(ready=ready)), limits)
    assert isinstance(added, Submission)
    shown = tx.repository.shown([event.originator_id for event in outputs])
    hidden = [old.id]
    for event in outputs:
        copy = event.handed_on(new_id(), tx.now, ids)
        entries.add(tx, Draft(copy.mutate(None)), limits)
        hidden.append((event if shown[event.originator_id][1] else copy).originator_id)
    visibility.show_as(tx, old.origin.conversation, hidden, visible=False)
    for other in finished:
        added.inherit(tx.now, other)
    tx.save(added)
    return added


def _require_values(tx: Transaction, event: ValueEvent) -> None:
    for slot, ref in enumerate(event.refs()):
        if not is_inline(ref.kind, ref.size):
            found = value_retention.lifetimes(tx.sql, event.entry, slot)
            if not found or found[0].is_over(tx.now):
                what = (
                    f"the result {event.tool!r}"
                    if isinstance(event, OutputRecorded)
                    else "an attachment"
                )
                (expired,) = deadlines.expired_refs(tx.sql, [(event.entry, slot)], tx.now)
                raise ValueExpired(
                    expired,
                    f"A retry needs {what}. Admitting the message anew would run all of its steps "
                    "again, so first find out which of them have had their effect.",
                )
