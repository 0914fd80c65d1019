"""Whose words a message repeats, where a framework saves them all alike."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from ebbstore import AsyncStore, Submission
from ebbstore.toolkit import History
from ebbstore.toolkit.questions import Part, parts_of

_known: ContextVar[Mapping[str, str] | None] = ContextVar("ebbstore sources", default=None)


class Sources(dict[str, str]):
    """By their texts, the ids of the submissions and streams that a run puts in its history."""

    @contextmanager
    def current(self) -> Iterator[None]:
        token = _known.set(self)
        try:
            yield
        finally:
            _known.reset(token)

    async def recall(self, history: History) -> None:
        """Learn whose the stored words are, for a framework that is about to save them again."""
        streams = {e.submission: e.id for e in history.timeline if e.kind == "stream"}
        for entry in history.entries:
            source = streams.get(entry.submission) if entry.repeats == "answer" else entry.repeats
            if source and (text := _text(await history.read(entry))):
                self.setdefault(text, source)

    async def question(self, store: AsyncStore, submission: Submission) -> list[Part]:
        parts = await parts_of(store, (submission.message, *submission.attachments))
        self.update({part: submission.id for part in parts if isinstance(part, str)})
        return parts


def repeated_by(content: object, otherwise: str) -> str:
    """For a NewEntry."""
    return (_known.get() or {}).get(_text(content), otherwise)


def _text(content: object) -> str:
    """`content` is a text, or a list that begins with one or with its block."""
    first = content[0] if isinstance(content, list) and content else content
    text = first.get("text") if isinstance(first, dict) else first
    return text if isinstance(text, str) else ""
