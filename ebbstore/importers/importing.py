"""An import reads and checks its whole file first, and only then writes what is new."""

import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

from ebbstore import (
    Attachment,
    Conflict,
    EbbstoreError,
    Erased,
    InvalidInput,
    NewEntry,
    NotFound,
    Progress,
    StorageError,
    Store,
)
from ebbstore.importers import exports, session_database, transcripts
from ebbstore.importers.existing import ExistingEntries, Unwritten
from ebbstore.importers.json_records import JsonRecords
from ebbstore.importers.parsing import ParsedEntry, ParseState, Record, Rewind, Spilled
from ebbstore.toolkit import (
    check_flag,
    check_json,
    check_meta,
    check_name,
    check_path,
    check_time,
    wrong_type,
)
from ebbstore.toolkit.entries import add_past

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
    retracted: int = 0
    damaged_lines: tuple[int, ...] = ()


def import_file(
    store: Store,
    path: str | os.PathLike[str],
    *,
    conversation: str | None = None,
    skip_damaged: bool = False,
    progress: Progress = lambda stage, done, total: None,
) -> ImportReport:
    """Add what is new in a transcript to `conversation`, by default the file's stem.

    Each session of a `SQLiteSession` database goes to `<conversation>/<session id>`, or, if
    `conversation` holds `{session}`, to that name with the id in its place.
    The conversations of an export keep their ids unless `conversation` is given.
    `skip_damaged` passes over the lines of JSON Lines that are not JSON, and reports them.

    A JSON file holds one conversation, in UTF-8 or UTF-16. An unfinished last line is skipped, and
    a later import adds it. If a grown log returns to a turn that an earlier import retracted,
    `restore` that yourself. The keys of imported entries begin with `import:`.
    """
    if not isinstance(store, Store):
        raise wrong_type("store", "a Store", store)
    if not callable(progress):
        raise wrong_type("progress", "a function", progress)
    check_flag(skip_damaged, "skip_damaged")
    file = Path(check_path(path, "path"))
    name = None if conversation is None else check_name(conversation, "conversation")
    # The new entries wait here, so the file is parsed once and may grow, or be a pipe.
    with SpooledTemporaryFile(_BATCH_BYTES) as spool, SpooledTemporaryFile(1) as spill:
        run = _Import(store, spool, spill, progress)
        try:
            run.read(file, name, skip_damaged)
            run.write()
        except (EbbstoreError, OSError) as error:
            raise run.failure(file, error) from error
    return run.report()


class _Import:
    def __init__(
        self, store: Store, spool: IO[bytes], spill: IO[bytes], progress: Progress
    ) -> None:
        self._store = store
        self._spool, self._spill = spool, spill
        self._progress = progress
        self._state = ParseState()
        self._new: dict[str, int] = {}
        self._details: dict[str, Record] = {}
        self._outputs: Counter[bool] = Counter()
        self._already = self._done = self._total = 0
        self._has_sessions = False
        # The ids in each turn, for rewinds. A file that has turns holds one conversation.
        self._stored: dict[int, list[str]] = {}
        self._written: defaultdict[int, list[str]] = defaultdict(list)
        self._retracted: set[str] = set()

    def read(self, file: Path, name: str | None, skip_damaged: bool) -> None:
        with closing(self._entries(file, name, skip_damaged)) as entries:
            for conversation, group in groupby(entries, itemgetter(0)):
                stored = ExistingEntries(self._store, conversation, self._state)
                self._new[conversation] = 0
                for new in stored.new(_checked(entry) for _, entry in group if entry):
                    pickle.dump(new, self._spool)
                    self._new[conversation] += 1
                self._already += stored.count
                self._stored = stored.ids_by_turn
                self._plan_details(conversation, is_first=not stored.count)

    def _plan_details(self, conversation: str, *, is_first: bool) -> None:
        """What the store already says of a conversation stands."""
        if not (given := self._state.details.get(conversation)):
            return
        found = self._store.conversations.get(conversation)
        if found and found.owner not in (None, given["owner"]):
            raise Conflict(
                f"Conversation {conversation!r} has another owner. Import under another name."
            )
        if is_first:
            unset = {k: v for k, v in given.items() if getattr(found, k, None) is None}
            self._details[conversation] = unset

    def write(self) -> None:
        self._spool.seek(0)
        self._total = sum(self._new.values())
        for conversation, count in list(self._new.items()):
            end = self._done + count
            try:
                # First, so that no crash leaves entries which erasing their owner would miss.
                if conversation in self._details:
                    self._store.conversations.update(conversation, **self._details[conversation])
                    if conversation in self._state.never_erased:
                        self._store.conversations.retain(conversation, None)
                    if conversation in self._state.paused:
                        self._store.conversations.pause(conversation)
                while self._done < end:
                    self._write_batch(conversation, min(end, self._done + _BATCH_ENTRIES))
                    self._progress("writing", self._done, self._total)
            except Erased:
                # One erased chat must neither come back nor keep the others out.
                if not self._has_sessions:
                    raise
                while self._done < end:
                    self._take()
                self._state.skip("session whose conversation was erased")
                del self._new[conversation]

    def report(self) -> ImportReport:
        return ImportReport(
            conversations=tuple(self._new),
            messages=self._outputs[False],
            outputs=self._outputs[True],
            already=self._already,
            skipped=dict(sorted(self._state.skipped.items())),
            retracted=len(self._retracted),
            damaged_lines=tuple(self._state.damaged_lines),
        )

    def failure(self, file: Path, error: EbbstoreError | OSError) -> EbbstoreError:
        shown = str(file) if str(file).isprintable() else repr(str(file))
        where = ", ".join(filter(None, (shown, self._state.place)))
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

    def _entries(
        self, file: Path, given: str | None, skip_damaged: bool
    ) -> Generator[tuple[str, ParsedEntry | None], None, None]:
        state, progress = self._state, self._progress
        name = given or file.stem
        pattern = name if "{session}" in name else name + "/{session}"
        if file.is_file() and session_database.is_database(file):
            self._has_sessions = True
            rows = session_database.entries(file, state, lambda done: progress("reading", done, 0))
            yield from ((pattern.replace("{session}", id), entry) for id, entry in rows)
            return
        with file.open("rb") as opened:
            size = os.fstat(opened.fileno()).st_size
            records = JsonRecords(
                opened,
                state,
                lambda done: progress("reading", done, size and max(size, done)),
                skip_damaged,
            )
            first = list(islice(rest := iter(records), 1))
            again = chain(first, rest)
            if any(map(exports.is_header, first)):
                export = exports.Export(again, state, self._spill)
                self._has_sessions = export.has_many
                named = pattern if export.has_many else name
                yield from export.entries(
                    named if given else "{session}", self._store.conversations.of_thread
                )
            else:
                yield from ((name, entry) for entry in transcripts.entries(again, file, state))

    def _write_batch(self, conversation: str, end: int) -> None:
        full, run = self._spool.tell() + _BATCH_BYTES, list[tuple[str, ParsedEntry]]()
        while self._done < end and self._spool.tell() < full:
            key, entry = self._take()
            if entry.rewind:  # it needs the ids of those before it
                self._append(conversation, run)
                run = []
            run.append((key, entry))
            values = entry.value, *(entry.past.attachments if entry.past else ())
            if any(isinstance(v, Attachment) and isinstance(v.data, Spilled) for v in values):
                break  # it fills a batch, and took no room in the spool
        self._append(conversation, run)

    def _append(self, conversation: str, run: list[tuple[str, ParsedEntry]]) -> None:
        """A rewind commits with its entry, so it happens once, and a later `restore` stands."""
        if not run or run[0][1].past:
            self._add_past(conversation, run)
            return
        retracts, restores = run[0][1].rewind or Rewind(())
        left = _ids(self._stored, retracts) + _ids(self._written, retracts)
        # Not those of an earlier import, which the app may have retracted for its own reasons.
        resumed = _ids(self._written, restores)
        new = [_new(key, entry) for key, entry in run]
        appended = self._store.conversations.append(
            conversation, new, retract=left, restore=resumed
        )
        self._retracted.update(left)
        self._retracted.difference_update(resumed)
        for written, (_, entry) in zip(appended.entries, run, strict=True):
            self._outputs[entry.is_output] += 1
            if entry.turn is not None:
                self._written[entry.turn].append(written.id)

    def _add_past(self, conversation: str, run: list[tuple[str, ParsedEntry]]) -> None:
        answers = self._state.answers
        new = [
            replace(past, key=key, is_answer=answers.get(past.submission or "") == past.id)
            for key, entry in run
            if (past := entry.past)
        ]
        if new:
            add_past(self._store, conversation, new)
        self._retracted.update(past.id for past in new if past.hidden)
        self._outputs.update(entry.is_output for _, entry in run)

    def _take(self) -> tuple[str, ParsedEntry]:
        new: Unwritten = pickle.load(self._spool)
        self._state.place = new.place
        self._done += 1
        return new.key, new.entry


def _new(key: str, entry: ParsedEntry) -> NewEntry:
    role, tool = (None, entry.name) if entry.is_output else (entry.name, None)
    return NewEntry(entry.value, role, tool, entry.meta, key, entry.at)


def _ids(by_turn: dict[int, list[str]], turns: Iterable[int]) -> list[str]:
    return [id for turn in turns for id in by_turn.get(turn, ())]


def _checked(entry: ParsedEntry) -> ParsedEntry:
    """Raise now what the store would raise halfway through the writing."""
    check_meta(entry.meta)
    if entry.at:
        check_time(entry.at, "The time")
    if isinstance(entry.value, dict | list):
        check_json(entry.value)
    return entry
