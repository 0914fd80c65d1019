"""A run's answer: its parts, and its final words however the handler wrote them."""

from collections import defaultdict
from typing import Any

from ebbstore.application.reading.reader import Reader
from ebbstore.application.streams import keeping
from ebbstore.domain import parts
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.records import ANSWER, Chunk, Entry, Stream, Submission, SubmissionState
from ebbstore.domain.refs import Value
from ebbstore.domain.turn_entries import TurnEntries

_PAGE = 500


def parts_of(reader: Reader, ids: list[str]) -> list[tuple[Stream, list[Chunk]]]:
    """A result that only names its output gets the preview of that."""
    found = keeping.read_parts(reader.values, ids)
    lacking = defaultdict[str, list[Any]](list)  # by conversation
    for stream, some in found:
        datas = (part.data for part in some if part.type == parts.RESULT)
        lacking[stream.conversation] += [
            (stream.id, data) for data in datas if isinstance(data, dict) and parts.STORED in data
        ]
    for name, results in lacking.items():
        if results:
            digests = {data[parts.STORED] for _, data in results}
            previews = _previews(reader, name, list({id for id, _ in results}), digests)
            for _, data in results:
                data["output"] = previews.get(data.pop(parts.STORED))
    return found


def _previews(reader: Reader, name: str, streams: list[str], digests: set[str]) -> dict[str, str]:
    """Compaction hides outputs that the page still shows, so it reads hidden ones too."""
    turns = [e.submission or e.id for e in reader.fetch(name, streams, lambda _: False)]
    after = min(e.position for e in reader.fetch(name, list(set(turns)), lambda _: False))
    found: dict[str, str] = {}
    while len(found) < len(digests):
        if not (page := reader.timeline(name, (after, LARGEST), 32 * len(turns), -1, hidden=True)):
            break
        found |= {e.ref.sha256: e.ref.preview for e in page if e.ref and e.ref.sha256 in digests}
        after = page[-1].position
    return found


def final(reader: Reader, run: Submission) -> Value | None:
    if run.state is not SubmissionState.COMPLETED:
        return None
    written, values = _written(reader, run), reader.values
    # An earlier attempt's stream is void, though its handler may have left it on the timeline.
    found = {entry.id: entry for entry in written if entry.kind == "stream"}
    streams = keeping.read_parts(values, list(found))
    answer: list[tuple[Stream, list[Chunk]]] = []
    follows = run.stream_id
    for stream, its_parts in reversed(streams):
        if stream.id == follows:
            answer, follows = [(stream, its_parts), *answer], stream.follows
    said = [stream.message for stream, _ in answer if stream.message and stream.message.size]
    reply = next((e for e in reversed(written) if e.role == "assistant" and not e.repeats), None)
    if reply and reply.ref and not (said and reply.position < found[answer[-1][0].id].position):
        return values.resolve(reply.ref).value()
    if answer and parts.OF_A_TURN in (answer[-1][0].meta or {}):
        if text := parts.after_last_result([part for _, some in answer for part in some]):
            return text
        results = [e.ref for e in written if e.kind == "output" and not e.purpose]
        return values.resolve(results[-1]).value() if results else None
    if said:
        messages = [values.resolve(ref).value() for ref in said]
        return "".join(map(str, messages)) if {r.kind for r in said} == {"text"} else messages[-1]
    copies = [entry.ref for entry in written if entry.repeats == ANSWER]
    return parts.text_in(values.resolve(copies[-1]).value()) if copies else None


def _written(reader: Reader, run: Submission) -> list[Entry]:
    """The shown entries of its turn."""
    turn, after = TurnEntries(run.id), run.position
    while page := reader.timeline(run.conversation, (after, LARGEST), _PAGE, -1):
        if not turn.add(page) or len(page) < _PAGE:
            break
        after = page[-1].position
    return turn.found
