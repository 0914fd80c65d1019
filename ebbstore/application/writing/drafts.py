"""Checks the arguments of a new entry, prepares its values, and adds it."""

import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from itertools import islice

from ebbstore.application.runtime import Runtime
from ebbstore.application.writing.batches import unit
from ebbstore.application.writing.entries import Draft
from ebbstore.application.writing.units import Unit
from ebbstore.domain import checks, queues, records
from ebbstore.domain.entry import AnyEntry, Header
from ebbstore.domain.message import Message
from ebbstore.domain.output import ToolOutput
from ebbstore.domain.policies import Limits
from ebbstore.domain.records import Purpose
from ebbstore.domain.refs import Attachment
from ebbstore.domain.submission import Fence, Submission, Terms
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.commit.needs import Needs
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.telemetry import meters, traces

MAX_ATTEMPTS, TIMEOUT = 10, timedelta(hours=1)


def header(
    conversation: object, key: object, at: object, meta: object, fence: Fence | None = None
) -> Header:
    """Checked before a value is read."""
    return Header(
        new_id(),
        checks.name(conversation, "conversation"),
        checks.optional_name(key, "key"),
        None if at is None else checks.moment(at, "at"),
        checks.meta(meta),
        (fence.admitted.originator_id, fence.number) if fence else None,
    )


async def output(
    runtime: Runtime,
    header: Header,
    value: object,
    tool: object,
    keep: timedelta | None,
    fence: Fence | None = None,
) -> records.Output:
    tool, keep = checks.name(tool, "tool"), checks.optional_duration(keep, "keep")
    async with unit(runtime) as work:
        draft = await output_draft(work, header, value, tool, keep)
        record: records.Output = (await work.add(draft._replace(fence=fence))).record()
    return record


async def output_draft(
    work: Unit,
    header: Header,
    value: object,
    tool: str,
    keep: timedelta | None = None,
    purpose: Purpose | None = None,
) -> Draft:
    prepared, engine = await work.prepare(value), work.engine
    new = ToolOutput.create(
        header, engine.now(), prepared.measure, tool, keep, engine.retention, purpose
    )
    return Draft(new, [prepared])


async def message(
    runtime: Runtime, header: Header, value: object, role: object, fence: Fence | None = None
) -> records.Message:
    role = checks.name(role, "role")
    async with unit(runtime) as work:
        prepared = await work.prepare(value)
        new = Message.create(header, runtime.engine.now(), prepared.measure, role)
        record: records.Message = (await work.add(Draft(new, [prepared], fence))).record()
    return record


def terms(
    max_attempts: object,
    timeout: object,
    queue: object,
    not_before: object,
    priority: object,
    parent: str | None = None,
) -> Terms:
    return Terms(
        checks.count(max_attempts, "max_attempts", 1),
        checks.duration(timeout, "timeout", zero=False),
        checks.name(queue, "queue"),
        None if not_before is None else checks.moment(not_before, "not_before"),
        parent,
        priority=queues.priority(priority),
    )


async def submission(
    runtime: Runtime,
    header: Header,
    value: object,
    attachments: Iterable[Attachment],
    terms: Terms,
    fence: Fence | None = None,
    command: Callable[[Transaction, Draft, Limits], AnyEntry] | None = None,
    also: Needs | None = None,
) -> records.Submission:
    engine = runtime.engine
    attached = _attachments(attachments, engine.limits) if attachments != () else []
    began = time.perf_counter()
    with traces.admitting(terms.queue, header.conversation) as span:
        if parent := traces.parent(span):
            terms = terms._replace(trace=parent)
        async with unit(runtime) as work:
            used, prepared = 0, []
            for each in (value, *attached):
                prepared.append(await work.prepare(each, used))
                used += prepared[-1].measure.size
            values = [each.measure for each in prepared]
            new = Submission.create(header, engine.now(), values, terms, engine.retention)
            new = new.starting(ready=not (attached and engine.uploads))
            record: records.Submission = (
                await work.add(Draft(new, prepared, fence, command, also=also))
            ).record()
        span.set_attribute("messaging.message.id", record.id)
    meters.admitted(terms.queue, time.perf_counter() - began)
    return record


def _attachments(given: object, limits: Limits) -> list[Attachment]:
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise checks.wrong_type("attachments", "a list of Attachment", given)
    attached = list(islice(given, limits.attachments + 1))
    if len(attached) > limits.attachments:
        raise limits.exceeded("attachments")
    for each in attached:
        if not isinstance(each, Attachment):
            raise checks.wrong_type("Each attachment", "an Attachment", each)
    return attached
