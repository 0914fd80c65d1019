"""Tools with which a model reads the rest of a result that it got as a preview."""

from contextvars import ContextVar
from functools import cache
from typing import Any

from agents import FunctionTool, function_tool
from agents.tool_context import ToolContext

from ebbstore import AsyncStore, InvalidInput, NotFound, Ref, ValueExpired
from ebbstore.integrations.core.session_items import MARK
from ebbstore.integrations.openai_agents.sdk import copy_of
from ebbstore.toolkit import check_name, wrong_type

_PAGE = 16 * 1024
_MATCHES = 30
_reach: ContextVar[tuple[AsyncStore, str]] = ContextVar("ebbstore output tools")


def output_tools(store: AsyncStore, conversation: str) -> list[FunctionTool]:
    """`read_output` and `search_output`. They reach only the results in this conversation."""
    if not isinstance(store, AsyncStore):
        raise wrong_type("store", "an AsyncStore", store)
    check_name(conversation, "conversation")

    def bound(shared: FunctionTool) -> FunctionTool:
        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            before = _reach.set((store, conversation))
            try:
                return await shared.on_invoke_tool(context, arguments)
            finally:
                _reach.reset(before)

        return copy_of(shared, on_invoke_tool=invoke)

    return list(map(bound, _tools()))


@cache
def _tools() -> list[FunctionTool]:
    """Made once, since building their schemas would be a tenth of each turn."""

    async def find(handle: str) -> Ref:
        store, conversation = _reach.get()
        output = await store.outputs.get(handle)
        if output.conversation != conversation or MARK not in (output.meta or {}):
            raise NotFound(handle)
        return output.ref

    def explain(_: object, error: Exception) -> str:
        """The store's own errors would tell another conversation's handle from an unknown one."""
        if isinstance(error, ValueExpired):
            return "This output has expired."
        if isinstance(error, NotFound):
            return "This conversation has no output with this handle."
        return (
            str(error)
            if isinstance(error, InvalidInput)
            else "The call failed. Check its arguments."
        )

    @function_tool(failure_error_function=explain)
    async def read_output(handle: str, offset: int = 0) -> str:
        """Read a page of a large tool output.

        Args:
            handle: The handle that came with the output's preview.
            offset: Where to start, in bytes from 0.
        """
        ref = await find(handle)
        if not 0 <= offset < ref.size:
            return f"The offset must be from 0 to {ref.size - 1}."
        async with _reach.get()[0].values.open(ref) as file:
            await file.seek(offset)
            data = await file.read(_PAGE + 3)
        start, end = _boundary(data, 0), _boundary(data, _PAGE)
        text, more = data[start:end].decode(errors="replace"), offset + end < ref.size
        after = f"The next page is at offset {offset + end}." if more else "This is the end."
        return f"[Bytes {offset + start} to {offset + end} of {ref.size}. {after}]\n{text}"

    @function_tool(failure_error_function=explain)
    async def search_output(handle: str, text: str) -> str:
        """Find a text in a large tool output. Gives offsets for read_output.

        Args:
            handle: The handle that came with the output's preview.
            text: The exact text to find, which is not a pattern.
        """
        found = await _reach.get()[0].values.grep(await find(handle), text, limit=_MATCHES + 1)
        lines = [f"line {m.line}, offset {m.offset}: {m.excerpt}" for m in found[:_MATCHES]]
        if len(found) > _MATCHES:
            lines.append(f"[These are the first {_MATCHES} matches. There are more.]")
        return "\n".join(lines) or "No match."

    return [read_output, search_output]


def _boundary(data: bytes, at: int) -> int:
    """The first start of a character from here on."""
    while at < len(data) and data[at] & 0xC0 == 0x80:
        at += 1
    return min(at, len(data))
