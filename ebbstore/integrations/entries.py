"""Pages through timelines, and picks out an adapter's entries: those whose meta has its mark."""

import json
import sys
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any, NamedTuple

from ebbstore import AsyncStore, Entry, Meta, Ref

PAGE = 500


class MarkedEntry(NamedTuple):
    """`name` is the entry's role or its tool, and `note` is what its meta has under the mark."""

    id: str
    name: str
    ref: Ref
    at: datetime
    note: Meta


def marked_entry(entry: Entry, mark: str) -> MarkedEntry | None:
    if entry.ref and entry.meta and mark in entry.meta:
        return MarkedEntry(
            entry.id, entry.tool or entry.role or "", entry.ref, entry.at, entry.meta[mark]
        )
    return None


async def value_of(store: AsyncStore, ref: Ref) -> Any:
    """A new object each time. A small one costs no read."""
    if ref.truncated or ref.kind == "bytes":
        return await store.values.read(ref)
    return ref.preview if ref.kind == "text" else json.loads(ref.preview)


def no_sidecars(entry: Entry) -> bool:
    """A `load` for `fetch`."""
    return False


async def pages_newest_first(
    store: AsyncStore, name: str, size: int, largest: int = PAGE, *, hidden: bool = False
) -> AsyncIterator[list[Entry]]:
    """Each page is oldest first. They grow from `size`, since most callers stop soon."""
    before, timeline = sys.maxsize, store.conversations.timeline
    while page := await timeline(name, before=before, limit=min(size, largest), hidden=hidden):
        yield page
        if len(page) < min(size, largest):
            return
        before, size = page[0].position, 16 * len(page)


async def newest_first(
    store: AsyncStore, name: str, size: int = 16, *, after: int = 0, hidden: bool = False
) -> AsyncIterator[Entry]:
    async for page in pages_newest_first(store, name, size, hidden=hidden):
        for entry in reversed(page):
            if entry.position <= after:
                return
            yield entry


async def all_entries(store: AsyncStore, name: str, after: int = 0) -> AsyncIterator[Entry]:
    """Oldest first, with the hidden ones."""
    while page := await store.conversations.timeline(name, after=after, limit=PAGE, hidden=True):
        for entry in page:
            yield entry
        after = page[-1].position


async def marked_newest_first(
    store: AsyncStore, name: str, mark: str
) -> AsyncIterator[MarkedEntry]:
    async for entry in newest_first(store, name):
        if item := marked_entry(entry, mark):
            yield item
