"""Reading and changing a conversation as a whole."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from ebbstore.application.conversations import lineage
from ebbstore.domain import generations, records
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.conversation_events import EntryAnnotated
from ebbstore.domain.errors import NotFound
from ebbstore.domain.refs import Meta
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.commit import described
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.projections import conversation_pages, queue, timeline
from ebbstore.projections.view import Query


def listed(sql: Connection, query: Query) -> list[records.Conversation]:
    return [each.record() for each in described.load(sql, query)]


def get(sql: Connection, name: str) -> records.Conversation | None:
    found = listed(sql, conversation_pages.named(sql, name))
    if not found:
        Repository(sql).conversation(name)  # raises if its row is only damaged
    return found[0] if found else None


def of_thread(sql: Connection, thread: str) -> str:
    return generations.current(thread, Repository(sql).conversation).id


def change(
    tx: Transaction,
    name: str,
    command: Callable[[Conversation, datetime, str], None],
    keep_idle: timedelta | None,
) -> None:
    """The command gets the time, and an id for its event."""
    conversation = tx.conversation(name, details=True)
    existed, owner = bool(conversation.active_at), conversation.owner
    command(conversation, tx.now, new_id())
    lineage.save(tx, conversation, keep_idle)
    if existed and conversation.owner != owner:
        lineage.hand_down_owner(tx, conversation, owner)


def is_owned(repository: Repository, name: str, owner: str) -> bool:
    found = repository.conversation(name, details=True)
    return found.owner == owner and not found.condemned


def take(tx: Transaction, name: str, owner: str, keep_idle: timedelta | None) -> None:
    generations.require_reached(name, tx.repository.conversation)
    found = tx.repository.conversation(name)
    has_entries = bool(found.token and (found.entries or timeline.has_entries(tx.sql, found.token)))
    change(tx, name, partial(Conversation.take, owner=owner, has_entries=has_entries), keep_idle)


def annotate(tx: Transaction, name: str, id: str, notes: Meta | None) -> None:
    conversation = tx.conversation(name)
    conversation.require_writable()
    first, _ = tx.repository.shown([id]).get(id) or (None, None)
    if not first or first.token != conversation.token:
        raise NotFound(f"Conversation {name!r} has no entry with the id {id!r}.")
    conversation.note(EntryAnnotated, tx.now, new_id(), id=id, entry=first.position, meta=notes)
    tx.save(conversation)


def retain(tx: Transaction, name: str, keep: timedelta | None) -> None:
    conversation = tx.conversation(name)
    last = tx.repository.submissions(queue.last_settled(conversation.token))
    outcome = last[0].outcome if last else None
    conversation.retain(tx.now, new_id(), keep, outcome.timestamp if outcome else None)
    tx.save(conversation)
