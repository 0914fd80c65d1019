"""Server-sent events for a stream, a submission or a conversation, for the host's own routes."""

from importlib import import_module
from typing import TYPE_CHECKING

from ebbstore.integrations.core.event_streams import EventStream
from ebbstore.web.answers import stream_events, submission_events
from ebbstore.web.conversations import conversation_events

if TYPE_CHECKING:
    from ebbstore.web.responses import conversation_response, stream_response, submission_response

__all__ = [
    "EventStream",
    "conversation_events",
    "conversation_response",
    "stream_events",
    "stream_response",
    "submission_events",
    "submission_response",
]


def __getattr__(name: str) -> object:
    """Only the responses need Starlette."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.responses"), name)
