"""Holds a transaction's deferred writes, until something might read what they write."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from ebbstore.infrastructure.database.keyring import Keyring
from ebbstore.projections.view import Deferred, T

_MOST_HELD = 4096


class Deferring:
    """What the sessions of both databases share. Each of their statements calls `write_pending`."""

    keyring: Keyring
    unwritten: Callable[[], None] | None = None
    writes = 0
    _pending: dict[Deferred[Any], dict[Any, Any]] | None = None
    _held = 0

    @property
    def salt(self) -> bytes:
        return self.keyring.salt

    def pending(self, write: Deferred[T], /) -> dict[Any, T]:
        self.writes += 1
        self._held += 1
        if self._held > _MOST_HELD:
            self.write_pending()
        if self._pending is None:
            self._pending = {}
        return self._pending.setdefault(write, {})

    def write_pending(self) -> None:
        pending, self._pending, self._held = self._pending, None, 0
        if pending:
            counted = self.writes
            for deferred in sorted(pending, key=attrgetter("rank")):
                deferred.write(self, pending[deferred])  # type: ignore[arg-type]
            self.writes = counted

    def forget_pending(self) -> None:
        self._pending = self.unwritten = None
        self._held = 0
