"""Whether the calls that a saved run waits on may still be run."""

import json
from hashlib import sha256

from ebbstore import AsyncStore, Conflict, Meta
from ebbstore.integrations.core import session_items
from ebbstore.integrations.openai_agents.question import is_marker
from ebbstore.toolkit.entries import all_entries, newest_first

_RESUMED = "openai_resumed"


def mark(waiting: list[str]) -> Meta:
    """For a note that a run was resumed. A nested agent's calls leave no other trace."""
    return {_RESUMED: sha256(json.dumps(sorted(waiting)).encode()).hexdigest()}


async def were_acted_on(store: AsyncStore, conversation: str, waiting: list[str]) -> bool:
    """It reads hidden entries too, because compaction retracts results."""
    answered: dict[str, bool] = {}  # for those of the calls that the log has
    note, resumed, led_to_a_result = mark(waiting), False, False
    async for entry in all_entries(store, conversation):
        meta = entry.meta or {}
        if (made := session_items.call_in(meta)) and made.id in waiting:
            answered[made.id] = resumed = led_to_a_result = False
        elif call := session_items.answered_in(meta):
            led_to_a_result = resumed
            if call in waiting:
                answered[call] = True
        resumed = resumed or meta == note
    if not any(answered.values()):
        return led_to_a_result and len(answered) < len(waiting)
    if left := [call for call, done in answered.items() if not done]:
        raise Conflict(
            f"This RunState is out of date: some of its calls have run, but not {', '.join(left)}. "
            "Resume the state that was saved after them, or start a new run."
        )
    return True


async def require_current(store: AsyncStore, conversation: str, calls: set[str]) -> None:
    """The calls must still be in the history, if they ever were, with no user's message after."""
    is_overtaken = False
    async for entry in newest_first(store, conversation):
        if entry.meta and session_items.MARK in entry.meta:
            if (made := session_items.call_in(entry.meta)) and made.id in calls:
                if is_overtaken:
                    raise _out_of_date("later messages have overtaken its calls")
                return
            is_overtaken = is_overtaken or entry.role == "user" or is_marker(entry)
    async for entry in all_entries(store, conversation):
        if (made := session_items.call_in(entry.meta or {})) and made.id in calls:
            raise _out_of_date("its calls have been removed from the history")


def _out_of_date(cause: str) -> Conflict:
    return Conflict(f"This RunState is out of date: {cause}. Start a new run.")
