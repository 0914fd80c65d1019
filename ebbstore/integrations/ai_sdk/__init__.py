"""Answers the Vercel AI SDK's `useChat` from the host's own routes."""

from importlib import import_module
from typing import TYPE_CHECKING

from ebbstore.integrations.ai_sdk.requests import ChatRequest, Refused, parse_chat
from ebbstore.integrations.ai_sdk.routes import chat_events, chat_messages, resume_events

if TYPE_CHECKING:
    from ebbstore.integrations.ai_sdk.responses import chat_response, read_chat, resume_response

__all__ = [
    "ChatRequest",
    "Refused",
    "chat_events",
    "chat_messages",
    "chat_response",
    "parse_chat",
    "read_chat",
    "resume_events",
    "resume_response",
]


def __getattr__(name: str) -> object:
    """Only the responses need Starlette."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.responses"), name)
