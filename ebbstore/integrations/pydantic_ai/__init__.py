"""Pydantic AI: a whole turn as a worker's handler, and stores for conversations and spills."""

from ebbstore.integrations.pydantic_ai.conversations import EbbConversationStore
from ebbstore.integrations.pydantic_ai.overflow import EbbOverflowStore
from ebbstore.integrations.pydantic_ai.steps import at_most_once
from ebbstore.integrations.pydantic_ai.turn import run_turn

__all__ = ["EbbConversationStore", "EbbOverflowStore", "at_most_once", "run_turn"]
