"""Tells the logs that no reader here understands, so that they are refused and not misread."""

import re

from ebbstore import InvalidInput
from ebbstore.importers.parsing import Record, plain

_ARCHIVES = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"PK\x03\x04": "zip",
}
_READ = "Claude Code logs, Codex rollouts, and OpenAI chat messages and Responses items"
# The ways in which other programs spell a role, a block or a field that holds a tool's result.
_RESULT = re.compile(
    r"(tool|function)[-_ ]?(call[-_ ]?)?(result|response|output|return|invocation)s?"
    r"|tool|function|observation|ipython",
    re.IGNORECASE,
)
# A message's words or calls, in a field that is not read.
_CONTENT_FIELDS = ("parts", "toolCalls", "tool_uses")
_TEXT_FIELDS = (
    "text",
    "message",
    "value",
    "body",
    "data",
    "blocks",
    "contents",
    "output",
    *_CONTENT_FIELDS,
)


def check_bytes(start: bytes) -> None:
    for magic, kind in _ARCHIVES.items():
        if start.startswith(magic):
            raise InvalidInput(f"This is a {kind} file. Unpack it first.")


def check_record(record: Record) -> None:
    if name := _format_of(record):
        raise _refusal(f"This looks like {name}")


def check_message(role: str, message: Record) -> None:
    if names_result(role) or message.get("message_type") == "observation":
        raise _refusal(f"This {plain(role)} message is a tool's result in another program's form")
    for field, value in message.items():
        if value and (field in _CONTENT_FIELDS or _holds_result(field, value)):
            raise _refusal(f'This message has content in the field "{field}"')


def check_no_text(message: Record) -> None:
    """For a message that seems to be empty."""
    if fields := [field for field in _TEXT_FIELDS if message.get(field)]:
        raise without_content(fields)


def without_content(fields: list[str]) -> InvalidInput:
    names = ", ".join(f'"{plain(field)}"' for field in fields[:5])
    return _refusal(f'This message has {names} in place of "content"')


def check_block(block: object) -> None:
    if not isinstance(block, dict):
        return
    kind = block.get("type", block.get("part_kind"))
    if kind == "tool-call":
        raise _refusal("This looks like a Vercel AI SDK message")
    is_result = kind != "function" and isinstance(kind, str) and names_result(kind)
    answered_call = block.keys() & {"name", "function"} and block.keys() & {"result", "output"}
    answers_id = block.keys() & {"call_id", "tool_call_id"} and block.keys() & {"content", "output"}
    if (
        is_result
        or answered_call
        or answers_id
        or any(_holds_result(*item) for item in block.items())
    ):
        raise _refusal("This message holds a tool's result in another program's form")


def names_result(word: str) -> bool:
    return bool(_RESULT.fullmatch(word))


def unknown(record: object) -> InvalidInput:
    match record:
        case {"type": str(kind)}:
            return _refusal(f"This record of the type {kind[:40]!a} is in no known format")
    return _refusal('This is neither a message, with a "role", nor a record, with a "type"')


def _holds_result(field: str, value: object) -> bool:
    names_a_tool = field.lower() in ("tool", "function")
    return bool(value and not names_a_tool and names_result(field))


def _format_of(record: Record) -> str | None:
    match record:
        case {"object": "list", "data": list()}:
            raise InvalidInput(
                "This is a page of an OpenAI list, whose order the file does not tell. "
                'Save the "data" of all its pages as one list, oldest first.'
            )
        case {"object": "thread.message"}:
            return "an OpenAI Assistants thread"
        case {"choices": list()} if "messages" not in record:
            return "an OpenAI chat completion"
        case {"mapping": dict()} if "messages" not in record:
            return "a ChatGPT export"
        case {"chat_messages": list()}:
            return "a claude.ai export"
        case {"projectHash": _} | {"type": "gemini"}:
            return "a Gemini CLI log"
        case {"message": {"parts": list()}, "uuid": _}:
            return "a Qwen Code log"
        case {"role": _, "message": {"content": _}} if "content" not in record:
            return "a Cursor transcript"
        case {"type": "session", "id": _} | {"type": "message", "parentId": _, "message": _}:
            return "a Pi, OpenClaw or Droid session"
        case {"type": "session.start"}:
            return "a Copilot CLI log"
        case {"type": "thread.started" | "item.completed"}:
            return "the output of `codex exec --json`, and not its rollout"
        case {"type": "human" | "ai"} | {"lc": 1} if "role" not in record:
            return "LangChain messages"
        case {"info": dict(), "parts": list()}:
            return "an OpenCode export"
    return None


def _refusal(cause: str) -> InvalidInput:
    return InvalidInput(f"{cause}. An import reads {_READ}.")
