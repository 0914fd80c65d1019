"""Hands each record of a JSON file to the reader of its format."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from ebbstore import InvalidInput
from ebbstore.importers import foreign
from ebbstore.importers.claude_code import ClaudeCode
from ebbstore.importers.codex import Codex
from ebbstore.importers.messages import Chat, Messages
from ebbstore.importers.parsing import ParsedEntry, ParseState, Record, plain
from ebbstore.importers.responses import Responses


class Reader(Protocol):
    def read(self, record: Record) -> Iterable[ParsedEntry] | None:
        """None if the record is not of this format."""


def entries(records: Iterable[object], file: Path, state: ParseState) -> Iterator[ParsedEntry]:
    messages = Messages(state)
    codex, claude_code = Codex(state, messages), ClaudeCode(state, messages, file)
    # Claude Code passes over the types that it does not know, so it follows those who know them.
    readers: list[Reader] = [codex, Responses(messages), claude_code, Chat(state, messages)]
    for record in _unwrapped(records, state):
        yield from _read(record, readers)
    codex.finish()
    claude_code.finish()


def _read(record: object, readers: list[Reader]) -> Iterable[ParsedEntry]:
    if isinstance(record, dict):
        foreign.check_record(record)
        for reader in readers:
            if (found := reader.read(record)) is not None:
                return found
    raise foreign.unknown(record)


def _unwrapped(records: Iterable[object], state: ParseState) -> Iterator[object]:
    wrapped = False
    for number, record in enumerate(records):
        lists = _lists_in(record)
        if wrapped or (number and lists):
            raise InvalidInput("A second conversation starts here. Keep one to a file.")
        if not lists:
            yield record
            continue
        assert isinstance(record, dict)
        foreign.check_record(record)
        wrapped, place = True, state.place
        for field in record.keys() - lists.keys():
            if record[field] is not None:
                state.skip(f"request's {plain(field)}")
        for index, message in enumerate((m for each in lists.values() for m in each), 1):
            state.place = f"{place}, message {index}"
            yield message


def _lists_in(record: object) -> dict[str, list[object]]:
    """The messages in a saved request or response, or in a line of a training file, by field."""
    if not isinstance(record, dict) or "role" in record or "type" in record:
        return {}
    if isinstance(record.get("messages"), list):
        return {"messages": record["messages"]}
    lists = {
        name: record[name] for name in ("input", "output") if isinstance(record.get(name), list)
    }
    if isinstance(record.get("input"), str) and (
        lists or ("model" in record and "output" not in record)
    ):
        return {"input": [{"role": "user", "content": record["input"]}], **lists}
    return lists
