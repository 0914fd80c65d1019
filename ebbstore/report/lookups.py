"""A timeline's entries, with what a reader wants to know about each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Literal, TypeAlias, TypeVar

from ebbstore import (
    Conversation,
    Entry,
    NotFound,
    Ref,
    Store,
    Stream,
    Submission,
    ValueExpired,
    Wait,
)
from ebbstore.report import wording
from ebbstore.toolkit import withheld

Expiry: TypeAlias = Literal["kept", "expiring", "held", "expired"]
_WAITS = 5
_BLOCKED = "[An output guardrail blocked this answer.]"
T = TypeVar("T")
_PAGE = 256


def existing(store: Store, conversation: str) -> Conversation:
    """To the API an unknown conversation is empty. From a person, it is a typing mistake."""
    found = store.conversations.get(conversation)
    if found is None:
        raise NotFound(
            f"There is no conversation {conversation!r}, or it was erased. See `ebbstore ls`."
        )
    return found


def entries(store: Store, name: str, after: int = 0, *, hidden: bool = False) -> Iterator[Entry]:
    while page := store.conversations.timeline(name, after=after, limit=_PAGE, hidden=hidden):
        yield from page
        if len(page) < _PAGE:
            return
        after = page[-1].position


def paged(items: Iterable[T], size: int = _PAGE) -> Iterator[list[T]]:
    """So that the store is asked about a page of them at a time."""
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def without_withheld(store: Store, page: list[Entry]) -> list[Entry]:
    """Leaves out what may hold text that no guardrail has passed, which 0.2.0 did not mark."""
    said = [e for e in page if e.kind == "stream" or withheld.is_response(e.purpose, e.tool)]
    runs = store.submissions.get_many({e.submission for e in said if e.submission})
    failed = {id for id, run in runs.items() if withheld.is_tripwire(run.error)}
    blocked = {
        e.id for e in said if e.submission in failed and withheld.GUARDED not in (e.meta or {})
    }
    return [e for e in page if e.id not in blocked and not withheld.is_withheld(e)]


def content(store: Store, name: str) -> Iterator[list[Entry]]:
    """Pages of all that may be served of a conversation, hidden or not."""
    pages = paged(entries(store, name, hidden=True))
    return filter(None, (without_withheld(store, page) for page in pages))


def expired_among(store: Store, ids: list[str]) -> set[str]:
    """The store alone knows what holds a value."""
    opened = zip(ids, store.values.open_many(ids), strict=True)
    return {id for id, found in opened if isinstance(found, ValueExpired)}


def unsettled_among(store: Store, submissions: Iterable[str | None]) -> set[str]:
    """What a submission has written cannot expire until it settles."""
    found = store.submissions.get_many(filter(None, submissions))
    return {id for id, each in found.items() if not each.state.settled}


def work_of(store: Store, page: list[Entry]) -> dict[str, Submission | Stream]:
    """The records of the submissions and streams among these entries."""
    found: dict[str, Submission | Stream] = {}
    for wanted, section in ("submission", store.submissions), ("stream", store.streams):
        ids = [entry.id for entry in page if entry.kind == wanted]
        known = section.get_many(ids)
        found |= {id: known.get(id) or section.get(id) for id in ids}  # which raises NotFound
    return found


def refs_of(entry: Entry, record: Submission | Stream | None) -> tuple[Ref, ...]:
    """An entry's value and its attachments."""
    attachments = record.attachments if isinstance(record, Submission) else ()
    return (entry.ref, *attachments) if entry.ref else ()


def expired_attachments(store: Store, submissions: Iterable[Submission]) -> set[str]:
    refs = [ref for each in submissions for ref in each.attachments]
    return expired_among(store, [ref.id for ref in refs if ref.expires_at])


def label(ref: Ref) -> str:
    """What stands for bytes, which have no preview."""
    return f"{ref.name} ({ref.media_type})" if ref.name else ref.media_type


def expiry_of(expired: bool, deadline: datetime | None, held: bool, now: datetime) -> Expiry:
    if expired:
        return "expired"
    if deadline is None:
        return "kept"
    return "held" if held or deadline <= now else "expiring"


def _waiting(wait: Wait, now: datetime) -> str:
    if wait.kind == "submission":
        return f"waits for submission {wait.name}"
    ends = "ends" if wait.kind == "sleep" else "times out"
    until = f", which {ends} {_when(wait.until, now)}" if wait.until else ""
    return f"waits for the {wait.kind} {wait.name!r}{until}"


def _when(at: datetime, now: datetime) -> str:
    return f"at {wording.minute(at)} ({wording.due(at, now)})"


def run_facts(submission: Submission, now: datetime) -> list[str]:
    """What holds a submission up, and where it comes from. An ordinary one has none."""
    facts = [_waiting(wait, now) for wait in submission.waits[:_WAITS]]
    if len(submission.waits) > _WAITS:
        facts.append(f"waits for {len(submission.waits) - _WAITS:,} more")
    if submission.not_before:
        facts.append(f"may start {_when(submission.not_before, now)}")
    if submission.queue != "default":
        facts.append(f"in the queue {submission.queue!r}")
    links = {"child of": submission.parent, "retry of": submission.retry_of}
    return facts + [f"{link} {id}" for link, id in links.items() if id]


@dataclass(frozen=True)
class DescribedEntry:
    entry: Entry
    expiry: Expiry
    submission: Submission | None
    stream: Stream | None
    attachments: list[tuple[Ref, bool]]  # each with whether it has expired
    now: datetime

    @property
    def who(self) -> str:
        return self.entry.tool or self.entry.role or self.entry.kind

    @property
    def state(self) -> str | None:
        work = self.submission or self.stream
        return work.state.value if work else None

    @property
    def error(self) -> str | None:
        work = self.submission or self.stream
        return work.error if work else None

    @property
    def run_facts(self) -> list[str]:
        return run_facts(self.submission, self.now) if self.submission else []

    @property
    def status(self) -> str:
        """The work's state and the value's expiry, leaving out what goes without saying."""
        words = [self.state] if self.state else []
        if self.submission and self.submission.attempts > 1:
            words.append(f"{self.submission.attempts} attempts")
        if self.expiry == "expiring" and self.entry.expires_at:
            words.append(f"expires {wording.due(self.entry.expires_at, self.now)}")
        elif self.expiry != "kept" or not words:
            words.append(self.expiry)
        return ", ".join(words)

    def excerpt(self, length: int) -> str:
        ref = self.entry.ref
        if ref is None:
            return "(no message yet)"
        return wording.excerpt(label(ref) if ref.kind == "bytes" else ref.preview, length)


def describe(store: Store, page: list[Entry], now: datetime) -> Iterator[DescribedEntry]:
    work = work_of(store, page)
    gone = expired_attachments(store, [w for w in work.values() if isinstance(w, Submission)])
    for entry in page:
        record, written = work.get(entry.id), entry.ref.expires_at if entry.ref else None
        submission = record if isinstance(record, Submission) else None
        attachments = submission.attachments if submission else ()
        if entry.ref and isinstance(record, Stream) and withheld.is_blocked(record):
            entry = replace(entry, value=None, ref=replace(entry.ref, preview=_BLOCKED))
        yield DescribedEntry(
            entry,
            expiry_of(entry.expired, entry.expires_at or written, not entry.expires_at, now),
            submission,
            record if isinstance(record, Stream) else None,
            [(ref, ref.id in gone) for ref in attachments],
            now,
        )
