"""What the store's values come to, from one pass over the log in bounded memory.

Signals, tracebacks and a successor's copies of steps are not counted as tool calls. Steps whose
names agree up to a colon share a row. A value is held while a pin or an unsettled submission keeps
it, and the next expiry is the first deadline that is not held.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from ebbstore import LogEntry, NotFound, Progress, Store, StreamExpired
from ebbstore.report import calls, lookups, wording
from ebbstore.report.lookups import Expiry

_IsPinned = Callable[[str | None], bool]
TOOLS_SHOWN = 10
_TOOLS_TRACKED = 10_000
_TURN_CALL = re.compile(r"tool:[0-9]+:.+")
_EDGES = [timedelta(hours=1), *(timedelta(days=days) for days in (1, 2, 3, 4, 5, 6, 7, 14, 30))]
_HORIZONS = [*(f"within {wording.span(edge)}" for edge in _EDGES), "later"]


@dataclass
class Tally:
    count: int = 0
    sizes: Counter[Expiry] = field(default_factory=Counter)

    def add(self, expiry: Expiry, size: int, count: int = 1) -> None:
        self.count += count
        self.sizes[expiry] += size

    def merge(self, other: "Tally") -> None:
        self.count += other.count
        self.sizes += other.sizes

    @property
    def stored(self) -> int:
        return self.sizes.total() - self.sizes["expired"]


@dataclass
class Figures:
    """Sizes are as recorded: before compression, and once for each owner of an equal value.

    `events` is how many of the newest were counted, or None for all.
    """

    now: datetime
    events: int | None
    tools: dict[str, Tally] = field(default_factory=dict)
    other_tools: Tally = field(default_factory=Tally)
    expired: Tally = field(default_factory=Tally)
    held: Tally = field(default_factory=Tally)
    upcoming: dict[str, Tally] = field(default_factory=lambda: {h: Tally() for h in _HORIZONS})
    next_expiry: datetime | None = None
    topics: Counter[str] = field(default_factory=Counter)
    lapsed: int = 0

    def add_output(self, tool: str, expiry: Expiry, size: int, count: int) -> None:
        if tool not in self.tools and len(self.tools) < _TOOLS_TRACKED:
            self.tools[tool] = Tally()
        self.tools.get(tool, self.other_tools).add(expiry, size, count)

    def add_deadline(self, deadline: datetime, expiry: Expiry, size: int) -> None:
        if expiry == "expiring":
            self.next_expiry = min(deadline, self.next_expiry or deadline)
            self.upcoming[_HORIZONS[bisect_left(_EDGES, deadline - self.now)]].add(expiry, size)
        else:
            (self.held if expiry == "held" else self.expired).add(expiry, size)

    def keep_largest_tools(self) -> None:
        def rank(tool: str) -> tuple[int, int]:
            return self.tools[tool].stored, self.tools[tool].sizes["expired"]

        for tool in sorted(self.tools, key=rank, reverse=True):
            self.tools[tool] = self.tools.pop(tool)
        for tool in list(self.tools)[TOOLS_SHOWN:]:
            self.other_tools.merge(self.tools.pop(tool))


def measure(store: Store, after: int, until: int, now: datetime, progress: Progress) -> Figures:
    """Goes by the log, not the timelines: a retracted output still takes room and expires."""

    @lru_cache(1024)
    def is_pinned(name: str | None) -> bool:
        found = store.conversations.get(name) if name else None
        return bool(found and found.pinned)

    figures = Figures(now, until - after if after else None)
    for events in lookups.paged(store.audit.replay(after=after, until=until)):
        figures.topics.update(event.topic for event in events)
        figures.lapsed += sum(bool(event.data.get("lapsed")) for event in events)
        _add_values(store, figures, list(_values(store, events)), is_pinned)
        _add_chunks(store, figures, events, is_pinned)
        progress("figures", events[-1].position, until)
    figures.keep_largest_tools()
    return figures


def _is_second_copy(event: LogEntry) -> bool:
    """`run_turn` records a call as a step, which shares its value with the call's output."""
    return event.data.get("purpose") == "step" and bool(_TURN_CALL.fullmatch(event.data["tool"]))


def _tool(event: LogEntry) -> str | None:
    """The row of the chart that counts this event's value."""
    name: str | None = event.data.get("tool")
    if not name and calls.response_of(event.data) and event.data["attempt"]:
        return "model:…"
    if not name or not (purpose := event.data.get("purpose")):
        return name
    if purpose != "step" or event.data["attempt"] is None:  # with none, it is a retry's copy
        return None
    kind, colon, _ = name.partition(":")
    return f"{kind}:…" if colon else name


class _Value(NamedTuple):
    event: LogEntry  # which decides its deadline
    id: str
    size: int
    deadline: datetime | None

    @property
    def holder(self) -> str | None:
        data = self.event.data
        found: str | None = data.get(
            "held_by", None if data.get("copied") else data.get("submission")
        )
        return found


def _values(store: Store, events: list[LogEntry]) -> Iterator[_Value]:
    settled = [event.data["id"] for event in events if event.data.get("attachments_expire_at")]
    submissions = store.submissions.get_many(settled)
    for event in events:
        if (ref := event.data.get("ref")) and not _is_second_copy(event):
            written = ref.get("expires_at")
            yield _Value(event, ref["id"], ref["size"], written and datetime.fromisoformat(written))
        if (written := event.data.get("attachments_expire_at")) and event.data["id"] in submissions:
            for attached in submissions[event.data["id"]].attachments:
                yield _Value(event, attached.id, attached.size, datetime.fromisoformat(written))


def _add_values(store: Store, figures: Figures, values: list[_Value], is_pinned: _IsPinned) -> None:
    now = figures.now
    gone = lookups.expired_among(store, [v.id for v in values if v.deadline and v.deadline <= now])
    live = lookups.unsettled_among(store, [value.holder for value in values if value.deadline])
    for value in values:
        expiry: Expiry = "kept"
        if value.deadline:
            expired = value.id in gone
            held = not expired and (value.holder in live or is_pinned(value.event.conversation))
            expiry = lookups.expiry_of(expired, value.deadline, held, now)
            figures.add_deadline(value.deadline, expiry, value.size)
        if tool := _tool(value.event):
            is_rest = tool == "model:…" and "\n" in (value.event.data.get("step") or "")
            figures.add_output(tool, expiry, value.size, not is_rest)


def _add_chunks(
    store: Store, figures: Figures, events: list[LogEntry], is_pinned: _IsPinned
) -> None:
    """The log has no size for a stream's chunks, so that of their text stands for it."""
    ends = [e for e in events if e.data.get("chunk_count") and not e.data.get("copied")]
    streams = store.streams.get_many(event.data["id"] for event in ends)
    for event in ends:
        due, pinned = datetime.fromisoformat(event.data["due"]), is_pinned(event.conversation)
        if (stream := streams.get(event.data["id"])) and (due > figures.now or pinned):
            with suppress(StreamExpired, NotFound):
                if due <= figures.now:
                    store.streams.read(stream.id)  # only opens it, as the pin may have come late
                size = stream.message.size if stream.message else 0
                figures.add_deadline(due, "held" if pinned else "expiring", size)
