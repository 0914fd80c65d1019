"""Finds the conversations that must go: an erased owner's, and those idle past their retention."""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from ebbstore.application.runs import retries
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.event import Event
from ebbstore.domain.submission_events import SubmissionAdmitted
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.commit import described
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections import conversation_pages, conversations, schedules, shares, streams
from ebbstore.projections.view import PER_QUERY, Query

_BATCH = 32
_LONG_AGO = datetime.min.replace(tzinfo=UTC)


def condemn(tx: Transaction, owner: str) -> list[str]:
    query = conversation_pages.owned(tx.sql, owner)
    found = [each.conversation for each in described.load(tx.sql, query)]
    for conversation in found:
        if conversation.owner != owner:
            raise described.damaged(conversation)
        conversation.condemn(tx.now, new_id())
    tx.repository.tokens.update(each.token for each in found[:PER_QUERY])  # to fetch their keys
    tx.save(*found)
    shares.forget(tx.sql, conversations.share_of(tx.sql, owner))
    return [each.id for each in found]


def _over(sql: Connection, query: Query, now: datetime) -> list[str]:
    """A row that the tick could never act on would keep it going for ever."""
    found = [each.conversation for each in described.load(sql, query)]
    for conversation in found:
        if not conversation.is_over(now):
            raise described.damaged(conversation)
    return [each.id for each in found]


def condemned(sql: Connection) -> list[str]:
    return _over(sql, conversation_pages.condemned(_BATCH), _LONG_AGO)


def due(sql: Connection, now: datetime) -> list[str]:
    return _over(sql, conversation_pages.due(now, _BATCH), now)


def confirmation(transactions: Transactions, name: str) -> Callable[[Transaction], bool]:
    """A command that says whether to erase it now, by the log and not by the view's word alone.

    Nearly all of the log is replayed here, with no lock held.
    """
    token = transactions.read(lambda sql: Repository(sql).confirmed(name)).token
    replayed, reached, parents = Conversation(name), 0, set[str]()

    def apply(conversation: Conversation, event: Event) -> None:
        conversation.apply(event)
        if isinstance(event, SubmissionAdmitted) and event.parent:
            parents.add(event.parent)

    def is_needed(tx: Transaction) -> bool:
        """A parent looks up its children each time that its handler runs again."""
        runs = (retries.latest(tx, id) for id in parents)
        is_live = streams.any_live(tx.sql, token) or schedules.any_in(tx.sql, token)
        return is_live or any(run and not run.settled for run in runs)

    while rows := transactions.read(partial(log.page, after=reached, until=LARGEST, token=token)):
        for row in rows:
            apply(replayed, row.decode())
        reached = rows[-1].position

    def confirm(tx: Transaction) -> bool:
        viewed, logged = tx.conversation(name), replace(replayed)
        if viewed.erased:
            return False
        for _, event in log.events_of(tx.sql, token, reached):
            apply(logged, event)
        if viewed != logged:
            raise described.damaged(viewed)
        if not viewed.is_over(tx.now):
            return False
        if viewed.condemned or not is_needed(tx):
            return True
        viewed.retain(tx.now, new_id(), viewed.keep_idle, busy_at=tx.now)
        tx.save(viewed)
        return False

    return confirm
