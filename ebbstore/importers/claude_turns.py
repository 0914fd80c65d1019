"""Finds the rewinds in a Claude Code log. A turn is a prompt and all that descends from it.

In a rewind, the user goes back and sends another prompt. The tree forks for many other reasons,
such as parallel calls, late hooks and local commands, so any other fork hides nothing.
"""

import re
from typing import NamedTuple

from ebbstore.importers.parsing import ParsedEntry, Record, Rewind
from ebbstore.toolkit import clean_name

_START = 0
# The program's own tags have a hyphen. A command for the model begins with <command-message>.
_NOT_A_PROMPT = re.compile(
    r"\s*<(?!command-message>)[a-z]+-[a-z-]+[ >].*>\s*\Z"
    r"|\[Request interrupted by user|Stop hook feedback:|This session is being continued from",
    re.DOTALL,
)
_CAVEAT = ("Caveat:", "<local-command-caveat>")


class _Place(NamedTuple):
    turn: int  # that the record is in
    next_after: int  # the turn that a prompt follows, if this record is its parent


class Turns:
    def __init__(self) -> None:
        self._places: dict[str, _Place] = {}
        self._imported: set[str] = set()
        self._parents = [_START]
        self._live = {_START: None}  # the path to the present turn, in order
        self._before_first: dict[str, int] = {}
        self._prompt_times: set[str] = set()
        self._caveats: set[str] = set()
        self._last = ""
        self._compacted = _START

    def repeats(self, record: Record, *, has_entries: bool) -> bool:
        """Compaction and branching write records again."""
        uuid = _text(record, "uuid")
        if not has_entries:
            return uuid in self._places
        known = uuid in self._imported
        if uuid:
            self._imported.add(uuid)
        return known

    def of(self, record: Record) -> int:
        return self._place(_text(record, "uuid")).turn

    def add(self, record: Record, entries: list[ParsedEntry]) -> Rewind | None:
        uuid, parent = _text(record, "uuid"), _text(record, "parentUuid")
        if parent in self._caveats and parent != self._last:
            parent = ""  # version 1 hangs all of a session's local commands on one caveat
        turn, after = self._place(parent)
        rewind = None
        if _is_caveat(record, entries):
            self._caveats.add(uuid)
        if _is_prompt(record, entries):
            after = self._prompt_follows(record, after)
            rewind = self._return_to(after)
            self._parents.append(after)
            turn = after = len(self._parents) - 1
            self._live[turn] = None
        elif _is_compaction(record):
            self._compacted = after = self._present
        elif after in self._live and not self._may_lead_to_prompt(record, parent):
            after = self._present
        if uuid:
            self._places[uuid], self._last = _Place(turn, after), uuid
        return rewind

    @property
    def _present(self) -> int:
        return next(reversed(self._live))

    def _place(self, uuid: str) -> _Place:
        """A record whose parent is not in the file goes on from the present, and hides nothing."""
        return self._places.get(uuid) or _Place(self._present, self._present)

    def _may_lead_to_prompt(self, record: Record, parent: str) -> bool:
        """Between going back and the next prompt, a session may start, and local commands run."""
        match record:
            case {"attachment": {"hookEvent": "SessionStart"}}:
                return True
        return parent == self._last or _text(record, "uuid") in self._caveats

    def _prompt_follows(self, record: Record, after: int) -> int:
        session, time = _text(record, "sessionId"), _text(record, "timestamp")
        if session and record.get("parentUuid", "") is None:
            # A session's second root is its first prompt, edited.
            after = self._before_first.setdefault(session, self._present)
        # Compaction links to old records, and writes some again with new ids and their old times.
        in_doubt = after < self._compacted or time in self._prompt_times
        if time:
            self._prompt_times.add(time)
        return self._present if in_doubt else after

    def _return_to(self, turn: int) -> Rewind | None:
        resumed, left = [], []
        while turn not in self._live:
            resumed.append(turn)
            turn = self._parents[turn]
        while self._present != turn:
            left.append(self._live.popitem()[0])
        self._live |= dict.fromkeys(reversed(resumed))
        return Rewind(tuple(left), tuple(resumed)) if left or resumed else None


def _is_prompt(record: Record, entries: list[ParsedEntry]) -> bool:
    """Whether the user sent this to the model."""
    match record:
        case {"origin": {"kind": kind}} if kind != "human":
            return False
    if record.get("isSidechain") or "message" not in record:
        return False
    return all(not entry.is_output and entry.name == "user" for entry in entries) and not all(
        isinstance(entry.value, str) and _NOT_A_PROMPT.match(entry.value) for entry in entries
    )


def _is_caveat(record: Record, entries: list[ParsedEntry]) -> bool:
    first = entries[0].value if entries and record.get("isMeta") else None
    return isinstance(first, str) and first.startswith(_CAVEAT)


def _is_compaction(record: Record) -> bool:
    marked = record.get("subtype") == "compact_boundary" or record.get("isCompactSummary") is True
    return marked and not record.get("isSidechain")


def _text(record: Record, field: str) -> str:
    return clean_name(record.get(field), "")
