"""Whose words a message repeats, where a framework saves them all alike."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from ebbstore import AsyncStore, Submission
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

    async def question(self, store: AsyncStore, submission: Submission) -> list[Part]:
        parts = await parts_of(store, (submission.message, *submission.attachments))
        self.update({part: submission.id for part in parts if isinstance(part, str)})
        return parts


def repeated_by(content: object, otherwise: str) -> str:
    """For a NewEntry. `content` is a text, or a list that begins with one or with its block."""
    first = content[0] if isinstance(content, list) and content else content
    text = first.get("text") if isinstance(first, dict) else first
    return (_known.get() or {}).get(text, otherwise) if isinstance(text, str) else otherwise
