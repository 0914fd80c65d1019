"""Gives the model large results as previews, and the tools that read the rest."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic_ai import FunctionToolset
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, ToolReturnPart
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

from ebbstore.integrations.core import large_results


@cache
def reader_tools() -> FunctionToolset[Any]:
    return FunctionToolset([*large_results.TOOLS], id="ebbstore")


class Previewing(WrapperModel):
    """It changes only what is sent, so the history keeps each result whole."""

    def __init__(self, model: Model, over: int) -> None:
        super().__init__(model)
        self._over = over

    async def request(
        self, messages: list[ModelMessage], *args: Any, **options: Any
    ) -> ModelResponse:
        return await super().request(list(map(self._message, messages)), *args, **options)

    @asynccontextmanager
    async def request_stream(
        self, messages: list[ModelMessage], *args: Any, **options: Any
    ) -> AsyncIterator[StreamedResponse]:
        async with super().request_stream(
            list(map(self._message, messages)), *args, **options
        ) as it:
            yield it

    def _message(self, message: ModelMessage) -> ModelMessage:
        if not isinstance(message, ModelRequest):
            return message
        parts = list(map(self._part, message.parts))
        is_same = all(new is old for new, old in zip(parts, message.parts, strict=True))
        return message if is_same else replace(message, parts=parts)

    def _part(self, part: Any) -> Any:
        if type(part) is not ToolReturnPart or not isinstance(
            text := part.content, str | dict | list
        ):
            return part
        if not isinstance(text, str):
            try:  # as the store holds it
                text = json.dumps(text, ensure_ascii=False, separators=(",", ":"))
            except TypeError:
                return part  # it has images or files, which the model must get whole
        short = large_results.previewed(text, part.tool_name, self._over)
        return part if short is text else replace(part, content=short)
