"""`store.messages`"""

from datetime import datetime

from ebbstore.api.bridge import Blocking, Section, blocking
from ebbstore.application.writing import drafts
from ebbstore.domain import message
from ebbstore.domain.records import Message
from ebbstore.domain.refs import Meta, ValueInput
from ebbstore.infrastructure.commit.repository import Repository


class AsyncMessages(Section):
    async def append(
        self,
        conversation: str,
        role: str,
        value: ValueInput,
        *,
        key: str | None = None,
        at: datetime | None = None,
        meta: Meta | None = None,
    ) -> Message:
        """Add a message. It is kept until its conversation is erased."""
        header = drafts.header(conversation, key, at, meta)
        return await drafts.message(self._runtime, header, value, role)

    async def get(self, id: str) -> Message:
        """The message's record, without its value."""
        found: message.Message = await self._runtime.read(
            lambda sql: Repository(sql).entry(id, "message")
        )
        return found.record()


class Messages(Blocking[AsyncMessages]):
    append = blocking(AsyncMessages.append)
    get = blocking(AsyncMessages.get)
