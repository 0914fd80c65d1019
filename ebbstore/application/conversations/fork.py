"""Copies a conversation's settled history. The copy shares the values and loads none."""

import secrets
from bisect import insort
from datetime import timedelta
from functools import partial

from ebbstore.application.conversations import lineage, turns
from ebbstore.application.progress import Progress
from ebbstore.application.queue import submissions
from ebbstore.application.values import deadlines
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.entry import Fork
from ebbstore.domain.submission import Submission
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections import aggregates, queue
from ebbstore.projections.lineage import forked_from

_CHECKED = 160  # events in one snapshot, which holds each of them a few times over


def check_source(transactions: Transactions, name: str) -> list[int]:
    """Copies get fresh digests, so the index that leads to them is first held against the log.

    Returns the tokens that the source was itself forked from, which never change.
    """

    def check(sql: Connection, after: int) -> int:
        rows = log.page(sql, after, LARGEST, _CHECKED, token=token)
        log.require_indexed(sql, rows)
        return rows[-1].position if len(rows) == _CHECKED else 0

    token, after = transactions.read(lambda sql: Repository(sql).confirmed(name)).token, 0
    while token and (after := transactions.read(partial(check, after=after))):
        pass
    return transactions.read(partial(forked_from, token=token))


def fork(
    tx: Transaction,
    name: str,
    to: str,
    until: int,
    before: str | None,
    sources: list[int],
    keep_idle: timedelta | None,
    progress: Progress,
) -> None:
    """One transaction, so that the target appears whole or not at all."""
    sql, source = tx.sql, tx.conversation(name, details=True)
    if before:
        submissions.release_due(tx, source.token)  # as a rewind does
    target = tx.conversation(to, details=True)
    source.fork(tx.now, new_id(), target, sources)
    target.inherit_owner(tx.now, new_id(), source)
    later, turn = turns.from_turn(tx, source, before) if before else ({}, None)
    # Unfinished work stays behind, with all that its attempts did.
    unsettled = queue.unsettled(sql, source.token) if source.unsettled else {}
    cut = turns.cut(tx, source.token, later | unsettled, turn)
    lineage.save(tx, target, keep_idle, source)
    copied: set[str] = set()
    into = Fork(tx.now, to, target.token, new_id()[:12], secrets.token_hex(), copied.__contains__)
    done, delayed = 0, list[tuple[int, str]]()
    for entries in turns.shown(tx, source.token, cut, 0, until):
        linked = list({id for entry, _ in entries for id in entry.links() if id} - cut.turns)
        copied.clear()
        for id, (first, shown) in aggregates.shown(sql, linked).items():
            if cut.shows(first.position, shown) and first.position <= until:
                copied.add(id)
        due = deadlines.of_own_values(sql, [e for e, expired in entries if not expired], tx.now)
        for entry, expired in entries:
            if entry.settled and not cut.takes(entry):
                if isinstance(entry, Submission):
                    _take_turns(tx, delayed, entry.origin.entry)
                    if entry.place > entry.origin.entry:
                        insort(delayed, (entry.place, into.id(entry.id)))
                tx.save(entry.copy(into, tx.next_position, expired, due.get(entry.id)))
        progress("entries", done := done + len(entries), max(done, source.entries))
        del entries  # or two steps' would be held at once
    _take_turns(tx, delayed, LARGEST)
    if source.paused and before is None and until == LARGEST:
        target.pause(tx.now, new_id())  # after the copies, so that it revives none of them
        tx.save(target)


def _take_turns(tx: Transaction, delayed: list[tuple[int, str]], before: int) -> None:
    """`delayed` are copies, by their originals' places. They keep that order among the turns."""
    while delayed and delayed[0][0] < before:
        turn: Submission = tx.repository.entry(delayed.pop(0)[1], "submission")
        turn.came_due(tx.now, tx.next_position)
        tx.save(turn)
