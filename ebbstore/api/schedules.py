"""`store.schedules`"""

import builtins
import json
from datetime import timedelta
from functools import partial
from typing import Any

from ebbstore.api.bridge import Blocking, Section, blocking
from ebbstore.application.runs import scheduling
from ebbstore.application.writing import drafts
from ebbstore.application.writing.batches import require_no_batch
from ebbstore.domain import checks
from ebbstore.domain.errors import InvalidInput
from ebbstore.domain.records import DEFAULT_QUEUE
from ebbstore.domain.refs import Meta, least_size
from ebbstore.domain.schedules import Schedule, message_text, next_time
from ebbstore.projections import schedules


class AsyncSchedules(Section):
    async def set(
        self,
        name: str,
        conversation: str,
        message: str | builtins.list[Any] | dict[str, Any],
        *,
        cron: str,
        tz: str = "UTC",
        meta: Meta | None = None,
        max_attempts: int = drafts.MAX_ATTEMPTS,
        timeout: timedelta = drafts.TIMEOUT,
        queue: str = DEFAULT_QUEUE,
        priority: int = 0,
    ) -> Schedule:
        """Admit the message at each of these times. It replaces the schedule of that name.

        After downtime there is one late run. A time is skipped while the last run is unsettled.
        """
        require_no_batch(self._runtime, "A schedule")
        engine, terms = self._engine, drafts.terms(max_attempts, timeout, queue, None, priority)
        new = Schedule(
            checks.name(name, "name"),
            checks.name(conversation, "conversation"),
            json.loads(message_text(message)),
            checks.name(cron, "cron"),
            checks.name(tz, "tz"),
            checks.meta(meta),
            terms.max_attempts,
            terms.timeout,
            terms.queue,
            terms.priority,
        )
        room, limit = engine.limits.room(0)
        if least_size(new.message) > room:
            raise engine.limits.exceeded(limit)
        if not next_time(new.cron, new.tz, engine.now()):
            raise InvalidInput(f"cron {cron!r} never comes due.")
        put = partial(scheduling.put, new=new, keep_idle=engine.retention.conversations)
        return await self._runtime.write(put)

    async def list(self) -> builtins.list[Schedule]:
        """All of them, by name."""
        found = await self._runtime.read(partial(scheduling.load, query=schedules.every()))
        return sorted(found, key=lambda each: each.name)

    async def delete(self, name: str) -> None:
        """End it, if it exists. What it has admitted stays."""
        require_no_batch(self._runtime, "A schedule")
        await self._runtime.write(partial(scheduling.delete, name=checks.name(name, "name")))


class Schedules(Blocking[AsyncSchedules]):
    set = blocking(AsyncSchedules.set)
    list = blocking(AsyncSchedules.list)
    delete = blocking(AsyncSchedules.delete)
