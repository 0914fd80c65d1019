"""An import reads and checks its whole file first, and only then writes what is new."""

import os
import pickle
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

from ebbstore.api.store import Store
from ebbstore.domain import checks
from ebbstore.domain.errors import EbbstoreError, Erased, InvalidInput, NotFound, StorageError
from ebbstore.domain.text import compact_json, least_json_size
from ebbstore.importers import earlier, session_database
from ebbstore.importers.json_records import JsonRecords
from ebbstore.importers.source import Piece, Reading
from ebbstore.importers.transcripts import Transcript
from ebbstore.infrastructure.rebuild import Progress, silent

_BATCH_ENTRIES = 256
_BATCH_BYTES = 4 * 2**20


@dataclass(frozen=True)
class ImportReport:
    """`messages` and `outputs` count what was new. `skipped` maps a reason to a count."""

    conversations: tuple[str, ...]
    messages: int
    outputs: int
    already: int
    skipped: dict[str, int]


def import_file(
    store: Store,
    path: str | os.PathLike[str],
    *,
    conversation: str | None = None,
    progress: Progress = silent,
) -> ImportReport:
    """Add what is new in a transcript to `conversation`, by default the file's stem.

    Each session of a `SQLiteSession` database goes to `<conversation>/<session id>`, or, if
    `conversation` holds `{session}`, to that name with the id in its place.
    """
    if not isinstance(store, Store):
        raise checks.wrong_type("store", "a Store", store)
    file = Path(checks.path(path, "path"))
    name = checks.optional_name(conversation, "conversation") or file.stem
    # The new entries wait here, so the file is parsed once and may grow, or be a pipe.
    with SpooledTemporaryFile(_BATCH_BYTES) as spool:
        run = _Import(store, spool, progress)
        try:
            run.read(file, name)
            run.write()
        except (EbbstoreError, OSError) as error:
            raise run.failure(file, error) from error
    return run.report()


class _Import:
    def __init__(self, store: Store, spool: IO[bytes], progress: Progress) -> None:
        self._store = store
        self._spool = spool
        self._progress = progress
        self._reading = Reading()
        self._new: dict[str, int] = {}
        self._outputs: Counter[bool] = Counter()
        self._already = self._done = self._total = 0
        self._has_sessions = False

    def read(self, file: Path, name: str) -> None:
        with closing(self._pieces(file, name)) as pieces:
            for conversation, group in groupby(pieces, itemgetter(0)):
                stored = earlier.Earlier(self._store, conversation)
                self._new[conversation] = 0
                for number, (_, piece) in enumerate(group, 1):
                    _check(piece)
                    if stored.holds(number, piece):
                        self._already += 1
                    else:
                        pickle.dump((self._reading.place, number, piece), self._spool)
                        self._new[conversation] += 1

    def write(self) -> None:
        self._spool.seek(0)
        self._total = sum(self._new.values())
        for conversation, count in list(self._new.items()):
            end = self._done + count
            try:
                while self._done < end:
                    self._write_batch(conversation, min(end, self._done + _BATCH_ENTRIES))
                    self._progress("writing", self._done, self._total)
            except Erased:
                # One erased chat must neither come back nor keep the others out.
                if not self._has_sessions:
                    raise
                while self._done < end:
                    self._take()
                self._reading.skip("session whose conversation was erased")
                del self._new[conversation]

    def report(self) -> ImportReport:
        return ImportReport(
            conversations=tuple(self._new),
            messages=self._outputs[False],
            outputs=self._outputs[True],
            already=self._already,
            skipped=dict(sorted(self._reading.skipped.items())),
        )

    def failure(self, file: Path, error: EbbstoreError | OSError) -> EbbstoreError:
        shown = str(file) if str(file).isprintable() else repr(str(file))
        where = ", ".join(filter(None, (shown, self._reading.place)))
        outcome = "Nothing was imported from this file."
        if written := self._outputs.total():
            outcome = (
                f"The first {written} of its {self._total} new entries were imported; "
                "importing it again adds the rest."
            )
        if isinstance(error, EbbstoreError):
            return type(error)(f"{where}: {' '.join(str(error).splitlines())} {outcome}")
        kinds = {FileNotFoundError: NotFound, IsADirectoryError: InvalidInput}
        kind: type[EbbstoreError] = kinds.get(type(error), StorageError)
        return kind(f"{where}: {error.strerror or error}. {outcome}")

    def _pieces(self, file: Path, name: str) -> Generator[tuple[str, Piece], None, None]:
        reading, progress = self._reading, self._progress
        if file.is_file() and session_database.is_database(file):
            self._has_sessions = True
            pattern = name if "{session}" in name else name + "/{session}"
            rows = session_database.pieces(file, reading, lambda done: progress("reading", done, 0))
            yield from ((pattern.replace("{session}", id), piece) for id, piece in rows)
            return
        with file.open("rb") as opened:
            size = os.fstat(opened.fileno()).st_size
            records = JsonRecords(
                opened, reading, lambda done: progress("reading", done, size and max(size, done))
            )
            yield from ((name, piece) for piece in Transcript(reading).pieces(records))

    def _write_batch(self, conversation: str, end: int) -> None:
        store, full = self._store, self._spool.tell() + _BATCH_BYTES
        outputs: Counter[bool] = Counter()
        with store.batch():
            while self._done < end and self._spool.tell() < full:
                key, piece = self._take()
                name, value, at, meta = piece.name, piece.value, piece.at, piece.meta
                if piece.is_output:
                    store.outputs.record(conversation, value, tool=name, key=key, at=at, meta=meta)
                else:
                    store.messages.append(conversation, name, value, key=key, at=at, meta=meta)
                outputs[piece.is_output] += 1
        self._outputs += outputs

    def _take(self) -> tuple[str, Piece]:
        self._reading.place, number, piece = pickle.load(self._spool)
        self._done += 1
        return earlier.key(number), piece


def _check(piece: Piece) -> None:
    """Raise now what the store would raise halfway through the writing."""
    checks.meta(piece.meta)
    if piece.at:
        checks.moment(piece.at, "The time")
    if isinstance(piece.value, dict | list):
        least_json_size(piece.value)
        compact_json(piece.value)
