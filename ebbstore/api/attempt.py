"""What a handler can do with the submission that it has claimed."""

from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from ebbstore.api.bridge import Blocking, Opening, blocking, finish
from ebbstore.api.streams import StreamWriter
from ebbstore.application.runs import commands
from ebbstore.application.runs.execution import Execution
from ebbstore.application.writing import drafts
from ebbstore.application.writing.stream_writer import AsyncStreamWriter
from ebbstore.domain import checks, submission
from ebbstore.domain.errors import SignalTimeout
from ebbstore.domain.output import OutputRecorded
from ebbstore.domain.records import DEFAULT_QUEUE, Message, Output, Submission, Wait
from ebbstore.domain.refs import Attachment, Meta, ValueInput
from ebbstore.domain.usage import Call
from ebbstore.infrastructure.commit.needs import Needs


class AsyncAttempt:
    """Once it no longer owns the submission, each of its writes raises LeaseLost."""

    def __init__(self, execution: Execution) -> None:
        self._execution, self._runtime, self._fence = execution, execution.runtime, execution.fence
        self.number = execution.number

    @property
    def submission(self) -> Submission:
        return self._execution.submission

    @property
    def joined(self) -> list[Submission]:
        return self._execution.joined

    @property
    def abort_requested(self) -> bool:
        return self._execution.abort_requested

    @property
    def store(self) -> Any:
        """The store from which it was claimed. Its module imports this one, hence Any."""
        return self._runtime.store

    async def renew(self) -> None:
        """Extend the lease, and learn of an abort in `abort_requested`."""
        renewal, needs = self._execution.renewal, Needs(submissions=[self._fence.entry])
        self._execution.renewed(await self._runtime.write(renewal, None, needs))

    async def join(self) -> list[Submission]:
        """Take in the queued follow-ups behind this submission. They will share its outcome.

        Joining stops at one that is unready, in another queue or a successor, and skips those that
        are not due. None joins after an abort or the deadline. If the call is cancelled, the next
        one returns the follow-ups that it took in.
        """
        return await self._execution.join()

    async def complete(self) -> None:
        """Settle the submission as completed, and its stream too if that is still open."""
        await self._execution.complete()

    async def fail(self, error: str | BaseException) -> None:
        """Settle it as failed, with no retry. After an abort request it ends as aborted."""
        await self._execution.fail(error)

    async def requeue(self, delay: timedelta | None = None, *, spend: bool = True) -> None:
        """Give it up for another attempt. It keeps its place in line.

        So a delay holds back its conversation. One that would end past the deadline fails it now.
        Without `spend` this attempt does not count, as `max_attempts` grows by one.
        """
        delay, spend = checks.optional_duration(delay, "delay"), checks.flag(spend, "spend")
        await self._execution.requeue(delay, spend=spend)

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
        return await self._execution.steps.step(
            name, function, once, keep, checks.flag(hidden, "hidden")
        )

    async def wait_for(self, name: str, *, timeout: timedelta | None = None) -> Any:
        """The value of the signal with this name. Until it comes, the submission waits."""
        timeout = checks.optional_duration(timeout, "timeout")
        until = None if timeout is None else self._runtime.engine.now() + timeout
        answer = await self._execution.wait(Wait("signal", checks.name(name, "name"), until))
        if not isinstance(answer, OutputRecorded):
            raise SignalTimeout(f"The signal {name!r} did not come in time.")
        return await self._execution.steps.value(answer)

    async def sleep(self, name: str, duration: timedelta) -> None:
        """Let the submission wait this long, counted from the first time that it gets here."""
        until = self._runtime.engine.now() + checks.duration(duration, "duration")
        await self._execution.wait(Wait("sleep", checks.name(name, "name"), until))

    async def wait_settled(self, submission_id: str) -> Submission:
        """Another submission, once it has settled. Until then this one waits.

        Raises NotFound if that one was erased.
        """
        answer = await self._execution.wait(
            Wait("submission", checks.record_id(submission_id, "submission"))
        )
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
        priority: int | None = None,
    ) -> Submission:
        """Like `submissions.admit`, once for each name. Aborting this one aborts the child.

        It has this one's priority, unless it is given another.
        """
        priority = self.submission.priority if priority is None else priority
        runtime, fence, name = self._runtime, self._fence, checks.name(name, "name")
        header = drafts.header(conversation, key, None, meta)
        terms = drafts.terms(max_attempts, timeout, queue, not_before, priority, self.submission.id)
        async with self._execution.operations.running("child", name) as operation:
            if child := await self._execution.steps.spawned(name):
                return child
            self._execution.operations.work(operation)
            spawn = partial(commands.spawn, name=name)
            needs = commands.to_spawn(fence, name, header.conversation)
            return await drafts.submission(
                runtime, header, message, attachments, terms, fence, spawn, needs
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
        with self._execution.operations.writing():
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
        with self._execution.operations.writing():
            return await drafts.message(self._runtime, header, value, role, self._fence)

    async def count(
        self, model: str, *, input_tokens: int, output_tokens: int, cached_tokens: int = 0
    ) -> None:
        """Record one call of a model, even if this attempt has lost its submission.

        Call it inside the step that makes the call, so that a replay does not count it again.
        """
        self._execution.calls.waiting.append(
            Call.checked(model, input_tokens, output_tokens, cached_tokens)
        )
        await self._execution.count()

    async def retract(self, *ids: str) -> None:
        """Like `conversations.retract`."""
        await self._execution.show(ids, visible=False)

    async def restore(self, *ids: str) -> None:
        """Like `conversations.restore`."""
        await self._execution.show(ids, visible=True)

    def stream(self, *, meta: Meta | None = None) -> Opening[AsyncStreamWriter]:
        """Start this attempt's stream. It may start another after each wait.

        Once the attempt has lost its submission, the writer raises LeaseLost: at once from `flush`,
        `complete` and `fail`, and from `append` after a background write has been refused.
        """
        return Opening(self._execution.stream(meta))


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
    count = blocking(AsyncAttempt.count)
    retract = blocking(AsyncAttempt.retract)
    restore = blocking(AsyncAttempt.restore)

    def stream(self, *, meta: Meta | None = None) -> StreamWriter:
        """Start this attempt's stream. It may start another after each wait."""
        return StreamWriter(finish(self._inner.stream(meta=meta)))
