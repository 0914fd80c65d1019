"""A submission's message and attachments, as the user's item.

The history has only a marker for it, which says where the model read it.
"""

import base64
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Any

from ebbstore import AsyncStore, Entry, Ref, Submission
from ebbstore.integrations.core.session_items import MARK, Item, Packed
from ebbstore.toolkit import History, questions
from ebbstore.toolkit.questions import Part


async def question(store: AsyncStore, submission: Submission) -> Item:
    return _item(await questions.parts_of(store, _refs(submission)))


def marker(submission: Submission) -> Packed:
    """A `bare` one is its submission's message alone."""
    is_bare = not submission.attachments and submission.message.kind != "bytes"
    return Packed(False, "session", "", {MARK: {"question": True, "bare": is_bare}}, submission.id)


def is_marker(entry: Entry) -> bool:
    return entry.meta is not None and "question" in entry.meta.get(MARK, ())


async def recall(history: History, markers: Sequence[Entry]) -> list[Item]:
    """Their questions. One that is hidden, or that a fork has left out, reads as a notice."""
    store, ids = history.store, {each.repeats or each.submission for each in markers}
    shown = {e.id: e for e in history.timeline if e.id in ids} if ids and history.is_loaded else {}
    if lacking := [id for id in ids if id and (id not in shown or shown[id].value is None)]:
        shown |= {each.id: each for each in await store.conversations.fetch(history.name, lacking)}

    async def parts(marker: Entry) -> list[Part]:
        meta: Any = marker.meta
        source = shown.get(marker.repeats or marker.submission or "")
        if source and "follow_up" in meta[MARK]:
            return await _follow_up(history, source.id, meta[MARK]["follow_up"])
        if not source or source.retracted or source.redacted:
            return [questions.REMOVED]
        if meta[MARK]["bare"]:
            return [questions.as_text(source.value)]
        return await questions.parts_of(store, _refs(await store.submissions.get(source.id)))

    return [_item(await parts(each)) for each in markers]


async def _follow_up(history: History, host: str, digest: str) -> list[Part]:
    """Format 2 named one by its content."""
    store = history.store
    page = [await store.submissions.get(host)]
    while page := await store.submissions.list(conversation=history.name, after=page[-1]):
        for later in page:
            if _digest(_refs(later)) == digest:
                (entry,) = await store.conversations.fetch(history.name, [later.id])
                if not entry.retracted:
                    return await questions.parts_of(store, _refs(later))
    return [questions.REMOVED]


def _refs(submission: Submission) -> tuple[Ref, ...]:
    return submission.message, *submission.attachments


def _digest(refs: Iterable[Ref]) -> str:
    return sha256(ascii([(r.sha256, r.media_type, r.name) for r in refs]).encode()).hexdigest()


def _item(parts: list[Part]) -> Item:
    is_text = len(parts) == 1 and isinstance(parts[0], str)
    return {"content": parts[0] if is_text else list(map(_block, parts)), "role": "user"}


def _block(part: Part) -> Item:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    url = f"data:{part.media_type};base64,{base64.b64encode(part.data).decode()}"
    if part.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "filename": part.name, "file_data": url}
