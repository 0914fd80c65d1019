"""Compares a file with what its conversation already holds."""

import hashlib
import json
from datetime import datetime

from ebbstore.api.store import Store
from ebbstore.domain.errors import Conflict
from ebbstore.domain.event import EVENT_TYPES, EntryAdded
from ebbstore.domain.records import LogEntry
from ebbstore.domain.refs import pieces, serialise
from ebbstore.importers.source import Piece


def key(number: int) -> str:
    """By place, as content and ids repeat. Two imports at once collide on it, and cannot mix."""
    return f"import:{number}"


class Earlier:
    """A file may add to a conversation only if all that is there is the file's own beginning."""

    def __init__(self, store: Store, conversation: str) -> None:
        self._conversation = conversation
        # The log, not the timeline, so that a retracted entry is not taken for a new one.
        self._entries = (
            entry
            for entry in store.audit.replay(conversation)
            if issubclass(EVENT_TYPES[entry.topic], EntryAdded)
        )

    def holds(self, number: int, piece: Piece) -> bool:
        """Call it for each of the file's pieces in turn."""
        entry = next(self._entries, None)
        if entry is None:
            return False
        if entry.data["key"] != key(number):
            cause = "holds entries that no import wrote"
        elif not _same(entry, piece):
            cause = "was imported from another file, or this one has changed here"
        else:
            return True
        raise Conflict(
            f"Conversation {self._conversation!r} {cause}. Import this file under another name."
        )


def _same(entry: LogEntry, piece: Piece) -> bool:
    data, digest = entry.data, hashlib.sha256()
    kind, source = serialise(piece.value)
    for part in pieces(source):
        digest.update(part)
    return (
        data.get("tool" if piece.is_output else "role") == piece.name
        and (data["ref"]["kind"], data["ref"]["sha256"]) == (kind, digest.hexdigest())
        and json.dumps(data["meta"]) == json.dumps(piece.meta)  # as text, for NaN's sake
        and piece.at in (None, datetime.fromisoformat(data["at"]))
    )
