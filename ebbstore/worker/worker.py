"""Claims submissions and runs a handler on each."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any, Generic, Self, TypeVar, cast, overload

from ebbstore.api.attempt import AsyncAttempt, Attempt
from ebbstore.api.bridge import finish
from ebbstore.api.store import AsyncStore, Store
from ebbstore.api.submissions import LEASE, QUEUES
from ebbstore.application.runs import execution
from ebbstore.application.runs.execution import Execution
from ebbstore.application.writing.batches import leave_batches
from ebbstore.domain import checks
from ebbstore.domain.errors import (
    Conflict,
    EbbstoreError,
    InvalidInput,
    LeaseLost,
    StorageError,
    StoreClosed,
    Suspended,
    UnsupportedFormat,
    WrongKey,
)
from ebbstore.domain.retry import Retry
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.threads.signal import Signal
from ebbstore.worker import handler_tasks
from ebbstore.worker.claims import Claims
from ebbstore.worker.heartbeat import Heartbeat, Run

S = TypeVar("S", Store, AsyncStore)
_RETRY = 0.5
_OUTCOME_TRIES = 20  # once the worker is stopping
_NEEDS_ASYNC = "An `async def` handler needs an AsyncStore, and a plain one needs a Store."
_YIELDS = "A handler that yields would never run. Append its tokens to `attempt.stream()`."

_handling_for: ContextVar[object] = ContextVar("ebbstore worker", default=None)


class Worker(Generic[S]):
    """Returning from the handler completes the submission, and raising fails or retries it.

    On a Store each handler gets a thread. On an AsyncStore each gets a task, which is cancelled
    on an abort, at the deadline, or when its lease is lost.
    """

    @overload
    def __init__(
        self: "Worker[Store]",
        store: Store,
        handler: Callable[[Attempt], object],
        *,
        concurrency: int = 1,
        lease: timedelta = LEASE,
        queues: Iterable[str] = QUEUES,
        retry: Retry | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self: "Worker[AsyncStore]",
        store: AsyncStore,
        handler: Callable[[AsyncAttempt], Awaitable[object]],
        *,
        concurrency: int = 1,
        lease: timedelta = LEASE,
        queues: Iterable[str] = QUEUES,
        retry: Retry | None = None,
    ) -> None: ...

    def __init__(
        self,
        store: Store | AsyncStore,
        handler: Callable[[Any], Any],
        *,
        concurrency: int = 1,
        lease: timedelta = LEASE,
        queues: Iterable[str] = QUEUES,
        retry: Retry | None = None,
    ) -> None:
        if not isinstance(store, Store | AsyncStore):
            raise checks.wrong_type("store", "a Store or an AsyncStore", store)
        self._threaded = isinstance(store, Store)
        if self._threaded and inspect.iscoroutinefunction(handler):
            raise InvalidInput(_NEEDS_ASYNC)
        if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
            raise InvalidInput(_YIELDS)
        self._store = store._inner if isinstance(store, Store) else store
        self._runtime = runtime = self._store._runtime
        runtime.transactions.require_writable()
        self._handler = checks.function(handler, "handler")
        self._concurrency = checks.count(concurrency, "concurrency", 1)
        self._lease = checks.duration(lease, "lease", zero=False)
        if retry is not None and not isinstance(retry, Retry):
            raise checks.wrong_type("retry", "a Retry", retry)
        self.store: S = store  # type: ignore[assignment]
        self.queues = checks.queues(queues)
        self._claims, self._retry = Claims(runtime, self._lease, self.queues), retry
        self._again = partial(
            Worker,
            store,
            handler,
            concurrency=concurrency,
            lease=lease,
            queues=self.queues,
            retry=retry,
        )
        self._heartbeat = Heartbeat(
            runtime.transactions, self._store._engine.recovery, self._lease, self._free
        )
        self._tasks: dict[Run, asyncio.Task[None]] = {}  # also of handlers that lost their slot
        self._started = self._stopping = self._ends_when_idle = False
        self._wake = Signal()
        self._done = Signal()

    @overload
    def run(self: "Worker[Store]") -> None: ...
    @overload
    def run(self: "Worker[AsyncStore]") -> Coroutine[Any, Any, None]: ...
    def run(self) -> Coroutine[Any, Any, None] | None:
        """Work until `stop` is called and the running handlers have finished."""
        self._begin()
        return finish(self._serve()) if self._threaded else self._serve()

    @overload
    def drain(self: "Worker[Store]") -> None: ...
    @overload
    def drain(self: "Worker[AsyncStore]") -> Coroutine[Any, Any, None]: ...
    def drain(self) -> Coroutine[Any, Any, None] | None:
        """Work until nothing can be claimed and no handler runs. A test may call it many times."""
        once: Any = self._again()
        once._ends_when_idle = True
        return cast(Coroutine[Any, Any, None] | None, once.run())

    @overload
    def stop(self: "Worker[Store]") -> None: ...
    @overload
    def stop(self: "Worker[AsyncStore]") -> Awaitable[None]: ...
    def stop(self) -> Awaitable[None] | None:
        """Claim no more. This does not block, so a handler or a signal handler may call it."""
        self._stopping = True
        self._wake.fire()
        return None if self._threaded else _Stopped(self)

    def __enter__(self) -> Self:
        if not self._threaded:
            raise InvalidInput("Use `async with` for a worker on an AsyncStore.")
        self._begin()
        threading.Thread(None, lambda: finish(self._serve()), "ebb-worker", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        finish(self._finished())

    async def __aenter__(self) -> Self:
        if self._threaded:
            raise InvalidInput("Use a plain `with` for a worker on a Store.")
        await self._runtime.open()
        self._begin()
        self._serving = asyncio.create_task(self._serve())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await self._serving

    def _begin(self) -> None:
        if self._started:
            raise Conflict("A worker runs once. Make a new one.")
        self._started = True

    async def _finished(self) -> None:
        if self._started and _handling_for.get() is not self:  # a handler would wait for itself
            await self._runtime.wait(self._done.copy())

    async def _serve(self) -> None:
        try:
            await self._runtime.open()
            self._heartbeat.start()
            try:
                await self._claim_until_stopped()
            except (KeyboardInterrupt, Exception):
                self._stopping = True  # or each outcome would go on claiming
                await self._await_handlers()
                raise
            if running := len(self._heartbeat.runs):
                logger.info("Stopping when the handlers have ended, of which %d run", running)
            await self._await_handlers()
        except asyncio.CancelledError:
            # Only the handlers are cancelled. An outcome that is being written goes through.
            self._stopping = True
            for run in self._heartbeat.runs.copy():
                run.shutdown = True
                run.cancel()
            await self._await_handlers()
            raise
        finally:
            self._stopping = True  # after a SystemExit too, since nothing would renew a new claim
            for run in self._tasks.keys() - self._heartbeat.runs.copy():
                if not run.reason:  # else it has been cancelled already
                    run.cancel()
            self._heartbeat.stop()
            self._done.fire()

    async def _claim_until_stopped(self) -> None:
        while True:
            wake = self._wake = Signal()
            if self._stopping or self._runtime.transactions.closed:
                return
            timeout = None
            try:
                if (free := self._concurrency - len(self._heartbeat.runs)) > 0:
                    await self._start_all(attempts := await self._claims.take(free))
                    if len(attempts) == free:
                        continue
                    is_idle = self._ends_when_idle and not self._heartbeat.runs
                    if is_idle and not await self._claims.has_work():
                        return
                    watch, timeout = self._claims.watch()
                    watch.then(wake.fire)
                    wake.then(watch.fire)
            except StoreClosed:
                return
            except (WrongKey, UnsupportedFormat) as error:  # only a new Store can get past these
                logger.error("The worker has stopped. %s", error)
                raise
            except EbbstoreError:
                if self._ends_when_idle:
                    raise
                logger.exception("The worker could not claim, and will try again")
                timeout = _RETRY
            await self._runtime.wait(wake, timeout)

    async def _await_handlers(self) -> None:
        while True:
            wake = self._wake = Signal()
            if not self._heartbeat.runs:
                return
            await self._runtime.wait(wake)

    async def _start_all(self, attempts: list[Execution]) -> None:
        left = deque(attempts)
        try:
            while left and not self._stopping:
                self._start(Run(left.popleft()))
        finally:
            if left:
                await self._claims.give_back(left)

    def _start(self, run: Run) -> None:
        self._heartbeat.runs.add(run)
        if self._threaded:
            work = threading.Thread(None, lambda: finish(self._handle(run)), "ebb-run", daemon=True)
            try:
                work.start()
            except RuntimeError:  # the system has no thread to give
                self._ended(run)
                raise
            return
        task = self._tasks[run] = asyncio.create_task(self._handle(run))
        task.add_done_callback(lambda _: self._ended(run))
        task.add_done_callback(lambda _: self._tasks.pop(run))

    def _ended(self, run: Run) -> None:
        """A task may be cancelled before it begins, and that must spend no attempt."""
        if not run.has_begun:
            self._runtime.submit(run.attempt.release)
        self._free(run)

    def _free(self, run: Run) -> None:
        """Also for a handler that hangs on after its attempt is over: it must not keep its slot."""
        self._heartbeat.runs.discard(run)
        self._wake.fire()

    async def _handle(self, run: Run) -> None:
        attempt, run.has_begun = run.attempt, True
        attempt.operations.thread = threading.get_ident()
        _handling_for.set(self)
        attempt.is_handled = True
        execution.current.set(attempt)
        leave_batches()
        logger.info("Submission %s: attempt %d begins", attempt.submission.id, attempt.number)
        outcome: Callable[[], Awaitable[None]] = attempt.complete
        try:
            try:
                with attempt.span.current():
                    await self._call(run)
            except asyncio.CancelledError as error:
                # Cancelled from outside, as at shutdown, the work is not at fault and goes on.
                task = None if self._threaded else asyncio.current_task()
                outside = not run.reason and (run.shutdown or (task and task.cancelling()))
                outcome = attempt.requeue if outside else partial(attempt.fail, run.reason or error)
            except BaseException as error:
                # On the loop these come from the host. In a thread only the handler can raise them.
                if not self._threaded and isinstance(error, KeyboardInterrupt | GeneratorExit):
                    raise
                if not (attempt.operations.is_suspended and _is_unwinding(error)):
                    logger.exception("The handler failed on submission %s", attempt.submission.id)
                cause = error.__cause__ if isinstance(error, handler_tasks.Exited) else None
                outcome = partial(attempt.fail, cause or error)
                if self._retry and self._retry.covers(error):
                    outcome = self._retrying(attempt, self._retry, error) or outcome
                await attempt.operations.finish(lambda: run.reason or run.shutdown)
            await self._start_all(await self._settle(run, outcome))
        finally:
            attempt.span.end("lost")
            logger.info("Submission %s: %s", attempt.submission.id, attempt.span.outcome)
            self._free(run)

    def _retrying(
        self, attempt: Execution, retry: Retry, error: BaseException
    ) -> Callable[[], Awaitable[None]] | None:
        try:
            wait = retry.wait(error, attempt.number, self._runtime.engine.now())
        except Exception:
            logger.exception("Retry.delay failed, so submission %s does", attempt.submission.id)
            return None
        return partial(attempt.retry, error, wait)

    async def _call(self, run: Run) -> None:
        if self._threaded:
            if inspect.iscoroutine(result := self._handler(Attempt(AsyncAttempt(run.attempt)))):
                result.close()
                raise InvalidInput(_NEEDS_ASYNC)
            if inspect.isgenerator(result) or inspect.isasyncgen(result):
                raise InvalidInput(_YIELDS)
            return

        async def call() -> None:
            if not inspect.isawaitable(result := self._handler(AsyncAttempt(run.attempt))):
                raise InvalidInput(_NEEDS_ASYNC)
            await result

        # A task of its own, so that a late cancellation cannot hit the writing of the outcome.
        task = handler_tasks.start(call())

        def cancel() -> None:
            with suppress(RuntimeError):  # the loop has closed
                task.get_loop().call_soon_threadsafe(task.cancel, run.reason)

        run.cancel = cancel
        if run.reason or run.shutdown:
            cancel()
        await task

    async def _settle(self, run: Run, outcome: Callable[[], Awaitable[None]]) -> list[Execution]:
        """Work that is done should not run again just because its outcome met a passing fault.

        Returns what was claimed with it.
        """
        attempt, tries_left = run.attempt, _OUTCOME_TRIES
        if not (attempt.ended or self._stopping) and run in self._heartbeat.runs:
            with suppress(EbbstoreError):  # it may be the claim's, so the outcome is tried alone
                return await self._claims.take_with(attempt, outcome)
        while True:
            try:
                if not attempt.ended:
                    await outcome()
            except LeaseLost as error:
                logger.warning("%s", error)
            except EbbstoreError as error:
                tries_left -= self._stopping
                if tries_left and isinstance(error, StorageError):
                    await self._runtime.wait(Signal(), _RETRY)
                    continue
                logger.exception("Submission %s is left to be retried", attempt.submission.id)
            return []


def _is_unwinding(error: BaseException) -> bool:
    """Whether it is all that a suspension brings about, in the handler and in its other tasks."""
    return BaseExceptionGroup("", [error]).split((Suspended, LeaseLost))[1] is None


class _Stopped:
    """May be awaited, for the running handlers to finish, or ignored."""

    def __init__(self, worker: Worker[Any]) -> None:
        self._worker = worker

    def __await__(self) -> Any:
        return self._worker._finished().__await__()
