"""One claim of a submission, while it lasts. Every write through it is fenced."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from ebbstore.application.conversations import usage, visibility
from ebbstore.application.queue import submissions
from ebbstore.application.runs import commands
from ebbstore.application.runs.operations import Operations
from ebbstore.application.runs.steps import Steps
from ebbstore.application.runtime import Runtime
from ebbstore.application.writing import drafts
from ebbstore.application.writing.batches import unit
from ebbstore.application.writing.entries import Draft
from ebbstore.application.writing.stream_writer import AsyncStreamWriter, start
from ebbstore.application.writing.units import Unit
from ebbstore.domain import submission
from ebbstore.domain.errors import LeaseLost, LimitExceeded
from ebbstore.domain.records import Submission, Wait
from ebbstore.domain.refs import Meta
from ebbstore.domain.text import error_text
from ebbstore.infrastructure.commit.needs import NOTHING, Needs, together
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.telemetry.traces import AttemptSpan


class Then(NamedTuple):
    """What shares the commit that ends an attempt: a worker's next claim."""

    command: Callable[[Transaction], object]
    needs: Needs
    undo: Callable[[None], None]  # if it commits although the caller was cancelled


current: ContextVar["Execution | None"] = ContextVar("ebbstore attempt", default=None)
"""The claim that the caller last made or was given. What frameworks save belongs to its turn."""


class Execution:
    def __init__(self, runtime: Runtime, claim: submissions.Claim, lease: timedelta) -> None:
        self.runtime, self.fence, self.state = runtime, claim.submission.fence, claim.submission
        self.submission = claim.submission.record()
        self.number = self.submission.attempts
        self.joined = [each.record() for each in claim.joined]
        self.abort_requested = False
        self.renewed_at = claim.submission.modified_on
        self.then: Then | None = None
        self.ended = False  # by its own call
        self.is_handled = False  # by a worker, whose handler does nothing else
        self.released: AsyncStreamWriter | None = None  # a stream that may end with the attempt
        self.operations = Operations(runtime, self._suspend, self._must_stop)
        self.span = AttemptSpan(self.fence, claim.resumed)
        self.steps = Steps(runtime, self.fence, self.operations, self.span)
        self.calls = usage.Calls(self.fence)
        self._lease, self._resumed = lease, claim.resumed
        self._writer: AsyncStreamWriter | None = None
        self._follows = claim.submission.stream_id  # the stream that the next one goes on from
        self._has_waited = False  # since its last stream began

    async def join(self) -> list[Submission]:
        join, needs = partial(submissions.join, fence=self.fence), submissions.to_join(self.state)
        host, joined, _ = await self.runtime.write(join, None, needs)
        new = joined[len(self.joined) :]  # includes any taken in by a call that was cancelled
        self._learn(host)
        self.joined = [each.record() for each in joined]
        return [each.record() for each in new]

    async def count(self) -> None:
        """Record the calls that wait, in a commit of their own."""
        if self.calls.waiting:
            await self.runtime.write(self.calls.record, None, Needs([self.submission.conversation]))

    async def complete(self) -> None:
        await self._end(lambda tx, owned: owned.complete(tx.now))
        self.span.end("completed")

    async def fail(self, error: str | BaseException) -> None:
        text, limits = error_text(error), self.runtime.engine.limits
        async with unit(self.runtime) as work:
            trace = await self._traceback(work, error)

            def fail(tx: Transaction, owned: submission.Submission) -> None:
                owned.fail(
                    tx.now, text, trace and commands.add_hidden(tx, trace, limits).origin.ref
                )

            await self._end_in(work, fail, error=text, also=trace.needs if trace else NOTHING)
        self.span.error_type = "_OTHER" if isinstance(error, str) else type(error).__name__
        self.span.end("failed")

    async def stream(self, meta: Meta | None) -> AsyncStreamWriter:
        if released := self.released:
            self.released = None
            await released.complete()
        if self._has_waited and self._writer and self._writer._finished:
            self._follows = self._writer.id
        name, self._has_waited = self.submission.conversation, False
        self._writer = await start(self.runtime, name, meta, self.fence, self._follows)
        return self._writer

    async def wait(self, wait: Wait) -> commands.Answer:
        answer = await self.steps.wait(wait)
        self._has_waited = True
        return answer

    async def _suspend(self, waits: tuple[Wait, ...], joint: bool) -> None:
        if self.ended:
            raise LeaseLost(f"Attempt {self.number} has ended, and cannot wait.")
        async with Unit(self.runtime) as work:
            suspend = partial(commands.suspend, waits=waits, joint=joint)
            await self._end_in(work, suspend, also=commands.to_wait(self.fence, *waits))
        self.span.end("waiting")

    def _must_stop(self) -> bool:
        return self.ended or bool(self.state.reason_to_stop(self.runtime.engine.now()))

    async def retry(self, error: BaseException, delay: timedelta) -> None:
        """The last attempt fails with its own error."""
        if self.state.can_retry(self.runtime.engine.now(), delay):
            self.span.error_type = type(error).__name__
            await self.requeue(delay, error_text(error))
        else:
            await self.fail(error)

    async def requeue(
        self, delay: timedelta | None = None, error: str | None = None, spend: bool = True
    ) -> None:
        await self._end(
            lambda tx, owned: owned.requeue(tx.now, delay, error, spend), interrupt=True
        )
        self.span.end("requeued")

    async def _traceback(self, work: Unit, error: str | BaseException) -> Draft | None:
        if isinstance(error, str) or not error.__traceback__:
            return None
        header = drafts.header(self.submission.conversation, None, None, None, self.fence)
        text = "".join(traceback.format_exception(error))
        with suppress(LimitExceeded):  # the failure itself must still be recorded
            return await drafts.output_draft(work, header, text, "traceback", None, "traceback")
        return None

    def release(self, tx: Transaction) -> None:
        submissions.release(tx, self.fence, self._resumed)

    async def show(self, ids: tuple[str, ...], *, visible: bool) -> None:
        name, fence = self.submission.conversation, self.fence
        async with unit(self.runtime) as work:
            show = partial(visibility.show, name=name, ids=ids, fence=fence, visible=visible)
            await work.run(show, visibility.to_show(name, ids, fence))

    def renewal(self, tx: Transaction) -> submission.Submission:
        return submissions.change(
            tx, self.fence, lambda tx, owned: owned.renew(tx.now, self._lease)
        )

    def renewed(self, owned: submission.Submission) -> None:
        self.renewed_at = owned.modified_on
        self._learn(owned)

    def _learn(self, owned: submission.Submission) -> None:
        if owned.version >= self.state.version:  # renewals may report out of order
            self.submission, self.state = owned.record(), owned
        self.abort_requested = self.abort_requested or owned.abort_at is not None

    async def _end(self, change: submissions.Change, interrupt: bool = False) -> None:
        async with unit(self.runtime) as work:
            await self._end_in(work, change, interrupt=interrupt)

    async def _end_in(
        self,
        work: Unit,
        change: submissions.Change,
        error: str | None = None,
        interrupt: bool = False,
        also: Needs = NOTHING,
    ) -> None:
        work.undo.append(partial(setattr, self, "ended", self.ended))
        self.ended = True
        writer, then = self._writer, self.then
        end_stream, own = (
            await writer._follow_attempt(work, error, interrupt) if writer else (None, NOTHING)
        )

        def end(tx: Transaction) -> None:
            submissions.change(tx, self.fence, change, end_stream)
            self.calls.record(tx)
            if then:
                then.command(tx)

        ending = submissions.to_end(self.state, len(self.joined))
        needs = together(
            [n for n in (ending, own, also, then and then.needs) if n and n is not NOTHING]
        )
        await (self.runtime.write(end, then.undo, needs) if then else work.run(end, needs))
