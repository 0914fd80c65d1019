"""When a value or a stream's chunks count as expired: from the deadline on, tick or no tick."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple


def deadline(
    written: datetime,
    first: datetime,
    pauses: Iterable[tuple[datetime, datetime]],
    settled: datetime | None,
) -> datetime:
    """A value's deadline, given its `first`. Retention does not run while a run holds the value.

    So it is counted from when the run that wrote the value has `settled`, and each pause of its
    conversation moves it by as long.
    """
    moved = first
    for start, end in pauses:
        if start < moved:
            moved += max(end - max(start, written), timedelta())
    return max(moved, settled + (first - written)) if settled else moved


class ValueLifetime(NamedTuple):
    """One owner's hold on a sidecar. `expired` says that the log has recorded its end."""

    fingerprint: bytes
    expires_at: datetime | None
    is_held: bool  # by a run, a pause or a pin
    expired: bool

    def is_over(self, now: datetime) -> bool:
        due = self.expires_at is not None and self.expires_at <= now
        return self.expired or (due and not self.is_held)


class ChunkLifetime(NamedTuple):
    due: datetime
    has_message: bool
    pinned: bool

    def is_over(self, now: datetime) -> bool:
        """Until there is a message, the chunks are the only copy of the text."""
        return self.due <= now and self.has_message and not self.pinned


def pin_keeps(pinned_at: datetime, position: int, due: datetime, needed: Iterable[int]) -> bool:
    """A pin keeps all but what had expired by then. `needed` are the events that an expiry took."""
    return due > pinned_at or any(each > position for each in needed)
