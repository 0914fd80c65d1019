"""Finds many values in a few queries. Whatever is in doubt is left to the read of one value."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn, TypeAlias

from ebbstore.application.values.reading import Owned, Values, with_small_parts
from ebbstore.domain import checks
from ebbstore.domain.entry import ValueEvent
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.domain.refs import Ref, ValueExpired, is_inline
from ebbstore.domain.stream import Stream
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.infrastructure.blobs import parts
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections import value_retention
from ebbstore.projections.view import Sql

PAGE = 100
Resolve: TypeAlias = Callable[[], Owned]
"""Gives or raises what `Values.resolve` would have when its page was read."""


def page(values: Values, ids: Sequence[str]) -> list[Resolve]:
    """For the first few MiB of them."""
    ids = ids[:PAGE]
    with suppress(StoreCorrupt):  # one damaged row must not fail the others
        return values.transactions.read(partial(_page, values=values, ids=ids))
    return [partial(values.resolve, id) for id in ids]


def each(values: Values, ids: Sequence[str]) -> Iterator[Resolve]:
    while ids:
        yield from (found := page(values, ids))
        ids = ids[len(found) :]


def _page(sql: Sql, values: Values, ids: Sequence[str]) -> list[Resolve]:
    known = _logged(sql, values, ids)
    stored = {id: one for id, one in known.items() if not is_inline(one.ref.kind, one.ref.size)}
    lifetimes = value_retention.of_entries(sql, [one.entry for one in stored.values()])
    now, over = values.now(), {}
    for id, one in stored.items():
        if (lifetime := lifetimes.get((one.entry, one.slot))) is None:
            del known[id]
        elif lifetime.is_over(now):
            over[id] = known.pop(id)
    replayed = Repository(sql).replay([one.entry for one in over.values()]) if over else []
    found: dict[str, Resolve] = {
        ref.id: partial(_expired, ref)
        for entry, is_recorded in replayed
        for ref in entry.refs()
        if is_recorded and ref.id in over and ref.expires_at
    }
    ids = next(parts.groups(ids, lambda id: known[id].ref.size if id in known else 0), [])
    for one in with_small_parts(sql, [known[id] for id in ids if id in known]):
        found[one.ref.id] = partial(_given, one)
    return [found.get(id) or partial(values.resolve, id) for id in ids]


def _logged(sql: Sql, values: Values, ids: Sequence[str]) -> dict[str, Owned]:
    owners = list(filter(checks.ID.fullmatch, {id.partition(".")[0] for id in ids}))
    events: list[object] = [row.decode() for row in log.firsts(sql, owners)]
    if streams := [event.entry for event in events if isinstance(event, StreamStarted)]:
        events += [s.kept for s, _ in Repository(sql).replay(streams) if isinstance(s, Stream)]
    wanted = set(ids)
    return {
        ref.id: values.owned(event, slot)
        for event in events
        if isinstance(event, ValueEvent)
        for slot, ref in enumerate(event.refs())
        if ref.id in wanted
    }


def _given(owned: Owned) -> Owned:
    return owned


def _expired(ref: Ref) -> NoReturn:
    raise ValueExpired(ref)
