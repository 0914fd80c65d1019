"""Pages through timelines, and adds the entries of an export."""

import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from ebbstore import AsyncStore, Entry, Ref, Store, ValueExpired
from ebbstore.api.bridge import finish
from ebbstore.application.maintenance import importing
from ebbstore.application.maintenance.importing import PastEntry as PastEntry
from ebbstore.domain.records import PURPOSES as PURPOSES
from ebbstore.domain.text import INLINE_BYTES as INLINE_BYTES
from ebbstore.domain.text import from_json
from ebbstore.domain.turn_entries import TurnEntries as TurnEntries

PAGE = 500


async def value_of(store: AsyncStore, ref: Ref, loaded: Iterable[Entry] = ()) -> Any:
    """That of a `loaded` entry if one has it, and else a new object. A small one costs no read."""
    for entry in loaded:
        if entry.ref and entry.ref.id == ref.id:
            if entry.expired:
                raise ValueExpired(ref)
            if entry.value is not None:
                return entry.value
    if ref.truncated or ref.kind == "bytes":
        return await store.values.read(ref)
    return ref.preview if ref.kind == "text" else from_json(ref.preview)


def add_past(store: Store, name: str, entries: Sequence[PastEntry]) -> None:
    finish(importing.add(store._inner._runtime, name, entries))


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
