"""A walk in which owners also compete for queues, with priorities, limits and schedules."""

from typing import ClassVar

from ebbstore import Queue
from tests.model.outage_walk import OutageWalk
from tests.model.schedules import Plan
from tests.model.walker import HOUR, MINUTE, Step

TENANTS = ["ada", "ada", "bob", "cy", None]
LIMITS = {
    "concurrency": [None, None, None, 1, 2, 3],
    "per_owner": [None, 1, 1, 2],
    "rate": [None, None, None, (1, MINUTE), (3, MINUTE), (2, HOUR)],
    "paused": [False] * 7 + [True],
}


class TenantWalk(OutageWalk):
    FAMILIES: ClassVar = {
        **OutageWalk.FAMILIES,
        "sharing": {"newcomer": 6, "claim": 7, "outcome": 3, "step_back": 2, "set_queue": 3},
        "scheduling": {"schedule": 4, "unschedule": 1, "advance": 3, "tick": 5},
        "forgetting": {"rebuild": 3, "erase": 2, "erase_owner": 1, "move": 1},
    }
    BATCHED: ClassVar = [*OutageWalk.BATCHED, "set_queue", "step_back"]

    def _terms(self):
        priority = self.pick([0] * 6 + [1, 5, -1])
        queue = self.pick(["default", "default", "gpu"])
        return super()._terms() | {"queue": queue} | ({"priority": priority} if priority else {})

    def newcomer(self):
        """One owner's work, in new conversations so that all of it is runnable."""
        owner = self.pick(TENANTS)
        for _ in range(self.pick([1, 2])):
            self._send(f"chat {next(self.serial)}", owner)

    def _send(self, name, owner):
        if owner:
            self.store.conversations.update(name, owner=owner)
            self.model.update(name, {"owner": owner})
        terms = self._terms()
        self.model.admit(
            self.store.submissions.admit(name, "go", **terms).id, name, ["go"], **terms
        )
        self.names.append(name)

    def step_back(self):
        attempt, delay = self._attempt(), self.pick([None, None, MINUTE])
        return attempt and Step(
            lambda: attempt.requeue(delay, spend=False),
            lambda m, _: m.requeue(self.claims[attempt], delay, spend=False),
        )

    def set_queue(self):
        name = self.pick(["default", "default", "gpu"])
        limits = self.pick([{}] + [{key: self.pick(some) for key, some in LIMITS.items()}] * 4)
        return Step(
            lambda: self.store.queues.set(name, **limits),
            lambda m, _: m.set_queue(Queue(name, **limits)),
        )

    def schedule(self):
        name, minutes = self.pick(["digest", "sweep"]), self.pick([1, 1, 5])
        old = self.model.schedules.get(name)
        chat = self.pick([self._chat(), old.conversation if old else self._name()])
        message = self.pick(["again", {"rows": "é" * 5000}])
        terms = {k: v for k, v in self._terms().items() if k not in ("key", "not_before")}
        times = {"cron": f"*/{minutes} * * * *", "tz": self.pick(["UTC", "UTC", "Asia/Kathmandu"])}
        return Step(
            lambda: self.store.schedules.set(name, chat, message, **times, **terms),
            lambda m, _: m.schedule(name, Plan(chat, message, minutes * MINUTE, times, terms)),
        )

    def unschedule(self):
        name = self.pick(["digest", "sweep"])
        return Step(
            lambda: self.store.schedules.delete(name), lambda m, _: m.schedules.pop(name, None)
        )
