"""Hiding entries, and showing them again."""

from collections.abc import Iterator, Sequence
from typing import Any

from ebbstore.application.queue import submissions
from ebbstore.domain import checks
from ebbstore.domain.conversation_events import VisibilityChanged
from ebbstore.domain.errors import Conflict, NotFound
from ebbstore.domain.event import topics_of
from ebbstore.domain.message import MessageAppended
from ebbstore.domain.parts import OF_A_TURN
from ebbstore.domain.records import ANSWER
from ebbstore.domain.submission import Fence, Submission
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.commit.needs import Needs
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections.aggregates import First

_REPEATED = "submission", "stream"
_REPEATING = sorted(topics_of(MessageAppended, VisibilityChanged))


def to_show(name: str, ids: Sequence[object], fence: Fence | None = None) -> Needs:
    named = [id for id in ids if isinstance(id, str) and checks.ID.fullmatch(id)]
    return Needs([name], shown=named, submissions=[fence.entry] if fence else ())


def show(
    tx: Transaction, name: str, ids: Sequence[str], fence: Fence | None = None, *, visible: bool
) -> None:
    """Hide or restore entries, and with a submission or a stream the messages that repeat it.

    An agent's answer goes whole, since its copies are not split as its streams are.
    """
    author = submissions.owned(tx, fence).id if fence else None
    changed = show_as(tx, name, ids, visible=visible, submission=author)
    for id, first in changed.items() if not (visible or fence) else ():
        if first.kind in _REPEATED and tx.conversation(name).unsettled:
            _require_no_replay(tx, id, first)
    for id in [id for id, first in changed.items() if first.kind == "stream"]:
        if len(answer := _answer_with(tx, id)) > 1 and _is_an_agents(tx, id, changed[id]):
            changed |= show_as(tx, name, answer, visible=visible, submission=author)
    for id, first in changed.items():
        if first.kind in _REPEATED:
            following = _repeating(tx, id, first, hidden=visible)
            show_as(tx, name, following, visible=visible, submission=author, because=id)


def show_as(
    tx: Transaction, name: str, ids: Sequence[str], *, visible: bool, **why: object
) -> dict[str, First]:
    """Those alone. It gives the ones that have changed. `why` are the event's other fields."""
    conversation = tx.conversation(name)
    conversation.require_writable()
    wanted = [checks.record_id(id, "entry") for id in ids]
    found = tx.repository.shown(wanted)
    for id in wanted:
        if id not in found or found[id][0].token != conversation.token:
            raise NotFound(f"Conversation {name!r} has no entry with the id {id!r}.")
    entries = {id: (first.position, shown) for id, (first, shown) in found.items()}
    conversation.show(tx.now, new_id, entries, visible=visible, **why)
    tx.save(conversation)
    return {id: first for id, (first, shown) in found.items() if shown != visible}


def _repeating(tx: Transaction, id: str, first: First, *, hidden: bool) -> list[str]:
    """The messages that repeat an entry. With `hidden`, those that are hidden only for its sake."""
    is_answer = first.kind == "stream" and _answer_with(tx, id)
    turn = tx.repository.find(tx.repository.find(id).author) if is_answer else None
    since = turn.origin.entry if turn else first.position
    found: dict[str, bool] = {}
    for event in events_since(tx, first.token, since, _REPEATING):
        if isinstance(event, VisibilityChanged):
            found |= {each: event.because == id for each in event.ids if each in found}
        elif event.repeats == id or (
            turn and (event.repeats, event.submission) == (ANSWER, turn.id)
        ):
            found[event.originator_id] = False
    return [each for each, followed in found.items() if followed or not hidden]


def _answer_with(tx: Transaction, id: str) -> list[str]:
    """The streams of the answer that has this one. None if a later attempt has replaced it."""
    author = tx.repository.find(id).author
    turn: Submission | None = author and tx.repository.entry(author, "submission")
    streams, last = [], turn.stream_id if turn else None
    while last:
        streams.append(last)
        last = tx.repository.find(last).origin.follows
    return streams if id in streams else []


def _require_no_replay(tx: Transaction, id: str, first: First) -> None:
    """An agent's turn replays what it has said, and without that would do its work again."""
    find = tx.repository.find
    turn = id if first.kind == "submission" else find(id).author if _answer_with(tx, id) else None
    if not turn or (run := submissions.running_for(tx, turn)).settled or run.abort_at:
        return
    is_telling = run.stream_id and OF_A_TURN in (find(run.stream_id).origin.meta or {})
    if is_telling or _repeating(tx, id, first, hidden=False):
        raise Conflict(
            f"Entry {id} belongs to an agent's turn that is {run.state}, and still needs it. "
            "Abort the turn first, rewind it, or wait until it has settled."
        )


def _is_an_agents(tx: Transaction, id: str, first: First) -> bool:
    """Whether a history has copies of this stream's answer, or may get them."""
    meta = tx.repository.find(id).origin.meta
    return OF_A_TURN in (meta or {}) or bool(_repeating(tx, id, first, hidden=False))


def events_since(tx: Transaction, token: int, after: int, topics: list[str]) -> Iterator[Any]:
    return (event for _, event in log.events_of(tx.sql, token, after, topics))
