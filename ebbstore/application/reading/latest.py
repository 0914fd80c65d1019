"""The last entries of many conversations, in one read."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from ebbstore.application.reading import reader
from ebbstore.application.reading.history_cache import Load
from ebbstore.application.values import deadlines
from ebbstore.application.values.reading import Values
from ebbstore.domain.errors import NotFound
from ebbstore.domain.records import Entry
from ebbstore.infrastructure.eventlog import log
from ebbstore.infrastructure.threads.pool import Pool
from ebbstore.projections import timeline_page
from ebbstore.projections.view import Sql, salted, slices

_PER_QUERY = 4096


def read(
    values: Values, pool: Pool, names: Sequence[str], limit: int, load: Load
) -> list[list[Entry]]:
    def look(sql: Sql) -> tuple[list[str], Callable[[], list[Entry]]]:
        now, hashed = values.now(), {salted(sql, name): name for name in set(names)}
        owners: list[str] = []
        entries: list[Entry] = []
        for hashes in slices(list(hashed), _PER_QUERY):
            rows, events, pointer = log.pointed_at(sql, timeline_page.latest(hashes, now, limit))
            for pointed in zip(rows, *events, strict=True):
                owners.append(hashed[pointed[0][0]])
                entries += reader.entries_in(sql, owners[-1], [pointed], pointer)
        for some in slices(entries, _PER_QUERY):
            deadlines.confirm_page(sql, some, now)
        return owners, reader.loading(sql, values, pool, entries, wanted=load)

    found = defaultdict(list)
    owners, loaded = values.transactions.read(look)
    try:
        entries = loaded()
    except NotFound:  # one was erased meanwhile
        owners, loaded = values.transactions.read(look)
        entries = loaded()
    for name, entry in sorted(zip(owners, entries, strict=True), key=lambda pair: pair[1].position):
        found[name].append(entry)
    return [found[name] for name in names]
