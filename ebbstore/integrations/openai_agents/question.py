"""A submission's message and attachments, as the user's item."""

import base64
import json
from hashlib import sha256

from ebbstore import AsyncStore, Entry, Meta, Ref, Submission, ValueExpired
from ebbstore.integrations.entries import value_of
from ebbstore.integrations.session_items import MARK, Item, Packed, pack


async def question(store: AsyncStore, submission: Submission) -> Item:
    parts = [await _part(store, ref) for ref in (submission.message, *submission.attachments)]
    if len(parts) == 1 and "text" in parts[0]:
        return {"content": parts[0]["text"], "role": "user"}
    return {"content": parts, "role": "user"}


def bare(submission: Entry) -> Item:
    """The question of one that has no attachments, and whose message is not bytes."""
    return {"content": _as_text(submission.value), "role": "user"}


def packed(submission: Submission, asked: Item, *, is_own: bool) -> Packed:
    """The timeline shows the submission, so this entry refers to it and holds no attachment."""
    is_bare = not submission.attachments and submission.message.kind != "bytes"
    if is_bare and not is_own:
        return Packed(False, "session", asked, pack(asked).meta)
    # A follow-up goes by its content, since a fork gives it another id.
    note: Meta = {"bare": is_bare} if is_own else {"follow_up": _digest(submission)}
    return Packed(False, "session", "", {MARK: {"question": True, **note}})


async def recall(store: AsyncStore, turn: str | None, note: Meta) -> Item:
    """The question for which `packed` made this note. A fork leaves out a retracted submission."""
    page = [await store.submissions.get(turn)] if turn else []
    if page and "follow_up" not in note:
        return await question(store, page[0])
    while page:
        page = await store.submissions.list(conversation=page[0].conversation, after=page[-1])
        for later in page:
            if _digest(later) == note["follow_up"]:
                return await question(store, later)
    return {"content": "[This message was removed.]", "role": "user"}


def _digest(submission: Submission) -> str:
    refs = submission.message, *submission.attachments
    return sha256(ascii([(r.sha256, r.media_type, r.name) for r in refs]).encode()).hexdigest()


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


async def _part(store: AsyncStore, ref: Ref) -> Item:
    name = ref.name or "attachment"
    try:
        value = await value_of(store, ref)
    except ValueExpired:
        return _text(f"[The file {name!r} has expired.]")
    if not isinstance(value, bytes):
        return _text(_as_text(value))
    if ref.media_type.startswith(("text/", "application/json")):
        return _text(f"[The file {name!r}:]\n{value.decode(errors='replace')}")
    url = f"data:{ref.media_type};base64,{base64.b64encode(value).decode()}"
    if ref.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "filename": name, "file_data": url}


def _text(text: str) -> Item:
    return {"type": "input_text", "text": text}
