"""What the page shows of stopped turns, and their history lacks: a question, or half an answer."""

from ebbstore import Entry
from ebbstore.integrations.core import session_items
from ebbstore.integrations.core.session_items import MARK, Packed
from ebbstore.integrations.openai_agents import question
from ebbstore.integrations.openai_agents.edits import Edit
from ebbstore.integrations.openai_agents.items import REMOVED, Items, meta_of, writer
from ebbstore.toolkit import RunEntry, Stopped, Turn
from ebbstore.toolkit.entries import all_entries


async def entries(turn: Turn, items: Items, edit: Edit) -> list[RunEntry]:
    """They belong to those turns, so that an edit of this one leaves them."""
    if not (stopped := await turn.stopped_before(items)):
        return []
    since = all_entries(turn.store, items.name, stopped[0].submission.position)
    written = [entry async for entry in since if items.owns(entry)]
    return [
        RunEntry(**vars(edit.new(packed)), step="", turn=each.submission.id)
        for each in stopped
        for packed in await _lacking(each, items, written)
    ]


async def _lacking(stopped: Stopped, items: Items, written: list[Entry]) -> list[Packed]:
    """Hidden entries count as told, so that nothing comes back that anyone has removed."""
    submission = stopped.submission
    own = [entry for entry in written if submission.id in (entry.submission, entry.repeats)]
    later = [entry for entry in written if entry.position > submission.position]
    is_cleared = any(REMOVED in meta_of(entry) and not writer(entry) for entry in later)
    # Format 2 did not link a follow-up's item to it.
    host = [e for e in later if e.submission == submission.joined_to and question.is_marker(e)]
    if is_cleared or (submission.joined_to and host and not host[0].repeats):
        return []
    is_kept = any(question.is_marker(entry) and not entry.retracted for entry in own)
    if own and stopped.is_asked and not is_kept:
        return []
    replies = [e for e in own if e.role == "session" and meta_of(e).get(MARK) == {}]
    said = [session_items.text_of(await items.read(entry)) for entry in replies]
    lacking = [] if own or not stopped.is_asked else [question.marker(submission)]
    if text := stopped.text_after(said):
        half = {"content": text, "role": "assistant"}
        lacking.append(Packed(False, "session", half, {MARK: {}}, "answer"))
    return lacking
