"""Schedules: a message that is admitted at each time that a cron expression gives."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from ebbstore.domain import checks
from ebbstore.domain.conversation_events import Opening
from ebbstore.domain.errors import InvalidInput, LimitExceeded
from ebbstore.domain.event import Event
from ebbstore.domain.records import DEFAULT_QUEUE
from ebbstore.domain.refs import Meta
from ebbstore.domain.text import CONTAINERS, compact_json, least_json_size, to_bytes

MAX_MESSAGE = 32 * 1024  # bytes of JSON, since its event holds it


@dataclass(frozen=True)
class Schedule:
    """`due` is its next time. `last` is the id of the submission that it admitted last."""

    name: str
    conversation: str
    message: Any
    cron: str
    tz: str
    meta: Meta | None
    max_attempts: int
    timeout: timedelta
    queue: str
    priority: int
    due: datetime | None = None
    last: str | None = None


class ScheduleSet(Opening):
    """`message` is JSON text."""

    TOPIC = "ebb.schedule.set"

    name: str
    message: str
    cron: str
    tz: str
    meta: Meta | None = None
    max_attempts: int
    timeout: timedelta
    queue: str = DEFAULT_QUEUE
    priority: int = 0
    due: datetime | None = None


class ScheduleFired(Event):
    """A time came. `submission` is None if the one before was unsettled. `due` is the next."""

    TOPIC = "ebb.schedule.fired"

    name: str
    submission: str | None = None
    due: datetime | None = None


class ScheduleDeleted(Event):
    TOPIC = "ebb.schedule.deleted"

    name: str


def message_text(message: object) -> str:
    if not isinstance(message, (str, *CONTAINERS)):
        raise checks.wrong_type("A schedule's message", "text, a list or a dict", message)
    is_vast = least_json_size(message) > MAX_MESSAGE
    if is_vast or len(to_bytes(text := compact_json(message))) > MAX_MESSAGE:
        raise LimitExceeded(f"A schedule's message may have at most {MAX_MESSAGE:,} bytes as JSON.")
    return text


def next_time(cron: str, tz: str, after: datetime) -> datetime | None:
    """A time that the clocks skip comes when they jump, and one that they repeat comes once."""
    try:
        zone = ZoneInfo(tz)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidInput(f"tz {tz!r} is not a time zone, such as 'Europe/Paris'.") from None
    if len(cron.split()) != 5:  # the library would take a sixth for seconds
        raise InvalidInput(f"cron {cron!r} is not a cron expression: it needs five fields.")
    try:
        times = (each.astimezone(UTC) for each in CronSim(cron, after.astimezone(zone)))
        return next((each for each in times if each > after), None)
    except CronSimError as error:
        raise InvalidInput(f"cron {cron!r} is not a cron expression: {error}.") from None
