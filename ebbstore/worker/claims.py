"""A worker's claims: one command for all of its free slots, and one with each outcome."""

import os
import socket
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from functools import partial

from ebbstore.application.queue import submissions
from ebbstore.application.queue.submissions import Claim
from ebbstore.application.runs.execution import Execution, Then
from ebbstore.application.runtime import Runtime
from ebbstore.domain import checks
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.database.watcher import WORK
from ebbstore.infrastructure.threads.signal import Signal

_MOST = 256  # in one command, which holds the write lock


class Claims:
    def __init__(self, runtime: Runtime, lease: timedelta, queues: tuple[str, ...]) -> None:
        self._runtime, self._lease, self._queues = runtime, lease, queues
        self._since = -1  # the watcher's count of commits before the last claim
        self._reopens: datetime | None = None  # a rate that was used up at the last claim
        owner = f"{socket.gethostname()}:{os.getpid()}"[-checks.MAX_NAME :]
        self._claim = partial(submissions.claim_some, owner=owner, lease=lease, queues=queues)

    async def take(self, free: int) -> list[Execution]:
        self._since, most = self._runtime.transactions.watcher.commits, min(free, _MOST)
        needs = submissions.to_claim(self._queues, most)

        def claim(tx: Transaction) -> list[Claim]:
            claims = self._claim(tx, most=most)
            self._reopens = tx.repository.turns.reopens(self._queues)
            return claims

        return self._attempts(await self._runtime.write(claim, self._release, needs))

    async def take_with(
        self, attempt: Execution, outcome: Callable[[], Awaitable[None]]
    ) -> list[Execution]:
        """Write the outcome, and claim for the slot that it frees in the same commit."""
        claims: list[Claim] = []

        def claim(tx: Transaction) -> None:
            claims[:] = self._claim(tx, most=1)  # it may be run more than once

        attempt.then = Then(
            claim, submissions.to_claim(self._queues), lambda _: self._release(claims)
        )
        try:
            await outcome()
        finally:
            attempt.then = None
        return self._attempts(claims)

    async def give_back(self, attempts: Iterable[Execution]) -> None:
        """In one commit, which no cancellation stops and in which each may fail by itself."""
        self._runtime.submit(*[attempt.release for attempt in attempts])
        await self._runtime.write(lambda tx: None)  # it queues behind them

    def watch(self) -> tuple[Signal, float | None]:
        """Fires once there may be something to claim. Also the seconds until a rate frees."""
        watcher, seen = self._runtime.transactions.watcher, (False, self._reopens)
        now = self._runtime.engine.now()
        left = max((self._reopens - now).total_seconds(), 0) if self._reopens else None
        return watcher.watch(self._prospects, WORK, seen, self._hear, self._since), left

    async def has_work(self) -> bool:
        return (await self._runtime.read(partial(self._prospects, subjects=[])))[WORK][0]

    def _hear(self, tx: Transaction) -> bool | None:
        return not tx.queued.isdisjoint(self._queues) or (None if None in tx.queued else False)

    def _prospects(
        self, sql: Connection, subjects: list[int]
    ) -> dict[int, tuple[bool, datetime | None]]:
        return {WORK: submissions.prospects(sql, self._queues, self._runtime.engine.now())}

    def _attempts(self, claims: list[Claim]) -> list[Execution]:
        return [Execution(self._runtime, claim, self._lease) for claim in claims]

    def _release(self, claims: list[Claim]) -> None:
        self._runtime.submit(*[claim.release for claim in claims])
