"""Finds a text in conversations, by a scan of their pages. No index outlives an erasure.

A first pass keeps the events whose bytes may have it. Those are then read, newest first.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import chain

from ebbstore.application.reading import reader
from ebbstore.application.reading.reader import Reader
from ebbstore.domain import frameworks
from ebbstore.domain.entry import ValueEvent
from ebbstore.domain.errors import NotFound
from ebbstore.domain.event import topics_of
from ebbstore.domain.output import OutputRecorded
from ebbstore.domain.records import ANSWER, Entry, Hit
from ebbstore.domain.text import to_bytes
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log, mapper, pages
from ebbstore.projections import conversation_pages, entry_rows
from ebbstore.projections.view import slices

_CONTEXT = 80  # characters on each side of a hit
_CONVERSATIONS, _PAGES, _ENTRIES = 256, 512, 128  # in one read
_BUDGET = 16 * 2**20
_PLAIN = re.compile(r"[ !#-\[\]-~]+")  # what JSON spells as it is, and bytes can fold
_IN_A_SIDECAR = b'"truncated":true'
_CARRYING = {topic.encode() for topic in topics_of(ValueEvent)}
_OUTPUT = f" 1 {OutputRecorded.TOPIC}\n".encode()
_ID = 32  # characters, with which an event begins


class Search:
    def __init__(self, source: Reader, text: str, outputs: bool) -> None:
        self._source, self._read, self._outputs = source, source.values.transactions.read, outputs
        self._pattern = re.compile(re.escape(text), re.IGNORECASE)
        self._part: bytes = max(_PLAIN.findall(text), key=len, default="").lower().encode()

    def hits(self, owner: str | None, name: str | None, before: int, limit: int) -> list[Hit]:
        candidates, last = list[tuple[int, int]](), 0
        listed = partial(conversation_pages.tokens, owner=owner, name=name, limit=_CONVERSATIONS)
        while tokens := self._read(partial(listed, after=last)):
            candidates += self._read(partial(self._scan, tokens=tokens, before=before))
            last = tokens[-1]
        found: list[Hit] = []
        for some in slices(sorted(candidates, reverse=True), _ENTRIES):
            if len(found) < limit:
                found += self._confirmed(some)
        return found[:limit]

    def _scan(self, sql: Connection, tokens: list[int], before: int) -> list[tuple[int, int]]:
        """Positions, with their tokens."""
        found, part, outputs = list[tuple[int, int]](), self._part, self._outputs
        spans = [(token, token, before) for token in tokens if token < before]
        for headers in slices(pages.scan(sql, spans, lazy=True), _PAGES):
            for header, page in zip(headers, pages.load(sql, headers), strict=True):
                if not page:
                    raise mapper.unreadable(f"The page up to position {header[1]}")
                found += [
                    (position, header[0])
                    for position, event in page.items()
                    if (outputs or not event.startswith(_OUTPUT, _ID))
                    and (part in event.lower() or _IN_A_SIDECAR in event)
                    and position < before
                    and event[: event.index(10)].rpartition(b" ")[2] in _CARRYING
                ]
        return found

    def _confirmed(self, candidates: list[tuple[int, int]]) -> Iterator[Hit]:
        places: dict[int, tuple[str, int]] = {}  # by entry, its conversation and its event
        copies: set[str] = set()

        def select(sql: Connection, now: datetime) -> list[Entry]:
            by_token, rows, names = defaultdict[int, list[int]](list), [], {}
            for position, token in reversed(candidates):
                by_token[token].append(position)
            spans = [span for each in by_token.items() for span in pages.spans_of(*each)]
            events = log.events_in(sql, spans)
            for token, positions in by_token.items():
                told = {at: mapper.summary(events[at]) for at in positions if at in events}
                for position, each in told.items():
                    names[token], places[each.entry] = (
                        each.conversation,
                        (each.conversation, position),
                    )
                rows += entry_rows.at(sql, now, token, [each.entry for each in told.values()])
            shown = reader.fold(sql, now, names, [row for row in rows if not row[3]])
            shown = [entry for entry in shown if _is_searched(entry)]
            copies.update(entry.id for entry in shown if _is_copy(sql, entry))
            return shown

        entries = self._source.read(select, lambda entry: entry.id not in copies, _BUDGET)
        for entry in sorted(entries, key=lambda entry: -places[entry.position][1]):
            name, position = places[entry.position]
            value = None if entry.id in copies else entry.value
            if value is None and entry.id not in copies:  # it did not fit
                with suppress(NotFound):  # it was erased meanwhile
                    value = self._source.fetch(name, [entry.id], None)[0].value
            if excerpt := self._excerpt(entry, value):
                yield Hit(name, entry, excerpt, position)

    def _excerpt(self, entry: Entry, value: object) -> str | None:
        is_message = entry.kind == "message" and frameworks.note_of(entry.meta) is not None
        said = frameworks.strings(value, only_words=is_message)
        for text in chain(said, frameworks.arguments(entry.meta)):
            if self._part not in to_bytes(text).lower():
                continue  # far quicker than the pattern
            if match := self._pattern.search(text):
                start, end = max(match.start() - _CONTEXT, 0), match.end() + _CONTEXT
                return "…" * bool(start) + text[start:end] + "…" * (end < len(text))
        return None


def _is_searched(entry: Entry) -> bool:
    if entry.expired or entry.redacted or not entry.ref or entry.ref.kind == "bytes":
        return False
    return not frameworks.is_bookkeeping(entry.role, entry.meta)


def _is_copy(sql: Connection, entry: Entry) -> bool:
    """The words of a question or of a streamed answer are left to the entry that it repeats."""
    if entry.repeats == ANSWER and entry.submission:
        return bool(Repository(sql).entry(entry.submission, "submission").stream_id)
    return entry.repeats not in (None, ANSWER)
