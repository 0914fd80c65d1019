"""Turns a graph's values into entries, each message once.

Messages are numbered within their thread. A value is stored with a marker in place of each message
or list of messages, beside the numbers that belong there. A message may get its id only later,
from a reducer, so ids are kept apart: `n` is message n with its id, and `-n` is it with none.
"""

import copy
import secrets
from collections.abc import Callable, Hashable
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from ebbstore import Meta, NotFound, Value
from ebbstore.integrations.core.journal import EntrySpec, Journal, MarkedEntry, RunState
from ebbstore.integrations.core.sources import repeated_by
from ebbstore.integrations.core.tool_results import BULK
from ebbstore.integrations.langgraph import embedded, shapes
from ebbstore.integrations.langgraph.shapes import ChunkKey, Fingerprints, Key
from ebbstore.toolkit import json_size

Packed = Any
"""A blob's number, or [type, bytes as Latin-1], or {"value": either, "marker":, "holes":}.

The last also has "results", if its value is bytes that `embedded` took those from.
"""

_MARKER = secrets.token_urlsafe(9)  # random, so that no text can be made to pass for one
_INLINE = 1800  # two of these fit in a meta
_TEXT = 2048  # bytes that are sure to stay in their event, as Latin-1
_PREVIEW = 900  # at each end, which mostly keeps a preview in its event
_RUNS = 32
_CHUNK = 16
_REPEATS = {"human": "question", "user": "question", "ai": "answer", "assistant": "answer"}


class Contents(Journal):
    """A thread's messages, and its blobs: the other values that are too large to repeat."""

    def reset(self) -> None:
        super().reset()
        self.messages: dict[int, MarkedEntry] = {}
        self.blobs: dict[int, MarkedEntry] = {}
        self.last_message = self.last_blob = 0
        self.ids: dict[int, str] = {}
        # What this process has written or read, by fingerprint. A run reads before it writes.
        self.known: dict[Hashable, int] = {}
        self.chunks: dict[Hashable, list[int]] = {}
        self.keys: dict[int, list[Key]] = {}
        self.seen: set[Hashable] = set()
        self.copiers: dict[int, Callable[[], Any]] = {}  # of messages that can never change
        self.read_by: SerializerProtocol | None = None
        self._dated: dict[int, list[str]] = {}  # the entries of results that may have a deadline
        # The results that could expire when the last run began, and those that it was given.
        self.earlier: set[int] = set()
        self.lent: dict[tuple[int, Key], tuple[int, object]] = {}

    def begin_lending(self) -> None:
        """Start to tell the results that a run carries on from equal ones that its tools make."""
        self.earlier, self.lent = set(filter(self.can_expire, self._dated)), {}

    def can_expire(self, number: int) -> bool:
        return number in self._dated and not self.expiring.isdisjoint(self._dated[number])

    def entries_of(self, number: int) -> list[MarkedEntry]:
        """A message's own entry, and the outputs that hold its side fields."""
        item = self.part(self.messages, number)
        if "sides" not in item.note:
            return [item]
        return [item, *[self.part(self.blobs, side) for side in item.note["sides"].values()]]

    def add_entry(self, item: MarkedEntry) -> None:
        if number := item.note.get("blob"):
            self.blobs[number], self.last_blob = item, number
        else:
            self.last_message = item.note["message"]
            self.messages[self.last_message] = item
            if item.ref.expires_at or "sides" in item.note:
                parts = item, *map(self.blobs.get, item.note.get("sides", {}).values())
                self._dated[self.last_message] = [each.id for each in parts if each]

    def forget(self, number: int) -> None:
        """If an expired result ever comes again, it must be stored again."""
        self.chunks.clear()
        for key in self.keys.pop(number, ()):
            if abs(self.known.get(key, 0)) == number:
                del self.known[key]

    def learn(self, key: Key, number: int) -> None:
        if key not in self.known:
            self.weight += len(key[0][1]) + len(key[0][2])
        other = abs(self.known.get(key, 0))
        if other <= abs(number) or not self.can_expire(other):  # of equal results, the newest
            self.known[key] = number
        self.keys.setdefault(abs(number), []).append(key)

    def part(self, parts: dict[int, MarkedEntry], number: int) -> MarkedEntry:
        if number not in parts:
            raise NotFound(
                f"A checkpoint of thread {self.id!r} needs an entry that was retracted. Restore "
                "it, and change the state through the graph."
            )
        return parts[number]


class Packer:
    """The values of one commit."""

    def __init__(self, thread: Contents, serde: SerializerProtocol, is_borrower: bool) -> None:
        self._is_borrower = is_borrower and bool(thread.earlier)
        self._thread, self._serde, self._prints = thread, serde, Fingerprints(serde)
        self._specs: list[EntrySpec] = []
        self._last_message, self._last_blob = thread.last_message, thread.last_blob
        self._messages: dict[Key, int] = {}
        self._blobs: dict[Hashable, int] = {}
        self._ids: dict[int, str] = {}

    async def commit(self, record: Meta, state: RunState | None) -> None:
        record = {**record, "ids": list(self._ids.items())}
        if self._last_message != self._thread.last_message:
            record["last"] = self._last_message  # or a retracted one's number would be used again
        await self._thread.commit(self._specs, record, state=state)
        self._thread.known.update(self._blobs)
        for key, number in self._messages.items():
            self._thread.learn(key, number)

    def pack(self, value: object) -> Packed:
        holes: list[Any] = []

        def hollow(part: Any, depth: int) -> Any:
            if shapes.is_message(part):
                holes.append(self._number(part))
            elif type(part) is list and any(map(shapes.is_message, part)):
                holes.append(self._runs(self._numbers(list(part))))
            else:
                return shapes.mapped(part, lambda p: hollow(p, depth - 1)) if depth else part
            return f"{_MARKER}{len(holes) - 1}"

        rest = hollow(value, shapes.DEPTH)
        rest, around = rest if holes else value, {"marker": _MARKER, "holes": holes}
        kind, data = dumped = self._serde.dumps_typed(rest)
        if kind == "msgpack" and type(self._serde) is JsonPlusSerializer:
            data, results = embedded.take_results(data, _MARKER)
            if results:
                runs = self._runs([self._number(result, is_copy=True) for result in results])
                return {"value": self._encode(data), "results": runs, **around}
        packed = self._place(*dumped)
        return {"value": packed, **around} if holes else packed

    def _encode(self, value: object, inline: int = _INLINE) -> Packed:
        return self._place(*self._serde.dumps_typed(value), inline)

    def _place(self, kind: str, data: bytes, inline: int = _INLINE) -> Packed:
        if len(data) < inline and json_size(packed := [kind, data.decode("latin-1")]) < inline:
            return packed
        digest = self._prints.of_dump(kind, data)
        if not (number := self._thread.known.get(digest) or self._blobs.get(digest)):
            number = self._last_blob = self._last_blob + 1
            self._specs.append(EntrySpec("state", _value(data), {"blob": number, "type": kind}))
            if digest:
                self._blobs[digest] = number
        return number

    def _runs(self, numbers: list[int]) -> list[Any]:
        """Pairs of a first number and a count. Old ones move to blobs, which later lists share."""
        runs: list[Any] = []
        following = 0
        for number in numbers:
            if number == following:
                runs[-1][1] += 1
            else:
                if len(runs) == _RUNS:
                    runs = [self._encode(runs, inline=0)]
                runs.append([number, 1])
            following = number + (1 if number > 0 else -1)
        return runs

    def _numbers(self, messages: list[Any]) -> list[int]:
        """Most of a list is as it was, and one fingerprint for several messages is far cheaper."""
        numbers: list[int] = []
        for start in range(0, len(messages), _CHUNK):
            chunk = messages[start : start + _CHUNK]
            key = self._prints.of_messages(chunk) if len(chunk) == _CHUNK else None
            numbers += (key and self._stored_chunk(key)) or map(self._number, chunk)
        return numbers

    def _stored_chunk(self, key: ChunkKey) -> list[int]:
        """Its messages' numbers, or none unless all are stored with their ids, and for good."""
        thread = self._thread
        if (numbers := thread.chunks.get(key)) is None:
            numbers = [thread.known.get(each, 0) for each in self._prints.keys_in(key)]
            if min(numbers, default=0) <= 0:
                return []
            if len(thread.chunks) * _CHUNK > 2 * len(thread.messages):
                thread.chunks.clear()  # a sliding window makes new ones all the time
            thread.chunks[key] = numbers = [] if any(map(thread.can_expire, numbers)) else numbers
        return numbers

    def _stored(self, key: Key, anchor: object) -> int:
        """The number of the message with this key, or 0."""
        thread = self._thread
        number = self._messages.get(key) or thread.known.get(key, 0)
        if anchor is not None:
            if lent := thread.lent.get((id(anchor), key)):
                number, _ = lent
            elif abs(number) in thread.earlier:
                return 0  # a tool has given it again, so it needs a deadline of its own
        # An equal message that has since been given an id is another message.
        return 0 if -number in thread.ids or -number in self._ids else number

    def _number(self, message: Any, *, is_copy: bool = False) -> int:
        anchor = shapes.anchor(message) if self._is_borrower and not is_copy else None
        if number := self._stored(self._prints.key(message), anchor):
            return number
        # A node may change it, or a reducer give it an id, at any moment in another thread.
        message = shapes.snapshot(message)
        rest, id = key = self._prints.key(message)
        if number := self._stored(key, anchor):
            return number
        number, is_intact = -self._stored((rest, None), anchor), True
        if number <= 0:
            number = self._add(copy.copy(message) if shapes.is_message(message) else message)
            is_intact = self._prints.key(message) == key  # a part may have defied the snapshot
        if id is not None:
            self._ids[number] = id
        signed = -number if id is None else number
        if is_intact:
            self._messages[key] = signed
        return signed

    def _add(self, message: Any) -> int:
        name, is_output = shapes.role_of(message)
        content: Any = ""
        note: Meta = {}
        if shapes.comes_apart(message):
            fields = shapes.fields_of(message)
            content, note = self._outside(fields["content"], is_output)
            fields["content"], note["content"] = "", True
            if is_output and (sides := self._take_sides(message, name)):
                note["sides"] = sides
        note["fields"] = self._encode(message)
        note["message"] = self._last_message = self._last_message + 1
        repeats = (
            None if is_output or name not in _REPEATS else repeated_by(content, _REPEATS[name])
        )
        self._specs.append(EntrySpec(name, content, note, is_output, None, repeats))
        return self._last_message

    def _take_sides(self, message: Any, tool: str) -> dict[str, int]:
        """Moves a result's bulky side fields to blobs that are outputs. Gives their numbers."""
        fields, sides = shapes.fields_of(message), {}
        for name, needs_dict in shapes.SIDE_FIELDS.items():
            side = shapes.side_field(message, name)
            if side is None or (type(side) is dict and not side):
                continue
            if len(self._serde.dumps_typed(side)[1]) > BULK:
                value, note = self._outside(side, is_output=True)
                sides[name] = note["blob"] = self._last_blob = self._last_blob + 1
                self._specs.append(EntrySpec(tool, value, note, is_output=True))
                fields[name] = {} if needs_dict else None
        return sides

    def _outside(self, part: Any, is_output: bool) -> tuple[Value, Meta]:
        """A part of a message as an entry's value, and what its note needs to read that."""
        # Another serde may encrypt, so nothing goes round it.
        is_plain = type(self._serde) is JsonPlusSerializer and type(part) in (str, list, dict)
        if is_plain and shapes.is_json(part):
            return part, {}
        kind, data = self._serde.dumps_typed(part)
        note: Meta = {"type": kind}
        if is_output and len(data) > _TEXT:
            note["preview"] = self._encode(_preview(str(part)))
        return _value(data), note


def _value(data: bytes) -> Value:
    """Bytes always take a sidecar, which is too much for a few."""
    return data.decode("latin-1") if len(data) <= _TEXT else bytes(data)


def _preview(text: str) -> str:
    if len(text) <= 2 * _PREVIEW:
        return text
    return f"{text[:_PREVIEW]}\n[...]\n{text[-_PREVIEW:]}"
