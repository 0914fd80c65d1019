"""What every format's parser gives, and the state that it shares with the import."""

import os
import re
from collections import Counter, OrderedDict
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from ebbstore import Attachment, Meta, Value
from ebbstore.toolkit.entries import PastEntry

Record: TypeAlias = dict[str, Any]

_CALLS_REMEMBERED = 10_000
_PLAIN_WORD = re.compile(r"[\w.-]{1,40}", re.ASCII)


class Era(Enum):
    """Which releases store an entry. A file that 0.1.0 imported must still match."""

    ALL = auto()
    OLD = auto()  # 0.1.0 alone
    NEW = auto()  # all but 0.1.0


class Rewind(NamedTuple):
    """The turns that an entry takes off the timeline, and those that it brings back."""

    retracts: tuple[int, ...]
    restores: tuple[int, ...] = ()


@dataclass
class Spilled:
    """Bytes in a temporary file that is open. Unlike a file object, it can be pickled."""

    descriptor: int
    start: int
    end: int

    def read(self, size: int, /) -> bytes:
        data = os.pread(self.descriptor, min(size, self.end - self.start), self.start)
        self.start += len(data)
        return data


@dataclass(frozen=True)
class ParsedEntry:
    """An entry as the file gives it. `name` is an output's tool or a message's role."""

    is_output: bool
    name: str
    value: Value | Attachment
    at: datetime | None
    meta: Meta | None
    turn: int | None = None
    rewind: Rewind | None = None
    era: Era = Era.ALL
    former: "ParsedEntry | None" = None  # as 0.1.0 stored it, if that differs
    past: PastEntry | None = None  # all that an export says of it
    version: str = ""  # ends its key, for what may have changed by a later export

    def revised(self, **changes: Any) -> "ParsedEntry":
        """Use it for whatever is read in another way than 0.1.0 read it."""
        return replace(self, former=self.former or self, **changes)


def plain(word: str) -> str:
    """A word that comes from the file, and ends up on a terminal."""
    return word if _PLAIN_WORD.fullmatch(word) else "other"


@dataclass
class ParseState:
    """`place` is the line or row being read, so that any error can say where it arose."""

    place: str = ""
    skipped: Counter[str] = field(default_factory=Counter)
    damaged_lines: list[int] = field(default_factory=list)
    details: dict[str, Record] = field(default_factory=dict)  # owner, title and meta, by name
    answers: dict[str, str] = field(default_factory=dict)  # by submission, its last stream
    paused: set[str] = field(default_factory=set)
    never_erased: set[str] = field(default_factory=set)  # those that the source was told to keep

    def skip(self, what: str, word: str | None = None) -> None:
        self.skipped[what if word is None else f"{plain(word)} {what}"] += 1


class Calls:
    """Finds a result's tool. Logs reuse call ids, both across turns and within one."""

    def __init__(self) -> None:
        self._tools: OrderedDict[str, tuple[int, list[str]]] = OrderedDict()

    def made(self, id: str, tool: str, turn: int) -> None:
        earlier_turn, tools = self._tools.pop(id, (turn, []))
        if earlier_turn != turn:
            tools = []
        tools.append(tool)
        self._tools[id] = (turn, tools)
        if len(self._tools) > _CALLS_REMEMBERED:
            self._tools.popitem(last=False)

    def answered(self, id: str, default: str) -> str:
        _, tools = self._tools.get(id, (0, [default]))
        return tools.pop(0) if len(tools) > 1 else tools[0]
