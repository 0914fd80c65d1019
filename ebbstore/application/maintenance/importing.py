"""Adds entries as another store had them. Their turns have settled, as a fork's copies have."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from ebbstore.application.conversations import changes, visibility
from ebbstore.application.runtime import Runtime
from ebbstore.application.writing import drafts
from ebbstore.application.writing.entries import Draft
from ebbstore.application.writing.units import Unit
from ebbstore.domain import parts
from ebbstore.domain.chunks import TEXT
from ebbstore.domain.entry import Header
from ebbstore.domain.message import Message
from ebbstore.domain.output import ToolOutput
from ebbstore.domain.records import DEFAULT_QUEUE, Chunk, NewEntry, Purpose, amend
from ebbstore.domain.refs import Measure, Meta, Ref
from ebbstore.domain.stream import Stream
from ebbstore.domain.submission import Submission, Terms
from ebbstore.infrastructure.commit.needs import together
from ebbstore.infrastructure.commit.transaction import Transaction


@dataclass(frozen=True)
class PastEntry(NewEntry):
    """An entry of an export, checked, and with this store's ids. An expired value is a Ref.

    `retracted_by` is the turn that hid it, and `because` the entry with which it was hidden.
    `hid` are the earlier entries that a submission's turn has hidden, and `then_due` the delayed
    submissions that took their turns next. A stream `is_answer` if its turn ended with it.
    """

    id: str = ""
    kind: str = "message"
    submission: str | None = None
    purpose: Purpose | None = None
    redacted: bool = False
    notes: Meta | None = None
    retracted_by: str | None = None
    because: str | None = None
    state: str = ""
    error: str | None = None
    attachments: Sequence[Any] = ()
    attempts: int = 0
    queue: str = DEFAULT_QUEUE
    then_due: Sequence[str] = ()
    joined_to: str | None = None
    retry_of: str | None = None
    hid: Sequence[str] = ()
    follows: str | None = None
    is_answer: bool = False
    chunks: Sequence[Chunk] = ()


class _Gone(NamedTuple):
    """Stands for the Measure of a value that has expired."""

    ref: Ref
    size: int

    def describe(self, id: str, expires_at: datetime | None = None) -> tuple[Ref, None]:
        return amend(self.ref, id=id), None


async def add(runtime: Runtime, name: str, entries: Sequence[PastEntry]) -> None:
    """In one commit, so that no worker sees a submission unsettled."""
    async with Unit(runtime) as work:
        made = [await _draft(work, name, entry) for entry in entries]
        values = [value for draft, _ in made for value in draft.values]
        await work.check_duplicates(values)
        ids = [id for past in entries for id in (past.id, *past.hid)]

        def write(tx: Transaction) -> None:
            known = {*tx.repository.shown(ids)}  # another import may have been first
            for (draft, measures), past in zip(made, entries, strict=True):
                if past.id not in known:
                    _settle(tx, work.adding(draft)(tx), measures, past)
                    _hide(tx, name, past)
                    if past.notes is not None:
                        changes.annotate(tx, name, past.id, past.notes)

        needs = together([visibility.to_show(name, ids), *[draft.needs for draft, _ in made]])
        await runtime.write(write, None, needs)
        await work.upload(values)


async def _draft(work: Unit, name: str, past: PastEntry) -> tuple[Draft, list[Any]]:
    """With the measures of its values, by slot."""
    given, now = [past.value, *past.attachments], work.engine.now()
    retention = work.engine.retention
    values = await work.prepare_all([each for each in given if not isinstance(each, Ref)])
    if any(chunk.type != TEXT for chunk in past.chunks):
        text = "".join([chunk.data for chunk in past.chunks if chunk.type == TEXT])
        kept = parts.outline([past.chunks], has_text=text == past.value, most=retention.expire_over)
        values.append(await work.off_loop(partial(work.staging.add_pieces, Measure("json"), kept)))
    measures: list[Any] = [value.measure for value in values]
    for slot, each in enumerate(given):
        if isinstance(each, Ref):
            # An attachment has its deadline from the end of its turn.
            measures.insert(slot, _Gone(amend(each, expires_at=None if slot else now), each.size))
    if past.keep is not None:
        keep = None if past.keep == timedelta.max else past.keep
        retention = replace(retention, outputs=keep, attachments=keep)
    author = (past.submission, None) if past.submission else None
    header = Header(past.id, name, past.key, past.at, past.meta, author)
    marks: dict[str, Any] = {"history": not past.hidden or None, "repeats": past.repeats}
    new: Any
    if past.kind == "submission":
        terms = Terms(max(past.attempts, drafts.MAX_ATTEMPTS), drafts.TIMEOUT, past.queue)
        new = Submission.create(header, now, measures, terms, retention)
        marks = {"retry_of": past.retry_of}
    elif past.kind == "stream":
        new, marks = Stream.create(header, now, retention, past.follows), {}
    elif past.tool:
        new = ToolOutput.create(header, now, measures[0], past.tool, None, retention, past.purpose)
    else:
        new = Message.create(header, now, measures[0], past.role or "")
    origin = amend(new.origin, copied=True, redacted=past.redacted or None, **marks)
    draft = Draft(new.begin(origin), values)
    if work.engine.uploads and past.kind != "stream":
        draft.spool()
    return draft, measures


def _settle(tx: Transaction, entry: Any, measures: list[Any], past: PastEntry) -> None:
    if past.kind == "submission":
        outcome = {"attempts": past.attempts, "error": past.error, "joined_to": past.joined_to}
        entry.end_as(tx.now, past.state, **outcome)
    elif past.kind == "stream":
        entry.end_as(tx.now, past.state, len(past.chunks) or 1, measures, past.error)
    if any(isinstance(each, _Gone) for each in measures):
        entry.expire(tx.now)
    if entry.pending_events:
        tx.save(entry)
    if past.is_answer:  # only now, so that a turn never names a stream that has yet to come
        (turn := tx.repository.entry(past.submission, "submission")).answered_in(tx.now, entry.id)
        tx.save(turn)
    for id in past.then_due:
        (turn := tx.repository.entry(id, "submission")).came_due(tx.now, tx.next_position)
        tx.save(turn)


def _hide(tx: Transaction, name: str, past: PastEntry) -> None:
    """In the name of the turn that did, so that rewinding it brings them back."""
    if past.hidden:
        why = {"submission": past.retracted_by, "because": past.because}
        visibility.show_as(tx, name, [past.id], visible=False, **why)
    if hid := past.hid and [*tx.repository.shown(past.hid)]:
        visibility.show_as(tx, name, hid, visible=True)
        visibility.show_as(tx, name, hid, visible=False, submission=past.id)
