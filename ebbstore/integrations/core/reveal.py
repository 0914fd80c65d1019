"""Decides what a browser may see, and puts that in a form which it can parse."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from ebbstore import Entry, Meta, Wait
from ebbstore.toolkit import check_flag

_TOOL_ERROR = "The call did not succeed."


@dataclass(frozen=True)
class Reveal:
    """What the host lets a browser see: errors' texts, and tools' arguments and results.

    Every response passes its chunks and entries through this, whatever its protocol.
    """

    errors: bool
    tools: bool

    def __post_init__(self) -> None:
        check_flag(self.errors, "reveal_error")
        check_flag(self.tools, "reveal_tools")

    def error(self, text: str | None) -> str | None:
        """The error of a submission or a stream, if it may be sent."""
        return text if self.errors else None

    def chunk(self, type: str, data: object) -> object:
        """A chunk's data as it may be sent. A call and its result keep only names and state."""
        if self.tools or type not in ("tool_call", "tool_result"):
            return data
        given = data if isinstance(data, dict) else {}
        names = {key: given[key] for key in ("call_id", "tool") if isinstance(given.get(key), str)}
        if given.get("error"):
            return names | {"error": _TOOL_ERROR}
        return names | {key: None for key in ("arguments", "output") if key in given}

    def shows(self, entry: Entry) -> bool:
        """Whether an entry's value may be sent: only if it is known to be meant for the user."""
        if self.tools or entry.kind in ("submission", "stream"):
            return True
        # Frameworks keep calls in their messages. Those are JSON, but LangGraph's may be text.
        # An imported sub-agent's prompt and answer are a call's arguments and result.
        meta = entry.meta or {}
        if entry.kind != "message" or "langgraph" in meta or meta.get("sidechain"):
            return False
        if entry.role in ("user", "assistant"):
            return entry.ref is not None and entry.ref.kind != "json"
        return entry.role in ("approval_request", "approval")

    def meta(self, entry: Entry) -> Meta | None:
        """An entry's meta as it may be sent. Adapters keep parts of calls and results there."""
        if self.shows(entry):
            return entry.meta
        return {"is_error": True} if (entry.meta or {}).get("is_error") else None


def for_a_browser(data: object) -> object:
    """JSON.parse refuses NaN and the infinities, so they become null."""
    return json.loads(json.dumps(data), parse_constant=lambda _: None)


def describe_waits(waits: Sequence[Wait]) -> dict[str, object]:
    each = [vars(wait) | {"until": wait.until and wait.until.isoformat()} for wait in waits]
    return {"waiting_for": waits[0].name if waits else None, "waits": each}
