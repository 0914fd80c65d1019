"""Tells a tool's `ToolReturn.content` from the user's prompt, which Pydantic AI stores alike.

Only the private function that makes the parts knows, so this wraps it to leave a mark on each.
The mark is no field, so it is neither compared nor serialised.
"""

from contextlib import suppress
from functools import wraps
from importlib import import_module
from typing import Any

_MARK = "_ebbstore_from_tool"


def is_from_tool(part: object) -> bool:
    """False also where that is not known, as for a part that was serialised before its save."""
    return hasattr(part, _MARK)


with suppress(ImportError, AttributeError):
    _maker: Any = import_module("pydantic_ai._tool_execution")
    _make = _maker.tool_user_parts

    @wraps(_make)
    def _marked(*args: Any, **options: Any) -> Any:
        for part in (parts := _make(*args, **options)):
            vars(part)[_MARK] = True
        return parts

    _maker.tool_user_parts = _marked
