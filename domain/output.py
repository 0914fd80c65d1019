"""A tool's output: recorded once, and expired if it is large."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Self

from ebbstore.domain import records
from ebbstore.domain.entry import (
    EntryAggregate,
    ExpiryEvent,
    Header,
    Mark,
    Written,
)
from ebbstore.domain.policies import Retention, output_deadline
from ebbstore.domain.records import Purpose
from ebbstore.domain.refs import Measure, identity, ref_id


class OutputRecorded(Written):
    """A step's result and a signal's value have their name as `tool`."""

    TOPIC = "ebb.output.recorded"
    KIND = "output"

    tool: str
    purpose: Purpose | None = None

    def marks(self) -> Iterable[Mark]:
        if self.submission and not self.copied and self.purpose in ("step", "signal"):
            return [Mark(self.submission, self.purpose, self.tool)]
        return super().marks()

    def content(self) -> object:
        return self.KIND, self.tool, identity(self.ref)

    def holder(self, slot: int = 0) -> str | None:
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
        fields = header.written(now)
        return cls.begin(OutputRecorded(tool=tool, ref=ref, exact=exact, purpose=purpose, **fields))

    def expire(self, now: datetime) -> None:
        self._trigger(OutputExpired, now)

    def record(self) -> records.Output:
        made = self.origin
        return records.Output(self.id, made.conversation, made.tool, made.ref, made.at, made.meta)
