"""Takes some entries' content out of a conversation, with every copy that the store made of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any

from ebbstore.application.reading.reader import Reader
from ebbstore.domain import checks, frameworks, redaction
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.conversation_events import EntriesRedacted, EntryAnnotated
from ebbstore.domain.entry import EntryAdded, EntryEvent, ValueEvent, Written
from ebbstore.domain.errors import Conflict, InvalidInput, NotFound, Pinned
from ebbstore.domain.event import Event
from ebbstore.domain.records import ANSWER, PURPOSES, Receipt, SubmissionState
from ebbstore.domain.text import well_formed
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log, mapper
from ebbstore.projections import aggregates, queue, timeline, value_retention
from ebbstore.projections.view import slices


class Changed(Exception):
    """The conversation has gone on since it was read."""


class Plan:
    """All that a redaction rewrites, while no entry is added. It is made with no lock held."""

    def __init__(self, source: Reader, name: str, ids: Sequence[str]) -> None:
        self._name, self._asked = name, ids
        self._entries: dict[str, Any] = {}  # first events, by id
        self._chosen: set[str] = set()
        self._beside: set[str] = set()  # their turns' entries, which lose errors, chunks and parts
        self._count = source.values.transactions.read(self._read)
        found = source.fetch(name, sorted(self._chosen), lambda e: e.kind != "output")
        marked = (e for e in found if frameworks.note_of(e.meta) is not None)
        self._messages = {e.id: e.value for e in marked if e.kind == "message" and not e.repeats}
        said = (frameworks.strings(e.value, only_words=True) for e in found if not e.purpose)
        self._texts = {text for texts in said for text in texts if text == well_formed(text)}

    def _read(self, sql: Connection) -> int:
        self._token = Repository(sql).confirmed(self._name).token
        hosts: dict[str | None, str] = {}  # by follow-up, the run that it joined
        for _, each in log.events_of(sql, self._token):
            if isinstance(each, EntryAdded):
                self._entries[each.originator_id] = each
            elif host := getattr(each, "joined_to", None):
                hosts[each.originator_id] = host
        for id in self._asked:
            if not (event := self._entries.get(id)):
                raise NotFound(f"Conversation {self._name!r} has no entry with the id {id!r}.")
            if frameworks.is_bookkeeping(getattr(event, "role", None), event.meta):
                raise InvalidInput(f"Entry {id} is a framework's own record. Redact its messages.")
        shown = aggregates.shown(sql, [*self._entries])
        self._choose({id for id, (_, is_shown) in shown.items() if not is_shown}, hosts)
        return len(self._entries)

    def _choose(self, hidden: set[str], hosts: dict[str | None, str]) -> None:
        """A turn's copies are its retries, its hidden steps, and what repeats its words."""
        turns: dict[str | None, str | None] = {}  # by submission, its first try
        members, turn_of = defaultdict[str | None, list[Any]](list), {}
        for id, event in self._entries.items():
            if event.KIND == "submission":
                turns[id] = turns.get(event.retry_of, id)
            turn_of[id] = turns.get(getattr(event, "submission", id))
            members[turn_of[id]].append(event)
        links = defaultdict[str, set[str]](set)
        holders: dict[object, str] = {}
        for turn, own in members.items():
            streams = [event.originator_id for event in own if event.KIND == "stream"]
            equal: dict[object, str] = {}
            for event in own:
                id, repeats = event.originator_id, getattr(event, "repeats", None)
                others: list[Any] = (streams if turn else []) if repeats == ANSWER else [repeats]
                if turn and isinstance(event, ValueEvent) and event.ref.size:
                    others = [*others, equal.setdefault(event.ref.sha256, id)]
                others = others + [
                    holders.setdefault(n, id) for n in frameworks.blobs_of(event.meta)
                ]
                for other in filter(self._entries.__contains__, others):
                    links[id].add(other)
                    links[other].add(id)
                if event.KIND == "submission" and turn:
                    links[id].add(turn)
                    links[turn].add(id)
        left = list(self._asked)
        while left:
            if (id := left.pop()) not in self._chosen:
                self._chosen.add(id)
                left += links[id]
        touched = {turn_of[id] for id in self._chosen}
        touched |= {turns.get(hosts.get(id)) for id in touched}
        for turn, own in members.items():
            if turn and (turn in touched or turns.get(hosts.get(turn), "") in touched):
                self._beside |= {event.originator_id for event in own}
            if turn and turn in touched:
                self._chosen |= {e.originator_id for e in own if getattr(e, "purpose", 0)} & hidden
            elif turn in touched:  # an import has no turns, so any of its steps may quote it
                imported = (e for e in own if (e.meta or {}).get("imported_from") in PURPOSES)
                self._chosen |= {event.originator_id for event in imported}

    def apply(self, tx: Transaction) -> Receipt:
        conversation = tx.conversation(self._name)
        self._require_possible(tx, conversation)
        if timeline.count(tx.sql, self._token) != self._count:
            raise Changed
        streams = {id for id in self._chosen | self._beside if self._entries[id].KIND == "stream"}
        chunks = sum(self._drop_chunks(tx, id) for id in streams)
        stubs = dict(self._stubs(tx.sql))
        whole = sorted(self._entries[id].entry for id in self._chosen)
        trimmed = sorted(self._entries[id].entry for id in streams - self._chosen)
        owned = value_retention.owned_by(tx.sql, whole, trimmed)
        tx.rotate(self._token, stubs)
        position, conversation = tx.next_position, tx.conversation(self._name)
        conversation.note(
            EntriesRedacted,
            tx.now,
            new_id(),
            ids=tuple(sorted(self._chosen, key=lambda id: self._entries[id].entry)),
            entries=tuple(whole),
            trimmed=tuple(trimmed),
            stubs={str(at): sha256(stub).hexdigest() for at, stub in stubs.items()},
        )
        tx.save(conversation)
        gone = [
            each for some in slices([*owned], 32) for each in value_retention.unowned(tx.sql, some)
        ]
        for some in slices(gone):
            blobs.drop(tx, some)
        values = len(gone), sum(owned[each] for each in gone), len(owned) - len(gone)
        return Receipt(self._token, position, tx.now, len(stubs), len(whole), *values, chunks)

    def _require_possible(self, tx: Transaction, conversation: Conversation) -> None:
        conversation.require_writable()
        if conversation.pinned:
            raise Pinned(f"Conversation {self._name!r} is pinned. Unpin it before redacting.")
        turns = {getattr(self._entries[id], "submission", id) for id in self._chosen}
        line = queue.line(self._token, -checks.LARGEST, checks.LARGEST)
        for run in tx.repository.submissions(line):
            # One that runs has the history in memory, and might save it again.
            if run.id in turns or run.state is SubmissionState.RUNNING:
                raise Conflict(
                    f"Submission {run.id} is {run.state}, and may need what you would redact. "
                    "Abort it first, or wait until it has settled."
                )

    def _drop_chunks(self, tx: Transaction, id: str) -> int:
        stream = tx.repository.find(id)
        if stream.needs_salvage:
            raise Changed
        if not stream.kept:
            raise Conflict(f"Stream {id} is still open. End it before redacting it.")
        if stream.due is None:
            return 0
        stream.expire_chunks(tx.now, early=True)
        tx.save(stream)
        segments.delete(tx.sql, stream.origin.entry)
        return int(stream.chunk_count)

    def _stubs(self, sql: Connection) -> Iterator[tuple[int, bytes]]:
        for position, event in log.events_of(sql, self._token):
            id = event.id if isinstance(event, EntryAnnotated) else event.originator_id
            stub: Event | None = None
            if id in self._chosen and isinstance(event, EntryEvent | EntryAnnotated):
                stub = redaction.emptied(event, self._messages.get(id))
            elif isinstance(event, Written) and frameworks.is_bookkeeping(
                getattr(event, "role", None), event.meta
            ):
                stub = redaction.masked(event, self._texts, id in self._beside)
            if id in self._chosen or id in self._beside:
                stub = redaction.trimmed(stub or event) or stub
            if stub:
                yield position, mapper.stub(stub)
