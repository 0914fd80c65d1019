"""A queue's limits, and the room that they leave."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal, TypeAlias

from ebbstore.domain import checks
from ebbstore.domain.errors import InvalidInput
from ebbstore.domain.event import Event

Limit: TypeAlias = Literal["paused", "concurrency", "rate", "per_owner"]
MAX_PRIORITY = 10_000


@dataclass(frozen=True)
class Queue:
    """A queue's settings. `rate` is how many attempts may start within any such period."""

    name: str
    concurrency: int | None = None
    per_owner: int | None = None
    rate: tuple[int, timedelta] | None = None
    paused: bool = False


class QueueSet(Event):
    """All of a queue's settings. `conversation` is empty, and `token` is its own position."""

    TOPIC = "ebb.queue.set"

    queue: str
    concurrency: int | None = None
    per_owner: int | None = None
    rate: int | None = None
    period: timedelta | None = None
    paused: bool = False

    def record(self) -> Queue:
        rate = (self.rate, self.period) if self.rate and self.period else None
        return Queue(self.queue, self.concurrency, self.per_owner, rate, self.paused)


def checked(
    name: object, concurrency: object, per_owner: object, rate: object, paused: object
) -> Queue:
    if rate is not None and not (isinstance(rate, tuple | list) and len(rate) == 2):
        raise InvalidInput("rate must be a count and a period, as in (60, timedelta(minutes=1)).")
    return Queue(
        checks.name(name, "name"),
        None if concurrency is None else checks.count(concurrency, "concurrency", 1),
        None if per_owner is None else checks.count(per_owner, "per_owner", 1),
        None
        if rate is None
        else (
            checks.count(rate[0], "The rate's count", 1),
            checks.duration(rate[1], "The rate's period", zero=False),
        ),
        checks.flag(paused, "paused"),
    )


def priority(value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise checks.wrong_type("priority", "an int", value)
    if abs(value) > MAX_PRIORITY:
        raise InvalidInput(f"priority must be from -{MAX_PRIORITY:,} to {MAX_PRIORITY:,}.")
    return int(value)


@dataclass
class Room:
    """What a queue that has been set may still start. Owners are numbers here."""

    settings: Queue
    set_at: datetime
    started: int = 0  # within the rate's period
    frees_at: datetime | None = None  # when the first of those stops counting
    _running: dict[int, int] = field(default_factory=dict)  # owners, by position
    _by_owner: Counter[int] = field(default_factory=Counter)

    def limit(self, owner: int | None = None) -> Limit | None:
        """The one that holds back this owner's work, or with None everybody's."""
        it = self.settings
        if it.paused:
            return "paused"
        if it.concurrency and len(self._running) >= it.concurrency:
            return "concurrency"
        if it.rate and self.started >= it.rate[0]:
            return "rate"
        if it.per_owner and owner is not None and self._by_owner[owner] >= it.per_owner:
            return "per_owner"
        return None

    def may_have_held(self, since: datetime) -> bool:
        return self.set_at >= since or self.settings != Queue(self.settings.name)

    def occupy(self, position: int, owner: int) -> None:
        self._running[position] = owner
        self._by_owner[owner] += 1

    def start(self, position: int, owner: int, counts_until: datetime | None) -> None:
        self.occupy(position, owner)
        self.started, self.frees_at = self.started + 1, self.frees_at or counts_until

    def vacate(self, position: int) -> bool:
        """Whether its owner had been at its limit."""
        if (owner := self._running.pop(position, None)) is None:
            return False
        self._by_owner[owner] -= 1
        return self._by_owner[owner] + 1 == self.settings.per_owner
