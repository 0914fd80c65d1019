"""One Pydantic AI conversation as a journal."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationEntry,
    ConversationRecord,
)
from pydantic_ai.messages import ModelMessagesTypeAdapter

from ebbstore import Meta, NotFound, ValueExpired
from ebbstore.integrations.core.journal import EntrySpec, MarkedEntry, RunState
from ebbstore.integrations.core.sources import repeated_by
from ebbstore.integrations.core.tool_results import (
    MessageJournal,
    Place,
    SplitMessage,
    is_bulk,
    read_ahead,
    split,
)
from ebbstore.integrations.pydantic_ai.tool_content import is_from_tool
from ebbstore.toolkit.questions import REMOVED

_RECORD = TypeAdapter(ConversationRecord)
_TOOL_CONTENT = "pydantic_ai.capability_content"  # of a tool that may not speak as the user


class Chat(MessageJournal):
    MARK, ROLE = "pydantic_ai", "record"

    def reset(self) -> None:
        super().reset()
        self.messages: dict[str, SplitMessage] = {}
        self._spills: dict[str, MarkedEntry] = {}
        self._record: Meta | None = None

    def add_entry(self, item: MarkedEntry) -> None:
        if "handle" in item.note:
            self._spills[item.note["handle"]] = item
        else:
            super().add_entry(item)

    def add_message(self, message: SplitMessage) -> None:
        self.messages[message.item.note["id"]] = message

    def filled(self, outline: Meta, role: str) -> Meta:
        words = {"part_kind": "text" if role == "response" else "user-prompt"}
        parts = [
            part | ({"args": "{}"} if part["part_kind"].endswith("call") else {"content": REMOVED})
            if "tool_call_id" in part
            else words | {"content": REMOVED}
            for part in outline.get("parts", [{}])
        ]
        return outline | {"kind": role, "parts": parts}

    def add_record(self, item: MarkedEntry, record: Meta) -> None:
        self._record = record

    async def erase_if_unsaved(self) -> None:
        """A run may spill outputs and then fail, or outlive its conversation, before any save."""
        if self._spills and not self._record:
            await self.erase()

    def record(self) -> ConversationRecord | None:
        return record_of(self.id, self._record) if self._record else None

    def expect(self, revision: str | None) -> ConversationRecord | None:
        record = self.record()
        if (record.revision if record else None) != revision:
            raise ConversationConflict(self.id)
        return record

    async def save(
        self, record: ConversationRecord, specs: Sequence[EntrySpec] = ()
    ) -> ConversationRecord:
        dumped = _RECORD.dump_python(record, mode="json", exclude={"conversation_id"})
        saved = record_of(self.id, dumped)  # what cannot be read back must not be written
        asked = record.deferred_tool_requests
        is_waiting = asked and (asked.calls or asked.approvals)
        await self.commit(specs, dumped, state=RunState.WAITING if is_waiting else RunState.OVER)
        return saved

    def line(self, head_id: str, limit: int | None = None) -> list[SplitMessage]:
        line: list[SplitMessage] = []
        id: str | None = head_id
        while id is not None and len(line) != limit:
            if id not in self.messages or len(line) == len(self.messages):
                raise NotFound(f"Conversation {self.id!r} has no entry {id!r}.")
            line.append(self.messages[id])
            id = line[-1].item.note["parent"]
        return line[::-1]

    async def copy(self, head_id: str) -> list[EntrySpec]:
        """The history up to an entry, with the spilled outputs that it names."""
        await read_ahead(self, line := self.line(head_id))
        outputs = [output for stored in line for output in stored.outputs]
        deadlines = await self.deadlines([*outputs, *self._spills.values()])
        specs = [spec for stored in line for spec in await stored.copy(self, deadlines)]
        text = json.dumps([spec.value for spec in specs]) if self._spills else ""
        for handle, item in self._spills.items():
            if json.dumps(handle)[1:-1] in text:
                with suppress(ValueExpired):
                    value, until = await self.read(item), deadlines.get(item.id)
                    specs.append(EntrySpec(item.name, value, item.note, True, until))
        return specs


def record_of(id: str, stored: Meta) -> ConversationRecord:
    return _RECORD.validate_json(json.dumps({**stored, "conversation_id": id}))


def specs_of(entries: Sequence[ConversationEntry], is_in_a_turn: bool) -> list[EntrySpec]:
    runs, specs = {entry.id: entry.message.run_id for entry in entries}, []
    for entry in entries:
        message: Any = ModelMessagesTypeAdapter.dump_python([entry.message], mode="json")[0]
        results = [*_results(message, runs.get(entry.parent_id or ""), entry.message.parts)]
        if is_in_a_turn:
            results += _words(message, entry.message.parts, {each.path[1] for each in results})
        note = {"id": entry.id, "parent": entry.parent_id}
        specs += split(message["kind"], message, note, results)
    return specs


def _words(message: Meta, objects: Sequence[object], taken: set[object]) -> Iterator[Place]:
    """Where it has the user's prompt or the model's text."""
    for index, part in enumerate(message["parts"]):
        repeats = {"user-prompt": "question", "text": "answer"}.get(part["part_kind"])
        if repeats and index not in taken and not is_from_tool(objects[index]):
            yield Place(
                ["parts", index, "content"], None, repeats=repeated_by(part["content"], repeats)
            )


def _results(message: Meta, parent_run: str | None, objects: Sequence[object]) -> Iterator[Place]:
    """Where a message has what tools gave. Their `ToolReturn.content` follows their returns."""
    parts, run, tools, contents = message["parts"], message["run_id"], [], []
    for index, part in enumerate(parts):
        if part["part_kind"] == "tool-return":
            tools.append(part["tool_name"])
            # A provider's own results, and those with a kind, are parsed again. Text would not do.
            if not part.get("tool_kind"):
                yield Place(["parts", index, "content"], tools[-1])
                if is_bulk(part["metadata"]):
                    yield Place(["parts", index, "metadata"], tools[-1], needs_dict=True)
        elif tools and (part["part_kind"] == "user-prompt" or part.get("kind") == _TOOL_CONTENT):
            contents.append(index)
    if marked := [index for index in contents if is_from_tool(objects[index])]:
        contents = marked
    elif not run:
        return  # it was merged from several requests, so its prompts may be the user's
    else:
        if run != parent_run and contents and parts[contents[-1]]["part_kind"] == "user-prompt":
            contents.pop()  # a resumed run puts the user's own prompt there
        del contents[len(tools) :]
    for index in contents:
        if is_bulk(parts[index]["content"]):
            yield Place(["parts", index, "content"], tools[0] if len(set(tools)) == 1 else None)
