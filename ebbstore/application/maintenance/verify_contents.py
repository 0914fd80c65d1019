"""Reads back every value and chunk that the replayed log says a store has."""

from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from hashlib import sha256

from ebbstore.application.maintenance.problems import Problems
from ebbstore.application.progress import Progress
from ebbstore.application.streams import chunk_pages
from ebbstore.application.values.reading import Owned, Values
from ebbstore.domain import errors
from ebbstore.domain.records import StreamExpired
from ebbstore.domain.refs import ValueExpired
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.infrastructure.blobs import parts
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.database import tables
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.database.sqlite.scratch import Scratch
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections import stream_retention
from ebbstore.projections.view import Row

_STREAMS = 128
# Bytes past their deadline must be sound until an event says that they expired.
_LONG_AGO = datetime.min.replace(tzinfo=UTC)


class Contents:
    def __init__(
        self, values: Values, scratch: Scratch, problems: Problems, progress: Progress
    ) -> None:
        self.values = self.expired = 0
        self._source, self._transactions = values.as_of(_LONG_AGO), values.transactions
        self._scratch, self._progress = scratch, progress
        self._problems, self._report = problems, problems.report

    def check_values(self) -> None:
        scratch, done = self._scratch, 0
        total = tables.count(scratch, "value_retention")
        for page in tables.pages(scratch, "value_retention", ("position", "slot")):
            firsts = self._first_owners(page)
            ahead = self._source.each(list(firsts.values()))
            for position, slot, _, fingerprint, *_, expired in page:
                if expired:
                    self.expired += 1
                elif scratch.noted("sound", fingerprint):
                    self.values += 1
                else:
                    id = self._ref_id(position, slot)
                    is_first = firsts[fingerprint] == id
                    found = next(ahead) if is_first else self._source.page([id])[0]
                    if self._check_value(position, id, found):
                        self.values += 1
                        scratch.note("sound", fingerprint)
                self._progress("values", done := done + 1, total)

    def _first_owners(self, page: list[Row]) -> dict[bytes, str]:
        """By fingerprint, one ref of each value that is still to check."""
        firsts: dict[bytes, str] = {}
        for position, slot, _, fingerprint, *_, expired in page:
            if not (expired or fingerprint in firsts or self._scratch.noted("sound", fingerprint)):
                firsts[fingerprint] = self._ref_id(position, slot)
        return firsts

    def _ref_id(self, position: int, slot: int) -> str:
        return self._scratch.noted("ref", f"{position} {slot}") or ""

    def _check_value(self, position: int, id: str, owned: Owned | errors.EbbstoreError) -> bool:
        try:
            if isinstance(owned, errors.EbbstoreError):
                raise owned
            digest = sha256()
            for piece in owned.pieces():
                digest.update(piece)
            if digest.hexdigest() == owned.ref.sha256:
                return True
            self._report("corrupt", f"value {id} does not match its SHA-256", position, id)
        except ValueExpired:
            self.expired += 1
        except errors.ValueMissing:
            self._report("missing", f"the bytes of value {id} are missing", position, id)
        except errors.ValueCorrupt:
            self._report("corrupt", f"value {id} fails its checksum", position, id)
        except errors.NotFound:
            pass  # erased since the snapshot
        except errors.StoreCorrupt as error:
            self._unreadable(error, position, id)
        return False

    def _unreadable(self, error: Exception, position: int, ref: str | None = None) -> None:
        self._report("view" if self._problems else "corrupt", str(error), position, ref)

    def check_streams(self) -> None:
        for page in tables.pages(self._scratch, "stream_retention", ("position",), _STREAMS):
            positions = [position for position, *_ in page]
            for position in sorted(set(positions) - self._whole_streams(positions)):
                try:
                    self._read_chunks(position)
                except errors.ValueCorrupt as error:
                    missing = isinstance(error, errors.ValueMissing)
                    if not (missing and self._has_expired_chunks(position)):
                        self._report("missing" if missing else "corrupt", str(error), position)
                except (errors.NotFound, errors.Erased, StreamExpired):
                    pass  # gone since the snapshot
                except errors.StoreCorrupt as error:
                    self._unreadable(error, position)

    def _whole_streams(self, positions: list[int]) -> set[int]:
        """Short ones are read together. The rest, and any in doubt, are then read one by one."""
        read, found = self._transactions.read, set[int]()
        with suppress(errors.StoreCorrupt, errors.ValueCorrupt):
            sizes = read(partial(segments.sizes, entries=positions))
            for group in parts.groups(sizes, sizes.__getitem__):
                found |= read(partial(_whole_streams, positions=group))
        return found

    def _has_expired_chunks(self, position: int) -> bool:
        """On a full disk, the tick deletes such chunks in steps before it records their expiry."""
        return stream_retention.is_expired(self._scratch, position, self._transactions.now())

    def _read_chunks(self, position: int) -> None:
        first = self._transactions.read(lambda sql: log.at(sql, position))
        started = first.decode() if first else None
        if not isinstance(started, StreamStarted):
            return
        seq, stored = 0, None
        while stored is None or seq < stored:
            page = self._transactions.read(
                partial(chunk_pages.page, started=started, seq=seq, now=_LONG_AGO)
            )
            seq, stored = seq + len(page.chunks), stored or page.progress.stored


def _whole_streams(sql: Connection, positions: list[int]) -> set[int]:
    events = (row.decode() for row in log.histories(sql, positions, max(positions)))
    started = [event for event in events if isinstance(event, StreamStarted)]
    stored, counted = segments.whole(sql, started), segments.extents(sql, positions)
    return {at for at, (_, count) in counted.items() if at in stored and len(stored[at]) == count}
