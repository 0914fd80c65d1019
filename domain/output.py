"""A tool's output: recorded once, and expired if it is large."""

from dataclasses import dataclass
from datetime import datetime

from ebbstore.domain import records
from ebbstore.domain.event import EntryAdded, EntryAggregate, ExpiryEvent, ValueEvent
from ebbstore.domain.refs import identity


@dataclass(frozen=True, kw_only=True)
class OutputRecorded(EntryAdded, ValueEvent):
    TOPIC = "ebb.output.recorded"
    KIND = "output"
    AGGREGATE = "ebb.output"

    tool: str
    submission: str | None = None
    attempt: int | None = None

    def content(self) -> object:
        return self.KIND, self.tool, identity(self.ref)

    def holder(self) -> str | None:
        return self.submission


@dataclass(frozen=True, kw_only=True)
class OutputExpired(ExpiryEvent):
    TOPIC = "ebb.output.expired"


class ToolOutput(EntryAggregate[OutputRecorded]):
    TOPIC = OutputRecorded.AGGREGATE

    def expire(self, now: datetime) -> None:
        self._happen(OutputExpired, now)

    def record(self) -> records.Output:
        made = self.origin
        return records.Output(self.id, made.conversation, made.tool, made.ref, made.at, made.meta)
