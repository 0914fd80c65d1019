"""The records of submissions and streams, with what their aggregates do not hold."""

from ebbstore.application.runtime import Runtime
from ebbstore.domain import checks, records
from ebbstore.domain.stream import Stream
from ebbstore.domain.submission import Submission
from ebbstore.domain.submission_events import SubmissionRequeued
from ebbstore.infrastructure.commit.needs import Needs
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection, damaged_view
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections.view import slices


async def submission(runtime: Runtime, id: object) -> tuple[Submission, records.Submission]:
    def load(repository: Repository) -> tuple[Submission, records.Submission]:
        found = repository.entry(id, "submission")
        return found, of_submissions(repository.sql, [found])[0]

    return await runtime.load(load, Needs(named=[checks.record_id(id, "submission")]))


def of_submissions(sql: Connection, submissions: list[Submission]) -> list[records.Submission]:
    """With the error of the attempt before, which only its event has, while a retry is delayed."""
    found = {each.id: each.record() for each in submissions}
    delayed = [each.position for each in found.values() if each.not_before and each.attempts]
    for some in slices(delayed):
        for row in log.lasts(sql, some):
            if isinstance(event := row.decode(), SubmissionRequeued):
                found[row.id] = records.amend(found[row.id], retry_error=event.error)
    return list(found.values())


def needs_of_stream(id: object) -> Needs:
    ids = [checks.record_id(id, "stream")]
    return Needs(streams=ids, progress=ids)


def of_streams(repository: Repository, streams: list[Stream]) -> list[records.Stream]:
    """The log does not count a live stream's chunks, so they are counted here."""
    found = {each.origin.entry: each.record() for each in streams}
    live = [each.origin.entry for each in streams if not each.settled]
    for entry, (viewed, stored, _) in zip(live, repository.progress(live), strict=True):
        # A damaged index that hides a stream's end would make it pass for a live one.
        if not viewed or viewed.state != found[entry].state:
            raise damaged_view(f"stream {found[entry].id}")
        found[entry] = records.amend(found[entry], chunk_count=stored)
    return list(found.values())
