"""What the events under a run's names mean to the attempt that asks again."""

from collections.abc import Callable
from datetime import datetime

from ebbstore.domain.entry import Written
from ebbstore.domain.errors import Conflict, StepInDoubt
from ebbstore.domain.event import Event
from ebbstore.domain.output import OutputRecorded
from ebbstore.domain.records import Wait
from ebbstore.domain.refs import identity
from ebbstore.domain.submission import Submission
from ebbstore.domain.submission_events import (
    SubmissionStepStarted,
    SubmissionSuspended,
    SubmissionWaitElapsed,
)


def step_result(recorded: Event | None) -> Written | None:
    """None if the step is still to run."""
    if isinstance(recorded, SubmissionStepStarted):
        raise StepInDoubt(
            f"The step {recorded.name!r} may run only once. It was started and has no result, so "
            "find out whether it had its effect."
        )
    return recorded if isinstance(recorded, Written) else None


def as_begun(wait: Wait, recorded: Event | None) -> Wait:
    """A wait's time runs from when it first suspended the run."""
    if isinstance(recorded, SubmissionSuspended):
        return recorded.wait(wait.kind, wait.name)
    return wait


def has_elapsed(wait: Wait, recorded: Event | None, now: datetime) -> bool:
    if isinstance(recorded, OutputRecorded | SubmissionWaitElapsed):
        return isinstance(recorded, SubmissionWaitElapsed)
    until = as_begun(wait, recorded).until
    return until is not None and until <= now


def is_new_signal(
    target: Submission, signal: OutputRecorded, recorded: Event | None, now: datetime
) -> bool:
    """False for an equal repeat. A signal that the run will never get is refused."""
    subject = f"signal {signal.tool!r} of submission {target.id}"
    if isinstance(recorded, OutputRecorded):
        if identity(recorded.ref) != identity(signal.ref):
            raise Conflict(f"The {subject} was already given another value.")
        return False
    if target.settled:
        raise Conflict(f"The {subject} is too late: the submission is {target.state}.")
    if has_elapsed(Wait("signal", signal.tool), recorded, now):
        raise Conflict(f"The {subject} is too late: the wait for it has timed out.")
    return True


def require_no_deadlock(
    token: int, id: str, at_the_head: Callable[[str], tuple[int, list[str]] | None]
) -> None:
    """A waiting submission holds back its line, so nothing behind it could ever settle.

    `at_the_head` gives a submission's conversation, and what the first in its line waits for.
    """
    awaited, seen = [id], set()
    while awaited:
        if found := at_the_head(awaited.pop()):
            if found[0] == token:
                raise Conflict(
                    f"Waiting for submission {id} would never end, since it needs work that is "
                    "behind this one in its conversation. Give a sub-agent a conversation of its "
                    "own."
                )
            awaited += [] if found[0] in seen else found[1]
            seen.add(found[0])
