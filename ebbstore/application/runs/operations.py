"""The steps and waits that one claim has in progress, in any number of tasks or threads.

A run is suspended only once none of them can go on. So a step beside a wait is recorded first, and
waits beside each other are all noted. Their answers are given in the order in which they came, and
with the time between them that a worker would have had if it had never been late.
"""

import asyncio
import threading
import time
from bisect import insort
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, NoReturn

from ebbstore.application.runs.commands import Arrival
from ebbstore.application.runtime import REACTION, Runtime
from ebbstore.domain.errors import Conflict, InvalidInput, LeaseLost, Suspended
from ebbstore.domain.records import Wait
from ebbstore.infrastructure.threads.signal import Signal

_LOOK = 1.0  # seconds between looks at the deadline, while a step holds a suspension up
_GATHERING = "gather.", "TaskGroup."
_FAILED = "The handler has failed, so its attempt starts no more steps or waits."


@dataclass(eq=False)
class _Operation:
    once: bool
    ended_before: int = 0  # how many operations had ended when it began
    caller: object = None
    number: int = field(default_factory=count().__next__)


class _Answered(NamedTuple):
    """A wait that has its answer, and has yet to give it to the handler."""

    arrival: Arrival
    number: int
    around: tuple[_Operation, ...]
    nudge: list[Signal]  # what its task waits on


_around: ContextVar[tuple[_Operation, ...]] = ContextVar("ebbstore steps", default=())


class Operations:
    def __init__(
        self,
        runtime: Runtime,
        suspend: Callable[[tuple[Wait, ...], bool], Awaitable[None]],
        must_stop: Callable[[], bool],
    ) -> None:
        self.is_suspended = False
        self.thread = threading.get_ident()  # the handler's own
        self._runtime, self._suspend, self._must_stop = runtime, suspend, must_stop
        self._mutex = threading.Lock()
        self._changed = Signal()
        self._names: set[tuple[str, str]] = set()
        self._begun: set[_Operation] = set()
        self._blocked: list[tuple[Wait, tuple[_Operation, ...]]] = []  # with all that await it
        self._ended = Counter[object]()  # how many operations each task or thread has ended
        self._is_suspending = self._is_finishing = False
        self._looking: set[_Operation] = set()  # for what an earlier attempt has recorded
        self._answered: list[_Answered] = []  # earliest first
        self._last_given: tuple[Arrival, float] | None = None  # with the real time of giving it

    @asynccontextmanager
    async def running(
        self, kind: str, name: str | None, once: bool = False
    ) -> AsyncIterator[_Operation]:
        """A name is free again if its operation raises, so that a loop can try it once more."""
        operation = _Operation(once, caller=(caller := self._runtime.caller()))
        while changed := self._begin(operation, kind, name):
            await self._runtime.wait(changed)
        around = _around.get()
        _around.set((*around, operation))
        try:
            yield operation
        except BaseException:
            self.forget(kind, name or "")
            raise
        finally:
            _around.set(around)
            self._end(operation, caller)

    def forget(self, kind: str, name: str) -> None:
        """Let a name be used again."""
        self._names.discard((kind, name))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A plain write holds a suspension up too, or its task would not get to its next step."""
        operation, caller = _Operation(once=False), self._runtime.caller()
        with self._mutex:
            self._begun.add(operation)
        try:
            yield
        finally:
            self._end(operation, caller)

    async def finish(self, give_up: Callable[[], object]) -> None:
        """Wait for the steps that a failed handler left running, which a retry would repeat."""
        self._is_finishing = True
        while True:
            with self._mutex:
                if give_up() or not self._is_busy():
                    return
                changed = self._changed.copy()
            await self._runtime.wait(changed, _LOOK)

    def _end(self, operation: _Operation, caller: object) -> None:
        with self._mutex:
            self._begun.discard(operation)
            self._ended[caller] += 1
        self.work(operation)
        self._notify()

    def work(self, operation: _Operation) -> None:
        """It has looked for its record, and what it does from now on may take any time."""
        with self._mutex:
            self._looking.discard(operation)
            nudge = self._answered[0].nudge[0] if self._answered else None
        if nudge:
            nudge.fire()

    async def take_turn(self, operation: _Operation, arrival: Arrival) -> None:
        """Return once the handler has had every answer that came earlier, and has acted on it."""
        own = _Answered(arrival, operation.number, _around.get(), [Signal()])
        with self._mutex:
            insort(self._answered, own)
        try:
            self.work(operation)
            await self._let_others_begin()
            seen = operation.ended_before
            while True:
                with self._mutex:
                    nudge = own.nudge[0] = Signal()
                    is_next = self._answered[0] is own and not self._looking
                    early = self._time_to_pass(arrival) if is_next else _LOOK
                    is_held = not is_next or (early > 0 and self._is_busy(self._answered))
                    before, seen = seen, seen if is_held else self._ended.total()
                if is_held:
                    await self._runtime.wait(nudge, min(early, _LOOK))
                elif seen != before:
                    await self._runtime.give_way()
                    seen = seen if early > 0 else self._ended.total()
                else:
                    self._last_given = arrival, time.monotonic()
                    return
        finally:
            with self._mutex:
                self._answered.remove(own)
                self._looking.add(operation)  # until it ends, so that the next cannot overtake it

    async def _let_others_begin(self) -> None:
        """A quick read may not have yielded to the tasks or the threads beside the caller."""
        await self._runtime.wait(Signal(), 0 if threading.get_ident() == self.thread else REACTION)

    def _time_to_pass(self, arrival: Arrival) -> float:
        """The seconds until this answer is as long after the last one as it really came."""
        if self._last_given is None:
            return 0
        last, given_at = self._last_given
        return (arrival.at - last.at).total_seconds() - (time.monotonic() - given_at)

    def require_waitable(self) -> None:
        if any(each.once and each in self._begun for each in _around.get()):
            raise InvalidInput("A step that runs once cannot wait, since it could not go on after.")

    async def suspend(self, wait: Wait) -> NoReturn:
        self._blocked.append(blocked := (wait, _around.get()))
        caller, seen = self._runtime.caller(), 0
        try:
            self.work(blocked[1][-1])
            await self._let_others_begin()
            while not self.is_suspended:
                with self._mutex:
                    if self._is_finishing:
                        raise LeaseLost(_FAILED)
                    before, seen = seen, self._ended.total() - self._ended[caller]
                    changed = self._begin_suspending() if seen == before else None
                if seen != before:
                    await self._runtime.wait(Signal(), REACTION)  # a suspension would hide it
                elif changed:
                    await self._runtime.wait(changed, _LOOK)
                else:
                    await self._record_suspension()
        finally:
            self._blocked.remove(blocked)
        raise _suspended()

    def _begin(self, operation: _Operation, kind: str, name: str | None) -> Signal | None:
        """Returns what to wait for if it cannot begin yet."""
        with self._mutex:
            if self.is_suspended:
                raise _suspended()
            if self._is_finishing and self._begun.isdisjoint(_around.get()):
                raise LeaseLost(_FAILED)
            if self._is_suspending:
                return self._changed.copy()
            if name is not None:
                if (kind, name) in self._names:
                    raise Conflict(
                        f"This attempt has already used the {kind} name {name!r}. Give each one "
                        "a name of its own, such as one with the number of the loop's round."
                    )
                self._names.add((kind, name))
            operation.ended_before = self._ended.total()
            self._begun.add(operation)
            self._looking.add(operation)
        return None

    def _begin_suspending(self) -> Signal | None:
        if self._is_busy() or self._is_suspending or self.is_suspended:
            return self._changed.copy()
        self._is_suspending = True
        return None

    def _is_busy(self, also_idle: Iterable[_Answered] = ()) -> bool:
        blocked = {each for _, around in self._blocked.copy() for each in around}
        blocked.update(each for answered in also_idle for each in answered.around)
        return not self._begun <= blocked and not self._must_stop()

    async def _record_suspension(self) -> None:
        try:
            in_order = sorted(self._blocked.copy(), key=lambda blocked: blocked[1][-1].number)
            gatherers = {_gatherer(ops[-1].caller) for w, ops in in_order if w.kind == "submission"}
            joint = len(gatherers) == 1 and None not in gatherers
            await self._suspend(tuple(dict.fromkeys(wait for wait, _ in in_order)), joint)
            self.is_suspended = True
        finally:
            self._is_suspending = False
            self._notify()

    def _notify(self) -> None:
        with self._mutex:
            changed, self._changed = self._changed, Signal()
        changed.fire()


def _gatherer(caller: object) -> object:
    """The `gather` or task group that alone awaits a task which is nothing but one wait.

    Nothing can come of that wait until the others there are over too. asyncio has no public way to
    tell, and if this finds none, the run is only resumed more often.
    """
    if isinstance(caller, asyncio.Task) and _name(caller.get_coro()) == "AsyncAttempt.wait_settled":
        theirs = [each for each, _ in getattr(caller, "_callbacks", None) or ()]
        if len(theirs) == 1 and _name(theirs[0]).startswith(_GATHERING):
            return theirs[0]
    return None


def _name(of: object) -> str:
    return getattr(of, "__qualname__", "")


def _suspended() -> Suspended:
    return Suspended("The submission is waiting. Its handler will run again, from the top.")
