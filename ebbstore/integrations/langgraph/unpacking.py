"""Turns the entries that `packing` made back into a graph's values."""

from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from ebbstore import ValueExpired
from ebbstore.integrations.core.journal import MarkedEntry
from ebbstore.integrations.core.tool_results import expired_text, stand_in
from ebbstore.integrations.langgraph import embedded, shapes
from ebbstore.integrations.langgraph.packing import Contents, Packed
from ebbstore.integrations.langgraph.shapes import Fingerprints
from ebbstore.toolkit.questions import REDACTED


class Unpacker:
    """Gives new objects each time, since nodes may change them."""

    def __init__(self, thread: Contents, serde: SerializerProtocol, lends: bool = False) -> None:
        self._gaps: set[int] = set()  # the signed numbers of messages that were removed
        self._lends = lends  # to the run that began last
        self._thread, self._serde, self._prints = thread, serde, Fingerprints(serde)
        if thread.read_by is not serde:  # another allowlist may give other objects
            thread.read_by, thread.copiers = serde, {}

    async def read_ahead(self, values: list[Packed]) -> None:
        """For values that each hold a few messages, as a DeltaChannel's writes do."""
        numbers: list[int] = []
        for hole in [hole for each in values if isinstance(each, dict) for hole in each["holes"]]:
            numbers += [hole] if isinstance(hole, int) else await self._numbers(hole)
        await self._read_ahead(numbers)

    async def unpack(self, packed: Packed) -> Any:
        if not isinstance(packed, dict):
            return await self._decode(packed)
        holes = {}
        for index, hole in enumerate(packed["holes"]):
            load = self._message if isinstance(hole, int) else self._messages
            holes[f"{packed['marker']}{index}"] = await load(hole)

        def fill(part: Any) -> Any:
            return holes.pop(part, part) if type(part) is str else shapes.mapped(part, fill)

        value = await self._decode(packed["value"])
        if "results" in packed:
            results = await self._messages(packed["results"])
            value = self._loads("msgpack", embedded.put_results(value, packed["marker"], results))
        value = fill(value)
        if holes:
            raise TypeError(f"The serde did not give back a {type(value).__name__} as it got it.")
        return value

    async def _decode(self, packed: Packed) -> Any:
        if not isinstance(packed, int):
            return self._loads(*packed)
        thread = self._thread
        item = thread.part(thread.blobs, packed)
        dumped = item.note["type"], _bytes(await thread.read(item))
        if item.id not in thread.seen:
            thread.seen.add(item.id)
            if digest := self._prints.of_dump(*dumped):
                thread.known[digest] = packed
        return self._serde.loads_typed(dumped)

    def _loads(self, kind: str, data: Any) -> Any:
        return self._serde.loads_typed((kind, _bytes(data)))

    async def _numbers(self, runs: list[Any]) -> list[int]:
        runs = list(runs)
        while isinstance(runs[0], int):
            runs[:1] = await self._decode(runs[0])
        return [
            signed
            for first, count in runs
            for signed in (
                range(first, first + count) if first > 0 else range(first, first - count, -1)
            )
        ]

    async def _read_ahead(self, numbers: list[int]) -> None:
        thread, copiers = self._thread, self._thread.copiers
        unread = {
            abs(signed) for signed in numbers if signed not in copiers
        } & thread.messages.keys()
        items = [item for number in unread for item in thread.entries_of(number)]
        await thread.read_ahead(items)

    async def _messages(self, runs: list[Any]) -> list[Any]:
        await self._read_ahead(numbers := await self._numbers(runs))
        copiers = self._thread.copiers
        found = [copiers[n]() if n in copiers else await self._message(n) for n in numbers]
        if self._gaps:
            gaps = {index: signed for index, signed in enumerate(numbers) if signed in self._gaps}
            found = shapes.mended(found, gaps)
            self._thread.known |= {self._prints.key(found[i]): gaps[i] for i in gaps}
        return found

    async def _message(self, signed: int) -> Any:
        thread, number = self._thread, abs(signed)
        if not (item := thread.messages.get(number)) or REDACTED in item.note:
            self._gaps.add(signed)
            own_id = thread.ids.get(number) if signed > 0 else None
            gap = (
                shapes.redacted(item.name, item.is_output, own_id)
                if item
                else shapes.removed(own_id)
            )
            thread.known[self._prints.key(gap)] = signed  # so that a restore fills it everywhere
            return gap
        items = thread.entries_of(number)
        note, is_lasting = items[0].note, "content" in items[0].note
        message = await self._decode(note["fields"])
        expired: tuple[str, ...] = ()
        names = ("content", *note.get("sides", ())) if "content" in note else ()
        for name, part in zip(names, items, strict=False):
            is_lasting = is_lasting and not part.ref.expires_at
            try:
                value = await self._content(part)
            except ValueExpired as error:
                expired, preview = (*expired, name), part.note.get("preview")
                preview = preview and await self._decode(preview)
                notice = expired_text(error.ref.size, preview or error.ref.preview)
                value = stand_in(notice, shapes.SIDE_FIELDS.get(name, False))
            shapes.fields_of(message)[name] = value
        if signed > 0 and number in thread.ids:
            shapes.fields_of(message)["id"] = thread.ids[number]
        if (signed, expired) not in thread.seen:
            thread.seen.add((signed, expired))
            if expired and (number, expired, "gone") not in thread.seen:
                thread.seen.add((number, expired, "gone"))
                thread.forget(number)
            thread.learn(self._prints.key(message), signed)
        if self._lends and number in thread.earlier:
            anchor = shapes.anchor(message)  # is kept, so that no other object can get its id
            thread.lent[id(anchor), self._prints.key(message)] = signed, anchor
        if type(self._serde) is JsonPlusSerializer and is_lasting:
            self._remember(signed, message)
        return message

    def _remember(self, signed: int, message: Any) -> None:
        if signed not in self._thread.copiers and (made := shapes.copier(message)):
            self._thread.copiers[signed], size = made
            self._thread.weight += size

    async def _content(self, item: MarkedEntry) -> Any:
        value = await self._thread.read(item)
        return self._loads(item.note["type"], value) if "type" in item.note else value


def _bytes(data: str | bytes) -> bytes:
    return data.encode("latin-1") if isinstance(data, str) else data
