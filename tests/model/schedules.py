"""What schedules should do. Its times are every so many minutes, so it needs no parser."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from tests.model.records import QUEUED_LIMIT
from tests.model.spool import SpoolModel

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass
class Plan:
    conversation: str
    message: object
    every: timedelta
    times: dict  # its cron and tz
    terms: dict
    due: datetime | None = None
    last: str | None = None


class ScheduleModel(SpoolModel):
    def __init__(self, now):
        super().__init__(now)
        self.schedules = {}
        self.fired = {}  # by name, the id that the store admitted last, in the store's order

    def _next(self, plan):
        return self.now - (self.now - _EPOCH) % plan.every + plan.every

    def schedule(self, name, plan):
        self._writable(plan.conversation)
        self._begin(plan.conversation)
        old = self.schedules.get(name)
        plan.due = old.due if old and old.times == plan.times else self._next(plan)
        plan.last = old.last if old and old.conversation == plan.conversation else None
        if plan.due <= self.now:
            self.seen.add("a late run survives a new setting")
        self.schedules[name] = plan

    def is_live(self, name):
        plans = self.schedules.values()
        return super().is_live(name) or any(plan.conversation == name for plan in plans)

    def erase(self, conversation):
        super().erase(conversation)
        for name in [n for n, plan in self.schedules.items() if plan.conversation == conversation]:
            self.seen.add("a schedule is erased")
            del self.schedules[name]

    def tick(self):
        self._ring()
        due = [name for name in self.fired if self.schedules[name].due <= self.now]
        for name in sorted(due, key=lambda name: self.schedules[name].due):
            self._fire(self.schedules[name], self.fired[name])
        return super().tick()

    def _fire(self, plan, id):
        if plan.last and self.is_unsettled(self.latest(plan.last)):
            self.seen.add("a time is skipped")
        elif len(self.unsettled(plan.conversation)) < QUEUED_LIMIT:
            assert id not in (None, *self.entries), "the schedule admitted nothing"
            is_late = plan.due + plan.every <= self.now
            self.seen.add("many times give one run" if is_late else "a time gives a run")
            plan.last = self.admit(id, plan.conversation, [plan.message], **plan.terms)
        plan.due = self._next(plan)

    def next_due(self):
        times = [plan.due for plan in self.schedules.values()]
        return min(filter(None, [super().next_due(), *times]), default=None)

    def moments(self):
        times = {plan.due for plan in self.schedules.values() if plan.due > self.now}
        return sorted({*super().moments(), *times})
