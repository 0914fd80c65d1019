"""Copies a conversation's settled history. The copy shares the values and loads none."""

import secrets
from collections.abc import Iterator
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from ebbstore.domain.conversation import ConversationForked
from ebbstore.domain.errors import Conflict, NotFound
from ebbstore.domain.event import EntryAdded, EntryAggregate, EntryEvent
from ebbstore.domain.records import StreamState, amend
from ebbstore.domain.refs import Ref
from ebbstore.domain.stream import Stream, StreamEnded, StreamSalvaged
from ebbstore.domain.submission import Submission
from ebbstore.infrastructure import codec, entries, expiry, log, submissions
from ebbstore.infrastructure.ids import new_id
from ebbstore.infrastructure.rebuild import Progress
from ebbstore.infrastructure.transaction import Transaction, writable
from ebbstore.projections import stream_retention, timeline, value_retention
from ebbstore.projections.view import Sql

if TYPE_CHECKING:
    from ebbstore.infrastructure.engine import Engine

_PAGE = 256


class JustInterrupted(Conflict):
    """A stream has no message to copy, as it was interrupted after `salvage_streams`."""


def salvage_streams(engine: "Engine", source: str) -> None:
    """Chunks are not copied, so an interrupted stream needs its message before a fork."""

    def find(sql: Sql) -> list[str]:
        found = writable(sql, source)
        return stream_retention.without_message(sql, found.token) if found else []

    for id in engine.read(find):
        expiry.salvage(engine, id)


def fork(tx: Transaction, source: str, target: str, until: int, progress: Progress) -> None:
    """One transaction, so that the target appears whole or not at all."""
    found = tx.writable(source)
    if found is None:
        raise NotFound(f"There is no conversation {source!r} to fork.")
    if tx.writable(target):
        raise Conflict(f"Conversation {target!r} exists already. Fork to a new id.")
    opened = ConversationForked(originator_id=new_id(), timestamp=tx.now, conversation=target)
    copier = _Copier(tx, found.token, until, target, token=tx.announce(opened, None))
    after = done = 0
    while page := timeline.positions(tx.sql, found.token, after, until, _PAGE):
        for position in page:
            original = entries.at(tx.sql, position)
            if _is_settled(tx.sql, original):
                copier.copy(original)
        after, done = page[-1], done + len(page)
        progress("entries", done, found.entries)


def _is_settled(sql: Sql, entry: EntryAggregate[Any]) -> bool:
    if isinstance(entry, Submission):
        return entry.state.settled
    if isinstance(entry, Stream) and entry.state is StreamState.STREAMING:
        return False
    owner = entry.origin.submission
    return owner is None or submissions.get(sql, owner).state.settled


class _Copier:
    def __init__(self, tx: Transaction, source: int, until: int, target: str, token: int) -> None:
        self._tx = tx
        self._source = source
        self._until = until
        self._target = target
        self._token = token
        self._prefix = new_id()[:12]
        self._secret = secrets.token_hex()

    def copy(self, original: EntryAggregate[Any]) -> None:
        tx = self._tx
        if isinstance(original, Stream) and original.needs_salvage:
            raise JustInterrupted("A stream was interrupted during the fork. Fork again.")
        first: EntryAdded = self._rewrite(original.origin, key=None, copied=True)
        copy = entries.place(tx, first, self._token)
        for event in self._outcome(original):
            event = self._rewrite(event, entry=copy.origin.entry)
            event = amend(event, originator_version=copy.version + 1)
            event.mutate(copy)
            tx.append(event)
        if isinstance(copy, Stream):
            copy.expire_chunks(tx.now)
        if value_retention.has_expired(tx.sql, original.origin.entry):
            copy.expire(tx.now)
        tx.save(copy)

    def _outcome(self, original: EntryAggregate[Any]) -> Iterator[EntryEvent]:
        if isinstance(original, Submission) and original.outcome:
            yield original.outcome
        elif isinstance(original, Stream):
            events = (codec.decode(*row) for row in log.history(self._tx.sql, original.id))
            yield from (e for e in events if isinstance(e, StreamEnded | StreamSalvaged))

    def _rewrite(self, event: Any, **changes: object) -> Any:
        """The event as the target's own, with no id, key or secret of the source in it."""
        changes |= {
            "originator_id": self._id(event.originator_id),
            "timestamp": self._tx.now,
            "conversation": self._target,
            "token": self._token,
        }
        for name, value in vars(event).items():
            if name == "ref":
                changes[name] = self._ref(value)
            elif name == "attachments":
                changes[name] = tuple(map(self._ref, value))
            elif name in ("stream_id", "joined_to"):
                changes[name] = self._id(value) if value and self._is_copied(value) else None
            elif name in ("submission", "attempt", "held_by"):
                changes[name] = None
            elif name == "mask":
                changes[name] = ""
        return amend(event, **changes)

    def _is_copied(self, id: str) -> bool:
        first = log.first_of(self._tx.sql, id)
        return bool(
            first
            and first[0] <= self._until
            and timeline.is_visible(self._tx.sql, self._source, first[0])
        )

    def _ref(self, ref: Ref) -> Ref:
        owner, _, slot = ref.id.partition(".")
        return amend(ref, id=f"{self._id(owner)}.{slot}")

    def _id(self, original: str) -> str:
        """Derived, so that copies can point at each other with no table in memory."""
        return self._prefix + sha256(f"{self._secret}{original}".encode()).hexdigest()[:20]
