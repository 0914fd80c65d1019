"""An answer's parts: its chunks, with each run of text or of reasoning joined into one.

They outlive the chunks as a JSON list. An item is `[seq, type, data]`, where `seq` is that of the
part's last chunk. The text is in the stream's message, so its data is only a length.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from ebbstore.domain.chunks import TEXT
from ebbstore.domain.records import Chunk
from ebbstore.domain.refs import Meta
from ebbstore.domain.text import INLINE_BYTES, abridge, compact_json, to_bytes

REASONING, CALL, RESULT = "reasoning", "tool_call", "tool_result"
ASKED, ANSWERED = "approval_request", "approval"
OF_A_TURN = "ebb_turn"  # in the meta of a stream that has an agent's notes before its answer
# In a result, in place of `output`: the SHA-256 of that text, which an entry of the turn holds.
STORED = "ebb_stored"
_WHOLE = REASONING, CALL, ASKED
_RESULT_BYTES = 2 * INLINE_BYTES
_CUT = re.compile(rb"(?s).{2040,2048}\n\[\.{3} \d+ bytes left out \.{3}\]\n.{2040,2048}")


def joined(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    for type, run in groupby(chunks, _run_of):
        if type:
            pieces = list(run)
            yield Chunk(pieces[-1].seq, "".join([each.data for each in pieces]), type)
        else:
            yield from run


def _run_of(chunk: Chunk) -> str | None:
    return chunk.type if chunk.type in (TEXT, REASONING) and isinstance(chunk.data, str) else None


def outline(pages: Iterable[Iterable[Chunk]], *, has_text: bool, most: int) -> Iterator[bytes]:
    """The JSON, in pieces. It is kept for good, so data of over `most` bytes leaves a preview."""
    comma = b"["
    for page in pages:
        for part in joined(page):
            if part.type != TEXT or has_text:
                data = len(_units(part.data)) // 2 if part.type == TEXT else _lasting(part, most)
                text = compact_json([part.seq, part.type, data])
                yield comma + text.encode(errors="backslashreplace")  # as JSON has lone surrogates
                comma = b","
    yield b"]"


def _lasting(part: Chunk, most: int) -> object:
    if part.type == RESULT and isinstance(part.data, dict):
        return {name: preview(each, min(most, _RESULT_BYTES)) for name, each in part.data.items()}
    return part.data if part.type in _WHOLE else preview(part.data, most)


def preview(value: object, most: int = 0) -> Any:
    """The value if it is inline, has at most `most` bytes or is a preview. Else as a ref has it."""
    data = to_bytes(value if isinstance(value, str) else compact_json(value))
    is_small = len(data) <= max(most, INLINE_BYTES) or _CUT.fullmatch(data)
    return value if is_small else abridge(data, data, len(data))


def _units(text: str) -> bytes:
    """UTF-16, whose length is the same whether or not a surrogate pair was joined."""
    return text.encode("utf-16-le", "surrogatepass")


def restored(items: Sequence[Any], text: str | None) -> list[Chunk]:
    """The parts of an outline. With no `text`, as when that has expired, the typed ones alone."""
    units, start, chunks = _units(text or ""), 0, []
    for seq, type, data in items:
        if type != TEXT:
            chunks.append(Chunk(seq, data, type))
        elif text is not None:
            piece, start = units[start : start + 2 * data], start + 2 * data
            chunks.append(Chunk(seq, piece.decode("utf-16-le", "surrogatepass")))
    return list(joined(chunks))


def after_last_result(parts: Sequence[Chunk]) -> str | None:
    """What an agent said once its tools had ended. None if it said nothing more."""
    last = max([n for n, part in enumerate(parts) if part.type == RESULT], default=-1)
    text = "".join([part.data for part in parts[last + 1 :] if part.type == TEXT])
    return text.removeprefix("\n\n") if text else None


def text_in(message: str | Meta | list[Any] | bytes) -> str:
    """The words of a model's message, whose content is a text or a list of blocks."""
    if isinstance(message, dict):
        return text_in(
            message.get("content") or message.get("text") or message.get("refusal") or ""
        )
    if isinstance(message, list):
        return "".join(map(text_in, message))
    return message if isinstance(message, str) else ""
