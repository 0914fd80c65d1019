"""Pydantic AI's ConversationStore interface."""

import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import TypeVar

from cachetools import LRUCache
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
    ConversationStore,
)
from pydantic_ai.messages import ModelMessagesTypeAdapter

from ebbstore import AsyncStore, NotFound
from ebbstore.integrations.core.journal import EntrySpec, Journals
from ebbstore.integrations.core.tool_results import load_all
from ebbstore.integrations.pydantic_ai.chat import Chat, record_of, specs_of
from ebbstore.toolkit import Bridge, check_count, check_thread_id
from ebbstore.toolkit.entries import PAGE

T = TypeVar("T")

_HINTS = 10_000


class EbbConversationStore(ConversationStore):
    """Each conversation holds its whole history, so a fork outlives the erasure of its source.

    `keep` replaces Retention.outputs.
    """

    def __init__(self, store: AsyncStore, *, keep: timedelta | None = None) -> None:
        self._store, self._journals = store, Journals(Chat, Bridge(store), keep)
        # Pydantic AI asks for an entry by its id alone, just after reading what points at it.
        self._hints = LRUCache[str, str](_HINTS)

    async def conversation(self, conversation_id: str) -> str:
        """The ebbstore conversation that holds it now."""
        return await self._store.conversations.of_thread(_id(conversation_id))

    async def _use(self, conversation_id: str, work: Callable[[Chat], Awaitable[T]]) -> T:
        return await self._journals.use(_id(conversation_id), work)

    async def read_record(self, conversation_id: str) -> ConversationRecord | None:
        async def read(journal: Chat) -> ConversationRecord | None:
            return journal.record()

        if record := await self._use(conversation_id, read):
            self._hint(conversation_id, *record.branches, record.head_id)
        return record

    async def read_records(
        self, *, scope: str | None = None, limit: int | None = None
    ) -> Sequence[ConversationRecord]:
        most = None if limit is None else check_count(limit, "limit")
        if most == 0:
            return []
        if most and (records := await self._most_recent(scope, most)) is not None:
            return records
        records = [
            record_of(id, stored)
            async for id, _, stored in self._journals.last_records()
            if scope in (None, stored["scope"])
        ]
        return _newest(records, most)

    async def _most_recent(self, scope: str | None, most: int) -> list[ConversationRecord] | None:
        """None if one page cannot tell. A second could miss a conversation that is being saved."""
        records: list[ConversationRecord] = []
        page = await self._store.conversations.list(order="recent", limit=PAGE)
        lasts, read = {}, 0
        for index, found in enumerate(page):
            if len(records) == most and records[-1].updated_at > found.active_at:
                return records
            if index == read:
                read = max(2 * most, 8 * read)
                lasts = await self._journals.last_records_of(page[index:read])
            if last := lasts.get(found.id):
                record = record_of(last.id, last.record)
                if record.updated_at > found.active_at:
                    return None  # the store's clock is behind, so its order proves nothing
                if scope in (None, record.scope):
                    records = _newest([*records, record], most)
        return records if len(page) < PAGE else None

    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        id = _id(record.conversation_id)
        needed = {record.head_id, *record.branches, *[entry.parent_id for entry in new_entries]}
        needed -= {entry.id for entry in new_entries}
        copies: dict[str, list[EntrySpec]] = {}
        source = await self._source(record) if expected_revision is None else None

        async def write(journal: Chat) -> str | None:
            """Returns an entry that must first be copied from another conversation."""
            stored = journal.expect(expected_revision)
            for entry_id in needed:
                if entry_id and entry_id not in journal.messages and entry_id not in copies:
                    return entry_id
            kept = stored or record
            copied = [spec for specs in copies.values() for spec in specs]
            updated = replace(record, title=kept.title, metadata=kept.metadata)
            if source:
                await journal.descend_from(source)
            await journal.save(updated, [*copied, *specs_of(new_entries, journal.is_in_a_turn)])
            return None

        while missing := await self._journals.use(id, write):  # once for each needed entry
            try:
                copies[missing] = await self._find(missing, Chat.copy, record.forked_from)
            except NotFound:
                raise ConversationConflict(id) from None

    async def _source(self, fork: ConversationRecord) -> str | None:
        """A fork into another scope is someone else's, and must not get its source's owner."""
        source = await self.read_record(fork.forked_from) if fork.forked_from else None
        if not source or source.scope != fork.scope:
            return None
        return await self.conversation(source.conversation_id)

    async def write_details(
        self,
        conversation_id: str,
        details: ConversationDetails,
        *,
        expected_revision: str,
        expected: ConversationDetails | None = None,
    ) -> ConversationRecord:
        if unknown := {*details, *(expected or {})} - {"title", "metadata"}:
            raise NotImplementedError(f"These details are not stored: {sorted(unknown)}.")

        async def write(journal: Chat) -> ConversationRecord:
            stored = journal.expect(expected_revision)
            if not stored or any(getattr(stored, k) != v for k, v in (expected or {}).items()):
                raise ConversationConflict(conversation_id)
            return await journal.save(replace(stored, **details))

        return await self._use(conversation_id, write)

    async def delete(self, conversation_id: str, *, scope: str | None = None) -> None:
        """Also erases the spilled outputs of a conversation that was never saved."""
        await super().delete(conversation_id, scope=scope)
        await self._use(conversation_id, Chat.erase_if_unsaved)

    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        """Erase the conversation. Raises Pinned under a legal hold."""

        async def delete(journal: Chat) -> None:
            stored = journal.expect(expected_revision)
            found = await journal.store.conversations.get(journal.name)
            if not (stored and found):
                raise ConversationConflict(conversation_id)
            if not found.pinned:
                # An erasure cannot compare and swap, so the revision is used up first.
                await journal.save(replace(stored, revision=str(uuid.uuid4())))
            await journal.erase()

        await self._use(conversation_id, delete)

    async def read_entry(self, entry_id: str) -> ConversationEntry:
        return (await self.read_history(entry_id, limit=1))[0]

    async def read_history(
        self, head_id: str | None, *, limit: int | None = None
    ) -> list[ConversationEntry]:
        async def read(journal: Chat, head_id: str) -> list[ConversationEntry]:
            line = journal.line(head_id, limit)
            dumped = await load_all(journal, line)
            messages = ModelMessagesTypeAdapter.validate_python(dumped)
            self._hint(journal.id, line[0].item.note["parent"])
            return [
                ConversationEntry(
                    id=stored.item.note["id"], parent_id=stored.item.note["parent"], message=m
                )
                for stored, m in zip(line, messages, strict=True)
            ]

        if head_id is None or (limit is not None and check_count(limit, "limit") == 0):
            return []
        return await self._find(head_id, read)

    def _hint(self, conversation_id: str, *entry_ids: str | None) -> None:
        self._hints.update(dict.fromkeys(filter(None, entry_ids), conversation_id))

    async def _find(
        self,
        entry_id: str,
        work: Callable[[Chat, str], Awaitable[T]],
        likely: str | None = None,
    ) -> T:
        """Runs `work` on a conversation that has the entry. At worst it tries them all."""

        def attempt(journal: Chat) -> Awaitable[T]:
            return work(journal, entry_id)

        for id in filter(None, (likely, self._hints.get(entry_id))):
            with suppress(NotFound):
                return await self._journals.use(_id(id), attempt)
        async for id, _, _ in self._journals.last_records():
            with suppress(NotFound):
                return await self._journals.use(id, attempt)
        raise NotFound(f"No conversation has the entry {entry_id!r} and all those before it.")


def _newest(records: list[ConversationRecord], most: int | None) -> list[ConversationRecord]:
    return sorted(records, key=lambda record: record.updated_at, reverse=True)[:most]


def _id(conversation_id: object) -> str:
    return check_thread_id(conversation_id, "conversation_id")
