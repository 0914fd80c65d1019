"""Compares a file with what its conversation already holds."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from ebbstore import Conflict, LogEntry, Meta, Ref, Store
from ebbstore.importers.parsing import Era, ParsedEntry, ParseState
from ebbstore.toolkit.entries import no_sidecars

_id_of = attrgetter("id")
_LEFT_OUT = "entry that an import by 0.1.0 left out"


class Unwritten(NamedTuple):
    place: str
    key: str
    entry: ParsedEntry


def _key(number: int) -> str:
    """By place, as content and ids repeat. Two imports at once collide on it, and cannot mix."""
    return f"import:{number}:2"


def _old_key(number: int) -> str:
    """Marks an entry that 0.1.0 wrote, which read some records in another way."""
    return f"import:{number}"


class ExistingEntries:
    """A file may add to a conversation only if all that is there is the file's own beginning."""

    def __init__(self, store: Store, conversation: str, state: ParseState) -> None:
        self._store, self._conversation = store, conversation
        self._state = state
        # The log, not the timeline, so that a retracted entry is not taken for a new one.
        # Only the event that adds an entry has the field `key`.
        self._events = (event for event in store.audit.replay(conversation) if "key" in event.data)
        self.count = 0
        self.ids_by_turn: defaultdict[int, list[str]] = defaultdict(list)

    def new(self, entries: Iterable[ParsedEntry]) -> Iterator[Unwritten]:
        """The entries that follow those that are stored."""
        event, number, after_old = next(self._events, None), 1, False
        waiting: list[tuple[str, ParsedEntry]] = []
        for entry in entries:
            key = event.data["key"] if event else None
            is_old = key == _old_key(number)
            if is_old and entry.era is Era.NEW:
                self._state.skip(_LEFT_OUT)
            elif not is_old and entry.era is Era.OLD:
                continue
            elif after_old and entry.era is Era.NEW and key != _key(number) + entry.version:
                # It may have been in the file that 0.1.0 read, so it waits for proof of growth.
                waiting.append((self._state.place, entry))
            elif event:
                self._match(event, number, entry)
                event, number, after_old = next(self._events, None), number + 1, is_old
            else:
                for place, each in (*waiting, (self._state.place, entry)):
                    yield Unwritten(place, _key(number) + each.version, each)
                    number += 1
                waiting, after_old = [], False
        for _ in waiting:
            self._state.skip(_LEFT_OUT)

    @cached_property
    def _shown(self) -> set[str]:
        """An export that hides one of these has been edited since, and cannot be added to them."""
        return set(self._store.conversations.map(self._conversation, _id_of, load=no_sidecars))

    def _match(self, event: LogEntry, number: int, entry: ParsedEntry) -> None:
        key, slash, version = (event.data["key"] or "").partition("/")
        if key not in (_key(number), _old_key(number)):
            raise self._conflict("holds entries that no import wrote")
        if key == _key(number):
            same = slash + version == entry.version and _same(event, entry, exact=True)
        else:
            same = any(_same(event, each, exact=False) for each in (entry.former, entry) if each)
        if not same or (entry.past and entry.past.hidden and event.data["id"] in self._shown):
            raise self._conflict("was imported from another file, or this one has changed here")
        self.count += 1
        if entry.turn is not None:
            self.ids_by_turn[entry.turn].append(event.data["id"])

    def _conflict(self, cause: str) -> Conflict:
        return Conflict(
            f"Conversation {self._conversation!r} {cause}. Import this file under another name."
        )


def _same(event: LogEntry, entry: ParsedEntry, *, exact: bool) -> bool:
    data = event.data
    stored, meta = _lasting(data["meta"]), _lasting(entry.meta)
    if not exact and "is_error" not in stored:
        meta.pop("is_error", None)  # 0.1.0 knew fewer signs of failure
    # The file that holds a saved result can come and go while the log stays the same.
    saved = "saved_as" in meta
    return (
        data.get("tool" if entry.is_output else "role", "") == entry.name
        and (saved or "ref" not in data or _is_of(data["ref"], entry.value))
        and json.dumps(stored) == json.dumps(meta)  # as text, for NaN's sake
        and entry.at in (None, datetime.fromisoformat(data["at"]))
    )


def _is_of(ref: Any, value: Any) -> bool:
    if isinstance(value, Ref):  # it has expired
        return bool(ref["sha256"] == value.sha256)
    return Ref(**ref | {"expires_at": None}).matches(value)


def _lasting(meta: Meta | None) -> Meta:
    return {name: value for name, value in (meta or {}).items() if name != "preview_only"}
