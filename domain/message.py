"""A message: said once, and kept until it is erased."""

from datetime import datetime
from typing import Self

from ebbstore.domain import records
from ebbstore.domain.entry import EntryAggregate, Header, Written
from ebbstore.domain.refs import Measure, identity, ref_id


class MessageAppended(Written):
    TOPIC = "ebb.message.appended"
    KIND = "message"

    role: str

    def content(self) -> object:
        return self.KIND, self.role, identity(self.ref)


class Message(EntryAggregate[MessageAppended]):
    TOPIC = "ebb.message"

    @classmethod
    def create(cls, header: Header, now: datetime, value: Measure, role: str) -> Self:
        ref, exact = value.describe(ref_id(header.id))
        return cls.begin(MessageAppended(role=role, ref=ref, exact=exact, **header.written(now)))

    def record(self) -> records.Message:
        made = self.origin
        return records.Message(self.id, made.conversation, made.role, made.ref, made.at, made.meta)
