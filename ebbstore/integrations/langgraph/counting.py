"""Counts the calls of a graph's models, wherever its nodes make them."""

from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult

from ebbstore.toolkit import Turn


class Counting(BaseCallbackHandler):
    run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_custom_event = True

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._models: dict[UUID, object] = {}

    def on_chat_model_start(self, *_: Any, run_id: UUID, metadata: Any = None, **__: Any) -> None:
        self._models[run_id] = (metadata or {}).get("ls_model_name")

    on_llm_start = on_chat_model_start

    def on_llm_new_token(self, *_: Any, run_id: UUID, **__: Any) -> None:
        """It counts from here, since a request that the provider refuses is no call."""
        if run_id in self._models:
            self._turn.calling(run_id, self._models.pop(run_id))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        self.on_llm_new_token(run_id=run_id)
        first = next((each for some in response.generations for each in some), None)
        used = getattr(getattr(first, "message", None), "usage_metadata", None) or {}
        cached = used.get("input_token_details", {}).get("cache_read")
        self._turn.count(run_id, used.get("input_tokens"), used.get("output_tokens"), cached)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._turn.count(run_id)
