"""Progress callbacks. Some run inside a transaction, where using the store could hang.

A callback of `rebuild` may not use the store, and one of `fork` may only read it. One of `backup`
or `copy` may not erase, compact, rebuild or close it, or open the new store. Those uses raise
InvalidInput. A plain thread that works for a callback cannot be recognised, so a callback must not
wait for one that uses the store. Whatever a callback raises reaches the caller.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from ebbstore.domain.errors import InvalidInput
from ebbstore.infrastructure.database.interface import Database
from ebbstore.infrastructure.threads.signal import Signal

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with the name of a stage, the steps done in it and the steps in all (0 if unknown)."""


def silent(stage: str, done: int, total: int) -> None:
    pass


class Access(IntEnum):
    """A transaction that holds up one of these holds up the later ones too."""

    READ = 0
    WRITE = 1
    MAINTAIN = 2


_WORDS = {
    Access.READ: "use the store",
    Access.WRITE: "write to the store, wait on it or close it",
    Access.MAINTAIN: "erase, compact, rebuild or close the store",
}


class Call(NamedTuple):
    database: object
    operation: str
    holds_up: Access
    thread: int
    returned: Signal

    def refusal(self) -> InvalidInput:
        return InvalidInput(
            f"The progress callback of a {self.operation} runs inside its transaction, so it "
            f"cannot {_WORDS[self.holds_up]}. Do that after the {self.operation}."
        )


# A context variable also reaches the coroutines that a callback hands to an event loop.
_calls: ContextVar[tuple[Call, ...]] = ContextVar("ebbstore callbacks", default=())


def guarded(progress: Progress, database: Database, operation: str, holds_up: Access) -> Progress:
    def report(stage: str, done: int, total: int) -> None:
        call = Call(_identity(database), operation, holds_up, threading.get_ident(), Signal())
        outer = _calls.get()
        try:
            _calls.set((*outer, call))
            progress(stage, done, total)
        finally:
            _calls.set(outer)
            call.returned.fire()

    return report


def in_the_way(database: Database, access: Access) -> list[Call]:
    """The callbacks that the caller came from, and whose transactions would hold it up."""
    if not (calls := _calls.get()):
        return []
    return [c for c in calls if c.holds_up <= access and c.database == _identity(database)]


def _identity(database: Database) -> object:
    """Equal for two stores on one database, which hold each other up as well."""
    return getattr(database, "path", database.name)
