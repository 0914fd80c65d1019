"""Turns a caller's arguments into a checked first event, and adds it."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from ebbstore.api.runtime import Runtime
from ebbstore.api.units import unit
from ebbstore.domain import checks, records
from ebbstore.domain.message import MessageAppended
from ebbstore.domain.output import OutputRecorded
from ebbstore.domain.policies import output_deadline
from ebbstore.domain.refs import Attachment, ref_id
from ebbstore.domain.submission_events import SubmissionAdmitted
from ebbstore.infrastructure.entries import Draft
from ebbstore.infrastructure.ids import new_id
from ebbstore.infrastructure.submissions import Fence


def common(conversation: object, key: object, at: object, meta: object) -> dict[str, Any]:
    """The fields that every entry has. They are checked before a value is read."""
    return {
        "originator_id": new_id(),
        "conversation": checks.name(conversation, "conversation"),
        "key": checks.optional_name(key, "key"),
        "at": None if at is None else checks.moment(at, "at"),
        "meta": checks.meta(meta),
    }


def stamp(fields: dict[str, Any], now: datetime, fence: Fence | None = None) -> dict[str, Any]:
    fields["timestamp"], fields["at"] = now, fields["at"] or now
    if fence:
        fields["submission"], fields["attempt"] = fence.id, fence.number
    return fields


async def output(
    runtime: Runtime,
    fields: dict[str, Any],
    value: object,
    tool: object,
    keep: timedelta | None,
    fence: Fence | None = None,
) -> records.Output:
    retention = runtime.engine.retention
    tool = checks.name(tool, "tool")
    keep = retention.outputs if keep is None else checks.duration(keep, "keep")
    async with unit(runtime) as work:
        prepared = await work.prepare(value)
        now = runtime.engine.now()
        expires_at = output_deadline(now, prepared.measure.size, keep, retention.expire_over)
        ref, exact = prepared.measure.describe(ref_id(fields["originator_id"]), expires_at)
        event = OutputRecorded(tool=tool, ref=ref, exact=exact, **stamp(fields, now, fence))
        record: records.Output = (await work.add(Draft(event, [prepared], fence))).record()
    return record


async def message(
    runtime: Runtime,
    fields: dict[str, Any],
    value: object,
    role: object,
    fence: Fence | None = None,
) -> records.Message:
    role = checks.name(role, "role")
    async with unit(runtime) as work:
        prepared = await work.prepare(value)
        ref, exact = prepared.measure.describe(ref_id(fields["originator_id"]))
        stamp(fields, runtime.engine.now(), fence)
        event = MessageAppended(role=role, ref=ref, exact=exact, **fields)
        record: records.Message = (await work.add(Draft(event, [prepared], fence))).record()
    return record


async def submission(
    runtime: Runtime,
    fields: dict[str, Any],
    value: object,
    attachments: Iterable[Attachment],
    max_attempts: int,
    timeout: timedelta,
) -> records.Submission:
    engine, id = runtime.engine, fields["originator_id"]
    fields["max_attempts"] = checks.count(max_attempts, "max_attempts", 1)
    fields["timeout"] = checks.duration(timeout, "timeout", zero=False)
    attached = _attachments(runtime, attachments) if attachments != () else []
    async with unit(runtime) as work:
        room, prepared = engine.limits.submission, []
        for each in (value, *attached):
            prepared.append(await work.prepare(each, room))
            room -= prepared[-1].measure.size
        described = [p.measure.describe(ref_id(id, slot)) for slot, p in enumerate(prepared)]
        event = SubmissionAdmitted(
            ref=described[0][0],
            exact=described[0][1],
            attachments=tuple([ref for ref, _ in described[1:]]),
            keep_attachments=engine.retention.attachments if attached else None,
            ready=not (attached and engine.bucket),
            **stamp(fields, engine.now()),
        )
        record: records.Submission = (await work.add(Draft(event, prepared))).record()
    return record


def _attachments(runtime: Runtime, given: object) -> list[Attachment]:
    limits = runtime.engine.limits
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise checks.wrong_type("attachments", "a list of Attachment", given)
    attached = list(islice(given, limits.attachments + 1))
    if len(attached) > limits.attachments:
        raise limits.exceeded("attachments")
    for each in attached:
        if not isinstance(each, Attachment):
            raise checks.wrong_type("Each attachment", "an Attachment", each)
    return attached
