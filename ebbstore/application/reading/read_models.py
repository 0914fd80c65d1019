"""Runs a user's `eventsourcing` projection against a live store."""

import threading
import time
from datetime import timedelta
from functools import partial
from typing import Any, Self

from eventsourcing.projection import ApplicationSubscription, Projection

from ebbstore.application.reading.read_model_marks import Marks
from ebbstore.application.runtime import Runtime
from ebbstore.domain import checks
from ebbstore.domain.errors import InvalidInput, StoreClosed, WaitTimeout
from ebbstore.domain.event import EVENT_TYPES
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.eventlog import log
from ebbstore.infrastructure.eventlog.tail import Subscription
from ebbstore.infrastructure.threads.signal import Signal


def known_topics(topics: object) -> tuple[str, ...]:
    """A mistyped topic would otherwise give a read model that is silently empty."""
    if not isinstance(topics, list | tuple | set | frozenset):
        raise checks.wrong_type("topics", "a list of topics", topics)
    for topic in topics:
        if not isinstance(topic, str) or topic not in EVENT_TYPES:
            raise InvalidInput(f"{topic!r} is no topic. Use the TOPIC of one of ebbstore.events.")
    return tuple(topics)


class AsyncProjectionRun:
    """A projection at work in a thread of its own. Leaving its block stops it."""

    def __init__(self, runtime: Runtime, projection: Projection[Any]) -> None:
        """Blocks, to ask the projection's view how far it has come."""
        if not isinstance(projection, Projection):
            raise checks.wrong_type("projection", "an instance of Projection", projection)
        topics = known_topics(projection.topics)
        self._runtime = runtime
        self._projection = projection
        self._marks = Marks(runtime.transactions, projection.view)
        start = self._marks.resume()
        self._events = ApplicationSubscription(
            runtime.transactions.application, start.position, topics
        )
        assert isinstance(self._events.subscription, Subscription)
        self._tail = self._events.subscription.tail
        self._tail.place = start
        self._error: BaseException | None = None
        self._ended = Signal()

    def _serve(self) -> None:
        try:
            for event, tracking in self._events:
                assert self._tail.place
                self._marks.giving(self._tail.place)
                self._projection.process_event(event, tracking)
        except BaseException as error:
            logger.exception("Projection %s stopped", self._projection.name)
            self._error = error
        try:
            self._marks.stopped()
        except Exception:
            logger.exception("Projection %s could not mark where it stopped", self._projection.name)
        finally:
            self._ended.fire()

    async def wait(
        self, position: int | None = None, timeout: timedelta | float | None = None
    ) -> None:
        """Return once it has passed `position`, by default the present end of the log."""
        give_up = checks.seconds(timeout, "timeout")
        start = time.monotonic()
        target = checks.position(position, "position", await self._runtime.read(log.last_position))
        while self._tail.caught_up < target:
            if self._ended.fired:
                raise self._error or StoreClosed("The projection has stopped.")
            if give_up is not None and time.monotonic() - start > give_up:
                raise WaitTimeout(f"The projection has not reached position {target}.")
            await self._runtime.wait(Signal(), 0.005)

    async def run_forever(self) -> None:
        """Return when it is stopped, or raise the error that stopped it."""
        await self._runtime.wait(self._ended.copy())
        error, self._error = self._error, None
        if error:
            raise error

    async def stop(self) -> None:
        """Let it finish the event in hand, and raise its error if it had one."""
        self._events.stop()
        await self.run_forever()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()


async def start_run(runtime: Runtime, projection: Projection[Any]) -> AsyncProjectionRun:
    run = await runtime.call(partial(AsyncProjectionRun, runtime, projection))
    # Only now, so that a cancelled caller leaves no thread that nobody could stop.
    threading.Thread(None, run._serve, "ebb-projection", daemon=True).start()
    return run
