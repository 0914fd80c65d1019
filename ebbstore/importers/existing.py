"""Compares a file with what its conversation already holds."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from ebbstore import Conflict, LogEntry, Meta, Ref, Store
from ebbstore.importers.parsing import Era, ParsedEntry, ParseState

_LEFT_OUT = "entry that an import by 0.1.0 left out"


class NewEntry(NamedTuple):
    place: str
    key: str
    entry: ParsedEntry


def _key(number: int) -> str:
    """By place, as content and ids repeat. Two imports at once collide on it, and cannot mix."""
    return f"import:{number}:2"


def _false_rewind_key(number: int) -> str:
    """Marks an entry that 0.2.0 did not write, so that a retraction after it is the app's."""
    return f"import:{number}:3"


def _keys(number: int) -> tuple[str, str]:
    return _key(number), _false_rewind_key(number)


def _old_key(number: int) -> str:
    """Marks an entry that 0.1.0 wrote, which read some records in another way."""
    return f"import:{number}"


class ExistingEntries:
    """A file may add to a conversation only if all that is there is the file's own beginning."""

    def __init__(self, store: Store, conversation: str, state: ParseState) -> None:
        self._conversation = conversation
        self._state = state
        # The log, not the timeline, so that a retracted entry is not taken for a new one.
        self._events = self._entry_events(store.audit.replay(conversation))
        self.count = 0
        self._ids: defaultdict[int, list[str]] = defaultdict(list)
        self._rewound: set[int] = set()
        self._hidden: dict[str, bool] = {}  # by id, whether an import retracted it
        self._import_retracts = False  # after the entry that was matched last

    def new(self, entries: Iterable[ParsedEntry]) -> Iterator[NewEntry]:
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
            elif after_old and entry.era is Era.NEW and key not in _keys(number):
                # It may have been in the file that 0.1.0 read, so it waits for proof of growth.
                waiting.append((self._state.place, entry))
            elif event:
                self._match(event, number, entry)
                event, number, after_old = next(self._events, None), number + 1, is_old
            else:
                for place, each in (*waiting, (self._state.place, entry)):
                    key_of = _false_rewind_key if each.false_rewind else _key
                    yield NewEntry(place, key_of(number), each)
                    number += 1
                waiting, after_old = [], False
        for _ in waiting:
            self._state.skip(_LEFT_OUT)
        rest = chain([event] if event else [], self._events)
        if self._hidden and any(str(each.data["key"]).startswith("import:") for each in rest):
            self._rewound.update(self._ids)  # a shorter copy cannot tell what was rewound later

    def ids_by_turn(self) -> dict[int, list[str]]:
        """The entries that an import may hide or show: all but those that the app retracted."""
        return {
            turn: [id for id in ids if self._hidden.get(id, True)]
            for turn, ids in self._ids.items()
        }

    def wrongly_hidden(self) -> list[str]:
        """The entries that an import retracted, although the file does not rewind them."""
        live = (ids for turn, ids in self._ids.items() if turn not in self._rewound)
        return [id for id in chain(*live) if self._hidden.get(id)]

    def _entry_events(self, log: Iterable[LogEntry]) -> Iterator[LogEntry]:
        """The events that add entries. On the way, note who retracted what."""
        first = None
        for event in log:
            first = first or event
            if event.topic == "ebb.conversation.retracted":
                # An import's retraction comes right after its entry, in events that share a time.
                by_import = self._import_retracts and event.at == first.at
                self._hidden |= dict.fromkeys(event.data["ids"], by_import)
            elif event.topic == "ebb.conversation.restored":
                for id in event.data["ids"]:
                    self._hidden.pop(id, None)
            elif "key" in event.data:
                first, self._import_retracts = None, False
                yield event

    def _match(self, event: LogEntry, number: int, entry: ParsedEntry) -> None:
        key = event.data["key"]
        if key not in (*_keys(number), _old_key(number)):
            raise self._conflict("holds entries that no import wrote")
        if key != _old_key(number):
            same = _same(event, entry, exact=True)
        else:
            same = any(_same(event, each, exact=False) for each in (entry.former, entry) if each)
        if not same:
            raise self._conflict("was imported from another file, or this one has changed here")
        self.count += 1
        if entry.turn is not None:
            self._ids[entry.turn].append(event.data["id"])
        if entry.rewind:
            self._rewound.update(entry.rewind.retracts)
            self._rewound.difference_update(entry.rewind.restores)
        self._import_retracts = key == _key(number) and bool(entry.rewind or entry.false_rewind)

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
        data.get("tool" if entry.is_output else "role") == entry.name
        and (saved or Ref(**data["ref"] | {"expires_at": None}).matches(entry.value))
        and json.dumps(stored) == json.dumps(meta)  # as text, for NaN's sake
        and entry.at in (None, datetime.fromisoformat(data["at"]))
    )


def _lasting(meta: Meta | None) -> Meta:
    return {name: value for name, value in (meta or {}).items() if name != "preview_only"}
