"""A chat's last turns as UI messages, in a few reads however many there are."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeAlias

from ebbstore import AsyncStore, Chunk, Entry, Stream, Submission, ValueExpired
from ebbstore.integrations.ai_sdk import turns
from ebbstore.integrations.ai_sdk.encoding import Encoder
from ebbstore.integrations.ai_sdk.parts import UI, fold, whole_part
from ebbstore.integrations.core.feed import AnswerEvent, Ended, kept, unsaid
from ebbstore.integrations.core.reveal import Reveal, for_a_browser
from ebbstore.toolkit.entries import pages_newest_first, value_of
from ebbstore.toolkit.withheld import is_blocked

_Streams: TypeAlias = dict[str, tuple[Stream, list[Chunk] | None]]

_ENTRIES_PER_TURN = 16
_LARGEST_PAGE = 16_384


async def messages(store: AsyncStore, conversation: str, limit: int, reveal: Reveal) -> list[UI]:
    heads, entries, submissions = await _last_turns(store, conversation, limit, reveal)
    settled = [each for each in submissions.values() if each.state.settled and not each.joined_to]
    written = _by_turn(entries)
    wanted = [*heads, *[entry for each in settled for entry in turns.shown_in(written[each.id])]]
    entries = await turns.with_values(store, conversation, entries, wanted)
    written, loaded = _by_turn(entries), {entry.id: entry for entry in entries}
    streams = await _streams(store, settled, written)

    async def entries_of(id: str) -> list[Entry]:
        return written[id]

    found: list[UI] = []
    for head in [loaded[each.id] for each in heads]:
        submission = submissions.get(head.submission or "")
        if head.kind != "stream":
            parts = await _said(store, head, submission)
            found.append(
                {"id": turns.message_id(head), "role": head.role or "user", "parts": parts}
            )
            if head.meta and turns.METADATA in head.meta:
                found[-1]["metadata"] = for_a_browser(head.meta[turns.METADATA])
        if not submission or submission.joined_to:
            continue
        if submission.state.settled:
            encoder = Encoder(store, submission.id, entries_of, reveal)
            events = _answer_events(submission, streams, written[submission.id])
            encoded = [await encoder.add(each) for each in events]
            found.append(fold(chunk for chunks in encoded for chunk in chunks))
        elif head.id != heads[-1].id:  # keeps the place that resuming fills
            about = {"state": submission.state, "waits": []}
            found.append({"id": submission.id, "role": "assistant", "metadata": about, "parts": []})
    return found


async def _last_turns(
    store: AsyncStore, name: str, limit: int, reveal: Reveal
) -> tuple[list[Entry], list[Entry], dict[str, Submission]]:
    """The entries that begin the turns, all entries since the first, and the turns' records."""
    heads, entries, records = list[Entry](), list[Entry](), dict[str, Submission]()
    async for page in pages_newest_first(store, name, _ENTRIES_PER_TURN * limit, _LARGEST_PAGE):
        entries[:0], starts = page, [e for e in page if _begins_a_turn(e) and reveal.shows(e)]
        while starts and len(heads) < limit:
            starts, last = starts[: len(heads) - limit], starts[len(heads) - limit :]
            records |= await _records(store, [each for each in last if each.kind == "submission"])
            heads[:0] = [
                e for e in last if e.id not in records or not turns.is_delayed(records[e.id])
            ]
        if len(heads) == limit:
            break
    records = {e.id: records[e.id] for e in heads if e.id in records}
    since = heads[0].position if len(heads) == limit else 0
    for first, record in await _unasked(store, entries, records, since):
        insort(heads, first, key=lambda head: head.position)
        records[record.id] = record
    return heads, entries, records


async def _unasked(
    store: AsyncStore, entries: Sequence[Entry], records: dict[str, Submission], since: int
) -> list[tuple[Entry, Submission]]:
    """The answers whose questions alone were retracted, each by one of its streams."""
    shown = {entry.id for entry in entries}
    streams = {e.submission: e for e in entries if e.kind == "stream" and e.submission not in shown}
    if not (ids := [id for id in streams if id]):
        return []
    found = [*(await store.submissions.get_many(ids)).values()]
    retried = {each.retry_of for each in (*records.values(), *found)}
    return [(streams[s.id], s) for s in found if s.id not in retried and s.position > since]


def _begins_a_turn(entry: Entry) -> bool:
    is_imported = not entry.submission and entry.role in ("user", "assistant")
    return entry.kind == "submission" or (is_imported and turns.is_text(entry))


async def _records(store: AsyncStore, entries: Sequence[Entry]) -> dict[str, Submission]:
    """The listing also has those that were rewound, so it may take more than one page."""
    page = [await store.submissions.get(entries[0].id)] if entries else []
    found = {each.id: each for each in page}
    while page and page[-1].position < entries[-1].position:
        name, limit = page[0].conversation, 2 * len(found) + 2 * len(entries)
        page = await store.submissions.list(conversation=name, after=page[-1], limit=limit)
        found |= {each.id: each for each in page}
    # With one missing, the chat was erased meanwhile, and `get` says so.
    return {e.id: found.get(e.id) or await store.submissions.get(e.id) for e in entries}


def _by_turn(entries: Sequence[Entry]) -> defaultdict[str | None, list[Entry]]:
    written = defaultdict[str | None, list[Entry]](list)
    for entry in entries:
        written[entry.submission].append(entry)
    return written


async def _streams(
    store: AsyncStore, settled: Sequence[Submission], written: dict[str | None, list[Entry]]
) -> _Streams:
    streams: _Streams = {}
    ids = {entry.id for each in settled for entry in written[each.id] if entry.kind == "stream"}
    ids |= {each.stream_id for each in settled if each.stream_id}
    while ids:
        streams |= {pair[0].id: pair for pair in await store.streams.fetch(ids)}
        ids = {stream.follows for stream, _ in streams.values() if stream.follows} - streams.keys()
    if ids := {id for id, (stream, chunks) in streams.items() if chunks is None and stream.parts}:
        streams |= {pair[0].id: pair for pair in await store.streams.parts(ids)}
    return streams


def _answer_events(
    settled: Submission, streams: _Streams, written: Sequence[Entry]
) -> Iterator[AnswerEvent]:
    """What a Follower would yield."""
    answer, id, shown = list[Stream](), settled.stream_id, {entry.id for entry in written}
    while id:
        answer.insert(0, streams[id][0])
        id = answer[0].follows
    for number, stream in enumerate(answer):
        if stream.id in shown and not is_blocked(stream, settled.error):
            if (chunks := streams[stream.id][1]) is None:
                yield from kept(stream, [], answer[:number])
            else:
                yield from chunks
                yield from unsaid(stream, chunks, answer[:number])
    yield Ended(settled.state, settled.error)


async def _said(store: AsyncStore, head: Entry, submission: Submission | None) -> list[UI]:
    assert head.ref
    parts = []
    for ref in (*(submission.attachments if submission else ()), head.ref):
        with suppress(ValueExpired):
            parts.append(whole_part(ref, await value_of(store, ref, [head])))
    return [part for part in parts if part.get("text") != "" or not submission]
