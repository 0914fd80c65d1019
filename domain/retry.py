"""Which failures a worker tries again, and when."""

import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime

from ebbstore.domain import checks
from ebbstore.domain.errors import InvalidInput, SignalTimeout, StepInDoubt

_MAX_CLASSES = 100
_RECORDED = (StepInDoubt, SignalTimeout)  # every later attempt would meet these too


@dataclass(frozen=True)
class Retry:
    """Delays grow from `first` by `factor` up to `longest`. Jitter takes off up to half.

    `delay` may give another for an error. None is shorter than the error's Retry-After header asks.
    """

    on: tuple[type[BaseException], ...] | type[BaseException] = (Exception,)
    first: timedelta = timedelta(seconds=1)
    factor: float = 2
    longest: timedelta = timedelta(minutes=5)
    delay: Callable[[BaseException], timedelta | None] | None = None

    def __post_init__(self) -> None:
        given = self.on if isinstance(self.on, tuple | list) else [self.on]
        vars(self)["on"] = on = tuple(checks.several(given, "Retry.on", "classes", _MAX_CLASSES))
        for each in on:
            if not (isinstance(each, type) and issubclass(each, BaseException)):
                raise checks.wrong_type("Retry.on", "exception classes", each)
        for name in ("first", "longest"):
            vars(self)[name] = checks.duration(getattr(self, name), f"Retry.{name}")
        if self.delay is not None:
            checks.function(self.delay, "Retry.delay")
        if type(self.factor) not in (int, float) or not 1 <= self.factor <= 1000:
            raise InvalidInput("Retry.factor must be a number from 1 to 1,000.")

    def covers(self, error: BaseException) -> bool:
        """A group, as from a TaskGroup, is covered if all of its errors are."""
        if isinstance(error, BaseExceptionGroup) and all(map(self.covers, error.exceptions)):
            return True
        recorded = BaseExceptionGroup("", [error]).subgroup(_RECORDED)
        return isinstance(error, self.on) and not recorded

    def wait(self, error: BaseException, attempt: int, now: datetime) -> timedelta:
        """Before the attempt after this one."""
        chosen = checks.optional_duration(
            self.delay and self.delay(error), "What Retry.delay gives"
        )
        return max([self._backoff(attempt) if chosen is None else chosen, *_asked(error, now)])

    def _backoff(self, attempt: int) -> timedelta:
        delay = self.first
        for _ in range(min(attempt - 1, 10_000)):
            delay = min(delay, self.longest) * self.factor
        return min(delay, self.longest) * random.uniform(0.5, 1)


def _asked(error: BaseException, now: datetime) -> Iterator[timedelta]:
    """The delays that HTTP responses ask for, in the error, its members and its causes."""
    found = [error]
    for each in found:
        more = *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()), each.__cause__
        found += [e for e in more if isinstance(e, BaseException) and e not in found]
        for holder in each, getattr(each, "response", None):
            for name, value in _headers(holder):
                with suppress(ValueError, TypeError, OverflowError):  # it is not a delay
                    if name == "retry-after-ms":
                        yield min(timedelta(milliseconds=float(value)), checks.LONGEST)
                    elif name == "retry-after" and any(map(str.isalpha, value)):
                        yield parsedate_to_datetime(value) - now
                    elif name == "retry-after":
                        yield min(timedelta(seconds=float(value)), checks.LONGEST)


def _headers(holder: object) -> list[tuple[str, str]]:
    items = getattr(getattr(holder, "headers", None), "items", list)
    return [(str(name).lower(), str(value)) for name, value in items()]
