"""How a model gets a large result as a preview, and the tools with which it reads the rest."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from hashlib import sha256

from ebbstore import AsyncStore, InvalidInput, LimitExceeded, NotFound, Ref, ValueExpired
from ebbstore.integrations.core.session_items import MARK
from ebbstore.toolkit.entries import newest_first
from ebbstore.toolkit.values import preview
from ebbstore.toolkit.withheld import is_withheld

READERS = ("read_output", "search_output")
_PAGE = 16 * 1024
_MATCHES = 30
_DIGEST = 20  # characters of a SHA-256 that make a handle

# The store and the conversation whose results the tools may read.
reach: ContextVar[tuple[AsyncStore, str] | None] = ContextVar("ebbstore output tools", default=None)


def notice(size: int, handle: str) -> str:
    return (
        f"[This tool output has {size} bytes. Only its start and end are shown. "
        f'Its handle is "{handle}".]\n'
    )


def previewed(text: str, tool: str | None, over: int | None) -> str:
    """The text, or a preview if it is large. An output of the conversation must hold it."""
    if over is None or tool in READERS or len(text) <= max(over // 4, 4096):
        return text
    if len(data := text.encode(errors="surrogatepass")) <= over:
        return text
    return f"{notice(len(data), sha256(data).hexdigest()[:_DIGEST])}{preview(text)}"


def explain(error: Exception) -> str:
    """The store's own errors would tell another conversation's handle from an unknown one."""
    if isinstance(error, ValueExpired):
        return "This output has expired."
    if isinstance(error, NotFound):
        return "This conversation has no output with this handle."
    return (
        str(error) if isinstance(error, InvalidInput) else "The call failed. Check its arguments."
    )


async def _find(handle: str) -> tuple[AsyncStore, Ref]:
    if not (reached := reach.get()):
        raise InvalidInput("This tool works only under run_turn.")
    store, conversation = reached
    if len(handle) == _DIGEST:
        async for entry in newest_first(store, conversation, hidden=True):
            ref = entry.ref
            if entry.tool and ref and ref.sha256.startswith(handle) and not is_withheld(entry):
                return store, ref
        raise NotFound(handle)
    output = await store.outputs.get(handle)
    if output.conversation != conversation or MARK not in (output.meta or {}):
        raise NotFound(handle)
    return store, output.ref


async def read_output(handle: str, offset: int = 0) -> str:
    """Read a page of a large tool output.

    Args:
        handle: The handle that came with the output's preview.
        offset: Where to start, in bytes from 0.
    """
    try:
        return await _page(*await _find(handle), offset)
    except (ValueExpired, NotFound, InvalidInput, LimitExceeded) as error:
        return explain(error)


async def search_output(handle: str, text: str) -> str:
    """Find a text in a large tool output. Gives offsets for read_output.

    Args:
        handle: The handle that came with the output's preview.
        text: The exact text to find, which is not a pattern.
    """
    try:
        store, ref = await _find(handle)
        found = await store.values.grep(ref, text, limit=_MATCHES + 1)
    except (ValueExpired, NotFound, InvalidInput, LimitExceeded) as error:
        return explain(error)
    lines = [f"line {m.line}, offset {m.offset}: {m.excerpt}" for m in found[:_MATCHES]]
    if len(found) > _MATCHES:
        lines.append(f"[These are the first {_MATCHES} matches. There are more.]")
    return "\n".join(lines) or "No match."


TOOLS: tuple[Callable[..., Awaitable[str]], ...] = read_output, search_output


async def _page(store: AsyncStore, ref: Ref, offset: int) -> str:
    if not 0 <= offset < ref.size:
        return f"The offset must be from 0 to {ref.size - 1}."
    async with store.values.open(ref) as file:
        await file.seek(offset)
        data = await file.read(_PAGE + 3)
    start, end = _boundary(data, 0), _boundary(data, _PAGE)
    text, more = data[start:end].decode(errors="replace"), offset + end < ref.size
    after = f"The next page is at offset {offset + end}." if more else "This is the end."
    return f"[Bytes {offset + start} to {offset + end} of {ref.size}. {after}]\n{text}"


def _boundary(data: bytes, at: int) -> int:
    """The first start of a character from here on."""
    while at < len(data) and data[at] & 0xC0 == 0x80:
        at += 1
    return min(at, len(data))
