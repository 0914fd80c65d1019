"""Adds a run of entries, and hides or restores others, in one command."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from ebbstore.application.conversations import changes, visibility
from ebbstore.application.queue import submissions
from ebbstore.application.runs import execution
from ebbstore.application.runtime import Runtime, Services
from ebbstore.application.writing import drafts
from ebbstore.application.writing.entries import Draft
from ebbstore.application.writing.units import Unit
from ebbstore.domain import checks
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.entry import AnyEntry, Header, Written
from ebbstore.domain.errors import InvalidInput, LeaseLost
from ebbstore.domain.message import Message
from ebbstore.domain.output import ToolOutput
from ebbstore.domain.records import (
    ANSWER,
    QUESTION,
    Appended,
    Entry,
    NewEntry,
    Purpose,
    amend,
    assemble,
)
from ebbstore.domain.submission import Fence
from ebbstore.infrastructure.blobs.table import Prepared
from ebbstore.infrastructure.commit.needs import Needs, together
from ebbstore.infrastructure.commit.transaction import Transaction


@dataclass(frozen=True)
class RunEntry(NewEntry):
    """An entry as a run writes it. With a `step` and no role or tool, it is that step's result.

    A `transient` output has a deadline however small it is. `turn` is the id of an earlier
    submission that a message belongs to.
    """

    step: str | None = None
    transient: bool = False
    turn: str | None = None


class Change(NamedTuple):
    """All that one command does. With `paused`, it also begins or ends the conversation's pause.

    `starts` is the name of a step that may run only once, and begins with this commit. Hiding or
    restoring the `unsigned` ids is no part of the turn, so rewinding that does not undo it.
    """

    entries: Sequence[NewEntry] = ()
    retract: Sequence[str] = ()
    restore: Sequence[str] = ()
    if_revision: int | None = None
    paused: bool | None = None
    starts: str | None = None
    unsigned: Container[str] = ()


class _Author(NamedTuple):
    fence: Fence
    is_strict: bool  # or else the write goes through even if the attempt is over, in no turn


class Append:
    """Commits at once, even in a batch. It may be run again if a commit's fate is unknown."""

    def __init__(
        self, runtime: Runtime, name: str, change: Change, fence: Fence | None = None
    ) -> None:
        self._runtime, self._name, self._change = runtime, name, change
        self._author = _Author(fence, True) if fence else current_author(name)
        own = self._author and self._author.fence
        self._headers = [_header(name, entry, own) for entry in change.entries]
        run = execution.current.get()
        is_ours = (
            run and run.runtime.engine is runtime.engine and run.submission.conversation == name
        )
        self._calls = run.calls if run and is_ours else None
        self.events: list[Any] = []  # that it has committed

    async def __call__(self, again: bool = False) -> Appended:
        runtime, engine, change = self._runtime, self._runtime.engine, self._change
        async with Unit(runtime) as work:
            values = await work.prepare_all([entry.value for entry in change.entries])
            made = list(map(partial(_draft, engine), self._headers, change.entries, values))
            for draft in made if engine.uploads else ():
                draft.spool()
            await work.check_duplicates(values)
            fence = self._author and self._author.fence
            needs = visibility.to_show(self._name, [*change.retract, *change.restore], fence)
            needs = together([needs, *[draft.needs for draft in made if _reads(draft)]])
            if change.paused is not None:
                needs = together([needs, Needs(details=[self._name])])
            command = partial(self._write, work=work, made=made, again=again)
            self.events, appended = await runtime.write(command, None, needs)
            await work.upload(values)
        return appended

    def _write(
        self, tx: Transaction, work: Unit, made: list[Draft], again: bool
    ) -> tuple[list[Any], Appended]:
        name, change, before = self._name, self._change, tx.conversation(self._name)
        before.require_writable()
        fence = self._fence(tx)
        if again and made and tx.repository.shown([made[0].entry.id]):
            if self._calls:
                self._calls.forget_taken()
            added = [tx.repository.find(draft.entry.id) for draft in made]
            return self._report(added, amend(before, revision=-1), before)
        before.require_revision(change.if_revision)
        for ids, visible in (change.retract, False), (change.restore, True):
            if signed := [id for id in ids if not change.unsigned or id not in change.unsigned]:
                visibility.show(tx, name, signed, fence, visible=visible)
            if len(signed) < len(ids):
                visibility.show_as(tx, name, ids, visible=visible)
        added = [work.adding(d if fence else _of_no_turn(d))(tx) for d in made]
        if hidden := [e.id for e, new in zip(added, change.entries, strict=True) if new.hidden]:
            visibility.show_as(tx, name, hidden, visible=False, at_once=True)
        if change.paused is not None:
            turn = fence.admitted.originator_id if fence else None
            pause = partial(Conversation.pause, turn=turn) if change.paused else Conversation.resume
            changes.change(tx, name, pause, work.engine.retention.conversations)
        events, appended = self._report(added, before, tx.conversation(name))
        if self._calls:
            self._calls.record(tx)
        if change.starts and fence:
            run = submissions.owned(tx, fence)
            run.start_step(tx.now, change.starts)
            events += run.pending_events
            tx.save(run)
        return events, appended

    def _fence(self, tx: Transaction) -> Fence | None:
        if not self._author:
            return None
        fence, is_strict = self._author
        found = tx.repository.submission(fence.entry)
        if found and found.id == fence.admitted.originator_id:  # or it is another store's
            try:
                found.require_owner(fence)
            except LeaseLost:
                if is_strict:
                    raise
            else:
                return fence
        return None

    def _report(
        self, added: list[AnyEntry], before: Conversation, after: Conversation
    ) -> tuple[list[Any], Appended]:
        events = [each.origin for each in added]
        pairs = zip(events, self._change.entries, strict=True)
        is_held = after.paused or after.pinned
        entries = [entry_of(event, hidden=new.hidden, is_held=is_held) for event, new in pairs]
        return events, Appended(tuple(entries), before.revision, after.revision)


def entry_of(event: Written, *, hidden: bool = False, is_held: bool = False) -> Entry:
    """As a timeline would give it now. Its meta is the event's own."""
    fields = {name: getattr(event, name, None) for name in _FIELDS}
    fields |= {"position": event.entry, "kind": event.KIND, "id": event.originator_id}
    due = None if is_held or event.holder() else event.ref.expires_at
    fields |= {"value": event.value(), "expired": False, "expires_at": due, "retracted": hidden}
    fields |= {"notes": None, "redacted": bool(event.redacted)}
    return assemble(Entry, fields)


_FIELDS = "at", "role", "tool", "meta", "ref", "submission", "purpose", "attempt", "repeats"


def current_author(name: str) -> _Author | None:
    run = execution.current.get()
    if run and not run.ended and run.submission.conversation == name:
        return _Author(run.fence, run.is_handled)
    return None


def _header(name: str, entry: NewEntry, fence: Fence | None) -> Header:
    """Checks the entry, before any value is read."""
    if not isinstance(entry, NewEntry):
        raise checks.wrong_type("Each entry", "a NewEntry", entry)
    names = checks.optional_name(entry.role, "role"), checks.optional_name(entry.tool, "tool")
    if all(names) or not (any(names) or getattr(entry, "step", None)):
        raise InvalidInput("An entry needs either a role or a tool.")
    checks.flag(entry.hidden, "hidden")
    checks.optional_duration(entry.keep, "keep")
    if entry.expires_at is not None:
        checks.moment(entry.expires_at, "expires_at")
    repeats = checks.optional_name(entry.repeats, "repeats")
    if repeats and repeats not in (QUESTION, ANSWER) and not checks.ID.fullmatch(repeats):
        raise InvalidInput('repeats must be "question", "answer" or the id of an entry.')
    header = drafts.header(name, entry.key, entry.at, entry.meta, fence)
    turn = getattr(entry, "turn", None)
    return header._replace(author=(turn, None)) if turn else header


def _draft(engine: Services, header: Header, entry: NewEntry, value: Prepared) -> Draft:
    now, step, repeats = engine.now(), getattr(entry, "step", None), entry.repeats
    if repeats == QUESTION:
        repeats = header.author and header.author[0]
    new: Any
    if entry.role:
        new = Message.create(header, now, value.measure, entry.role)
    else:
        retention, keep = engine.retention, _keep(entry, now)
        if getattr(entry, "transient", False):
            retention = replace(retention, expire_over=0)
        tool = entry.tool or step or ""
        purpose: Purpose | None = None if entry.tool else "step"
        new = ToolOutput.create(header, now, value.measure, tool, keep, retention, purpose)
        step = None if purpose else step
    marks = {"history": not entry.hidden or None, "step": step, "repeats": repeats}
    return Draft(new.begin(amend(new.origin, **marks)), [value])


def _keep(entry: NewEntry, now: datetime) -> timedelta | None:
    if entry.expires_at:
        return max(entry.expires_at - now, timedelta())
    return checks.optional_duration(entry.keep, "keep")


def _reads(draft: Draft) -> bool:
    return draft.entry.origin.key is not None or bool(draft.values[0].blob)


def _of_no_turn(draft: Draft) -> Draft:
    event = draft.entry.origin
    repeats = None if event.repeats in (ANSWER, event.submission) else event.repeats
    alone = amend(event, submission=None, attempt=None, repeats=repeats)
    return draft._replace(entry=draft.entry.begin(alone))
