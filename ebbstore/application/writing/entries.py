"""Adding an entry to a timeline."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

from ebbstore.application.conversations import lineage
from ebbstore.application.queue import submissions
from ebbstore.domain.entry import AnyEntry
from ebbstore.domain.policies import Limits
from ebbstore.domain.stream import Stream
from ebbstore.domain.submission import Fence, Submission
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.blobs.table import Prepared
from ebbstore.infrastructure.blobs.uploads import is_for_bucket
from ebbstore.infrastructure.commit.needs import Needs, together
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.database.interface import Connection


class Draft(NamedTuple):
    """A new aggregate that has no place in the log yet, with its values by slot."""

    entry: AnyEntry
    values: Sequence[Prepared] = ()
    fence: Fence | None = None
    command: "Callable[[Transaction, Draft, Limits], AnyEntry] | None" = None  # in place of `add`
    keep_idle: timedelta | None = None  # for its conversation, if that is new
    also: Needs | None = None  # what `command` reads beside that which `add` does

    def write(self, tx: Transaction, limits: Limits) -> AnyEntry:
        return (self.command or add)(tx, self, limits)

    def spool(self) -> None:
        """Mark the values that go to the bucket: attachments, and whatever is large."""
        for slot, value in enumerate(self.values):
            value.spool = is_for_bucket(value.measure.size, attached=bool(slot))

    @property
    def needs(self) -> Needs:
        made = self.entry.origin
        needs = Needs(
            conversations=[made.conversation],
            keys=() if made.key is None else [(made.conversation, made.key)],
            submissions=[self.fence.entry] if self.fence else (),
            alarm=[True] if made.KIND == "submission" else (),
            values=[value for value in self.values if value.blob],
        )
        return together([needs, self.also]) if self.also else needs


def add(tx: Transaction, draft: Draft, limits: Limits) -> AnyEntry:
    """Returns the new aggregate, or the one that was first added under the draft's key."""
    entry, values, fence, _, keep_idle, _ = draft
    author = submissions.owned(tx, fence) if fence else None
    conversation = tx.conversation(entry.origin.conversation)
    conversation.require_writable()  # also for a repeat, whose entry is about to be erased
    if first := tx.repository.first_under_key(conversation, entry):
        return first
    if not conversation.entries and isinstance(entry, Submission) and entry.origin.parent:
        lineage.spawn(tx, entry.origin.parent, conversation, keep_idle)
        conversation = tx.conversation(conversation.id)
    if conversation.unsettled and isinstance(entry, Submission):
        submissions.release_due(tx, conversation.token)
    entry = conversation.add(entry, tx.next_position, limits)
    if author and isinstance(entry, Stream):
        author.stream(tx.now, entry.id, entry.origin.follows)
    spooled = [blobs.keep(tx, value) for value in values]
    if values and isinstance(entry, Submission):
        entry = entry.starting(ready=not any(spooled[1:]))
    tx.save(entry, *([author] if author else []))
    if keep_idle and not conversation.active_at:
        conversation.retain(tx.now, new_id(), keep_idle)
        tx.save(conversation)
    return entry


def repeated(sql: Connection, draft: Draft) -> AnyEntry | None:
    return Repository(sql).repeated(draft.entry)
