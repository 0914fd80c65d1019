"""Checks the chain, the views and the values, beside live writers.

The log is replayed into a scratch database in short reads. One snapshot then takes the last few
events and compares the views, so that both sides stand at the same position.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice

from ebbstore import projections
from ebbstore.application.maintenance.problems import MAX_PROBLEMS, Problems
from ebbstore.application.maintenance.verify_contents import Contents
from ebbstore.application.progress import Progress
from ebbstore.application.values.reading import Values
from ebbstore.application.values.uploads import Uploads
from ebbstore.domain import errors
from ebbstore.domain.conversation_events import ConversationErased
from ebbstore.domain.entry import ValueEvent
from ebbstore.domain.records import Verification
from ebbstore.domain.refs import is_inline
from ebbstore.infrastructure.blobs import totals
from ebbstore.infrastructure.blobs.bucket.marker import NOT_ORIGINAL
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.database import tables
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.database.sqlite.scratch import Scratch, require_columns
from ebbstore.infrastructure.eventlog import chain, log, mapper
from ebbstore.projections.view import Row

_SEAL = re.compile(r"([0-9]{1,18}):([0-9a-f]{64})")


def verify(
    values: Values, uploads: Uploads | None, seal: str | None, progress: Progress
) -> Verification:
    match = _SEAL.fullmatch(seal.strip()) if isinstance(seal, str) else None
    if seal is not None and not match:
        raise errors.InvalidInput("That is not a seal. Give the `seal` of an earlier verification.")
    sealed = (int(match[1]), bytes.fromhex(match[2])) if match else (0, chain.GENESIS)
    keyring = values.transactions.database.keyring
    keyring.caches.clear()  # so that every page is read from the database
    with closing(Scratch(keyring)) as scratch:
        return _Verifier(values, uploads, scratch, sealed, progress).run()


class _Verifier:
    def __init__(
        self,
        values: Values,
        uploads: Uploads | None,
        scratch: Scratch,
        sealed: tuple[int, bytes],
        progress: Progress,
    ) -> None:
        self._transactions, self._uploads = values.transactions, uploads
        self._scratch = scratch
        self._sealed = sealed
        self._progress = progress
        self._problems = Problems()
        self._report = self._problems.report
        self._contents = Contents(values, scratch, self._problems, progress)
        self._position, self._link = 0, chain.GENESIS
        self._erased, self._stubs = 0, log.Stubs()

    def run(self) -> Verification:
        projections.recreate(self._scratch)
        try:
            self._progress("file", 0, 0)
            # Nothing read through a damaged b-tree could be trusted, or be sure to end.
            if damage := self._transactions.database.damage():
                raise errors.StoreCorrupt(f"the file is damaged: {'; '.join(damage)}")
            self._check_seal()
            total = 0
            with suppress(errors.StoreCorrupt):  # the replay says where
                total = self._transactions.read(log.last_position)
            while self._position < total and self._replay(*self._transactions.read(self._page)):
                self._progress("events", min(self._position, total), total)
            self._transactions.read(self._compare)
            self._progress("views", 1, 1)  # never inside the snapshot, which holds back the WAL
            self._transactions.read(require_columns)
            self._contents.check_values()
            self._contents.check_streams()
            self._check_bucket()
        except errors.StoreCorrupt as error:
            self._report("corrupt", str(error))
        return Verification(
            ok=not self._problems,
            problems=tuple(self._problems),
            seal=f"{self._position}:{self._link.hex()}",
            events=self._position,
            values=self._contents.values,
            expired=self._contents.expired,
            erased=self._erased,
            redacted=self._stubs.count,
        )

    def _page(self, sql: Connection) -> tuple[list[log.Checked], dict[int, str]]:
        return log.stored_page(sql, self._position)

    def _check_seal(self) -> None:
        position, link = self._sealed
        if position == self._position and link != self._link:
            self._report("seal", f"the log up to position {position} was rewritten", position)

    def _replay(self, page: list[log.Checked], faults: dict[int, str]) -> bool:
        """False at the end of the log."""
        # An event's own fault first, as it names the very position.
        for position, fault in (*((r.position, r.fault) for r in page if r.fault), *faults.items()):
            self._report("chain", fault, position)
        counts = Counter[int]()
        for row in page:
            self._position, self._link = row.position, row.link
            self._check_seal()
            if row.event and row.event.topic == ConversationErased.TOPIC:
                self._scratch.forget("events", row.token)
                del counts[row.token]
            counts[row.token] += bool(row.event)
            try:
                self._stubs.meet(row)
                self._apply(row)
            except (errors.StoreCorrupt, *mapper.UNREADABLE):
                if not self._problems:
                    detail = f"the event at position {row.position} cannot be replayed"
                    self._report("chain", detail, row.position)
        for token, count in counts.items():
            self._scratch.tally("events", token, count)
        return bool(page)

    def _apply(self, row: log.Checked) -> None:
        scratch = self._scratch
        if row.event is None:
            if not row.fault:
                self._erased += 1
                scratch.note("gone", row.token, row.position)
            return
        event = row.event.decode()
        projections.apply(scratch, row.position, event)
        if isinstance(event, ConversationErased):
            scratch.forget("gone", row.token)
        elif isinstance(event, ValueEvent):
            for slot, ref in enumerate(event.refs()):
                if not is_inline(ref.kind, ref.size):
                    scratch.note("ref", f"{event.entry} {slot}", ref.id)

    def _compare(self, sql: Connection) -> None:
        while self._replay(*self._page(sql)):
            pass
        if (sealed := self._sealed[0]) > self._position:
            detail = f"the log was cut short: it ends at {self._position}, the seal is at {sealed}"
            self._report("seal", detail, sealed)
        for position in self._scratch.notes("gone", MAX_PROBLEMS):
            self._report("chain", f"position {position} is gone, but was never erased", position)
        for position in self._stubs.unvouched[:MAX_PROBLEMS]:
            self._report("chain", f"position {position} was altered, by no redaction", position)
        extra = log.count(sql) - self._scratch.total("events")
        if chain.has_rows_before_the_start(sql) or (extra and not self._problems):
            self._report("chain", "the log's pages hold events that are outside the chain")
        views = [table for view in projections.VIEWS for table in view.tables.items()]
        for view in projections.VIEWS:
            for table, key in view.tables.items():
                self._compare_table(sql, table, key, view.compared.get(table))
        if all(sql.has_table(table) for table, _ in views):
            self._check_orphans(sql)

    def _compare_table(
        self, sql: Connection, table: str, key: tuple[str, ...], part: str | None
    ) -> None:
        if not sql.has_table(table):
            self._report("view", f"the view {table} is missing")
            return
        expected, found = (
            itertools.chain.from_iterable(tables.pages(side, f"({part}) p" if part else table, key))
            for side in (self._scratch, sql)
        )
        try:
            for what, row in _differences(expected, found, len(key)):
                named = dict(zip(key, row, strict=False))
                where = ", ".join(f"{k} {v}" for k, v in named.items() if isinstance(v, int))
                self._report(
                    "view", f"in {table}, the row of {where} {what}", named.get("position")
                )
        except TypeError:
            self._report("view", f"the view {table} has keys of the wrong type")

    def _check_orphans(self, sql: Connection) -> None:
        if not totals.is_usage_right(sql):
            self._report("view", "the totals in usage differ from the blobs")
        for detail, query in (totals.ORPHANS | segments.ORPHANS).items():
            for name in tables.first_values(sql, query, MAX_PROBLEMS):
                self._report("orphan", detail.format(name))

    def _check_bucket(self) -> None:
        uploads = self._uploads
        if not (uploads and uploads.objects.marker.is_expected()):
            return
        self._progress("bucket", 0, 0)
        # To a copy, all that the original has uploaded since would look stray.
        if uploads.objects.marker.is_original():
            for key in islice(uploads.objects.strays(), MAX_PROBLEMS):
                self._report("stray", f"the database knows nothing of the bucket's object {key}")
        elif uploads.has_garbage():
            self._report("copy", f"expired or erased objects remain. {NOT_ORIGINAL}")


def _differences(
    expected: Iterator[Row], found: Iterator[Row], width: int
) -> Iterator[tuple[str, Row]]:
    """Merge two runs of rows that are sorted by their first `width` columns."""
    ours, theirs = next(expected, None), next(found, None)
    while ours or theirs:
        if ours and (not theirs or ours[:width] < theirs[:width]):
            yield "is missing", ours
            ours = next(expected, None)
        elif theirs and (not ours or theirs[:width] < ours[:width]):
            yield "is not in the log", theirs
            theirs = next(found, None)
        else:
            if ours and ours != theirs:
                yield "differs from the log", ours
            ours, theirs = next(expected, None), next(found, None)
