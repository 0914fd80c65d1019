"""A turn's responses and results as the values of steps, and as messages again."""

import json
from typing import Any

from pydantic_ai import ModelRetry, ToolFailed
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ToolCallPart,
    ToolReturn,
    ToolReturnPart,
    UserPromptPart,
)

from ebbstore import ValueExpired
from ebbstore.integrations.core.tool_results import expired_text

# A record is the result itself, so that the history shares a large one, or else has this key.
KIND = "ebbstore_kind"


def dump(message: ModelMessage) -> Any:
    return ModelMessagesTypeAdapter.dump_python([message], mode="json")[0]


def load(dumped: object) -> Any:
    return ModelMessagesTypeAdapter.validate_json(json.dumps([dumped]))[0]


def of_result(result: object) -> Any:
    if isinstance(result, str):
        return result
    given = result if isinstance(result, ToolReturn) else ToolReturn(result)
    parts: list[Any] = [ToolReturnPart("", given.return_value, "", metadata=given.metadata)]
    dumped = dump(ModelRequest(parts + [UserPromptPart(given.content or "")] * bool(given.content)))
    content = dumped["parts"][0]["content"]
    if isinstance(result, list | dict) and KIND not in result and content == result:
        return content
    return {KIND: "return", "message": dumped, "tools": given.tools}


def result_of(record: Any) -> Any:
    """What the tool gave, or else raises what it raised."""
    if not (isinstance(record, dict) and KIND in record):
        return record
    match record[KIND]:
        case "retry":
            raise ModelRetry(record["text"])
        case "failed":
            raise ToolFailed(record["text"])
        case "approval":
            raise ApprovalRequired(record["metadata"])
        case "deferred":
            raise CallDeferred(record["metadata"])
    returned, *shown = load(record["message"]).parts
    content = shown[0].content if shown else None
    return ToolReturn(
        returned.content, content=content, metadata=returned.metadata, tools=record["tools"]
    )


def part_of(call: ToolCallPart, record: Any) -> ToolReturnPart | None:
    """For a later turn to read. None if the call had only been deferred."""
    if isinstance(record, ValueExpired):
        record = expired_text(record.ref.size, record.ref.preview)
    try:
        result = result_of(record)
    except (ModelRetry, ToolFailed) as error:
        return failure(call, error.message)
    except (ApprovalRequired, CallDeferred):
        return None
    content = result.return_value if isinstance(result, ToolReturn) else result
    return ToolReturnPart(call.tool_name, content, call.tool_call_id)


def failure(call: ToolCallPart, text: str) -> ToolReturnPart:
    return ToolReturnPart(call.tool_name, text, call.tool_call_id, outcome="failed")
