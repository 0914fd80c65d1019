"""How a conversation begins: what it inherits, and how long it is kept."""

from datetime import timedelta

from ebbstore.domain import generations
from ebbstore.domain.conversation import Conversation
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.commit import described
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.projections import lineage, timeline


def save(
    tx: Transaction,
    conversation: Conversation,
    keep_idle: timedelta | None,
    source: Conversation | None = None,
) -> None:
    """If this opens it, its source's retention is written down with it, or else the store's."""
    if conversation.pending_events and conversation.token == tx.next_position:
        if source and source.retained:
            conversation.retain(tx.now, new_id(), source.keep_idle)
        elif keep_idle:
            conversation.retain(tx.now, new_id(), keep_idle)
    tx.save(conversation)


def hand_down_owner(tx: Transaction, source: Conversation, before: str | None) -> None:
    """To what came from it and has no owner, and to its sub-agents' that had its last."""
    heirs = [source]
    while heirs:
        is_fork = lineage.derived(tx.sql, heirs.pop().token)
        for heir in described.at(tx.sql, sorted(is_fork)):
            if heir.follows_owner(before, source.owner, is_fork=is_fork[heir.token]):
                heir.update(tx.now, new_id(), {"owner": source.owner})
                tx.save(heir)
                heirs.append(heir)


def spawn(tx: Transaction, parent: str, into: Conversation, keep_idle: timedelta | None) -> None:
    """A conversation whose first entry is a child becomes its parent's owner's too."""
    if into.active_at and timeline.has_entries(tx.sql, into.token):
        return
    name = tx.repository.entry(parent, "submission").origin.conversation
    source = tx.conversation(name, details=True)
    source.spawn(tx.now, new_id(), child := tx.conversation(into.id, details=True))
    child.inherit_owner(tx.now, new_id(), source)
    save(tx, child, keep_idle, source)


def reserve(tx: Transaction, deleted: Conversation) -> None:
    """Keep a deleted thread's owner and retention for the conversation in which it will go on."""
    heir = tx.conversation(generations.successor(deleted.id))
    if (deleted.owner or deleted.retained) and not (heir.active_at or heir.erased):
        heir.inherit_owner(tx.now, new_id(), deleted)
        if deleted.retained:
            heir.retain(tx.now, new_id(), deleted.keep_idle)
        heir.reserve(tx.now, new_id())
        tx.save(heir)
