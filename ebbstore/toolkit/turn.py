"""One turn of an agent, in the types of no framework: its steps, its answer and its approvals.

No run state is saved. After a wait or a retry the run starts again, and its recorded responses,
results and decisions bring it back to where it was.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from datetime import timedelta
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple

from ebbstore.api.attempt import AsyncAttempt
from ebbstore.api.store import AsyncStore
from ebbstore.application.runs import execution
from ebbstore.application.runs.appending import Append, Change, RunEntry, entry_of
from ebbstore.application.runs.steps import persisting
from ebbstore.domain import checks, runs
from ebbstore.domain.errors import EbbstoreError, InvalidInput, StepInDoubt
from ebbstore.domain.generations import thread_of
from ebbstore.domain.parts import ANSWERED, ASKED
from ebbstore.domain.records import Entry, NewEntry, Submission, amend, assemble
from ebbstore.domain.refs import or_scalar
from ebbstore.domain.usage import MAX_TOKENS, Call
from ebbstore.toolkit import stopped
from ebbstore.toolkit.answer import Answer
from ebbstore.toolkit.approvals import Approvals
from ebbstore.toolkit.entries import newest_first
from ebbstore.toolkit.history import History
from ebbstore.toolkit.stopped import Stopped
from ebbstore.toolkit.values import clean_name
from ebbstore.toolkit.withheld import held, released

# The description of a removed tool's stand-in, and the result of a call that it has to run.
NO_TOOL = "The call was not run: its tool is no longer available."


class Recorded(NamedTuple):
    """A finished step. It has either a `result`, or the `entries` that stand for one."""

    result: Any
    entries: list[Entry]


class Turn:
    """`keep` replaces Retention.outputs. `approval_timeout` rejects what nobody has approved."""

    def __init__(
        self,
        attempt: AsyncAttempt,
        *,
        keep: timedelta | None = None,
        approval_timeout: timedelta | None = None,
    ) -> None:
        if not isinstance(attempt, AsyncAttempt):
            raise checks.wrong_type("attempt", "an attempt of an AsyncStore", attempt)
        self.attempt, self.store, self._execution = attempt, attempt.store, attempt._execution
        self.keep = checks.optional_duration(keep, "keep")
        self._known: dict[str, Recorded] = {}
        self.is_replay = not self._execution.fence.is_first  # so it may have recorded steps
        self.tries = [attempt.submission]  # and after `begin` the failed ones that it succeeds
        self._writes: set[asyncio.Future[None]] = set()
        self._calling: dict[object, object] = {}
        self.answer = Answer(self)
        timeout = checks.optional_duration(approval_timeout, "approval_timeout")
        self.approvals = Approvals(self, timeout)

    @property
    def thread(self) -> str:
        """The id by which a framework knows the conversation."""
        name = self.attempt.submission.conversation
        return thread_of(name) or name

    @contextmanager
    def current(self) -> Iterator[None]:
        """What a framework saves in this block belongs to the turn, and is fenced."""
        token = execution.current.set(self._execution)
        self._execution.is_handled = True
        try:
            yield
        finally:
            execution.current.reset(token)

    def require_thread(self, history: History) -> None:
        """Frameworks would write elsewhere if the conversation only looks like a thread's."""
        if history.name != (name := self.attempt.submission.conversation):
            raise InvalidInput(
                f"Conversation {name!r} does not hold the thread {history.id!r}. Admit to "
                f"{history.name!r}, which `conversations.of_thread` gives."
            )

    async def begin(self, *, again: bool = False) -> None:
        """Call it first. It learns what was asked and streamed, and hides what a retry voids.

        `again` says that another Turn has run under this very claim, and raised Amended.
        """
        own, self.is_replay = self.attempt.submission, self.is_replay or again
        now = await self.store.submissions.get(own.id) if again else own
        kept = await self.answer.begin(now.stream_id)
        if self.is_replay:
            self.tries = await tries_of(self.store, own)
            await self.approvals.begin(self.tries)
            if self.attempt.number > 1 or own.retry_of:
                await self._hide_earlier(self.tries, kept)

    async def _hide_earlier(self, tries: list[Submission], kept: set[str]) -> None:
        """This attempt says it all again. It is not the author, or a rewind would show them."""
        own, ids, stale = tries[0], {each.id for each in tries}, []
        async for entry in newest_first(self.store, own.conversation, after=tries[-1].position):
            is_old_approval = entry.role in (ASKED, ANSWERED) and entry.submission != own.id
            is_dropped = entry.kind == "stream" and entry.id not in kept
            if entry.submission in ids and (is_old_approval or is_dropped):
                stale.append(entry.id)
        if stale:
            await self.write(retract=stale, unsigned=frozenset(stale))

    async def stopped_before(self, history: History) -> list[Stopped]:
        """The turns that have failed or were stopped since the last that completed.

        The page shows their questions and their text, so add to the history what it lacks of them.
        It gives none if this process has looked since the last such end. Pass a loaded history.
        """
        own = self.attempt.submission
        found = [] if history.is_reviewed else await stopped.before(own, history)
        later = (e for e in reversed(history.timeline) if e.kind == "submission")
        history.is_reviewed = not found and all(e.position <= own.position for e in later)
        return found

    def step(
        self, name: str, *, once: bool = False, has_effect: bool = True
    ) -> AbstractAsyncContextManager[None]:
        """The block in which a step is found with `recorded`, or else done and written.

        It raises StepInDoubt for one that was started with `write(starts=name)` and has no record,
        and LeaseLost before one that `has_effect` if the attempt has lost its submission.
        """
        return self._execution.steps.around(checks.name(name, "name"), once, has_effect)

    async def recorded(self, name: str) -> Recorded | None:
        """What a step has written, or None. Raises StepInDoubt."""
        steps, entries = self._execution.steps, list[Entry]()
        for number in count() if name not in self._known else ():
            event = runs.step_result(await steps.recorded.event("step", _part_name(name, number)))
            if not event:
                break
            entries.append(amend(entry_of(event), value=await steps.value(event)))
        if entries:
            is_result = entries[0].purpose == "step"
            result = released(entries[0]) if is_result else None
            self._known[name] = Recorded(result, [] if is_result else entries)
        return self._known.get(name)

    async def has_begun(self, name: str) -> bool:
        """Whether a step is recorded, or is in doubt."""
        try:
            return await self.recorded(name) is not None
        except StepInDoubt:
            return True

    async def has_taken_up(self, response: object, call_id: str) -> bool:
        """Whether a call has begun or was asked about. A replay must then come to it again.

        So if a deploy has removed its tool, give it a stand-in, which no model is offered.
        """
        is_asked = call_name("approval", response, call_id) in self.approvals.asked
        return is_asked or await self.has_begun(call_name("tool", response, call_id))

    async def result(self, name: str) -> Any:
        """The result of a step that has one, or None."""
        found = await self.recorded(name)
        return found.result if found else None

    async def run(self, name: str, function: Callable[[], Awaitable[object]]) -> Any:
        """A step whose result is JSON, and no part of the history."""
        async with self.step(name):
            if not await self.recorded(name):
                await self.write(step=name, result=await function())
        return await self.result(name)

    async def note(self, name: str, result: object) -> None:
        """Record a result, unless the step has one."""
        if not await self.recorded(name):
            await self.write(step=name, result=result)

    async def call(
        self, name: str, function: Callable[[], Awaitable[object]], *, once: bool = False
    ) -> Any:
        """A tool's step, for a framework that saves its results itself. Raises StepInDoubt.

        A call that runs `once` notes its start, for the next turn if this one is stopped.
        """
        async with self.step(name, once=once):
            if found := await self.recorded(name):
                return found.result
            if once:
                await self.write(step=stopped.BEGUN + name, result=True, starts=name)
            await self.write(step=name, result=(result := await function()))
            return result

    async def settle(self) -> None:
        """After a failure: wait for the writes that are under way. They record finished work."""
        if self._writes:
            await asyncio.wait(self._writes)
        await self.answer.settle()
        for call in [*self._calling]:
            self.count(call)
        with suppress(EbbstoreError):  # it must not hide the failure
            await self._execution.count()

    def calling(self, call: object, model: object) -> None:
        """A model has begun to answer. `call` is any key. If it is cut off, `settle` counts it."""
        self._calling[call] = model

    def count(self, call: object, *tokens: object) -> None:
        """End that call, with its input, output and cached tokens as far as they are known.

        The turn's next commit records it.
        """
        if call in self._calling:
            known = [min(n, MAX_TOKENS) if type(n) is int and n > 0 else 0 for n in tokens]
            model = clean_name(self._calling.pop(call), "unknown")
            self._execution.calls.waiting.append(Call(model, *[*known, 0, 0, 0][:3]))

    async def write(
        self,
        entries: Sequence[NewEntry] = (),
        *,
        history: History | None = None,
        step: str | None = None,
        result: object = None,
        withheld: bool = False,
        starts: str | None = None,
        retract: Sequence[str] = (),
        restore: Sequence[str] = (),
        unsigned: frozenset[str] = frozenset(),
        before: Sequence[NewEntry] = (),
    ) -> Sequence[Entry]:
        """One fenced commit, which no cancellation stops. It gives `before` and `entries`, stored.

        With `step`, it records that step: as its `result` if there is one, and else as the entries
        themselves, which are then stored once. `before` are entries ahead of those, and no part of
        the step. A `withheld` result has no preview, and expires whatever its size. All of them
        pass to the successor of a failed turn. `history` follows the write without reading it.
        """
        is_merged = bool(step and entries and result is None)
        new = [_named(entry, "") for entry in before]
        new += [_named(e, _part_name(step, n) if is_merged else "") for n, e in enumerate(entries)]
        if step and not is_merged:
            value: Any = held(result) if withheld else or_scalar(result)
            new.append(RunEntry(value, keep=self.keep, hidden=True, step=step, transient=withheld))
        change = Change(new, retract, restore, None, None, starts, unsigned)
        claim = self._execution
        runtime, name = claim.runtime, self.attempt.submission.conversation

        async def write() -> Sequence[Entry]:
            append = Append(runtime, name, change, claim.fence)
            appended = await persisting(runtime, append)
            for event in append.events:
                claim.steps.recorded.note(event)
            return history.notice(change, appended) if history else appended.entries

        self._writes.add(done := asyncio.get_running_loop().create_future())
        try:
            with claim.operations.writing():
                return (await runtime.to_the_end(write()))[: len(before) + len(entries)]
        finally:
            self._writes.discard(done)
            done.set_result(None)

    async def follow_ups(self, answered: int, response: int, is_recorded: bool) -> int:
        """How many of `attempt.joined` the run has read once it asks for the next response.

        It has read `answered` of them, and had `response` responses. If the next `is_recorded`,
        that read none which has joined since.
        """
        if len(self.attempt.joined) <= answered:
            return answered
        name = f"joined:{response}"
        await self.note(name, answered if is_recorded else len(self.attempt.joined))
        return int(await self.result(name))


async def tries_of(store: AsyncStore, submission: Submission) -> list[Submission]:
    """The submission, and then the failed ones that it succeeds."""
    tries = [submission]
    while earlier := tries[-1].retry_of:
        tries.append(await store.submissions.get(earlier))
    return tries


def call_name(kind: str, response: object, call_id: str) -> str:
    """A model may use an id again in another response, and some make very long ones."""
    is_plain = len(call_id) <= 128 and call_id.isascii() and call_id.isprintable()
    return (
        f"{kind}:{response}:{call_id if is_plain else sha256(ascii(call_id).encode()).hexdigest()}"
    )


def _part_name(step: str | None, number: int) -> str:
    return f"{step}\n{number}" if number else step or ""


def _named(entry: NewEntry, step: str) -> RunEntry:
    return assemble(RunEntry, vars(entry) | {"step": step})
