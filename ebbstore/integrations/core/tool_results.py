"""Stores a JSON message with its tool results as outputs, and puts the two together again."""

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from ebbstore import Meta, ValueExpired
from ebbstore.integrations.core.journal import EntrySpec, Journal, MarkedEntry
from ebbstore.toolkit import clean_name, json_size
from ebbstore.toolkit.questions import REDACTED, REMOVED

Path = Sequence[str | int]

BULK = 4096  # bytes. A smaller value stays in its event, and so could not expire anyway


class Place(NamedTuple):
    """Where a message has a part of a tool's result, or else words that it `repeats`."""

    path: Path
    tool: object
    needs_dict: bool = False  # otherwise text must be valid there
    repeats: str | None = None


def expired_text(size: int, preview: str) -> str:
    """What a model reads in place of a result."""
    return (
        f"[This tool output of {size} bytes has expired. Only its start and end are shown; "
        f"the rest is no longer available.]\n{preview}"
    )


def stand_in(notice: str, needs_dict: bool) -> object:
    """What takes an expired value's place."""
    return {"expired": notice} if needs_dict else notice


def is_bulk(value: object) -> bool:
    """Whether a field beside a result is worth an output of its own."""
    return json_size([value]) > BULK


def split(role: object, message: Any, note: Meta, results: Iterable[Place]) -> list[EntrySpec]:
    """The message without its results or words, and then each of those as an entry of its own.

    The message keeps a notice in their place, which is what a model reads once one is retracted.
    """
    # The tag keeps the outputs of a retracted message from joining the message before it.
    message, outputs, tag = deepcopy(message), [], secrets.token_urlsafe(3)
    for path, tool, needs_dict, repeats in results:
        holder = reduce(getitem, path[:-1], message)
        if isinstance(result := holder.get(path[-1]), str | list | dict):
            holder[path[-1]] = stand_in(REMOVED, needs_dict)
            place = {"path": path, "of": tag} | ({"dict": True} if needs_dict else {})
            place |= {"said": True} if repeats else {}
            name = "session" if repeats else clean_name(tool, "tool")
            outputs.append(EntrySpec(name, result, place, not repeats, None, repeats))
    if outputs:
        note = {**note, "tag": tag}
    return [EntrySpec(clean_name(role, "message"), message, note), *outputs]


@dataclass
class SplitMessage:
    """The entries that `split` made of one message."""

    item: MarkedEntry
    outputs: list[MarkedEntry] = field(default_factory=list)

    async def load(self, journal: "MessageJournal") -> Any:
        message = await journal.read(self.item)
        if REDACTED in self.item.note:
            message = journal.filled(message if isinstance(message, dict) else {}, self.item.name)
        for output in self.outputs:
            *path, last = output.note["path"]
            with suppress(*[LookupError] * (REDACTED in self.item.note)):  # its place is gone
                reduce(getitem, path, message)[last] = await _result(journal, output)
        return message

    async def copy(
        self, journal: Journal, deadlines: Mapping[str, datetime | None]
    ) -> list[EntrySpec]:
        """For another conversation. The results keep their deadlines."""
        specs = [EntrySpec(self.item.name, await journal.read(self.item), self.item.note)]
        for output in self.outputs:
            result, until = await _result(journal, output), deadlines.get(output.id)
            is_output = "said" not in output.note
            specs.append(EntrySpec(output.name, result, output.note, is_output, until))
        return specs


async def read_ahead(journal: Journal, messages: Iterable[SplitMessage]) -> None:
    await journal.read_ahead([item for each in messages for item in (each.item, *each.outputs)])


async def load_all(journal: "MessageJournal", messages: Sequence[SplitMessage]) -> list[Any]:
    await read_ahead(journal, messages)
    return [await each.load(journal) for each in messages]


async def _result(journal: Journal, output: MarkedEntry) -> Any:
    if REDACTED in output.note:
        return stand_in(REMOVED, "dict" in output.note)
    try:
        return await journal.read(output)
    except ValueExpired as error:
        return stand_in(expired_text(error.ref.size, error.ref.preview), "dict" in output.note)


class MessageJournal(Journal):
    """A journal whose entries were made by `split`."""

    def reset(self) -> None:
        super().reset()
        self._last: SplitMessage | None = None

    def add_entry(self, item: MarkedEntry) -> None:
        if "path" not in item.note:
            self._last = SplitMessage(item)
            self.add_message(self._last)
        elif self._last and item.note["of"] == self._last.item.note.get("tag"):
            self._last.outputs.append(item)

    @abstractmethod
    def filled(self, outline: Meta, role: str) -> Meta:
        """A valid message, of what a redaction has left of one."""

    @abstractmethod
    def add_message(self, message: SplitMessage) -> None: ...
