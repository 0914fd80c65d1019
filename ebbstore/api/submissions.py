"""`store.submissions`"""

import builtins
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from functools import partial

from ebbstore.api.attempt import AsyncAttempt, Attempt
from ebbstore.api.bridge import Blocking, Section, blocking, blocking_feed, finish
from ebbstore.application.progress import Access
from ebbstore.application.queue import submissions
from ebbstore.application.reading import answers, records
from ebbstore.application.reading.submission_feed import SubmissionFeed
from ebbstore.application.runs import commands, execution, retries
from ebbstore.application.runs.execution import Execution
from ebbstore.application.runtime import Feed
from ebbstore.application.writing import drafts
from ebbstore.application.writing.batches import require_no_batch, unit
from ebbstore.domain import checks, submission
from ebbstore.domain.entry import Header
from ebbstore.domain.errors import InvalidInput
from ebbstore.domain.records import DEFAULT_QUEUE, ReconcileReport, Submission, SubmissionState
from ebbstore.domain.refs import Attachment, Meta, Value, ValueInput, or_scalar
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.commit.needs import Needs
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.projections import census, listings
from ebbstore.projections.view import Query

LEASE = timedelta(seconds=30)
QUEUES = (DEFAULT_QUEUE,)


class AsyncSubmissions(Section):
    async def admit(
        self,
        conversation: str,
        message: ValueInput,
        *,
        attachments: Iterable[Attachment] = (),
        key: str | None = None,
        meta: Meta | None = None,
        max_attempts: int = drafts.MAX_ATTEMPTS,
        timeout: timedelta = drafts.TIMEOUT,
        queue: str = DEFAULT_QUEUE,
        not_before: datetime | None = None,
        priority: int = 0,
    ) -> Submission:
        """Queue work for the conversation. The timeout runs from the first claim.

        A higher `priority` goes first. It never reorders a conversation, but hurries it along.
        """
        header = drafts.header(conversation, key, None, meta)
        terms = drafts.terms(max_attempts, timeout, queue, not_before, priority)
        return await drafts.submission(self._runtime, header, message, attachments, terms)

    async def get(self, id: str) -> Submission:
        """The submission as it stands."""
        return (await records.submission(self._runtime, id))[1]

    async def get_many(self, ids: Iterable[str]) -> dict[str, Submission]:
        """By id, those of these submissions that exist."""
        chosen = checks.record_ids(ids, "submission")

        def read(sql: Connection) -> list[Submission]:
            return records.of_submissions(sql, Repository(sql).find_many(chosen, "submission"))

        return {each.id: each for each in await self._runtime.read(read)} if chosen else {}

    async def answer(self, id: str) -> Value | None:
        """The whole final answer of a completed run. None if it gave none, or has not completed.

        That is its stream's message or its last message of the role "assistant", whichever came
        later. Of an agent's turn it is what the model said after its last tool had ended.
        """
        run, _ = await records.submission(self._runtime, id)
        if run.joined_to:
            run, _ = await records.submission(self._runtime, run.joined_to)
        return await self._runtime.call(partial(answers.final, self._engine.reader, run.record()))

    def follow(self, id: str) -> Feed[Submission]:
        """The submission now, and again when its state, attempt or stream changes, to its end."""
        return SubmissionFeed(self._runtime, id, None)

    async def wait(self, id: str, timeout: timedelta | float | None = None) -> Submission:
        """The submission, once it has settled. `timeout` is real time, and may be in seconds."""
        async for found in SubmissionFeed(self._runtime, id, checks.seconds(timeout, "timeout")):
            last = found
        return last

    async def unready(
        self, *, after: Submission | None = None, limit: int = 100
    ) -> builtins.list[Submission]:
        """Those whose attachments have not reached the bucket yet."""
        return await self._list("unready", after, limit)

    async def runnable(
        self, *, after: Submission | None = None, limit: int = 100
    ) -> builtins.list[Submission]:
        """Those that wait only for a worker or a limit, oldest first: one of each conversation."""
        return await self._list("runnable", after, limit)

    async def running(
        self, *, after: Submission | None = None, limit: int = 100
    ) -> builtins.list[Submission]:
        """Those that an attempt owns."""
        return await self._list("running", after, limit)

    async def expired(
        self, *, after: Submission | None = None, limit: int = 100
    ) -> builtins.list[Submission]:
        """Running ones whose lease has run out."""
        return await self._list("expired", after, limit)

    async def list(
        self,
        *,
        state: str | None = None,
        conversation: str | None = None,
        queue: str | None = None,
        after: Submission | None = None,
        limit: int = 100,
    ) -> builtins.list[Submission]:
        """Those that match all that is given, settled or not, oldest first.

        The cost does not grow with settled history, but with `conversation` it steps over that
        conversation's other entries.
        """
        if state is not None and state not in tuple(SubmissionState):
            raise InvalidInput(f"state must be one of {', '.join(SubmissionState)}.")
        wanted = None if state is None else SubmissionState(state)
        name = checks.optional_name(conversation, "conversation")
        queue = checks.optional_name(queue, "queue")

        def query(sql: Connection, after: int, limit: int) -> Query:
            token = None if name is None else Repository(sql).conversation(name).token
            return listings.matching(sql, wanted, token, queue, after, limit)

        return await self._page(query, after, limit)

    async def counted_as(
        self, count: str, *, after: Submission | None = None, limit: int = 100
    ) -> builtins.list[Submission]:
        """Those in one count of `QueueStats`, in all queues: oldest first, but failures newest."""
        if not isinstance(count, str) or count not in census.COUNTS:
            raise InvalidInput(f"count must be one of {', '.join(census.COUNTS)}.")
        now = self._engine.now
        return await self._page(
            lambda sql, *page: census.members(sql, count, now(), *page), after, limit
        )

    async def claim(
        self, owner: str, *, lease: timedelta = LEASE, queues: Iterable[str] = QUEUES
    ) -> AsyncAttempt | None:
        """Start or resume an attempt at the submission whose turn it is in these queues, if any.

        `owner` is a label for the log, and need not be unique. Waiting and delayed submissions, and
        those of other queues, do not slow a claim.
        """
        owner, lease = checks.name(owner, "owner"), checks.duration(lease, "lease", zero=False)
        names = QUEUES if queues is QUEUES else checks.queues(queues)
        command = partial(submissions.claim, owner=owner, lease=lease, queues=names)
        needs = submissions.to_claim(names)
        while (claim := await self._runtime.write(command, self._release, needs)) is True:
            pass
        if not claim:
            return None
        execution.current.set(claimed := Execution(self._runtime, claim, lease))
        return AsyncAttempt(claimed)

    async def abort(self, id: str) -> None:
        """Settle it as aborted, or ask its attempt to stop. Its children are aborted too."""
        async with unit(self._runtime) as work:
            named = Needs(named=[checks.record_id(id, "submission")])
            await work.run(partial(submissions.abort, id=id), named)

    async def signal(self, id: str, name: str, value: ValueInput | float | None) -> None:
        """Give the value that its `wait_for(name)` returns. The first value for a name wins.

        It takes the same values as a step gives, and is stored as a retracted output. A signal for
        a joined submission goes to the run that it joined.
        """
        name, runtime = checks.name(name, "name"), self._runtime
        target, _ = await records.submission(runtime, id)
        header = Header(new_id(), target.origin.conversation, author=(target.id, None))
        async with unit(runtime) as work:
            draft = await drafts.output_draft(work, header, or_scalar(value), name, None, "signal")
            await work.add(
                draft._replace(command=commands.signal, also=commands.to_signal(target, name))
            )

    async def retry(self, id: str) -> Submission:
        """The successor of a failed or aborted submission, with its message and finished steps."""
        require_no_batch(self._runtime, "A retry")
        retry = partial(retries.retry, id=id, limits=self._engine.limits)
        return (await self._runtime.write(retry)).record()

    async def reconcile(self) -> ReconcileReport:
        """Requeue or settle each submission whose lease has run out, and finish unready ones.

        Its stream is interrupted. It is then aborted if that was asked for, failed if its attempts
        or its time are spent, and otherwise queued at the head of its conversation. Unlike a
        worker, this call gives owners no time to renew. A damaged row is logged, counted in
        `errors` and skipped.
        """
        return await self._runtime.call_slow(self._engine.recovery.reconcile, Access.WRITE)

    def _release(self, claim: submissions.Claim | bool) -> None:
        if isinstance(claim, submissions.Claim):
            self._runtime.submit(claim.release)

    async def _list(
        self, name: listings.Listing, after: object, limit: int
    ) -> builtins.list[Submission]:
        now = self._engine.now
        return await self._page(
            lambda sql, *page: listings.listing(sql, name, now(), *page), after, limit
        )

    async def _page(
        self, query: Callable[[Connection, int, int], Query], after: object, limit: int
    ) -> builtins.list[Submission]:
        if after is not None and not isinstance(after, Submission):
            raise checks.wrong_type("after", "the last Submission of the page before", after)
        limit = checks.count(limit, "limit")

        def read(sql: Connection) -> list[Submission]:
            position = (after.position or _get(sql, after.id).origin.entry) if after else 0
            found = Repository(sql).submissions(query(sql, position, limit))
            return records.of_submissions(sql, found)

        return await self._runtime.read(read)


def _get(sql: Connection, id: str) -> submission.Submission:
    found: submission.Submission = Repository(sql).entry(id, "submission")
    return found


class Submissions(Blocking[AsyncSubmissions]):
    admit = blocking(AsyncSubmissions.admit)
    get = blocking(AsyncSubmissions.get)
    get_many = blocking(AsyncSubmissions.get_many)
    answer = blocking(AsyncSubmissions.answer)
    follow = blocking_feed(AsyncSubmissions.follow)
    wait = blocking(AsyncSubmissions.wait)
    unready = blocking(AsyncSubmissions.unready)
    runnable = blocking(AsyncSubmissions.runnable)
    running = blocking(AsyncSubmissions.running)
    expired = blocking(AsyncSubmissions.expired)
    list = blocking(AsyncSubmissions.list)
    counted_as = blocking(AsyncSubmissions.counted_as)
    signal = blocking(AsyncSubmissions.signal)
    retry = blocking(AsyncSubmissions.retry)
    abort = blocking(AsyncSubmissions.abort)
    reconcile = blocking(AsyncSubmissions.reconcile)

    def claim(
        self, owner: str, *, lease: timedelta = LEASE, queues: Iterable[str] = QUEUES
    ) -> Attempt | None:
        """Start or resume an attempt at the submission whose turn it is in these queues, if any."""
        attempt = finish(self._inner.claim(owner, lease=lease, queues=queues))
        return Attempt(attempt) if attempt else None
