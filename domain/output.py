"""A tool's output: recorded once, and expired if it is large."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Self

from ebbstore.domain import records
from ebbstore.domain.entry import (
    EntryAdded,
    EntryAggregate,
    ExpiryEvent,
    Header,
    Mark,
    Marking,
    ValueEvent,
)
from ebbstore.domain.policies import Retention, output_deadline
from ebbstore.domain.records import Purpose, amend
from ebbstore.domain.refs import Measure, identity, ref_id


class OutputRecorded(EntryAdded, ValueEvent, Marking):
    """A step's result and a signal's value have their name as `tool`."""

    TOPIC = "ebb.output.recorded"
    KIND = "output"

    tool: str
    submission: str | None = None
    attempt: int | None = None
    purpose: Purpose | None = None

    def marks(self) -> Iterable[Mark]:
        if self.submission and not self.copied and self.purpose in ("step", "signal"):
            yield Mark(self.submission, self.purpose, self.tool)

    def content(self) -> object:
        return self.KIND, self.tool, identity(self.ref)

    def holder(self) -> str | None:
        return None if self.copied else self.submission


class OutputExpired(ExpiryEvent):
    TOPIC = "ebb.output.expired"


class ToolOutput(EntryAggregate[OutputRecorded]):
    TOPIC = "ebb.output"

    @classmethod
    def create(
        cls,
        header: Header,
        now: datetime,
        value: Measure,
        tool: str,
        keep: timedelta | None,
        retention: Retention,
        purpose: Purpose | None = None,
    ) -> Self:
        keep = retention.outputs if keep is None else keep
        expires_at = output_deadline(now, value.size, keep, retention.expire_over)
        ref, exact = value.describe(ref_id(header.id), expires_at)
        fields = header.fields(now)
        return cls.begin(OutputRecorded(tool=tool, ref=ref, exact=exact, purpose=purpose, **fields))

    @classmethod
    def handed_on(cls, event: OutputRecorded, id: str, now: datetime, successor: str) -> Self:
        """A step's result or a signal, as a retry's own. It shares the value, for as long again."""
        due = event.ref.expires_at and max(event.ref.expires_at, event.timestamp)
        ref = amend(event.ref, id=ref_id(id), expires_at=due and now + (due - event.timestamp))
        own = {"originator_id": id, "timestamp": now, "ref": ref}
        return cls.begin(amend(event, submission=successor, attempt=None, **own))

    def expire(self, now: datetime) -> None:
        self._trigger(OutputExpired, now)

    def record(self) -> records.Output:
        made = self.origin
        return records.Output(self.id, made.conversation, made.tool, made.ref, made.at, made.meta)
