"""One claim of a submission. Every write through it is fenced."""

import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from ebbstore.api.bridge import Blocking, Opening, blocking, finish
from ebbstore.api.stream_writer import AsyncStreamWriter, StreamWriter, start
from ebbstore.application.conversations import changes
from ebbstore.application.queue import submissions
from ebbstore.application.runs import commands
from ebbstore.application.runs.operations import Operations
from ebbstore.application.runs.steps import Steps
from ebbstore.application.runtime import Runtime
from ebbstore.application.writing import drafts
from ebbstore.application.writing.batches import unit
from ebbstore.application.writing.entries import Draft
from ebbstore.application.writing.units import Unit
from ebbstore.domain import checks, submission
from ebbstore.domain.errors import LeaseLost, LimitExceeded, SignalTimeout
from ebbstore.domain.output import OutputRecorded
from ebbstore.domain.records import DEFAULT_QUEUE, Message, Output, Submission, Wait
from ebbstore.domain.refs import Attachment, Meta, ValueInput
from ebbstore.domain.text import error_text
from ebbstore.infrastructure.commit.repository import NOTHING, Needs
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.telemetry.traces import AttemptSpan


class Then(NamedTuple):
    """What shares the commit that ends an attempt: a worker's next claim."""

    command: Callable[[Transaction], object]
    needs: Needs
    undo: Callable[[None], None]  # if it commits although the caller was cancelled


class AsyncAttempt:
    """Once it no longer owns the submission, each of its writes raises LeaseLost."""

    def __init__(self, runtime: Runtime, claim: submissions.Claim, lease: timedelta) -> None:
        self.submission = claim.submission.record()
        self.number = self.submission.attempts
        self.joined = [each.record() for each in claim.joined]
        self.abort_requested = False
        self._runtime = runtime
        self._fence = claim.submission.fence
        self._lease = lease
        self._renewed_at, self._state = claim.submission.modified_on, claim.submission
        self._writer: AsyncStreamWriter | None = None
        self._follows = claim.submission.stream_id  # the stream that the next one goes on from
        self._has_waited = False  # since its last stream began
        self._resumed = claim.resumed
        self._then: Then | None = None
        self._ended = False  # by its own call
        self._operations = Operations(runtime, self._suspend, self._must_stop)
        self._span = AttemptSpan(self._fence, claim.resumed)
        self._steps = Steps(runtime, self._fence, self._operations, self._span)

    @property
    def store(self) -> Any:
        """The store from which it was claimed. Its module imports this one, hence Any."""
        return self._runtime.store

    async def renew(self) -> None:
        """Extend the lease, and learn of an abort in `abort_requested`."""
        self._renewed(await self._runtime.write(self._renewal))

    async def join(self) -> list[Submission]:
        """Take in the queued follow-ups behind this submission. They will share its outcome.

        Joining stops at one that is unready, in another queue or a successor, and skips those that
        are not due. None joins after an abort or the deadline. If the call is cancelled, the next
        one returns the follow-ups that it took in.
        """
        host, joined, _ = await self._runtime.write(partial(submissions.join, fence=self._fence))
        new = joined[len(self.joined) :]  # includes any taken in by a call that was cancelled
        self._learn(host)
        self.joined = [each.record() for each in joined]
        return [each.record() for each in new]

    async def complete(self) -> None:
        """Settle the submission as completed, and its stream too if that is still open."""
        await self._end(lambda tx, owned: owned.complete(tx.now))
        self._span.end("completed")

    async def fail(self, error: str | BaseException) -> None:
        """Settle it as failed, with no retry. After an abort request it ends as aborted."""
        text, limits = error_text(error), self._runtime.engine.limits
        async with unit(self._runtime) as work:
            trace = await self._traceback(work, error)

            def fail(tx: Transaction, owned: submission.Submission) -> None:
                owned.fail(
                    tx.now, text, trace and commands.add_hidden(tx, trace, limits).origin.ref
                )

            await self._end_in(work, fail, error=text)
        self._span.error_type = "_OTHER" if isinstance(error, str) else type(error).__name__
        self._span.end("failed")

    async def requeue(self, delay: timedelta | None = None) -> None:
        """Give it up for another attempt. It keeps its place in line.

        So a delay holds back its conversation. One that would end past the deadline fails it now.
        """
        await self._requeue(checks.optional_duration(delay, "delay"))

    async def step(
        self,
        name: str,
        function: Callable[[], object],
        *,
        once: bool = False,
        keep: timedelta | None = None,
        hidden: bool = False,
    ) -> Any:
        """The function's result, recorded as an output. Later attempts get it without the call.

        With `once`, a step that was started and has no result raises StepInDoubt.
        With `hidden`, the output is retracted as it is recorded.
        """
        name, keep = checks.name(name, "name"), checks.optional_duration(keep, "keep")
        function, once = checks.function(function, "function"), checks.flag(once, "once")
        return await self._steps.step(name, function, once, keep, checks.flag(hidden, "hidden"))

    async def wait_for(self, name: str, *, timeout: timedelta | None = None) -> Any:
        """The value of the signal with this name. Until it comes, the submission waits."""
        timeout = checks.optional_duration(timeout, "timeout")
        until = None if timeout is None else self._runtime.engine.now() + timeout
        answer = await self._wait(Wait("signal", checks.name(name, "name"), until))
        if not isinstance(answer, OutputRecorded):
            raise SignalTimeout(f"The signal {name!r} did not come in time.")
        return await self._steps.value(answer)

    async def sleep(self, name: str, duration: timedelta) -> None:
        """Let the submission wait this long, counted from the first time that it gets here."""
        until = self._runtime.engine.now() + checks.duration(duration, "duration")
        await self._wait(Wait("sleep", checks.name(name, "name"), until))

    async def wait_settled(self, submission_id: str) -> Submission:
        """Another submission, once it has settled. Until then this one waits.

        Raises NotFound if that one was erased.
        """
        answer = await self._wait(Wait("submission", checks.record_id(submission_id, "submission")))
        assert isinstance(answer, submission.Submission)
        return answer.record()

    async def spawn(
        self,
        name: str,
        conversation: str,
        message: ValueInput,
        *,
        attachments: Iterable[Attachment] = (),
        key: str | None = None,
        meta: Meta | None = None,
        max_attempts: int = drafts.MAX_ATTEMPTS,
        timeout: timedelta = drafts.TIMEOUT,
        queue: str = DEFAULT_QUEUE,
        not_before: datetime | None = None,
    ) -> Submission:
        """Like `submissions.admit`, once for each name. Aborting this one aborts the child."""
        runtime, fence, name = self._runtime, self._fence, checks.name(name, "name")
        header = drafts.header(conversation, key, None, meta)
        terms = drafts.terms(max_attempts, timeout, queue, not_before, self.submission.id)
        async with self._operations.running("child", name) as operation:
            if child := await runtime.read(partial(commands.child, fence=fence, name=name)):
                return child
            self._operations.work(operation)
            spawn = partial(commands.spawn, name=name)
            return await drafts.submission(
                runtime, header, message, attachments, terms, fence, spawn
            )

    async def record(
        self,
        value: ValueInput,
        *,
        tool: str,
        key: str | None = None,
        at: datetime | None = None,
        meta: Meta | None = None,
        keep: timedelta | None = None,
    ) -> Output:
        """Like `outputs.record`. The output cannot expire until the submission settles."""
        header = drafts.header(self.submission.conversation, key, at, meta, self._fence)
        with self._operations.writing():
            return await drafts.output(self._runtime, header, value, tool, keep, self._fence)

    async def append(
        self,
        role: str,
        value: ValueInput,
        *,
        key: str | None = None,
        at: datetime | None = None,
        meta: Meta | None = None,
    ) -> Message:
        """Like `messages.append`."""
        header = drafts.header(self.submission.conversation, key, at, meta, self._fence)
        with self._operations.writing():
            return await drafts.message(self._runtime, header, value, role, self._fence)

    async def retract(self, *ids: str) -> None:
        """Like `conversations.retract`."""
        await self._show(ids, visible=False)

    async def restore(self, *ids: str) -> None:
        """Like `conversations.restore`."""
        await self._show(ids, visible=True)

    def stream(self, *, meta: Meta | None = None) -> Opening[AsyncStreamWriter]:
        """Start this attempt's stream. It may start another after each wait.

        Once the attempt has lost its submission, the writer raises LeaseLost: at once from `flush`,
        `complete` and `fail`, and from `append` after a background write has been refused.
        """
        return Opening(self._stream(meta))

    async def _stream(self, meta: Meta | None) -> AsyncStreamWriter:
        if self._has_waited and self._writer and self._writer._finished:
            self._follows = self._writer.id
        name, self._has_waited = self.submission.conversation, False
        self._writer = await start(self._runtime, name, meta, self._fence, self._follows)
        return self._writer

    async def _wait(self, wait: Wait) -> commands.Answer:
        answer = await self._steps.wait(wait)
        self._has_waited = True
        return answer

    async def _suspend(self, waits: tuple[Wait, ...]) -> None:
        if self._ended:
            raise LeaseLost(f"Attempt {self.number} has ended, and cannot wait.")
        async with Unit(self._runtime) as work:
            await self._end_in(work, partial(commands.suspend, waits=waits))
        self._span.end("waiting")

    def _must_stop(self) -> bool:
        return self._ended or bool(self._state.reason_to_stop(self._runtime.engine.now()))

    async def _retry(self, error: BaseException, delay: timedelta) -> None:
        """The last attempt fails with its own error."""
        if self._state.can_retry(self._runtime.engine.now(), delay):
            self._span.error_type = type(error).__name__
            await self._requeue(delay, error_text(error))
        else:
            await self.fail(error)

    async def _requeue(self, delay: timedelta | None, error: str | None = None) -> None:
        await self._end(lambda tx, owned: owned.requeue(tx.now, delay, error), interrupt=True)
        self._span.end("requeued")

    async def _traceback(self, work: Unit, error: str | BaseException) -> Draft | None:
        if isinstance(error, str) or not error.__traceback__:
            return None
        header = drafts.header(self.submission.conversation, None, None, None, self._fence)
        text = "".join(traceback.format_exception(error))
        with suppress(LimitExceeded):  # the failure itself must still be recorded
            return await drafts.output_draft(work, header, text, "traceback", None, "traceback")
        return None

    def _release(self, tx: Transaction) -> None:
        submissions.release(tx, self._fence, self._resumed)

    async def _show(self, ids: tuple[str, ...], *, visible: bool) -> None:
        name, fence = self.submission.conversation, self._fence
        async with unit(self._runtime) as work:
            await work.run(lambda tx: changes.show(tx, name, ids, fence, visible=visible))

    def _renewal(self, tx: Transaction) -> submission.Submission:
        return submissions.change(
            tx, self._fence, lambda tx, owned: owned.renew(tx.now, self._lease)
        )

    def _renewed(self, owned: submission.Submission) -> None:
        self._renewed_at = owned.modified_on
        self._learn(owned)

    def _learn(self, owned: submission.Submission) -> None:
        if owned.version >= self._state.version:  # renewals may report out of order
            self.submission, self._state = owned.record(), owned
        self.abort_requested = self.abort_requested or owned.abort_at is not None

    async def _end(self, change: submissions.Change, interrupt: bool = False) -> None:
        async with unit(self._runtime) as work:
            await self._end_in(work, change, interrupt=interrupt)

    async def _end_in(
        self,
        work: Unit,
        change: submissions.Change,
        error: str | None = None,
        interrupt: bool = False,
    ) -> None:
        work.undo.append(partial(setattr, self, "_ended", self._ended))
        self._ended = True
        writer, then = self._writer, self._then
        end_stream = await writer._follow_attempt(work, error, interrupt) if writer else None

        def end(tx: Transaction) -> None:
            submissions.change(tx, self._fence, change, end_stream)
            if then:
                then.command(tx)

        needs = (then.needs if then else NOTHING)._replace(submission=self._fence.entry)
        await (self._runtime.write(end, then.undo, needs) if then else work.run(end, needs))


class Attempt(Blocking[AsyncAttempt]):
    """Once it no longer owns the submission, each of its writes raises LeaseLost."""

    @property
    def submission(self) -> Submission:
        return self._inner.submission

    @property
    def store(self) -> Any:
        return self._inner.store

    @property
    def number(self) -> int:
        return self._inner.number

    @property
    def joined(self) -> list[Submission]:
        return self._inner.joined

    @property
    def abort_requested(self) -> bool:
        return self._inner.abort_requested

    renew = blocking(AsyncAttempt.renew)
    join = blocking(AsyncAttempt.join)
    complete = blocking(AsyncAttempt.complete)
    fail = blocking(AsyncAttempt.fail)
    requeue = blocking(AsyncAttempt.requeue)
    step = blocking(AsyncAttempt.step)
    wait_for = blocking(AsyncAttempt.wait_for)
    sleep = blocking(AsyncAttempt.sleep)
    wait_settled = blocking(AsyncAttempt.wait_settled)
    spawn = blocking(AsyncAttempt.spawn)
    record = blocking(AsyncAttempt.record)
    append = blocking(AsyncAttempt.append)
    retract = blocking(AsyncAttempt.retract)
    restore = blocking(AsyncAttempt.restore)

    def stream(self, *, meta: Meta | None = None) -> StreamWriter:
        """Start this attempt's stream. It may start another after each wait."""
        return StreamWriter(finish(self._inner.stream(meta=meta)))
