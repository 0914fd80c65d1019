"""Runs an attempt's steps and waits, or gives what an earlier attempt recorded for them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from ebbstore.application.runs import commands
from ebbstore.application.runs.operations import Operations
from ebbstore.application.runs.recorded import Recorded
from ebbstore.application.runtime import Runtime
from ebbstore.application.writing import drafts
from ebbstore.application.writing.units import Unit
from ebbstore.domain import records, runs
from ebbstore.domain.entry import Written
from ebbstore.domain.errors import StorageError
from ebbstore.domain.output import OutputRecorded
from ebbstore.domain.records import Wait
from ebbstore.domain.refs import is_file, is_inline, or_scalar
from ebbstore.domain.submission import Fence
from ebbstore.domain.submission_events import SubmissionSpawned, SubmissionWaitElapsed
from ebbstore.infrastructure.telemetry import traces
from ebbstore.infrastructure.threads.signal import Signal

T = TypeVar("T")
_TRIES, _PAUSE = 20, 0.5


class Steps:
    """All of its writes commit at once, even in a batch, since what they record has happened."""

    def __init__(
        self, runtime: Runtime, fence: Fence, operations: Operations, span: traces.AttemptSpan
    ) -> None:
        self._span, self._tried = span, set[str]()  # names that it may have written under
        self._runtime, self._fence, self._operations = runtime, fence, operations
        self.recorded = Recorded(runtime, fence)

    async def step(
        self,
        name: str,
        function: Callable[[], object],
        once: bool,
        keep: timedelta | None,
        hidden: bool,
    ) -> Any:
        with self._span.step(name) as span:
            runtime, fence = self._runtime, self._fence
            async with self._operations.running("step", name, once) as operation:
                again = name in self._tried
                found = await self.recorded.event("step", name)
                if not isinstance(found, Written):
                    is_new = fence.is_first and not again
                    look = partial(commands.step_result, fence=fence, name=name, is_new=is_new)
                    found = await runtime.load(look, commands.to_step(fence, name, is_new))
                span.set_attribute("ebbstore.step.replayed", found is not None)
                if found:
                    return await self.value(found)
                self._operations.work(operation)
                if once:
                    self._tried.add(name)
                    start = partial(commands.start_step, fence=fence, name=name)
                    await runtime.write(start, None, commands.to_read(fence))
                result = await runtime.outcome(function())
                self._tried.add(name)
                recorded = await runtime.to_the_end(self._record(name, result, keep, hidden, again))
                self.recorded.note(recorded)
            is_exact = type(result) in (str, bytes) and not again
            return result if is_exact else await self.value(recorded)

    @asynccontextmanager
    async def around(self, name: str, once: bool, has_effect: bool) -> AsyncIterator[None]:
        """A step whose caller finds or writes its record. It may be entered again afterwards."""
        with self._span.step(name) as span:
            async with self._operations.running("step", name, once) as operation:
                found = runs.step_result(await self.recorded.event("step", name))
                span.set_attribute("ebbstore.step.replayed", found is not None)
                if has_effect and not (found or once):  # which is fenced by its start
                    check = partial(commands.step_result, fence=self._fence, name=name, is_new=True)
                    await self._runtime.load(check, commands.to_step(self._fence, name, True))
                self._operations.work(operation)
                yield
            self._operations.forget("step", name)

    async def wait(self, wait: Wait) -> commands.Answer:
        runtime, fence = self._runtime, self._fence
        self._operations.require_waitable()
        name = None if wait.kind == "submission" else wait.name
        async with self._operations.running(wait.kind, name) as operation:
            needs, look = (
                commands.to_wait(fence, wait),
                partial(commands.answer, fence=fence, wait=wait),
            )
            answer: commands.Answer | Wait | None = await self._answered(wait)
            if answer is None:
                answer = await runtime.load(look, needs)
            if isinstance(answer, Wait) and answer.until and answer.until <= runtime.engine.now():
                elapse = partial(commands.elapse, fence=fence, wait=answer)
                answer = await runtime.write(elapse, None, needs)
            if isinstance(answer, Wait):
                await self._operations.suspend(answer)
            await self._operations.take_turn(operation, commands.arrival(answer))
            return answer

    async def _answered(self, wait: Wait) -> commands.Answer | None:
        if wait.kind == "submission":
            child = await self.recorded.child(wait.name)
            return child if child and child.settled else None
        event = await self.recorded.event(wait.kind, wait.name)
        return event if isinstance(event, OutputRecorded | SubmissionWaitElapsed) else None

    async def spawned(self, name: str) -> records.Submission | None:
        """The child that an earlier claim admitted under this name, unless it was erased."""
        event = await self.recorded.event("child", name)
        child = isinstance(event, SubmissionSpawned) and await self.recorded.child(event.child)
        return child.record() if child else None

    async def value(self, event: Written) -> Any:
        if is_inline(event.ref.kind, event.ref.size):
            return event.value()
        async with self._operations.running("value", None):
            return await self._runtime.call(partial(self.recorded.read, event))

    async def _record(
        self, name: str, result: object, keep: timedelta | None, hidden: bool, again: bool
    ) -> OutputRecorded:
        fence = self._fence
        header = drafts.header(fence.admitted.conversation, None, None, None, fence)

        async def record(again: bool) -> OutputRecorded:
            async with Unit(self._runtime) as work:
                value = or_scalar(result)
                draft = await drafts.output_draft(work, header, value, name, keep, "step")
                add = partial(commands.add_result, hidden=hidden, again=again)
                draft = draft._replace(fence=fence, command=add)
                recorded: OutputRecorded = (await work.add(draft)).origin
            return recorded

        if is_file(result):  # it can be read only once
            return await record(again)
        return await persisting(self._runtime, lambda is_repeat: record(again or is_repeat))


async def persisting(runtime: Runtime, write: Callable[[bool], Awaitable[T]]) -> T:
    """A passing fault should not make finished work run again. `write` is told of a repeat."""
    for tries in range(_TRIES - 1):
        with suppress(StorageError):
            return await write(tries > 0)
        await runtime.wait(Signal(), _PAUSE)
    return await write(True)
