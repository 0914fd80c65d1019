"""Reads the POST of `useChat`, and turns the store's refusals into HTTP's."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

from ebbstore import Attachment, Conflict, Erased, InvalidInput, LimitExceeded, NotFound
from ebbstore.toolkit import check_count, check_name, wrong_type

T = TypeVar("T")

MAX_BYTES = 32 * 2**20
_Base: Any = (
    import_module("starlette.exceptions").HTTPException if find_spec("starlette") else Exception
)
_STATUSES = {LimitExceeded: 413, InvalidInput: 400, Erased: 410, NotFound: 410, Conflict: 409}
_JSON_NAMES: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}


@dataclass(frozen=True)
class ChatRequest:
    """The last message of a POST. The history before it is the client's word, and is not used."""

    id: str
    message_id: str
    text: str
    files: tuple[Attachment, ...] = field(repr=False)
    replaces: bool  # an edit, or a call of `regenerate`
    body: dict[str, Any] = field(repr=False)
    replaced_id: str | None = None  # of the message that an edit replaces, which may be its own
    metadata: Any = field(default=None, repr=False)
    approvals: dict[str, Any] = field(default_factory=dict, repr=False)  # answers, by signal


class Refused(_Base):  # type: ignore[misc]
    """A request that is at fault. Answer it with `status_code`, and the text `detail`.

    Where Starlette is installed it is an HTTPException, so that an app there need not catch it.
    """

    def __init__(self, status_code: int, detail: str) -> None:
        super().__init__(status_code, detail)
        self.status_code, self.detail = status_code, detail


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except tuple(_STATUSES) as error:
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        # The text may quote a lone surrogate, which a response could not encode.
        raise Refused(status, str(error).encode(errors="replace").decode()) from error


def parse_chat(
    body: bytes | bytearray, content_type: str | None, *, max_bytes: int = MAX_BYTES
) -> ChatRequest:
    """Raises Refused, which names the fault, unless it is a user's message or their approvals."""
    if not isinstance(body, bytes | bytearray):
        raise wrong_type("body", "bytes", body)
    # Another site's form can post any other type with the user's cookies.
    if str(content_type).partition(";")[0].strip().lower() != "application/json":
        raise Refused(415, "The Content-Type must be application/json.")
    if len(body) > check_count(max_bytes, "max_bytes", 1):
        raise Refused(413, f"The body has more than {max_bytes} bytes.")
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        raise Refused(400, "The body is not JSON.") from None
    with refusals():
        return _chat(_as(dict, parsed, "The body"))


def _chat(body: dict[str, Any]) -> ChatRequest:
    id, trigger = check_name(body.get("id"), "id"), body.get("trigger", "submit-message")
    if trigger not in ("submit-message", "regenerate-message"):
        raise InvalidInput('trigger must be "submit-message" or "regenerate-message".')
    if not (messages := _as(list, body.get("messages"), "messages")):
        raise InvalidInput("messages must not be empty.")
    message = _as(dict, messages[-1], "The last message")
    message_id = check_name(message.get("id"), "The last message's id")
    if message.get("role") != "user":
        if not (approvals := dict(_approvals(message))):
            raise InvalidInput("The last message must be the user's, or answer an approval.")
        return ChatRequest(id, message_id, "", (), False, body, approvals=approvals)
    texts, files = [], []
    for part in _as(list, message.get("parts"), "The last message's parts"):
        match _as(dict, part, "Each part").get("type"):
            case "text":
                texts.append(_as(str, part.get("text"), "A text part's text"))
            case "file":
                files.append(_file(part))
            case _:
                raise InvalidInput('The type of each part must be "text" or "file".')
    if not any(texts) and not files:
        raise InvalidInput("The last message has no text and no file.")
    replaced = message_id if trigger == "regenerate-message" else body.get("messageId")
    replaced = None if replaced is None else check_name(replaced, "messageId")
    said = "\n\n".join(texts), tuple(files)
    return ChatRequest(
        id, message_id, *said, bool(replaced), body, replaced, message.get("metadata")
    )


def _approvals(message: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A part's `input` is the page's word, and is not used."""
    for part in _as(list, message.get("parts"), "The last message's parts"):
        if _as(dict, part, "Each part").get("state") == "approval-responded":
            given = _as(dict, part.get("approval"), "A part's approval")
            reason = given.get("reason") and _as(str, given["reason"], "An approval's reason")
            answer = {"approved": given.get("approved") is True, "reason": reason or None}
            yield check_name(given.get("id"), "An approval's id"), answer


def _file(part: dict[str, Any]) -> Attachment:
    head, comma, content = _as(str, part.get("url"), "A file's url").partition(",")
    if not comma or not head.lower().startswith("data:"):
        raise InvalidInput("A file's url must be a data: URL. The server fetches nothing.")
    try:
        data = unquote_to_bytes(content)
        if head.lower().endswith(";base64"):
            data = base64.b64decode(data, validate=True)
    except ValueError:
        raise InvalidInput("A file's data: URL cannot be decoded.") from None
    # A browser gives an empty type for a file that it does not know.
    media_type = check_name(part.get("mediaType") or Attachment.media_type, "A file's mediaType")
    name = part.get("filename") or None
    return Attachment(data, media_type, name and check_name(name, "A file's filename"))


def _as(kind: type[T], value: object, what: str) -> T:
    if not isinstance(value, kind):
        raise wrong_type(what, _JSON_NAMES[kind], value)
    return value
