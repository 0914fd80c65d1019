"""A turn's steps, which are hidden from the timeline."""

from collections.abc import Callable
from datetime import timedelta
from hashlib import sha256
from typing import Any, NoReturn

from ebbstore import AsyncAttempt
from ebbstore.integrations.withheld import released


class _NotRecorded(BaseException):
    """Not an Exception, which a trace would show as a failure."""


class Steps:
    """Remembers each result, since an attempt may read a step only once. None is no result."""

    def __init__(self, attempt: AsyncAttempt, keep: timedelta | None) -> None:
        self._attempt, self._keep = attempt, keep
        self._known: dict[str, Any] = {}

    async def run(self, name: str, function: Callable[[], object], *, once: bool = False) -> Any:
        if self._known.get(name) is None:
            step = self._attempt.step(name, function, once=once, keep=self._keep, hidden=True)
            self._known[name] = released(await step)
        return self._known[name]

    async def recorded(self, name: str) -> Any:
        """A step's result, or None. A step that raises records nothing, and frees its name."""

        def missing() -> NoReturn:
            raise _NotRecorded

        if name not in self._known:
            try:
                await self.run(name, missing)
            except _NotRecorded:
                self._known[name] = None
        return self._known[name]


def call_name(kind: str, response: int, call_id: str) -> str:
    """A model may use an id again in another response, and some make very long ones."""
    is_plain = len(call_id) <= 128 and call_id.isascii() and call_id.isprintable()
    return (
        f"{kind}:{response}:{call_id if is_plain else sha256(ascii(call_id).encode()).hexdigest()}"
    )
