"""Finds, admits and replaces the turns that a `useChat` page names by its messages' ids."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any

from ebbstore import AsyncStore, Conflict, Entry, NotFound, Submission
from ebbstore.integrations.ai_sdk.requests import ChatRequest
from ebbstore.integrations.core import format2_parts
from ebbstore.integrations.core.feed import Follower
from ebbstore.toolkit import ASKED, check_meta
from ebbstore.toolkit.entries import PAGE, TurnEntries, newest_first, no_sidecars

METADATA, _MESSAGE_ID = "ai_sdk_metadata", "ai_sdk_id"
_REPLACED = "This message has since been replaced or removed. Load the chat again."


class _Repeat(Exception):
    """Rolls back a rewind that another request has made, and that would now undo its answer."""


async def admit(
    store: AsyncStore, conversation: str, chat: ChatRequest, options: dict[str, Any]
) -> Submission:
    """A message that is sent twice is admitted once."""
    # With nothing to replace, the page is trying again after a POST that never arrived.
    old, is_gone = await _find(store, conversation, chat.replaced_id)
    meta = (check_meta(options.get("meta")) or {}) | {_MESSAGE_ID: chat.message_id}
    meta |= {} if chat.metadata is None else {METADATA: chat.metadata}
    key = "ai-sdk-" + sha256(json.dumps([chat.message_id, old]).encode()).hexdigest()
    options = options | {"meta": meta}
    write = partial(
        store.submissions.admit, conversation, chat.text, attachments=chat.files, key=key, **options
    )

    async def replace(old: str) -> None:
        with suppress(_Repeat):
            async with store.batch():
                await store.conversations.rewind(conversation, to=old)
                if (await write()).position:  # it is 0 in the batch that admits it
                    raise _Repeat

    # Only a repeat of the edit that has replaced it may go on.
    if is_gone and (await _find(store, conversation, chat.message_id)) in (
        (None, False),
        (old, True),
    ):
        raise Conflict(_REPLACED)
    try:
        if old and not is_gone:
            try:
                await replace(old)
            except Conflict:  # the other request committed in mid-batch
                await replace(old)
        submission = await write()
    except Conflict as error:
        raise Conflict("This message's id was already used, for other content.") from error
    shown = await store.conversations.timeline(conversation, after=submission.position - 1, limit=1)
    if [entry.id for entry in shown] != [submission.id]:
        raise Conflict(_REPLACED)
    return submission


async def _find(store: AsyncStore, conversation: str, id: str | None) -> tuple[str | None, bool]:
    """The submission that a page knows by this id, and whether it is hidden."""
    for hidden in (False, True) if id else ():
        async for entry in newest_first(store, conversation, 100, hidden=hidden):
            if message_id(entry) == id:
                if entry.kind != "submission":
                    raise Conflict("Only a message that was submitted can be edited or repeated.")
                return entry.id, hidden
    return None, False


async def approve(store: AsyncStore, conversation: str, chat: ChatRequest) -> tuple[str, int]:
    """Gives the submission, and how many of its streams the page has. A repeat does no harm."""
    refusal = Conflict("This chat has no call that waits for this approval. Load it again.")
    try:
        (turn,) = await store.conversations.fetch(conversation, [chat.message_id], load=no_sidecars)
    except NotFound:
        raise refusal from None
    if turn.kind != "submission" or turn.retracted:
        raise refusal
    run, asked = await store.submissions.get(turn.id), dict[str, int]()
    answer = await Follower(store).streams(run.stream_id)
    for number, (_, parts) in enumerate(await store.streams.parts(each.id for each in answer), 1):
        requests = [p.data for p in parts if p.type == ASKED and isinstance(p.data, dict)]
        asked |= {str(each.get("signal")): number for each in requests}
    # Format 2 kept no parts.
    asked |= {w.name: len(answer) for w in run.waits if w.name.startswith("approval:")}
    if not asked.keys() >= chat.approvals.keys():
        raise refusal
    async with store.batch():
        for name, value in chat.approvals.items():
            await store.submissions.signal(turn.id, name, value)
    return turn.id, max(asked[name] for name in chat.approvals)


async def to_resume(store: AsyncStore, conversation: str) -> list[str]:
    """The unsettled turns and the last one, oldest first. A joined one counts as its host."""
    found = await store.conversations.get(conversation)
    unsettled, ids = found.unsettled if found else 0, list[str]()
    async for entry in newest_first(store, conversation, 100):
        if entry.kind != "submission":
            continue
        submission = await store.submissions.get(entry.id)
        unsettled -= not submission.state.settled
        if not is_delayed(submission) and not (ids and submission.state.settled):
            ids.append(submission.joined_to or submission.id)
        if ids and unsettled <= 0:
            break
    return list(dict.fromkeys(reversed(ids)))


async def written(store: AsyncStore, id: str) -> list[Entry]:
    """A turn's entries, with the values that its answer shows."""
    submission, turn = await store.submissions.get(id), TurnEntries(id)
    name, after = submission.conversation, submission.position
    while page := await store.conversations.timeline(name, after=after, limit=PAGE):
        if not turn.add(page) or len(page) < PAGE:
            break
        after = page[-1].position
    return await with_values(store, name, turn.found, shown_in(turn.found))


def shown_in(turn: Sequence[Entry]) -> list[Entry]:
    """Those of a turn's entries whose values its answer may show."""
    is_from_run_turn = format2_parts.is_from_run_turn(turn)
    return [
        e
        for e in turn
        if e.kind == "stream" or is_reply(e) or (is_from_run_turn and format2_parts.needs(e))
    ]


async def with_values(
    store: AsyncStore, conversation: str, entries: Sequence[Entry], wanted: Iterable[Entry]
) -> list[Entry]:
    missing = [each for each in wanted if each.ref and each.value is None and not each.expired]
    loaded = await store.conversations.fetch(conversation, missing) if missing else []
    by_id = {entry.id: entry for entry in loaded}
    return [by_id.get(entry.id, entry) for entry in entries]


def message_id(entry: Entry) -> str:
    id = (entry.meta or {}).get(_MESSAGE_ID)
    return id if isinstance(id, str) else f"entry-{entry.id}"  # the bare id is its answer's


def is_text(entry: Entry) -> bool:
    return entry.kind == "message" and entry.ref is not None and entry.ref.kind == "text"


def is_reply(entry: Entry) -> bool:
    return entry.role == "assistant" and is_text(entry)


def is_delayed(submission: Submission) -> bool:
    """A reminder for next week is no part of the chat yet."""
    return bool(submission.not_before and not submission.attempts and not submission.joined_to)
