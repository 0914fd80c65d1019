"""`store.queues`"""

import builtins
from datetime import timedelta
from functools import partial

from ebbstore.api.bridge import Blocking, Section, blocking
from ebbstore.application.queue import limits
from ebbstore.application.writing.batches import unit
from ebbstore.domain import queues
from ebbstore.domain.queues import Queue


class AsyncQueues(Section):
    async def set(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        per_owner: int | None = None,
        rate: tuple[int, timedelta] | None = None,
        paused: bool = False,
    ) -> Queue:
        """Replace all of a queue's limits, which hold across every worker of the store.

        `concurrency` and `per_owner` count running attempts, and lowering them stops none. `rate`
        counts the claims since it was set, including those that resume a run after a wait.
        """
        queue = queues.checked(name, concurrency, per_owner, rate, paused)
        async with unit(self._runtime) as work:
            await work.run(partial(limits.set_queue, queue=queue))
        return queue

    async def list(self) -> builtins.list[Queue]:
        """Those that have a limit or are paused, by name."""
        return await self._runtime.read(limits.listed)


class Queues(Blocking[AsyncQueues]):
    set = blocking(AsyncQueues.set)
    list = blocking(AsyncQueues.list)
