"""Streams a turn's answer, so that a client gets each part once however often the turn replays."""

import asyncio
from collections import Counter
from contextlib import suppress
from hashlib import sha256
from typing import Any, Protocol

from ebbstore.api.attempt import AsyncAttempt
from ebbstore.application.writing.stream_writer import AsyncStreamWriter
from ebbstore.domain.errors import EbbstoreError
from ebbstore.domain.parts import ANSWERED, CALL, OF_A_TURN, REASONING, RESULT, STORED, preview
from ebbstore.domain.text import to_bytes
from ebbstore.toolkit.withheld import GUARDED

_PIECE = 8192
_COPIED = 128  # characters. A shorter result takes less room than its digest


class Steps(Protocol):
    attempt: AsyncAttempt

    async def result(self, name: str) -> Any: ...
    async def note(self, name: str, result: object) -> None: ...


class Answer:
    """A round is the part of a turn between two approvals.

    Clients keep what was streamed before the last wait, so a replay is silent for those rounds.
    A tool's own wait ends a stream within a round, and then the replay skips what that holds.

    With `holds_text` or `holds_results`, those parts are withheld in every round until `release`.
    """

    def __init__(self, steps: Steps) -> None:
        self._attempt, self._steps = steps.attempt, steps
        self.round = 0
        self.holds_text = self.holds_results = False
        self.failed: set[str] = set()  # the calls whose next result is an error
        self.bookmark: Any = None  # a dict, for a run that does not replay: how far it has told
        self._last_kept = -1
        self._last_whole = -1  # the last round that was kept with nothing withheld
        self._withheld: list[tuple[str, Any, object]] = []
        self._opening: asyncio.Future[AsyncStreamWriter] | None = None
        self._has_text = False
        self._message: object = None  # the one whose text came last
        self._held = Counter[object]()  # characters by type, and other chunks by type and call
        self.tools: dict[str, str] = {}  # by call

    async def begin(self, id: str | None) -> set[str]:
        """Returns the ids of the streams that clients keep, of which `id` is the last."""
        kept, streams = set(), self._attempt.store.streams
        self.bookmark = id and await self._steps.result(f"bookmark:{id}")
        while id:
            kept.add(id)
            note = None if self._last_whole >= 0 else await self._steps.result(f"stream:{id}")
            if isinstance(note, dict):
                self._last_kept = max(self._last_kept, note["withheld_in"])
            elif note is not None:
                self._last_kept, self._last_whole = max(self._last_kept, note), note
            elif self._last_kept < 0:
                for part in (await streams.parts([id]))[0][1]:
                    key, size = _measure(part.type, part.data)
                    self._held[key] += size
            id = (await streams.get(id)).follows
        return kept

    def resume(self, *, is_waiting: bool) -> None:
        """Skip the rounds that clients keep. If the last `is_waiting`, it has yet to be decided."""
        self.round = max(self._last_kept + (not is_waiting), 0)
        self._has_text = bool(self.bookmark and self.bookmark["has_text"])
        self._held.clear()

    async def say(self, text: str, message: object = None) -> None:
        """Add text. A blank line parts it from that of another `message`."""
        if not text:
            return
        if self._has_text and self._message != message:
            text = f"\n\n{text}"
        self._has_text, self._message = True, message
        for start in range(0, len(text), _PIECE):
            await self.emit("text", text[start : start + _PIECE])

    async def reason(self, text: str) -> None:
        if text:
            await self.emit(REASONING, text)

    async def call(self, id: str, tool: str, arguments: object) -> None:
        self.tools[id] = tool
        await self.emit(CALL, {"call_id": id, "tool": tool, "arguments": arguments})

    async def result(self, id: str, text: str | None, *, is_stored: bool = False) -> None:
        """It is an error if the call is among the `failed`.

        `is_stored` says that an output of the turn holds this very text, so the part need not.
        """
        field = "error" if id in self.failed else "output"
        self.failed.discard(id)
        names, lasting = {"call_id": id, "tool": self.tools.get(id)}, None
        if text and is_stored and field == "output" and len(text) > _COPIED:
            lasting = names | {STORED: sha256(to_bytes(text)).hexdigest()}
        await self.emit(RESULT, names | {field: preview(text)}, lasting)

    async def emit(self, type: str, data: Any, lasting: object = None) -> None:
        if type == ANSWERED and not data["approved"]:
            self.failed.add(data["call_id"])
        is_said = self.holds_text and type in ("text", REASONING)
        if not (is_said or (self.holds_results and type == RESULT)):
            await self._send(type, data, lasting)
        elif self.round > self._last_whole:
            self._withheld.append((type, data, lasting))

    async def release(self) -> None:
        """Send what was withheld, now that the answer has passed."""
        withheld, self._withheld = self._withheld, []
        for each in withheld:
            await self._send(*each)

    def open(self) -> asyncio.Future[AsyncStreamWriter]:
        """Start the stream without waiting, so that it shares a commit with the next write."""
        if not self._opening:
            meta = {OF_A_TURN: True} | ({GUARDED: True} if self.holds_text else {})
            self._opening = asyncio.Task(self._attempt._execution.stream(meta))
        return self._opening

    async def _send(self, type: str, data: Any, lasting: object) -> None:
        if self.round <= self._last_kept:
            return
        if self._held:
            key, size = _measure(type, data)
            held = min(self._held[key], size)
            self._held -= Counter({key: held})
            if held == size:
                return
            data = data[held:] if held else data
        writer = await self.open()
        await (writer.append(data) if type == "text" else writer._emit(type, data, lasting))

    async def pause(self) -> None:
        """Before a wait: note how far the stream goes, and end it."""
        if self._opening:
            writer, self._opening = await self._opening, None
            note = {"withheld_in": self.round} if self._withheld else self.round
            if self.bookmark:
                mark = self.bookmark | {"has_text": self._has_text}
                await self._steps.note(f"bookmark:{writer.id}", mark)
            await self._steps.note(f"stream:{writer.id}", note)
            await writer.complete()

    async def end(self) -> None:
        """The stream ends in the commit that ends the attempt, or before its next one starts."""
        if self._opening:
            self._attempt._execution.released, self._opening = await self._opening, None

    async def settle(self) -> None:
        """After a failure: the attempt must know of its stream before it ends."""
        if self._opening and not self._opening.cancelled():
            with suppress(EbbstoreError):
                await self._opening


def _measure(type: str, data: Any) -> tuple[object, int]:
    if isinstance(data, str):
        return type, len(data)
    return (type, data.get("call_id") if isinstance(data, dict) else None), 1
