"""Tells a tool's `ToolReturn.content` from the user's prompt, which Pydantic AI stores alike.

Only the private method that makes the part knows, so this wraps it to leave a mark on the object.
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
    _maker = import_module("pydantic_ai._tool_execution")._ToolCallProcessor
    _make = _maker._tool_user_part

    @wraps(_make)
    def _marked(*args: Any, **options: Any) -> Any:
        vars(part := _make(*args, **options))[_MARK] = True
        return part

    _maker._tool_user_part = _marked
