"""A message: said once, and kept until it is erased."""

from dataclasses import dataclass

from ebbstore.domain import records
from ebbstore.domain.event import EntryAdded, EntryAggregate, ValueEvent
from ebbstore.domain.refs import identity


@dataclass(frozen=True, kw_only=True)
class MessageAppended(EntryAdded, ValueEvent):
    TOPIC = "ebb.message.appended"
    KIND = "message"
    AGGREGATE = "ebb.message"

    role: str
    submission: str | None = None
    attempt: int | None = None

    def content(self) -> object:
        return self.KIND, self.role, identity(self.ref)


class Message(EntryAggregate[MessageAppended]):
    TOPIC = MessageAppended.AGGREGATE

    def record(self) -> records.Message:
        made = self.origin
        return records.Message(self.id, made.conversation, made.role, made.ref, made.at, made.meta)
