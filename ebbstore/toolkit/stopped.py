"""Earlier turns that failed or were stopped, of which the page may show more than a history has."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ebbstore.api.store import AsyncStore
from ebbstore.domain.records import Chunk, Entry, Submission, SubmissionState
from ebbstore.domain.refs import ValueExpired
from ebbstore.toolkit.entries import all_entries
from ebbstore.toolkit.history import History
from ebbstore.toolkit.withheld import is_blocked

IN_DOUBT = (
    "This call was interrupted, and may or may not have taken effect. It was not run again. "
    "Do not repeat it before you have checked, or have asked the user."
)
UNFINISHED = "This call did not finish, because its turn was stopped."
BEGUN = "begun:"  # before the name of a call that runs once, for the step that notes its start
_PAGE, _MOST = 4, 100


class Stopped(NamedTuple):
    """`parts` are those of its answer, as far as that came. `is_asked` unless it is retracted."""

    submission: Submission
    parts: list[Chunk]
    is_asked: bool = True

    @property
    def text(self) -> str:
        return "".join([part.data for part in self.parts if part.type == "text"])

    async def steps(self, store: AsyncStore) -> dict[str, Any]:
        """Its steps' results by name, in order. One that has expired gives its ValueExpired."""
        chosen = [each for each in await self._steps(store) if not each.redacted]
        return {
            each.tool or "": ValueExpired(each.ref) if each.ref and each.expired else each.value
            for each in await store.conversations.fetch(self.submission.conversation, chosen)
        }

    async def redacted_steps(self, store: AsyncStore) -> list[str]:
        """Their names, which are all that is left of them."""
        return [each.tool or "" for each in await self._steps(store) if each.redacted]

    async def _steps(self, store: AsyncStore) -> list[Entry]:
        own = self.submission
        return [
            each
            async for each in all_entries(store, own.conversation, own.position)
            if (each.submission, each.purpose) == (own.id, "step")
        ]

    def is_in(self, history: History) -> bool:
        """Whether its own run or a later one has put it there."""
        own = {self.submission.id, self.submission.stream_id} - {None}
        return any(e.submission in own or e.repeats in own for e in history.entries)

    def text_after(self, said: Iterable[str]) -> str:
        """What the page shows of a response that was cut short, given the texts that are stored."""
        text, stored = self.text, [*said]
        for each in stored:
            text = text.partition(each)[2] if each and each in text else text
        text = text.removeprefix("\n\n")
        return "" if any(each.startswith(text) for each in stored) else text


async def before(own: Submission, history: History) -> list[Stopped]:
    """Those of its queue since the last that completed, oldest first."""
    store = history.store
    told = [e for e in history.timeline if e.kind in ("stream", "submission")]
    shown = {entry.id for entry in told}
    # A stream stands for a question that was retracted.
    heads = [e for e in told if e.submission not in shown or e.id == e.submission]
    # Turns run in the order of their admission, except delayed ones, which their streams place.
    spoke = {e.submission: e.position for e in told if e.kind == "stream"}
    later = {e.id for e in heads if e.position >= own.position and e.id not in spoke} | {own.id}
    ids = [*dict.fromkeys(e.submission for e in heads if e.submission)]
    ids = [id for id in ids if id not in later]
    found: list[Submission] = []
    since = 0  # where the last that completed spoke
    while ids and len(found) < _MOST:
        ids, page = ids[:-_PAGE], await store.submissions.get_many(ids[-_PAGE:])
        for each in sorted(page.values(), key=lambda each: -each.position):
            if each.queue != own.queue or spoke.get(each.id, 0) < since:
                continue
            if each.state is SubmissionState.COMPLETED:
                since = since or spoke.get(each.id, each.position)
            elif each.state.settled:
                found.append(each)
        ids = [id for id in ids if spoke.get(id, 0) >= since]
    retried = {each.retry_of for each in (own, *found)}
    found = [each for each in reversed(found) if each.id in shown or each.id not in retried]
    return [Stopped(each, await _parts(store, each, shown), each.id in shown) for each in found]


async def _parts(store: AsyncStore, submission: Submission, shown: set[str]) -> list[Chunk]:
    parts: list[Chunk] = []
    id = submission.stream_id
    while id:
        ((stream, some),) = await store.streams.parts([id])
        parts[:0] = some if id in shown and not is_blocked(stream, submission.error) else []
        id = stream.follows
    return parts
