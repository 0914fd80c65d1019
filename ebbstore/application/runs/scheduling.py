"""Setting schedules, and admitting their messages when they are due."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from datetime import datetime, timedelta
from functools import partial

from ebbstore.application.conversations import lineage
from ebbstore.application.runs import retries
from ebbstore.application.values.staging import Staging
from ebbstore.application.writing import entries
from ebbstore.domain.entry import Header
from ebbstore.domain.errors import LimitExceeded, NotFound
from ebbstore.domain.policies import Limits, Retention
from ebbstore.domain.schedules import (
    Schedule,
    ScheduleDeleted,
    ScheduleFired,
    ScheduleSet,
    next_time,
)
from ebbstore.domain.submission import Submission, Terms
from ebbstore.infrastructure import logger, new_id
from ebbstore.infrastructure.blobs.table import Prepared
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database.interface import Connection, damaged_view
from ebbstore.infrastructure.eventlog import log, mapper
from ebbstore.projections import schedules
from ebbstore.projections.view import Query, Row, optional_moment

_SET = [field.name for field in fields(Schedule) if field.name != "last"]


def load(sql: Connection, query: Query) -> list[Schedule]:
    return log.joined(sql, query, _schedule)


def _schedule(row: Row) -> Schedule:
    if not isinstance(event := mapper.decode(*row[2:]), ScheduleSet):
        raise damaged_view("the schedules")
    told = Schedule(**{name: getattr(event, name) for name in _SET})
    return replace(told, message=json.loads(told.message), due=optional_moment(row[0]), last=row[1])


def _named(sql: Connection, name: str) -> Schedule | None:
    return next(iter(load(sql, schedules.named(sql, name))), None)


def put(tx: Transaction, new: Schedule, keep_idle: timedelta | None) -> Schedule:
    """A time that is due stays so, unless the times themselves change."""
    old = _named(tx.sql, new.name)
    if old and old.conversation != new.conversation:
        delete(tx, new.name)
    elif old:
        new = replace(new, last=old.last)
    is_same_time = old and (old.cron, old.tz) == (new.cron, new.tz)
    new = replace(new, due=old.due if old and is_same_time else next_time(new.cron, new.tz, tx.now))
    if repr(new) != repr(old):  # repr tells 1 from True
        conversation = tx.conversation(new.conversation)
        told = {name: getattr(new, name) for name in _SET} | {"message": json.dumps(new.message)}
        conversation.note(ScheduleSet, tx.now, new_id(), **told)
        lineage.save(tx, conversation, keep_idle)
    return new


def delete(tx: Transaction, name: str) -> None:
    if old := _named(tx.sql, name):
        conversation = tx.conversation(old.conversation)
        conversation.note(ScheduleDeleted, tx.now, new_id(), name=name)
        tx.save(conversation)


def due(sql: Connection, now: datetime, limit: int) -> list[Schedule]:
    return load(sql, schedules.due(now, limit))


def fire(
    transactions: Transactions,
    new_staging: Callable[[], Staging],
    limits: Limits,
    schedule: Schedule,
) -> None:
    staging, message = new_staging(), None
    try:
        with suppress(LimitExceeded):  # this process has a lower limit than the one that set it
            message = staging.add(schedule.message, 0)
        transactions.write(partial(_fire, seen=schedule, message=message, limits=limits))
    finally:
        staging.discard()


def _fire(tx: Transaction, seen: Schedule, message: Prepared | None, limits: Limits) -> None:
    if repr(_named(tx.sql, seen.name)) != repr(seen):
        return  # another process came first
    admitted = None
    if not message or tx.conversation(seen.conversation).unsettled >= limits.queued:
        logger.warning("The schedule %r met one of the store's limits, and skips a run.", seen.name)
    elif not _is_unsettled(tx, seen.last):
        header = Header(new_id(), seen.conversation, meta=seen.meta)
        terms = Terms(seen.max_attempts, seen.timeout, seen.queue, priority=seen.priority)
        new = Submission.create(header, tx.now, [message.measure], terms, Retention())
        admitted = entries.add(tx, entries.Draft(new, [message]), limits).id
    conversation, following = (
        tx.conversation(seen.conversation),
        next_time(seen.cron, seen.tz, tx.now),
    )
    fired = {"name": seen.name, "submission": admitted, "due": following}
    conversation.note(ScheduleFired, tx.now, new_id(), **fired)
    tx.save(conversation)


def _is_unsettled(tx: Transaction, id: str | None) -> bool:
    with suppress(NotFound):
        return bool(id and (run := retries.latest(tx, id)) and not run.settled)
    return False
