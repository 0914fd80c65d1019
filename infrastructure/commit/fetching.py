"""Fetches what commands need: one query for each kind of need, and one round trip for all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from eventsourcing.domain import OriginatorVersionError

from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.entry import AnyEntry, Mark, Marking
from ebbstore.domain.errors import StoreCorrupt, UnsupportedFormat
from ebbstore.domain.event import Event
from ebbstore.domain.records import SubmissionState
from ebbstore.domain.submission import Submission
from ebbstore.domain.submission_events import SubmissionAdmitted, SubmissionSuspended
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.commit import described
from ebbstore.infrastructure.commit.known import Known
from ebbstore.infrastructure.commit.needs import Line, Needs
from ebbstore.infrastructure.commit.turn_taking import TurnTaking
from ebbstore.infrastructure.database.interface import Connection, damaged_view
from ebbstore.infrastructure.database.keyring import Keyring
from ebbstore.infrastructure.eventlog import log, mapper
from ebbstore.projections import (
    aggregates,
    conversation_pages,
    conversations,
    keys,
    listings,
    prefixes,
    queue,
    steps,
)
from ebbstore.projections.aggregates import First
from ebbstore.projections.queue import Snapshot
from ebbstore.projections.view import PER_QUERY, Answer, Query, Row, moment, slices

_PER_QUERY = 256
_STATES = {state.value: state for state in SubmissionState}
_BESIDE = f"c.share, {conversations.HAS_TEXT}, {Keyring.wrapped_of('c.token')}"
_CONVERSATION = f"{conversations.COLUMNS}, {_BESIDE}"
_WIDTH = _CONVERSATION.count(",") + 1


class Fetcher:
    """Each `ask` sends a query. Calling what it returns takes the answer in."""

    def __init__(
        self, sql: Connection, known: Known, now: Callable[[], datetime], *, ahead: bool
    ) -> None:
        """With `ahead`, the log is locked, so a query brings all that may spare a later one."""
        self.sql, self._known, self._ahead = sql, known, ahead
        # These serve one transaction.
        self._keys: dict[tuple[int, str], int | None] = {}
        self._shown: dict[str, tuple[First, bool] | None] = {}
        self._marks: dict[Mark, Event | None] = {}
        self._statuses: dict[int, queue.Status | None] = {}
        self._progress: dict[int, segments.Progress] = {}
        self._lines: dict[int, tuple[list[int], bool]] = {}  # with whether that is all
        self.turns = TurnTaking(sql, known, now)
        self._records: dict[tuple[int, Row], list[Row]] = {}
        self._tried: set[object] = set()

    def ask(self, needs: Needs, *, at_once: bool = False) -> list[Answer[object]]:
        """For what is not known yet. An answer may show that more is needed, unless `at_once`."""
        known = self._known
        asked: list[Answer[object]] = []
        each = partial(self._ask_once, asked)
        if names := [*needs.conversations, *needs.details]:
            each(self._ask_conversations, [n for n in names if n not in known.conversations])
        if needs.details:
            each(self._ask_details, [n for n in needs.details if n not in known.described])
        positions, lines, marks = [*needs.submissions], [*needs.lines], [*needs.marks]
        if needs.keys:
            each(self._ask_keys, self._unknown_keys(needs.keys))
            repeats = [at for at in self._keys.values() if at and at not in known.entries]
            each(self._ask_unqueued, repeats)
            positions += repeats
        if needs.claims:
            wanted: dict[tuple[str, ...], int] = {}
            for queues, count in needs.claims:
                wanted[queues] = wanted.get(queues, 0) + count
            for queues, count in wanted.items():
                if (rota := self.turns.rotas.get(queues)) and rota.size >= count:
                    positions += (upcoming := rota.upcoming())
                    lines += self._lines_of(upcoming) if known.joined else ()
                elif (queues, count) not in self._tried:
                    self._tried.add((queues, count))
                    asked.append(self.turns.ask_rota(queues, count))
                    for name in queues if at_once else ():
                        asked.append(self._ask_snapshots(listings.claimable(self.sql, name, count)))
            if names := [n for queues in wanted for n in queues if n not in known.unset]:
                each(self._ask_rooms, names)
        if needs.alarm and known.alarm is None:
            asked.append(self._ask_alarm())
        if positions:
            each(self._ask_submissions, [at for at in positions if at not in known.entries])
        if needs.named:
            each(self._ask_named, [id for id in needs.named if id not in known.positions])
        if needs.waiters:
            ids = {at: it.id for at in needs.waiters if (it := known.entries.get(at))}
            each(self._ask_waiters, [a for a in needs.waiters if ids.get(a) not in known.waiters])
        if marks and known.joined:  # a follow-up brings its signals along
            for token, mark in needs.marks:
                if mark.kind == "signal" and (host := known.positions.get(mark.submission, 0)):
                    lines += self._lines_of([host])
                    line = self._lines.get(token, ((), False))[0][1 : known.joined.get(host, 0) + 1]
                    marks += [
                        (token, mark._replace(submission=known.entries[at].id)) for at in line
                    ]
        if lines:
            asked += self._ask_lines(lines)
        if needs.streams:
            each(self._ask_replays, [id for id in needs.streams if id not in known.positions])
        if needs.progress:
            each(self._ask_progress, filter(None, map(known.positions.get, needs.progress)))
        if needs.records:
            asked += [self._ask_records(*it) for it in needs.records if it not in self._tried]
        if marks:
            each(self._ask_marks, [it for it in marks if it[1] not in self._marks])
        if needs.shown:
            each(self._ask_shown, [id for id in needs.shown if id not in self._shown])
        if needs.statuses:
            each(self._ask_statuses, needs.statuses)
        return asked

    def _ask_once(
        self, asked: list[Answer[object]], ask: Callable[[list[Any]], Any], missing: Iterable[Any]
    ) -> None:
        """What is still missing after that does not exist, or is damaged."""
        if missing and (
            new := [it for it in dict.fromkeys(missing) if (ask.__name__, it) not in self._tried]
        ):
            self._tried.update([(ask.__name__, it) for it in new])
            asked.extend(map(ask, slices(new, _PER_QUERY)))

    def _ask_conversations(self, names: list[str]) -> Answer[None]:
        answer = conversations.ask_rows(self.sql, names, _BESIDE)

        def take() -> None:
            rows = answer()
            for name in names:
                self._take_conversation(name, rows.get(name))

        return take

    def _take_conversation(self, name: str, row: Row | None) -> None:
        known = self._known
        if row:
            known.keys[row[0]] = row[-1]
            known.shares.setdefault(row[0], row[-3])
        if name not in known.conversations:
            found = conversations.restore(name, row[:-3]) if row else Conversation(name)
            known.conversations[name] = found
            if not (row and row[-2]):
                known.described.add(name)

    def _ask_details(self, names: list[str]) -> Answer[None]:
        query = conversation_pages.named(self.sql, *names)
        answer = described.ask(self.sql, query, lazy=not self._ahead)

        def take() -> None:
            for found, *_ in answer():
                self._known.conversations[found.id] = found
                self._known.described.add(found.id)

        return take

    def _unknown_keys(self, wanted: Sequence[tuple[str, str]]) -> Iterator[tuple[int, str]]:
        for name, key in wanted:
            if (found := self._known.conversations.get(name)) is None:
                continue  # until its token is known
            if found.token and (found.token, key) not in self._keys:
                yield found.token, key

    def _ask_keys(self, wanted: list[tuple[int, str]]) -> Answer[None]:
        answer = keys.ask(self.sql, wanted)
        return lambda: self._keys.update(answer())

    def _ask_shown(self, ids: list[str]) -> Answer[None]:
        answer = aggregates.ask_shown(self.sql, ids)
        return lambda: self._shown.update(dict.fromkeys(ids) | answer())

    def _ask_statuses(self, positions: list[int]) -> Answer[None]:
        answer = queue.ask_statuses(self.sql, positions)
        return lambda: self._statuses.update(dict.fromkeys(positions) | answer())

    def _ask_progress(self, positions: list[int]) -> Answer[None]:
        answer = segments.ask_progress(self.sql, positions)
        return lambda: self._progress.update(answer())

    def _ask_rooms(self, names: list[str]) -> Answer[None]:
        return partial(take_all, self.turns.ask_rooms(tuple(names), lazy=not self._ahead))

    def _ask_alarm(self) -> Answer[None]:
        answer = self.sql.ask(queue.NEXT_DUE)

        def take() -> None:
            ((first,),) = answer() or [(LARGEST,)]
            self._known.alarm = first if type(first) is int else 0

        return take

    def _ask_submissions(self, positions: list[int]) -> Answer[list[Submission]]:
        return self._ask_snapshots(queue.at(positions))

    def _ask_named(self, ids: list[str]) -> Answer[list[Submission]]:
        return self._ask_snapshots(queue.of_many(ids))

    def _ask_waiters(self, positions: list[int]) -> Answer[None]:
        answer = self._ask_snapshots(queue.waiting_for(positions))
        entries = self._known.entries
        ids = [entries[at].id for at in positions if at in entries]  # now, as it may prove stale

        def take() -> None:
            found, entries = answer(), self._known.entries
            loaded = [entries[at].id for at in positions if at in entries]
            waiters: dict[str, set[int]] = {id: set() for id in (*ids, *loaded)}
            for waiter in found:
                for wait in waiter.waits:
                    waiters.get(wait.name, set()).add(waiter.origin.entry)
            self._known.waiters |= waiters

        return take

    def _lines_of(self, hosts: list[int]) -> list[Line]:
        """For those that follow-ups have joined."""
        known = self._known
        origins = [
            known.entries[at].origin for at in hosts if at in known.joined and at in known.entries
        ]
        return [Line(it.conversation, it.token, known.joined[it.entry] + 1) for it in origins]

    def _ask_records(self, run: int, after: Row) -> Answer[None]:
        self._tried.add((run, after))
        answer = log.ask_joined(self.sql, steps.page(run, after, PER_QUERY), tuple)
        return lambda: self._records.update({(run, after): answer()})

    def _ask_lines(self, lines: list[Line]) -> list[Answer[object]]:
        tokens: dict[int, list[int]] = {}  # by length
        for name, token, length in set(lines):
            found = self._known.conversations.get(name)
            if not (found and found.unsettled <= 1) and (token, length) not in self._tried:
                self._tried.add((token, length))
                tokens.setdefault(length, []).append(token)
        lengths = [(some, n) for n in sorted(tokens) for some in slices(tokens[n], _PER_QUERY)]
        return [self._ask_fronts(*each) for each in lengths]

    def _ask_fronts(self, tokens: list[int], length: int) -> Answer[None]:
        answer = self._ask_snapshots(queue.fronts(tokens, length))

        def take() -> None:
            lines: dict[int, list[int]] = {token: [] for token in tokens}
            for each in sorted(answer(), key=lambda each: each.place):
                lines.get(each.origin.token, []).append(each.origin.entry)
            self._lines |= {token: (line, len(line) < length) for token, line in lines.items()}

        return take

    def _ask_marks(self, wanted: list[tuple[int, Mark]]) -> Answer[None]:
        sql = self.sql
        hashes = [(token, steps.hashed(sql, mark)) for token, mark in wanted]
        query = steps.named(sql, [mark for _, mark in wanted])
        answer = log.ask_joined(sql, query, tuple, lazy=not self._ahead)
        used = prefixes.ask_used(sql, hashes)

        def take() -> None:
            known = used()
            for number, position, *row in answer():
                mark, event = wanted[number][1], None if position is None else marking(*row)
                if mark not in event.marks() if event else hashes[number] in known:
                    raise damaged_view("a run's steps")
                self._marks[mark] = event

        return take

    def _ask_replays(self, ids: list[str]) -> Answer[None]:
        return self._ask_histories(aggregates.histories_of(ids))

    def _ask_unqueued(self, positions: list[int]) -> Answer[None]:
        return self._ask_histories(aggregates.unqueued_histories(positions))

    def _ask_histories(self, query: Query) -> Answer[None]:
        answer = log.ask_indexed(self.sql, query, lazy=not self._ahead)

        def take() -> None:
            for entry in replayed(answer()).values():
                self._known.add(entry)

        return take

    def _ask_rows(self, query: Query) -> Answer[list[Row]]:
        """Submissions' rows. For a write, each begins with its conversation's."""
        if self._ahead:
            query = conversations.beside(query, _CONVERSATION)
        return log.ask_joined(self.sql, query, tuple, lazy=not self._ahead)

    def _ask_snapshots(self, query: Query) -> Answer[list[Submission]]:
        answer = self._ask_rows(query)
        return lambda: list(map(self._take_submission, answer()))

    def _take_submission(self, whole: Row) -> Any:
        known, row = self._known, Snapshot._make(whole[_WIDTH:] if self._ahead else whole)
        if found := known.entries.get(row.position):
            return found
        known.add(found := _restore(row))
        if row.joined:
            known.joined[row.position] = row.joined
        if not row.is_awaited:
            known.waiters[found.id] = set()
        if self._ahead and whole[0] == found.origin.token:
            self._take_conversation(found.origin.conversation, whole[:_WIDTH])
        return found


def take_all(answers: list[Answer[object]]) -> None:
    """What is damaged is left out, and fails only the command that goes on to read it."""
    for answer in answers:
        with suppress(StoreCorrupt, UnsupportedFormat):
            answer()


def marking(*stored: Any) -> Marking:
    if not isinstance(event := mapper.decode(*stored), Marking):
        raise damaged_view("a run's steps")
    return event


def replayed(rows: Iterable[log.Logged]) -> dict[str, AnyEntry]:
    entries: dict[str, Any] = {}
    for row in rows:
        try:
            entries[row.id] = row.decode().mutate(entries.get(row.id))
        except (OriginatorVersionError, AssertionError) as error:  # how the library meets a gap
            raise mapper.unreadable(f"The history of {row.id}") from error
    return entries


def _restore(row: Snapshot) -> Submission:
    first = mapper.decode(row.id, row.first_version, row.topic, row.content)
    if not (row.is_sound and isinstance(first, SubmissionAdmitted) and first.entry == row.position):
        raise unviewed(row.position)
    submission = Submission.at_start(first)
    if row.version == 1:
        return submission
    submission.version, submission.state = row.version, _STATES[row.state]
    submission.attempts, submission.claimed = row.attempts, row.claimed
    submission.spared = row.spared
    submission.place, submission.not_before = row.place, None
    for name in ("lease_until", "deadline", "abort_at", "not_before"):
        if (stored := getattr(row, name)) is not None:
            setattr(submission, name, moment(stored))
    if row.last_topic:
        last = mapper.decode(row.last_id, row.last_version, row.last_topic, row.last_content)
        if isinstance(last, SubmissionSuspended):
            submission.suspension = last
        else:
            last.apply(submission)
    submission.stream_id, submission.joined_to = row.stream_id, row.joined_to
    return submission


def unviewed(position: int) -> StoreCorrupt:
    return damaged_view(f"the submission at {position}")
